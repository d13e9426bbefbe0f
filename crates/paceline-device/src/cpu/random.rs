//! Kernels that draw from the random streams.

use super::math::{combine, update, vectorized};
use super::scratch::Scratch;
use super::view::View;
use super::workers::Workers;
use crate::kernel::{Distribution, Dropout, Mask, Random};
use crate::random::{block, normals, unit};

/// Fills `out` with a stream's elements from `first` on; `draw` turns a block into its four.
#[inline(always)]
fn stream(key: u64, first: u64, out: &mut [f32], draw: impl Fn([u32; 4]) -> [f32; 4]) {
    let skipped = (first % 4) as usize;
    let mut drawn = Scratch::new((skipped + out.len()).next_multiple_of(4));
    for (index, four) in drawn.as_chunks_mut().0.iter_mut().enumerate() {
        *four = draw(block(key, (first / 4).wrapping_add(index as u64)));
    }
    out.copy_from_slice(&drawn[skipped..skipped + out.len()]);
}

/// For the elements of `mask` from `offset` on: its scale where one is kept, and zero elsewhere.
pub(super) fn mask_factors(mask: Mask, offset: u64, out: &mut [f32]) {
    let (threshold, scale) = (mask.threshold(), mask.scale());
    let first = mask.first_index.wrapping_add(offset);
    vectorized!({
        stream(mask.key, first, out, bytemuck::cast);
        update(out, |word| if word.to_bits() >= threshold { scale } else { 0.0 });
    });
}

pub(super) fn dropout(workers: &Workers, &Dropout { input, out, mask }: &Dropout<'_>) {
    let (len, input, out) = (out.len(), View::new(input), View::new(out));
    workers.pieces(len, &|range| {
        let (values, factors) = (&mut *input.read(range.clone()), &mut *Scratch::new(range.len()));
        mask_factors(mask, range.start as u64, factors);
        vectorized!(combine(values, factors, |x, factor| if factor > 0.0 {
            x * factor
        } else {
            0.0
        }));
        out.store(range.start, values);
    });
}

pub(super) fn random(workers: &Workers, kernel: &Random<'_>) {
    let Random { out, columns, key, first_index, index_stride, distribution, .. } = *kernel;
    workers.pieces(out.len(), &|mut range| {
        while !range.is_empty() {
            let (row, column) = (range.start / columns, range.start % columns);
            let offset = index_stride.wrapping_mul(row as u64).wrapping_add(column as u64);
            let first = first_index.wrapping_add(offset);
            let values = &mut *Scratch::new(range.len().min(columns - column));
            match distribution {
                Distribution::Normal(deviation) => {
                    stream(key, first, values, |words| normals(words).map(|x| x * deviation));
                }
                Distribution::Uniform(bound) => stream(key, first, values, |words| {
                    words.map(|word| (2.0 * unit(word) - 1.0) * bound)
                }),
            }
            View::new(out).store(range.start, values);
            range.start += values.len();
        }
    });
}
