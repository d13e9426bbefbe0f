//! What a model is trained to do.

use std::ops::Range;

use paceline::internal::of_all_tokens;
use paceline::nn::Head;
use paceline::{Context, Result, Tensor};

/// Turns the model's last hidden states for one batch into a loss.
pub trait Objective {
    /// The summed loss of the micro-batch that is made of these `tokens` of the batch. In training,
    /// backward brings `gradient` to the result. The results of context ranks add up.
    fn loss(
        &mut self,
        head: &Head,
        hidden: Tensor,
        tokens: Range<usize>,
        gradient: f32,
        context: &Context,
    ) -> Result<Tensor>;
}

/// Predicting each next token, by cross-entropy.
#[derive(Clone, Copy, Debug)]
pub struct NextToken<'a> {
    /// One for each token of the batch. A negative one does not count.
    pub targets: &'a [i32],
}

impl Objective for NextToken<'_> {
    fn loss(
        &mut self,
        head: &Head,
        hidden: Tensor,
        tokens: Range<usize>,
        gradient: f32,
        context: &Context,
    ) -> Result<Tensor> {
        head.loss_of_targets(
            hidden,
            &context.own_tokens(&self.targets[tokens], -1),
            gradient,
            context,
        )
    }
}

/// Two completions of one prompt. Each array has the chosen one first, and then the rejected one.
#[derive(Clone, Debug)]
pub struct Preference {
    /// Where they lie in the batch. One micro-batch must hold both.
    pub tokens: [Range<usize>; 2],
    /// The sums of their targets' log-probabilities under the reference model.
    pub reference: [f64; 2],
}

/// What the model makes of a [`Preference`], for the chosen completion and the rejected one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PairScore {
    /// The sums of their targets' log-probabilities.
    pub log_probabilities: [f64; 2],
    /// `beta` times how far those are above the reference's.
    pub rewards: [f64; 2],
}

impl PairScore {
    /// The chosen completion's reward less the rejected one's.
    pub fn margin(&self) -> f64 {
        self.rewards[0] - self.rewards[1]
    }
}

/// Direct preference optimization: a pair's loss is `-log sigmoid(margin)`.
#[derive(Clone, Debug)]
pub struct Dpo<'a> {
    /// What turns log-probabilities into rewards.
    pub beta: f64,
    /// One for each token of the batch. Only those of the completions are not negative.
    pub targets: &'a [i32],
    /// The batch's pairs.
    pub pairs: Vec<Preference>,
    /// The scores of the pairs that have passed the head so far, in order.
    pub scores: Vec<PairScore>,
}

impl Objective for Dpo<'_> {
    fn loss(
        &mut self,
        head: &Head,
        hidden: Tensor,
        tokens: Range<usize>,
        gradient: f32,
        context: &Context,
    ) -> Result<Tensor> {
        let Self { beta, targets, ref pairs, ref mut scores } = *self;
        let mut of_all = |cross_entropies: &[f32]| {
            let (mut loss, mut derivatives) = (0.0, vec![0.0; tokens.len()]);
            for pair in pairs.iter().filter(|pair| tokens.contains(&pair.tokens[0].start)) {
                let sides =
                    pair.tokens.clone().map(|it| it.start - tokens.start..it.end - tokens.start);
                let log_probabilities = sides
                    .clone()
                    .map(|side| -cross_entropies[side].iter().copied().map(f64::from).sum::<f64>());
                let rewards = [0, 1].map(|at| beta * (log_probabilities[at] - pair.reference[at]));
                let score = PairScore { log_probabilities, rewards };
                loss += softplus(-score.margin());
                let slope = (beta / (1.0 + score.margin().exp())) as f32;
                let [chosen, rejected] = sides;
                derivatives[chosen].fill(slope);
                derivatives[rejected].fill(-slope);
                scores.push(score);
            }
            (loss as f32, derivatives)
        };
        let mut exchanged = Ok(());
        let criterion = |own: &[f32]| match of_all_tokens(context, own) {
            Ok((all, is_first)) => {
                let (loss, derivatives) = of_all(&all);
                (if is_first { loss } else { 0.0 }, context.own_tokens(&derivatives, 0.0))
            }
            Err(error) => {
                exchanged = Err(error);
                (0.0, vec![0.0; own.len()])
            }
        };
        let targets = context.own_tokens(&targets[tokens.clone()], -1);
        let loss = head.loss_by(hidden, &targets, gradient, context, criterion);
        exchanged.and(loss)
    }
}

/// `log(1 + exp(x))`, without overflow. It passes a NaN on.
fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
