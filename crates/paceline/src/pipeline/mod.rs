//! Models that are cut into stages along their depth.
//!
//! [`Pipe`] spreads a [`Sequential`](crate::nn::Sequential) over the devices of one process, and is
//! used as the model was. [`Pipeline`] is one rank of many, and runs a whole step under any
//! [`Schedule`]. No schedule, cut or recomputation changes a bit of the result.

mod balance;
mod batch;
pub(crate) mod boundary;
pub(crate) mod executor;
mod links;
mod pipe;
mod step;

pub use balance::{balance_by_size, balance_by_time};
use executor::execute;
use paceline_schedule::MicroBatch;
pub use paceline_schedule::{Error as ScheduleError, Rank, Schedule, Stage, StageMap};
pub use pipe::Pipe;
pub use step::Pipeline;

use crate::{Error, Result, Tensor};

/// For which micro-batches a stage keeps only its inputs, and computes the rest again in backward.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recompute {
    /// For all of them: the least memory.
    Always,
    /// For all but the last, which costs the memory of one micro-batch and spares its replay.
    ExceptLast,
    /// For none: the least work.
    Never,
}

impl Recompute {
    /// Whether it applies to the micro-batch with this index, in a step of `micro_batches`.
    pub fn applies(self, micro_batch: usize, micro_batches: usize) -> bool {
        match self {
            Self::Always => true,
            Self::ExceptLast => micro_batch + 1 < micro_batches,
            Self::Never => false,
        }
    }

    fn run(
        self,
        micro_batch: MicroBatch,
        micro_batches: usize,
        stage: impl FnOnce() -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        if self.applies(micro_batch.0, micro_batches) { crate::recompute(stage) } else { stage() }
    }
}

fn refused(error: ScheduleError) -> Error {
    Error::invalid("pipeline", error)
}
