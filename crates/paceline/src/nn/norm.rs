//! LayerNorm and RMSNorm.

use paceline_device::kernel;

use super::{Init, Layer, Module, Start, Visitor};
use crate::ops::{Normalize, expect_tokens_of};
use crate::parameter::Placement;
use crate::tensor::tape::dropping_if;
use crate::{Context, Error, Parameter, Result, Tensor};

/// Which norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NormKind {
    /// LayerNorm, with a weight and a bias.
    Layer,
    /// RMSNorm, with a weight.
    Rms,
    /// RMSNorm that multiplies by `1 + weight`, whose weight starts at zero.
    ZeroCenteredRms,
}

impl NormKind {
    fn start(self) -> Start {
        Start::Constant(if self == Self::ZeroCenteredRms { 0.0 } else { 1.0 })
    }
}

/// LayerNorm or RMSNorm over the last axis.
#[derive(Clone, Debug)]
pub struct Norm(pub(super) Normalize);

impl Norm {
    /// A norm of `width` elements, with `epsilon` under its root.
    pub fn new(init: &mut Init, kind: NormKind, width: usize, epsilon: f32) -> Result<Self> {
        let placement = init.whole(&[width]);
        Self::placed(init, kind, placement, epsilon)
    }

    /// `[width]`.
    pub fn weight(&self) -> &Parameter {
        &self.0.weight
    }

    /// `[width]`, in a LayerNorm.
    pub fn bias(&self) -> Option<&Parameter> {
        self.0.bias.as_ref()
    }

    pub(super) fn expect_input(&self, x: &Tensor, context: &Context) -> Result<()> {
        self.weight().expect_input("norm", x)?;
        expect_tokens_of("norm", self.weight(), x, context)
    }

    pub(super) fn placed(
        init: &mut Init,
        kind: NormKind,
        placement: Placement,
        epsilon: f32,
    ) -> Result<Self> {
        if !(0.0..f32::INFINITY).contains(&epsilon) {
            let reason = format!("epsilon is {epsilon}, and must be finite and at least 0");
            return Err(Error::invalid("norm", reason));
        }
        let weight = init.make(placement.clone(), kind.start(), false)?;
        let (kind, bias) = match kind {
            NormKind::Layer => {
                (kernel::NormKind::Layer, Some(init.make(placement, Start::Constant(0.0), false)?))
            }
            NormKind::Rms => (kernel::NormKind::Rms, None),
            NormKind::ZeroCenteredRms => (kernel::NormKind::ZeroCenteredRms, None),
        };
        Ok(Self(Normalize { kind, epsilon, weight, bias, finds_amax: init.fp8 }))
    }
}

impl Module for Norm {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.parameter("weight", &mut self.0.weight);
        self.0.bias.iter_mut().for_each(|bias| visitor.parameter("bias", bias));
    }
}

impl Layer for Norm {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.expect_input(input, context)?;
        let x = input.to_dtype(self.weight().dtype())?;
        dropping_if(context.recompute.norms, || self.0.run(x))
    }
}
