//! Launches of `grouped.cu`.

use paceline_device::kernel::{
    self, GroupedGradient, GroupedMatmul, GroupedRows, Major, Stack, WeightedSwiGlu,
    WeightedSwiGluBackward,
};
use paceline_device::{Address, Buffer, Result};

use super::cuts::THREADS;
use super::family::Module;
use super::plan::{Plan, address, covering, is_whole, type_of};
use crate::gpu::{Argument, Geometry, arguments};

/// The side of a block's square.
const TILE: usize = 128;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Groups {
    offsets: Address,
    experts: u32,
    rows: u32,
}

impl From<kernel::Groups<'_>> for Groups {
    fn from(groups: kernel::Groups<'_>) -> Self {
        let (experts, rows) = (groups.experts() as u32, groups.rows as u32);
        Self { offsets: groups.offsets.address(), experts, rows }
    }
}

/// The most tiles of `height` rows that the groups can be cut into.
pub(crate) fn most_tiles(groups: kernel::Groups<'_>, height: usize) -> usize {
    groups.rows.min(groups.rows / height + groups.experts())
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Operand {
    buffer: Address,
    tokens: Address,
    scale: Address,
    stride: usize,
    step: usize,
    height: usize,
    kind: u32,
    whole: bool,
}

/// Rows of `columns`, in matrices that are `step` apart.
fn operand(rows: GroupedRows<'_>, columns: usize, step: usize) -> Argument {
    let GroupedRows { buffer, stride, tokens, scale } = rows;
    let is_aligned = is_whole(buffer.dtype(), &[buffer.address()], &[stride, columns, step]);
    Argument::of(Operand {
        buffer: buffer.address(),
        tokens: address(tokens),
        scale: address(scale),
        stride,
        step,
        height: rows.height(),
        kind: type_of(buffer),
        whole: is_aligned && scale.is_none() && !buffer.is_empty(),
    })
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Product {
    groups: Groups,
    out: Address,
    n: i32,
    other: i32,
    kind: u32,
    accumulate: bool,
}

impl Product {
    fn argument(
        plan: &Plan,
        groups: kernel::Groups<'_>,
        [n, other]: [usize; 2],
        (out, accumulate): (&Buffer, bool),
    ) -> Result<Argument> {
        let (n, other) = (plan.axis("a width", n)?, plan.axis("a width", other)?);
        let (groups, kind) = (groups.into(), type_of(out));
        Ok(Argument::of(Self { groups, out: out.address(), n, other, kind, accumulate }))
    }
}

pub(super) fn product(plan: &mut Plan, kernel: &GroupedMatmul<'_>) -> Result<()> {
    let GroupedMatmul { groups, shape: [n, k], left, right: Stack { first, step }, out, .. } =
        *kernel;
    let kernel::Operand { buffer, major, stride, scale } = first;
    let arguments = [
        Product::argument(plan, groups, [n, k], (out, kernel.accumulate))?,
        operand(left, k, 0),
        operand(
            GroupedRows { buffer, stride, tokens: None, scale },
            kernel.stored_shape()[1],
            step,
        ),
    ];
    let function = if major == Major::Inner { "product_inner" } else { "product_outer" };
    let geometry = Geometry::new(most_tiles(groups, TILE) * n.div_ceil(TILE), THREADS);
    plan.run(Module::Grouped(out.dtype()), function, geometry, &arguments);
    Ok(())
}

pub(super) fn gradient(plan: &mut Plan, kernel: &GroupedGradient<'_>) -> Result<()> {
    let GroupedGradient { groups, shape: [m, n], left, right, out, accumulate } = *kernel;
    let product = Product::argument(plan, groups, [n, m], (out, accumulate))?;
    let grid = [m.div_ceil(TILE) * n.div_ceil(TILE), groups.experts(), 1];
    let geometry = Geometry { grid, ..Geometry::new(0, THREADS) };
    let arguments = [product, operand(left, m, 0), operand(right, n, 0)];
    plan.run(Module::Grouped(left.buffer.dtype()), "gradient", geometry, &arguments);
    Ok(())
}

#[derive(Clone, Copy)]
#[repr(C)]
struct GatesAndUps {
    groups: Groups,
    gate_up: Address,
    weights: Address,
    width: i32,
    whole: bool,
}

/// With a warp for each row. `others` are the further buffers of the rows' type.
fn by_row(
    plan: &Plan,
    kernel::GatesAndUps { groups, width, gate_up, weights }: kernel::GatesAndUps<'_>,
    others: [&Buffer; 2],
) -> Result<(Module, Geometry, Argument)> {
    let inputs = GatesAndUps {
        groups: groups.into(),
        gate_up: gate_up.address(),
        weights: weights.address(),
        width: plan.axis("the width", width)?,
        whole: is_whole(gate_up.dtype(), &[gate_up, others[0], others[1]].map(address), &[width]),
    };
    Ok((Module::Grouped(gate_up.dtype()), covering(groups.rows * 32, 1), Argument::of(inputs)))
}

pub(super) fn swiglu(
    plan: &mut Plan,
    &WeightedSwiGlu { inputs, out, amax }: &WeightedSwiGlu<'_>,
) -> Result<()> {
    let (module, geometry, inputs) = by_row(plan, inputs, [out; 2])?;
    plan.zero(amax);
    plan.run(module, "swiglu", geometry, &arguments![inputs, out, amax]);
    Ok(())
}

pub(super) fn swiglu_backward(plan: &mut Plan, kernel: &WeightedSwiGluBackward<'_>) -> Result<()> {
    let WeightedSwiGluBackward { inputs, gradient, out } = *kernel;
    let (module, geometry, inputs) = by_row(plan, inputs, [gradient, out.gate_up])?;
    plan.zero(out.amax);
    let arguments = arguments![inputs, gradient, out.gate_up, out.weights, out.amax];
    plan.run(module, "swiglu_backward", geometry, &arguments);
    Ok(())
}
