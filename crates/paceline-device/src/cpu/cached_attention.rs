//! Attention to a key-value cache, in tiles, with a running softmax.
//!
//! There may be a single new token, so a tile of scores is `[queries, keys]` and the keys fill the
//! vector lanes. The query heads that share a key head are rows of one tile, which reads that
//! head's part of the cache once for all of them.

use std::ops::Range;

use super::loss::finite_shift;
use super::math::{exp_normal, larger, largest, scale, sum, update, vectorized};
use super::product::{Matrix, Sums, Write, product};
use super::scratch::Scratch;
use super::view::View;
use super::workers::{Workers, cut, run};
use crate::kernel::{CachedAttention, Heads};

/// Queries in a tile.
const QUERIES: usize = 96;

/// Keys in a tile.
const KEYS: usize = 128;

pub(super) fn forward(workers: &Workers, kernel: &CachedAttention<'_>) {
    let Heads { sequence, heads, kv_heads, .. } = kernel.heads;
    let queries = sequence * heads / kv_heads;
    let runs = queries.div_ceil(QUERIES);
    workers.each(runs * kv_heads, &|task| {
        // Later queries see more keys, and the longest tasks should not come last.
        let rows = run(runs - 1 - task / kv_heads, QUERIES, queries);
        Queries { kernel, kv_head: task % kv_heads, rows }.attend();
    });
}

/// One query's softmax over the keys so far.
#[derive(Clone, Copy)]
struct Softmax {
    largest: f32,
    /// Of `exp(score - largest)`.
    sum: f32,
}

impl Softmax {
    /// Takes in `scores`, and turns them into weights that are not yet divided by their sum.
    /// Returns what the earlier weights must be multiplied by.
    #[inline(always)]
    fn absorb(&mut self, scores: &mut [f32]) -> f32 {
        let before = self.largest;
        self.largest = larger(before, largest(scores));
        let shift = finite_shift(self.largest);
        update(
            scores,
            #[inline(always)]
            |score| exp_normal(score - shift),
        );
        let fade = exp_normal(before - shift);
        self.sum = self.sum.mul_add(fade, sum(scores, |weight| weight) as f32);
        fade
    }
}

/// A run of the queries of one key head, which count by token and then by query head.
struct Queries<'a> {
    kernel: &'a CachedAttention<'a>,
    kv_head: usize,
    rows: Range<usize>,
}

impl Queries<'_> {
    fn group(&self) -> usize {
        self.kernel.heads.heads / self.kernel.heads.kv_heads
    }

    /// Where a query starts in a buffer that has `width` elements for each new token.
    fn start(&self, row: usize, width: usize) -> usize {
        let head = self.kv_head * self.group() + row % self.group();
        row / self.group() * width + head * self.kernel.heads.head_dim
    }

    /// The keys that a query sees. Never none.
    fn reach(&self, row: usize) -> Range<usize> {
        let end = self.kernel.past + row / self.group() + 1;
        end.saturating_sub(self.kernel.reach())..end
    }

    /// `[queries, head_dim]`, times the scores' scale.
    fn read(&self) -> Scratch {
        let (heads, qkv) = (self.kernel.heads, View::new(self.kernel.qkv));
        let mut queries = Scratch::new(self.rows.len() * heads.head_dim);
        for (row, query) in self.rows.clone().zip(queries.chunks_exact_mut(heads.head_dim)) {
            qkv.load(self.start(row, heads.qkv_width()), query);
        }
        scale(&mut queries, self.kernel.scale);
        queries
    }

    /// `[tokens, head_dim]` of one of the cache's heads, which are the keys' and then the values'.
    fn cached(&self, head: usize, tokens: &Range<usize>) -> Scratch {
        let Heads { kv_heads, head_dim, .. } = self.kernel.heads;
        let (stride, mut rows) = (2 * kv_heads * head_dim, Scratch::new(tokens.len() * head_dim));
        let start = tokens.start * stride + head * head_dim;
        View::new(self.kernel.cache).load_rows(start, stride, head_dim, &mut rows);
        rows
    }

    /// `[queries, keys]`: the scaled scores, and minus infinity for hidden keys.
    fn scores(&self, queries: &[f32], keys: &Range<usize>) -> Scratch {
        let (head_dim, key_rows) = (self.kernel.heads.head_dim, self.cached(self.kv_head, keys));
        let mut scores = Scratch::new(self.rows.len() * keys.len());
        let (left, right) = (Matrix::inner(queries, head_dim), Matrix::inner(&key_rows, head_dim));
        product(left, right, head_dim, Sums::dense(&mut scores, keys.len()), Write::Replace);
        let column = |key: usize| key.clamp(keys.start, keys.end) - keys.start;
        for (row, scores) in self.rows.clone().zip(scores.chunks_exact_mut(keys.len())) {
            let seen = self.reach(row);
            scores[..column(seen.start)].fill(f32::NEG_INFINITY);
            scores[column(seen.end)..].fill(f32::NEG_INFINITY);
        }
        scores
    }

    fn attend(&self) {
        let Heads { kv_heads, head_dim, .. } = self.kernel.heads;
        let (queries, mut mixed) = (self.read(), Scratch::filled(self.rows.len() * head_dim, 0.0));
        let mut softmaxes = [Softmax { largest: f32::NEG_INFINITY, sum: 0.0 }; QUERIES];
        let reach = self.reach(self.rows.start).start..self.reach(self.rows.end - 1).end;
        for keys in cut(reach, KEYS) {
            let weights = &mut *self.scores(&queries, &keys);
            let rows = weights.chunks_exact_mut(keys.len()).zip(mixed.chunks_exact_mut(head_dim));
            vectorized!(for ((scores, mixed), softmax) in rows.zip(&mut softmaxes) {
                let fade = softmax.absorb(scores);
                update(mixed, |value| value * fade);
            });
            let values = self.cached(kv_heads + self.kv_head, &keys);
            let (left, right) =
                (Matrix::inner(weights, keys.len()), Matrix::outer(&values, head_dim));
            product(left, right, keys.len(), Sums::dense(&mut mixed, head_dim), Write::Add);
        }
        let rows = self.rows.clone().zip(mixed.chunks_exact_mut(head_dim));
        for ((row, mixed), softmax) in rows.zip(softmaxes) {
            scale(mixed, softmax.sum.recip());
            View::new(self.kernel.out).store(self.start(row, self.kernel.heads.out_width()), mixed);
        }
    }
}
