//! What a model is trained to do.

use paceline::nn::Head;
use paceline::{Context, Result, Tensor};

/// Turns the model's last hidden states into a loss.
pub trait Objective: Sync {
    /// The loss of one micro-batch, summed over its `targets`, of which there is one for each token.
    /// A negative one does not count. In training, backward brings `gradient` to the result.
    fn loss(
        &self,
        head: &Head,
        hidden: Tensor,
        targets: &[i32],
        gradient: f32,
        context: &Context,
    ) -> Result<Tensor>;
}

/// Predicting each next token, by cross-entropy.
#[derive(Clone, Copy, Debug)]
pub struct NextToken;

impl Objective for NextToken {
    fn loss(
        &self,
        head: &Head,
        hidden: Tensor,
        targets: &[i32],
        gradient: f32,
        context: &Context,
    ) -> Result<Tensor> {
        let targets = Tensor::from_ids(head.weight().device(), &[targets.len()], targets)?;
        head.loss_expecting(hidden, &targets, gradient, context)
    }
}
