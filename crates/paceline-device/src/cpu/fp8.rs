//! The two FP8 formats, and conversion of whole tensors.

use super::math::scale;
use super::scratch::Scratch;
use super::transpose::transposed;
use super::view::{View, scalar};
use super::workers::{Workers, run};
use crate::kernel::{Dequantize, Quantize};

/// The side of the squares in which a matrix is quantized and transposed.
const TILE: usize = 64;

/// An 8-bit float with subnormal numbers.
#[derive(Clone, Copy)]
pub(super) struct Format {
    mantissa_bits: u32,
    bias: u32,
    /// The code of the largest finite value. Those above it are NaN, but for `infinity`.
    largest: u32,
    infinity: Option<u32>,
}

pub(super) const E4M3: Format = Format { mantissa_bits: 3, bias: 7, largest: 0x7e, infinity: None };
pub(super) const E5M2: Format =
    Format { mantissa_bits: 2, bias: 15, largest: 0x7b, infinity: Some(0x7c) };

impl Format {
    /// The bits of an `f32`'s mantissa that the format lacks.
    #[inline(always)]
    fn dropped_bits(self) -> u32 {
        23 - self.mantissa_bits
    }

    /// The difference of the two biases, placed as an `f32`'s exponent.
    #[inline(always)]
    fn rebias(self) -> u32 {
        (127 - self.bias) << 23
    }

    /// The `f32` whose last place is worth the format's least subnormal number.
    #[inline(always)]
    fn subnormal_base(self) -> f32 {
        f32::from_bits(self.rebias() + ((self.dropped_bits() + 1) << 23))
    }

    /// Rounds to nearest even, and saturates.
    #[inline(always)]
    pub fn encode(self, value: f32) -> u8 {
        let (bits, dropped, base) =
            (value.abs().to_bits(), self.dropped_bits(), self.subnormal_base());
        let rounded = bits.wrapping_add((1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1));
        let normal = rounded.wrapping_sub(self.rebias()) >> dropped;
        let subnormal = (value.abs() + base).to_bits().wrapping_sub(base.to_bits());
        let code = if bits < self.rebias() + (1 << 23) { subnormal } else { normal };
        let signed = code.min(self.largest) | ((value.to_bits() >> 24) & 0x80);
        if value.is_nan() { 0x7f } else { signed as u8 }
    }

    #[inline(always)]
    pub fn decode(self, byte: u8) -> f32 {
        let (code, base) = (u32::from(byte & 0x7f), self.subnormal_base());
        let normal = f32::from_bits((code << self.dropped_bits()).wrapping_add(self.rebias()));
        let subnormal = f32::from_bits(base.to_bits() | code) - base;
        let finite = if code >> self.mantissa_bits == 0 { subnormal } else { normal };
        let special = if self.infinity == Some(code) { f32::INFINITY } else { f32::NAN };
        let magnitude = if code > self.largest { special } else { finite };
        f32::from_bits(magnitude.to_bits() | (u32::from(byte & 0x80) << 24))
    }
}

pub(super) fn quantize(workers: &Workers, kernel: &Quantize<'_>) {
    let Quantize { input, shape: [rows, columns], out, .. } = *kernel;
    let Some(limit) = out.or(kernel.transposed).and_then(|out| out.dtype().fp8_limit()) else {
        return;
    };
    let maximum = scalar(kernel.maximum);
    let maximum = if maximum.is_finite() { maximum.max(Quantize::FLOOR) } else { f32::NAN };
    View::new(kernel.scale).store(0, &[maximum / limit]);

    let [height, width] = kernel.shape.map(Quantize::padded);
    let across = width.div_ceil(TILE);
    workers.rows(height.div_ceil(TILE) * across, TILE * TILE, &|tiles| {
        for tile in tiles {
            let (down, along) = (run(tile / across, TILE, height), run(tile % across, TILE, width));
            let mut values = Scratch::filled(down.len() * along.len(), 0.0);
            for (row, values) in (down.start..rows).zip(values.chunks_exact_mut(along.len())) {
                let values = &mut values[..along.end.min(columns) - along.start];
                View::new(input).load(row * columns + along.start, values);
                scale(values, limit / maximum);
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
