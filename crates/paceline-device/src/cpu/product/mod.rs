//! The product of two cache-sized `f32` matrices on one thread.
//!
//! With AVX2 or AVX-512 it runs on our own register tile, and elsewhere on the `gemm` crate. On a
//! Zen 3 core that peaks at about 92 GFLOP/s, the crate gave 60 to 79 on a training step's products
//! and the tile gives about 80 to 90. The tile also reads attention's small operands unpacked.

#[cfg(target_arch = "x86_64")]
mod registers;

use std::marker::PhantomData;

use gemm_common::Parallelism;
use pulp::Arch;

/// An operand, indexed by its own axis and by the summed one. One of its strides is 1.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a> {
    values: &'a [f32],
    outer_stride: usize,
    inner_stride: usize,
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

/// Where a product goes: a rectangle, between whose rows may lie those of other threads.
pub(super) struct Sums<'a> {
    start: *mut f32,
    shape: [usize; 2],
    stride: usize,
    values: PhantomData<&'a mut [f32]>,
}

impl<'a> Sums<'a> {
    /// All of `values`, as rows of `width`.
    pub fn dense(values: &'a mut [f32], width: usize) -> Self {
        let shape = [values.len() / width, width];
        // SAFETY: the rectangle lies within the slice, which stays borrowed.
        unsafe { Self::strided(values.as_mut_ptr(), shape, width) }
    }

    /// `[rows, columns]` from `start` on, with rows `stride` apart.
    ///
    /// # Safety
    /// These elements must be valid, and nothing else may read or write them meanwhile.
    pub unsafe fn strided(start: *mut f32, shape: [usize; 2], stride: usize) -> Self {
        Self { start, shape, stride, values: PhantomData }
    }

    pub fn reborrow(&mut self) -> Sums<'_> {
        Sums { ..*self }
    }
}

/// What happens to the output's earlier contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Write {
    Replace,
    Add,
}

/// Whether an element's bits depend on its own row and column alone, so that a product may be cut
/// into any rectangles.
pub fn ignores_cuts() -> bool {
    cfg!(target_arch = "x86_64") && !matches!(Arch::new(), Arch::Scalar)
}

/// `out[i, j] = sum over k < depth of left[i, k] * right[j, k]`. No size is zero.
pub(super) fn product(
    left: Matrix<'_>,
    right: Matrix<'_>,
    depth: usize,
    out: Sums<'_>,
    write: Write,
) {
    let task = Product::new(left, right, depth, out, write);
    match Arch::new() {
        #[cfg(target_arch = "x86_64")]
        Arch::V3(simd) => registers::multiply::<_, 2, 16>(simd, task),
        #[cfg(target_arch = "x86_64")]
        Arch::V4(simd) => registers::multiply::<_, 4, 64>(simd, task),
        _ => task.by_gemm(),
    }
}

/// The arguments of [`product`], whose operands are known to cover the output and the depth.
struct Product<'a> {
    left: Matrix<'a>,
    right: Matrix<'a>,
    depth: usize,
    out: Sums<'a>,
    write: Write,
}

impl<'a> Product<'a> {
    fn new(left: Matrix<'a>, right: Matrix<'a>, depth: usize, out: Sums<'a>, write: Write) -> Self {
        let [rows, columns] = out.shape;
        assert!(
            rows * columns * depth > 0 && left.holds(rows, depth) && right.holds(columns, depth)
        );
        Self { left, right, depth, out, write }
    }

    #[rustfmt::skip]
    fn by_gemm(self) {
        let Self { left, right, depth, out, write } = self;
        let gemm = gemm_f32::gemm::f32::get_gemm_fn();
        // SAFETY: the strides stay within the operands and the output. The crate writes columns,
        // so it is given the transposed product.
        unsafe {
            gemm(
                out.shape[1], out.shape[0], depth,
                out.start, out.stride as isize, 1, write == Write::Add,
                right.values.as_ptr(), right.inner_stride as isize, right.outer_stride as isize,
                left.values.as_ptr(), left.outer_stride as isize, left.inner_stride as isize,
                1.0, 1.0, false, false, false, Parallelism::None,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small whole numbers, whose products and sums are exact in any order.
    fn check(multiply: fn(Product<'_>)) {
        let values: Vec<_> = (0..60_000).map(|index| (index * 7 % 23 - 11) as f32).collect();
        let layouts = [
            Matrix::inner(&values, 37),
            Matrix::outer(&values[5..], 128),
            Matrix::outer(&values, 301),
        ];
        let at = |matrix: Matrix<'_>, outer: usize, inner: usize| {
            matrix.values[outer * matrix.outer_stride + inner * matrix.inner_stride]
        };
        for [m, n, depth] in [[1, 1, 1], [12, 128, 37], [53, 75, 9]] {
            for (left, right) in
                layouts.into_iter().flat_map(|left| layouts.map(|right| (left, right)))
            {
                for (write, base) in [(Write::Replace, 0.0), (Write::Add, 3.0)] {
                    let mut out = vec![3.0; m * n];
                    multiply(Product::new(left, right, depth, Sums::dense(&mut out, n), write));
                    for (index, &got) in out.iter().enumerate() {
                        let terms =
                            (0..depth).map(|k| at(left, index / n, k) * at(right, index % n, k));
                        assert_eq!(
                            got,
                            base + terms.sum::<f32>(),
                            "{m} x {n}, {write:?}, [{index}]"
                        );
                    }
                }
            }
        }
    }

    #[test]
    fn the_portable_product_is_right() {
        check(|product| product.by_gemm());
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_widest_register_tile_is_right_on_emulated_vectors() {
        check(|product| registers::multiply::<_, 4, 64>(pulp::Scalar512b, product));
    }
}
