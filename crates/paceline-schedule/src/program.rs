//! A checked schedule with its transfers, ready to run.

use crate::{Action, Error, Instruction, Rank, Result, Schedule, StageMap};
use crate::{generate, order, validate};

/// The instructions of every rank for one step. A program that exists is complete and cannot hang.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    map: StageMap,
    micro_batches: usize,
    instructions: Vec<Vec<Instruction>>,
}

impl Program {
    /// A training step under `schedule`, whose own stage map `map` must be.
    ///
    /// # Errors
    /// If there are no micro-batches or absurdly many, or `map` does not suit the schedule.
    pub fn new(schedule: Schedule, map: StageMap, micro_batches: usize) -> Result<Self> {
        if schedule.stage_map(map.ranks(), map.stages_per_rank())? != map {
            return Err(Error::ForeignStageMap(schedule));
        }
        Self::generate(map, micro_batches, |rank| {
            generate::training(schedule, map, rank, micro_batches)
        })
    }

    /// A step of forwards alone, for evaluation.
    ///
    /// # Errors
    /// If there are no micro-batches or absurdly many.
    pub fn forward_only(map: StageMap, micro_batches: usize) -> Result<Self> {
        Self::generate(map, micro_batches, |rank| generate::forward_only(map, rank, micro_batches))
    }

    fn generate(
        map: StageMap,
        micro_batches: usize,
        actions: impl Fn(Rank) -> Vec<Action>,
    ) -> Result<Self> {
        map.check_micro_batches(micro_batches)?;
        let lists: Vec<_> = (0..map.ranks()).map(Rank).map(actions).collect();
        Self::from_actions(map, micro_batches, &lists)
    }

    /// Checks one list of actions for each rank, and adds the transfers between them.
    ///
    /// # Errors
    /// If work is missing, repeated, on the wrong rank or out of micro-batch order, or if the ranks
    /// would wait for each other.
    pub fn from_actions(
        map: StageMap,
        micro_batches: usize,
        lists: &[Vec<Action>],
    ) -> Result<Self> {
        map.check_micro_batches(micro_batches)?;
        validate::check_complete(map, micro_batches, lists)?;
        let ends = validate::ideal_ends(map, micro_batches, lists)?;
        Ok(Self { map, micro_batches, instructions: order::add_transfers(map, lists, &ends) })
    }

    /// Which rank runs which stage.
    pub fn stage_map(&self) -> StageMap {
        self.map
    }

    /// The number of micro-batches in the step.
    pub fn micro_batches(&self) -> usize {
        self.micro_batches
    }

    /// What `rank` does, in order. A rank past the end does nothing.
    pub fn instructions(&self, rank: Rank) -> &[Instruction] {
        self.instructions.get(rank.0).map_or(&[], Vec::as_slice)
    }

    /// What `rank` computes, in order.
    pub fn actions(&self, rank: Rank) -> impl Iterator<Item = Action> + '_ {
        self.instructions(rank).iter().filter_map(|instruction| match instruction {
            Instruction::Compute(action) => Some(*action),
            _ => None,
        })
    }

    /// Whether the step has backward work.
    pub fn is_training(&self) -> bool {
        self.actions(Rank(0)).any(|action| action.work.finishes_micro_batch())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::UniformCosts;

    /// The usual hand-written order: receive, compute, send and wait.
    fn receive_compute_send(program: &Program, rank: Rank) -> Vec<Instruction> {
        let stages = program.map.stages();
        let around = |action: Action| {
            let (input, output) = (action.input(stages), action.output(stages));
            [
                input.map(Instruction::StartReceive),
                Some(Instruction::Compute(action)),
                output.map(Instruction::StartSend),
                output.map(Instruction::FinishSend),
            ]
        };
        program.actions(rank).flat_map(around).flatten().collect()
    }

    #[test]
    fn the_simulator_sees_the_hang_that_the_global_order_avoids() -> Result<()> {
        let ordered = Program::new(Schedule::OneFOneB, Schedule::OneFOneB.stage_map(2, 1)?, 4)?;
        let instructions = (0..2).map(|rank| receive_compute_send(&ordered, Rank(rank))).collect();
        let naive = Program { instructions, ..ordered };
        let error = naive.simulate(&UniformCosts::default()).unwrap_err().to_string();
        assert!(error.contains("rank 0 waits for the activations of micro-batch 1"), "{error}");
        assert!(error.contains("rank 1 waits for the gradients of micro-batch 0"), "{error}");
        Ok(())
    }
}
