//! Maxima, and conversion to and from FP8.

use paceline_device::DType::{self, BF16, F8E4M3, F8E5M2, F16, F32};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Result};

use super::{FLOATS, LONG};
use crate::table::{Bench, Table};

pub(super) fn small(table: &mut Table) {
    for dtype in FLOATS {
        for format in [F8E4M3, F8E5M2] {
            for shape in [[0, 5], [5, 0], [1, 1], [7, 21], [64, 128], [203, 170]] {
                quantize(table, dtype, format, shape, 3.0, None);
            }
            for bound in [0.0, 1e-40, 1e-13, 1e-7, 3e38] {
                quantize(table, dtype, format, [5, 24], bound, None);
            }
            for special in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -6e4] {
                quantize(table, dtype, format, [5, 24], 3.0, Some(special));
            }
            every_code(table, dtype, format);
        }
    }
}

pub(super) fn large(table: &mut Table) {
    for shape in [[1024, 576], [203, 4096], [2048, 1000], [130, 16_384], [70_001, 16]] {
        quantize(table, BF16, F8E4M3, shape, 3.0, None);
    }
    quantize(table, BF16, F8E5M2, [515, 2048], 1e-5, None);
    quantize(table, F16, F8E5M2, [1027, 1029], 3.0, None);
    quantize(table, F32, F8E4M3, [960, 576], 0.1, None);
    table.add("abs_max with NaN at the end of many".into(), |bench| {
        let mut values = bench.numbers(LONG, 1.0)?;
        values[LONG - 1] = f32::NAN;
        let (input, out) = (&bench.floats(BF16, &values)?, &bench.scalar()?);
        bench.launch(AbsMax { input, out })
    });
}

/// Asks for both outputs, and for each alone.
fn convert(
    bench: &mut Bench,
    format: DType,
    input: &Buffer,
    shape: [usize; 2],
    amax: &Buffer,
) -> Result<()> {
    let len = shape.map(Quantize::padded).iter().product();
    for wanted in [[true, true], [true, false], [false, true]] {
        let (plain, flipped) = (&bench.output(format, len)?, &bench.output(format, len)?);
        let (out, transposed) = (wanted[0].then_some(plain), wanted[1].then_some(flipped));
        let scale = &bench.scalar()?;
        bench.launch(Quantize { input, shape, amax, out, transposed, scale })?;
        if wanted == [true, true] {
            let out = &bench.output(input.dtype(), len)?;
            bench.launch(Dequantize { input: plain, scale, out })?;
        }
    }
    Ok(())
}

/// Numbers up to `bound`, of which the last may be `special`.
fn quantize(
    table: &mut Table,
    dtype: DType,
    format: DType,
    shape: [usize; 2],
    bound: f32,
    special: Option<f32>,
) {
    let name = format!("quantize {shape:?} x {dtype} up to {bound:e} and {special:?} to {format}");
    table.add(name, move |bench| {
        let mut values = bench.numbers(shape[0] * shape[1], bound)?;
        if let Some((last, special)) = values.last_mut().zip(special) {
            *last = special;
        }
        let (input, amax) = (&bench.floats(dtype, &values)?, &bench.scalar()?);
        bench.launch(AbsMax { input, out: amax })?;
        convert(bench, format, input, shape, amax)
    });
}

/// With a multiplier of one: every code, every tie between two, and numbers beyond the last.
fn every_code(table: &mut Table, dtype: DType, format: DType) {
    table.add(format!("quantize every code of {format} with {dtype}"), move |bench| {
        let steps = (-20..16)
            .flat_map(|power| (32..64).map(move |step| step as f32 * 2_f32.powi(power - 5)));
        let values: Vec<_> = steps.flat_map(|value| [value, -value]).collect();
        let (input, amax) =
            (&bench.floats(dtype, &values)?, &bench.floats(F32, format.fp8_limit().as_slice())?);
        convert(bench, format, input, [36, 64], amax)?;

        let input = &bench.bytes(format, &(0..=u8::MAX).collect::<Vec<_>>())?;
        let (scale, out) = (&bench.floats(F32, &[0.37])?, &bench.output(dtype, input.len())?);
        bench.launch(Dequantize { input, scale, out })
    });
}
