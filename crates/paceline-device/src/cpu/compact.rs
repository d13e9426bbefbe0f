//! Sums in `bf16` and AdamW on compact state.

use super::optimizer::gradient_factor;
use super::view::View;
use super::workers::{PIECE, Workers};
use crate::compact::{GROUP, decode, encode, join, split, words};
use crate::kernel::{AddRounded, CompactAdam};
use crate::random;

pub(super) fn add_rounded(workers: &Workers, kernel: &AddRounded<'_>) {
    let (input, out) = (View::new(kernel.input), View::new(kernel.out));
    workers.pieces(kernel.out.len(), &|range| {
        let mut sums = input.read(range.clone());
        if kernel.accumulate {
            sums.iter_mut().zip(&*out.read(range.clone())).for_each(|(sum, old)| *sum += old);
        }
        let rounded = &mut [0_u16; PIECE][..range.len()];
        for (block, (sums, rounded)) in
            (range.start as u64 / 8..).zip(sums.chunks(8).zip(rounded.chunks_mut(8)))
        {
            let noise = random::block(kernel.key, block);
            for (at, (sum, rounded)) in sums.iter().zip(rounded).enumerate() {
                let raised = sum.to_bits().wrapping_add(noise[at / 2] >> (at % 2 * 16) & 0xffff);
                *rounded = if sum.is_nan() { 0x7fc0 } else { (raised >> 16) as u16 };
            }
        }
        out.store_bits(range.start, rounded);
    });
}

pub(super) fn adam(workers: &Workers, kernel: &CompactAdam<'_>) {
    let CompactAdam { update, rates, corrections, epsilon, key, first_index, .. } = *kernel;
    let Some(factor) = gradient_factor(&update) else { return };
    let (size, root) = (update.learning_rate / corrections[0], corrections[1].sqrt());
    let step = |[weight, first, second]: [f32; 3], gradient: f32| {
        let weight = weight * update.weight_scale;
        let g = weight.mul_add(update.l2, gradient * factor);
        let first = (g - first).mul_add(rates[0], first);
        let second = (g * g - second).mul_add(rates[1], second);
        [weight - size * (first / (second.sqrt() / root + epsilon)), first, second]
    };
    let [weights, gradient, codes] = [update.master, update.gradient, kernel.codes].map(View::new);
    workers.pieces(update.master.len(), &|range| {
        let (working, gradients) =
            (&mut [0_u16; PIECE][..range.len()], gradient.read(range.clone()));
        let packed = &mut [0_u32; PIECE][..words(range.len())];
        weights.load_bits(range.start, working);
        codes.load_bits(words(range.start), packed);
        let groups = working.chunks_mut(GROUP).zip(gradients.chunks(GROUP));
        let blocks = (first_index + range.start as u64) / GROUP as u64..;
        for (((working, gradients), packed), block) in
            groups.zip(packed.as_chunks_mut().0).zip(blocks)
        {
            let (noise, mut group) = (random::block(key, block), split(*packed));
            for (at, (working, &gradient)) in working.iter_mut().zip(gradients).enumerate() {
                (*working, group[at]) =
                    encode(step(decode(*working, group[at]), gradient), noise[at]);
            }
            *packed = join(group);
        }
        weights.store_bits(range.start, working);
        codes.store_bits(words(range.start), packed);
    });
}
