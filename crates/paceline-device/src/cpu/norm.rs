//! LayerNorm and RMSNorm, a row at a time.

use std::ops::Range;

use super::math::{self, add, add_products, combine, multiply, sum_pairs, update, vectorized};
use super::reduce::{Amax, Totals, sum_columns};
use super::scratch::Scratch;
use super::view::View;
use super::workers::Workers;
use super::workspace::{NORM_ROWS, norm_parts};
use crate::Buffer;
use crate::kernel::{Norm, NormBackward, NormKind, NormSums, Rows};

/// Where each of some rows starts.
fn starts(layout: Rows, rows: Range<usize>) -> impl Iterator<Item = usize> {
    rows.map(move |row| row / layout.groups * layout.stride + row % layout.groups * layout.width)
}

fn whole(buffer: &Buffer) -> Scratch {
    View::new(buffer).read(0..buffer.len())
}

/// What the normalized rows are multiplied by.
fn factors(kind: NormKind, weight: &Buffer) -> Scratch {
    let (mut factors, offset) = (whole(weight), kind.weight_offset());
    update(&mut factors, |weight| weight + offset);
    factors
}

/// Sum number `which` of a row's [`NormSums`], if there are any.
fn given(sums: Option<&Buffer>, row: usize, which: usize) -> Option<f64> {
    sums.map(|sums| View::new(sums).get::<f32>(2 * row + which).into())
}

/// Takes the mean out of a row of LayerNorm.
#[inline(always)]
fn center(kind: NormKind, values: &mut [f32]) {
    if kind == NormKind::Layer {
        let mean = (math::sum(values, |x| x) / values.len() as f64) as f32;
        update(values, |x| x - mean);
    }
}

/// Normalizes a row in place, and returns the factor that did so.
fn normalize(kind: NormKind, epsilon: f32, squares: Option<f64>, values: &mut [f32]) -> f32 {
    vectorized!({
        center(kind, values);
        let squares = match squares {
            Some(given) => given,
            None => math::sum(values, |x| x * x),
        };
        let mean_square = squares / values.len() as f64;
        let factor = (mean_square + f64::from(epsilon)).sqrt().recip() as f32;
        update(values, |x| x * factor);
        factor
    })
}

pub(super) fn forward(workers: &Workers, kernel: &Norm<'_>) {
    let Rows { tokens, groups, width, .. } = kernel.rows;
    let (input, out) = (View::new(kernel.input), View::new(kernel.out));
    let (weights, biases) = (&*factors(kernel.kind, kernel.weight), kernel.bias.map(whole));
    let amax = Amax::new(kernel.amax);
    workers.rows(tokens.saturating_mul(groups), width, &|rows| {
        let (values, addends) = (&mut *Scratch::new(width), &mut *Scratch::new(width));
        for (row, start) in rows.clone().zip(starts(kernel.rows, rows)) {
            input.load(start, values);
            if let Some((addend, sum)) = kernel.residual {
                View::new(addend).load(start, addends);
                add(values, addends);
                out.round(values);
                View::new(sum).store(start, values);
            }
            normalize(kernel.kind, kernel.epsilon, given(kernel.sums, row, 0), values);
            multiply(values, weights);
            if let Some(biases) = &biases {
                add(values, biases);
            }
            amax.observe(values);
            out.store(start, values);
        }
    });
    amax.finish(out);
}

/// Each run of [`NORM_ROWS`] leaves its share of the weight's and the bias's gradient in the
/// workspace, `[2, parts, width]`, and these are then summed in order.
pub(super) fn backward(workers: &Workers, kernel: &NormBackward<'_>, workspace: View<'_>) {
    let Rows { tokens, groups, width, .. } = kernel.rows;
    let [input, gradient, out] = [kernel.input, kernel.gradient, kernel.out].map(View::new);
    let (weights, amax) = (&*factors(kernel.kind, kernel.weight), Amax::new(kernel.amax));
    let parts = norm_parts(kernel.rows);
    let rows = if width == 0 { 0 } else { tokens * groups };
    workers.runs(rows, NORM_ROWS, &|rows| {
        let part = rows.start / NORM_ROWS;
        let [normalized, values, weight_sums, bias_sums] =
            &mut [(); 4].map(|()| Scratch::filled(width, 0.0));
        for (row, start) in rows.clone().zip(starts(kernel.rows, rows)) {
            input.load(start, normalized);
            gradient.load(start, values);
            let [squares, products] = [0, 1].map(|which| given(kernel.sums, row, which));
            let factor = normalize(kernel.kind, kernel.epsilon, squares, normalized);
            add_products(weight_sums, values, normalized);
            if kernel.bias_gradient.is_some() {
                add(bias_sums, values);
            }
            input_gradient(kernel.kind, (factor, products), normalized, weights, values);
            if let Some(addend) = kernel.addend {
                out.round(values);
                View::new(addend).load(start, normalized);
                add(values, normalized);
            }
            amax.observe(values);
            out.store(start, values);
        }
        workspace.store(part * width, weight_sums);
        workspace.store((parts + part) * width, bias_sums);
    });
    for (start, out) in [(0, kernel.weight_gradient), (parts * width, kernel.bias_gradient)] {
        if let Some(out) = out.map(View::new) {
            let totals = Totals { out, scale: 1.0, accumulate: true };
            sum_columns(workers, workspace, start, [1, parts, width], totals);
        }
    }
    amax.finish(out);
}

/// Turns `values` from the gradient of a row's output into that of its input.
fn input_gradient(
    kind: NormKind,
    (factor, products): (f32, Option<f64>),
    normalized: &[f32],
    weights: &[f32],
    values: &mut [f32],
) {
    vectorized!({
        combine(values, weights, |gradient, weight| gradient * weight);
        let along = match products {
            Some(given) => given * f64::from(factor),
            None => sum_pairs(values, normalized, |g, x| g * x),
        };
        let along = (along / values.len() as f64) as f32;
        center(kind, values);
        combine(values, normalized, |g, x| x.mul_add(-along, g) * factor);
    });
}

pub(super) fn sums(workers: &Workers, kernel: &NormSums<'_>) {
    let (width, weights) = (kernel.rows.width, kernel.backward.map(|(_, weight)| whole(weight)));
    workers.rows(kernel.rows.count(), width.max(1), &|rows| {
        for (row, start) in rows.clone().zip(starts(kernel.rows, rows)) {
            let read = |buffer| View::new(buffer).read(start..start + width);
            let values = read(kernel.input);
            let products = kernel.backward.zip(weights.as_ref()).map(|((gradient, _), weights)| {
                let mut gradients = read(gradient);
                multiply(&mut gradients, weights);
                sum_pairs(&gradients, &values, |g, x| g * x)
            });
            let both = [math::sum(&values, |x| x * x), products.unwrap_or(0.0)];
            View::new(kernel.out).store(2 * row, &both.map(|sum| sum as f32 * kernel.scale));
        }
    });
}
