//! The router and its gradient, the sorting of its choices, and their sums.

use paceline_device::kernel::*;

use super::{read, slope};

/// Each token that is no padding, with its sequence and that one's length.
fn real_tokens(router: &Router<'_>) -> Vec<(usize, usize, f64)> {
    let [batch, sequence, _] = router.shape;
    let lengths = router.lengths.map_or(vec![sequence as f64; batch], read);
    let of_row = |(row, &length): (usize, &f64)| {
        (0..length as usize).map(move |at| (row * sequence + at, row, length))
    };
    lengths.iter().enumerate().flat_map(of_row).collect()
}

/// A token's weights, and its term of the balancing loss.
fn outcome(
    router: &Router<'_>,
    logits: &[f64],
    choices: &[f64],
    (loads, length): (&[f64], f64),
) -> (Vec<f64>, f64) {
    let all: f64 = logits.iter().map(|logit| logit.exp()).sum();
    let chosen = choices.iter().map(|&expert| logits[expert as usize].exp());
    let total = if router.renormalizes { chosen.clone().sum() } else { all };
    let products =
        logits.iter().zip(loads).map(|(logit, load)| load / length * logit.exp() / all / length);
    (chosen.map(|it| it / total).collect(), logits.len() as f64 * products.sum::<f64>())
}

pub fn route(Route { router, .. }: &Route<'_>) -> Vec<Vec<f64>> {
    let (Router { shape: [batch, _, experts], top_k, .. }, logits) = (*router, read(router.logits));
    let (mut choices, mut weights) =
        (vec![-1.0; router.tokens() * top_k], vec![0.0; router.tokens() * top_k]);
    let (mut loads, mut balance) = (vec![0.0; batch * experts], vec![0.0; router.tokens()]);
    for (token, row, _) in real_tokens(router) {
        let own = &logits[token * experts..][..experts];
        for expert in 0..experts {
            let is_ahead = |&other: &usize| {
                own[other] > own[expert] || own[other] == own[expert] && other < expert
            };
            let place = (0..experts).filter(is_ahead).count();
            if place < top_k {
                choices[token * top_k + place] = expert as f64;
                loads[row * experts + expert] += 1.0;
            }
        }
    }
    for (token, row, length) in real_tokens(router) {
        let (own, chosen) =
            (&logits[token * experts..][..experts], &choices[token * top_k..][..top_k]);
        let (found, term) = outcome(router, own, chosen, (&loads[row * experts..], length));
        weights[token * top_k..][..top_k].copy_from_slice(&found);
        balance[token] = term;
    }
    vec![choices, weights, loads, balance]
}

pub fn route_backward(kernel @ RouteBackward { router, .. }: &RouteBackward<'_>) -> Vec<f64> {
    let Router { shape: [.., experts], top_k, .. } = *router;
    let [logits, choices, loads, gradients] =
        [router.logits, kernel.choices, kernel.loads, kernel.gradient].map(read);
    let mut out = vec![0.0; logits.len()];
    for (token, row, length) in real_tokens(router) {
        for expert in 0..experts {
            let mut own = logits[token * experts..][..experts].to_vec();
            out[token * experts + expert] = slope(own[expert], |logit| {
                own[expert] = logit;
                let (weights, term) = outcome(
                    router,
                    &own,
                    &choices[token * top_k..][..top_k],
                    (&loads[row * experts..], length),
                );
                let products = weights.iter().zip(&gradients[token * top_k..]).map(|(a, b)| a * b);
                products.sum::<f64>() + f64::from(kernel.balance_gradient) * term
            });
        }
    }
    out
}

pub fn sort(kernel: &SortChoices<'_>) -> Vec<Vec<f64>> {
    let (choices, weights, room) =
        (read(kernel.choices), read(kernel.weights), kernel.tokens.len());
    let (mut offsets, mut rows, mut tokens, mut row_weights) =
        (vec![0.0], vec![-1.0; choices.len()], vec![], vec![]);
    for expert in kernel.first_expert..kernel.first_expert + kernel.experts() {
        for place in (0..choices.len()).filter(|&place| choices[place] == expert as f64) {
            rows[place] = tokens.len() as f64;
            tokens.push((place / kernel.shape[1]) as f64);
            row_weights.push(weights[place]);
        }
        offsets.push(tokens.len() as f64);
    }
    tokens.resize(room, -1.0);
    row_weights.resize(room, 0.0);
    vec![offsets, rows, tokens, row_weights]
}

pub fn sum_choices(kernel: &SumChoices<'_>) -> Vec<f64> {
    let ([tokens, top_k, width], input, rows) =
        (kernel.shape, read(kernel.input), read(kernel.rows));
    let sum = |at: usize| {
        let own = rows[at / width * top_k..][..top_k].iter().filter(|&&row| row >= 0.0);
        own.map(|&row| input[row as usize * width + at % width]).sum()
    };
    (0..tokens * width).map(sum).collect()
}
