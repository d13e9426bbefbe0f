//! The experts' products, as a plain product for each, and their SwiGLU.

use std::ops::Range;

use parking_lot::Mutex;

use super::elementwise::silu;
use super::embedding::row_of;
use super::math::{sum_pairs, vectorized};
use super::matmul::matmul;
use super::reduce::Amax;
use super::scratch::Scratch;
use super::view::View;
use super::workers::Workers;
use crate::kernel::{
    GatesAndUps, GroupedGradient, GroupedMatmul, GroupedRows, Groups, Matmul, Operand,
    WeightedSwiGlu, WeightedSwiGluBackward,
};
use crate::{ALIGNMENT, Buffer, Result};

/// Each expert's rows. They overlap nowhere, whatever the offsets hold.
fn ranges(groups: Groups<'_>) -> Vec<Range<usize>> {
    let range = |end: &mut usize, expert: usize| {
        let next = View::new(groups.offsets).get::<i32>(expert + 1).max(0) as usize;
        Some(std::mem::replace(end, next.clamp(*end, groups.rows))..*end)
    };
    (0..groups.experts()).scan(0, range).collect()
}

fn used_rows(groups: Groups<'_>) -> usize {
    ranges(groups).last().map_or(0, |last| last.end)
}

/// The workspace for an operand's rows in the order of the groups.
pub(super) fn gathered_bytes(groups: Groups<'_>, rows: GroupedRows<'_>) -> usize {
    let bytes = groups.rows * rows.stride * rows.buffer.dtype().size();
    rows.tokens.map_or(0, |_| bytes.next_multiple_of(ALIGNMENT))
}

/// An operand's rows in the order of the groups: its own buffer, or a copy in `workspace`.
fn gathered(
    workers: &Workers,
    groups: Groups<'_>,
    rows: GroupedRows<'_>,
    workspace: &Buffer,
) -> Buffer {
    let Some(tokens) = rows.tokens.map(View::new) else { return rows.buffer.clone() };
    let (copy, stride) = (workspace.viewed_as(rows.buffer.dtype()), rows.stride);
    let [from, to] = [rows.buffer, &copy].map(View::new);
    workers.rows(used_rows(groups), stride, &|range| {
        for row in range {
            match row_of(tokens.get(row), 0, rows.height()) {
                Some(token) => to.copy_from(row * stride, from, token * stride, stride),
                None => to.zero(row * stride..(row + 1) * stride),
            }
        }
    });
    copy
}

/// With enough experts each thread takes whole ones, and otherwise all threads share each.
fn for_each_expert(
    workers: &Workers,
    groups: Groups<'_>,
    multiply: impl Fn(&Workers, usize, Range<usize>) -> Result<()> + Sync,
) -> Result<()> {
    let (alone, ranges, outcome) = (Workers::default(), ranges(groups), Mutex::new(Ok(())));
    let are_enough = ranges.len() >= 4 * workers.threads();
    let (across, within) = if are_enough { (workers, &alone) } else { (&alone, workers) };
    across.each(ranges.len(), &|expert| {
        if let Err(error) = multiply(within, expert, ranges[expert].clone()) {
            *outcome.lock() = Err(error);
        }
    });
    outcome.into_inner()
}

pub(super) fn product(
    workers: &Workers,
    kernel: &GroupedMatmul<'_>,
    workspace: &Buffer,
) -> Result<()> {
    let GroupedMatmul { groups, shape: [n, k], left, right, out, accumulate } = *kernel;
    let all = gathered(workers, groups, left, workspace);
    for_each_expert(workers, groups, |workers, expert, rows| {
        let (own, out) = (&all.skip(rows.start * left.stride)?, &out.skip(rows.start * n)?);
        let buffer =
            &right.first.buffer.skip((expert * right.step).min(right.first.buffer.len()))?;
        let left = Operand { scale: left.scale, ..Operand::inner(own, left.stride) };
        let product = Matmul::new([rows.len(), n, k], left, Operand { buffer, ..right.first }, out);
        matmul(workers, &Matmul { addend: accumulate.then_some(out), ..product });
        Ok(())
    })
}

pub(super) fn gradient(
    workers: &Workers,
    kernel: &GroupedGradient<'_>,
    workspace: &Buffer,
) -> Result<()> {
    let GroupedGradient { groups, shape: [m, n], left, right, out, accumulate } = *kernel;
    let rest = &workspace.skip(gathered_bytes(groups, left) / workspace.dtype().size())?;
    let (lefts, rights) =
        (gathered(workers, groups, left, workspace), gathered(workers, groups, right, rest));
    for_each_expert(workers, groups, |workers, expert, rows| {
        let own = [lefts.skip(rows.start * left.stride)?, rights.skip(rows.start * right.stride)?];
        let (left, right) =
            (Operand::outer(&own[0], left.stride), Operand::outer(&own[1], right.stride));
        let out = &out.skip(expert * m * n)?;
        let product = Matmul::new([m, n, rows.len()], left, right, out);
        matmul(workers, &Matmul { addend: accumulate.then_some(out), ..product });
        Ok(())
    })
}

pub(super) fn swiglu(workers: &Workers, kernel: &WeightedSwiGlu<'_>) {
    let (GatesAndUps { groups, width, gate_up, weights }, amax) =
        (kernel.inputs, Amax::new(kernel.amax));
    let [input, weights, out] = [gate_up, weights, kernel.out].map(View::new);
    workers.rows(used_rows(groups), width, &|rows| {
        for row in rows {
            let mut both = input.read(2 * row * width..2 * (row + 1) * width);
            let ((gates, ups), weight) = (both.split_at_mut(width), weights.get::<f32>(row));
            vectorized!(for (gate, up) in gates.iter_mut().zip(&*ups) {
                *gate = silu(*gate).0 * up * weight;
            });
            amax.observe(gates);
            out.store(row * width, gates);
        }
    });
    amax.finish(out);
}

pub(super) fn swiglu_backward(workers: &Workers, kernel: &WeightedSwiGluBackward<'_>) {
    let (GatesAndUps { groups, width, gate_up, weights }, amax) =
        (kernel.inputs, Amax::new(kernel.out.amax));
    let [input, weights, gradient, out, of_weights] =
        [gate_up, weights, kernel.gradient, kernel.out.gate_up, kernel.out.weights].map(View::new);
    workers.rows(used_rows(groups), width.max(1), &|rows| {
        for row in rows {
            let mut both = input.read(2 * row * width..2 * (row + 1) * width);
            let (gradients, mut unweighted) =
                (gradient.read(row * width..(row + 1) * width), Scratch::new(width));
            let ((gates, ups), weight) = (both.split_at_mut(width), weights.get::<f32>(row));
            let others = gradients.iter().zip(unweighted.iter_mut());
            vectorized!(
                for ((gate, up), (gradient, made)) in gates.iter_mut().zip(ups).zip(others) {
                    let ((value, slope), gradient) = (silu(*gate), gradient * weight);
                    (*made, *gate, *up) = (value * *up, gradient * *up * slope, gradient * value);
                }
            );
            of_weights.store(row, &[sum_pairs(&gradients, &unweighted, |a, b| a * b) as f32]);
            amax.observe(&both);
            out.store(2 * row * width, &both);
        }
    });
    amax.finish(out);
}
