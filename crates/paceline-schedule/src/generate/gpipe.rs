//! GPipe (Huang et al., 2019). The backwards run from the first micro-batch, not from the last, so
//! that weight gradients add up in the same order as under every other schedule.

use super::sweep;
use crate::{Action, Rank, StageMap, Work};

pub(super) fn actions(map: StageMap, rank: Rank, micro_batches: usize) -> Vec<Action> {
    [Work::Forward, Work::Backward]
        .into_iter()
        .flat_map(|work| sweep(work, map, rank, micro_batches))
        .collect()
}
