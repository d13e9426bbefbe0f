//! Softmax and its gradient.

use paceline_device::kernel::{Softmax, SoftmaxBackward};

use super::linear::dot;
use super::read;

pub fn forward(kernel: &Softmax<'_>) -> Vec<f64> {
    let softmax = |row: &[f64]| {
        let largest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let log_sum = row.iter().map(|x| (x - largest).exp()).sum::<f64>().ln();
        row.iter().map(|x| (x - largest - log_sum).exp()).collect::<Vec<_>>()
    };
    read(kernel.input).chunks(kernel.shape[1].max(1)).flat_map(softmax).collect()
}

/// The Jacobian is `diagonal(y) - y y^T`.
pub fn backward(kernel: &SoftmaxBackward<'_>) -> Vec<f64> {
    let (width, [softmax, gradient]) =
        (kernel.shape[1].max(1), [kernel.softmax, kernel.gradient].map(read));
    let rows = softmax.chunks(width).zip(gradient.chunks(width));
    rows.flat_map(|(y, g)| {
        let along = dot(y, g);
        y.iter().zip(g).map(move |(y, g)| y * g - y * along)
    })
    .collect()
}
