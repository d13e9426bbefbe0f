//! Which rank runs which stage.

use crate::{Error, Rank, Result, Schedule, Stage};

/// The most forward passes in one step, over all stages. It keeps a typo in a run file from asking
/// for more memory than the machine has.
const MOST_FORWARDS: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Placement {
    /// Stage `s` is on rank `s % ranks`.
    RoundRobin,
    /// Down the ranks and back up, so that rank 0 has the first stage and the last.
    V,
}

/// Which rank runs which stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StageMap {
    ranks: usize,
    stages_per_rank: usize,
    placement: Placement,
}

impl Schedule {
    /// Assigns the stages of a pipeline to `ranks` ranks, as this schedule needs them.
    ///
    /// # Errors
    /// If there are no ranks, or the schedule cannot run with `stages_per_rank`.
    pub fn stage_map(self, ranks: usize, stages_per_rank: usize) -> Result<StageMap> {
        let (works, allowed) = match self {
            Self::Interleaved => (stages_per_rank >= 2, "2 or more"),
            Self::ZbV => (stages_per_rank == 2, "2"),
            Self::GPipe | Self::OneFOneB | Self::ZbH1 => {
                (stages_per_rank == 1, "1, or the schedule \"interleaved\" or \"zb-v\"")
            }
        };
        if !works {
            return Err(Error::StagesPerRank { schedule: self, given: stages_per_rank, allowed });
        }
        let placement = if self == Self::ZbV { Placement::V } else { Placement::RoundRobin };
        StageMap::new(ranks, stages_per_rank, placement)
    }
}

impl StageMap {
    pub(crate) fn new(ranks: usize, stages_per_rank: usize, placement: Placement) -> Result<Self> {
        if ranks == 0 {
            return Err(Error::Empty("rank"));
        }
        let map = Self { ranks, stages_per_rank, placement };
        map.check_micro_batches(1)?;
        Ok(map)
    }

    pub(crate) fn check_micro_batches(self, micro_batches: usize) -> Result<()> {
        let stages = self.ranks.saturating_mul(self.stages_per_rank);
        match stages.saturating_mul(micro_batches) {
            0 => Err(Error::Empty("micro-batch")),
            1..=MOST_FORWARDS => Ok(()),
            _ => Err(Error::TooLarge { stages, micro_batches, limit: MOST_FORWARDS }),
        }
    }

    pub(crate) fn placement(self) -> Placement {
        self.placement
    }

    /// The number of ranks along the pipeline.
    pub fn ranks(self) -> usize {
        self.ranks
    }

    /// The number of stages on each rank.
    pub fn stages_per_rank(self) -> usize {
        self.stages_per_rank
    }

    /// The number of stages on all ranks together.
    pub fn stages(self) -> usize {
        self.ranks * self.stages_per_rank
    }

    /// The stage that takes the batch.
    pub fn first(self) -> Stage {
        Stage(0)
    }

    /// The stage that makes the loss.
    pub fn last(self) -> Stage {
        Stage(self.stages() - 1)
    }

    /// The rank that runs `stage`.
    pub fn rank_of(self, stage: Stage) -> Rank {
        Rank(self.turn(self.slot_of(stage), stage.0 % self.ranks))
    }

    /// The position of `stage` among the stages of its rank.
    pub fn slot_of(self, stage: Stage) -> usize {
        stage.0 / self.ranks
    }

    /// The stages that `rank` runs, in the order of the model. A rank past the end has none.
    pub fn stages_of(self, rank: Rank) -> impl ExactSizeIterator<Item = Stage> + Clone {
        let slots = if rank.0 < self.ranks { self.stages_per_rank } else { 0 };
        (0..slots).map(move |slot| self.stage_at(rank, slot))
    }

    pub(crate) fn stage_at(self, rank: Rank, slot: usize) -> Stage {
        Stage(slot * self.ranks + self.turn(slot, rank.0))
    }

    /// Mirrors `position` in the slots that run back up the ranks.
    fn turn(self, slot: usize, position: usize) -> usize {
        match self.placement {
            Placement::V if slot % 2 == 1 => self.ranks - 1 - position,
            Placement::V | Placement::RoundRobin => position,
        }
    }
}
