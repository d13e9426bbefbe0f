//! What a search is given: the run, the machine, the memory budget and the keys that must not change.

use crate::Result;
use crate::hf::ModelConfig;
use crate::plan::{Machine, Plan, Setting, checkpoint_bytes};
use crate::run_file::{LayerCount, ParallelSettings, RecomputeMicroBatches, Run};

/// The search for a run's settings on a number of ranks.
pub(super) struct Search<'a> {
    pub run: &'a Run,
    pub config: &'a ModelConfig,
    pub machine: &'a Machine,
    pub ranks: usize,
    /// Whether a key has to stay as the run has it.
    pub keeps: &'a (dyn Fn(&str) -> bool + Sync),
    pub kept_balance: Option<Vec<usize>>,
    /// Of blocks, activations and norms.
    pub kept_counts: [Option<LayerCount>; 3],
    pub slowdown: f64,
    /// The bytes that a rank's arena and NCCL may take together.
    room: f64,
}

impl<'a> Search<'a> {
    pub fn new(
        run: &'a Run,
        config: &'a ModelConfig,
        (ranks, machine): (usize, &'a Machine),
        keeps: &'a (dyn Fn(&str) -> bool + Sync),
    ) -> Self {
        let recompute = &run.recompute;
        let is_off = keeps("recompute.micro_batches")
            && recompute.micro_batches == RecomputeMicroBatches::Never;
        let kept_counts = [
            ("recompute.blocks", &recompute.blocks),
            ("recompute.activations", &recompute.activations),
            ("recompute.norms", &recompute.norms),
        ]
        .map(|(key, count)| (is_off || keeps(key)).then(|| count.clone()));
        let saving = machine.saving_bytes(run, ranks, checkpoint_bytes(run, config.tensors()));
        let share = machine.memory_for(run).saturating_sub(saving) / machine.sharers(run, ranks);
        Self {
            run,
            config,
            machine,
            ranks,
            keeps,
            kept_balance: run.parallel.balance.clone().filter(|_| keeps("parallel.balance")),
            kept_counts,
            slowdown: machine.slowdown(run, ranks),
            room: share as f64 - machine.reserve_bytes as f64,
        }
    }

    /// The bytes that a rank's arena may span on that layout.
    pub fn budget(&self, parallel: &ParallelSettings) -> f64 {
        self.room - self.machine.nccl_bytes(parallel, self.config.architecture()) as f64
    }

    /// The exact plan of the run with `setting`.
    pub fn plan(&self, setting: &Setting) -> Result<Plan> {
        Plan::new(&setting.applied_to(self.run), self.config, self.machine)
    }
}
