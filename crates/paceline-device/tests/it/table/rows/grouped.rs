//! The experts' products and their SwiGLU, in the order in which a layer launches them.

use paceline_device::DType::{self, BF16, F8E4M3, F8E5M2, F32};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Result};

use super::FLOATS;
use crate::table::{Bench, Table};

/// Each expert's rows, the rows that are left over, and `[hidden, width]`.
type Sizes = (&'static [usize], usize, [usize; 2]);

/// The stored rows that are gathered from.
const TOKENS: usize = 77;

pub(super) fn small(table: &mut Table) {
    let sizes: [Sizes; 5] = [
        (&[0, 0], 0, [16, 16]),
        (&[0, 0, 0], 5, [64, 64]),
        (&[3, 0, 9, 1, 0, 0, 2, 5, 4], 2, [13, 7]),
        (&[0, 140, 0], 0, [16, 32]),
        (&[5, 0, 70], 3, [80, 64]),
    ];
    for sizes @ (.., [hidden, _]) in sizes {
        FLOATS.into_iter().for_each(|dtype| add(table, dtype, sizes, false));
        if hidden % 16 == 0 {
            [BF16, F32].into_iter().for_each(|dtype| add(table, dtype, sizes, true));
        }
    }
}

/// Groups on both sides of a warpgroup's and of a tile's rows, and several tiles for each block.
pub(super) fn large(table: &mut Table) {
    let sizes: [Sizes; 4] = [
        (&[1, 63, 64, 65, 0, 127, 128, 129, 700, 0], 300, [336, 208]),
        (&[2100, 1900, 0, 2400], 0, [2048, 768]),
        (&[0, 0, 9000, 0], 0, [512, 1024]),
        (&[37; 100], 1000, [1024, 256]),
    ];
    for sizes in sizes {
        [false, true].into_iter().for_each(|fp8| add(table, BF16, sizes, fp8));
    }
}

/// A buffer with its scale, if it is in FP8.
struct Scaled(Buffer, Option<Buffer>);

impl Scaled {
    fn new(bench: &mut Bench, dtype: DType, shape: [usize; 2], bound: f32) -> Result<Self> {
        if dtype.is_float() {
            return Ok(Self(bench.within(dtype, shape[0] * shape[1], bound)?, None));
        }
        bench.quantized(dtype, shape, bound).map(|(buffer, scale)| Self(buffer, Some(scale)))
    }

    fn rows<'a>(&'a self, stride: usize, tokens: Option<&'a Buffer>) -> GroupedRows<'a> {
        GroupedRows { buffer: &self.0, stride, tokens, scale: self.1.as_ref() }
    }

    fn stack(&self, major: Major, stride: usize, step: usize) -> Stack<'_> {
        Stack { first: Operand { buffer: &self.0, major, stride, scale: self.1.as_ref() }, step }
    }

    /// For a backward product of `[n, k]`: stored `[experts * k, n]`, or in FP8 as its transpose.
    fn transposes(&self, experts: usize, [n, k]: [usize; 2]) -> Stack<'_> {
        match self.1 {
            Some(_) => self.stack(Major::Inner, experts * k, k),
            None => self.stack(Major::Outer, n, n * k),
        }
    }
}

fn add(
    table: &mut Table,
    dtype: DType,
    sizes @ (counts, spare, [hidden, width]): Sizes,
    fp8: bool,
) {
    let (experts, used) = (counts.len(), counts.iter().sum::<usize>());
    let [forward, backward] = if fp8 { [F8E4M3, F8E5M2] } else { [dtype; 2] };
    let name = format!(
        "matmul of {used} rows grouped among {experts} x {forward} into {dtype}, {:?}",
        sizes.2
    );
    table.add(name, move |bench| {
        let (rows, bound) = (used + spare, (3.0 / hidden as f32).sqrt());
        let offsets =
            &bench.integers((0..=experts).map(|end| counts[..end].iter().sum::<usize>() as i32))?;
        // From -1 to one past the last.
        let tokens = &bench.integers((0..rows).map(|row| (row * 31 % (TOKENS + 4)) as i32 - 1))?;
        let (groups, weights) =
            (Groups { offsets, rows, expected_rows: used }, &bench.input(F32, rows)?);
        let amax = &fp8.then(|| bench.scalar()).transpose()?;
        let is_amax = |bench: &mut Bench, out: &Buffer, width| {
            amax.iter().try_for_each(|amax| bench.is_amax(amax, &out.slice(0..used * width)?))
        };

        let (x, up) = (
            Scaled::new(bench, forward, [TOKENS, hidden], 1.75)?,
            Scaled::new(bench, forward, [experts * 2 * width, hidden], bound)?,
        );
        let (input, matrices) =
            (x.rows(hidden, Some(tokens)), up.stack(Major::Inner, hidden, 2 * width * hidden));
        let gate_up = &bench.output(dtype, rows * 2 * width)?;
        let (out, again) =
            (&bench.output(dtype, rows * width)?, &bench.output(dtype, rows * width)?);
        let activation = WeightedSwiGlu {
            inputs: GatesAndUps { groups, width, gate_up, weights },
            out,
            amax: amax.as_ref(),
        };
        let gated = GroupedGated { hidden, input, matrices, activation };
        bench.launch(gated)?;
        is_amax(bench, out, width)?;
        bench.prepare(WeightedSwiGlu { out: again, ..activation })?;
        bench.same("fusing SwiGLU", out, again)?;
        bench.launch(gated.product())?;

        // From here on the gates and ups are the same on every device.
        let inputs =
            GatesAndUps { gate_up: &bench.input(dtype, gate_up.len())?, ..activation.inputs };
        bench.launch(WeightedSwiGlu { inputs, ..activation })?;
        let out =
            GateGradients { gate_up, weights: &bench.output(F32, rows)?, amax: amax.as_ref() };
        let gradient = &bench.input(dtype, rows * width)?;
        bench.launch(WeightedSwiGluBackward { inputs, gradient, out })?;
        is_amax(bench, gate_up, 2 * width)?;
        let (dy, down) = (
            Scaled::new(bench, backward, [TOKENS, hidden], 1.75)?,
            Scaled::new(bench, forward, [width, experts * hidden], bound)?,
        );
        let (gradient, matrices) =
            (dy.rows(hidden, Some(tokens)), down.transposes(experts, [width, hidden]));
        let out = GateGradients { gate_up: inputs.gate_up, ..out };
        bench.launch(GroupedGatedBackward { hidden, gradient, matrices, inputs, out })?;
        is_amax(bench, out.gate_up, 2 * width)?;

        for (kind, right) in
            [(forward, up.stack(Major::Inner, hidden, 2 * width * hidden)), (backward, matrices)]
        {
            for accumulate in [false, true] {
                let (left, out) = (
                    Scaled::new(bench, kind, [rows, hidden], 1.75)?,
                    &bench.input(dtype, rows * width)?,
                );
                let (shape, left) = ([width, hidden], left.rows(hidden, None));
                bench.launch(GroupedMatmul { groups, shape, left, right, out, accumulate })?;
            }
        }
        if fp8 { Ok(()) } else { add_gradients(bench, groups, x.rows(hidden, Some(tokens)), width) }
    });
}

fn add_gradients(
    bench: &mut Bench,
    groups: Groups<'_>,
    gathered: GroupedRows<'_>,
    width: usize,
) -> Result<()> {
    let (dtype, mut values) = (gathered.buffer.dtype(), bench.numbers(groups.rows * width, 1.0)?);
    values[groups.expected_rows * width..].fill(f32::NAN);
    let dense = Scaled(bench.floats(dtype, &values)?, None);
    let both = [gathered, dense.rows(width, None)];
    for (first, kind, accumulate) in
        [(0, F32, true), (1, F32, true), (0, dtype, false), (1, F32, false)]
    {
        let (left, right) = (both[first], both[1 - first]);
        let (shape, out) = (
            [left.stride, right.stride],
            &bench.input(kind, groups.experts() * left.stride * right.stride)?,
        );
        bench.launch(GroupedGradient { groups, shape, left, right, out, accumulate })?;
    }
    Ok(())
}
