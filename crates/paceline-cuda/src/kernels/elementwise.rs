//! Launches of the kernels that fill and map elements.

use paceline_device::kernel::{
    self, Binary, Distribution, Dropout, Fill, Gating, Map, MapBackward, Operator, Random,
    ScaleRows, SwiGlu, SwiGluBackward,
};
use paceline_device::{Buffer, DType};

use super::family::Module;
use super::plan::{Plan, address, covering, is_whole, run_len, vector};
use crate::gpu::{Argument, Geometry, arguments};

pub(super) fn fill(plan: &mut Plan, &Fill { out, value }: &Fill<'_>) {
    if value.to_bits() == 0 {
        return plan.zero(out);
    }
    let module = Module::Elementwise(out.dtype());
    plan.run(module, "fill", in_runs(out, 4), &arguments![out, out.len(), value]);
}

/// Blocks for all of `buffer`, if each thread takes `runs` vectors.
pub(super) fn in_runs(buffer: &Buffer, runs: usize) -> Geometry {
    covering(buffer.len(), runs * vector(buffer.dtype()))
}

pub(super) fn random(plan: &mut Plan, kernel: &Random<'_>) {
    let Random { out, columns, key, first_index, index_stride, .. } = *kernel;
    let (normal, scale) = match kernel.distribution {
        Distribution::Normal(deviation) => (true, deviation),
        Distribution::Uniform(bound) => (false, bound),
    };
    let arguments =
        arguments![out, out.len(), columns, key, first_index, index_stride, normal, scale];
    plan.run(Module::Random(DType::F32), "draw", covering(out.len(), 1), &arguments);
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Mask {
    key: u64,
    first_index: u64,
    threshold: u32,
    scale: f32,
}

impl Mask {
    pub const KEEP_ALL: Self = Self { key: 0, first_index: 0, threshold: 0, scale: 1.0 };

    pub fn new(mask: kernel::Mask) -> Self {
        let kernel::Mask { key, first_index, .. } = mask;
        Self { key, first_index, threshold: mask.threshold(), scale: mask.scale() }
    }
}

pub(super) fn dropout(plan: &mut Plan, &Dropout { input, out, mask }: &Dropout<'_>) {
    let arguments = arguments![input, out, out.len(), Argument::of(Mask::new(mask))];
    plan.run(Module::Random(out.dtype()), "dropout", in_runs(out, 2), &arguments);
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Function {
    kind: u32,
    scale: f32,
    shift: f32,
}

fn function(function: kernel::Function) -> Argument {
    use kernel::Function::*;
    let plain = |kind| Function { kind, scale: 1.0, shift: 0.0 };
    Argument::of(match function {
        Affine { scale, shift } => Function { kind: 0, scale, shift },
        Relu => plain(1),
        Gelu => plain(2),
        GeluTanh => plain(3),
        Silu => plain(4),
        Tanh => plain(5),
        Exp => plain(6),
        Log => plain(7),
        Sqrt => plain(8),
        Sigmoid => plain(9),
    })
}

pub(super) fn map(plan: &mut Plan, kernel: &Map<'_>) {
    let Map { input, out, .. } = *kernel;
    let arguments = arguments![input, out, out.len(), function(kernel.function)];
    plan.run(Module::Map(out.dtype()), "map", in_runs(out, 1), &arguments);
}

pub(super) fn map_backward(plan: &mut Plan, kernel: &MapBackward<'_>) {
    let MapBackward { input, gradient, out, .. } = *kernel;
    let arguments = arguments![input, gradient, out, out.len(), function(kernel.function)];
    plan.run(Module::Map(out.dtype()), "map_backward", in_runs(out, 1), &arguments);
}

pub(super) fn binary(plan: &mut Plan, &Binary { operator, left, right, out }: &Binary<'_>) {
    let operator: u32 = match operator {
        Operator::Add => 0,
        Operator::Subtract => 1,
        Operator::Multiply => 2,
        Operator::Divide => 3,
    };
    let arguments = arguments![left, right, out, out.len(), operator];
    plan.run(Module::Elementwise(out.dtype()), "binary", in_runs(out, 1), &arguments);
}

pub(super) fn scale_rows(
    plan: &mut Plan,
    &ScaleRows { input, factors, width, out }: &ScaleRows<'_>,
) {
    let arguments = arguments![input, factors, out, out.len(), width];
    plan.run(Module::Elementwise(out.dtype()), "scale_rows", in_runs(out, 1), &arguments);
}

/// `narrow` is the `[rows, width]` buffer, and `wide` are those of twice that width.
fn gated(gating: Gating, narrow: &Buffer, wide: [&Buffer; 2], width: usize) -> (Module, Geometry) {
    let dtype = narrow.dtype();
    let whole = is_whole(dtype, &[narrow, wide[0], wide[1]].map(address), &[width]);
    (Module::SwiGlu(dtype, whole, gating), covering(narrow.len(), 2 * run_len(dtype, whole)))
}

pub(super) fn swiglu(
    plan: &mut Plan,
    &SwiGlu { gating, input, out, width, amax, .. }: &SwiGlu<'_>,
) {
    let (module, geometry) = gated(gating, out, [input; 2], width);
    plan.zero(amax);
    plan.run(module, "swiglu", geometry, &arguments![input, out, out.len(), width, amax]);
}

pub(super) fn swiglu_backward(plan: &mut Plan, kernel: &SwiGluBackward<'_>) {
    let SwiGluBackward { gating, input, gradient, out, width, amax, .. } = *kernel;
    let (module, geometry) = gated(gating, gradient, [input, out], width);
    plan.zero(amax);
    let arguments = arguments![input, gradient, out, gradient.len(), width, amax];
    plan.run(module, "swiglu_backward", geometry, &arguments);
}
