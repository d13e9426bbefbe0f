//! The products that are joined with SwiGLU.

use paceline_device::DType::{self, BF16};
use paceline_device::kernel::*;

use super::FLOATS;
use crate::table::Table;

pub(super) fn small(table: &mut Table) {
    for dtype in FLOATS {
        for shape in [[0, 8, 8], [8, 0, 8], [8, 8, 0], [13, 21, 7], [32, 48, 64], [270, 70, 33]] {
            add(table, dtype, shape);
        }
    }
}

/// These fill an H100 or an H200, so that its own kernels take them: ragged on every axis with
/// fewer slices than the epilogue has steps, several tiles for each block, and an incomplete band.
pub(super) fn large(table: &mut Table) {
    for shape in [[2001, 2040, 72], [8192, 1536, 576], [2560, 3072, 1408]] {
        add(table, BF16, shape);
    }
}

fn add(table: &mut Table, dtype: DType, shape: [usize; 3]) {
    let [rows, width, hidden] = shape;
    let bound = 3.0 / (hidden.max(1) as f32).sqrt();
    table.add(format!("matmul with swiglu of {shape:?} x {dtype}"), move |bench| {
        let input = &bench.input(dtype, rows * hidden)?;
        let weight = &bench.within(dtype, 2 * width * hidden, bound)?;
        let gate_up = &bench.output(dtype, 2 * rows * width)?;
        let (out, replayed) =
            (&bench.output(dtype, rows * width)?, &bench.output(dtype, rows * width)?);
        bench.launch(GatedMatmul { shape, input, weight, gate_up, out })?;
        bench.prepare(SwiGlu { input: gate_up, out: replayed, rows, width, maximum: None })?;
        bench.same("running swiglu apart", out, replayed)
    });
    table.add(format!("matmul with swiglu's backward of {shape:?} x {dtype}"), move |bench| {
        let gradient = &bench.input(dtype, rows * hidden)?;
        let weight = &bench.within(dtype, hidden * width, bound)?;
        let gate_up = &bench.within(dtype, 2 * rows * width, 5.0)?;
        let out = &bench.output(dtype, gate_up.len())?;
        let backward = GatedMatmulBackward { shape, gradient, weight, gate_up, out };
        bench.launch(backward)?;
        bench.prepare(GatedMatmulBackward { out: gate_up, ..backward })?;
        bench.same("working in place", out, gate_up)
    });
}
