//! Layers without parameters.

use paceline_device::kernel::Function;

use super::{Layer, Module, Visitor};
use crate::tensor::elements;
use crate::tensor::tape::dropping_if;
use crate::{Context, Error, Result, Tensor, ops};

/// An activation function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// GELU, by the error function.
    Gelu,
    /// GELU by the tanh approximation, as in GPT-2.
    GeluTanh,
    /// `x * sigmoid(x)`.
    Silu,
}

impl Module for Activation {
    fn visit(&mut self, _: &mut Visitor<'_>) {}
}

impl Layer for Activation {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        dropping_if(context.recompute.activation, || match self {
            Self::Relu => input.map("relu", Function::Relu),
            Self::Gelu => input.map("gelu", Function::Gelu),
            Self::GeluTanh => input.map("gelu", Function::GeluTanh),
            Self::Silu => input.map("silu", Function::Silu),
        })
    }
}

/// In training, zeroes elements at random and scales the others up to keep the mean.
///
/// The mask does not depend on how a batch is cut, provided that the input's first axis counts the
/// samples. Between a column and a row linear layer, every tensor rank draws the same one.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    probability: f32,
}

impl Dropout {
    /// Drops each element with `probability`, which must be at least 0 and below 1.
    pub fn new(probability: f32) -> Self {
        Self { probability }
    }

    pub(super) fn probability(&self) -> f32 {
        self.probability
    }

    pub(super) fn is_active(&self, context: &Context) -> bool {
        context.is_training() && self.probability != 0.0
    }

    pub(super) fn check(probability: f32) -> Result<()> {
        if (0.0..1.0).contains(&probability) {
            return Ok(());
        }
        Err(Error::invalid(
            "dropout",
            format!("the probability {probability} is not at least 0 and below 1"),
        ))
    }

    /// Like [`Layer::forward`], in place if nothing else holds `x`.
    pub(super) fn apply(&self, x: Tensor, context: &mut Context) -> Result<Tensor> {
        x.expect_float("dropout")?;
        Self::check(self.probability)?;
        let row_len = elements(x.shape().get(1..).unwrap_or_default());
        let (sample_len, offset) = match &context.split {
            Some(split) if split.is_share(&x) => {
                (split.sequence.wrapping_mul(row_len), split.own(row_len).start)
            }
            _ => (row_len, 0),
        };
        match context.mask(self.probability, sample_len, offset) {
            Some(mask) => ops::dropout(x, mask),
            None => Ok(x),
        }
    }
}

impl Module for Dropout {
    fn visit(&mut self, _: &mut Visitor<'_>) {}
}

impl Layer for Dropout {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.apply(input.clone(), context)
    }
}
