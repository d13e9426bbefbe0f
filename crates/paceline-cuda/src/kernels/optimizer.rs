//! Launches of `optimizer.cu` and `compact.cu`.

use paceline_device::compact::GROUP;
use paceline_device::kernel::{self, AddRounded, Sgd, Sum, SumSquares};
use paceline_device::{Address, Buffer, DType, Result};

use super::cuts::{THREADS, square_parts};
use super::elementwise::in_runs;
use super::family::Module;
use super::plan::{Plan, address, covering};
use super::sum;
use crate::gpu::{Argument, Geometry, arguments};

pub(super) fn sum_squares(
    plan: &mut Plan,
    kernel: &SumSquares<'_>,
    workspace: &Buffer,
) -> Result<()> {
    let SumSquares { input, scale, out } = *kernel;
    let count = square_parts(input.len());
    let parts = &if count == 1 { out.clone() } else { workspace.slice(0..count)? };
    let arguments = arguments![input, parts, input.len(), scale];
    let function = format!("sum_squares_{}", input.dtype());
    plan.run(Module::Optimizer, &function, Geometry::new(count, THREADS), &arguments);
    if count > 1 {
        let shape = [1, count, 1];
        sum::at_once(plan, &Sum { input: parts, out, shape, scale: 1.0, accumulate: false });
    }
    Ok(())
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Update {
    master: Address,
    working: Address,
    gradient: Address,
    sum_squares: Address,
    len: usize,
    gradient_scale: f32,
    clip_norm: f32,
    weight_scale: f32,
    l2: f32,
    working_is_f16: bool,
}

fn update(update: &kernel::Update<'_>) -> Argument {
    Argument::of(Update {
        master: update.master.address(),
        working: address(update.working),
        gradient: update.gradient.address(),
        sum_squares: update.sum_squares.address(),
        len: update.master.len(),
        gradient_scale: update.gradient_scale,
        clip_norm: update.clip_norm,
        weight_scale: update.weight_scale,
        l2: update.l2,
        working_is_f16: update.working.is_some_and(|working| working.dtype() == DType::F16),
    })
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Adam {
    first: Address,
    second: Address,
    rates: [f32; 2],
    step_size: f32,
    root_correction: f32,
    epsilon: f32,
}

pub(super) fn adam(plan: &mut Plan, kernel: &kernel::Adam<'_>) {
    let adam = Adam {
        first: kernel.first.address(),
        second: kernel.second.address(),
        rates: kernel.rates,
        step_size: kernel.update.learning_rate / kernel.corrections[0],
        root_correction: kernel.corrections[1].sqrt(),
        epsilon: kernel.epsilon,
    };
    let arguments = [update(&kernel.update), Argument::of(adam)];
    plan.run(Module::Optimizer, "adam", in_runs(kernel.update.master, 1), &arguments);
}

pub(super) fn sgd(plan: &mut Plan, kernel: &Sgd<'_>) {
    let (velocity, momentum) = kernel.momentum.unzip();
    let rate = kernel.update.learning_rate;
    let arguments = arguments![update(&kernel.update), velocity, momentum.unwrap_or(0.0), rate];
    plan.run(Module::Optimizer, "sgd", in_runs(kernel.update.master, 1), &arguments);
}

pub(super) fn add_rounded(plan: &mut Plan, kernel: &AddRounded<'_>) {
    let AddRounded { input, out, accumulate, key } = *kernel;
    let arguments = arguments![input, out, out.len(), key, accumulate];
    plan.run(Module::Compact, &format!("add_{}", input.dtype()), in_runs(out, 2), &arguments);
}

#[derive(Clone, Copy)]
#[repr(C)]
struct CompactAdam {
    weights: Address,
    codes: Address,
    gradient: Address,
    sum_squares: Address,
    len: usize,
    key: u64,
    first_group: u64,
    gradient_scale: f32,
    clip_norm: f32,
    weight_scale: f32,
    l2: f32,
    rates: [f32; 2],
    step_size: f32,
    root_correction: f32,
    epsilon: f32,
}

pub(super) fn compact_adam(plan: &mut Plan, kernel: &kernel::CompactAdam<'_>) {
    let update = kernel.update;
    let job = CompactAdam {
        weights: update.master.address(),
        codes: kernel.codes.address(),
        gradient: update.gradient.address(),
        sum_squares: update.sum_squares.address(),
        len: update.master.len(),
        key: kernel.key,
        first_group: kernel.first_index / GROUP as u64,
        gradient_scale: update.gradient_scale,
        clip_norm: update.clip_norm,
        weight_scale: update.weight_scale,
        l2: update.l2,
        rates: kernel.rates,
        step_size: update.learning_rate / kernel.corrections[0],
        root_correction: kernel.corrections[1].sqrt(),
        epsilon: kernel.epsilon,
    };
    plan.run(Module::Compact, "adam", covering(job.len, GROUP), &[Argument::of(job)]);
}
