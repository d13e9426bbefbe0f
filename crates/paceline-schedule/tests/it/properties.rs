use std::collections::HashSet;

use paceline_schedule::{Action, Costs, Instruction, Program, Rank, Schedule, Transfer, Work};
use proptest::prelude::*;

use crate::{program, seeded};

/// Costs that have nothing to do with those that the transfers were ordered by.
struct Uneven(Vec<f64>);

impl Costs for Uneven {
    fn compute(&self, action: Action) -> f64 {
        self.0
            [(7 * action.stage.0 + 3 * action.micro_batch.0 + action.work as usize) % self.0.len()]
    }

    fn transfer(&self, transfer: Transfer) -> f64 {
        self.0[(transfer.from.0 + transfer.micro_batch.0) % self.0.len()]
    }
}

fn assert_complete(program: &Program) {
    let map = program.stage_map();
    let all: Vec<usize> = (0..program.micro_batches()).collect();
    for rank in (0..map.ranks()).map(Rank) {
        for stage in map.stages_of(rank) {
            let order = |works: [Work; 2]| -> Vec<usize> {
                let own = program
                    .actions(rank)
                    .filter(|action| action.stage == stage && works.contains(&action.work));
                own.map(|action| action.micro_batch.0).collect()
            };
            let backwards = if program.is_training() { &all[..] } else { &[] };
            assert_eq!(order([Work::Forward; 2]), all);
            assert_eq!(order([Work::Backward, Work::BackwardInput]), backwards);
            assert_eq!(order([Work::Backward, Work::BackwardWeight]), backwards);
        }
    }
}

/// Runs the program under the harshest transport: starting a transfer blocks the whole rank until
/// its peer starts the same one. Also checks that no action runs before its input is there.
fn assert_runs_unbuffered(program: &Program) {
    let map = program.stage_map();
    let mut rest: Vec<&[Instruction]> =
        (0..map.ranks()).map(|rank| program.instructions(Rank(rank))).collect();
    let mut present: Vec<HashSet<Transfer>> = vec![HashSet::new(); map.ranks()];
    while rest.iter().any(|instructions| !instructions.is_empty()) {
        let mut moved = false;
        for rank in 0..map.ranks() {
            match rest[rank].first() {
                Some(&Instruction::Compute(action)) => {
                    assert!(
                        action.input(map.stages()).is_none_or(|input| present[rank].remove(&input))
                    );
                    present[rank].extend(action.output(map.stages()));
                }
                Some(&Instruction::StartSend(transfer)) => {
                    let peer = map.rank_of(transfer.to).0;
                    if rest[peer].first() != Some(&Instruction::StartReceive(transfer)) {
                        continue;
                    }
                    assert!(present[rank].contains(&transfer));
                    present[peer].insert(transfer);
                    rest[peer] = &rest[peer][1..];
                }
                Some(Instruction::FinishSend(transfer)) => assert!(present[rank].remove(transfer)),
                Some(Instruction::StartReceive(_)) | None => continue,
            }
            rest[rank] = &rest[rank][1..];
            moved = true;
        }
        assert!(moved, "deadlock");
    }
    assert!(present.iter().all(HashSet::is_empty), "tensors were left over");
}

fn memory_bound(schedule: Schedule, program: &Program, rank: usize) -> usize {
    let (map, micro_batches) = (program.stage_map(), program.micro_batches());
    let ranks = map.ranks();
    match schedule {
        Schedule::OneFOneB => ranks - rank,
        Schedule::Interleaved => {
            let round = micro_batches.div_ceil((micro_batches / ranks).max(1));
            (map.stages_per_rank() - 1) * round + 2 * (ranks - rank) - 1
        }
        Schedule::ZbH1 => ranks,
        Schedule::ZbV => 2 * ranks,
        _ => micro_batches,
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn every_schedule_is_complete_free_of_deadlock_and_within_its_memory_bound(
        ranks in 1usize..=16,
        stages_per_rank in 1usize..=4,
        micro_batches in 1usize..=40,
        costs in prop::collection::vec(0.0..5.0, 1..12),
    ) {
        let costs = Uneven(costs);
        for &schedule in Schedule::ALL {
            let Ok(map) = schedule.stage_map(ranks, stages_per_rank) else { continue };
            let training = program(schedule, ranks, stages_per_rank, micro_batches);
            let evaluation = Program::forward_only(map, micro_batches).unwrap();
            prop_assert!(training.is_training() && !evaluation.is_training());
            for program in [&training, &evaluation] {
                assert_complete(program);
                assert_runs_unbuffered(program);
                let timeline = program.simulate(&costs).unwrap();
                for rank in 0..ranks {
                    let bound = if program.is_training() { memory_bound(schedule, program, rank) } else { 1 };
                    prop_assert!(timeline.most_held(Rank(rank)) <= bound, "{schedule}, rank {rank}");
                }
            }
        }
    }
}
