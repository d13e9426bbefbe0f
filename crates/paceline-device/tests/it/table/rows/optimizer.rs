//! The gradient's norm and the optimizers' steps.

use std::ops::Range;

use paceline_device::DType::{self, BF16, F16, F32};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Result};

use super::{LENGTHS, LONG};
use crate::table::{Bench, Table};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    AdamW,
    Adam,
    Sgd,
    Momentum,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    rule: Rule,
    len: usize,
    working: Option<DType>,
    sum_squares: f32,
    clip_norm: f32,
}

pub(super) fn small(table: &mut Table) {
    for rule in [Rule::AdamW, Rule::Adam, Rule::Sgd, Rule::Momentum] {
        let case = Case { rule, len: 1031, working: Some(BF16), sum_squares: 9.0, clip_norm: 2.0 };
        LENGTHS.into_iter().for_each(|len| add(table, Case { len, ..case }));
        add(table, Case { working: Some(F16), clip_norm: 5.0, ..case });
        add(table, Case { working: None, clip_norm: f32::INFINITY, ..case });
        for sum_squares in [0.0, f32::INFINITY, f32::NAN] {
            add(table, Case { sum_squares, ..case });
        }
    }
    LENGTHS.into_iter().for_each(|len| sum_squares(table, len, None));
    for last in [f32::NAN, f32::INFINITY] {
        sum_squares(table, 1031, Some(last));
    }
}

pub(super) fn large(table: &mut Table) {
    for rule in [Rule::AdamW, Rule::Momentum] {
        add(table, Case { rule, len: LONG, working: Some(BF16), sum_squares: 9.0, clip_norm: 2.0 });
    }
    sum_squares(table, 5 * LONG, None);
}

fn sum_squares(table: &mut Table, len: usize, last: Option<f32>) {
    table.add(format!("sum_squares of {len} and {last:?}"), move |bench| {
        // Their squares would overflow without the scale.
        let mut values = bench.numbers(len, 1e20)?;
        values.extend(last);
        let (input, out) = (&bench.floats(F32, &values)?, &bench.scalar()?);
        bench.launch(SumSquares { input, scale: 1e-18, out })
    });
}

fn add(table: &mut Table, case: Case) {
    table.add(format!("optimizer {case:?}"), move |bench| case.run(bench));
}

impl Case {
    /// Steps a range of `[master, gradient, first, second, working]`.
    fn step(self, bench: &mut Bench, state: &[Buffer], range: Range<usize>) -> Result<()> {
        let state =
            state.iter().map(|buffer| buffer.slice(range.clone())).collect::<Result<Vec<_>>>()?;
        let (first, second) = (&state[2], &state[3]);
        let update = Update {
            master: &state[0],
            working: state.get(4),
            gradient: &state[1],
            gradient_scale: 0.75,
            sum_squares: &bench.floats(F32, &[self.sum_squares])?,
            clip_norm: self.clip_norm,
            learning_rate: 0.3,
            weight_scale: if self.rule == Rule::AdamW { 0.97 } else { 1.0 },
            l2: if matches!(self.rule, Rule::Adam | Rule::Momentum) { 0.2 } else { 0.0 },
        };
        let (rates, corrections) = ([0.1, 0.05], [0.271, 0.142_625]);
        let kernel: Kernel<'_> = match self.rule {
            Rule::AdamW | Rule::Adam => {
                Adam { update, first, second, rates, corrections, epsilon: 0.01 }.into()
            }
            Rule::Sgd => Sgd { update, momentum: None }.into(),
            Rule::Momentum => Sgd { update, momentum: Some((first, 0.9)) }.into(),
        };
        if range.len() == self.len { bench.launch(kernel) } else { bench.prepare(kernel) }
    }

    fn run(self, bench: &mut Bench) -> Result<()> {
        let len = self.len;
        let mut state = (0..3).map(|_| bench.input(F32, len)).collect::<Result<Vec<_>>>()?;
        let squares: Vec<_> = bench.numbers(len, 1.0)?.iter().map(|value| value.abs()).collect();
        state.push(bench.floats(F32, &squares)?);
        state.extend(self.working.map(|dtype| bench.output(dtype, len)).transpose()?);
        let sharded = state.iter().map(|buffer| bench.copy(buffer)).collect::<Result<Vec<_>>>()?;

        self.step(bench, &state, 0..len)?;
        let cut = len.min((len / 3) | 1);
        self.step(bench, &sharded, 0..cut)?;
        self.step(bench, &sharded, cut..len)?;
        for (whole, sharded) in state.iter().zip(&sharded) {
            bench.same("cutting the buffers", whole, sharded)?;
        }
        if let Some(working) = state.get(4).filter(|_| self.sum_squares.is_finite()) {
            let out = &bench.output(working.dtype(), len)?;
            bench.prepare(Convert { input: &state[0], out })?;
            bench.same("fusing the conversion", working, out)?;
        }
        Ok(())
    }
}
