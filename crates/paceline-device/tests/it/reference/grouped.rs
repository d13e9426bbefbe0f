//! The experts' products and their SwiGLU. Rows past the last group keep what they held.

use paceline_device::Buffer;
use paceline_device::kernel::*;

use super::{gated, read, round};

/// Each row that is in use, with its expert.
fn used(groups: Groups<'_>) -> Vec<(usize, usize)> {
    let offsets = read(groups.offsets);
    let rows = |expert: usize| {
        (offsets[expert] as usize..offsets[expert + 1] as usize).map(move |row| (row, expert))
    };
    (0..groups.experts()).flat_map(rows).collect()
}

fn factor(scale: Option<&Buffer>) -> f64 {
    scale.map_or(1.0, |scale| read(scale)[0])
}

/// Gives an operand's element in a row of the groups.
fn elements(rows: GroupedRows<'_>) -> impl Fn(usize, usize) -> f64 {
    let (values, tokens, factor) = (read(rows.buffer), rows.tokens.map(read), factor(rows.scale));
    move |row, column| match tokens.as_ref().map_or(row as f64, |tokens| tokens[row]) {
        stored if !(0.0..rows.height() as f64).contains(&stored) => 0.0,
        stored => values[stored as usize * rows.stride + column] * factor,
    }
}

pub fn product(kernel: &GroupedMatmul<'_>) -> Vec<f64> {
    let GroupedMatmul { shape: [n, k], right: Stack { first, step }, .. } = *kernel;
    let (left, right, factor, mut out) =
        (elements(kernel.left), read(first.buffer), factor(first.scale), read(kernel.out));
    let [across, down] =
        if first.major == Major::Inner { [first.stride, 1] } else { [1, first.stride] };
    for (row, expert) in used(kernel.groups) {
        for (j, out) in out[row * n..][..n].iter_mut().enumerate() {
            let sum: f64 =
                (0..k).map(|i| left(row, i) * right[expert * step + j * across + i * down]).sum();
            *out = sum * factor + if kernel.accumulate { *out } else { 0.0 };
        }
    }
    out
}

pub fn gradient(kernel: &GroupedGradient<'_>) -> Vec<f64> {
    let ([m, n], left, right) = (kernel.shape, elements(kernel.left), elements(kernel.right));
    let mut out = if kernel.accumulate { read(kernel.out) } else { vec![0.0; kernel.out.len()] };
    for (row, expert) in used(kernel.groups) {
        for at in 0..m * n {
            out[expert * m * n + at] += left(row, at / n) * right(row, at % n);
        }
    }
    out
}

/// The amax is the row's to check.
pub fn swiglu(kernel: &WeightedSwiGlu<'_>, gate_up: &[f64]) -> Vec<Vec<f64>> {
    let GatesAndUps { groups, width, weights, .. } = kernel.inputs;
    let (plain, weights, mut out) =
        (gated::swiglu(Gating::Silu, gate_up, width), read(weights), read(kernel.out));
    for at in 0..used(groups).len() * width {
        out[at] = plain[at] * weights[at / width];
    }
    vec![out, vec![0.0]]
}

pub fn swiglu_backward(
    inputs: GatesAndUps<'_>,
    gradient: &[f64],
    out: GateGradients<'_>,
) -> Vec<Vec<f64>> {
    let (width, gate_up, weights) = (inputs.width, read(inputs.gate_up), read(inputs.weights));
    let made = gated::swiglu(Gating::Silu, &gate_up, width);
    let plain = gated::swiglu_backward(Gating::Silu, &gate_up, gradient, width);
    let (mut of_gate_up, mut of_weights) = (read(out.gate_up), read(out.weights));
    for (row, _) in used(inputs.groups) {
        (2 * row * width..2 * (row + 1) * width)
            .for_each(|at| of_gate_up[at] = plain[at] * weights[row]);
        of_weights[row] = (row * width..(row + 1) * width).map(|at| gradient[at] * made[at]).sum();
    }
    vec![of_gate_up, of_weights, vec![0.0]]
}

fn rounded(kernel: &GroupedMatmul<'_>) -> Vec<f64> {
    product(kernel).into_iter().map(|sum| round(kernel.out.dtype(), sum)).collect()
}

pub fn gated(kernel: &GroupedGated<'_>) -> Vec<Vec<f64>> {
    let gate_up = rounded(&kernel.product());
    [vec![gate_up.clone()], swiglu(&kernel.activation, &gate_up)].concat()
}

pub fn gated_backward(kernel: &GroupedGatedBackward<'_>) -> Vec<Vec<f64>> {
    let like_product = &kernel.out.gate_up.slice(0..kernel.out.gate_up.len() / 2).unwrap();
    swiglu_backward(kernel.inputs, &rounded(&kernel.product(like_product)), kernel.out)
}
