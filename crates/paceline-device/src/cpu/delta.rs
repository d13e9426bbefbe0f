//! The gated delta rule, token by token. A task takes one key head of one sequence.

use std::ops::Range;

use super::math::{combine, exp_normal, scale, sigmoids, sum, sum_pairs, update, vectorized};
use super::reduce::{Totals, sum_columns};
use super::scratch::Scratch;
use super::view::View;
use super::workers::{Workers, cut};
use crate::kernel::{DeltaHeads, DeltaInputs, DeltaRule, DeltaRuleBackward};

#[inline(always)]
fn dot(left: &[f32], right: &[f32]) -> f32 {
    sum_pairs(left, right, |x, y| x * y) as f32
}

/// `values += factor * others`.
#[inline(always)]
fn add_scaled(values: &mut [f32], factor: f32, others: &[f32]) {
    combine(values, others, |value, other| other.mul_add(factor, value));
}

/// A query or a key, brought to its length.
struct Direction {
    values: Scratch,
    length: f32,
    /// What the stored values were multiplied by.
    factor: f32,
}

impl Direction {
    fn new(mut values: Scratch, length: f32) -> Self {
        let squares = sum(&values, |x| x * x) + f64::from(DeltaHeads::EPSILON);
        let factor = (f64::from(length) / squares.sqrt()) as f32;
        scale(&mut values, factor);
        Self { values, length, factor }
    }

    /// Turns its `gradient` into that of the stored values.
    fn backward(&self, gradient: &mut [f32]) {
        let along = dot(gradient, &self.values) / (self.length * self.length);
        add_scaled(gradient, -along, &self.values);
        scale(gradient, self.factor);
    }
}

/// One value head of one sequence.
#[derive(Clone, Copy)]
struct Head<'a> {
    inputs: DeltaInputs<'a>,
    sample: usize,
    index: usize,
}

/// What one token does to a head's state, which is `[value_dim, key_dim]`.
struct Step {
    query: Direction,
    key: Direction,
    value: Scratch,
    /// `sigmoid(b)`, and its slope.
    strength: (f32, f32),
    /// The decay's logarithm, and its slope by `a`.
    log_decay: (f32, f32),
    /// It is zero at the start of a document.
    decay: f32,
}

impl<'a> Head<'a> {
    /// Those of a task.
    fn all(inputs: DeltaInputs<'a>, task: usize) -> impl Iterator<Item = Self> {
        let DeltaHeads { key_heads, value_heads, .. } = inputs.heads;
        let (sample, group) = (task / key_heads, value_heads / key_heads);
        (0..group).map(move |member| Self {
            inputs,
            sample,
            index: task % key_heads * group + member,
        })
    }

    fn token(self, at: usize) -> usize {
        self.sample * self.inputs.heads.sequence + at
    }

    /// Where token `at` has its query, its key and its value.
    fn places(self, at: usize) -> [Range<usize>; 3] {
        let heads @ DeltaHeads { key_dim, value_dim, .. } = self.inputs.heads;
        let start = self.token(at) * heads.qkv_width();
        let query = start + self.index * heads.key_heads / heads.value_heads * key_dim;
        let (key, value) =
            (query + heads.key_width(), start + 2 * heads.key_width() + self.index * value_dim);
        [query..query + key_dim, key..key + key_dim, value..value + value_dim]
    }

    /// Where it has its `b` and its `a`.
    fn gates(self, at: usize) -> [usize; 2] {
        [0, 1].map(|gate| (2 * self.token(at) + gate) * self.inputs.heads.value_heads + self.index)
    }

    /// Where it has its output.
    fn out(self, at: usize) -> Range<usize> {
        let DeltaHeads { value_heads, value_dim, .. } = self.inputs.heads;
        let start = (self.token(at) * value_heads + self.index) * value_dim;
        start..start + value_dim
    }

    fn step(self, at: usize) -> Step {
        let DeltaInputs { heads, positions, qkv, gates, a_log, dt_bias } = self.inputs;
        let one = |buffer, index: usize| View::new(buffer).read(index..index + 1)[0];
        let [query, key, value] = self.places(at).map(|place| View::new(qkv).read(place));
        let [b, a] = self.gates(at).map(|index| one(gates, index));
        let (rate, a) = (one(a_log, self.index).exp(), a + one(dt_bias, self.index));
        let log_decay = -rate * (a.max(0.0) + (-a.abs()).exp().ln_1p());
        let starts = positions.is_some_and(|it| View::new(it).get::<i32>(self.token(at)) <= 0);
        let (strength, rest) = sigmoids(b);
        Step {
            query: Direction::new(query, heads.query_scale()),
            key: Direction::new(key, 1.0),
            value,
            strength: (strength, strength * rest),
            log_decay: (log_decay, -rate * sigmoids(a).0),
            decay: if starts { 0.0 } else { exp_normal(log_decay) },
        }
    }
}

impl Step {
    fn apply(&self, state: &mut [f32]) {
        let key = &*self.key.values;
        vectorized!(for (row, value) in state.chunks_exact_mut(key.len()).zip(&*self.value) {
            update(row, |it| it * self.decay);
            add_scaled(row, self.strength.0 * (value - dot(row, key)), key);
        });
    }

    /// Takes `of_state` from the gradient after this step to that before it, where the state was
    /// `before`, which it spoils. `values` go from the output's gradient to the value's. It adds to
    /// the gradients of the query and the key, and returns those of the strength and of the decay's
    /// logarithm.
    fn backward(
        &self,
        [before, of_state]: [&mut [f32]; 2],
        values: &mut [f32],
        [of_query, of_key]: [&mut [f32]; 2],
    ) -> [f32; 2] {
        let (query, key, strength) = (&*self.query.values, &*self.key.values, self.strength.0);
        let rows = before.chunks_exact_mut(key.len()).zip(of_state.chunks_exact_mut(key.len()));
        let (mut of_strength, mut of_log_decay) = (0.0, 0.0);
        vectorized!(for ((row, of_row), (gradient, value)) in
            rows.zip(values.iter_mut().zip(&*self.value))
        {
            update(row, |it| it * self.decay);
            let error = value - dot(row, key);
            add_scaled(of_query, *gradient, row);
            add_scaled(of_query, *gradient * strength * error, key);
            add_scaled(of_row, *gradient, query);
            let of_update = dot(of_row, key);
            *gradient = strength * of_update;
            add_scaled(of_key, strength * error, of_row);
            add_scaled(of_key, -*gradient, row);
            add_scaled(of_row, -*gradient, key);
            of_strength += f64::from(of_update * error);
            of_log_decay += f64::from(dot(of_row, row));
            update(of_row, |it| it * self.decay);
        });
        [of_strength as f32, of_log_decay as f32]
    }
}

pub(super) fn forward(workers: &Workers, kernel: &DeltaRule<'_>) {
    let DeltaHeads { batch, sequence, key_heads, value_heads, key_dim, value_dim } =
        kernel.inputs.heads;
    let (carried, size) = (kernel.state.map(View::new), value_dim * key_dim);
    workers.each(batch * key_heads, &|task| {
        for head in Head::all(kernel.inputs, task) {
            let (state, out) = (&mut *Scratch::filled(size, 0.0), &mut *Scratch::new(value_dim));
            let start = (head.sample * value_heads + head.index) * size;
            carried.iter().for_each(|carried| carried.load(start, state));
            for at in 0..sequence {
                let step = head.step(at);
                step.apply(state);
                vectorized!(for (out, row) in out.iter_mut().zip(state.chunks_exact(key_dim)) {
                    *out = dot(row, &step.query.values);
                });
                View::new(kernel.out).store(head.out(at).start, out);
            }
            carried.iter().for_each(|carried| carried.store(start, state));
        }
    });
}

/// The workspace gets each sequence's share of the two parameters' gradients, `[2, batch, heads]`.
pub(super) fn backward(workers: &Workers, kernel: &DeltaRuleBackward<'_>, workspace: View<'_>) {
    let DeltaHeads { batch, sequence, key_heads, value_heads, key_dim, .. } = kernel.inputs.heads;
    workers.each(batch * key_heads, &|task| {
        // For each token: the gradients of its query and its key, which the heads share.
        let shared = &mut *Scratch::filled(sequence * 2 * key_dim, 0.0);
        for head in Head::all(kernel.inputs, task) {
            for (which, sum) in head_backward(kernel, head, shared).into_iter().enumerate() {
                let place = (which * batch + head.sample) * value_heads + head.index;
                workspace.store(place, &[sum as f32]);
            }
        }
        for head in Head::all(kernel.inputs, task).take(1) {
            for (at, both) in shared.chunks_exact_mut(2 * key_dim).enumerate() {
                let Step { query, key, .. } = head.step(at);
                let directions = [query, key].into_iter().zip(head.places(at));
                for ((direction, place), gradient) in directions.zip(both.chunks_mut(key_dim)) {
                    direction.backward(gradient);
                    View::new(kernel.qkv_gradient).store(place.start, gradient);
                }
            }
        }
    });
    for (which, out) in [kernel.a_log_gradient, kernel.dt_bias_gradient].into_iter().enumerate() {
        if let Some(out) = out.map(View::new) {
            let (start, totals) =
                (which * batch * value_heads, Totals { out, scale: 1.0, accumulate: true });
            sum_columns(workers, workspace, start, [1, batch, value_heads], totals);
        }
    }
}

/// Goes back through one head, and returns the gradients of its `a_log` and its `dt_bias`. It keeps
/// the states before each run of tokens, and those within one run at a time.
fn head_backward(kernel: &DeltaRuleBackward<'_>, head: Head<'_>, shared: &mut [f32]) -> [f64; 2] {
    let DeltaHeads { sequence, key_dim, value_dim, .. } = kernel.inputs.heads;
    let (mut state, mut runs) = (vec![0.0; value_dim * key_dim], Vec::new());
    for run in cut(0..sequence, sequence.isqrt() + 1) {
        runs.push((run.clone(), state.clone()));
        run.for_each(|at| head.step(at).apply(&mut state));
    }
    let (of_state, mut sums) = (&mut *Scratch::filled(state.len(), 0.0), [0.0; 2]);
    for (run, mut state) in runs.into_iter().rev() {
        let replay = |at| {
            let (step, before) = (head.step(at), state.clone());
            step.apply(&mut state);
            (at, step, before)
        };
        for (at, step, mut before) in run.map(replay).collect::<Vec<_>>().into_iter().rev() {
            let values = &mut *View::new(kernel.gradient).read(head.out(at));
            let directions = shared[at * 2 * key_dim..][..2 * key_dim].split_at_mut(key_dim);
            let [of_strength, of_log_decay] =
                step.backward([&mut before, of_state], values, directions.into());
            View::new(kernel.qkv_gradient).store(head.places(at)[2].start, values);
            let of_gates = [of_strength * step.strength.1, of_log_decay * step.log_decay.1];
            for (place, gradient) in head.gates(at).into_iter().zip(of_gates) {
                View::new(kernel.gates_gradient).store(place, &[gradient]);
            }
            sums[0] += f64::from(of_log_decay * step.log_decay.0);
            sums[1] += f64::from(of_gates[1]);
        }
    }
    sums
}
