//! The product of two cache-sized `f32` matrices on one thread.

use gemm_common::Parallelism;

/// An operand, indexed by its own axis and by the summed one.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    pub values: &'a [f32],
    pub outer_stride: usize,
    pub inner_stride: usize,
}

impl<'a> Matrix<'a> {
    /// Rows, `stride` apart, that run along the summed axis.
    pub fn inner(values: &'a [f32], stride: usize) -> Self {
        Self { values, outer_stride: stride, inner_stride: 1 }
    }

    /// Rows, `stride` apart, that run across the summed axis.
    pub fn outer(values: &'a [f32], stride: usize) -> Self {
        Self { values, outer_stride: 1, inner_stride: stride }
    }

    fn holds(self, outer: usize, inner: usize) -> bool {
        (outer - 1) * self.outer_stride + (inner - 1) * self.inner_stride < self.values.len()
    }
}

/// What happens to the output's earlier contents.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Write {
    Replace,
    Add,
}

/// `out[i, j] = sum over k of left[i, k] * right[j, k]`, into a dense `out`. No size is zero.
pub(super) fn product(
    [m, n, k]: [usize; 3],
    left: Matrix<'_>,
    right: Matrix<'_>,
    out: &mut [f32],
    write: Write,
) {
    assert!(left.holds(m, k) && right.holds(n, k) && out.len() >= m * n);
    let gemm = gemm_f32::gemm::f32::get_gemm_fn();
    // SAFETY: the strides stay within the three slices, as just asserted. The crate writes
    // columns, so it is given the transposed product.
    #[rustfmt::skip]
    unsafe {
        gemm(
            n, m, k,
            out.as_mut_ptr(), n as isize, 1, write == Write::Add,
            right.values.as_ptr(), right.inner_stride as isize, right.outer_stride as isize,
            left.values.as_ptr(), left.outer_stride as isize, left.inner_stride as isize,
            1.0, 1.0, false, false, false, Parallelism::None,
        );
    };
}
