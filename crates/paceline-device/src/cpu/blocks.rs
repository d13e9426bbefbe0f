//! Conversion to and from blocks.

use super::view::View;
use super::workers::Workers;
use crate::blocks::BLOCK;
use crate::kernel::{DequantizeBlocks, QuantizeBlocks};

pub(super) fn quantize(workers: &Workers, kernel: &QuantizeBlocks<'_>) {
    let QuantizeBlocks { shape: [rows, columns], format, .. } = *kernel;
    let (input, out, row_words) =
        (View::new(kernel.input), View::new(kernel.out), format.row_words(columns));
    workers.rows(rows, columns, &|rows| {
        let (mut weights, mut words) = (vec![0.0; columns.next_multiple_of(BLOCK)], Vec::new());
        for row in rows {
            input.load(row * columns, &mut weights[..columns]);
            words.clear();
            for block in weights.chunks_exact(BLOCK) {
                // As integers, magnitudes keep their order and NaN is the largest.
                let amax = block.iter().map(|weight| weight.abs().to_bits()).fold(0, u32::max);
                let scale = format.scale(f32::from_bits(amax));
                let push =
                    |word: u32, &weight: &f32| word << format.bits() | format.encode(weight, scale);
                words.push(scale.to_bits());
                words.extend(block.chunks(32 / format.bits()).map(|run| run.iter().rfold(0, push)));
            }
            out.store_bits(row * row_words, &words);
        }
    });
}

pub(super) fn dequantize(workers: &Workers, kernel: &DequantizeBlocks<'_>) {
    let DequantizeBlocks { shape: [rows, columns], first_column, format, .. } = *kernel;
    let (input, out) = (View::new(kernel.input), View::new(kernel.out));
    workers.rows(rows, columns, &|rows| {
        let (mut words, mut weights) = (vec![0_u32; kernel.row_words()], vec![0.0; columns]);
        for row in rows {
            input.load_bits(row * words.len(), &mut words);
            for (weight, index) in weights.iter_mut().zip(first_column..) {
                *weight = format.decode(&words, index);
            }
            out.store(row * columns, &weights);
        }
    });
}
