//! Launches of `gather.cu`.

use paceline_device::kernel::{Gather, GatherBackward};

use super::cuts::power_of_two;
use super::family::Module;
use super::plan::{Plan, covering};
use crate::gpu::{Argument, arguments};

const WARP: usize = 32;

/// About as many threads as a large card runs at once.
const BUSY_THREADS: usize = 1 << 17;

/// Each share reads all of its column's indices, so more shares than this gain little.
const MOST_SHARES: usize = 32;

pub(super) fn forward(plan: &mut Plan, &Gather { shape, input, indices, out }: &Gather<'_>) {
    let arguments = arguments![input, indices, out, Argument::of(shape)];
    plan.run(Module::Gather(out.dtype()), "gather", covering(out.len(), 1), &arguments);
}

pub(super) fn backward(plan: &mut Plan, kernel: &GatherBackward<'_>) {
    let GatherBackward { shape, gradient, indices, out } = *kernel;
    plan.zero(out);
    if gradient.is_empty() {
        return;
    }
    let columns = (shape.outer * shape.inner).next_multiple_of(WARP);
    let shares = power_of_two((BUSY_THREADS / columns).min(shape.picks), MOST_SHARES);
    let arguments = arguments![gradient, indices, out, Argument::of(shape), columns, shares as u32];
    let module = Module::Gather(gradient.dtype());
    plan.run(module, "gather_backward", covering(columns * shares, 1), &arguments);
}
