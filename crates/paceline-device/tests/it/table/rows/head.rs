//! The head's product with its cross-entropy, and the factors that it leaves.

use paceline_device::DType::{self, BF16, F32};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Error, Result};

use super::FLOATS;
use crate::table::number::{decode, spacing};
use crate::table::{Bench, Table};

/// What some rows of the input hold.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Input {
    Plain,
    /// Losses of up to several hundred.
    Steep,
    /// NaN in a row with a target, and in one without.
    Nan,
}

pub(super) fn small(table: &mut Table) {
    for dtype in FLOATS {
        for shape in [[0, 5, 8], [4, 1, 3], [9, 61, 16], [35, 300, 24]] {
            add(table, dtype, shape, Input::Plain);
        }
        add(table, dtype, [35, 300, 24], Input::Steep);
        for shape in [[0, 8], [5, 0], [21, 1], [7, 5], [300, 64]] {
            scale_rows(table, dtype, shape);
        }
    }
}

/// Hopper's kernels take these: ragged on every axis, and with several tiles for each block.
pub(super) fn large(table: &mut Table) {
    for input in [Input::Plain, Input::Steep, Input::Nan] {
        add(table, BF16, [2001, 2035, 72], input);
    }
    add(table, BF16, [512, 16_384, 576], Input::Plain);
    scale_rows(table, BF16, [2001, 1000]);
}

fn scale_rows(table: &mut Table, dtype: DType, [rows, width]: [usize; 2]) {
    table.add(format!("scale_rows of {rows} x {width} x {dtype}"), move |bench| {
        let (input, factors) = (&bench.input(dtype, rows * width)?, &bench.input(F32, rows)?);
        let out = &bench.output(dtype, input.len())?;
        bench.launch(ScaleRows { input, factors, width, out })?;
        bench.prepare(ScaleRows { input, factors, width, out: input })?;
        bench.same("working in place", out, input)
    });
}

/// Multiples of an eighth, whose products sum to the same logits in any order.
fn eighths(bench: &Bench, len: usize, bound: f32) -> Result<Vec<f32>> {
    Ok(bench.numbers(len, bound)?.into_iter().map(|value| (8.0 * value).round() / 8.0).collect())
}

fn add(table: &mut Table, dtype: DType, shape: [usize; 3], kind: Input) {
    let ([rows, classes, width], scale) = (shape, 48.0);
    table.add(
        format!("matmul with cross_entropy of {shape:?} x {dtype}, {kind:?}"),
        move |bench| {
            let mut values = eighths(bench, rows * width, 1.75)?;
            for (row, values) in values.chunks_mut(width).enumerate() {
                let factor = match kind {
                    Input::Steep => [1.0, 4.0, 64.0, 16.0][row % 4],
                    Input::Nan if (1..3).contains(&row) => f32::NAN,
                    _ => 1.0,
                };
                values.iter_mut().for_each(|value| *value *= factor);
            }
            let input = &bench.floats(dtype, &values)?;
            let weights = eighths(bench, classes * width, 3.0 / (width as f32).sqrt())?;
            let weight = &bench.floats(dtype, &weights)?;
            let target = |row| {
                if row % 5 == 2 { -100 } else { ((row * 7919 + classes - 1) % classes) as i32 }
            };
            let (targets, stride) =
                (&bench.integers((0..rows).map(target))?, classes.next_multiple_of(64));
            let (buffer, apart) =
                (&bench.output(dtype, rows * stride)?, &bench.output(dtype, rows * stride)?);
            let (losses, factors) = (&bench.output(F32, rows)?, &bench.output(F32, rows)?);
            let logits = Logits { buffer, targets, classes, stride, first_class: 0 };
            let both = MatmulCrossEntropy {
                input,
                weight,
                width,
                logits,
                losses,
                gradient_scale: Some(scale),
                factors,
            };
            let alone = &bench.output(F32, rows)?;
            bench.prepare(MatmulCrossEntropy { losses: alone, gradient_scale: None, ..both })?;
            bench.launch(both)?;
            bench.same("asking for the gradient", losses, alone)?;

            let parts = MatmulCrossEntropy {
                logits: Logits { buffer: apart, ..logits },
                losses: alone,
                ..both
            };
            bench.prepare(parts.product())?;
            bench.prepare(parts.loss())?;
            check_gradient(&both, apart)
        },
    );
}

/// Two roundings apart, or where the target's probability cancels, a few of `f32`'s.
fn check_gradient(kernel: &MatmulCrossEntropy<'_>, expected: &Buffer) -> Result<()> {
    let Logits { buffer, targets, classes, stride, .. } = kernel.logits;
    let (dtype, got, expected) = (buffer.dtype(), buffer.read::<u8>()?, expected.read::<u8>()?);
    let (scale, targets) = (f64::from(kernel.gradient_scale.unwrap()), targets.read::<i32>()?);
    for (row, factor) in kernel.factors.read::<f32>()?.into_iter().enumerate() {
        for class in 0..classes {
            let got = decode(dtype, &got, row * stride + class) * f64::from(factor);
            let expected = decode(dtype, &expected, row * stride + class);
            let least = scale * if class as i32 == targets[row] { 1e-6 } else { 1e-35 };
            let is_close =
                (got - expected).abs() <= 2.0 * spacing(dtype, 1.0) * expected.abs() + least;
            if !(is_close || got.is_nan() && expected.is_nan()) {
                return Err(Error::Backend(format!(
                    "[{row}, {class}] is {got:e}, not {expected:e}"
                )));
            }
        }
    }
    Ok(())
}
