//! The matrix product, in tiles of the output that threads share.

use std::ops::Range;

use super::math::{add, scale};
use super::product::{Matrix, Sums, Write, ignores_cuts, product};
use super::scratch::Scratch;
use super::view::{View, scalar};
use super::workers::{Workers, cut, run};
use crate::DType;
use crate::kernel::{BatchedMatmul, Major, Matmul, Operand};

/// The summed axis goes in runs of this, each summed from zero. It fixes the bits.
const DEPTH: usize = 256;

/// The largest tile. Its columns of the right operand fill half of a small second-level cache, and
/// its rows repay packing them.
const LARGEST: [usize; 2] = [528, 256];

/// The smallest tile that a product is cut into for more threads.
const SMALLEST: [usize; 2] = [48, 64];

/// Multiply-adds that are worth waking a thread for.
const WORTH_A_TASK: usize = 1 << 21;

/// The `[rows, columns]` of a tile: large, but so that the threads finish together.
fn tile_shape([m, n, k]: [usize; 3], threads: usize) -> [usize; 2] {
    let threads = if ignores_cuts() { threads } else { 8 };
    let even =
        |len: usize, most: usize, unit| len.div_ceil(len.div_ceil(most)).next_multiple_of(unit);
    let mut most = LARGEST;
    loop {
        let [rows, columns] = [even(m, most[0], 6), even(n, most[1], SMALLEST[1])];
        let tiles = m.div_ceil(rows) * n.div_ceil(columns);
        let is_balanced = 16 * tiles >= 15 * tiles.next_multiple_of(threads);
        if is_balanced || rows.min(m) * columns.min(n) * k < 2 * WORTH_A_TASK || most == SMALLEST {
            return [rows, columns];
        }
        let side = usize::from(most[0] == SMALLEST[0] || (2 * most[0] < most[1]));
        most[side] = (most[side] / 2).max(SMALLEST[side]);
    }
}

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
    let [m, n, _] = kernel.shape;
    if m == 0 || n == 0 {
        return;
    }
    #[cfg(target_arch = "x86_64")]
    if super::one_row::takes(kernel) {
        return super::one_row::matmul(workers, kernel);
    }
    let [height, width] = tile_shape(kernel.shape, workers.threads());
    let across = n.div_ceil(width);
    workers.each(m.div_ceil(height) * across, &|tile| {
        let (rows, columns) = (run(tile / across, height, m), run(tile % across, width, n));
        Tile { kernel, rows, columns }.compute();
    });
}

/// With enough products each thread takes whole ones, and otherwise all threads share each.
pub(super) fn batched(workers: &Workers, kernel: &BatchedMatmul<'_>) {
    if kernel.out.is_empty() {
        return;
    }
    let alone = Workers::default();
    let (across, within) =
        if kernel.batch >= 2 * workers.threads() { (workers, &alone) } else { (&alone, workers) };
    across
        .each(kernel.batch, &|index| kernel.with_product(index, |product| matmul(within, product)));
}

/// A rectangle of the output.
struct Tile<'a> {
    kernel: &'a Matmul<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Tile<'_> {
    fn start(&self, row: usize) -> usize {
        row * self.kernel.out_stride + self.columns.start
    }

    fn compute(&self) {
        let Matmul { shape: [.., k], left, bias, addend, out, out_stride, .. } = *self.kernel;
        let (shape, out) = ([self.rows.len(), self.columns.len()], View::new(out));
        if out.dtype == DType::F32 && k > 0 && left.scale.or(bias).or(addend).is_none() {
            let span = (shape[0] - 1) * out_stride + shape[1];
            let start = out.pointer(self.start(self.rows.start), span);
            // SAFETY: the tile is inside `out`, which overlaps no operand, and is this task's alone.
            return self.sum(unsafe { Sums::strided(start, shape, out_stride) });
        }
        let mut sums = Scratch::new(shape[0] * shape[1]);
        match k {
            0 => sums.fill(0.0),
            _ => self.sum(Sums::dense(&mut sums, shape[1])),
        }
        self.finish(&mut sums);
    }

    fn sum(&self, mut sums: Sums<'_>) {
        let Matmul { shape: [.., k], ref left, ref right, .. } = *self.kernel;
        let converted = if left.buffer.dtype() == DType::F32 { 0 } else { k.min(DEPTH) };
        let mut left_spare = Scratch::new(self.rows.len() * converted);
        let mut right_spare = Scratch::new(self.columns.len() * converted);
        for inner in cut(0..k, DEPTH) {
            let left = panel(left, self.rows.clone(), inner.clone(), &mut left_spare);
            let right = panel(right, self.columns.clone(), inner.clone(), &mut right_spare);
            let write = if inner.start == 0 { Write::Replace } else { Write::Add };
            product(left, right, inner.len(), sums.reborrow(), write);
        }
    }

    /// Scales the sums, adds the bias and the addend, and stores them.
    fn finish(&self, sums: &mut [f32]) {
        let Matmul { left, right, bias, addend, out, .. } = *self.kernel;
        if let Some((left, right)) = left.scale.zip(right.scale) {
            scale(sums, scalar(left) * scalar(right));
        }
        let biases = bias.map(|bias| View::new(bias).read(self.columns.clone()));
        let mut addends = Scratch::new(self.columns.len());
        for (row, sums) in self.rows.clone().zip(sums.chunks_exact_mut(self.columns.len())) {
            if let Some(biases) = &biases {
                add(sums, biases);
            }
            if let Some(addend) = addend {
                View::new(addend).load(self.start(row), &mut addends);
                add(sums, &addends);
            }
            View::new(out).store(self.start(row), sums);
        }
    }
}
