//! LoRA's thin products.

use paceline_device::DType::{self, BF16, F8E4M3, F8E5M2, F32};
use paceline_device::kernel::*;

use super::FLOATS;
use crate::table::Table;

/// A wide matrix with its adapter. The sections are `[start, end]`.
#[derive(Clone, Copy, Debug)]
struct Case {
    shape: [usize; 2],
    rank: usize,
    sections: &'static [[usize; 2]],
}

/// The options of a launch.
#[derive(Clone, Copy, Debug)]
struct Work {
    transposed: bool,
    out: bool,
    /// Whether the gradient accumulates, if there is one.
    gradient: Option<bool>,
    /// The format, and whether the transpose is made too.
    quantize: Option<(DType, bool)>,
    /// Elements between the rows of a low matrix.
    gap: usize,
}

const FORWARD: Work = Work { transposed: true, out: true, gradient: None, quantize: None, gap: 0 };
const BACKWARD: Work = Work { transposed: false, gradient: Some(true), ..FORWARD };

/// What an adapted layer launches, and two that it launches only with a part frozen or trained.
const WORKS: [Work; 7] = [
    Work { gap: 8, ..FORWARD },
    Work { quantize: Some((F8E4M3, false)), ..FORWARD },
    Work { gradient: Some(false), ..BACKWARD },
    Work { quantize: Some((F8E5M2, false)), ..BACKWARD },
    Work { out: false, gradient: Some(true), gap: 8, ..FORWARD },
    Work { quantize: Some((F8E5M2, true)), ..BACKWARD },
    Work { gradient: None, ..BACKWARD },
];

pub(super) fn small(table: &mut Table) {
    let cases = [
        Case { shape: [0, 8], rank: 8, sections: &[[0, 8]] },
        Case { shape: [13, 21], rank: 3, sections: &[[0, 5], [5, 5], [9, 20]] },
        Case { shape: [48, 160], rank: 16, sections: &[[0, 96], [96, 128], [128, 160]] },
    ];
    for dtype in FLOATS {
        cases.into_iter().for_each(|case| add(table, dtype, case));
    }
}

/// Each size that Hopper's kernel is compiled for, with ragged tiles, several strips and bands.
pub(super) fn large(table: &mut Table) {
    let cases = [
        Case { shape: [4096, 3072], rank: 16, sections: &[[0, 2048], [2048, 2560], [2560, 3072]] },
        Case { shape: [2001, 1000], rank: 8, sections: &[[0, 584], [776, 1000]] },
        Case { shape: [1040, 2336], rank: 32, sections: &[[0, 1168], [1168, 2336]] },
        Case { shape: [8208, 1552], rank: 48, sections: &[[0, 1552]] },
        Case { shape: [528, 9216], rank: 64, sections: &[[0, 4608], [4608, 9216]] },
    ];
    cases.into_iter().for_each(|case| add(table, BF16, case));
}

fn add(table: &mut Table, dtype: DType, case: Case) {
    let Case { shape: shape @ [tokens, width], rank, .. } = case;
    for work @ Work { transposed, .. } in WORKS {
        table.add(format!("matmul of low rank {case:?} x {dtype}, {work:?}"), move |bench| {
            let sections: &Vec<_> = &case.sections.iter().map(|&[start, end]| start..end).collect();
            let factor_len = rank * sections.iter().map(|it| it.len()).sum::<usize>();
            let low_stride = sections.len() * rank + work.gap;
            let input = &bench.input(dtype, tokens * width)?;
            let factor =
                Factor { buffer: &bench.input(dtype, factor_len)?, transposed, rank, sections };
            let (low, out) = (
                &bench.input(dtype, tokens * low_stride)?,
                &bench.output(dtype, tokens * low_stride)?,
            );
            let sums = &match work.gradient {
                Some(true) => bench.within(F32, factor_len, 30.0)?,
                _ => bench.output(F32, factor_len)?,
            };
            let (format, turns) = work.quantize.unwrap_or((F8E4M3, false));
            let padded = shape.map(Quantize::padded).iter().product();
            let (rows, columns) = (&bench.output(format, padded)?, &bench.output(format, padded)?);
            let (amax, scale) = (&bench.floats(F32, &[1.75])?, &bench.scalar()?);
            let transposed = turns.then_some(columns);
            let quantize = Quantize { input, shape, amax, out: Some(rows), transposed, scale };
            bench.launch(LowRankMatmul {
                shape,
                input,
                factor,
                low_stride,
                out: work.out.then_some(out),
                gradient: work.gradient.map(|accumulate| FactorGradient {
                    low,
                    out: sums,
                    accumulate,
                }),
                quantize: work.quantize.map(|_| quantize),
            })
        });
    }
}
