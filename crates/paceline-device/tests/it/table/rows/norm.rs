//! Both norms, each fused form beside its parts.

use paceline_device::DType::{self, BF16, F16, F32};
use paceline_device::kernel::NormKind::{Layer, Rms, ZeroCenteredRms};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Result};

use super::FLOATS;
use crate::table::number::{decode, spacing};
use crate::table::{Bench, Table};

#[derive(Clone, Copy, Debug)]
struct Case {
    dtype: DType,
    kind: NormKind,
    rows: Rows,
}

/// Large enough to show in the result.
const EPSILON: f32 = 0.01;

pub(super) fn small(table: &mut Table) {
    for (dtype, kind) in FLOATS.into_iter().flat_map(|dtype| [(dtype, Layer), (dtype, Rms)]) {
        for [tokens, width] in [[0, 8], [3, 0], [5, 7], [67, 64], [2, 603]] {
            add(table, Case { dtype, kind, rows: Rows::dense(tokens, width) });
        }
        add(
            table,
            Case { dtype, kind, rows: Rows { tokens: 9, groups: 3, width: 16, stride: 80 } },
        );
        add(table, Case { dtype, kind, rows: Rows { tokens: 4, groups: 2, width: 5, stride: 11 } });
    }
    add(table, Case { dtype: F32, kind: Layer, rows: Rows::dense(1700, 21) });
    for (dtype, width) in FLOATS.into_iter().flat_map(|dtype| [(dtype, 7), (dtype, 320)]) {
        add(table, Case { dtype, kind: ZeroCenteredRms, rows: Rows::dense(5, width) });
        table.add(format!("norm in halves of {width} x {dtype}"), move |bench| {
            in_halves(bench, dtype, [9, width])
        });
    }
}

pub(super) fn large(table: &mut Table) {
    for [tokens, width] in
        [[2051, 576], [530, 2048], [267, 4096], [140, 8192], [67, 16_384], [9, 40_000], [70_001, 8]]
    {
        add(table, Case { dtype: BF16, kind: Rms, rows: Rows::dense(tokens, width) });
    }
    for (dtype, width) in [(BF16, 768), (BF16, 4104), (BF16, 2049), (F16, 1600), (F32, 4096)] {
        add(table, Case { dtype, kind: Layer, rows: Rows::dense(141, width) });
    }
    let rows = Rows { tokens: 300, groups: 16, width: 128, stride: 4096 };
    add(table, Case { dtype: BF16, kind: Rms, rows });
}

fn add(table: &mut Table, case: Case) {
    table.add(format!("norm {case:?}"), move |bench| case.forward(bench));
    table.add(format!("norm_backward {case:?}"), move |bench| case.backward(bench));
}

impl Case {
    fn is_dense(self) -> bool {
        self.rows.groups * self.rows.width == self.rows.stride
    }

    /// The last token ends with its last row.
    fn len(self) -> usize {
        let Rows { tokens, groups, width, stride } = self.rows;
        (tokens * stride).saturating_sub(stride - groups * width)
    }

    /// Rows around `mean`, with NaN between the tokens.
    fn input(self, bench: &mut Bench, mean: f32) -> Result<Buffer> {
        let mut values = bench.numbers(self.len(), 1.75)?;
        for token in values.chunks_mut(self.rows.stride.max(1)) {
            let (rows, gap) = token.split_at_mut(self.rows.groups * self.rows.width);
            rows.iter_mut().for_each(|value| *value += mean);
            gap.fill(f32::NAN);
        }
        bench.floats(self.dtype, &values)
    }

    fn forward(self, bench: &mut Bench) -> Result<()> {
        let (Self { dtype, kind, rows }, len) = (self, self.len());
        let (input, addend) = (&self.input(bench, 2.0)?, &self.input(bench, 0.0)?);
        let (weight, bias) =
            (&bench.input(dtype, rows.width)?, bench.input_if(kind == Layer, dtype, rows.width)?);
        let (sum, out) = (&bench.output(dtype, len)?, &bench.output(dtype, len)?);
        let (bias, amax) = (bias.as_ref(), &bench.scalar()?);
        let plain = Norm {
            kind,
            rows,
            epsilon: EPSILON,
            input,
            residual: None,
            weight,
            bias,
            sums: None,
            out,
            amax: None,
        };
        bench.launch(Norm { residual: Some((addend, sum)), amax: Some(amax), ..plain })?;
        if self.is_dense() {
            bench.is_amax(amax, out)?;
        }

        let again = &bench.output(dtype, len)?;
        bench.prepare(Norm { input: sum, out: again, ..plain })?;
        bench.same("fusing the add", out, again)?;

        // In place, and with the bias that is unusual for this kind.
        let bias = bench.input_if(kind == Rms, dtype, rows.width)?;
        bench.launch(Norm { residual: Some((addend, addend)), bias: bias.as_ref(), ..plain })
    }

    fn backward(self, bench: &mut Bench) -> Result<()> {
        let (Self { dtype, kind, rows }, len) = (self, self.len());
        let (input, weight) = (&self.input(bench, 2.0)?, &bench.input(dtype, rows.width)?);
        let (gradient, addend) = (&self.input(bench, 0.5)?, &self.input(bench, 0.0)?);
        let (weights, biases) = (&bench.input(F32, rows.width)?, &bench.input(F32, rows.width)?);
        let (weights_alone, amax) = (&bench.copy(weights)?, &bench.scalar()?);
        let out = &bench.output(dtype, len)?;
        let full = NormBackward {
            kind,
            rows,
            epsilon: EPSILON,
            input,
            weight,
            gradient,
            sums: None,
            addend: Some(addend),
            out,
            weight_gradient: Some(weights),
            bias_gradient: Some(biases),
            amax: Some(amax),
        };
        bench.launch(full)?;
        let lean = NormBackward { bias_gradient: None, amax: None, ..full };

        let total = &bench.copy(addend)?;
        let weight_gradient = Some(weights_alone);
        bench.prepare(NormBackward { addend: Some(total), out: total, weight_gradient, ..lean })?;
        bench.same("leaving out the bias's gradient", weights, weights_alone)?;
        bench.launch(NormBackward {
            addend: None,
            out: gradient,
            weight_gradient: None,
            ..lean
        })?;
        if self.is_dense() {
            bench.is_amax(amax, out)?;
            bench.same("adding in place", out, total)?;
            bench.prepare(Binary {
                operator: Operator::Add,
                left: gradient,
                right: addend,
                out: gradient,
            })?;
            bench.same("fusing the add", out, gradient)?;
        }
        Ok(())
    }
}

/// With the mean of both halves' sums, the norm of a row's first half is that half of its norm.
fn in_halves(bench: &mut Bench, dtype: DType, [tokens, width]: [usize; 2]) -> Result<()> {
    let (len, half) = (2 * tokens * width, Rows { tokens, groups: 1, width, stride: 2 * width });
    let (input, gradient) = (&bench.input(dtype, len)?, &bench.input(dtype, len)?);
    let weights = &bench.input(dtype, 2 * width)?;
    let sums = [bench.output(F32, 2 * tokens)?, bench.output(F32, 2 * tokens)?];
    for (start, out) in [0, width].into_iter().zip(&sums) {
        let (input, gradient) = (&input.skip(start)?, &gradient.skip(start)?);
        let sums = NormSums { rows: half, input, backward: None, scale: 0.5, out };
        bench.launch(sums)?;
        let weight = &weights.slice(start..start + width)?;
        bench.launch(NormSums { backward: Some((gradient, weight)), ..sums })?;
    }
    let [left, right] = &sums;
    bench.prepare(Binary { operator: Operator::Add, left, right, out: left })?;

    let mut run = |rows: Rows, sums| {
        let (weight, kind, epsilon) = (&weights.slice(0..rows.width)?, Rms, EPSILON);
        let (out, of_input) = (&bench.output(dtype, len)?, &bench.output(dtype, len)?);
        let (residual, bias, amax) = (None, None, None);
        bench.prepare(Norm {
            kind,
            rows,
            epsilon,
            input,
            residual,
            weight,
            bias,
            sums,
            out,
            amax,
        })?;
        bench.prepare(NormBackward {
            kind,
            rows,
            epsilon,
            input,
            weight,
            gradient,
            sums,
            addend: None,
            out: of_input,
            weight_gradient: None,
            bias_gradient: None,
            amax,
        })?;
        Result::<_>::Ok([out.read::<u8>()?, of_input.read()?])
    };
    let (whole, part) = (run(Rows::dense(tokens, 2 * width), None)?, run(half, Some(left))?);
    for (whole, part) in whole.iter().zip(&part) {
        for at in (0..len).filter(|at| at % (2 * width) < width) {
            let [whole, part] = [whole, part].map(|bytes| decode(dtype, bytes, at));
            assert!((whole - part).abs() <= spacing(dtype, whole) + 2e-6, "{part}, not {whole}");
        }
    }
    Ok(())
}
