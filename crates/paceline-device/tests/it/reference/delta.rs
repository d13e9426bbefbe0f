//! The convolution and the delta rule. Their gradients are derivatives of these same lines, which
//! a small tape records.

use std::cell::RefCell;
use std::ops::{Add, Mul};

use paceline_device::Buffer;
use paceline_device::kernel::*;

use super::{read, read_or_zeros};

thread_local! {
    /// For each number: the two that it was made from, each with its slope.
    static TAPE: RefCell<Vec<[(usize, f64); 2]>> = RefCell::default();
}

#[derive(Clone, Copy)]
struct Number {
    value: f64,
    place: usize,
}

fn record(value: f64, sources: [(usize, f64); 2]) -> Number {
    TAPE.with_borrow_mut(|tape| {
        tape.push(sources);
        Number { value, place: tape.len() - 1 }
    })
}

fn constant(value: f64) -> Number {
    record(value, [(0, 0.0); 2])
}

fn numbers(buffer: &Buffer) -> Vec<Number> {
    read(buffer).into_iter().map(constant).collect()
}

impl Add for Number {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        record(self.value + other.value, [(self.place, 1.0), (other.place, 1.0)])
    }
}

impl Mul for Number {
    type Output = Self;
    fn mul(self, other: Self) -> Self {
        record(self.value * other.value, [(self.place, other.value), (other.place, self.value)])
    }
}

impl Number {
    fn map(self, value: f64, slope: f64) -> Self {
        record(value, [(self.place, slope), (0, 0.0)])
    }

    fn negated(self) -> Self {
        self.map(-self.value, -1.0)
    }

    fn exp(self) -> Self {
        self.map(self.value.exp(), self.value.exp())
    }

    fn power(self, exponent: f64) -> Self {
        self.map(self.value.powf(exponent), exponent * self.value.powf(exponent - 1.0))
    }

    fn sigmoid(self) -> Self {
        (constant(1.0) + self.negated().exp()).power(-1.0)
    }

    fn softplus(self) -> Self {
        self.map(self.value.exp().ln_1p(), self.sigmoid().value)
    }
}

fn dot(left: &[Number], right: &[Number]) -> Number {
    left.iter().zip(right).fold(constant(0.0), |sum, (&left, &right)| sum + left * right)
}

/// The values of `outputs`. It clears the tape.
fn values(outputs: &[Number]) -> Vec<f64> {
    TAPE.take();
    outputs.iter().map(|number| number.value).collect()
}

/// The gradient of each number on the tape, which it clears.
fn gradients(outputs: &[Number], gradient: &Buffer) -> Vec<f64> {
    let tape = TAPE.take();
    let mut sums = vec![0.0; tape.len()];
    outputs.iter().zip(read(gradient)).for_each(|(out, gradient)| sums[out.place] += gradient);
    for (place, sources) in tape.into_iter().enumerate().rev() {
        let own = sums[place];
        sources.into_iter().for_each(|(source, slope)| sums[source] += slope * own);
    }
    sums
}

/// The gradients of `inputs`, added to what `earlier` holds.
fn picked(gradients: &[f64], inputs: &[Number], earlier: Option<&Buffer>) -> Vec<f64> {
    let earlier = read_or_zeros(earlier, inputs.len());
    inputs.iter().zip(earlier).map(|(input, earlier)| earlier + gradients[input.place]).collect()
}

/// The input, the weight and the output.
fn convolved(inputs: &ConvolutionInputs<'_>) -> [Vec<Number>; 3] {
    let ConvolutionInputs { shape: [_, sequence, channels], taps, .. } = *inputs;
    let (input, weight, positions) =
        (numbers(inputs.input), numbers(inputs.weight), inputs.positions.map(read));
    let output = |at: usize| {
        let (token, channel) = (at / channels, at % channels);
        let position = positions.as_ref().map_or(token % sequence, |all| all[token] as usize);
        let term = |back| input[at - back * channels] * weight[(channel + 1) * taps - 1 - back];
        let sum = (0..taps.min(position + 1)).map(term).fold(constant(0.0), Add::add);
        sum * sum.sigmoid()
    };
    let out = (0..input.len()).map(output).collect();
    [input, weight, out]
}

pub fn convolution(kernel: &Convolution<'_>) -> Vec<f64> {
    values(&convolved(&kernel.inputs)[2])
}

pub fn convolution_backward(kernel: &ConvolutionBackward<'_>) -> Vec<Vec<f64>> {
    let [input, weight, out] = convolved(&kernel.inputs);
    let all = gradients(&out, kernel.gradient);
    vec![picked(&all, &input, None), picked(&all, &weight, kernel.weight_gradient)]
}

/// `qkv`, `gates`, `a_log`, `dt_bias`, the output and the last state.
fn recurrence(inputs: &DeltaInputs<'_>, state: Option<&Buffer>) -> [Vec<Number>; 6] {
    let heads @ DeltaHeads { sequence, key_heads, value_heads, key_dim, value_dim, .. } =
        inputs.heads;
    let [qkv, gates, a_log, dt_bias] =
        [inputs.qkv, inputs.gates, inputs.a_log, inputs.dt_bias].map(numbers);
    let states = read_or_zeros(state, heads.batch * heads.out_width() * key_dim);
    let mut states: Vec<Number> = states.into_iter().map(constant).collect();
    let (positions, mut out) = (inputs.positions.map(read), Vec::new());
    let unit = |vector: &[Number]| {
        let factor = (dot(vector, vector) + constant(1e-6)).power(-0.5);
        vector.iter().map(|&element| element * factor).collect::<Vec<_>>()
    };
    for index in 0..heads.tokens() * value_heads {
        let (token, head) = (index / value_heads, index % value_heads);
        let (row, key_head) = (&qkv[token * heads.qkv_width()..], head * key_heads / value_heads);
        let [query, key] =
            [key_head, key_heads + key_head].map(|head| unit(&row[head * key_dim..][..key_dim]));
        let [b, a] = [0, 1].map(|which| gates[(2 * token + which) * value_heads + head]);
        let decay = match positions.as_ref().is_some_and(|all| all[token] == 0.0) {
            true => constant(0.0),
            false => (a_log[head].exp() * (a + dt_bias[head]).softplus()).negated().exp(),
        };
        for element in head * value_dim..(head + 1) * value_dim {
            let first = (token / sequence * heads.out_width() + element) * key_dim;
            let state = &mut states[first..first + key_dim];
            state.iter_mut().for_each(|entry| *entry = *entry * decay);
            let value = row[2 * heads.key_width() + element];
            let update = b.sigmoid() * (value + dot(state, &key).negated());
            state.iter_mut().zip(&key).for_each(|(entry, &key)| *entry = *entry + update * key);
            out.push(dot(state, &query) * constant((key_dim as f64).powf(-0.5)));
        }
    }
    [qkv, gates, a_log, dt_bias, out, states]
}

pub fn delta_rule(kernel: &DeltaRule<'_>) -> Vec<Vec<f64>> {
    let [.., out, state] = recurrence(&kernel.inputs, kernel.state);
    vec![values(&out), values(&state)]
}

pub fn delta_rule_backward(kernel: &DeltaRuleBackward<'_>) -> Vec<Vec<f64>> {
    let [qkv, gates, a_log, dt_bias, out, _] = recurrence(&kernel.inputs, None);
    let all = gradients(&out, kernel.gradient);
    let earlier = [None, None, kernel.a_log_gradient, kernel.dt_bias_gradient];
    [qkv, gates, a_log, dt_bias].iter().zip(earlier).map(|(of, to)| picked(&all, of, to)).collect()
}
