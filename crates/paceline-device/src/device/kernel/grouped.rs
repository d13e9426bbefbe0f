//! Products of rows that are grouped by expert, each group with its own matrix.
//!
//! Only the device knows where the groups lie. So the buffers have room for the most rows that there
//! can be, and these kernels neither read nor write a row past the last group.

use super::check::{Check, Checker, dense};
use super::{Major, Operand, Router};
use crate::{Buffer, DType, Result};

/// Which rows belong to which expert.
#[derive(Clone, Copy, Debug)]
pub struct Groups<'a> {
    /// `i32`, `[experts + 1]`, rising from 0 to at most `rows`: the bounds of the groups.
    pub offsets: &'a Buffer,
    /// The rows that the buffers have room for.
    pub rows: usize,
    /// About how many of them are in use, for the cost.
    pub expected_rows: usize,
}

impl Groups<'_> {
    /// The number of groups.
    pub fn experts(&self) -> usize {
        self.offsets.len().saturating_sub(1)
    }

    pub(super) fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (rows, experts) = (self.rows, self.experts());
        checker.require(
            (1..=Router::MOST_EXPERTS).contains(&experts) && rows <= 1 << 29,
            format_args!("cannot take {rows} rows in {experts} groups"),
        )?;
        checker.exact("offsets", self.offsets, DType::I32, experts + 1)
    }

    /// `buffer` has exactly room for the rows, of `width` elements each.
    pub(super) fn check_rows(
        &self,
        checker: &mut Checker<'_>,
        (name, buffer): (&str, &Buffer),
        dtype: DType,
        width: usize,
    ) -> Result<()> {
        let len = dense(&[self.rows, width]);
        checker
            .require(buffer.len() <= len, format_args!("{name} has more than {len} elements"))?;
        checker.spanning(name, buffer, dtype, len, dense(&[self.expected_rows, width]))
    }
}

/// An operand with a row for each row of the groups.
#[derive(Clone, Copy, Debug)]
pub struct GroupedRows<'a> {
    /// The rows as they are stored.
    pub buffer: &'a Buffer,
    /// Elements from one of them to the next.
    pub stride: usize,
    /// `i32`: which of them each row is, or zeros if it names none. By default they are in order.
    pub tokens: Option<&'a Buffer>,
    /// As [`Operand::scale`].
    pub scale: Option<&'a Buffer>,
}

impl GroupedRows<'_> {
    /// The number of stored rows.
    pub fn height(&self) -> usize {
        self.buffer.len().checked_div(self.stride).unwrap_or(0)
    }

    fn check(&self, checker: &mut Checker<'_>, groups: Groups<'_>, width: usize) -> Result<()> {
        let Self { buffer, stride, tokens, scale } = *self;
        checker
            .require(stride >= width, format_args!("has rows of {width} only {stride} apart"))?;
        let span = if tokens.is_some() { 0 } else { dense(&[groups.rows, stride]) };
        let used = dense(&[groups.expected_rows.min(self.height()), width]);
        checker.spanning("rows", buffer, buffer.dtype(), span, used)?;
        checker.exact("tokens", tokens, DType::I32, groups.rows)?;
        checker.scalar("scale", scale)
    }
}

/// A matrix for each expert.
#[derive(Clone, Copy, Debug)]
pub struct Stack<'a> {
    /// The first expert's.
    pub first: Operand<'a>,
    /// Elements from the start of one to that of the next.
    pub step: usize,
}

/// `out[r, j] = sum over k of left[r, k] * right[e][j, k]`, where row `r` is expert `e`'s.
///
/// The operands have the type of `out`. Or both are FP8 with scales, the right one is E4M3 and
/// [`Major::Inner`], and the product may [accumulate fast](super::Matmul::fast_accumulation).
#[derive(Clone, Copy, Debug)]
pub struct GroupedMatmul<'a> {
    /// The rows.
    pub groups: Groups<'a>,
    /// `[n, k]`.
    pub shape: [usize; 2],
    /// Rows of `k`.
    pub left: GroupedRows<'a>,
    /// Matrices of `n` by `k`.
    pub right: Stack<'a>,
    /// `[rows, n]`.
    pub out: &'a Buffer,
    /// Adds to `out` instead of overwriting it.
    pub accumulate: bool,
}

impl GroupedMatmul<'_> {
    /// The rows and columns of one of the matrices as it is stored.
    pub fn stored_shape(&self) -> [usize; 2] {
        let [n, k] = self.shape;
        if self.right.first.major == Major::Inner { [n, k] } else { [k, n] }
    }
}

impl Check for GroupedMatmul<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Self { groups, shape: [n, k], left, right: Stack { first, step }, out, .. } = *self;
        let (types, dtype) = ([left.buffer.dtype(), first.buffer.dtype()], checker.float(out)?);
        let suit = match (left.scale, first.scale) {
            (None, None) => types == [dtype; 2],
            (Some(_), Some(_)) => {
                checker.device.info().expect_fp8()?;
                types[0].fp8_limit().is_some()
                    && (types[1], first.major) == (DType::F8E4M3, Major::Inner)
            }
            _ => false,
        };
        checker.require(suit, format_args!("cannot multiply these {types:?} into {dtype}"))?;
        groups.check(checker)?;
        left.check(checker, groups, k)?;
        let ([rows, columns], experts) = (self.stored_shape(), groups.experts());
        checker.require(first.stride >= columns, "has matrices whose rows overlap")?;
        let before_last_row = [[experts - 1, step], [rows.saturating_sub(1), first.stride]];
        let span = before_last_row.iter().map(|it| dense(it)).fold(columns, usize::saturating_add);
        let used = dense(&[experts.min(groups.expected_rows), n, k]);
        checker.spanning(
            "right",
            first.buffer,
            types[1],
            if n.min(k) == 0 { 0 } else { span },
            used,
        )?;
        checker.scalar("scale", first.scale)?;
        groups.check_rows(checker, ("out", out), dtype, n)?;
        checker.multiplies(types[0], [groups.expected_rows, n, k]);
        Ok(())
    }
}

/// The gradient of the matrices: `out[e][i, j] = sum over e's rows r of left[r, i] * right[r, j]`.
///
/// The operands have one float type. Where that is `bf16`, a back end may round the sum to it even
/// if `out` is `f32`.
#[derive(Clone, Copy, Debug)]
pub struct GroupedGradient<'a> {
    /// The rows.
    pub groups: Groups<'a>,
    /// `[m, n]`.
    pub shape: [usize; 2],
    /// Rows of `m`.
    pub left: GroupedRows<'a>,
    /// Rows of `n`.
    pub right: GroupedRows<'a>,
    /// `[experts, m, n]`, of the operands' type or `f32`.
    pub out: &'a Buffer,
    /// Adds to `out` instead of overwriting it.
    pub accumulate: bool,
}

impl Check for GroupedGradient<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Self { groups, shape: [m, n], left, right, out, accumulate } = *self;
        let (dtype, other) = (checker.float(left.buffer)?, right.buffer.dtype());
        checker.require(
            other == dtype
                && [dtype, DType::F32].contains(&out.dtype())
                && left.scale.or(right.scale).is_none(),
            format_args!("cannot multiply {dtype} by {other} into {}", out.dtype()),
        )?;
        groups.check(checker)?;
        left.check(checker, groups, m)?;
        right.check(checker, groups, n)?;
        let experts = groups.experts();
        checker.exact("out", out, out.dtype(), dense(&[experts, m, n]))?;
        if accumulate {
            checker.rewritten(out);
        }
        checker
            .multiplies(dtype, [dense(&[experts, m]), n, groups.expected_rows.div_ceil(experts)]);
        Ok(())
    }
}
