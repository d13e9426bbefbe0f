//! The short causal convolution, a token at a time.

use std::ops::Range;

use super::elementwise::silu;
use super::math::{add_products, combine, update, vectorized};
use super::reduce::{Totals, sum_columns};
use super::scratch::Scratch;
use super::view::View;
use super::workers::Workers;
use super::workspace::CONVOLUTION_TOKENS;
use crate::kernel::{Convolution, ConvolutionBackward, ConvolutionInputs};

/// The inputs, with the weights in the order in which they are used.
struct Filter<'a> {
    inputs: ConvolutionInputs<'a>,
    tokens: usize,
    channels: usize,
    /// `[taps, channels]`, by the distance back from the output's token.
    weights: Vec<f32>,
}

impl<'a> Filter<'a> {
    fn new(inputs: ConvolutionInputs<'a>) -> Self {
        let ConvolutionInputs { shape: [batch, sequence, channels], taps, weight, .. } = inputs;
        let stored = View::new(weight).read(0..weight.len());
        let tap = |tap: usize| stored.iter().skip(tap).step_by(taps).copied();
        let tokens = if channels == 0 { 0 } else { batch * sequence };
        Self { inputs, tokens, channels, weights: (0..taps).rev().flat_map(tap).collect() }
    }

    fn row(&self, token: usize) -> Range<usize> {
        token * self.channels..(token + 1) * self.channels
    }

    /// The distances back from `token` that stay in its document.
    fn distances(&self, token: usize) -> Range<usize> {
        let index = token % self.inputs.shape[1];
        let stated =
            |positions| (View::new(positions).get::<i32>(token).max(0) as usize).min(index);
        0..self.inputs.taps.min(self.inputs.positions.map_or(index, stated) + 1)
    }

    /// The sums of `token`, before SiLU.
    fn sums(&self, token: usize) -> Scratch {
        let mut sums = Scratch::filled(self.channels, 0.0);
        for distance in self.distances(token) {
            let earlier = View::new(self.inputs.input).read(self.row(token - distance));
            add_products(&mut sums, &earlier, &self.weights[self.row(distance)]);
        }
        sums
    }
}

pub(super) fn forward(workers: &Workers, kernel: &Convolution<'_>) {
    let filter = Filter::new(kernel.inputs);
    workers.rows(filter.tokens, filter.channels, &|tokens| {
        for token in tokens {
            let values = &mut *filter.sums(token);
            vectorized!(update(
                values,
                #[inline(always)]
                |sum| silu(sum).0
            ));
            View::new(kernel.out).store(filter.row(token).start, values);
        }
    });
}

/// Each run of [`CONVOLUTION_TOKENS`] leaves its share of the weight's gradient in the workspace, and
/// these are then summed in order.
pub(super) fn backward(workers: &Workers, kernel: &ConvolutionBackward<'_>, workspace: View<'_>) {
    let (filter, ConvolutionInputs { taps, input, weight, .. }) =
        (Filter::new(kernel.inputs), kernel.inputs);
    workers.runs(filter.tokens, CONVOLUTION_TOKENS, &|own| {
        let mut of_input = Scratch::filled(own.len() * filter.channels, 0.0);
        let mut of_weights = Scratch::filled(weight.len(), 0.0);
        // The first tokens of the next run read this one's last.
        for token in own.start..filter.tokens.min(own.end + taps - 1) {
            let (slopes, sums) =
                (&mut *View::new(kernel.gradient).read(filter.row(token)), &*filter.sums(token));
            vectorized!(combine(
                slopes,
                sums,
                #[inline(always)]
                |gradient, sum| gradient * silu(sum).1
            ));
            for distance in filter.distances(token) {
                let (earlier, tap) = (token - distance, filter.row(distance));
                if own.contains(&earlier) {
                    let sums = &mut of_input[filter.row(earlier - own.start)];
                    add_products(sums, slopes, &filter.weights[tap.clone()]);
                }
                if own.contains(&token) {
                    let values = View::new(input).read(filter.row(earlier));
                    add_products(&mut of_weights[tap], slopes, &values);
                }
            }
        }
        View::new(kernel.out).store(filter.row(own.start).start, &of_input);
        let stored = |at: usize| of_weights[(taps - 1 - at % taps) * filter.channels + at / taps];
        let stored: Vec<f32> = (0..weight.len()).map(stored).collect();
        workspace.store(own.start / CONVOLUTION_TOKENS * weight.len(), &stored);
    });
    if let Some(out) = kernel.weight_gradient.map(View::new) {
        let shape = [1, filter.tokens.div_ceil(CONVOLUTION_TOKENS), weight.len()];
        sum_columns(workers, workspace, 0, shape, Totals { out, scale: 1.0, accumulate: true });
    }
}
