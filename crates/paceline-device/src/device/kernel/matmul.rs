//! The matrix product, and the table look-up that is its one-hot case.

use super::check::{Check, Checker, dense};
use crate::{Buffer, DType, Result};

/// Which axis of a [`Matmul`] operand is contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Major {
    /// The summed axis: the left operand is stored `[m, k]`, the right one `[n, k]`.
    Inner,
    /// The other axis: the left operand is stored `[k, m]`, the right one `[k, n]`.
    Outer,
}

/// An operand of a [`Matmul`].
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    /// Its elements.
    pub buffer: &'a Buffer,
    /// How they are stored.
    pub major: Major,
    /// Elements from one stored row to the next.
    pub stride: usize,
    /// For FP8, and only then: one `f32` that multiplies the operand, aligned to 16 bytes.
    pub scale: Option<&'a Buffer>,
}

impl<'a> Operand<'a> {
    /// A float operand whose rows run along the summed axis.
    pub fn inner(buffer: &'a Buffer, stride: usize) -> Self {
        Self { buffer, major: Major::Inner, stride, scale: None }
    }

    /// A float operand whose columns run along the summed axis.
    pub fn outer(buffer: &'a Buffer, stride: usize) -> Self {
        Self { major: Major::Outer, ..Self::inner(buffer, stride) }
    }

    fn check(&self, checker: &mut Checker<'_>, name: &str, outer: usize, k: usize) -> Result<()> {
        let extent = match self.major {
            Major::Inner => [outer, k, self.stride],
            Major::Outer => [k, outer, self.stride],
        };
        checker.strided(name, self.buffer, self.buffer.dtype(), extent)?;
        checker.scalar("scale", self.scale)
    }
}

/// `out[i, j] = sum over k of left[i, k] * right[j, k] + bias[j] + addend[i, j]`, summed in `f32`.
///
/// Float operands have one type, and `out` has that type or `f32`. FP8 operands are both
/// [`Major::Inner`] and not both E5M2; `k`, `n`, the strides and the addresses are multiples of
/// [`Self::FP8_MULTIPLE`], and `out` has any float type.
#[derive(Clone, Copy, Debug)]
pub struct Matmul<'a> {
    /// `[m, n, k]`.
    pub shape: [usize; 3],
    /// `m` by `k`.
    pub left: Operand<'a>,
    /// `n` by `k`.
    pub right: Operand<'a>,
    /// `[n]`, of the output's type.
    pub bias: Option<&'a Buffer>,
    /// Stored like `out`. May be `out`.
    pub addend: Option<&'a Buffer>,
    /// `[m, n]`.
    pub out: &'a Buffer,
    /// Elements from one row of `out` to the next.
    pub out_stride: usize,
    /// Lets FP8 tensor cores keep partial sums in their reduced precision.
    pub fast_accumulation: bool,
}

impl<'a> Matmul<'a> {
    /// What FP8 tensor cores need their dimensions to be multiples of.
    pub const FP8_MULTIPLE: usize = 16;

    /// The plain product into a dense `out`.
    pub fn new(shape: [usize; 3], left: Operand<'a>, right: Operand<'a>, out: &'a Buffer) -> Self {
        let out_stride = shape[1];
        Self {
            shape,
            left,
            right,
            bias: None,
            addend: None,
            out,
            out_stride,
            fast_accumulation: false,
        }
    }

    fn check_fp8(&self, checker: &Checker<'_>) -> Result<()> {
        let Self { left, right, out, out_stride, shape: [_, n, k], .. } = *self;
        let types = [checker.fp8(left.buffer)?, checker.fp8(right.buffer)?];
        checker.require(types != [DType::F8E5M2; 2], "cannot multiply E5M2 by E5M2")?;
        let addresses = [left.buffer, right.buffer, out].map(|buffer| buffer.address() as usize);
        let sizes = [n, k, left.stride, right.stride, out_stride];
        checker.require(
            [left, right]
                .iter()
                .all(|operand| operand.major == Major::Inner && operand.scale.is_some())
                && sizes.iter().chain(&addresses).all(|size| size % Self::FP8_MULTIPLE == 0),
            "FP8 operands need scales, a contiguous summed axis and padding",
        )?;
        checker.device.info().expect_fp8()
    }
}

impl Check for Matmul<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let [m, n, k] = self.shape;
        let [left, right] = [self.left, self.right].map(|operand| operand.buffer.dtype());
        let out = checker.float(self.out)?;
        if left.fp8_limit().is_some() {
            self.check_fp8(checker)?;
        } else {
            let unscaled = self.left.scale.or(self.right.scale).is_none();
            checker.require(
                left.is_float() && left == right && [left, DType::F32].contains(&out) && unscaled,
                format_args!("cannot multiply {left} by {right} into {out}"),
            )?;
        }
        self.left.check(checker, "left", m, k)?;
        self.right.check(checker, "right", n, k)?;
        checker.exact("bias", self.bias, out, n)?;
        checker.strided("addend", self.addend, out, [m, n, self.out_stride])?;
        checker.strided("out", self.out, out, [m, n, self.out_stride])?;
        checker.multiplies(left, self.shape);
        Ok(())
    }
}

/// `batch` plain [`Matmul`]s of one shape, whose dense matrices lie end to end in each buffer.
#[derive(Clone, Copy, Debug)]
pub struct BatchedMatmul<'a> {
    /// The number of products.
    pub batch: usize,
    /// `[m, n, k]` of each.
    pub shape: [usize; 3],
    /// How the left and the right matrices are stored.
    pub majors: [Major; 2],
    /// `batch` matrices of `m` by `k`.
    pub left: &'a Buffer,
    /// `batch` matrices of `n` by `k`.
    pub right: &'a Buffer,
    /// `[batch, m, n]`.
    pub out: &'a Buffer,
}

impl BatchedMatmul<'_> {
    /// Calls `run` with product number `index`, whose buffers also hold all later ones.
    ///
    /// # Panics
    /// If a buffer is shorter than `index` matrices, which none of a checked kernel is.
    pub fn with_product<T>(&self, index: usize, run: impl FnOnce(&Matmul<'_>) -> T) -> T {
        let [m, n, k] = self.shape;
        let [left, right, out] = [(self.left, [m, k]), (self.right, [n, k]), (self.out, [m, n])]
            .map(|(all, [rows, columns])| {
                all.skip(dense(&[index, rows, columns])).expect("the product is within the batch")
            });
        let operand = |buffer, major, outer| match major {
            Major::Inner => Operand::inner(buffer, k),
            Major::Outer => Operand::outer(buffer, outer),
        };
        let (left, right) = (operand(&left, self.majors[0], m), operand(&right, self.majors[1], n));
        run(&Matmul::new(self.shape, left, right, &out))
    }
}

impl Check for BatchedMatmul<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (batch, [m, n, k], dtype) = (self.batch, self.shape, checker.float(self.left)?);
        checker.exact("left", self.left, dtype, dense(&[batch, m, k]))?;
        checker.exact("right", self.right, dtype, dense(&[batch, n, k]))?;
        checker.exact("out", self.out, dtype, dense(&[batch, m, n]))?;
        checker.multiplies(dtype, [dense(&[batch, m]), n, k]);
        Ok(())
    }
}

/// `out[t] = table[ids[t] - first_id]`, and zeros where the table has no such row.
#[derive(Clone, Copy, Debug)]
pub struct Embedding<'a> {
    /// `[rows, width]`.
    pub table: &'a Buffer,
    /// `i32`, `[tokens]`.
    pub ids: &'a Buffer,
    /// `[tokens, width]`.
    pub out: &'a Buffer,
    /// Rows of the table.
    pub rows: usize,
    /// Columns of the table.
    pub width: usize,
    /// The id of the table's first row, where the vocabulary is split over ranks.
    pub first_id: usize,
}

impl Check for Embedding<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (dtype, len) = (checker.float(self.table)?, dense(&[self.ids.len(), self.width]));
        checker.spanning("table", self.table, dtype, dense(&[self.rows, self.width]), len)?;
        checker.exact("ids", self.ids, DType::I32, self.ids.len())?;
        checker.exact("out", self.out, dtype, len)
    }
}

/// Adds `gradient[t]` to row `ids[t] - first_id` of `out`, where it has such a row.
#[derive(Clone, Copy, Debug)]
pub struct EmbeddingBackward<'a> {
    /// `[tokens, width]`.
    pub gradient: &'a Buffer,
    /// `i32`, `[tokens]`.
    pub ids: &'a Buffer,
    /// `f32`, `[rows, width]`.
    pub out: &'a Buffer,
    /// Rows of the table.
    pub rows: usize,
    /// Columns of the table.
    pub width: usize,
    /// The id of the table's first row.
    pub first_id: usize,
}

impl Check for EmbeddingBackward<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let (dtype, len) = (checker.float(self.gradient)?, dense(&[self.ids.len(), self.width]));
        checker.exact("gradient", self.gradient, dtype, len)?;
        checker.exact("ids", self.ids, DType::I32, self.ids.len())?;
        checker.spanning("out", self.out, DType::F32, dense(&[self.rows, self.width]), 2 * len)
    }
}
