//! The ways to spare memory beyond a layout, in the order in which a search resorts to them.

use super::Search;
use crate::Result;
use crate::plan::Plan;
use crate::run_file::Offload::{Activations, Gradients, Optimizer, Weights};
use crate::run_file::{FrozenWeights, Offload, Run, Shard, State};

/// Each moves more bytes than the one before, and leaves more room for activations.
const OFFLOADS: [&[Offload]; 3] =
    [&[Optimizer], &[Optimizer, Gradients, Weights], &[Optimizer, Gradients, Weights, Activations]];
/// Sharded weights must promise this much less time, since their collectives slow the kernels.
const SHARDING_MARGIN: f64 = 1.05;

impl Search<'_> {
    /// Up to `count` plans with the run's own `[memory]`, with sharded weights and without.
    pub fn fastest_as_stated(&self, count: usize) -> Result<Vec<Plan>> {
        self.fastest_of(vec![self.run.clone()], count)
    }

    /// The same with another `memory.offload`, which changes no result.
    pub fn fastest_offloaded(&self, count: usize) -> Result<Vec<Plan>> {
        self.fastest_of(self.offloaded(self.run), count)
    }

    /// The same with compact state or quantized frozen weights, which change the arithmetic. It takes
    /// the mildest change that fits, and offloads only if it must.
    pub fn fastest_rounded(&self, count: usize) -> Result<Vec<Plan>> {
        for run in self.rounded() {
            for runs in [vec![run.clone()], self.offloaded(&run)] {
                let plans = self.fastest_of(runs, count)?;
                if !plans.is_empty() {
                    return Ok(plans);
                }
            }
        }
        Ok(Vec::new())
    }

    fn offloaded(&self, run: &Run) -> Vec<Run> {
        let is_open = !(self.keeps)("memory.offload") && !self.machine.is_one_memory(run);
        let with = |offload: &[Offload]| {
            let mut run = run.clone();
            run.memory.offload = offload.to_vec();
            run
        };
        OFFLOADS.into_iter().filter(|it| is_open && **it != run.memory.offload).map(with).collect()
    }

    /// Each adds a change to the one before it.
    fn rounded(&self) -> Vec<Run> {
        let (mut run, mut all) = (self.run.clone(), Vec::new());
        let (trained, parameters) = (self.config.trained_parameters(), self.config.parameters());
        if run.freezes() && !(self.keeps)("memory.frozen_weights") {
            let formats = [FrozenWeights::Auto, FrozenWeights::Fp8, FrozenWeights::Nf4];
            for format in
                formats.into_iter().skip_while(|it| *it != self.run.memory.frozen_weights).skip(1)
            {
                run.memory.frozen_weights = format;
                all.push(run.clone());
            }
        }
        // Beside a frozen model, adapters are too small to matter.
        let matters = run.memory.state == State::F32 && 20 * trained > parameters;
        run.memory.state = State::Compact;
        if matters && !(self.keeps)("memory.state") && run.settle_memory().is_ok() {
            all.push(run);
        }
        all
    }

    fn fastest_of(&self, runs: Vec<Run>, count: usize) -> Result<Vec<Plan>> {
        let mut plans = Vec::new();
        for mut run in runs.into_iter().filter(|run| self.may_hold(run)) {
            let is_open = !(self.keeps)("parallel.shard") && self.ranks > 1;
            let shards = if is_open {
                vec![Shard::Optimizer, Shard::Weights]
            } else {
                vec![run.parallel.shard]
            };
            for shard in shards {
                run.parallel.shard = shard;
                let found = Search::new(&run, self.config, (self.ranks, self.machine), self.keeps)
                    .fastest(count)?;
                let is_new = |plan: &Plan| {
                    !is_open || shard == Shard::Optimizer || plan.setting.parallel.shards_weights()
                };
                plans.extend(found.into_iter().filter(is_new));
            }
        }
        let is_sharded = |plan: &Plan| plan.setting.parallel.shards_weights();
        let cost =
            |plan: &Plan| plan.step_seconds * if is_sharded(plan) { SHARDING_MARGIN } else { 1.0 };
        plans.sort_by(|a, b| cost(a).total_cmp(&cost(b)));
        plans.truncate(count);
        plans.sort_by(|a, b| a.step_seconds.total_cmp(&b.step_seconds));
        Ok(plans)
    }

    /// Whether all the machine's memory could hold the weights and their state at all.
    fn may_hold(&self, run: &Run) -> bool {
        let (trained, all) =
            (self.config.trained_parameters() as f64, self.config.parameters() as f64);
        let each = if run.memory.state == State::Compact {
            7
        } else {
            4 * (2 + run.optimizer.matrix_state())
        };
        let cards = self.machine.memory_for(run) as f64 * self.ranks as f64;
        let nodes = self.ranks.div_ceil(self.machine.profile.cards_per_node) as f64;
        let hosts = if run.memory.offload.is_empty() {
            0.0
        } else {
            nodes * self.machine.host_memory(self.ranks) as f64
        };
        each as f64 * trained + 0.5 * (all - trained) <= cards + hosts
    }
}
