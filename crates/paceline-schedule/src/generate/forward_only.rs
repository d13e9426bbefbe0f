//! Evaluation, on the stage map of any schedule. A micro-batch moves on by one stage at each tick,
//! and enters at a tick from which it never meets another on a rank.

use crate::stage_map::Placement;
use crate::{Action, Rank, StageMap, Work};

pub(crate) fn actions(map: StageMap, rank: Rank, micro_batches: usize) -> Vec<Action> {
    let entry = |index: usize| match map.placement() {
        Placement::RoundRobin => index / map.ranks() * map.stages() + index % map.ranks(),
        Placement::V => 2 * index,
    };
    let mut actions: Vec<Action> = map
        .stages_of(rank)
        .flat_map(|stage| {
            (0..micro_batches).map(move |index| Action::new(Work::Forward, stage, index))
        })
        .collect();
    actions.sort_by_key(|action| entry(action.micro_batch.0) + action.stage.0);
    actions
}
