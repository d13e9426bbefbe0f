//! Conversion to and from FP8, with one scale for each tensor.

use super::Matmul;
use super::check::{Check, Checker, dense};
use crate::{Buffer, Result};

/// The largest magnitude: NaN if any element is NaN, and zero if there is none.
#[derive(Clone, Copy, Debug)]
pub struct AbsMax<'a> {
    /// Any length.
    pub input: &'a Buffer,
    /// One `f32`.
    pub out: &'a Buffer,
}

impl Check for AbsMax<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        checker.alike(&[("input", self.input)])?;
        checker.scalar("out", self.out)
    }
}

/// Converts a matrix to FP8 as it stands, transposed, or both in one pass.
///
/// With `limit` the format's largest value and `m = max(amax, FLOOR)`, each element becomes
/// `x * (limit / m)` rounded to nearest even and saturated, and `scale` is `m / limit`. If `amax`
/// is infinite or NaN, `m` is NaN, so that saturation hides nothing. Each output is padded with
/// zeros, on both axes, to [`Self::padded`] sizes.
#[derive(Clone, Copy, Debug)]
pub struct Quantize<'a> {
    /// `[rows, columns]`.
    pub input: &'a Buffer,
    /// `[rows, columns]`.
    pub shape: [usize; 2],
    /// One `f32`: the input's [`AbsMax`].
    pub amax: &'a Buffer,
    /// `[padded rows, padded columns]`.
    pub out: Option<&'a Buffer>,
    /// `[padded columns, padded rows]`, of the same format.
    pub transposed: Option<&'a Buffer>,
    /// Receives one `f32`, which turns the outputs back.
    pub scale: &'a Buffer,
}

impl Quantize<'_> {
    /// The least amax. It keeps the multiplier finite, and a product of two scales normal.
    pub const FLOOR: f32 = 1e-12;

    /// An axis's length in the outputs.
    pub fn padded(len: usize) -> usize {
        len.next_multiple_of(Matmul::FP8_MULTIPLE)
    }
}

impl Check for Quantize<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        checker.exact("input", self.input, checker.float(self.input)?, dense(&self.shape))?;
        let Some(first) = self.out.or(self.transposed) else {
            return checker.require(false, "has no output");
        };
        let (format, len) = (checker.fp8(first)?, dense(&self.shape.map(Self::padded)));
        checker.exact("out", self.out, format, len)?;
        checker.exact("transposed", self.transposed, format, len)?;
        checker.scalar("amax", self.amax)?;
        checker.scalar("scale", self.scale)
    }
}

/// `out = input * scale`.
#[derive(Clone, Copy, Debug)]
pub struct Dequantize<'a> {
    /// FP8, of any length.
    pub input: &'a Buffer,
    /// One `f32`.
    pub scale: &'a Buffer,
    /// Floats, of the same length.
    pub out: &'a Buffer,
}

impl Check for Dequantize<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        checker.exact("input", self.input, checker.fp8(self.input)?, self.out.len())?;
        checker.alike(&[("out", self.out)])?;
        checker.scalar("scale", self.scale)
    }
}
