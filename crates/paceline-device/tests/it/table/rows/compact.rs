//! Sums in `bf16`, and AdamW on compact state.

use paceline_device::DType::{self, BF16, F32, I32};
use paceline_device::compact::{pack, words, working_copies};
use paceline_device::kernel::{AddRounded, CompactAdam, SumSquares, Update};

use super::{LENGTHS, LONG, SPECIAL};
use crate::table::Table;

pub(super) fn small(table: &mut Table) {
    for len in LENGTHS {
        adam(table, len, 9.0);
        [F32, BF16].into_iter().for_each(|dtype| add(table, dtype, len, true));
    }
    add(table, F32, 1031, false);
    [0.0, f32::INFINITY, f32::NAN].into_iter().for_each(|total| adam(table, 1031, total));
}

pub(super) fn large(table: &mut Table) {
    adam(table, LONG, 9.0);
    add(table, BF16, LONG, true);
}

fn add(table: &mut Table, dtype: DType, len: usize, accumulate: bool) {
    table.add(format!("compact sum of {len} x {dtype}, {accumulate}"), move |bench| {
        let (mut terms, out) = (bench.numbers(len, 0.01)?, &bench.input(BF16, len)?);
        let total = &bench.scalar()?;
        bench.launch(SumSquares { input: out, scale: 0.5, out: total })?;
        terms.iter_mut().rev().zip(SPECIAL).for_each(|(term, special)| *term = special);
        let input = &bench.floats(dtype, &terms)?;
        bench.launch(AddRounded { input, out, accumulate, key: 5 })
    });
}

fn adam(table: &mut Table, len: usize, sum_squares: f32) {
    table.add(format!("compact adam of {len}, {sum_squares}"), move |bench| {
        let numbers = bench.numbers(3 * len, 1.0)?;
        let (weights, first) = (&numbers[..len], &numbers[len..2 * len]);
        let second: Vec<f32> = numbers[2 * len..].iter().map(|it| it.max(0.0).powi(4)).collect();
        let master = bench.bytes(BF16, bytemuck::cast_slice(&working_copies(weights)))?;
        let codes =
            bench.bytes(I32, bytemuck::cast_slice(&pack(weights, Some([first, &second]))))?;
        let (pieces, piece_codes) = (bench.copy(&master)?, bench.copy(&codes)?);
        let (gradient, sum_squares) =
            (bench.input(BF16, len)?, &bench.floats(F32, &[sum_squares])?);
        let cut = len / 12 * 4;
        for (master, codes, range) in [
            (&master, &codes, 0..len),
            (&pieces, &piece_codes, 0..cut),
            (&pieces, &piece_codes, cut..len),
        ] {
            let update = Update {
                master: &master.slice(range.clone())?,
                working: None,
                gradient: &gradient.slice(range.clone())?,
                gradient_scale: 0.75,
                sum_squares,
                clip_norm: 2.0,
                learning_rate: 0.003,
                weight_scale: 0.97,
                l2: 0.0,
            };
            bench.launch(CompactAdam {
                update,
                codes: &codes.slice(words(range.start)..words(range.end))?,
                rates: [0.1, 0.05],
                corrections: [0.271, 0.142_625],
                epsilon: 0.01,
                key: 7,
                first_index: 8 + range.start as u64,
            })?;
        }
        bench.same("cutting the weights", &master, &pieces)?;
        bench.same("cutting the codes", &codes, &piece_codes)
    });
}
