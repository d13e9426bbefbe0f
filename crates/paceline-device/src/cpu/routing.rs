//! The router's choices with their gradient, and the way from tokens to rows and back.

use std::cmp::Reverse;

use super::embedding::row_of;
use super::math::{add, exp, largest, scale, sum, sum_pairs, update};
use super::scratch::Scratch;
use super::view::View;
use super::workers::Workers;
use crate::kernel::{Route, RouteBackward, Router, SortChoices, SumChoices};

/// One token that is no padding.
struct Token {
    /// Its sequence.
    row: usize,
    /// What its term of the balancing loss is multiplied by.
    balance_factor: f32,
    logits: Scratch,
}

impl Token {
    fn new(router: &Router<'_>, token: usize) -> Option<Self> {
        let [_, sequence, experts] = router.shape;
        let stated = |lengths| View::new(lengths).get::<i32>(token / sequence).max(0) as usize;
        let length = router.lengths.map_or(sequence, stated).min(sequence);
        (token % sequence < length).then(|| Self {
            row: token / sequence,
            balance_factor: experts as f32 / length as f32 / length as f32,
            logits: View::new(router.logits).read(token * experts..(token + 1) * experts),
        })
    }

    fn choices(&self, top_k: usize) -> Vec<usize> {
        // Integers in the order of the floats, with one zero and one NaN.
        let key = |logit: f32| match (logit + 0.0).to_bits() as i32 {
            _ if logit.is_nan() => i32::MAX,
            bits => bits ^ (bits >> 31 & i32::MAX),
        };
        let mut experts: Vec<usize> = (0..self.logits.len()).collect();
        experts.sort_by_key(|&expert| Reverse(key(self.logits[expert])));
        experts.truncate(top_k);
        experts
    }

    fn probabilities(&self) -> Scratch {
        let (mut values, most) = (Scratch::new(self.logits.len()), largest(&self.logits));
        values.copy_from_slice(&self.logits);
        update(&mut values, |logit| exp(logit - most));
        let total = sum(&values, |value| value);
        scale(&mut values, total.recip() as f32);
        values
    }

    fn loads(&self, loads: View<'_>) -> Scratch {
        loads.read(self.row * self.logits.len()..(self.row + 1) * self.logits.len())
    }
}

fn weights(router: &Router<'_>, probabilities: &[f32], choices: &[usize]) -> Vec<f32> {
    let chosen = choices.iter().map(|&expert| probabilities[expert]);
    let total = if router.renormalizes { chosen.clone().sum() } else { 1.0 };
    chosen.map(|probability| probability / total).collect()
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    sum_pairs(left, right, |left, right| left * right) as f32
}

pub(super) fn route(workers: &Workers, kernel: &Route<'_>) {
    let router @ &Router { shape: [batch, sequence, experts], top_k, .. } = &kernel.router;
    let [choices, out, loads, balance] =
        [kernel.choices, kernel.weights, kernel.loads, kernel.balance].map(View::new);
    workers.each(batch, &|row| {
        let (tokens, mut counts) = (row * sequence..(row + 1) * sequence, vec![0_u32; experts]);
        for at in tokens.clone() {
            let Some(token) = Token::new(router, at) else {
                choices.store_bits(at * top_k, &vec![-1; top_k]);
                out.zero(at * top_k..(at + 1) * top_k);
                continue;
            };
            let chosen = token.choices(top_k);
            out.store(at * top_k, &weights(router, &token.probabilities(), &chosen));
            for (turn, expert) in chosen.into_iter().enumerate() {
                choices.store_bits(at * top_k + turn, &[expert as i32]);
                counts[expert] += 1;
            }
        }
        let counts: Vec<f32> = counts.into_iter().map(|count| count as f32).collect();
        loads.store(row * experts, &counts);
        for at in tokens {
            let term = |token: Token| token.balance_factor * dot(&counts, &token.probabilities());
            balance.store(at, &[Token::new(router, at).map_or(0.0, term)]);
        }
    });
}

pub(super) fn route_backward(workers: &Workers, kernel: &RouteBackward<'_>) {
    let router @ &Router { shape: [.., experts], top_k, .. } = &kernel.router;
    let [choices, loads, gradient, out] =
        [kernel.choices, kernel.loads, kernel.gradient, kernel.out].map(View::new);
    workers.rows(router.tokens(), experts, &|tokens| {
        for at in tokens {
            let Some(token) = Token::new(router, at) else {
                out.zero(at * experts..(at + 1) * experts);
                continue;
            };
            let (probabilities, mut result) = (token.probabilities(), token.loads(loads));
            let places = at * top_k..(at + 1) * top_k;
            let expert = |place| choices.get::<i32>(place).clamp(0, experts as i32 - 1) as usize;
            let chosen: Vec<usize> = places.clone().map(expert).collect();
            let (weights, gradients) =
                (weights(router, &probabilities, &chosen), gradient.read(places));
            let (mean, mean_load) = (dot(&weights, &gradients), dot(&result, &probabilities));
            let factor = kernel.balance_gradient * token.balance_factor;
            let shared = if router.renormalizes { 0.0 } else { mean };
            for (load, probability) in result.iter_mut().zip(probabilities.iter()) {
                *load = probability * (factor * (*load - mean_load) - shared);
            }
            for (turn, &expert) in chosen.iter().enumerate() {
                result[expert] += weights[turn] * (gradients[turn] - (mean - shared));
            }
            out.store(at * experts, &result);
        }
    });
}

pub(super) fn sort(kernel: &SortChoices<'_>) {
    let [choices, weights, offsets, rows, tokens, row_weights] = [
        kernel.choices,
        kernel.weights,
        kernel.offsets,
        kernel.rows,
        kernel.tokens,
        kernel.row_weights,
    ]
    .map(View::new);
    let (experts, room) = (kernel.experts(), kernel.tokens.len());
    let mut groups = vec![Vec::new(); experts];
    for place in 0..kernel.choices.len() {
        rows.store_bits(place, &[-1]);
        if let Some(expert) = row_of(choices.get(place), kernel.first_expert, experts) {
            groups[expert].push(place);
        }
    }
    let mut row = 0;
    for (expert, places) in groups.iter().enumerate() {
        offsets.store_bits(expert, &[row as i32]);
        for &place in places.iter().take(room - row) {
            rows.store_bits(place, &[row as i32]);
            tokens.store_bits(row, &[(place / kernel.shape[1]) as i32]);
            row_weights.copy_from(row, weights, place, 1);
            row += 1;
        }
    }
    offsets.store_bits(experts, &[row as i32]);
    tokens.store_bits(row, &vec![-1; room - row]);
    row_weights.zero(row..room);
}

pub(super) fn sum_choices(workers: &Workers, kernel: &SumChoices<'_>) {
    let ([tokens, top_k, width], len) = (kernel.shape, kernel.input.len());
    let [input, rows, out] = [kernel.input, kernel.rows, kernel.out].map(View::new);
    workers.rows(tokens, width, &|tokens| {
        for token in tokens {
            let (mut sums, places) =
                (Scratch::filled(width, 0.0), token * top_k..(token + 1) * top_k);
            for row in places.filter_map(|place| row_of(rows.get(place), 0, len / width)) {
                add(&mut sums, &input.read(row * width..(row + 1) * width));
            }
            out.store(token * width, &sums);
        }
    });
}
