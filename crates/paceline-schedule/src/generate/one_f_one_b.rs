//! 1F1B (Narayanan et al., 2021): a rank runs ahead by one forward for each rank after it.

use super::{alternate, sweep};
use crate::{Action, Rank, StageMap, Work};

pub(super) fn actions(map: StageMap, rank: Rank, micro_batches: usize) -> Vec<Action> {
    let pass = |work| sweep(work, map, rank, micro_batches);
    alternate(pass(Work::Forward), pass(Work::Backward), map.ranks() - 1 - rank.0)
}
