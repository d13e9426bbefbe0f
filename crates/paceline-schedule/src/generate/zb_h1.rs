//! ZB-H1 (Qi et al., 2024): 1F1B in which rank `r` lets `r` weight gradients wait, and spends the
//! end of the step on them. No rank then holds more than rank 0 does under 1F1B.

use super::{one_f_one_b, sweep};
use crate::{Action, Rank, StageMap, Work};

pub(super) fn actions(map: StageMap, rank: Rank, micro_batches: usize) -> Vec<Action> {
    let mut weights = sweep(Work::BackwardWeight, map, rank, micro_batches);
    let mut actions = Vec::with_capacity(3 * micro_batches);
    for action in one_f_one_b::actions(map, rank, micro_batches) {
        if action.work == Work::Forward {
            actions.push(action);
            continue;
        }
        actions.push(Action { work: Work::BackwardInput, ..action });
        if action.micro_batch.0 >= rank.0 {
            actions.extend(weights.next());
        }
    }
    actions.extend(weights);
    actions
}
