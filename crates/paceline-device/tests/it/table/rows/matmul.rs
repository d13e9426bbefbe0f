//! Products in every layout, type and epilogue.

use paceline_device::DType::{self, BF16, F8E4M3, F8E5M2, F32};
use paceline_device::kernel::Major::{Inner, Outer};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Result};

use super::FLOATS;
use crate::table::{Bench, Placement, Table};

const FORWARD: [Major; 2] = [Inner, Inner];
const INPUT_GRADIENT: [Major; 2] = [Inner, Outer];
const WEIGHT_GRADIENT: [Major; 2] = [Outer, Outer];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Epilogue {
    Plain,
    Bias,
    /// A bias, and an addend in another buffer.
    Residual,
    /// Adds to `out`.
    Accumulate,
}
use Epilogue::*;

#[derive(Clone, Copy, Debug)]
struct Case {
    shape: [usize; 3],
    /// Of the left operand, the right one and the output.
    types: [DType; 3],
    majors: [Major; 2],
    epilogue: Epilogue,
    /// Unused elements after each stored row.
    gap: usize,
    fast: bool,
}

fn case(shape: [usize; 3], types: [DType; 3], majors: [Major; 2], epilogue: Epilogue) -> Case {
    Case { shape, types, majors, epilogue, gap: 0, fast: false }
}

pub(super) fn small(table: &mut Table) {
    for dtype in FLOATS {
        let (same, wide) = ([dtype; 3], [dtype, dtype, F32]);
        for majors in [FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, [Outer, Inner]] {
            for epilogue in [Plain, Bias, Residual, Accumulate] {
                add(table, Case { gap: 3, ..case([13, 21, 7], same, majors, epilogue) });
            }
            add(table, case([32, 48, 64], same, majors, Residual));
            add(table, case([1, 1, 1], same, majors, Plain));
            add(table, Case { gap: 8, ..case([24, 40, 528], wide, majors, Accumulate) });
            add(table, case([9, 35, 301], wide, majors, Residual));
            add(table, case([530, 277, 5], same, majors, Bias));
        }
        for shape in [[0, 8, 8], [8, 0, 8], [8, 8, 0], [1, 70, 33], [70, 1, 33]] {
            [Plain, Residual, Accumulate]
                .into_iter()
                .for_each(|end| add(table, case(shape, same, FORWARD, end)));
        }
        for [left, right] in [[F8E4M3, F8E4M3], [F8E5M2, F8E4M3], [F8E4M3, F8E5M2]] {
            let types = [left, right, dtype];
            add(table, case([0, 16, 16], types, FORWARD, Plain));
            add(table, case([16, 16, 0], types, FORWARD, Bias));
            add(table, Case { fast: true, ..case([7, 32, 48], types, FORWARD, Residual) });
            add(table, Case { gap: 16, ..case([48, 16, 272], types, FORWARD, Accumulate) });
        }
    }
    for dtype in FLOATS {
        for majors in [FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, [Outer, Inner]] {
            batched(table, dtype, majors, 7, [5, 3, 9]);
            batched(table, dtype, majors, 2, [32, 48, 64]);
        }
        for (batch, shape) in [
            (0, [4, 4, 4]),
            (3, [0, 4, 4]),
            (3, [4, 5, 0]),
            (1, [3, 5, 7]),
            (5, [1, 1, 3]),
            (9, [70, 130, 300]),
        ] {
            batched(table, dtype, INPUT_GRADIENT, batch, shape);
        }
    }
    // Every remainder of a register tile, and several tiles on every axis.
    for rest in 0..17 {
        add(table, case([12 + rest, 32 + 3 * rest, 9], [F32; 3], FORWARD, Residual));
        add(table, case([12 + rest, 32 + 3 * rest, 9], [F32; 3], WEIGHT_GRADIENT, Plain));
    }
    add(table, case([270, 290, 530], [F32; 3], FORWARD, Residual));
    add(table, case([270, 290, 530], [BF16, BF16, F32], WEIGHT_GRADIENT, Accumulate));
    add(table, case([3, 5, 70_001], [F32; 3], WEIGHT_GRADIENT, Plain));
}

pub(super) fn large(table: &mut Table) {
    for [tokens, outputs, inputs] in
        [[1024, 960, 576], [203, 2048, 4096], [256, 576, 16_384], [64, 50_257, 64]]
    {
        add(table, case([tokens, outputs, inputs], [BF16; 3], FORWARD, Plain));
        add(table, case([tokens, inputs, outputs], [BF16; 3], INPUT_GRADIENT, Plain));
        add(table, case([outputs, inputs, tokens], [BF16, BF16, F32], WEIGHT_GRADIENT, Accumulate));
    }
    for dtype in FLOATS {
        add(table, case([515, 768, 1024], [dtype; 3], FORWARD, Residual));
        add(table, case([768, 512, 4099], [dtype, dtype, F32], WEIGHT_GRADIENT, Plain));
    }
    batched(table, BF16, FORWARD, 24, [512, 512, 64]);
    batched(table, BF16, WEIGHT_GRADIENT, 3, [64, 128, 8192]);
    batched(table, F32, INPUT_GRADIENT, 70_001, [2, 3, 4]);
    add(table, Case { gap: 47, ..case([64, 50_257, 64], [BF16; 3], FORWARD, Plain) });
    add(table, case([16, 128_256, 64], [BF16; 3], FORWARD, Plain));
    add(
        table,
        Case { fast: true, ..case([1024, 960, 576], [F8E4M3, F8E4M3, BF16], FORWARD, Bias) },
    );
    add(
        table,
        Case { fast: true, ..case([203, 512, 4096], [F8E4M3, F8E4M3, BF16], FORWARD, Residual) },
    );
    add(table, case([512, 576, 3072], [F8E5M2, F8E4M3, BF16], FORWARD, Plain));
    add(table, case([512, 576, 8192], [F8E5M2, F8E4M3, F32], FORWARD, Accumulate));
    add(table, case([512, 576, 2048], [F8E5M2, F8E4M3, F32], FORWARD, Plain));
}

fn add(table: &mut Table, case: Case) {
    table.add(format!("matmul {case:?}"), move |bench| case.run(bench));
}

fn batched(table: &mut Table, dtype: DType, majors: [Major; 2], batch: usize, shape: [usize; 3]) {
    table.add(
        format!("matmul in a batch of {batch}: {shape:?} x {dtype}, {majors:?}"),
        move |bench| {
            let [m, n, k] = shape;
            let (left, right) =
                (&bench.input(dtype, batch * m * k)?, &bench.input(dtype, batch * n * k)?);
            let out = &bench.output(dtype, batch * m * n)?;
            bench.launch(BatchedMatmul { batch, shape, majors, left, right, out })
        },
    );
}

/// The elements of `rows` rows of `columns`, `stride` apart.
fn span(rows: usize, columns: usize, stride: usize) -> usize {
    (rows * stride).saturating_sub(stride - columns)
}

impl Case {
    /// The left or the right operand's `(buffer, stride, scale)`.
    fn operand(self, bench: &mut Bench, side: usize) -> Result<(Buffer, usize, Option<Buffer>)> {
        let (dtype, outer, inner) = (self.types[side], self.shape[side], self.shape[2]);
        let [rows, columns] =
            if self.majors[side] == Inner { [outer, inner] } else { [inner, outer] };
        let stride = columns + self.gap;
        if dtype.is_float() {
            let mut values = bench.numbers(span(rows, columns, stride), 1.75)?;
            values.chunks_mut(stride.max(1)).for_each(|row| row[columns..].fill(f32::NAN));
            return Ok((bench.floats(dtype, &values)?, stride, None));
        }
        let (out, scale) = bench.quantized(dtype, [rows, stride], 1.75)?;
        Ok((out, stride, Some(scale)))
    }

    fn run(self, bench: &mut Bench) -> Result<()> {
        let Self { shape, types: [_, operands, dtype], epilogue, .. } = self;
        if !operands.is_float() {
            bench.placement = Placement::Aligned;
        }
        let stored = [self.operand(bench, 0)?, self.operand(bench, 1)?];
        let [left, right] = [0, 1].map(|side| {
            let (buffer, stride, scale) = &stored[side];
            Operand { buffer, major: self.majors[side], stride: *stride, scale: scale.as_ref() }
        });
        let out_stride = shape[1] + self.gap;
        let len = span(shape[0], shape[1], out_stride);
        let bias = bench.input_if(matches!(epilogue, Bias | Residual), dtype, shape[1])?;
        let addend = bench.input_if(matches!(epilogue, Residual | Accumulate), dtype, len)?;
        let out = &match &addend {
            Some(addend) if epilogue == Accumulate => addend.clone(),
            _ => bench.output(dtype, len)?,
        };
        let (bias, addend, fast_accumulation) = (bias.as_ref(), addend.as_ref(), self.fast);
        bench.launch(Matmul {
            shape,
            left,
            right,
            bias,
            addend,
            out,
            out_stride,
            fast_accumulation,
        })
    }
}
