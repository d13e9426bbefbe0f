//! Attention's backward: one task for each query head.
//!
//! Each head sums its share of the keys' and values' gradients in the workspace,
//! `[batch, heads, 2, sequence, head_dim]`, and a second pass adds up each group's shares in order.

use super::{Head, KEYS, QUERIES, Queries, Strip};
use crate::cpu::math::{add, combine, exp_normal, multiply, scale, sum_pairs, vectorized};
use crate::cpu::product::{Matrix, Sums, Write, product};
use crate::cpu::scratch::Scratch;
use crate::cpu::transpose::transposed;
use crate::cpu::view::View;
use crate::cpu::workers::{Workers, cut};
use crate::kernel::{AttentionBackward, Heads};

pub(in crate::cpu) fn backward(
    workers: &Workers,
    kernel: &AttentionBackward<'_>,
    workspace: View<'_>,
) {
    let Heads { batch, sequence, heads, kv_heads, head_dim } = kernel.forward.heads;
    if kernel.out.is_empty() {
        return;
    }
    let share = sequence * head_dim;
    workers.each(batch * heads, &|index| {
        // SAFETY: this part of the workspace is this task's alone, and no other buffer overlaps it.
        let shares = unsafe { workspace.slice_mut(2 * index * share, 2 * share) };
        shares.fill(0.0);
        for tokens in cut(0..sequence, QUERIES) {
            differentiate(
                kernel,
                &Queries::read(Head::new(&kernel.forward, index), tokens),
                shares,
            );
        }
    });

    let group = heads / kv_heads;
    workers.rows(2 * batch * kv_heads, group * share, &|tasks| {
        for task in tasks {
            let (first, half) = (task / 2 * group, task % 2);
            let out = Head::new(&kernel.forward, first).in_merged(View::new(kernel.out))[1 + half];
            for tokens in cut(0..sequence, KEYS) {
                let read = |index: usize| {
                    let start = (2 * index + half) * share;
                    workspace.read(start + tokens.start * head_dim..start + tokens.end * head_dim)
                };
                let mut sums = read(first);
                (first + 1..first + group).for_each(|index| add(&mut sums, &read(index)));
                out.store(tokens.start, &sums);
            }
        }
    });
}

/// For each query, the mean of its weights' gradients under those weights: `gradient . output`.
fn mean_gradients(queries: &Queries<'_>, gradient_rows: &[f32], outputs: Strip<'_>) -> Scratch {
    let (width, outputs) = (outputs.width, outputs.read(&queries.tokens));
    let mut means = Scratch::new(queries.len());
    let pairs = gradient_rows.chunks_exact(width).zip(outputs.chunks_exact(width));
    vectorized!(for (mean, (gradients, outputs)) in means.iter_mut().zip(pairs) {
        *mean = sum_pairs(gradients, outputs, |gradient, output| gradient * output) as f32;
    });
    means
}

/// Turns `scores` into weights, and `gradients` from the weights' into the scores'.
fn softmax_backward(scores: &mut [f32], gradients: &mut [f32], log_sum_exp: &[f32], means: &[f32]) {
    let rows = scores.chunks_exact_mut(means.len()).zip(gradients.chunks_exact_mut(means.len()));
    vectorized!(for (scores, gradients) in rows {
        combine(
            scores,
            log_sum_exp,
            #[inline(always)]
            |score, log_sum| exp_normal(score - log_sum),
        );
        for ((gradient, weight), mean) in gradients.iter_mut().zip(&*scores).zip(means) {
            *gradient = weight * (*gradient - mean);
        }
    });
}

/// Writes the gradient of `queries`, and adds to their head's `shares`.
fn differentiate(kernel: &AttentionBackward<'_>, queries: &Queries<'_>, shares: &mut [f32]) {
    let (head, count, forward) = (queries.head, queries.len(), &kernel.forward);
    let head_dim = forward.heads.head_dim;
    let [_, all_keys, all_values] = head.in_merged(View::new(forward.qkv));
    let (key_shares, value_shares) = shares.split_at_mut(shares.len() / 2);
    let gradient_rows = head.in_output(View::new(kernel.gradient)).read(&queries.tokens);
    let gradient_columns = transposed(&gradient_rows, head_dim);
    let means = mean_gradients(queries, &gradient_rows, head.in_output(View::new(forward.out)));
    let first = head.first_log_sum() + queries.tokens.start;
    let log_sum_exp = View::new(forward.log_sum_exp).read(first..first + count);

    let mut query_gradients = Scratch::filled(head_dim * count, 0.0);
    for keys in queries.key_runs() {
        let (key_rows, value_rows) = (all_keys.read(&keys), all_values.read(&keys));
        let mut weights = queries.scores(&keys, &key_rows);
        let mut gradients = Scratch::new(weights.len());
        let (left, right) =
            (Matrix::inner(&value_rows, head_dim), Matrix::outer(&gradient_columns, count));
        product(left, right, head_dim, Sums::dense(&mut gradients, count), Write::Replace);

        let factors = queries.dropout_factors(&keys);
        factors.iter().for_each(|factors| multiply(&mut gradients, factors));
        softmax_backward(&mut weights, &mut gradients, &log_sum_exp, &means);
        factors.iter().for_each(|factors| multiply(&mut weights, factors));

        for (tile, rows, shares) in [
            (&weights, &gradient_rows, &mut *value_shares),
            (&gradients, &queries.rows, &mut *key_shares),
        ] {
            let (left, right) = (Matrix::inner(tile, count), Matrix::outer(rows, head_dim));
            let out = &mut shares[keys.start * head_dim..keys.end * head_dim];
            product(left, right, count, Sums::dense(out, head_dim), Write::Add);
        }
        let (left, right) = (Matrix::outer(&key_rows, head_dim), Matrix::outer(&gradients, count));
        product(left, right, keys.len(), Sums::dense(&mut query_gradients, count), Write::Add);
    }
    scale(&mut query_gradients, head.kernel.scale);
    let out = head.in_merged(View::new(kernel.out))[0];
    out.store(queries.tokens.start, &transposed(&query_gradients, count));
}
