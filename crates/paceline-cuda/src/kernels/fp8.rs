//! Launches of the conversions to and from FP8.

use paceline_device::kernel::{self, AbsMax, Axis, Dequantize};
use paceline_device::{Address, Buffer, DType};

use super::cuts::THREADS;
use super::elementwise::in_runs;
use super::family::Module;
use super::plan::{Plan, address, is_whole};
use crate::gpu::{Argument, Geometry, arguments};

/// The side of a thread's square, and of a block's.
const PATCH: usize = 8;
const TILE: usize = 128;

pub(super) fn abs_max(plan: &mut Plan, &AbsMax { input, out }: &AbsMax<'_>) {
    let arguments = arguments![input, out, input.len()];
    plan.zero(out);
    plan.run(Module::Fp8(input.dtype()), "abs_max", in_runs(input, 8), &arguments);
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Quantize {
    input: Address,
    amax: Address,
    out: Address,
    transposed: Address,
    scale: Address,
    shape: [usize; 2],
    padded: [usize; 2],
    floor: f32,
}

pub(super) fn quantize(plan: &mut Plan, kernel: &kernel::Quantize<'_>) {
    let Some(format) = kernel.out.or(kernel.transposed).map(|out| out.dtype()) else { return };
    let job = Quantize {
        input: kernel.input.address(),
        amax: kernel.amax.address(),
        out: address(kernel.out),
        transposed: address(kernel.transposed),
        scale: kernel.scale.address(),
        shape: kernel.shape,
        padded: kernel.shape.map(kernel::Quantize::padded),
        floor: kernel::Quantize::FLOOR,
    };
    let dtype = kernel.input.dtype();
    let whole = job.shape[1].is_multiple_of(PATCH)
        && is_whole(dtype, &[job.input, job.out, job.transposed], &[]);
    // Even an empty matrix has a scale to write.
    let tiles = job.padded.map(|len| len.div_ceil(TILE)).iter().product::<usize>().max(1);
    let (module, function) = (Module::Quantize(dtype, whole), format!("quantize_{format}"));
    plan.run(module, &function, Geometry::new(tiles, THREADS), &[Argument::of(job)]);
}

/// Plans a copy with these `axes`, innermost in the output first, if it transposes a whole FP8 matrix.
pub(super) fn transpose(plan: &mut Plan, input: &Buffer, out: &Buffer, axes: &[Axis]) -> bool {
    let &[down, across] = axes else { return false };
    let (rows, columns) = (down.len, across.len);
    let strides = [down, across].map(|axis| [axis.input_stride, axis.out_stride]);
    let suits = strides == [[columns, 1], [1, rows]]
        && out.dtype().fp8_limit().is_some()
        && is_whole(out.dtype(), &[input, out].map(Buffer::address), &[rows, columns]);
    if suits {
        let geometry = Geometry::new(rows.div_ceil(TILE) * columns.div_ceil(TILE), THREADS);
        let arguments = arguments![input, out, rows, columns];
        plan.run(Module::Quantize(DType::BF16, true), "transpose_bytes", geometry, &arguments);
    }
    suits
}

pub(super) fn dequantize(plan: &mut Plan, &Dequantize { input, scale, out }: &Dequantize<'_>) {
    let (module, function) = (Module::Fp8(out.dtype()), format!("dequantize_{}", input.dtype()));
    plan.run(module, &function, in_runs(out, 1), &arguments![input, scale, out, out.len()]);
}
