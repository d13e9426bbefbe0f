//! What NCCL takes of each card, beside the arena.

use paceline::internal::Communicator;
use paceline_schedule::Rank;
use serde::Serialize;

use crate::model::Architecture;
use crate::run_file::ParallelSettings;

/// The buffers of one NCCL communicator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct CommunicatorPlan {
    /// Its group of ranks.
    pub group: &'static str,
    /// What it takes on each of them.
    pub bytes: usize,
}

/// The groups that a step sends through.
pub(crate) fn communicators(
    parallel: &ParallelSettings,
    model: &Architecture,
) -> Vec<Communicator> {
    let has_two_ends = parallel.stage_map().is_ok_and(|map| map.rank_of(map.last()) != Rank(0));
    Communicator::all(parallel.layout(), model.tied && has_two_ends)
}

/// What they take on GPUs.
pub(super) fn planned(parallel: &ParallelSettings, model: &Architecture) -> Vec<CommunicatorPlan> {
    let plan = |Communicator { name, ranks, traffic, .. }| CommunicatorPlan {
        group: name,
        bytes: paceline_cuda::nccl::memory_bytes(ranks, traffic),
    };
    communicators(parallel, model).into_iter().map(plan).collect()
}
