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
    /// The same, but it is multiplied by `1 + weight`, which is not rounded to the weight's type.
    ZeroCenteredRms,
}

impl NormKind {
    /// What is added to the weight. Minus zero changes no bit of it.
    pub fn weight_offset(self) -> f32 {
        if self == Self::ZeroCenteredRms { 1.0 } else { -0.0 }
    }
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

    /// The number of rows.
    pub fn count(self) -> usize {
        dense(&[self.tokens, self.groups])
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
    /// [`NormSums`] to use in place of the rows' own.
    pub sums: Option<&'a Buffer>,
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
        check_sums(checker, self.kind, self.rows, self.sums)?;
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
    /// [`NormSums`], with the gradient, to use in place of the rows' own.
    pub sums: Option<&'a Buffer>,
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
        check_sums(checker, self.kind, self.rows, self.sums)?;
        checker.strided("addend", self.addend, dtype, extent)?;
        checker.strided("out", self.out, dtype, extent)?;
        checker.exact("weight_gradient", self.weight_gradient, DType::F32, self.rows.width)?;
        checker.exact("bias_gradient", self.bias_gradient, DType::F32, self.rows.width)?;
        checker.scalar("amax", self.amax)
    }
}

/// The sums that RMSNorm takes over each row, for rows of which several ranks each hold an equal
/// part. With their mean over the ranks, a norm of a part gives that part of the whole row's norm.
#[derive(Clone, Copy, Debug)]
pub struct NormSums<'a> {
    /// The layout of `input` and of the gradient.
    pub rows: Rows,
    /// The rows.
    pub input: &'a Buffer,
    /// `(gradient, weight)`, for backward.
    pub backward: Option<(&'a Buffer, &'a Buffer)>,
    /// Multiplies each sum.
    pub scale: f32,
    /// `f32`, `[rows, 2]`: the sum of `input^2`, and that of `input * gradient * weight` or zero.
    pub out: &'a Buffer,
}

impl Check for NormSums<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (dtype, extent) = (checker.float(self.input)?, self.rows.extent());
        let (gradient, weight) = self.backward.unzip();
        checker.strided("input", self.input, dtype, extent)?;
        checker.strided("gradient", gradient, dtype, extent)?;
        checker.exact("weight", weight, dtype, self.rows.width)?;
        check_sums(checker, NormKind::Rms, self.rows, Some(self.out))
    }
}

fn check_sums(
    checker: &mut Checker<'_>,
    kind: NormKind,
    rows: Rows,
    sums: Option<&Buffer>,
) -> Result<()> {
    checker.require(sums.is_none() || kind == NormKind::Rms, "only plain RMSNorm takes sums")?;
    checker.exact("sums", sums, DType::F32, dense(&[rows.count(), 2]))
}
