//! Adds the transfers to lists of actions.
//!
//! A send blocks until it is received and carries no tag, so two ranks that disagree on the order
//! of their transfers hang. Here all transfers are put in one order, by the tick at which their
//! tensors are ready, and each rank starts its own in that order. The first unfinished transfer can
//! then always run: whatever its two ranks wait for before they start it comes earlier still.

use crate::{Action, Instruction, Rank, StageMap, Transfer};

/// A transfer's place in the global order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    tick: usize,
    /// Within a tick, transfers between stages 0-1, 2-3, ... go first. Neighbouring links share
    /// a rank, so in plain rank order each would wait for the one before it, along the whole
    /// pipeline.
    odd_link: bool,
    sender: Rank,
}

/// One rank's actions, each with the tick at which it ends.
fn timed<'a>(list: &'a [Action], ends: &'a [usize]) -> impl Iterator<Item = (Action, usize)> + 'a {
    list.iter().copied().zip(ends.iter().copied())
}

/// What `action`, ending at `tick`, sends to another rank.
fn send_of(map: StageMap, action: Action, tick: usize) -> Option<(Place, Transfer)> {
    let transfer = action.output(map.stages())?;
    let (sender, receiver) = (map.rank_of(transfer.from), map.rank_of(transfer.to));
    let odd_link = transfer.from.min(transfer.to).0 % 2 == 1;
    (sender != receiver).then_some((Place { tick, odd_link, sender }, transfer))
}

/// Each rank's instructions, given its actions and the ticks at which they end.
pub(crate) fn add_transfers(
    map: StageMap,
    lists: &[Vec<Action>],
    ends: &[Vec<usize>],
) -> Vec<Vec<Instruction>> {
    let mut receives = vec![Vec::new(); map.ranks()];
    for (list, ends) in lists.iter().zip(ends) {
        for (place, transfer) in
            timed(list, ends).filter_map(|(action, tick)| send_of(map, action, tick))
        {
            receives[map.rank_of(transfer.to).0].push((place, transfer));
        }
    }
    let ranks = lists.iter().zip(ends).zip(receives);
    ranks.map(|((list, ends), receives)| weave(map, timed(list, ends), receives)).collect()
}

/// A receive starts before the action during which its tensors become ready, and a send is finished
/// one action after it was started. So both overlap an action, and few buffers are in flight.
fn weave(
    map: StageMap,
    actions: impl Iterator<Item = (Action, usize)>,
    mut receives: Vec<(Place, Transfer)>,
) -> Vec<Instruction> {
    receives.sort_unstable_by_key(|&(place, _)| place);
    let mut receives = receives.into_iter().peekable();
    let mut instructions = Vec::new();
    let mut in_flight = None;
    for (action, tick) in actions {
        let send = send_of(map, action, tick);
        let is_due = |place: Place| send.map_or(place.tick <= tick, |(own, _)| place < own);
        while let Some((_, transfer)) = receives.next_if(|&(place, _)| is_due(place)) {
            instructions.push(Instruction::StartReceive(transfer));
        }
        instructions.push(Instruction::Compute(action));
        let started = send.map(|(_, transfer)| transfer);
        instructions.extend(started.map(Instruction::StartSend));
        instructions
            .extend(std::mem::replace(&mut in_flight, started).map(Instruction::FinishSend));
    }
    instructions.extend(in_flight.map(Instruction::FinishSend));
    instructions
}
