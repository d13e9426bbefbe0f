//! The matrix product, in tiles of the output that the shape alone fixes.

use std::ops::Range;

use super::math::{add, scale};
use super::product::{Matrix, Write, product};
use super::scratch::Scratch;
use super::view::{View, scalar};
use super::workers::{Workers, cut, run};
use crate::DType;
use crate::kernel::{Major, Matmul, Operand};

/// `[m, n, k]` of one product: its operands and its sums fit the second-level cache.
const TILE: [usize; 3] = [256, 128, 256];

/// Part of an operand as `f32`: where it lies if it has that type, or else converted into `spare`.
fn panel<'a>(
    operand: &Operand<'a>,
    outer: Range<usize>,
    inner: Range<usize>,
    spare: &'a mut [f32],
) -> Matrix<'a> {
    let (rows, columns, matrix): (_, _, fn(_, _) -> _) = match operand.major {
        Major::Inner => (outer, inner, Matrix::inner),
        Major::Outer => (inner, outer, Matrix::outer),
    };
    let (view, stride) = (View::new(operand.buffer), operand.stride);
    let start = rows.start * stride + columns.start;
    if view.dtype == DType::F32 {
        // SAFETY: a product writes only to `out`, which overlaps no operand.
        let values = unsafe { view.slice(start, (rows.len() - 1) * stride + columns.len()) };
        return matrix(values, stride);
    }
    view.load_rows(start, stride, columns.len(), &mut spare[..rows.len() * columns.len()]);
    matrix(spare, columns.len())
}

pub(super) fn matmul(workers: &Workers, kernel: &Matmul<'_>) {
    let [m, n, k] = kernel.shape;
    let across = n.div_ceil(TILE[1]);
    workers.each(m.div_ceil(TILE[0]) * across, &|tile| {
        let (rows, columns) = (run(tile / across, TILE[0], m), run(tile % across, TILE[1], n));
        let mut sums = Scratch::filled(rows.len() * columns.len(), 0.0);
        let [left, right] =
            &mut [&rows, &columns].map(|run| Scratch::new(run.len() * k.min(TILE[2])));
        for inner in cut(0..k, TILE[2]) {
            let left = panel(&kernel.left, rows.clone(), inner.clone(), left);
            let right = panel(&kernel.right, columns.clone(), inner.clone(), right);
            product([rows.len(), columns.len(), inner.len()], left, right, &mut sums, Write::Add);
        }
        finish(kernel, rows, columns, &mut sums);
    });
}

/// Scales a tile's sums, adds the bias and the addend, and stores them.
fn finish(kernel: &Matmul<'_>, rows: Range<usize>, columns: Range<usize>, sums: &mut [f32]) {
    if let Some((left, right)) = kernel.left.scale.zip(kernel.right.scale) {
        scale(sums, scalar(left) * scalar(right));
    }
    let biases = kernel.bias.map(|bias| View::new(bias).read(columns.clone()));
    let mut addends = Scratch::new(columns.len());
    for (row, sums) in rows.zip(sums.chunks_exact_mut(columns.len())) {
        let start = row * kernel.out_stride + columns.start;
        if let Some(biases) = &biases {
            add(sums, biases);
        }
        if let Some(addend) = kernel.addend {
            View::new(addend).load(start, &mut addends);
            add(sums, &addends);
        }
        View::new(kernel.out).store(start, sums);
    }
}
