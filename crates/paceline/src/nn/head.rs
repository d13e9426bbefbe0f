//! A language model's last layer, with its loss.

use super::{Embedding, Init, Layer, Module, Visitor};
use crate::ops::HeadLoss;
use crate::{Axis, Context, Error, Parameter, Result, Tensor};

const NAME: &str = "head";

/// A linear layer from hidden states to the vocabulary, fused with cross-entropy so that it never
/// holds all logits. Tensor ranks split the vocabulary.
///
/// ```
/// use paceline::nn::{Embedding, Head, Init, Layer};
/// use paceline::{Context, Device, Tensor};
///
/// let device = Device::cpu()?;
/// let embedding = Embedding::new(&mut Init::new(&device, 0), 100, 8)?;
/// let (head, context) = (Head::tied(&embedding), &mut Context::training(0));
///
/// let hidden = embedding.forward(&Tensor::from_ids(&device, &[1, 3], &[7, 2, 9])?, context)?;
/// let targets = Tensor::from_ids(&device, &[1, 3], &[2, 9, -1])?;
/// head.loss(hidden, &targets, context)?.scale(1.0 / 2.0)?.backward()?;
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Head(Embedding);

impl Head {
    /// A head with weights of its own, which are drawn as an [`Embedding`]'s.
    pub fn new(init: &mut Init, vocabulary: usize, width: usize) -> Result<Self> {
        Embedding::new(init, vocabulary, width).map(Self)
    }

    /// A head on an embedding's weights. If a pipeline puts the two on different ranks, each makes
    /// the embedding with [`Init::tied_across`].
    pub fn tied(embedding: &Embedding) -> Self {
        let mut head = embedding.clone();
        if !head.weight.replicated_over().contains(&Axis::Pipeline) {
            head.weight = head.weight.twin();
        }
        Self(head)
    }

    /// `[vocabulary, width]`, or this rank's rows of that.
    pub fn weight(&self) -> &Parameter {
        &self.0.weight
    }

    /// The logits of `[.., width]`, or this tensor rank's share of the vocabulary.
    pub fn logits(&self, hidden: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.0.tied_linear().forward(hidden, context)
    }

    /// The summed cross-entropy of `[.., width]` against `targets`, an id for each token, as an
    /// `f32` scalar on every tensor rank. A negative target is left out.
    ///
    /// Backward makes the logits again; [`Self::loss_expecting`] spares that product.
    pub fn loss(&self, hidden: Tensor, targets: &Tensor, context: &Context) -> Result<Tensor> {
        let (op, x) = self.enter(hidden, targets, context)?;
        op.run(x, targets.clone())
    }

    /// Like [`Self::loss`], for a caller that knows the `gradient` which backward will bring to the
    /// result: the product of all factors on it, such as one over the count of targets and the
    /// [loss scale](crate::Optimizer::loss_scale). Other losses may be added to it.
    ///
    /// The weights get their gradient in this call, so a backward has to follow. Another gradient
    /// than the stated one is an error there.
    pub fn loss_expecting(
        &self,
        hidden: Tensor,
        targets: &Tensor,
        gradient: f32,
        context: &Context,
    ) -> Result<Tensor> {
        let (op, x) = self.enter(hidden, targets, context)?;
        op.run_expecting(x, targets, gradient)
    }

    /// Like [`Self::loss_expecting`], with the `targets` on the host. It computes only the tokens
    /// that have a target, and takes the same memory however many those are.
    pub fn loss_of_targets(
        &self,
        hidden: Tensor,
        targets: &[i32],
        gradient: f32,
        context: &Context,
    ) -> Result<Tensor> {
        let ids = Tensor::from_ids(self.weight().device(), &[targets.len()], targets)?;
        let (op, x) = self.enter(hidden, &ids, context)?;
        op.run_selecting(x, (ids.buffer(), targets), gradient)
    }

    /// Like [`Self::loss_of_targets`], for a loss that is any function of the tokens'
    /// cross-entropies, such as DPO's. It waits for the device.
    ///
    /// `criterion` is given each token's cross-entropy, which is 0 where it has no target. It returns
    /// the loss, and the loss's derivative by each of them. All tensor ranks must return the same.
    ///
    /// ```
    /// use paceline::nn::{Head, Init};
    /// use paceline::{Context, Device, Tensor};
    ///
    /// let device = Device::cpu()?;
    /// let head = Head::new(&mut Init::new(&device, 0), 100, 8)?;
    /// let hidden = Tensor::normal(&device, &[3, 8], 1)?;
    /// let squares = |losses: &[f32]| {
    ///     (losses.iter().map(|it| it * it).sum(), losses.iter().map(|it| 2.0 * it).collect())
    /// };
    /// head.loss_by(hidden, &[2, -1, 9], 1.0, &Context::training(0), squares)?.backward()?;
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn loss_by(
        &self,
        hidden: Tensor,
        targets: &[i32],
        gradient: f32,
        context: &Context,
        criterion: impl FnOnce(&[f32]) -> (f32, Vec<f32>),
    ) -> Result<Tensor> {
        let ids = Tensor::from_ids(self.weight().device(), &[targets.len()], targets)?;
        let (op, x) = self.enter(hidden, &ids, context)?;
        op.run_weighted(x, (ids.buffer(), targets), gradient, criterion)
    }

    /// Checks the arguments, and gives the op with its input: all tokens, in the weights' type.
    fn enter(
        &self,
        hidden: Tensor,
        targets: &Tensor,
        context: &Context,
    ) -> Result<(HeadLoss, Tensor)> {
        let Embedding { weight, split, .. } = &self.0;
        weight.expect_input(NAME, &hidden)?;
        targets.expect_on(NAME, weight.device())?;
        targets.expect_ids_within(NAME, i64::MIN..=self.0.vocabulary() - 1)?;
        let mut x = hidden.to_dtype(weight.dtype())?;
        drop(hidden);
        if let Some(split) = split {
            x = split.enter(x, context)?;
        }
        if x.matrix()[0] != targets.len() {
            return Err(Error::invalid(
                NAME,
                format!("{x:?} does not fit the targets {targets:?}"),
            ));
        }
        let group = split.as_ref().map(|split| split.group.clone());
        Ok((HeadLoss::new(weight, group, &x), x))
    }
}

impl Module for Head {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.0.visit(visitor);
    }
}
