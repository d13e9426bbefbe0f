//! Cross-entropy, whole and split over ranks.

use paceline_device::DType::{self, BF16, F16, F32};
use paceline_device::Result;
use paceline_device::kernel::*;

use super::FLOATS;
use crate::table::{Bench, Table};

#[derive(Clone, Copy, Debug)]
struct Case {
    dtype: DType,
    rows: usize,
    /// On each rank.
    classes: usize,
    stride: usize,
    ranks: usize,
    /// Whether the first rows hold huge, tiny, infinite and NaN logits.
    edges: bool,
}

fn case(dtype: DType, [rows, classes, stride]: [usize; 3]) -> Case {
    Case { dtype, rows, classes, stride, ranks: 1, edges: false }
}

pub(super) fn small(table: &mut Table) {
    for dtype in FLOATS {
        for shape in [[0, 5, 5], [4, 1, 1], [9, 7, 7], [9, 61, 64], [9, 30, 33], [35, 1032, 1032]] {
            add(table, case(dtype, shape));
            add(table, Case { ranks: 3, ..case(dtype, shape) });
        }
        for ranks in [1, 2] {
            add(table, Case { ranks, edges: true, ..case(dtype, [12, 77, 80]) });
        }
    }
}

pub(super) fn large(table: &mut Table) {
    for shape in [
        [40, 49_152, 49_152],
        [20, 50_257, 50_304],
        [20, 50_257, 50_257],
        [12, 128_256, 128_256],
        [9, 262_144, 262_144],
        [70_001, 16, 16],
    ] {
        add(table, case(BF16, shape));
    }
    add(table, case(F32, [9, 128_256, 128_256]));
    add(table, Case { edges: true, ..case(F16, [12, 50_257, 50_264]) });
    add(table, Case { edges: true, ..case(BF16, [12, 128_256, 128_256]) });
    add(table, Case { ranks: 2, ..case(BF16, [9, 64_128, 64_128]) });
}

fn add(table: &mut Table, case: Case) {
    table.add(format!("cross_entropy {case:?}"), move |bench| case.run(bench));
}

impl Case {
    /// Row 0 has the first class and row 1 the last. Every fifth row from 2 on is masked.
    fn target(self, row: usize) -> i32 {
        let all = self.classes * self.ranks;
        match row {
            1 => all as i32 - 1,
            _ if row % 5 == 2 => -100,
            _ => (row * 7919 % all) as i32,
        }
    }

    fn spoil(self, rank: usize, row: usize, logits: &mut [f32]) {
        let target = (self.target(row) as usize).checked_sub(rank * self.classes);
        match row {
            0 => logits.iter_mut().for_each(|logit| *logit += 500.0),
            1 if rank + 1 < self.ranks => logits.fill(f32::NEG_INFINITY),
            1 => logits[..self.classes / 2].fill(f32::NEG_INFINITY),
            2 => logits.fill(f32::NAN),
            3 if rank == 0 => logits[self.classes - 1] = f32::NAN,
            4 if rank == 0 => logits[1] = f32::INFINITY,
            5 => logits.iter_mut().for_each(|logit| *logit *= 1e-30),
            6 => logits.iter_mut().for_each(|logit| *logit -= 500.0),
            8 => target
                .and_then(|at| logits.get_mut(at))
                .into_iter()
                .for_each(|at| *at = f32::NEG_INFINITY),
            _ => {}
        }
    }

    fn run(self, bench: &mut Bench) -> Result<()> {
        let Self { dtype, rows, classes, stride, ranks, edges } = self;
        let targets = &bench.integers((0..rows).map(|row| self.target(row)))?;
        let mut buffers = Vec::new();
        for rank in 0..ranks {
            let mut values = bench.numbers(rows * stride, if classes < 20 { 2.0 } else { 5.0 })?;
            for (row, values) in values.chunks_mut(stride).enumerate() {
                values[classes..].fill([f32::NAN, 1e4][row % 2]);
                if edges {
                    self.spoil(rank, row, &mut values[..classes]);
                }
            }
            buffers.push(bench.floats(dtype, &values)?);
        }
        let share = |rank: usize| Logits {
            buffer: &buffers[rank],
            targets,
            classes,
            stride,
            first_class: rank * classes,
        };

        let summaries = (ranks > 1).then(|| bench.output(F32, ranks * rows * 3)).transpose()?;
        for (rank, all) in (0..ranks).filter_map(|rank| Some(rank).zip(summaries.as_ref())) {
            let out = &all.slice(rank * rows * 3..(rank + 1) * rows * 3)?;
            let summary = LogitSummary { logits: share(rank), out };
            // What a summary holds for a row that is not finite is the back end's own business.
            if edges { bench.prepare(summary)? } else { bench.launch(summary)? }
        }
        for logits in (0..ranks).map(share) {
            let (losses, alone) = (&bench.output(F32, rows)?, &bench.output(F32, rows)?);
            let kernel = CrossEntropy {
                logits,
                summaries: summaries.as_ref(),
                losses,
                gradient_scale: None,
            };
            bench.launch(CrossEntropy { losses: alone, ..kernel })?;
            bench.launch(CrossEntropy { gradient_scale: Some(48.0), ..kernel })?;
            if !edges {
                bench.same("asking for the gradient", losses, alone)?;
            }
        }
        Ok(())
    }
}
