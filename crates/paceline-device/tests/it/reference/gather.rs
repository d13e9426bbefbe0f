//! Gather and its gradient.

use paceline_device::Buffer;
use paceline_device::kernel::{Gather, GatherBackward, GatherShape};

use super::read;

/// For each index that is within the axis: `(its place, the input's place)`.
fn pairs(
    GatherShape { outer, len, picks, inner }: GatherShape,
    indices: &Buffer,
) -> Vec<(usize, usize)> {
    let (indices, mut pairs) = (read(indices), Vec::new());
    for slab in 0..outer {
        for pick in 0..picks {
            for column in 0..inner {
                let at = (slab * picks + pick) * inner + column;
                if (0.0..len as f64).contains(&indices[at]) {
                    pairs.push((at, (slab * len + indices[at] as usize) * inner + column));
                }
            }
        }
    }
    pairs
}

pub fn forward(kernel: &Gather<'_>) -> Vec<f64> {
    let (input, mut out) = (read(kernel.input), vec![0.0; kernel.out.len()]);
    for (at, source) in pairs(kernel.shape, kernel.indices) {
        out[at] = input[source];
    }
    out
}

pub fn backward(kernel: &GatherBackward<'_>) -> Vec<f64> {
    let (gradient, mut out) = (read(kernel.gradient), vec![0.0; kernel.out.len()]);
    for (at, source) in pairs(kernel.shape, kernel.indices) {
        out[source] += gradient[at];
    }
    out
}
