//! Launches of `norm.cu`.

use paceline_device::kernel::{Norm, NormBackward, NormKind, NormSums, Rows, Sum};
use paceline_device::{Address, Buffer, DType, Result};

use super::cuts::NormCut;
use super::family::Module;
use super::plan::{Plan, address, covering, is_whole};
use super::sum;
use crate::gpu::{Argument, Geometry, arguments};

#[derive(Clone, Copy)]
#[repr(C)]
struct Shape {
    rows: usize,
    groups: usize,
    stride: usize,
    width: i32,
    lanes: i32,
    epsilon: f32,
    weight_offset: f32,
}

fn shape(
    plan: &Plan,
    rows: Rows,
    cut: &NormCut,
    (kind, epsilon): (NormKind, f32),
) -> Result<Argument> {
    let Rows { groups, stride, .. } = rows;
    let (width, lanes) = (plan.axis("the width", rows.width)?, cut.lanes as i32);
    let (rows, weight_offset) = (rows.count(), kind.weight_offset());
    Ok(Argument::of(Shape { rows, groups, stride, width, lanes, epsilon, weight_offset }))
}

fn fits_registers(dtype: DType, rows: Rows, cut: &NormCut, addresses: &[Address]) -> bool {
    cut.fits_registers && is_whole(dtype, addresses, &[rows.width, rows.stride])
}

pub(super) fn forward(plan: &mut Plan, kernel: &Norm<'_>) -> Result<()> {
    let Norm { kind, rows, input, weight, bias, out, amax, .. } = *kernel;
    let (dtype, (addend, sum)) = (input.dtype(), kernel.residual.unzip());
    let cut = NormCut::new(kind, rows, dtype);
    // The fields of `Forward`.
    let buffers =
        [Some(input), addend, sum, Some(weight), bias, Some(out), kernel.sums, amax].map(address);
    let module = Module::Norm(dtype, fits_registers(dtype, rows, &cut, &buffers[..6]), kind);
    let arguments = [Argument::of(buffers), shape(plan, rows, &cut, (kind, kernel.epsilon))?];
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
    sums: Address,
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
        sums: address(kernel.sums),
        amax: address(amax),
    };
    let has_registers_for_bias = kind == NormKind::Layer || kernel.bias_gradient.is_none();
    let in_registers = has_registers_for_bias && fits_registers(dtype, rows, &cut, &buffers.rows);
    let arguments = [Argument::of(buffers), shape(plan, rows, &cut, (kind, kernel.epsilon))?];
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

pub(super) fn sums(plan: &mut Plan, kernel: &NormSums<'_>) -> Result<()> {
    let NormSums { rows, input, scale, out, .. } = *kernel;
    let (dtype, kind, (gradient, weight)) = (input.dtype(), NormKind::Rms, kernel.backward.unzip());
    let addresses = [Some(input), gradient, weight].map(address);
    let module = Module::Norm(dtype, is_whole(dtype, &addresses, &[rows.width, rows.stride]), kind);
    let shape = shape(plan, rows, &NormCut::new(kind, rows, dtype), (kind, 0.0))?;
    let arguments = arguments![input, gradient, weight, out, shape, scale];
    plan.run(module, "norm_sums", covering(32 * rows.count(), 1), &arguments);
    Ok(())
}
