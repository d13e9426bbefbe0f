//! Softmax and its gradient, a row at a time.

use super::math::{self, combine, exp_normal, largest, sum_pairs, update, vectorized};
use super::view::View;
use super::workers::Workers;
use crate::kernel::{Softmax, SoftmaxBackward};

pub(super) fn forward(workers: &Workers, kernel: &Softmax<'_>) {
    let ([rows, width], [input, out]) = (kernel.shape, [kernel.input, kernel.out].map(View::new));
    workers.rows(rows, width, &|rows| {
        for start in rows.map(|row| row * width) {
            let values = &mut *input.read(start..start + width);
            vectorized!({
                let shift = largest(values);
                update(
                    values,
                    #[inline(always)]
                    |x| exp_normal(x - shift),
                );
                let sum = math::sum(values, |x| x) as f32;
                update(values, |x| x / sum);
            });
            out.store(start, values);
        }
    });
}

pub(super) fn backward(workers: &Workers, kernel: &SoftmaxBackward<'_>) {
    let [rows, width] = kernel.shape;
    let [softmax, gradient, out] = [kernel.softmax, kernel.gradient, kernel.out].map(View::new);
    workers.rows(rows, width, &|rows| {
        for start in rows.map(|row| row * width) {
            let weights = &*softmax.read(start..start + width);
            let values = &mut *gradient.read(start..start + width);
            vectorized!({
                let mean = sum_pairs(values, weights, |g, weight| g * weight) as f32;
                combine(values, weights, |g, weight| weight * (g - mean));
            });
            out.store(start, values);
        }
    });
}
