//! Launches of `convolution.cu`.

use paceline_device::kernel::{Convolution, ConvolutionBackward, ConvolutionInputs, Sum};
use paceline_device::{Address, Buffer, Result};

use super::family::{Module, WINDOWS};
use super::plan::{Plan, address, covering, is_whole};
use super::sum;
use crate::gpu::{Argument, Geometry, arguments};

/// Tokens that a thread takes.
const STRIP: usize = 64;
/// The elements in a thread's window: its channels times the taps that it is compiled for.
const WINDOW_ELEMENTS: usize = 16;

#[derive(Clone, Copy)]
#[repr(C)]
struct Problem {
    input: Address,
    weight: Address,
    positions: Address,
    tokens: usize,
    sequence: i32,
    channels: i32,
    taps: i32,
    whole: bool,
}

fn strips(inputs: &ConvolutionInputs<'_>) -> usize {
    inputs.shape[0].saturating_mul(inputs.shape[1]).div_ceil(STRIP)
}

/// Each strip's share of the weight's gradient.
pub(crate) fn workspace_floats(inputs: &ConvolutionInputs<'_>) -> usize {
    strips(inputs) * inputs.weight.len()
}

/// `others` are the further buffers of the input's shape.
fn launch(
    plan: &Plan,
    inputs: &ConvolutionInputs<'_>,
    others: [&Buffer; 2],
) -> Result<(Module, Geometry, Argument)> {
    let ConvolutionInputs { shape: [batch, sequence, channels], taps, input, weight, .. } = *inputs;
    let problem = Problem {
        input: input.address(),
        weight: weight.address(),
        positions: address(inputs.positions),
        tokens: batch.saturating_mul(sequence),
        sequence: plan.axis("the sequence length", sequence)?,
        channels: plan.axis("the number of channels", channels)?,
        taps: taps as i32,
        whole: is_whole(input.dtype(), &[input, others[0], others[1]].map(address), &[channels]),
    };
    let window = WINDOWS[usize::from(taps > WINDOWS[0])];
    let threads = strips(inputs) * channels.div_ceil(WINDOW_ELEMENTS / window);
    Ok((Module::Convolution(input.dtype(), window), covering(threads, 1), Argument::of(problem)))
}

pub(super) fn forward(
    plan: &mut Plan,
    &Convolution { inputs, out }: &Convolution<'_>,
) -> Result<()> {
    let (module, geometry, problem) = launch(plan, &inputs, [out; 2])?;
    plan.run(module, "convolution", geometry, &arguments![problem, out]);
    Ok(())
}

pub(super) fn backward(
    plan: &mut Plan,
    kernel: &ConvolutionBackward<'_>,
    workspace: &Buffer,
) -> Result<()> {
    let ConvolutionBackward { inputs, gradient, out, weight_gradient } = *kernel;
    let (module, geometry, problem) = launch(plan, &inputs, [gradient, out])?;
    let arguments = arguments![problem, gradient, out, workspace];
    plan.run(module, "convolution_backward", geometry, &arguments);
    if let Some(out) = weight_gradient {
        let shape = [1, strips(&inputs), out.len()];
        sum::at_once(plan, &Sum { input: workspace, out, shape, scale: 1.0, accumulate: true });
    }
    Ok(())
}
