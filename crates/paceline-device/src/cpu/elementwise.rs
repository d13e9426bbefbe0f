//! Functions of one or two elements, and their slopes.

use super::math::{combine, exp, normal, sigmoids, tanh, update, vectorized};
use super::reduce::Amax;
use super::view::View;
use super::workers::Workers;
use crate::kernel::{
    Binary, Function, Gating, Map, MapBackward, Operator, ScaleRows, SwiGlu, SwiGluBackward,
};

/// `2 * sqrt(2 / pi)` and the cube's weight: GELU by tanh is `x * sigmoid(GAIN * (x + CUBE * x^3))`.
const GAIN: f32 = 1.595_769;
const CUBE: f32 = 0.044_715;

#[inline(always)]
fn gelu_tanh_sigmoids(x: f32) -> (f32, f32) {
    sigmoids(x * (x * x).mul_add(GAIN * CUBE, GAIN))
}

#[inline(always)]
fn gelu_tanh_slope(x: f32) -> f32 {
    // Beyond this the slope is 0 or 1, and the cube could overflow.
    let x = x.clamp(-20.0, 20.0);
    let (sigmoid, rest) = gelu_tanh_sigmoids(x);
    sigmoid * (x * rest).mul_add((x * x).mul_add(3.0 * GAIN * CUBE, GAIN), 1.0)
}

/// The value and the slope of GELU by tanh.
#[inline(always)]
fn gelu_tanh(x: f32) -> (f32, f32) {
    (x * gelu_tanh_sigmoids(x).0, gelu_tanh_slope(x))
}

#[inline(always)]
fn gelu_slope(x: f32) -> f32 {
    let (probability, density) = normal(x);
    x.mul_add(density, probability)
}

/// SiLU's value and slope.
#[inline(always)]
pub(super) fn silu(x: f32) -> (f32, f32) {
    let (sigmoid, rest) = sigmoids(x);
    (x * sigmoid, sigmoid * x.mul_add(rest, 1.0))
}

#[inline(always)]
fn sigmoid_slope(x: f32) -> f32 {
    let (sigmoid, rest) = sigmoids(x);
    sigmoid * rest
}

#[inline(always)]
fn tanh_slope(x: f32) -> f32 {
    let (sigmoid, rest) = sigmoids(2.0 * x);
    4.0 * sigmoid * rest
}

#[inline(always)]
fn relu_backward(gradient: f32, x: f32) -> f32 {
    let passed = if x > 0.0 { gradient } else { x };
    if x <= 0.0 { 0.0 } else { passed }
}

#[expect(clippy::redundant_closure, reason = "only a closure is sure to be inlined")]
pub(super) fn map(workers: &Workers, &Map { function, input, out }: &Map<'_>) {
    let (len, input, out) = (out.len(), View::new(input), View::new(out));
    workers.pieces(len, &|range| {
        let values = &mut *input.read(range.clone());
        vectorized!(match function {
            Function::Affine { scale, shift } => update(values, |x| x.mul_add(scale, shift)),
            Function::Relu => update(values, |x| if x <= 0.0 { 0.0 } else { x }),
            Function::Gelu => update(
                values,
                #[inline(always)]
                |x| x * normal(x).0
            ),
            Function::GeluTanh => update(
                values,
                #[inline(always)]
                |x| gelu_tanh(x).0
            ),
            Function::Silu => update(
                values,
                #[inline(always)]
                |x| silu(x).0
            ),
            Function::Sigmoid => update(
                values,
                #[inline(always)]
                |x| sigmoids(x).0
            ),
            Function::Tanh => update(
                values,
                #[inline(always)]
                |x| tanh(x)
            ),
            Function::Exp => update(
                values,
                #[inline(always)]
                |x| exp(x)
            ),
            Function::Log => update(values, f32::ln),
            Function::Sqrt => update(values, f32::sqrt),
        });
        out.store(range.start, values);
    });
}

pub(super) fn map_backward(workers: &Workers, kernel: &MapBackward<'_>) {
    let [input, gradient, out] = [kernel.input, kernel.gradient, kernel.out].map(View::new);
    workers.pieces(kernel.out.len(), &|range| {
        let (inputs, values) = (&*input.read(range.clone()), &mut *gradient.read(range.clone()));
        vectorized!(match kernel.function {
            Function::Affine { scale, .. } => update(values, |g| g * scale),
            Function::Relu => combine(values, inputs, relu_backward),
            Function::Gelu => combine(
                values,
                inputs,
                #[inline(always)]
                |g, x| g * gelu_slope(x)
            ),
            Function::GeluTanh => combine(
                values,
                inputs,
                #[inline(always)]
                |g, x| g * gelu_tanh_slope(x)
            ),
            Function::Silu => combine(
                values,
                inputs,
                #[inline(always)]
                |g, x| g * silu(x).1
            ),
            Function::Sigmoid => combine(
                values,
                inputs,
                #[inline(always)]
                |g, x| g * sigmoid_slope(x)
            ),
            Function::Tanh => combine(
                values,
                inputs,
                #[inline(always)]
                |g, x| g * tanh_slope(x)
            ),
            Function::Exp => combine(
                values,
                inputs,
                #[inline(always)]
                |g, x| g * exp(x)
            ),
            Function::Log => combine(values, inputs, |g, x| g / x),
            Function::Sqrt => combine(values, inputs, |g, x| g / (2.0 * x.sqrt())),
        });
        out.store(range.start, values);
    });
}

pub(super) fn binary(workers: &Workers, kernel: &Binary<'_>) {
    let [left, right, out] = [kernel.left, kernel.right, kernel.out].map(View::new);
    workers.pieces(kernel.out.len(), &|range| {
        let (values, others) = (&mut *left.read(range.clone()), &*right.read(range.clone()));
        vectorized!(match kernel.operator {
            Operator::Add => combine(values, others, |x, y| x + y),
            Operator::Subtract => combine(values, others, |x, y| x - y),
            Operator::Multiply => combine(values, others, |x, y| x * y),
            Operator::Divide => combine(values, others, |x, y| x / y),
        });
        out.store(range.start, values);
    });
}

pub(super) fn scale_rows(workers: &Workers, kernel: &ScaleRows<'_>) {
    let [input, factors, out] = [kernel.input, kernel.factors, kernel.out].map(View::new);
    workers.rows(kernel.factors.len(), kernel.width, &|rows| {
        for row in rows {
            let mut values = input.read(row * kernel.width..(row + 1) * kernel.width);
            super::math::scale(&mut values, factors.get(row));
            out.store(row * kernel.width, &values);
        }
    });
}

pub(super) fn swiglu(workers: &Workers, kernel: &SwiGlu<'_>) {
    let (input, out, width) = (View::new(kernel.input), View::new(kernel.out), kernel.width);
    let amax = Amax::new(kernel.amax);
    workers.rows(kernel.rows, width, &|rows| {
        for row in rows {
            let mut both = input.read(2 * row * width..2 * (row + 1) * width);
            let (gates, ups) = both.split_at_mut(width);
            vectorized!(match kernel.gating {
                Gating::Silu => combine(
                    gates,
                    ups,
                    #[inline(always)]
                    |gate, up| silu(gate).0 * up
                ),
                Gating::GeluTanh => combine(
                    gates,
                    ups,
                    #[inline(always)]
                    |gate, up| gelu_tanh(gate).0 * up
                ),
            });
            amax.observe(gates);
            out.store(row * width, gates);
        }
    });
    amax.finish(out);
}

/// Replaces the gates and the ups with their gradients.
#[inline(always)]
fn gate_gradients<const GELU: bool>(gates: &mut [f32], ups: &mut [f32], gradients: &[f32]) {
    for ((gate, up), &gradient) in gates.iter_mut().zip(ups).zip(gradients) {
        let (value, slope) = if GELU { gelu_tanh(*gate) } else { silu(*gate) };
        (*gate, *up) = (gradient * *up * slope, gradient * value);
    }
}

pub(super) fn swiglu_backward(workers: &Workers, kernel: &SwiGluBackward<'_>) {
    let [input, gradient, out] = [kernel.input, kernel.gradient, kernel.out].map(View::new);
    let (width, amax) = (kernel.width, Amax::new(kernel.amax));
    workers.rows(kernel.rows, width, &|rows| {
        for row in rows {
            let mut both = input.read(2 * row * width..2 * (row + 1) * width);
            let gradients = &*gradient.read(row * width..(row + 1) * width);
            let (gates, ups) = both.split_at_mut(width);
            vectorized!(match kernel.gating {
                Gating::Silu => gate_gradients::<false>(gates, ups, gradients),
                Gating::GeluTanh => gate_gradients::<true>(gates, ups, gradients),
            });
            amax.observe(&both);
            out.store(2 * row * width, &both);
        }
    });
    amax.finish(out);
}
