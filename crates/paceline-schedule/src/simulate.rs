//! Plays a program on paper.
//!
//! Each rank computes one action at a time, and beside that runs the transfers it has started, one
//! at a time and in order. A transfer runs only when it is next on both of its ranks, as with NCCL.

use std::collections::VecDeque;
use std::fmt::Write;

use crate::error::checked_cost;
use crate::{Action, Error, Instruction, Program, Rank, Result, Span, Timeline, Transfer, Work};

/// How long things take, in any one unit.
pub trait Costs {
    /// The time of `action` once its input is there.
    fn compute(&self, action: Action) -> f64;

    /// The time for which `transfer` occupies both of its ranks' links.
    fn transfer(&self, transfer: Transfer) -> f64;
}

/// The same costs for every stage and micro-batch. By default each of the three kinds of work
/// takes 1, so a whole backward takes 2, and transfers are free.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UniformCosts {
    /// One stage's forward on one micro-batch.
    pub forward: f64,
    /// Its input gradient.
    pub backward_input: f64,
    /// Its weight gradients.
    pub backward_weight: f64,
    /// A transfer in either direction.
    pub transfer: f64,
}

impl UniformCosts {
    /// Each of the three kinds of work takes `cost`, and transfers are free.
    pub fn each(cost: f64) -> Self {
        Self { forward: cost, backward_input: cost, backward_weight: cost, transfer: 0.0 }
    }
}

impl Default for UniformCosts {
    fn default() -> Self {
        Self::each(1.0)
    }
}

impl Costs for UniformCosts {
    fn compute(&self, action: Action) -> f64 {
        match action.work {
            Work::Forward => self.forward,
            Work::Backward => self.backward_input + self.backward_weight,
            Work::BackwardInput => self.backward_input,
            Work::BackwardWeight => self.backward_weight,
        }
    }

    fn transfer(&self, _: Transfer) -> f64 {
        self.transfer
    }
}

#[derive(Default)]
struct Lane {
    next: usize,
    clock: f64,
    /// When the last transfer of this rank ended.
    link_clock: f64,
    /// Transfers that have not run yet, each with the time at which it was started.
    started: VecDeque<(Transfer, f64)>,
    waits_for: Option<Transfer>,
    spans: Vec<Span>,
}

struct Simulation<'a> {
    program: &'a Program,
    costs: &'a dyn Costs,
    lanes: Vec<Lane>,
    /// When each transfer ended, by its index.
    arrivals: Vec<Option<f64>>,
    runnable: Vec<usize>,
}

impl Program {
    /// When each action runs if things take as long as `costs` says. Linear in the program's length.
    ///
    /// # Errors
    /// If a cost is negative or not finite.
    pub fn simulate(&self, costs: &dyn Costs) -> Result<Timeline> {
        let map = self.stage_map();
        let mut simulation = Simulation {
            program: self,
            costs,
            lanes: (0..map.ranks()).map(|_| Lane::default()).collect(),
            arrivals: vec![None; 2 * map.stages() * self.micro_batches()],
            runnable: (0..map.ranks()).collect(),
        };
        while let Some(rank) = simulation.runnable.pop() {
            simulation.run(rank)?;
        }
        simulation.finish()
    }
}

impl Simulation<'_> {
    /// Runs `rank` until it ends or has to wait for another.
    fn run(&mut self, rank: usize) -> Result<()> {
        while let Some(&instruction) =
            self.program.instructions(Rank(rank)).get(self.lanes[rank].next)
        {
            let Some(arrival) = self.arrival(rank, instruction) else {
                break;
            };
            let lane = &mut self.lanes[rank];
            lane.next += 1;
            match instruction {
                Instruction::Compute(action) => {
                    let start = arrival.max(lane.clock);
                    let end = start + checked_cost(self.costs.compute(action))?;
                    lane.spans.push(Span { action, start, end });
                    lane.clock = end;
                }
                Instruction::FinishSend(_) => lane.clock = lane.clock.max(arrival),
                Instruction::StartSend(transfer) | Instruction::StartReceive(transfer) => {
                    lane.started.push_back((transfer, lane.clock));
                    self.run_transfers(rank)?;
                }
            }
        }
        Ok(())
    }

    /// When whatever `instruction` waits for is over, or `None` if that is not known yet.
    fn arrival(&mut self, rank: usize, instruction: Instruction) -> Option<f64> {
        let map = self.program.stage_map();
        let awaited = match instruction {
            Instruction::Compute(action) => {
                action.input(map.stages()).filter(|input| map.rank_of(input.from).0 != rank)
            }
            Instruction::FinishSend(transfer) => Some(transfer),
            Instruction::StartSend(_) | Instruction::StartReceive(_) => None,
        };
        let arrival =
            awaited.map_or(Some(0.0), |transfer| self.arrivals[transfer.index(map.stages())]);
        self.lanes[rank].waits_for = awaited.filter(|_| arrival.is_none());
        arrival
    }

    /// Runs every transfer that the one just started on `rank` has made possible.
    fn run_transfers(&mut self, rank: usize) -> Result<()> {
        let map = self.program.stage_map();
        let mut candidates = vec![rank];
        while let Some(rank) = candidates.pop() {
            let Some(&(transfer, _)) = self.lanes[rank].started.front() else {
                continue;
            };
            let ranks = [transfer.from, transfer.to].map(|stage| map.rank_of(stage).0);
            let ready = ranks.map(|rank| {
                let lane = &self.lanes[rank];
                lane.started
                    .front()
                    .filter(|(next, _)| *next == transfer)
                    .map(|(_, at)| at.max(lane.link_clock))
            });
            let [Some(sender), Some(receiver)] = ready else {
                continue;
            };
            let end = sender.max(receiver) + checked_cost(self.costs.transfer(transfer))?;
            self.arrivals[transfer.index(map.stages())] = Some(end);
            for rank in ranks {
                self.lanes[rank].started.pop_front();
                self.lanes[rank].link_clock = end;
            }
            candidates.extend(ranks);
            self.runnable.extend(ranks);
        }
        Ok(())
    }

    fn finish(self) -> Result<Timeline> {
        let mut stuck = String::new();
        for (rank, lane) in self.lanes.iter().enumerate() {
            if let Some(transfer) = lane.waits_for {
                let _ = write!(stuck, "\n  rank {rank} waits for {transfer}");
            }
        }
        if !stuck.is_empty() {
            return Err(Error::Deadlock(stuck));
        }
        let lanes = self.lanes.into_iter().map(|lane| lane.spans).collect();
        Ok(Timeline::new(self.program, lanes))
    }
}
