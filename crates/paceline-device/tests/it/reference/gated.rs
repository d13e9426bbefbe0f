//! SwiGLU, alone and joined with a product.

use paceline_device::kernel::*;

use super::elementwise::apply;
use super::{linear, low_rank, read, round, slope, with_amax};

/// Where the gate and up of output element `index` lie.
fn gate_and_up(index: usize, width: usize) -> [usize; 2] {
    [0, width].map(|half| index / width * 2 * width + half + index % width)
}

fn activate(gating: Gating, gate: f64) -> f64 {
    apply(if gating == Gating::Silu { Function::Silu } else { Function::GeluTanh }, gate)
}

pub fn swiglu(gating: Gating, input: &[f64], width: usize) -> Vec<f64> {
    let places = (0..input.len() / 2).map(|index| gate_and_up(index, width));
    places.map(|[gate, up]| activate(gating, input[gate]) * input[up]).collect()
}

pub fn swiglu_backward(gating: Gating, input: &[f64], gradient: &[f64], width: usize) -> Vec<f64> {
    let mut out = vec![0.0; input.len()];
    for (index, gradient) in gradient.iter().enumerate() {
        let [gate, up] = gate_and_up(index, width);
        out[gate] = gradient * input[up] * slope(input[gate], |x| activate(gating, x));
        out[up] = gradient * activate(gating, input[gate]);
    }
    out
}

fn rounded(product: Matmul<'_>, term: Option<LowRankTerm<'_>>) -> Vec<f64> {
    let sums = match term {
        Some(term) => low_rank::adapted(&AdaptedMatmul { product, term }),
        None => linear::matmul(&product),
    };
    sums.into_iter().map(|sum| round(product.out.dtype(), sum)).collect()
}

pub fn matmul(kernel: &GatedMatmul<'_>) -> Vec<Vec<f64>> {
    let gate_up = rounded(kernel.product(), kernel.term);
    let out = swiglu(kernel.gating, &gate_up, kernel.shape[1]);
    [vec![gate_up], with_amax(out)].concat()
}

pub fn matmul_backward(kernel: &GatedMatmulBackward<'_>) -> Vec<f64> {
    let [tokens, width, hidden] = kernel.shape;
    let like_product = &kernel.out.slice(0..tokens * width).unwrap();
    let gradient = match kernel.scaling {
        None => {
            let left = Operand::inner(kernel.gradient, hidden);
            Matmul::new(kernel.shape, left, Operand::outer(kernel.weight, width), like_product)
        }
        Some(Scaling { left, weight, .. }) => {
            let scaled =
                |buffer, scale| Operand { scale: Some(scale), ..Operand::inner(buffer, hidden) };
            let (left, right) = (scaled(kernel.gradient, left), scaled(kernel.weight, weight));
            Matmul::new(kernel.shape, left, right, like_product)
        }
    };
    let gradient = rounded(gradient, kernel.term);
    swiglu_backward(kernel.gating, &read(kernel.gate_up), &gradient, width)
}
