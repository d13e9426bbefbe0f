//! Schedules, seen from outside the crate.

mod balance;
mod properties;
mod simulator;
mod validator;

use paceline_schedule::{Program, Schedule};
use proptest::test_runner::{Config, RngSeed};

fn program(
    schedule: Schedule,
    ranks: usize,
    stages_per_rank: usize,
    micro_batches: usize,
) -> Program {
    let map = schedule.stage_map(ranks, stages_per_rank).unwrap();
    Program::new(schedule, map, micro_batches).unwrap()
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() }
}
