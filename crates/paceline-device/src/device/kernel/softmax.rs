//! The softmax of each row, and its gradient.

use super::check::{Check, Checker, dense};
use crate::{Buffer, Result};

/// `out = exp(input - m) / sum(exp(input - m))` in each row, with `m` the row's largest element.
/// A row that has NaN or infinity, or only minus infinity, becomes all NaN.
#[derive(Clone, Copy, Debug)]
pub struct Softmax<'a> {
    /// `[rows, width]`.
    pub shape: [usize; 2],
    /// `[rows, width]`.
    pub input: &'a Buffer,
    /// `[rows, width]`. May be `input`.
    pub out: &'a Buffer,
}

impl Check for Softmax<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (dtype, len) = (checker.float(self.input)?, dense(&self.shape));
        checker.exact("input", self.input, dtype, len)?;
        checker.exact("out", self.out, dtype, len)
    }
}

/// The gradient of [`Softmax`]'s input: `out = softmax * (gradient - sum(softmax * gradient))`.
#[derive(Clone, Copy, Debug)]
pub struct SoftmaxBackward<'a> {
    /// `[rows, width]`, which is the shape of all three buffers.
    pub shape: [usize; 2],
    /// The forward's output.
    pub softmax: &'a Buffer,
    /// The gradient of the forward's output.
    pub gradient: &'a Buffer,
    /// May be `gradient`.
    pub out: &'a Buffer,
}

impl Check for SoftmaxBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (dtype, len) = (checker.float(self.softmax)?, dense(&self.shape));
        checker.exact("softmax", self.softmax, dtype, len)?;
        checker.exact("gradient", self.gradient, dtype, len)?;
        checker.exact("out", self.out, dtype, len)
    }
}
