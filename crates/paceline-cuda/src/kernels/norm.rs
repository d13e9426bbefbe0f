//! Launches of `norm.cu`.

use paceline_device::kernel::{Norm, NormBackward, NormKind, Rows, Sum};
use paceline_device::{Address, Buffer, DType, Result};

use super::cuts::NormCut;
use super::family::Module;
use super::plan::{Plan, address, is_whole};
use super::sum;
use crate::gpu::{Argument, Geometry};

#[derive(Clone, Copy)]
#[repr(C)]
struct Shape {
    rows: usize,
    groups: usize,
    stride: usize,
    width: i32,
    lanes: i32,
    epsilon: f32,
}

fn shape(plan: &Plan, rows: Rows, cut: &NormCut, epsilon: f32) -> Result<Argument> {
    let Rows { tokens, groups, stride, .. } = rows;
    let (width, lanes) = (plan.axis("the width", rows.width)?, cut.lanes as i32);
    let rows = tokens.saturating_mul(groups);
    Ok(Argument::of(Shape { rows, groups, stride, width, lanes, epsilon }))
}

fn fits_registers(dtype: DType, rows: Rows, cut: &NormCut, addresses: &[Address]) -> bool {
    cut.fits_registers && is_whole(dtype, addresses, &[rows.width, rows.stride])
}

pub(super) fn forward(plan: &mut Plan, kernel: &Norm<'_>) -> Result<()> {
    let Norm { kind, rows, input, weight, bias, out, amax, .. } = *kernel;
    let (dtype, (addend, sum)) = (input.dtype(), kernel.residual.unzip());
    let cut = NormCut::new(kind, rows, dtype);
    // The fields of `Forward`.
    let buffers = [Some(input), addend, sum, Some(weight), bias, Some(out), amax].map(address);
    let module = Module::Norm(dtype, fits_registers(dtype, rows, &cut, &buffers[..6]), kind);
    let arguments = [Argument::of(buffers), shape(plan, rows, &cut, kernel.epsilon)?];
    plan.zero(amax);
    plan.run(module, "norm_forward", Geometry::new(cut.forward_blocks, cut.threads), &arguments);
    Ok(())
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Backward {
    /// The input, the weight, the gradient, the addend and the output.
    rows: [Address; 5],
    /// Of the weight and the bias.
    partials: [Address; 2],
    scratch: Address,
    amax: Address,
}

pub(super) fn backward(
    plan: &mut Plan,
    kernel: &NormBackward<'_>,
    workspace: &Buffer,
) -> Result<()> {
    let NormBackward { kind, rows, input, weight, gradient, addend, out, amax, .. } = *kernel;
    let (dtype, totals) = (input.dtype(), [kernel.weight_gradient, kernel.bias_gradient]);
    let cut = NormCut::new(kind, rows, dtype);
    let weight_parts = workspace.skip(cut.scratch())?;
    let parts = [&weight_parts, &weight_parts.skip(cut.partials())?];
    let buffers = Backward {
        rows: [Some(input), Some(weight), Some(gradient), addend, Some(out)].map(address),
        partials: [0, 1].map(|which| address(totals[which].and(Some(parts[which])))),
        scratch: workspace.address(),
        amax: address(amax),
    };
    let has_registers_for_bias = kind == NormKind::Layer || kernel.bias_gradient.is_none();
    let in_registers = has_registers_for_bias && fits_registers(dtype, rows, &cut, &buffers.rows);
    let arguments = [Argument::of(buffers), shape(plan, rows, &cut, kernel.epsilon)?];
    let geometry = Geometry::new(cut.backward_blocks, cut.threads);
    plan.zero(amax);
    plan.run(Module::Norm(dtype, in_registers, kind), "norm_backward", geometry, &arguments);

    let shape = [1, cut.backward_blocks, rows.width];
    for (input, out) in parts.into_iter().zip(totals) {
        if let Some(out) = out {
            sum::at_once(plan, &Sum { input, out, shape, scale: 1.0, accumulate: true });
        }
    }
    Ok(())
}
