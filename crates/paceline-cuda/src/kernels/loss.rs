//! Launches of `loss.cu`.

use paceline_device::kernel::{self, CrossEntropy, LogitSummary};
use paceline_device::{Address, Result};

use super::cuts::{VECTOR_BYTES, power_of_two};
use super::family::Module;
use super::plan::{Plan, address, is_whole, vector};
use crate::gpu::{Argument, Geometry, arguments};

/// With at most this many runs for each thread, an H100's shared memory keeps the rows of 1,024
/// threads: one row of a large vocabulary, or two of a small one, which then overlap their passes.
const RUNS_PER_THREAD: usize = 14;

/// Shared memory that is left for the kernel's reductions.
const REDUCTION_BYTES: usize = 1024;

#[derive(Clone, Copy)]
#[repr(C)]
struct Logits {
    buffer: Address,
    targets: Address,
    first_class: usize,
    classes: i32,
    stride: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Loss {
    summaries: Address,
    losses: Address,
    ranks: i32,
    kept: i32,
    gradient_scale: f32,
    gradient: bool,
}

/// A block for each row of logits.
struct Blocks {
    module: Module,
    threads: usize,
    /// Vectors that each thread reads.
    runs: usize,
    logits: Argument,
}

impl Blocks {
    fn new(plan: &Plan, logits: &kernel::Logits<'_>) -> Result<Self> {
        let kernel::Logits { buffer, targets, classes, stride, first_class } = *logits;
        let (dtype, vectors) = (buffer.dtype(), classes.div_ceil(vector(buffer.dtype())));
        let threads = power_of_two(vectors.div_ceil(RUNS_PER_THREAD), 1024).max(32);
        Ok(Self {
            module: Module::Loss(dtype, is_whole(dtype, &[buffer.address()], &[stride])),
            threads,
            runs: vectors.div_ceil(threads),
            logits: Argument::of(Logits {
                buffer: buffer.address(),
                targets: targets.address(),
                first_class,
                classes: plan.axis("the number of classes", classes)?,
                stride: plan.axis("a row's stride", stride)?,
            }),
        })
    }
}

pub(super) fn logit_summary(plan: &mut Plan, kernel: &LogitSummary<'_>) -> Result<()> {
    let Blocks { module, threads, logits, .. } = Blocks::new(plan, &kernel.logits)?;
    let geometry = Geometry::new(kernel.logits.rows(), threads);
    plan.run(module, "logit_summary", geometry, &arguments![logits, kernel.out]);
    Ok(())
}

pub(super) fn cross_entropy(
    plan: &mut Plan,
    kernel: &CrossEntropy<'_>,
    shared_bytes_limit: usize,
) -> Result<()> {
    let CrossEntropy { summaries, losses, gradient_scale, .. } = *kernel;
    let Blocks { module, threads, runs, logits } = Blocks::new(plan, &kernel.logits)?;
    let (rows, run_bytes) = (kernel.logits.rows(), threads * VECTOR_BYTES);
    let room = shared_bytes_limit.saturating_sub(REDUCTION_BYTES) / run_bytes;
    let reads_twice = summaries.is_none() && gradient_scale.is_some();
    let kept = if reads_twice { runs.min(room) } else { 0 };
    let ranks = summaries.and_then(|all| all.len().checked_div(3 * rows)).unwrap_or(0);
    let loss = Loss {
        summaries: address(summaries),
        losses: losses.address(),
        ranks: plan.axis("the number of ranks", ranks)?,
        kept: kept as i32,
        gradient_scale: gradient_scale.unwrap_or(0.0),
        gradient: gradient_scale.is_some(),
    };
    let geometry = Geometry { shared_bytes: kept * run_bytes, ..Geometry::new(rows, threads) };
    plan.run(module, "cross_entropy", geometry, &[logits, Argument::of(loss)]);
    Ok(())
}
