//! Softmax and its gradient.

use paceline_device::DType::{self, BF16, F32};
use paceline_device::kernel::{Softmax, SoftmaxBackward};

use super::FLOATS;
use crate::table::Table;

pub(super) fn small(table: &mut Table) {
    for dtype in FLOATS {
        for shape in [[0, 8], [3, 0], [5, 1], [67, 7], [9, 64], [130, 264], [3, 1031], [2, 9000]] {
            rows(table, dtype, shape);
        }
        edges(table, dtype);
    }
}

pub(super) fn large(table: &mut Table) {
    rows(table, BF16, [2048, 2048]);
    rows(table, BF16, [70_001, 8]);
    rows(table, F32, [7, 128_256]);
}

fn rows(table: &mut Table, dtype: DType, shape: [usize; 2]) {
    table.add(format!("softmax of {shape:?} x {dtype}"), move |bench| {
        let len = shape[0] * shape[1];
        let (input, softmax) = (&bench.within(dtype, len, 4.0)?, &bench.output(dtype, len)?);
        bench.launch(Softmax { shape, input, out: softmax })?;
        bench.prepare(Softmax { shape, input, out: input })?;
        bench.same("working in place", softmax, input)?;

        let (gradient, out) = (&bench.input(dtype, len)?, &bench.output(dtype, len)?);
        let backward = SoftmaxBackward { shape, softmax, gradient, out };
        bench.launch(backward)?;
        bench.prepare(SoftmaxBackward { out: gradient, ..backward })?;
        bench.same("working in place", out, gradient)
    });
}

/// Rows whose exponentials overflow or vanish, a masked element, and rows that have no softmax.
fn edges(table: &mut Table, dtype: DType) {
    table.add(format!("softmax of the edges of {dtype}"), move |bench| {
        let hidden = f32::NEG_INFINITY;
        let values = [
            [6e4, 6e4, -6e4],
            [-300.0, -302.0, -300.0],
            [1.0, hidden, 2.0],
            [hidden; 3],
            [1.0, f32::INFINITY, 2.0],
            [1.0, f32::NAN, 2.0],
        ];
        let input = &bench.floats(dtype, values.as_flattened())?;
        let out = &bench.output(dtype, input.len())?;
        bench.launch(Softmax { shape: [values.len(), 3], input, out })
    });
}
