//! LayerNorm and RMSNorm.

use super::check::{Check, Checker, dense};
use crate::{Buffer, DType, Result};

/// Which statistics of a row are taken out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// `(x - mean(x)) / sqrt(variance(x) + epsilon)`.
    Layer,
    /// `x / sqrt(mean(x^2) + epsilon)`.
    Rms,
}

/// Where the rows to normalize lie: `groups` of them side by side for each token, as heads do.
/// Elements between one token's last row and the next token are neither read nor written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// Tokens.
    pub tokens: usize,
    /// Rows in each token.
    pub groups: usize,
    /// Elements in each row.
    pub width: usize,
    /// Elements from one token to the next.
    pub stride: usize,
}

impl Rows {
    /// The rows of a dense `[tokens, width]`.
    pub fn dense(tokens: usize, width: usize) -> Self {
        Self { tokens, groups: 1, width, stride: width }
    }

    fn extent(self) -> [usize; 3] {
        [self.tokens, dense(&[self.groups, self.width]), self.stride]
    }
}

/// `out = normalized(input) * weight + bias`, rounded once.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    /// LayerNorm or RMSNorm.
    pub kind: NormKind,
    /// The layout of `input`, `out` and both buffers of `residual`.
    pub rows: Rows,
    /// Added under the root.
    pub epsilon: f32,
    /// The rows.
    pub input: &'a Buffer,
    /// `(addend, sum)`: writes `sum = input + addend` and normalizes that, with the bits of a
    /// separate add and norm. `sum` may be `addend`.
    pub residual: Option<(&'a Buffer, &'a Buffer)>,
    /// `[width]`.
    pub weight: &'a Buffer,
    /// `[width]`.
    pub bias: Option<&'a Buffer>,
    /// The result.
    pub out: &'a Buffer,
    /// Receives the largest magnitude in `out`.
    pub amax: Option<&'a Buffer>,
}

impl Check for Norm<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (dtype, extent) = (checker.float(self.input)?, self.rows.extent());
        let (addend, sum) = self.residual.unzip();
        checker.strided("input", self.input, dtype, extent)?;
        checker.strided("addend", addend, dtype, extent)?;
        checker.strided("sum", sum, dtype, extent)?;
        checker.exact("weight", self.weight, dtype, self.rows.width)?;
        checker.exact("bias", self.bias, dtype, self.rows.width)?;
        checker.strided("out", self.out, dtype, extent)?;
        checker.scalar("amax", self.amax)
    }
}

/// The gradients of [`Norm`]. It takes each row's statistics again, since it reads the row anyway.
#[derive(Clone, Copy, Debug)]
pub struct NormBackward<'a> {
    /// LayerNorm or RMSNorm.
    pub kind: NormKind,
    /// The layout of `input`, `gradient`, `addend` and `out`.
    pub rows: Rows,
    /// Added under the root.
    pub epsilon: f32,
    /// What the forward normalized.
    pub input: &'a Buffer,
    /// `[width]`.
    pub weight: &'a Buffer,
    /// The gradient of the forward's output.
    pub gradient: &'a Buffer,
    /// Added to the input's gradient, once that is rounded.
    pub addend: Option<&'a Buffer>,
    /// The input's gradient. May be `gradient` or `addend`.
    pub out: &'a Buffer,
    /// `f32`, `[width]`: the sum over all rows is added to it.
    pub weight_gradient: Option<&'a Buffer>,
    /// `f32`, `[width]`: the same for the bias.
    pub bias_gradient: Option<&'a Buffer>,
    /// Receives the largest magnitude in `out`.
    pub amax: Option<&'a Buffer>,
}

impl Check for NormBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (dtype, extent) = (checker.float(self.input)?, self.rows.extent());
        checker.strided("input", self.input, dtype, extent)?;
        checker.exact("weight", self.weight, dtype, self.rows.width)?;
        checker.strided("gradient", self.gradient, dtype, extent)?;
        checker.strided("addend", self.addend, dtype, extent)?;
        checker.strided("out", self.out, dtype, extent)?;
        checker.exact("weight_gradient", self.weight_gradient, DType::F32, self.rows.width)?;
        checker.exact("bias_gradient", self.bias_gradient, DType::F32, self.rows.width)?;
        checker.scalar("amax", self.amax)
    }
}
