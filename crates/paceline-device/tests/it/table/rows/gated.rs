//! The products that are joined with SwiGLU.

use paceline_device::DType::{self, BF16, F8E4M3, F8E5M2};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Result};

use super::FLOATS;
use crate::table::{Bench, Placement, Table};

pub(super) fn small(table: &mut Table) {
    for dtype in FLOATS {
        for shape in [[0, 8, 8], [8, 0, 8], [8, 8, 0], [13, 21, 7], [32, 48, 64], [270, 70, 33]] {
            add(table, dtype, shape);
        }
        for shape in [[0, 8, 16], [7, 24, 48]] {
            add_fp8(table, dtype, shape);
        }
        for shape in [[0, 16, 16], [7, 32, 48]] {
            add_fp8_backward(table, dtype, shape);
        }
    }
}

/// These fill an H100 or an H200, so that its own kernels take them: ragged on every axis with
/// fewer slices than the epilogue has steps, and two tiles for each block in an incomplete band.
pub(super) fn large(table: &mut Table) {
    for shape in [[2001, 2040, 72], [2560, 3072, 1408]] {
        add(table, BF16, shape);
    }
    for shape in [[2001, 2040, 80], [2560, 3072, 1408]] {
        add_fp8(table, BF16, shape);
    }
    for shape in [[2001, 2032, 80], [2560, 3072, 1408]] {
        add_fp8_backward(table, BF16, shape);
    }
}

fn add_fp8(table: &mut Table, dtype: DType, shape: [usize; 3]) {
    let [tokens, width, hidden] = shape;
    table.add(format!("matmul with swiglu of {shape:?} x F8E4M3 into {dtype}"), move |bench| {
        bench.placement = Placement::Aligned;
        let (input, input_scale) = &bench.quantized(F8E4M3, [tokens, hidden], 1.75)?;
        let (weight, weight_scale) =
            &bench.quantized(F8E4M3, [2 * width, hidden], weight_bound(hidden))?;
        let amax = &bench.scalar()?;
        let scaling = Scaling { left: input_scale, weight: weight_scale, amax };
        let out = forward(bench, dtype, shape, [input, weight], Some(scaling))?;
        bench.is_amax(amax, &out)
    });
}

fn add_fp8_backward(table: &mut Table, dtype: DType, shape: [usize; 3]) {
    let [tokens, width, hidden] = shape;
    let name = format!("matmul with swiglu's backward of {shape:?} x F8E5M2 into {dtype}");
    table.add(name, move |bench| {
        bench.placement = Placement::Aligned;
        let (gradient, left) = &bench.quantized(F8E5M2, [tokens, hidden], 1.75)?;
        let (weights, weight) = &bench.quantized(F8E4M3, [width, hidden], weight_bound(hidden))?;
        let scaling = Scaling { left, weight, amax: &bench.scalar()? };
        let out = backward(bench, dtype, shape, [gradient, weights], Some(scaling))?;
        bench.is_amax(scaling.amax, &out)
    });
}

/// Keeps the sums near one, where SwiGLU bends.
fn weight_bound(hidden: usize) -> f32 {
    3.0 / (hidden.max(1) as f32).sqrt()
}

fn forward(
    bench: &mut Bench,
    dtype: DType,
    shape: [usize; 3],
    [input, weight]: [&Buffer; 2],
    scaling: Option<Scaling<'_>>,
) -> Result<Buffer> {
    let [rows, width, _] = shape;
    let gate_up = &bench.output(dtype, 2 * rows * width)?;
    let (out, apart) = (bench.output(dtype, rows * width)?, &bench.output(dtype, rows * width)?);
    bench.launch(GatedMatmul { shape, input, weight, gate_up, out: &out, scaling })?;
    bench.prepare(SwiGlu { input: gate_up, out: apart, rows, width, amax: None })?;
    bench.same("running swiglu apart", &out, apart).map(|()| out)
}

fn backward(
    bench: &mut Bench,
    dtype: DType,
    shape: [usize; 3],
    [gradient, weight]: [&Buffer; 2],
    scaling: Option<Scaling<'_>>,
) -> Result<Buffer> {
    let gate_up = &bench.within(dtype, 2 * shape[0] * shape[1], 5.0)?;
    let out = &bench.output(dtype, gate_up.len())?;
    let backward = GatedMatmulBackward { shape, gradient, weight, gate_up, out, scaling };
    bench.launch(backward)?;
    bench.prepare(GatedMatmulBackward { out: gate_up, ..backward })?;
    bench.same("working in place", out, gate_up).map(|()| out.clone())
}

fn add(table: &mut Table, dtype: DType, shape: [usize; 3]) {
    let [rows, width, hidden] = shape;
    let bound = weight_bound(hidden);
    table.add(format!("matmul with swiglu of {shape:?} x {dtype}"), move |bench| {
        let input = &bench.input(dtype, rows * hidden)?;
        let weight = &bench.within(dtype, 2 * width * hidden, bound)?;
        forward(bench, dtype, shape, [input, weight], None).map(drop)
    });
    table.add(format!("matmul with swiglu's backward of {shape:?} x {dtype}"), move |bench| {
        let gradient = &bench.input(dtype, rows * hidden)?;
        let weight = &bench.within(dtype, hidden * width, bound)?;
        backward(bench, dtype, shape, [gradient, weight], None).map(drop)
    });
}
