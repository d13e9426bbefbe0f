//! The schedules, one to a file. Each gives one rank's actions for any number of micro-batches.

mod forward_only;
mod gpipe;
mod interleaved;
mod one_f_one_b;
mod zb_h1;
mod zb_v;

pub(crate) use forward_only::actions as forward_only;

use crate::{Action, Rank, Schedule, StageMap, Work};

/// The actions of `rank` in one training step.
pub(crate) fn training(
    schedule: Schedule,
    map: StageMap,
    rank: Rank,
    micro_batches: usize,
) -> Vec<Action> {
    let generator = match schedule {
        Schedule::GPipe => gpipe::actions,
        Schedule::OneFOneB => one_f_one_b::actions,
        Schedule::Interleaved => interleaved::actions,
        Schedule::ZbH1 => zb_h1::actions,
        Schedule::ZbV => zb_v::actions,
    };
    generator(map, rank, micro_batches)
}

/// Runs `warm_up` forwards, then a forward and a backward in turn, then the remaining backwards.
fn alternate(
    mut forwards: impl Iterator<Item = Action>,
    backwards: impl Iterator<Item = Action>,
    warm_up: usize,
) -> Vec<Action> {
    let mut actions: Vec<Action> = forwards.by_ref().take(warm_up).collect();
    for backward in backwards {
        actions.extend(forwards.next());
        actions.push(backward);
    }
    actions
}

/// `work` on each micro-batch in turn, for a rank with one stage.
fn sweep(
    work: Work,
    map: StageMap,
    rank: Rank,
    micro_batches: usize,
) -> impl Iterator<Item = Action> {
    (0..micro_batches).map(move |micro_batch| Action::new(work, map.stage_at(rank, 0), micro_batch))
}
