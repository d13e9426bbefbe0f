//! The short causal convolution before the delta rule.

use super::check::{Check, Checker, dense};
use crate::{Buffer, DType, Result};

/// What both passes of a [`Convolution`] read.
#[derive(Clone, Copy, Debug)]
pub struct ConvolutionInputs<'a> {
    /// `[batch, sequence, channels]`.
    pub shape: [usize; 3],
    /// The tokens that an output depends on, its own included: 1 to [`Self::MOST_TAPS`].
    pub taps: usize,
    /// `i32`, `[tokens]`: each token's index within its document. By default, that in its sequence.
    pub positions: Option<&'a Buffer>,
    /// Of that shape.
    pub input: &'a Buffer,
    /// `[channels, taps]`. The last tap is the token's own.
    pub weight: &'a Buffer,
}

impl ConvolutionInputs<'_> {
    /// The limit on `taps`.
    pub const MOST_TAPS: usize = 8;
}

impl Check for ConvolutionInputs<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (Self { shape: [batch, sequence, channels], taps, .. }, most) =
            (*self, Self::MOST_TAPS);
        checker.require(
            (1..=most).contains(&taps),
            format_args!("has 1 to {most} taps, not {taps}"),
        )?;
        let dtype = checker.float(self.input)?;
        checker.exact("positions", self.positions, DType::I32, dense(&[batch, sequence]))?;
        checker.exact("input", self.input, dtype, dense(&self.shape))?;
        checker.exact("weight", self.weight, dtype, dense(&[channels, taps]))
    }
}

/// `out[t] = silu(sum over j of weight[taps - 1 - j] * input[t - j])` in each channel, rounded once.
/// Tokens before a document's first count as zeros.
#[derive(Clone, Copy, Debug)]
pub struct Convolution<'a> {
    /// What it reads.
    pub inputs: ConvolutionInputs<'a>,
    /// Shaped like the input.
    pub out: &'a Buffer,
}

impl Check for Convolution<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        self.inputs.check(checker)?;
        checker.exact("out", self.out, self.inputs.input.dtype(), self.inputs.input.len())
    }
}

/// The gradients of [`Convolution`].
#[derive(Clone, Copy, Debug)]
pub struct ConvolutionBackward<'a> {
    /// What the forward read.
    pub inputs: ConvolutionInputs<'a>,
    /// The gradient of its output.
    pub gradient: &'a Buffer,
    /// The input's gradient.
    pub out: &'a Buffer,
    /// `f32`, shaped like the weight: the sum over all tokens is added to it.
    pub weight_gradient: Option<&'a Buffer>,
}

impl Check for ConvolutionBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Self { inputs, gradient, out, weight_gradient } = *self;
        Convolution { inputs, out }.check(checker)?;
        checker.exact("gradient", gradient, out.dtype(), out.len())?;
        checker.exact("weight_gradient", weight_gradient, DType::F32, inputs.weight.len())
    }
}
