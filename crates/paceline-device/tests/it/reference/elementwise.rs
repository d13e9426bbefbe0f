//! Kernels that draw, move, map and sum.

use std::f64::consts::{PI, TAU};

use paceline_device::kernel::*;
use paceline_device::random::unit;

use super::{kept, read, slope, word};

pub fn random(kernel: &Random<'_>) -> Vec<f64> {
    let unit = |index| f64::from(unit(word(kernel.key, index)));
    let draw = |at: usize| {
        let (row, column) = ((at / kernel.columns) as u64, (at % kernel.columns) as u64);
        let index = kernel.first_index + row * kernel.index_stride + column;
        match kernel.distribution {
            Distribution::Uniform(bound) => (2.0 * unit(index) - 1.0) * f64::from(bound),
            Distribution::Normal(deviation) => {
                let (radius, angle) =
                    ((-2.0 * unit(index & !1).ln()).sqrt(), TAU * unit(index | 1));
                f64::from(deviation)
                    * radius
                    * if index & 1 == 0 { angle.cos() } else { angle.sin() }
            }
        }
    };
    (0..kernel.out.len()).map(draw).collect()
}

pub fn rearrange(kernel: &Rearrange<'_>) -> Vec<f64> {
    fn copy(axes: &[Axis], input: &[f64], out: &mut [f64]) {
        let Some((axis, inner)) = axes.split_first() else { return out[0] = input[0] };
        for index in 0..axis.len {
            copy(inner, &input[index * axis.input_stride..], &mut out[index * axis.out_stride..]);
        }
    }
    let mut out = read(kernel.out);
    copy(kernel.axes, &read(kernel.input), &mut out);
    out
}

/// The standard normal distribution's cumulative probability, by its series.
fn probability(x: f64) -> f64 {
    let x = x.clamp(-9.0, 9.0);
    let (mut term, mut sum) = (x, x);
    for n in 1..200 {
        term *= x * x / f64::from(2 * n + 1);
        sum += term;
    }
    0.5 + sum * (-x * x / 2.0).exp() / TAU.sqrt()
}

pub fn apply(function: Function, x: f64) -> f64 {
    match function {
        Function::Affine { scale, shift } => x * f64::from(scale) + f64::from(shift),
        Function::Relu => (x + x.abs()) / 2.0,
        Function::Gelu => x * probability(x),
        Function::GeluTanh => {
            0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh())
        }
        Function::Silu => x / (1.0 + (-x).exp()),
        Function::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Function::Tanh => x.tanh(),
        Function::Exp => x.exp(),
        Function::Log => x.ln(),
        Function::Sqrt => x.sqrt(),
    }
}

pub fn map(kernel: &Map<'_>) -> Vec<f64> {
    read(kernel.input).into_iter().map(|x| apply(kernel.function, x)).collect()
}

pub fn map_backward(kernel: &MapBackward<'_>) -> Vec<f64> {
    let backward = |(x, gradient): (f64, f64)| match kernel.function {
        Function::Relu if x == 0.0 => 0.0,
        function => gradient * slope(x, |x| apply(function, x)),
    };
    read(kernel.input).into_iter().zip(read(kernel.gradient)).map(backward).collect()
}

pub fn binary(kernel: &Binary<'_>) -> Vec<f64> {
    let apply = |(left, right): (f64, f64)| match kernel.operator {
        Operator::Add => left + right,
        Operator::Subtract => left - right,
        Operator::Multiply => left * right,
        Operator::Divide => left / right,
    };
    read(kernel.left).into_iter().zip(read(kernel.right)).map(apply).collect()
}

pub fn sum(kernel: &Sum<'_>) -> Vec<f64> {
    let [_, summed, inner] = kernel.shape;
    let mut out = if kernel.accumulate { read(kernel.out) } else { vec![0.0; kernel.out.len()] };
    for (index, value) in read(kernel.input).into_iter().enumerate() {
        out[index / (summed * inner) * inner + index % inner] += value * f64::from(kernel.scale);
    }
    out
}

pub fn dropout(kernel: &Dropout<'_>) -> Vec<f64> {
    read(kernel.input).into_iter().zip(0..).map(|(x, index)| x * kept(kernel.mask, index)).collect()
}
