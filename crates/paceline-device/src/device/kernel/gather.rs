//! Picking elements along an axis by index, and its gradient.

use super::check::{Check, Checker, dense};
use crate::{Buffer, DType, Result};

/// The sizes of a gather along the middle axis of `[outer, len, inner]`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct GatherShape {
    /// The product of the axes before the indexed one.
    pub outer: usize,
    /// The length of the indexed axis in the input.
    pub len: usize,
    /// Its length in the indices and in the output.
    pub picks: usize,
    /// The product of the axes after it.
    pub inner: usize,
}

impl GatherShape {
    /// Elements in `[outer, len, inner]`.
    pub fn input_len(self) -> usize {
        dense(&[self.outer, self.len, self.inner])
    }

    /// Elements in `[outer, picks, inner]`.
    pub fn out_len(self) -> usize {
        dense(&[self.outer, self.picks, self.inner])
    }
}

/// `out[o, p, i] = input[o, indices[o, p, i], i]`, and zero where the index is outside the axis.
#[derive(Clone, Copy, Debug)]
pub struct Gather<'a> {
    /// The sizes.
    pub shape: GatherShape,
    /// `[outer, len, inner]`.
    pub input: &'a Buffer,
    /// `i32`, `[outer, picks, inner]`.
    pub indices: &'a Buffer,
    /// `[outer, picks, inner]`.
    pub out: &'a Buffer,
}

impl Check for Gather<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (dtype, picked) = (checker.float(self.input)?, self.shape.out_len());
        checker.spanning("input", self.input, dtype, self.shape.input_len(), picked)?;
        checker.exact("indices", self.indices, DType::I32, picked)?;
        checker.exact("out", self.out, dtype, picked)
    }
}

/// The gradient of [`Gather`]'s input: each element gets the sum of the gradients of its picks,
/// added in the order of `p`.
#[derive(Clone, Copy, Debug)]
pub struct GatherBackward<'a> {
    /// The forward's sizes.
    pub shape: GatherShape,
    /// `[outer, picks, inner]`: the gradient of the forward's output.
    pub gradient: &'a Buffer,
    /// `i32`, `[outer, picks, inner]`.
    pub indices: &'a Buffer,
    /// `f32`, `[outer, len, inner]`.
    pub out: &'a Buffer,
}

impl Check for GatherBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (dtype, picked) = (checker.float(self.gradient)?, self.shape.out_len());
        checker.exact("gradient", self.gradient, dtype, picked)?;
        checker.exact("indices", self.indices, DType::I32, picked)?;
        checker.exact("out", self.out, DType::F32, self.shape.input_len())
    }
}
