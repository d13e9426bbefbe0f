//! Attention in tiles, with a running softmax.
//!
//! A tile of scores is `[keys, queries]`. Each query then has a vector lane of its own, so the
//! softmax needs no sum across lanes, and keys and values are used as they lie.

mod backward;
mod forward;

use std::ops::Range;

pub(super) use self::backward::backward;
pub(super) use self::forward::forward;
use super::math::{add, scale, vectorized};
use super::product::{Matrix, Sums, Write, product};
use super::random::mask_factors;
use super::scratch::Scratch;
use super::transpose::transposed;
use super::view::View;
use super::workers::cut;
use crate::kernel::{Attention, Heads};

/// Queries in a tile.
const QUERIES: usize = 64;

/// Keys in a tile.
const KEYS: usize = 64;

/// One head's elements for the tokens of one sequence, within a buffer of all heads.
#[derive(Clone, Copy)]
struct Strip<'a> {
    view: View<'a>,
    start: usize,
    stride: usize,
    width: usize,
}

impl Strip<'_> {
    /// `[tokens, head_dim]`.
    fn read(self, tokens: &Range<usize>) -> Scratch {
        let mut values = Scratch::new(tokens.len() * self.width);
        let start = self.start + tokens.start * self.stride;
        self.view.load_rows(start, self.stride, self.width, &mut values);
        values
    }

    fn store(self, first_token: usize, values: &[f32]) {
        let start = self.start + first_token * self.stride;
        self.view.store_rows(start, self.stride, self.width, values);
    }
}

/// One query head of one sequence.
#[derive(Clone, Copy)]
struct Head<'a> {
    kernel: &'a Attention<'a>,
    sample: usize,
    head: usize,
}

impl<'a> Head<'a> {
    /// Head number `index` of the whole batch.
    fn new(kernel: &'a Attention<'a>, index: usize) -> Self {
        Self { kernel, sample: index / kernel.heads.heads, head: index % kernel.heads.heads }
    }

    /// Where its `log_sum_exp` start: they are `[batch, heads, sequence]`.
    fn first_log_sum(self) -> usize {
        (self.sample * self.kernel.heads.heads + self.head) * self.kernel.heads.sequence
    }

    fn strip(self, view: View<'a>, stride: usize, slot: usize) -> Strip<'a> {
        let Heads { sequence, head_dim: width, .. } = self.kernel.heads;
        Strip { view, start: self.sample * sequence * stride + slot * width, stride, width }
    }

    /// Its queries, keys and values in a buffer that is shaped like `qkv`.
    fn in_merged(self, view: View<'a>) -> [Strip<'a>; 3] {
        let Heads { heads, kv_heads, .. } = self.kernel.heads;
        let keys = heads + self.head / (heads / kv_heads);
        let stride = self.kernel.heads.qkv_width();
        [self.head, keys, keys + kv_heads].map(|slot| self.strip(view, stride, slot))
    }

    /// Its part of a buffer that is shaped like `out`.
    fn in_output(self, view: View<'a>) -> Strip<'a> {
        self.strip(view, self.kernel.heads.out_width(), self.head)
    }

    /// The keys that `query` may see, before the bias. Never none.
    fn reach(self, query: usize) -> Range<usize> {
        let (visibility, sequence) = (self.kernel.visibility, self.kernel.heads.sequence);
        if !visibility.causal {
            return 0..sequence;
        }
        let in_document = visibility.documents.map_or(query, |documents| {
            let token = self.sample * sequence + query;
            View::new(documents.positions).get::<i32>(token).max(0) as usize
        });
        let in_window = visibility.window.map_or(query, |window| window - 1);
        query.saturating_sub(in_document.min(in_window))..query + 1
    }
}

/// A run of one head's queries.
struct Queries<'a> {
    head: Head<'a>,
    tokens: Range<usize>,
    /// `[queries, head_dim]`, times the scores' scale.
    rows: Scratch,
    /// `[head_dim, queries]`, likewise.
    columns: Scratch,
    /// The first key that each query sees.
    first_keys: [usize; QUERIES],
    /// The keys that any of them sees.
    reach: Range<usize>,
    /// The keys that all of them see.
    shared: Range<usize>,
}

impl<'a> Queries<'a> {
    fn read(head: Head<'a>, tokens: Range<usize>) -> Self {
        let mut rows = head.in_merged(View::new(head.kernel.qkv))[0].read(&tokens);
        scale(&mut rows, head.kernel.scale);
        let columns = transposed(&rows, head.kernel.heads.head_dim);
        let (mut reach, mut shared) = (head.reach(tokens.start), head.reach(tokens.start));
        let mut first_keys = [0; QUERIES];
        for (first_key, query) in first_keys.iter_mut().zip(tokens.clone()) {
            let keys = head.reach(query);
            *first_key = keys.start;
            reach = reach.start.min(keys.start)..keys.end;
            shared.start = shared.start.max(keys.start);
        }
        Self { head, tokens, rows, columns, first_keys, reach, shared }
    }

    fn len(&self) -> usize {
        self.tokens.len()
    }

    /// The runs of keys that are not hidden from all of them.
    fn key_runs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        cut(self.reach.clone(), KEYS)
    }

    /// `[keys, queries]`: the scaled and biased scores, and minus infinity for hidden keys.
    fn scores(&self, keys: &Range<usize>, key_rows: &[f32]) -> Scratch {
        let Attention { heads: Heads { sequence, head_dim, .. }, visibility, .. } =
            *self.head.kernel;
        let mut scores = Scratch::new(keys.len() * self.len());
        let (left, right) =
            (Matrix::inner(key_rows, head_dim), Matrix::outer(&self.columns, self.len()));
        product(left, right, head_dim, Sums::dense(&mut scores, self.len()), Write::Replace);
        if let Some(bias) = visibility.bias {
            let first_row = self.head.sample * sequence % (bias.len() / sequence);
            let start = first_row * sequence + keys.start;
            let strip = Strip { view: View::new(bias), start, stride: sequence, width: keys.len() };
            add(&mut scores, &transposed(&strip.read(&self.tokens), keys.len()));
        }
        if keys.start < self.shared.start || keys.end > self.shared.end {
            self.hide(keys, &mut scores);
        }
        scores
    }

    fn hide(&self, keys: &Range<usize>, scores: &mut [f32]) {
        vectorized!(for (key, row) in keys.clone().zip(scores.chunks_exact_mut(self.len())) {
            row[..key.saturating_sub(self.tokens.start)].fill(f32::NEG_INFINITY);
            if key < self.shared.start {
                for (score, &first_key) in row.iter_mut().zip(&self.first_keys) {
                    *score = if key < first_key { f32::NEG_INFINITY } else { *score };
                }
            }
        });
    }

    /// `[keys, queries]`: what dropout multiplies each weight by, if there is dropout.
    fn dropout_factors(&self, keys: &Range<usize>) -> Option<Scratch> {
        let (dropout, sequence) =
            (self.head.kernel.dropout?, self.head.kernel.heads.sequence as u64);
        let sample = dropout.sample_stride.wrapping_mul(self.head.sample as u64);
        let mut factors = Scratch::new(self.len() * keys.len());
        for (query, row) in self.tokens.clone().zip(factors.chunks_exact_mut(keys.len())) {
            let weight = (self.head.head as u64 * sequence + query as u64) * sequence;
            mask_factors(dropout.mask, sample.wrapping_add(weight + keys.start as u64), row);
        }
        Some(transposed(&factors, keys.len()))
    }
}
