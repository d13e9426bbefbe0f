//! Gathers along an axis, with indices that repeat, and some that are outside it.

use paceline_device::DType::{self, BF16, F32};
use paceline_device::kernel::{Gather, GatherBackward, GatherShape};

use super::FLOATS;
use crate::table::Table;

pub(super) fn small(table: &mut Table) {
    let empty = [[0, 3, 2, 2], [2, 0, 3, 2], [2, 3, 0, 2], [2, 3, 2, 0]];
    let others = [[1, 1, 1, 1], [1, 5, 40, 1], [37, 101, 2, 1], [3, 7, 11, 35], [300, 9, 8, 17]];
    for dtype in FLOATS {
        empty.into_iter().chain(others).for_each(|sizes| add(table, dtype, sizes));
    }
}

pub(super) fn large(table: &mut Table) {
    add(table, BF16, [70_001, 64, 8, 1]);
    add(table, BF16, [1, 1000, 2048, 576]);
    add(table, F32, [1, 50_257, 200_000, 1]);
}

fn add(table: &mut Table, dtype: DType, [outer, len, picks, inner]: [usize; 4]) {
    let shape = GatherShape { outer, len, picks, inner };
    table.add(format!("gather of {shape:?} x {dtype}"), move |bench| {
        // From -1 to `len`.
        let index = |unit: f32| (unit.abs() * (len + 2) as f32) as i32 - 1;
        let indices = bench.numbers(shape.out_len(), 1.0)?.into_iter().map(index);
        let (indices, input) = (&bench.integers(indices)?, &bench.input(dtype, shape.input_len())?);
        let out = &bench.output(dtype, shape.out_len())?;
        bench.launch(Gather { shape, input, indices, out })?;
        let (gradient, out) = (&bench.input(dtype, out.len())?, &bench.output(F32, input.len())?);
        bench.launch(GatherBackward { shape, gradient, indices, out })
    });
}
