//! The router, the sorting of its choices, and each token's sum of its rows.

use paceline_device::DType::{self, BF16, F32, I32};
use paceline_device::kernel::{Route, RouteBackward, Router, SortChoices, SumChoices};

use super::FLOATS;
use crate::table::Table;

pub(super) fn small(table: &mut Table) {
    let shapes =
        [([0, 3, 4], 2), ([2, 0, 4], 2), ([1, 1, 1], 1), ([3, 17, 5], 5), ([4, 40, 70], 8)];
    for dtype in FLOATS {
        for (shape, top_k) in shapes.into_iter().chain([([1, 5, 1024], 32)]) {
            [false, true].into_iter().for_each(|option| add(table, dtype, shape, top_k, option));
        }
    }
}

pub(super) fn large(table: &mut Table) {
    add(table, BF16, [4, 4096, 128], 8, false);
    add(table, BF16, [3, 5001, 40], 6, true);
}

/// With `option` it renormalizes, has padding, and sorts for only some of the experts.
fn add(table: &mut Table, dtype: DType, shape: [usize; 3], top_k: usize, option: bool) {
    let ([batch, sequence, experts], tokens) = (shape, shape[0] * shape[1]);
    table.add(format!("routing of {shape:?} x {dtype} to {top_k}, {option}"), move |bench| {
        // In steps of a quarter, so that many are equal, and both zeros occur.
        let steps =
            bench.numbers(tokens * experts, 3.0)?.into_iter().map(|it| (4.0 * it).round() / 4.0);
        let logits = &bench.floats(dtype, &steps.collect::<Vec<_>>())?;
        let lengths =
            &bench.integers((0..batch).map(|row| (sequence * (3 - row % 4) / 3) as i32))?;
        let router = Router {
            shape,
            top_k,
            renormalizes: option,
            logits,
            lengths: option.then_some(lengths),
        };
        let (choices, weights) =
            (&bench.output(I32, tokens * top_k)?, &bench.output(F32, tokens * top_k)?);
        let (loads, balance) = (&bench.output(F32, batch * experts)?, &bench.output(F32, tokens)?);
        bench.launch(Route { router, choices, weights, loads, balance })?;
        let (gradient, out) =
            (&bench.input(F32, weights.len())?, &bench.output(dtype, logits.len())?);
        let balance_gradient = sequence as f32;
        bench.launch(RouteBackward { router, choices, loads, gradient, balance_gradient, out })?;

        let (first_expert, own) =
            if option { (experts / 3, experts.div_ceil(2)) } else { (0, experts) };
        let (room, weights) = (tokens * top_k.min(own), gradient);
        let (offsets, rows) = (&bench.output(I32, own + 1)?, &bench.output(I32, choices.len())?);
        let (of_rows, row_weights) = (&bench.output(I32, room)?, &bench.output(F32, room)?);
        let shape = [tokens, top_k];
        bench.launch(SortChoices {
            shape,
            first_expert,
            choices,
            weights,
            offsets,
            rows,
            tokens: of_rows,
            row_weights,
        })?;
        for width in [13, 48] {
            let (input, out) =
                (&bench.input(dtype, room * width)?, &bench.output(dtype, tokens * width)?);
            bench.launch(SumChoices {
                shape: [tokens, top_k, width],
                input,
                expected_rows: room,
                rows,
                out,
            })?;
        }
        Ok(())
    });
}
