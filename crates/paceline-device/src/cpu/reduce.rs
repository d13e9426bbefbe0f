//! Sums and maxima.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

use super::math::{self, vectorized};
use super::scratch::Scratch;
use super::view::View;
use super::workers::{PIECE, TASK, Workers, cut, run};
use crate::Buffer;
use crate::kernel::{AbsMax, Sum, SumSquares};

/// The most tasks that share one long sum.
const PARTS: usize = 64;

/// Columns that one task sums side by side.
const COLUMNS: usize = 128;

/// The largest magnitude that any task has seen, if a kernel was asked for it.
pub(super) struct Amax<'a> {
    out: Option<View<'a>>,
    /// Magnitudes are ordered as their bits are, with NaN above infinity.
    bits: AtomicU32,
}

impl<'a> Amax<'a> {
    pub fn new(out: Option<&'a Buffer>) -> Self {
        Self { out: out.map(View::new), bits: AtomicU32::new(0) }
    }

    pub fn observe(&self, values: &[f32]) {
        if self.out.is_none() {
            return;
        }
        let mut bits = 0;
        vectorized!(for value in values {
            bits = bits.max(value.abs().to_bits());
        });
        if bits > self.bits.load(Ordering::Relaxed) {
            self.bits.fetch_max(bits, Ordering::Relaxed);
        }
    }

    /// Writes it, rounded as the values were when they went into `stored`. Rounding keeps order.
    pub fn finish(self, stored: View<'_>) {
        let Some(out) = self.out else { return };
        let largest = f32::from_bits(self.bits.into_inner());
        let mut value = [if largest.is_nan() { f32::NAN } else { largest }];
        stored.round(&mut value);
        out.store(0, &value);
    }
}

pub(super) fn abs_max(workers: &Workers, &AbsMax { input, out }: &AbsMax<'_>) {
    let (len, input, amax) = (input.len(), View::new(input), Amax::new(Some(out)));
    workers.pieces(len, &|range| amax.observe(&input.read(range)));
    amax.finish(input);
}

/// Adds up `piece_sum` over the pieces of `range`, in an order that its length fixes.
fn total(
    workers: &Workers,
    input: View<'_>,
    range: Range<usize>,
    piece_sum: &(dyn Fn(&[f32]) -> f64 + Sync),
) -> f64 {
    let part_sum = |part: Range<usize>| {
        let pieces = cut(range.start + part.start..range.start + part.end, PIECE);
        pieces.fold(0.0, |total, piece| total + piece_sum(&input.read(piece)))
    };
    if range.len() <= TASK {
        return part_sum(0..range.len());
    }
    let size = range.len().div_ceil(PARTS).next_multiple_of(TASK);
    let parts = Mutex::new([0.0; PARTS]);
    workers.runs(range.len(), size, &|part| {
        let (index, sum) = (part.start / size, part_sum(part));
        parts.lock()[index] = sum;
    });
    parts.into_inner().iter().sum()
}

pub(super) fn sum_squares(workers: &Workers, &SumSquares { input, scale, out }: &SumSquares<'_>) {
    let squares = |values: &[f32]| vectorized!(math::sum(values, |x| (x * scale) * (x * scale)));
    let sum = total(workers, View::new(input), 0..input.len(), &squares);
    View::new(out).store(0, &[sum as f32]);
}

/// Where sums go, and how.
#[derive(Clone, Copy)]
pub(super) struct Totals<'a> {
    pub out: View<'a>,
    pub scale: f32,
    pub accumulate: bool,
}

impl Totals<'_> {
    fn store(self, start: usize, sums: &[f64]) {
        let mut values = Scratch::filled(sums.len(), 0.0);
        if self.accumulate {
            self.out.load(start, &mut values);
        }
        for (value, sum) in values.iter_mut().zip(sums) {
            *value += (sum * f64::from(self.scale)) as f32;
        }
        self.out.store(start, &values);
    }
}

pub(super) fn sum(workers: &Workers, kernel: &Sum<'_>) {
    let Sum { shape: [outer, summed, inner], scale, accumulate, .. } = *kernel;
    let (input, out) = (View::new(kernel.input), View::new(kernel.out));
    let totals = Totals { out, scale, accumulate };
    if inner != 1 {
        return sum_columns(workers, input, 0, kernel.shape, totals);
    }
    let plain = |values: &[f32]| vectorized!(math::sum(values, |x| x));
    let alone = Workers::default();
    let row_workers = if outer == 1 { workers } else { &alone };
    workers.rows(outer, summed.max(1), &|rows| {
        for row in rows {
            let range = row * summed..(row + 1) * summed;
            totals.store(row, &[total(row_workers, input, range, &plain)]);
        }
    });
}

/// Sums the `[outer, summed, inner]` that begins at `start` over its middle axis, in `f64`.
pub(super) fn sum_columns(
    workers: &Workers,
    input: View<'_>,
    start: usize,
    [outer, summed, inner]: [usize; 3],
    totals: Totals<'_>,
) {
    let strips = inner.div_ceil(COLUMNS);
    workers.rows(outer * strips, summed.max(1).saturating_mul(inner.min(COLUMNS)), &|tasks| {
        for task in tasks {
            let (slab, columns) = (task / strips, run(task % strips, COLUMNS, inner));
            let (sums, values) = (&mut [0.0; COLUMNS], &mut *Scratch::new(columns.len()));
            for row in slab * summed..(slab + 1) * summed {
                input.load(start + row * inner + columns.start, values);
                vectorized!(for (sum, &value) in sums.iter_mut().zip(&*values) {
                    *sum += f64::from(value);
                });
            }
            totals.store(slab * inner + columns.start, &sums[..columns.len()]);
        }
    });
}
