//! Finds a balance for a [`Pipe`](super::Pipe) by trying the model on a sample.

use std::time::Instant;

use super::refused;
use crate::nn::{Layer, Module, Sequential};
use crate::tensor::tape::{Mode, backward};
use crate::{Context, Device, Error, Result, Tensor};

/// A parameter element's master weight, gradient and two moments of Adam.
const BYTES_PER_PARAMETER: usize = 16;
const TRIALS: usize = 3;

/// The layers for each of `partitions`, such that the slowest is as fast as it can be.
///
/// It times forward and backward of a copy of each layer on `sample`, which should be one chunk.
/// Timing varies, so keep the result if a later run has to be cut the same way.
pub fn balance_by_time(
    model: &Sequential,
    sample: &[Tensor],
    partitions: usize,
) -> Result<Vec<usize>> {
    balance(model, sample, partitions, |layer, inputs, device| {
        let mut fastest = f64::INFINITY;
        for _ in 0..TRIALS {
            device.synchronize()?;
            let began = Instant::now();
            let outputs = try_layer(layer, inputs)?.into_iter().filter(Tensor::is_tracked);
            backward(outputs.map(|output| (output.clone(), output.detach())).collect(), None)?;
            device.synchronize()?;
            fastest = fastest.min(began.elapsed().as_secs_f64());
        }
        Ok(fastest)
    })
}

/// The layers for each of `partitions`, such that the largest takes as little memory as it can.
///
/// A layer counts with its parameters, their gradients and Adam's state, and with the activations
/// that its forward on `sample` leaves.
pub fn balance_by_size(
    model: &Sequential,
    sample: &[Tensor],
    partitions: usize,
) -> Result<Vec<usize>> {
    balance(model, sample, partitions, |layer, inputs, device| {
        let parameters: usize = layer.parameters().iter().map(|parameter| parameter.len()).sum();
        let before = device.live_bytes();
        let _outputs = try_layer(layer, inputs)?;
        Ok((parameters * BYTES_PER_PARAMETER + device.live_bytes().saturating_sub(before)) as f64)
    })
}

fn try_layer(layer: &dyn Layer, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    Mode::Keep.during(|| {
        layer.forward_many(inputs.iter().map(Tensor::tracked).collect(), &mut Context::training(0))
    })
}

/// Copies one layer at a time to the sample's device, so that the model need not fit there, and
/// its gradients stay as they are.
fn balance(
    model: &Sequential,
    sample: &[Tensor],
    partitions: usize,
    cost: impl Fn(&dyn Layer, &[Tensor], &Device) -> Result<f64>,
) -> Result<Vec<usize>> {
    let device =
        sample.first().ok_or_else(|| Error::invalid("balance", "needs a sample"))?.device();
    let (mut tensors, mut costs) = (sample.to_vec(), Vec::new());
    for layer in model.layers() {
        let copy = layer.to_device(&device)?;
        // This comes first so that the cost leaves out whatever happens only once.
        let outputs = try_layer(&copy, &tensors)?.iter().map(Tensor::detach).collect();
        costs.push(cost(&copy, &tensors, &device)?);
        tensors = outputs;
    }
    paceline_schedule::balance(&costs, partitions).map_err(refused)
}
