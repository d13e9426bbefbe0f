//! The loss, quantization and the optimizers.

use paceline_device::Buffer;
use paceline_device::kernel::*;

use super::read;

pub fn summaries(logits: &Logits<'_>) -> Vec<f64> {
    let summary = |(row, target): (&[f64], f64)| {
        let (row, here) = (&row[..logits.classes], target - logits.first_class as f64);
        let largest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let target = row.get(here as usize).filter(|_| here >= 0.0);
        [largest, row.iter().map(|logit| (logit - largest).exp()).sum(), *target.unwrap_or(&0.0)]
    };
    read(logits.buffer).chunks(logits.stride).zip(read(logits.targets)).flat_map(summary).collect()
}

pub fn cross_entropy(kernel: &CrossEntropy<'_>) -> Vec<Vec<f64>> {
    let Logits { classes, stride, first_class, .. } = kernel.logits;
    let (rows, logits) = (kernel.logits.rows(), read(kernel.logits.buffer));
    let summaries = kernel.summaries.map_or_else(|| summaries(&kernel.logits), read);
    let scale = f64::from(kernel.gradient_scale.unwrap_or(0.0));
    let (mut losses, mut gradient) = (vec![0.0; rows], vec![0.0; logits.len()]);
    for (row, target) in read(kernel.logits.targets).into_iter().enumerate() {
        if target < 0.0 {
            continue;
        }
        let ranks = || summaries.chunks(3).skip(row).step_by(rows);
        let largest = ranks().map(|rank| rank[0]).fold(f64::NEG_INFINITY, f64::max);
        let log_sum =
            largest + ranks().map(|rank| rank[1] * (rank[0] - largest).exp()).sum::<f64>().ln();
        losses[row] = log_sum - ranks().map(|rank| rank[2]).sum::<f64>();
        for class in 0..classes {
            let (at, right) = (row * stride + class, (first_class + class) as f64 == target);
            gradient[at] = scale * ((logits[at] - log_sum).exp() - f64::from(right));
        }
    }
    vec![losses, gradient]
}

pub fn head_losses(kernel: &MatmulCrossEntropy<'_>) -> Vec<f64> {
    let Logits { buffer, targets, classes, stride, .. } = kernel.logits;
    let logits = super::linear::matmul(&kernel.product());
    let loss = |(row, target): (&[f64], f64)| {
        let logit = |class: usize| super::round(buffer.dtype(), row[class]);
        let largest = (0..classes).map(logit).fold(f64::NEG_INFINITY, f64::max);
        let sum: f64 = (0..classes).map(|class| (logit(class) - largest).exp()).sum();
        if target < 0.0 { 0.0 } else { largest + sum.ln() - logit(target as usize) }
    };
    logits.chunks(stride).zip(read(targets)).map(loss).collect()
}

pub fn quantize(kernel: &Quantize<'_>) -> Vec<Vec<f64>> {
    let limit = kernel.out.or(kernel.transposed).and_then(|out| out.dtype().fp8_limit()).unwrap();
    let amax = read(kernel.amax)[0] as f32;
    let amax = if amax.is_finite() { amax.max(Quantize::FLOOR) } else { f32::NAN };
    let [height, width] = kernel.shape.map(Quantize::padded);
    let (mut out, mut transposed) = (vec![0.0; height * width], vec![0.0; height * width]);
    for (index, value) in read(kernel.input).into_iter().enumerate() {
        let (row, column) = (index / kernel.shape[1], index % kernel.shape[1]);
        out[row * width + column] = value * f64::from(limit / amax);
        transposed[column * height + row] = out[row * width + column];
    }
    let scale = vec![f64::from(amax / limit)];
    [kernel.out.map(|_| out), kernel.transposed.map(|_| transposed), Some(scale)]
        .into_iter()
        .flatten()
        .collect()
}

/// The weights, their working copy and `state` after a step. `direction` updates an element's state.
fn step(
    update: &Update<'_>,
    state: &[&Buffer],
    direction: impl Fn(f64, &mut [Vec<f64>], usize) -> f64,
) -> Vec<Vec<f64>> {
    let mut state: Vec<_> = state.iter().copied().map(read).collect();
    let (mut master, mut working) = (read(update.master), update.working.map(read));
    let norm = read(update.sum_squares)[0].sqrt();
    if norm.is_finite() {
        let clip = (f64::from(update.clip_norm) / (norm + 1e-6)).min(1.0);
        for (index, (weight, gradient)) in master.iter_mut().zip(read(update.gradient)).enumerate()
        {
            *weight *= f64::from(update.weight_scale);
            let gradient =
                gradient * f64::from(update.gradient_scale) * clip + f64::from(update.l2) * *weight;
            *weight -= f64::from(update.learning_rate) * direction(gradient, &mut state, index);
        }
        working = working.map(|_| master.clone());
    }
    [master].into_iter().chain(working).chain(state).collect()
}

pub fn adam(kernel: &Adam<'_>) -> Vec<Vec<f64>> {
    let (rates, corrections) = (kernel.rates.map(f64::from), kernel.corrections.map(f64::from));
    step(&kernel.update, &[kernel.first, kernel.second], |gradient, state, index| {
        let [first, second] = [0, 1].map(|which| {
            let moment = &mut state[which][index];
            *moment =
                (1.0 - rates[which]) * *moment + rates[which] * gradient.powi(which as i32 + 1);
            *moment / corrections[which]
        });
        first / (second.sqrt() + f64::from(kernel.epsilon))
    })
}

pub fn sgd(kernel: &Sgd<'_>) -> Vec<Vec<f64>> {
    let (velocity, momentum) = kernel.momentum.unzip();
    step(&kernel.update, velocity.as_slice(), |gradient, state, index| {
        let Some(momentum) = momentum else { return gradient };
        state[0][index] = f64::from(momentum) * state[0][index] + gradient;
        state[0][index]
    })
}
