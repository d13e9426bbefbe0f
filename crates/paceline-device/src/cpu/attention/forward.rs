//! Attention's forward: one task for each run of a head's queries.

use super::{Head, QUERIES, Queries};
use crate::cpu::loss::finite_shift;
use crate::cpu::math::{combine, exp_normal, larger, multiply, vectorized};
use crate::cpu::product::{Matrix, Sums, Write, product};
use crate::cpu::scratch::Scratch;
use crate::cpu::transpose::transposed;
use crate::cpu::view::View;
use crate::cpu::workers::{Workers, run};
use crate::kernel::{Attention, Heads};

/// Each query's softmax over the keys so far.
struct Softmax {
    largest: [f32; QUERIES],
    /// Of `exp(score - largest)`.
    sums: [f32; QUERIES],
}

impl Softmax {
    /// Takes in `scores`, `[keys, queries]`, and turns them into weights that are not yet divided by
    /// their sum. Returns what each query's earlier weights must be multiplied by.
    #[inline(always)]
    fn absorb(&mut self, scores: &mut [f32], queries: usize) -> [f32; QUERIES] {
        let mut fades = self.largest;
        for row in scores.chunks_exact(queries) {
            combine(&mut self.largest, row, larger);
        }
        let shifts = self.largest.map(finite_shift);
        let mut sums = [0.0; QUERIES];
        for row in scores.chunks_exact_mut(queries) {
            for ((score, sum), shift) in row.iter_mut().zip(&mut sums).zip(&shifts) {
                *score = exp_normal(*score - shift);
                *sum += *score;
            }
        }
        for query in 0..QUERIES {
            fades[query] = exp_normal(fades[query] - shifts[query]);
            self.sums[query] = self.sums[query].mul_add(fades[query], sums[query]);
        }
        fades
    }
}

/// Multiplies each column of `values`, whose rows have `width` elements, by its factor.
fn scale_columns(values: &mut [f32], width: usize, factors: &[f32; QUERIES]) {
    vectorized!(for row in values.chunks_exact_mut(width) {
        combine(row, factors, |value, factor| value * factor);
    });
}

pub(in crate::cpu) fn forward(workers: &Workers, kernel: &Attention<'_>) {
    let Heads { batch, sequence, heads, .. } = kernel.heads;
    let runs = sequence.div_ceil(QUERIES);
    workers.each(runs * batch * heads, &|task| {
        // Later queries see more keys, and the longest tasks should not come last.
        let tokens = run(runs - 1 - task % runs, QUERIES, sequence);
        attend(&Queries::read(Head::new(kernel, task / runs), tokens));
    });
}

fn attend(queries: &Queries<'_>) {
    let (head, count) = (queries.head, queries.len());
    let (kernel, head_dim) = (head.kernel, head.kernel.heads.head_dim);
    let [_, all_keys, all_values] = head.in_merged(View::new(kernel.qkv));
    let mut softmax = Softmax { largest: [f32::NEG_INFINITY; QUERIES], sums: [0.0; QUERIES] };
    let mut mixed = Scratch::filled(head_dim * count, 0.0);
    for keys in queries.key_runs() {
        let weights = &mut *queries.scores(&keys, &all_keys.read(&keys));
        let fades = vectorized!(softmax.absorb(weights, count));
        scale_columns(&mut mixed, count, &fades);
        if let Some(factors) = queries.dropout_factors(&keys) {
            multiply(weights, &factors);
        }
        let values = all_values.read(&keys);
        let (left, right) = (Matrix::outer(&values, head_dim), Matrix::outer(weights, count));
        product(left, right, keys.len(), Sums::dense(&mut mixed, count), Write::Add);
    }
    scale_columns(
        &mut mixed,
        count,
        &softmax.sums.map(|sum| if sum == 0.0 { 0.0 } else { 1.0 / sum }),
    );
    head.in_output(View::new(kernel.out)).store(queries.tokens.start, &transposed(&mixed, count));

    // Infinity gives a query that sees nothing weights of zero in the backward.
    let log_sum = |sum: f32, largest| if sum == 0.0 { f32::INFINITY } else { sum.ln() + largest };
    let log_sum_exp = &mut softmax.sums[..count];
    combine(log_sum_exp, &softmax.largest, log_sum);
    View::new(kernel.log_sum_exp).store(head.first_log_sum() + queries.tokens.start, log_sum_exp);
}
