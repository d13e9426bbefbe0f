//! Launches of `softmax.cu`.

use paceline_device::kernel::{Softmax, SoftmaxBackward};
use paceline_device::{Buffer, Result};

use super::cuts::{THREADS, power_of_two};
use super::family::Module;
use super::plan::{Plan, address, covering, is_whole, vector};
use crate::gpu::Argument;

/// Vectors of a row that each thread takes, until a whole block shares the row.
const RUNS_PER_THREAD: usize = 2;

#[derive(Clone, Copy)]
#[repr(C)]
struct Shape {
    rows: usize,
    width: i32,
    lanes: i32,
    whole: bool,
}

/// Launches `function` on `buffers`, which all have that shape and one type.
fn on_rows(
    plan: &mut Plan,
    function: &str,
    [rows, width]: [usize; 2],
    buffers: &[&Buffer],
) -> Result<()> {
    if width == 0 {
        return Ok(());
    }
    let dtype = buffers[0].dtype();
    let addresses: Vec<_> = buffers.iter().copied().map(address).collect();
    let lanes = power_of_two(width.div_ceil(RUNS_PER_THREAD * vector(dtype)), THREADS);
    let shape = Shape {
        rows,
        width: plan.axis("the width", width)?,
        lanes: lanes as i32,
        whole: is_whole(dtype, &addresses, &[width]),
    };
    let arguments: Vec<_> =
        addresses.into_iter().map(Argument::of).chain([Argument::of(shape)]).collect();
    plan.run(Module::Softmax(dtype), function, covering(rows * lanes, 1), &arguments);
    Ok(())
}

pub(super) fn forward(plan: &mut Plan, &Softmax { shape, input, out }: &Softmax<'_>) -> Result<()> {
    on_rows(plan, "softmax", shape, &[input, out])
}

pub(super) fn backward(plan: &mut Plan, kernel: &SoftmaxBackward<'_>) -> Result<()> {
    on_rows(plan, "softmax_backward", kernel.shape, &[kernel.softmax, kernel.gradient, kernel.out])
}
