//! The launch of `matmul.cu`, the general product.

use paceline_device::Address;
use paceline_device::kernel::{self, BatchedMatmul, Major, Matmul};

use super::cuts::THREADS;
use super::family::Module;
use super::plan::{Plan, address, type_of};
use crate::gpu::{Argument, Geometry, arguments};

/// The side of a block's square of the output.
const TILE: usize = 64;

#[derive(Clone, Copy)]
#[repr(C)]
struct Operand {
    buffer: Address,
    scale: Address,
    outer: usize,
    stride: usize,
    dtype: u32,
    inner_major: bool,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Output {
    buffer: Address,
    bias: Address,
    addend: Address,
    stride: usize,
    dtype: u32,
}

fn operand(operand: kernel::Operand<'_>, outer: usize) -> Argument {
    Argument::of(Operand {
        buffer: operand.buffer.address(),
        scale: address(operand.scale),
        outer,
        stride: operand.stride,
        dtype: type_of(operand.buffer),
        inner_major: operand.major == Major::Inner,
    })
}

pub(super) fn matmul(plan: &mut Plan, kernel: &Matmul<'_>) {
    let [m, n, k] = kernel.shape;
    let output = Argument::of(Output {
        buffer: kernel.out.address(),
        bias: address(kernel.bias),
        addend: address(kernel.addend),
        stride: kernel.out_stride,
        dtype: type_of(kernel.out),
    });
    let arguments = arguments![operand(kernel.left, m), operand(kernel.right, n), k, output];
    let geometry = Geometry::new(m.div_ceil(TILE) * n.div_ceil(TILE), THREADS);
    plan.run(Module::Matmul, "matmul", geometry, &arguments);
}

/// A launch for each product.
pub(super) fn batched(plan: &mut Plan, kernel: &BatchedMatmul<'_>) {
    if !kernel.out.is_empty() {
        (0..kernel.batch)
            .for_each(|index| kernel.with_product(index, |product| matmul(plan, product)));
    }
}
