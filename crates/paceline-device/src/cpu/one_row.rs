//! The product of one row with a matrix, as in generating text, at the speed of reading the matrix.
//!
//! The general product packs its right operand first, which one row cannot repay. This one
//! transposes it in registers on the way, so each element is the same chain of fused multiply-adds,
//! and a row has the same bits alone as among others.

use std::arch::x86_64::{
    __m256, _MM_HINT_T1, _mm_prefetch, _mm256_add_ps, _mm256_fmadd_ps, _mm256_loadu2_m128,
    _mm256_set1_ps, _mm256_setzero_ps, _mm256_shuffle_ps, _mm256_unpackhi_ps, _mm256_unpacklo_ps,
};

use pulp::Arch;

use super::math::add;
use super::scratch::{LINE, Scratch};
use super::view::View;
use super::workers::{Workers, cut};
use crate::DType;
use crate::kernel::{Major, Matmul};

/// The summed axis goes in runs of this, as in the general product.
const DEPTH: usize = 256;

/// Output elements that are summed side by side: two vectors, which hides their latency.
const BLOCK: usize = 16;

/// Weights in the smallest and in the largest task.
const TASK_WEIGHTS: [usize; 2] = [1 << 16, 1 << 20];

/// Whether this is such a product, on a CPU with AVX2.
pub(super) fn takes(kernel: &Matmul<'_>) -> bool {
    let Matmul { shape: [m, n, k], left, right, .. } = *kernel;
    (m == 1 && n >= BLOCK && k > 0 && k.is_multiple_of(LINE))
        && [left, right]
            .iter()
            .all(|it| (it.buffer.dtype(), it.major) == (DType::F32, Major::Inner))
        && matches!(Arch::new(), Arch::V3(_) | Arch::V4(_))
}

/// # Panics
/// Unless it [`takes`] the kernel.
pub(super) fn matmul(workers: &Workers, kernel: &Matmul<'_>) {
    assert!(takes(kernel));
    let Matmul { shape, left, right, bias, addend, out, out_stride: _, fast_accumulation: _ } =
        *kernel;
    let ([_, n, k], [least, most]) = (shape, TASK_WEIGHTS);
    let row = &*View::new(left.buffer).read(0..k);
    let tasks = (n * k).div_ceil(most).next_multiple_of(workers.threads());
    let width = n.div_ceil(tasks).max(least / k).next_multiple_of(BLOCK);
    workers.runs(n, width, &|columns| {
        let mut sums = Scratch::new(columns.len());
        for (block, sums) in cut(columns.clone(), BLOCK).zip(sums.chunks_mut(BLOCK)) {
            // A short last block repeats some of the one before.
            let (first, span) = (block.end - BLOCK, (BLOCK - 1) * right.stride + k);
            // SAFETY: a product writes only to `out`, which overlaps no operand.
            let weights = unsafe { View::new(right.buffer).slice(first * right.stride, span) };
            // SAFETY: `takes` has found AVX2 and FMA.
            let all = unsafe { block_sums(row, weights, right.stride, block.end < columns.end) };
            sums.copy_from_slice(&all[block.start - first..]);
        }
        for term in [bias, addend].into_iter().flatten() {
            add(&mut sums, &View::new(term).read(columns.clone()));
        }
        View::new(out).store(columns.start, &sums);
    });
}

/// The products of `row` with [`BLOCK`] rows of `weights` that lie `stride` apart. If `has_next`,
/// it asks for the following block meanwhile, in the order of its addresses.
#[target_feature(enable = "avx2,fma")]
fn block_sums(row: &[f32], weights: &[f32], stride: usize, has_next: bool) -> [f32; BLOCK] {
    assert!(weights.len() >= (BLOCK - 1) * stride + row.len());
    let next = weights.as_ptr().wrapping_add(if has_next { BLOCK * stride } else { 0 });
    let mut totals = [_mm256_setzero_ps(); 2];
    for run in cut(0..row.len(), DEPTH) {
        let mut sums = [_mm256_setzero_ps(); 2];
        for (line, factors) in row[run.clone()].as_chunks::<LINE>().0.iter().enumerate() {
            let at = run.start + line * LINE;
            for (half, sum) in sums.iter_mut().enumerate() {
                for ahead in 8 * half..8 * half + 8 {
                    _mm_prefetch::<_MM_HINT_T1>(
                        next.wrapping_add(at * BLOCK + ahead * LINE).cast(),
                    );
                }
                for (quarter, factors) in factors.as_chunks::<4>().0.iter().enumerate() {
                    let start = weights.as_ptr().wrapping_add(8 * half * stride + at + 4 * quarter);
                    // SAFETY: the assertion covers all of the block's rows, to the end of `row`.
                    let columns = unsafe { four_columns(start, stride) };
                    for (&factor, column) in factors.iter().zip(columns) {
                        *sum = _mm256_fmadd_ps(_mm256_set1_ps(factor), column, *sum);
                    }
                }
            }
        }
        totals = match run.start {
            0 => sums,
            _ => [_mm256_add_ps(totals[0], sums[0]), _mm256_add_ps(totals[1], sums[1])],
        };
    }
    bytemuck::cast(totals)
}

/// The first four columns of eight rows.
///
/// # Safety
/// Four floats must be readable at each of `start`, `start + stride` and so on, eight times.
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn four_columns(start: *const f32, stride: usize) -> [__m256; 4] {
    // SAFETY: the caller vouches for it.
    let rows = |low: usize| unsafe {
        _mm256_loadu2_m128(start.add((low + 4) * stride), start.add(low * stride))
    };
    let [a, b, c, d] = [rows(0), rows(1), rows(2), rows(3)];
    let (low, high) = (
        [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)],
        [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)],
    );
    [
        _mm256_shuffle_ps::<0x44>(low[0], low[1]),
        _mm256_shuffle_ps::<0xee>(low[0], low[1]),
        _mm256_shuffle_ps::<0x44>(high[0], high[1]),
        _mm256_shuffle_ps::<0xee>(high[0], high[1]),
    ]
}
