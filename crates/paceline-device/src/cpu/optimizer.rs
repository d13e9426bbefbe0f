//! Clipping fused with the optimizers' steps.

use std::ops::Range;

use super::math::{combine, scale, vectorized};
use super::view::{View, scalar};
use super::workers::Workers;
use crate::kernel::{Adam, Sgd, Update};

/// Moves a piece of the weights, given its range and its finished gradient.
type Rule<'a> = &'a (dyn Fn(Range<usize>, &mut [f32], &mut [f32]) + Sync);

/// What clips and unscales the gradient, unless the step is skipped.
pub(super) fn gradient_factor(update: &Update<'_>) -> Option<f32> {
    let sum_squares = scalar(update.sum_squares);
    let clipping = (update.clip_norm / (sum_squares.sqrt() + 1e-6)).min(1.0);
    sum_squares.is_finite().then_some(update.gradient_scale * clipping)
}

fn step(workers: &Workers, update: &Update<'_>, rule: Rule<'_>) {
    let Some(factor) = gradient_factor(update) else { return };
    let (master, gradient, l2) = (View::new(update.master), View::new(update.gradient), update.l2);
    workers.pieces(update.master.len(), &|range| {
        let weights = &mut *master.read(range.clone());
        let gradients = &mut *gradient.read(range.clone());
        scale(weights, update.weight_scale);
        vectorized!(combine(gradients, weights, |g, weight| weight.mul_add(l2, g * factor)));
        rule(range.clone(), weights, gradients);
        master.store(range.start, weights);
        if let Some(working) = update.working {
            View::new(working).store(range.start, weights);
        }
    });
}

pub(super) fn adam(workers: &Workers, kernel: &Adam<'_>) {
    let Adam { rates, corrections, epsilon, .. } = *kernel;
    let (first, second) = (View::new(kernel.first), View::new(kernel.second));
    let (size, root) = (kernel.update.learning_rate / corrections[0], corrections[1].sqrt());
    step(workers, &kernel.update, &|range, weights, gradients| {
        let (means, squares) = (&mut *first.read(range.clone()), &mut *second.read(range.clone()));
        vectorized!({
            combine(means, gradients, |mean, g| (g - mean).mul_add(rates[0], mean));
            combine(squares, gradients, |square, g| (g * g - square).mul_add(rates[1], square));
            for ((weight, mean), square) in weights.iter_mut().zip(&*means).zip(&*squares) {
                *weight -= size * (mean / (square.sqrt() / root + epsilon));
            }
        });
        first.store(range.start, means);
        second.store(range.start, squares);
    });
}

pub(super) fn sgd(workers: &Workers, &Sgd { update, momentum }: &Sgd<'_>) {
    step(workers, &update, &|range, weights, gradients| {
        if let Some((velocity, momentum)) = momentum {
            let velocity = View::new(velocity);
            let earlier = &*velocity.read(range.clone());
            vectorized!(combine(gradients, earlier, |g, velocity| momentum * velocity + g));
            velocity.store(range.start, gradients);
        }
        let rate = update.learning_rate;
        vectorized!(combine(weights, gradients, |weight, g| g.mul_add(-rate, weight)));
    });
}
