//! Checks that lists of actions do each piece of work once, in an order that can run.

use std::fmt::Write;

use crate::{Action, Error, Rank, Result, Stage, StageMap, Work};

/// How many micro-batches a stage has been through, for each of its three kinds of work.
#[derive(Clone, Copy, Default)]
struct Progress {
    forward: usize,
    input: usize,
    weight: usize,
}

impl Progress {
    /// Records `action`, or says why it cannot come next. Each kind of work has to take the
    /// micro-batches in order, because any of them may add to a gradient.
    fn advance(&mut self, action: Action) -> std::result::Result<(), &'static str> {
        let index = action.micro_batch.0;
        let step = |count: &mut usize, ready: usize, too_early| match index {
            _ if index < *count => Err("that work has been done already"),
            _ if index > *count => Err("an earlier micro-batch has to come first"),
            _ if index >= ready => Err(too_early),
            _ => {
                *count += 1;
                Ok(())
            }
        };
        if action.work == Work::Forward {
            return step(&mut self.forward, usize::MAX, "there is no such micro-batch");
        }
        if action.work != Work::BackwardWeight {
            step(&mut self.input, self.forward, "its forward has to come first")?;
        }
        if action.work != Work::BackwardInput {
            step(&mut self.weight, self.input, "its input gradient has to come first")?;
        }
        Ok(())
    }
}

/// Checks each rank's list by itself. Lists without any backward work are an evaluation.
pub(crate) fn check_complete(
    map: StageMap,
    micro_batches: usize,
    lists: &[Vec<Action>],
) -> Result<()> {
    if lists.len() != map.ranks() {
        return Err(Error::ListCount { given: lists.len(), ranks: map.ranks() });
    }
    let mut progress = vec![Progress::default(); map.stages()];
    for (rank, list) in (0..).map(Rank).zip(lists) {
        for &action in list {
            let outcome = if action.stage > map.last() || map.rank_of(action.stage) != rank {
                Err("the stage is not on that rank")
            } else if action.micro_batch.0 >= micro_batches {
                Err("there is no such micro-batch")
            } else {
                progress[action.stage.0].advance(action)
            };
            outcome.map_err(|reason| Error::Misplaced { rank, action, reason })?;
        }
    }
    let backwards = if progress.iter().any(|stage| stage.input > 0) { micro_batches } else { 0 };
    for (stage, done) in (0..).map(Stage).zip(progress) {
        let counts = [
            (Work::Forward, done.forward, micro_batches),
            (Work::Backward, done.input, backwards),
            (Work::BackwardWeight, done.weight, backwards),
        ];
        if let Some((work, count, _)) = counts.into_iter().find(|(_, count, due)| count < due) {
            return Err(Error::Missing(Action::new(work, stage, count)));
        }
    }
    Ok(())
}

/// The tick at which each action ends if transfers take no time and never block, with a whole
/// backward taking two ticks and all else one. Fails if the ranks would wait for each other.
pub(crate) fn ideal_ends(
    map: StageMap,
    micro_batches: usize,
    lists: &[Vec<Action>],
) -> Result<Vec<Vec<usize>>> {
    let stages = map.stages();
    let mut ready: Vec<Option<usize>> = vec![None; 2 * stages * micro_batches];
    let mut ends: Vec<Vec<usize>> =
        lists.iter().map(|list| Vec::with_capacity(list.len())).collect();
    let mut runnable: Vec<usize> = (0..lists.len()).collect();
    while let Some(rank) = runnable.pop() {
        while let Some(&action) = lists[rank].get(ends[rank].len()) {
            let Some(arrival) =
                action.input(stages).map_or(Some(0), |input| ready[input.index(stages)])
            else {
                break;
            };
            let start = arrival.max(ends[rank].last().copied().unwrap_or(0));
            let end = start + if action.work == Work::Backward { 2 } else { 1 };
            ends[rank].push(end);
            if let Some(output) = action.output(stages) {
                ready[output.index(stages)] = Some(end);
                runnable.push(map.rank_of(output.to).0);
            }
        }
    }
    let stuck = describe_stuck(lists, &ends);
    if stuck.is_empty() { Ok(ends) } else { Err(Error::Deadlock(stuck)) }
}

fn describe_stuck(lists: &[Vec<Action>], ends: &[Vec<usize>]) -> String {
    let mut text = String::new();
    for (rank, (list, done)) in lists.iter().zip(ends).enumerate() {
        if let Some(action) = list.get(done.len()) {
            let _ = write!(text, "\n  rank {rank} waits at its action {}, {action}", done.len());
        }
    }
    text
}
