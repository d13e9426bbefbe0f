//! Launches of `sum.cu`, which is also the second stage of other kernels' sums.

use paceline_device::kernel::Sum;
use paceline_device::{Address, Buffer, Result};

use super::cuts::{SumCut, THREADS, power_of_two};
use super::family::Module;
use super::plan::{Plan, covering, is_whole, run_len, type_of};
use crate::gpu::{Argument, arguments};

#[derive(Clone, Copy)]
#[repr(C)]
struct Cut {
    shape: [usize; 3],
    splits: usize,
    depth: u32,
    lanes: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Output {
    buffer: Address,
    dtype: u32,
    scale: f32,
    accumulate: bool,
}

pub(super) fn sum(plan: &mut Plan, kernel: &Sum<'_>, workspace: &Buffer) -> Result<()> {
    let SumCut { splits, partials, .. } = SumCut::new(kernel.shape);
    if partials == 0 {
        at_once(plan, kernel);
        return Ok(());
    }
    let ([outer, _, inner], parts) = (kernel.shape, &workspace.slice(0..partials)?);
    stage(plan, &Sum { out: parts, scale: 1.0, accumulate: false, ..*kernel }, splits);
    at_once(plan, &Sum { input: parts, shape: [outer, splits, inner], ..*kernel });
    Ok(())
}

/// The whole sum in one launch, without a workspace.
pub(super) fn at_once(plan: &mut Plan, kernel: &Sum<'_>) {
    stage(plan, kernel, 1);
}

fn stage(plan: &mut Plan, &Sum { input, out, shape, scale, accumulate }: &Sum<'_>, splits: usize) {
    let ([outer, _, inner], dtype) = (shape, input.dtype());
    let whole = is_whole(dtype, &[input.address()], &[inner]);
    let (depth, runs) = (SumCut::new(shape).depth, inner / run_len(dtype, whole));
    let lanes = power_of_two(runs, THREADS / depth);
    let threads = outer * runs.next_multiple_of(lanes) * splits * depth;
    let cut = Cut { shape, splits, depth: depth as u32, lanes: lanes as u32 };
    let output = Output { buffer: out.address(), dtype: type_of(out), scale, accumulate };
    let arguments = arguments![input, Argument::of(cut), Argument::of(output)];
    plan.run(Module::Sum(dtype, whole), "sum", covering(threads, 1), &arguments);
}
