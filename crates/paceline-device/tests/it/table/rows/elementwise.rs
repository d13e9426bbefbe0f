//! Functions, operators, sums, dropout and SwiGLU.

use paceline_device::DType::{self, BF16, F16, F32};
use paceline_device::kernel::Function::*;
use paceline_device::kernel::*;

use super::{FLOATS, LENGTHS, LONG, SPECIAL};
use crate::table::Table;

const FUNCTIONS: [Function; 10] =
    [Affine { scale: -0.3, shift: 1.1 }, Relu, Gelu, GeluTanh, Silu, Sigmoid, Tanh, Exp, Log, Sqrt];

const OPERATORS: [Operator; 4] =
    [Operator::Add, Operator::Subtract, Operator::Multiply, Operator::Divide];

pub(super) fn small(table: &mut Table) {
    for dtype in FLOATS {
        for function in FUNCTIONS {
            map(table, dtype, function, 1031, false);
            map(table, dtype, function, 64, true);
            map_edges(table, dtype, function);
        }
        for operator in OPERATORS {
            binary(table, dtype, operator, 1031);
            binary_edges(table, dtype, operator);
        }
        for len in LENGTHS {
            map(table, dtype, Silu, len, true);
            binary(table, dtype, Operator::Add, len);
            dropout(table, dtype, len, Mask { key: 5, first_index: 0, probability: 0.1 });
        }
        dropout(
            table,
            dtype,
            1031,
            Mask { key: 1 << 50, first_index: (1 << 34) - 7, probability: 0.7 },
        );
        dropout(table, dtype, 40, Mask { key: 5, first_index: 2, probability: 0.0 });
        for shape in [
            [0, 3, 2],
            [2, 0, 3],
            [3, 0, 1],
            [2, 3, 0],
            [5, 7, 3],
            [37, 1001, 1],
            [1, 70_001, 1],
            [2, 300, 136],
        ] {
            sum(table, dtype, shape);
        }
        for shape in [[0, 8], [3, 0], [5, 7], [4, 64], [130, 264]] {
            swiglu(table, dtype, shape, false);
        }
        swiglu(table, dtype, [3, 40], true);
    }
}

pub(super) fn large(table: &mut Table) {
    map(table, BF16, GeluTanh, LONG, true);
    binary(table, BF16, Operator::Add, LONG);
    dropout(table, BF16, LONG, Mask { key: 9, first_index: 1, probability: 0.1 });
    for shape in [[1, LONG, 1], [1, 4099, 576], [70_001, 9, 1], [3, 130, 4096]] {
        sum(table, BF16, shape);
    }
    for shape in [[1031, 1536], [130, 8192], [67, 14_336], [70_001, 8]] {
        swiglu(table, BF16, shape, false);
    }
    swiglu(table, F16, [257, 1540], false);
}

fn map(table: &mut Table, dtype: DType, function: Function, len: usize, in_place: bool) {
    table.add(format!("map {function:?} of {len} x {dtype}, in place: {in_place}"), move |bench| {
        let mut values = bench.numbers(len, 6.0)?;
        if matches!(function, Log | Sqrt) {
            values.iter_mut().for_each(|value| *value = value.abs() + 0.01);
        }
        let (input, gradient) = (&bench.floats(dtype, &values)?, &bench.input(dtype, len)?);
        let out = &bench.output_or(in_place, gradient)?;
        bench.launch(MapBackward { function, input, gradient, out })?;
        let out = &bench.output_or(in_place, input)?;
        bench.launch(Map { function, input, out })
    });
}

/// Saturation, where a careless formula gives infinity over infinity; and NaN.
fn map_edges(table: &mut Table, dtype: DType, function: Function) {
    table.add(format!("map {function:?} of the edges of {dtype}"), move |bench| {
        let values = [f32::NAN, 0.0, 1e-4, 1.0, -1.0, 100.0, -110.0, 6e4, -6e4];
        let (input, out) = (&bench.floats(dtype, &values)?, &bench.output(dtype, values.len())?);
        bench.launch(Map { function, input, out })?;
        if matches!(function, Relu | Gelu | GeluTanh | Silu | Sigmoid | Tanh) {
            let (input, out) = (&input.skip(1)?, &out.skip(1)?);
            let gradient = &bench.input(dtype, input.len())?;
            bench.launch(MapBackward { function, input, gradient, out })?;
        }
        Ok(())
    });
}

fn binary(table: &mut Table, dtype: DType, operator: Operator, len: usize) {
    table.add(format!("binary {operator:?} of {len} x {dtype}"), move |bench| {
        let (left, right) = (&bench.input(dtype, len)?, &bench.input(dtype, len)?);
        let out = &bench.output(dtype, len)?;
        bench.launch(Binary { operator, left, right, out })?;
        bench.launch(Binary { operator, left, right, out: left })?;
        bench.launch(Binary { operator, left, right, out: right })?;
        bench.launch(Binary { operator, left, right: left, out: left })
    });
}

fn binary_edges(table: &mut Table, dtype: DType, operator: Operator) {
    table.add(format!("binary {operator:?} of the edges of {dtype}"), move |bench| {
        let left = &bench.floats(dtype, &SPECIAL.repeat(SPECIAL.len()))?;
        let right =
            &bench.floats(dtype, SPECIAL.map(|value| SPECIAL.map(|_| value)).as_flattened())?;
        let out = &bench.output(dtype, left.len())?;
        bench.launch(Binary { operator, left, right, out })
    });
}

fn dropout(table: &mut Table, dtype: DType, len: usize, mask: Mask) {
    table.add(format!("dropout of {len} x {dtype}, {mask:?}"), move |bench| {
        let (input, out) = (&bench.input(dtype, len)?, &bench.output(dtype, len)?);
        bench.launch(Dropout { input, out, mask })?;
        bench.launch(Dropout { input, out: input, mask })
    });
}

fn sum(table: &mut Table, dtype: DType, shape: [usize; 3]) {
    table.add(format!("sum of {shape:?} x {dtype}"), move |bench| {
        // With a mean, so that a long sum neither cancels nor forgives one running `f32` total.
        let mut values = bench.numbers(shape.iter().product(), 1.0)?;
        values.iter_mut().for_each(|value| *value += 0.5);
        let (input, len) = (&bench.floats(dtype, &values)?, shape[0] * shape[2]);
        for out_type in [dtype, F32] {
            let out = &bench.output(out_type, len)?;
            bench.launch(Sum { input, out, shape, scale: 0.3, accumulate: false })?;
            let out = &bench.input(out_type, len)?;
            bench.launch(Sum { input, out, shape, scale: 1.0, accumulate: true })?;
        }
        Ok(())
    });
}

fn swiglu(table: &mut Table, dtype: DType, [rows, width]: [usize; 2], nan: bool) {
    for gating in [Gating::Silu, Gating::GeluTanh] {
        gated(table, gating, dtype, [rows, width], nan);
    }
}

fn gated(table: &mut Table, gating: Gating, dtype: DType, [rows, width]: [usize; 2], nan: bool) {
    table.add(
        format!("swiglu {gating:?} of {rows} x {width} x {dtype}, with NaN: {nan}"),
        move |bench| {
            let mut values = bench.numbers(2 * rows * width, 5.0)?;
            if nan {
                values[..3].copy_from_slice(&[200.0, f32::NAN, -200.0]);
            }
            let (input, gradient) =
                (&bench.floats(dtype, &values)?, &bench.input(dtype, rows * width)?);
            let (out, plain) =
                (&bench.output(dtype, rows * width)?, &bench.output(dtype, rows * width)?);
            let amax = &bench.scalar()?;
            bench.launch(SwiGlu { gating, input, out, rows, width, amax: Some(amax) })?;
            bench.is_amax(amax, out)?;
            bench.prepare(SwiGlu { gating, input, out: plain, rows, width, amax: None })?;
            bench.same("asking for the amax", out, plain)?;

            let (out, amax) = (&bench.output(dtype, input.len())?, &bench.scalar()?);
            let backward =
                SwiGluBackward { gating, input, gradient, out, rows, width, amax: Some(amax) };
            bench.launch(backward)?;
            bench.is_amax(amax, out)?;
            bench.prepare(SwiGluBackward { out: input, amax: None, ..backward })?;
            bench.same("working in place without the amax", out, input)
        },
    );
}
