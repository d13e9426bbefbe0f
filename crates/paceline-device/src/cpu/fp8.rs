//! Conversion of whole tensors to and from FP8.

use super::math::scale;
use super::scratch::Scratch;
use super::transpose::transposed;
use super::view::{View, scalar};
use super::workers::{Workers, run};
use crate::kernel::{Dequantize, Quantize};

/// The side of the squares in which a matrix is quantized and transposed.
const TILE: usize = 64;

pub(super) fn quantize(workers: &Workers, kernel: &Quantize<'_>) {
    let Quantize { input, shape: [rows, columns], out, .. } = *kernel;
    let Some(limit) = out.or(kernel.transposed).and_then(|out| out.dtype().fp8_limit()) else {
        return;
    };
    let amax = scalar(kernel.amax);
    let amax = if amax.is_finite() { amax.max(Quantize::FLOOR) } else { f32::NAN };
    View::new(kernel.scale).store(0, &[amax / limit]);

    let [height, width] = kernel.shape.map(Quantize::padded);
    let across = width.div_ceil(TILE);
    workers.rows(height.div_ceil(TILE) * across, TILE * TILE, &|tiles| {
        for tile in tiles {
            let (down, along) = (run(tile / across, TILE, height), run(tile % across, TILE, width));
            let mut values = Scratch::filled(down.len() * along.len(), 0.0);
            for (row, values) in (down.start..rows).zip(values.chunks_exact_mut(along.len())) {
                let values = &mut values[..along.end.min(columns) - along.start];
                View::new(input).load(row * columns + along.start, values);
                scale(values, limit / amax);
            }
            if let Some(out) = out.map(View::new) {
                out.store_rows(down.start * width + along.start, width, along.len(), &values);
            }
            if let Some(out) = kernel.transposed.map(View::new) {
                let flipped = transposed(&values, along.len());
                out.store_rows(along.start * height + down.start, height, down.len(), &flipped);
            }
        }
    });
}

pub(super) fn dequantize(workers: &Workers, kernel: &Dequantize<'_>) {
    let (input, out, factor) =
        (View::new(kernel.input), View::new(kernel.out), scalar(kernel.scale));
    workers.pieces(kernel.out.len(), &|range| {
        let mut values = input.read(range.clone());
        scale(&mut values, factor);
        out.store(range.start, &values);
    });
}
