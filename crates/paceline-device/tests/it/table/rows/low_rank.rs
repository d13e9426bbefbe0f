//! LoRA's thin products.

use paceline_device::DType::{self, BF16, F8E4M3, F8E5M2, F32};
use paceline_device::kernel::*;

use super::FLOATS;
use crate::table::{Placement, Table};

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
        cases.into_iter().for_each(|case| add_adapted(table, dtype, case, 32));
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
    // These fill the card. The first has two tiles for each block, and the others are ragged.
    let cases = [
        (
            Case {
                shape: [2560, 3072],
                rank: 16,
                sections: &[[0, 2048], [2048, 2560], [2560, 3072]],
            },
            704,
        ),
        (Case { shape: [2001, 2032], rank: 8, sections: &[[0, 1024], [1536, 2032]] }, 80),
        (Case { shape: [4001, 2032], rank: 72, sections: &[[0, 2032]] }, 80),
    ];
    cases.into_iter().for_each(|(case, depth)| add_adapted(table, BF16, case, depth));
    let whole = Case { shape: [2560, 3072], rank: 48, sections: &[[0, 3072]] };
    add_adapted(table, BF16, whole, 704);
}

/// A layer's forward product, without and with a residual, and that for its input's gradient.
fn add_adapted(table: &mut Table, dtype: DType, case: Case, depth: usize) {
    let Case { shape: [tokens, width], rank, .. } = case;
    let uses = [("forward", false, false), ("residual", false, true), ("backward", true, false)];
    let types = if width % 16 == 0 { vec![dtype, F8E4M3] } else { vec![dtype] };
    for (operands, (name, transposed, adds)) in
        types.into_iter().flat_map(|it| uses.map(|one| (it, one)))
    {
        let name = format!("matmul with a term of {case:?} x {operands} into {dtype}, {name}");
        table.add(name, move |bench| {
            let sections: &Vec<_> = &case.sections.iter().map(|&[start, end]| start..end).collect();
            let fp8 = operands != dtype;
            if fp8 {
                bench.placement = Placement::Aligned;
            }
            let mut operand = |rows: usize, bound: f32| match fp8 {
                true => bench
                    .quantized(operands, [rows, depth], bound)
                    .map(|(it, scale)| (it, Some(scale))),
                false => bench.within(dtype, rows * depth, bound).map(|it| (it, None)),
            };
            let (input, weight) =
                (operand(tokens, 1.75)?, operand(width, 3.0 / (depth as f32).sqrt())?);
            let left = Operand { scale: input.1.as_ref(), ..Operand::inner(&input.0, depth) };
            let right = match transposed && !fp8 {
                true => Operand::outer(&weight.0, width),
                false => Operand { scale: weight.1.as_ref(), ..Operand::inner(&weight.0, depth) },
            };
            let factor_len = rank * sections.iter().map(|it| it.len()).sum::<usize>();
            let buffer = &bench.within(dtype, factor_len, 1.5 / (rank as f32).sqrt())?;
            let low = &bench.input(dtype, tokens * sections.len() * rank)?;
            let residual = bench.input_if(adds, dtype, tokens * width)?;
            let out = &bench.output(dtype, tokens * width)?;
            let product = Matmul {
                addend: residual.as_ref(),
                fast_accumulation: fp8 && !transposed,
                ..Matmul::new([tokens, width, depth], left, right, out)
            };
            let term = LowRankTerm { low, factor: Factor { buffer, transposed, rank, sections } };
            bench.launch(AdaptedMatmul { product, term })
        });
    }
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
