//! What the simulator found.

use crate::{Action, Program, Rank, StageMap, Work};

/// When one action ran.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    /// The action.
    pub action: Action,
    /// When it began.
    pub start: f64,
    /// When it ended.
    pub end: f64,
}

/// When each action of a step ran, in the unit of the costs.
#[derive(Clone, Debug, PartialEq)]
pub struct Timeline {
    pub(crate) map: StageMap,
    is_training: bool,
    duration: f64,
    lanes: Vec<Vec<Span>>,
}

impl Timeline {
    pub(crate) fn new(program: &Program, lanes: Vec<Vec<Span>>) -> Self {
        let duration =
            lanes.iter().filter_map(|lane| lane.last()).map(|span| span.end).fold(0.0, f64::max);
        Self { map: program.stage_map(), is_training: program.is_training(), duration, lanes }
    }

    pub(crate) fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.map.ranks()).map(Rank)
    }

    /// The actions of `rank`, in order.
    pub fn spans(&self, rank: Rank) -> &[Span] {
        self.lanes.get(rank.0).map_or(&[], Vec::as_slice)
    }

    /// The time from the step's first action to the end of its last.
    pub fn duration(&self) -> f64 {
        self.duration
    }

    /// The time that `rank` spends computing.
    pub fn busy(&self, rank: Rank) -> f64 {
        self.spans(rank).iter().map(|span| span.end - span.start).sum()
    }

    /// The rest of the step's duration.
    pub fn idle(&self, rank: Rank) -> f64 {
        self.duration - self.busy(rank)
    }

    /// The idle share of all ranks' time, from 0 to 1.
    pub fn idle_share(&self) -> f64 {
        let idle: f64 = self.ranks().map(|rank| self.idle(rank)).sum();
        if self.duration > 0.0 { idle / (self.duration * self.lanes.len() as f64) } else { 0.0 }
    }

    /// Each time at which the number of stage activations on `rank` changes, with the new number.
    /// One is held from the start of a forward to the end of its weight gradients.
    pub fn held(&self, rank: Rank) -> Vec<(f64, usize)> {
        let mut held = 0;
        let mut changes = Vec::new();
        for span in self.spans(rank) {
            if span.action.work == Work::Forward {
                held += 1;
                changes.push((span.start, held));
            }
            if span.action.work.finishes_micro_batch() || !self.is_training {
                held -= 1;
                changes.push((span.end, held));
            }
        }
        changes
    }

    /// The most stage activations that `rank` holds at once.
    pub fn most_held(&self, rank: Rank) -> usize {
        self.held(rank).into_iter().map(|(_, held)| held).max().unwrap_or(0)
    }
}
