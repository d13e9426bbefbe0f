//! The unit that transformer blocks are made of: norm, mix, add to the residual stream.
//!
//! The add never has a kernel of its own if it can be helped. With nothing between the mixer's
//! last product and the add, that product does it. Otherwise the next sub-layer's norm does.

use super::{Branch, Dropout, Layer, Module, Norm, Visitor};
use crate::{Context, Error, Result, Tensor};

const NAME: &str = "sub-layer";

/// The residual stream on its way from one [`SubLayer`] to the next.
#[derive(Clone, Debug)]
#[must_use]
pub struct Residual {
    x: Tensor,
    /// The last sub-layer's output, if it has not been added yet. It has the type and shape of `x`.
    pending: Option<Tensor>,
}

impl Residual {
    /// The stream that starts as `x`.
    pub fn new(x: &Tensor) -> Self {
        Self { x: x.clone(), pending: None }
    }

    /// The stream's values.
    pub fn into_tensor(self) -> Result<Tensor> {
        match self.pending {
            Some(branch) => self.x.add(&branch),
            None => Ok(self.x),
        }
    }

    /// The stream's values in the type of `norm`, and their norm.
    fn normed(self, norm: &Norm, context: &mut Context) -> Result<(Tensor, Tensor)> {
        norm.expect_input(&self.x, context)?;
        match self {
            Self { x, pending: Some(branch) } if x.dtype() == norm.weight().dtype() => {
                norm.0.run_on_sum(x, branch, context.recompute.norms)
            }
            stream => {
                let x = stream.into_tensor()?.to_dtype(norm.weight().dtype())?;
                Ok((x.clone(), norm.forward(&x, context)?))
            }
        }
    }
}

/// `x + dropout(mixer(norm(x)))`: one half of a transformer block. [`Self::with_norms`] makes one
/// that has a norm after its mixer, as well or instead.
///
/// The mixer is any [`Layer`] whose output has its input's shape, such as
/// [`Attention`](super::Attention), [`FeedForward`](super::FeedForward) or one of your own. Fused
/// kernels, FP8 and [recomputation](Context::recomputing) need nothing from the caller.
///
/// ```
/// use paceline::nn::{FeedForward, FeedForwardConfig, Init, Mlp, Norm, NormKind, Residual, SubLayer};
/// use paceline::{Context, Device, Result, Tensor};
///
/// let device = Device::cpu()?;
/// let (init, config) = (&mut Init::new(&device, 0), FeedForwardConfig::new(16, 48, Mlp::SwiGlu));
/// let mut sub_layer = || -> Result<_> {
///     let norm = Norm::new(init, NormKind::Rms, 16, 1e-5)?;
///     Ok(SubLayer::new(norm, FeedForward::new(init, &config)?))
/// };
/// let (first, second) = (sub_layer()?, sub_layer()?);
///
/// let (x, context) = (Tensor::normal(&device, &[2, 5, 16], 1)?, &mut Context::training(0));
/// let h = first.add_to(Residual::new(&x), context)?;
/// let y = second.add_to(h, context)?.into_tensor()?;
/// assert_eq!(y.shape(), x.shape());
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SubLayer<M> {
    norm: Option<Norm>,
    mixer: M,
    post_norm: Option<Norm>,
    dropout: Dropout,
}

impl<M: Layer> SubLayer<M> {
    /// A sub-layer without dropout.
    pub fn new(norm: Norm, mixer: M) -> Self {
        Self::with_norms(Some(norm), mixer, None)
    }

    /// `x + dropout(post_norm(mixer(norm(x))))`, without the norms that are not given.
    pub fn with_norms(norm: Option<Norm>, mixer: M, post_norm: Option<Norm>) -> Self {
        Self { norm, mixer, post_norm, dropout: Dropout::new(0.0) }
    }

    /// The same sub-layer, with [`Dropout`] on what it adds.
    #[must_use]
    pub fn dropout(self, probability: f32) -> Self {
        Self { dropout: Dropout::new(probability), ..self }
    }

    /// Adds this sub-layer's branch to the stream. Between two sub-layers this saves a pass over
    /// the stream that [`Layer::forward`] would make.
    pub fn add_to(&self, stream: Residual, context: &mut Context) -> Result<Residual> {
        self.add_with(stream, context, M::branch)
    }

    /// For a block's [`Module::visit`]: shows the mixer as `NAME`, and the norms as `NAME_norm` and
    /// `NAME_post_norm`.
    pub fn visit_as(&mut self, name: &str, visitor: &mut Visitor<'_>) {
        visitor.module(format_args!("{name}_norm"), &mut self.norm);
        visitor.module(name, &mut self.mixer);
        visitor.module(format_args!("{name}_post_norm"), &mut self.post_norm);
    }

    pub(super) fn norm(&self) -> Option<&Norm> {
        self.norm.as_ref()
    }

    /// Like [`Self::add_to`], with `mix` in place of the mixer's [`Layer::branch`].
    pub(super) fn add_with(
        &self,
        stream: Residual,
        context: &mut Context,
        mix: impl FnOnce(&M, Tensor, &mut Context) -> Result<Branch>,
    ) -> Result<Residual> {
        Dropout::check(self.dropout.probability())?;
        let (x, normed) = match &self.norm {
            Some(norm) => stream.normed(norm, context)?,
            None => stream.into_tensor().map(|x| (x.clone(), x))?,
        };
        let mut branch = mix(&self.mixer, normed, context)?;
        if let Some(norm) = &self.post_norm {
            branch = norm.forward(&branch.into_tensor(context)?, context)?.into();
        }
        if branch.adds_in_product(&x) && !self.dropout.is_active(context) {
            let x = branch.finish(Some(x), context)?;
            // Dropout would have advanced the stream, and later masks must not depend on the path.
            context.advance();
            return Ok(Residual { x, pending: None });
        }
        let branch = self.dropout.apply(branch.into_tensor(context)?, context)?;
        branch.expect_on(NAME, &x.device())?;
        if branch.shape() != x.shape() {
            let reason = format!("its mixer made {:?} of {:?}", branch.shape(), x.shape());
            return Err(Error::invalid(NAME, reason));
        }
        Ok(Residual { pending: Some(branch.to_dtype(x.dtype())?), x })
    }
}

impl<M: Layer + Clone> Module for SubLayer<M> {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.visit_as("mixer", visitor);
    }
}

impl<M: Layer + Clone> Layer for SubLayer<M> {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.add_to(Residual::new(input), context)?.into_tensor()
    }
}
