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
        self.run(hidden, targets, None, context)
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
        self.run(hidden, targets, Some(gradient), context)
    }

    fn run(
        &self,
        hidden: Tensor,
        targets: &Tensor,
        gradient: Option<f32>,
        context: &Context,
    ) -> Result<Tensor> {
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
        HeadLoss::run(weight, group, x, targets.clone(), gradient)
    }
}

impl Module for Head {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.0.visit(visitor);
    }
}
