//! Cross-entropy, a row of logits at a time.

use super::embedding::row_of;
use super::math::{self, exp_normal, largest, scale, update, vectorized};
use super::scratch::Scratch;
use super::view::View;
use super::workers::Workers;
use crate::kernel::{CrossEntropy, LogitSummary, Logits};

/// A row's `[largest logit, sum of exp(logit - largest), target's logit]`.
type Summary = [f32; 3];

/// One row of logits, in scratch.
struct Row {
    values: Scratch,
    /// The target's place in it, if that class is here.
    target: Option<usize>,
}

/// What to subtract before the exponential, so that a row of minus infinity sums to zero.
#[inline(always)]
pub(super) fn finite_shift(largest: f32) -> f32 {
    if largest == f32::NEG_INFINITY { 0.0 } else { largest }
}

impl Row {
    fn read(logits: &Logits<'_>, row: usize) -> Self {
        let start = row * logits.stride;
        Self {
            values: View::new(logits.buffer).read(start..start + logits.classes),
            target: row_of(View::new(logits.targets).get(row), logits.first_class, logits.classes),
        }
    }

    fn exponentiate(&mut self, largest: f32) {
        let (values, shift) = (&mut *self.values, finite_shift(largest));
        vectorized!(update(
            values,
            #[inline(always)]
            |logit| exp_normal(logit - shift)
        ));
    }

    /// Summarizes the logits, and leaves their exponentials in their place.
    fn summarize(&mut self) -> Summary {
        let target = self.target.map_or(0.0, |target| self.values[target]);
        let largest = vectorized!(largest(&self.values));
        self.exponentiate(largest);
        [largest, vectorized!(math::sum(&self.values, |x| x)) as f32, target]
    }
}

fn merge([left_max, left_sum, left]: Summary, [right_max, right_sum, right]: Summary) -> Summary {
    let largest = left_max.max(right_max);
    let weight = |maximum: f32| (maximum - finite_shift(largest)).exp();
    [largest, left_sum * weight(left_max) + right_sum * weight(right_max), left + right]
}

pub(super) fn logit_summary(workers: &Workers, &LogitSummary { logits, out }: &LogitSummary<'_>) {
    workers.rows(logits.rows(), logits.classes, &|rows| {
        for row in rows {
            View::new(out).store(3 * row, &Row::read(&logits, row).summarize());
        }
    });
}

pub(super) fn cross_entropy(workers: &Workers, kernel: &CrossEntropy<'_>) {
    let logits = &kernel.logits;
    workers.rows(logits.rows(), logits.classes, &|rows| {
        for row in rows {
            let masked = View::new(logits.targets).get::<i32>(row) < 0;
            if masked && kernel.gradient_scale.is_some() {
                View::new(logits.buffer).zero(row * logits.stride..(row + 1) * logits.stride);
            }
            let loss = if masked { 0.0 } else { row_loss(kernel, row) };
            View::new(kernel.losses).store(row, &[loss]);
        }
    });
}

/// A row's loss. It also writes the row's gradient, if that is asked for.
fn row_loss(kernel: &CrossEntropy<'_>, index: usize) -> f32 {
    let logits = &kernel.logits;
    let mut row = Row::read(logits, index);
    let merged = kernel.summaries.and_then(|all| {
        let starts = (3 * index..all.len()).step_by(3 * logits.rows());
        starts.map(|start| View::new(all).get::<Summary>(start)).reduce(merge)
    });
    let [largest, sum, target] = merged.unwrap_or_else(|| row.summarize());
    if let Some(gradient_scale) = kernel.gradient_scale {
        if merged.is_some() {
            row.exponentiate(largest);
        }
        let at_target = row.target.map(|target| (target, row.values[target] / sum - 1.0));
        scale(&mut row.values, gradient_scale / sum);
        if let Some((target, gradient)) = at_target {
            row.values[target] = gradient * gradient_scale;
        }
        let (out, start) = (View::new(logits.buffer), index * logits.stride);
        out.store(start, &row.values);
        out.zero(start + logits.classes..start + logits.stride);
    }
    sum.ln() + (largest - target)
}
