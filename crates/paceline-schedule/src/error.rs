//! Why a schedule or a balance was refused.

use std::str::FromStr;

use crate::{Action, Rank, Schedule};

/// The result of anything in this crate that can be refused.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a schedule or a balance was refused.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum Error {
    #[error("unknown schedule \"{0}\"; use one of {names}", names = Schedule::ALL.iter().map(|it| it.name()).collect::<Vec<_>>().join(", "))]
    UnknownSchedule(String),
    #[error("a pipeline needs at least one {0}")]
    Empty(&'static str),
    #[error("schedule \"{schedule}\" cannot run with stages_per_rank = {given}; use {allowed}")]
    StagesPerRank { schedule: Schedule, given: usize, allowed: &'static str },
    #[error(
        "schedule \"{0}\" was given the stage map of another schedule; make it with Schedule::stage_map"
    )]
    ForeignStageMap(Schedule),
    #[error(
        "{stages} stages with {micro_batches} micro-batches are more than the {limit} forward passes that one step can hold; use fewer stages or larger micro-batches"
    )]
    TooLarge { stages: usize, micro_batches: usize, limit: usize },
    #[error("{given} lists of actions were given for {ranks} ranks")]
    ListCount { given: usize, ranks: usize },
    #[error("rank {rank} cannot run {action}: {reason}")]
    Misplaced { rank: Rank, action: Action, reason: &'static str },
    #[error("the schedule never runs {0}")]
    Missing(Action),
    #[error("the schedule would hang:{0}")]
    Deadlock(String),
    #[error(
        "{stages} stages are more than the {parts} parts there are to place{detail}; use at most {parts} stages"
    )]
    TooManyStages { stages: usize, parts: usize, detail: String },
    #[error(
        "balance has {given} entries, but there are {stages} stages; give one count for each stage"
    )]
    BalanceLength { given: usize, stages: usize },
    #[error("balance adds up to {sum} layers, but the model has {layers}")]
    BalanceSum { sum: usize, layers: usize },
    #[error(
        "balance leaves stage {0} with nothing to run; only the first and the last stage, which hold the embedding and the head, can have 0 layers"
    )]
    EmptyStage(usize),
    #[error("a cost must be finite and not negative, but is {0}")]
    Cost(f64),
}

// Not in `schedule.rs`, which the errors import.
impl FromStr for Schedule {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|schedule| schedule.name() == name)
            .ok_or_else(|| Error::UnknownSchedule(name.to_owned()))
    }
}

/// Returns `cost` if it can be a duration or a size.
pub(crate) fn checked_cost(cost: f64) -> Result<f64> {
    if cost.is_finite() && cost >= 0.0 { Ok(cost) } else { Err(Error::Cost(cost)) }
}
