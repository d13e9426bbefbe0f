//! Interleaved 1F1B (Narayanan et al., 2021).
//!
//! Micro-batches travel in rounds, and a rank takes a whole round through one of its stages before
//! it turns to the next. A round must be as long as there are ranks to keep them all busy, so a
//! remainder is shared out among the rounds instead of making a short one.

use std::ops::Range;

use super::alternate;
use crate::{Action, Rank, StageMap, Work};

pub(super) fn actions(map: StageMap, rank: Rank, micro_batches: usize) -> Vec<Action> {
    let rounds = rounds(map.ranks(), micro_batches);
    let slots = map.stages_per_rank();
    let pass = |work| {
        rounds.iter().flat_map(move |round| {
            (0..slots).flat_map(move |turn| {
                let slot = if work == Work::Forward { turn } else { slots - 1 - turn };
                round.clone().map(move |index| Action::new(work, map.stage_at(rank, slot), index))
            })
        })
    };
    let longest = micro_batches.div_ceil(rounds.len());
    let warm_up = (slots - 1) * longest + 2 * (map.ranks() - 1 - rank.0);
    alternate(pass(Work::Forward), pass(Work::Backward), warm_up)
}

/// The micro-batches of each round, the longer rounds first.
fn rounds(ranks: usize, micro_batches: usize) -> Vec<Range<usize>> {
    let count = (micro_batches / ranks).max(1);
    let start = |round: usize| round * (micro_batches / count) + round.min(micro_batches % count);
    (0..count).map(|round| start(round)..start(round + 1)).collect()
}
