//! A run's memory and speed, known before it starts, and the search for its best layout.
//!
//! Memory is never worked out by a formula: it is what the trainer's own step allocates on the dry
//! back end. Time is that step's kernels and transfers, priced by a profile of the device and
//! played through the schedule's simulator.

mod ceilings;
mod communicators;
mod display;
mod dry_run;
mod fit;
mod host;
mod kinds;
mod limits;
mod machine;
mod needs;
mod price;
mod profile;
mod setting;
mod timing;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use paceline::{Axis, DType};
use paceline_schedule::{Program, Rank};
use rayon::prelude::*;
use serde::Serialize;

pub(crate) use self::ceilings::{copy_rate, product_rate};
pub use self::communicators::CommunicatorPlan;
pub(crate) use self::communicators::communicators;
pub(crate) use self::display::at_least;
pub use self::dry_run::Memory;
use self::dry_run::Trace;
pub use self::fit::{Fit, cheapest_change, fit};
pub(crate) use self::host::HostNeeds;
pub(crate) use self::limits::check_step;
pub use self::machine::Machine;
pub(crate) use self::needs::{Task, filling, needs};
pub use self::setting::Setting;
use self::timing::Timing;
use crate::hf::ModelConfig;
use crate::model::{LogicalTensor, Structure};
use crate::run_file::{Precision, Run};
use crate::{Error, Result, thread_pool};

/// What a run will take.
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    /// The name of the card.
    pub device: String,
    /// Where the card's rates come from.
    pub device_source: String,
    /// The model's weights, with those of its adapters.
    pub parameters: usize,
    /// How many of them train.
    pub trained_parameters: usize,
    /// Each rank's high-water mark, as `metrics.jsonl` will give it.
    pub peak_bytes: Vec<usize>,
    /// What each rank takes beside its arena, for the CUDA context, the libraries and NCCL.
    pub reserve_bytes: usize,
    /// NCCL's part of that.
    pub communicators: Vec<CommunicatorPlan>,
    /// On a CPU, a host's part of the copy from which checkpoints are written.
    pub saving_bytes: usize,
    /// All of these together, on the fullest card or host.
    pub needed_bytes: usize,
    /// What a card or host has.
    pub memory_bytes: usize,
    /// What the fullest node's host holds: offloaded state, and the copy for checkpoints.
    pub host_bytes: usize,
    /// What such a host has, or is taken to have.
    pub host_memory_bytes: usize,
    /// Whether the cards' memory is enough, and the hosts' if the run offloads.
    pub fits: bool,
    /// The trained weights and the optimizer's state in one checkpoint.
    pub checkpoint_bytes: usize,
    /// The predicted time of a step.
    pub step_seconds: f64,
    /// For all ranks together.
    pub tokens_per_second: f64,
    /// The model's operations in that time, over the most that the cards can do, where that is known.
    pub peak_share: Option<f64>,
    /// The time of all steps, unless their number follows from the data.
    pub total_hours: Option<f64>,
    /// The share of the ranks' time in which they wait for each other or for the reductions.
    pub idle_share: f64,
    /// The keys that were planned with.
    pub setting: Setting,
    /// By world rank.
    pub ranks: Vec<RankPlan>,
    #[serde(skip)]
    timing: Timing,
}

/// One rank's part of a plan.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct RankPlan {
    /// The layers of each of its stages.
    pub layers: Vec<Range<usize>>,
    /// What its peak consists of.
    #[serde(flatten)]
    pub memory: Memory,
}

impl Plan {
    /// Takes a step of `run`, whose model is `config`, as one rank of each kind.
    pub fn new(run: &Run, config: &ModelConfig, machine: &Machine) -> Result<Self> {
        check_step(run, config.architecture())?;
        thread_pool::start()?;
        let structure = run.structure(config.architecture())?;
        let firsts = kinds::representatives(run, &structure, &machine.info(run))?;
        let arena = machine.arena_bytes(run, &structure.architecture);
        Self::of_kinds(run, &structure, (machine, arena), &firsts)
    }

    /// Plans from dry runs of some ranks only: `firsts` gives each world rank's representative.
    /// Offloaded state stays on a card as far as its `arena` has room.
    fn of_kinds(
        run: &Run,
        structure: &Structure,
        (machine, arena): (&Machine, Option<usize>),
        firsts: &[usize],
    ) -> Result<Self> {
        let parallel = &run.parallel;
        let slowdown = machine.slowdown(run, parallel.ranks());
        let trace = |&rank| {
            let run = &filling(run, structure, Task::Train, (&machine.info(run), rank), arena)?;
            Ok((rank, Trace::of(run, structure, (machine, rank), slowdown)?))
        };
        let traces = BTreeSet::from_iter(firsts).into_par_iter().map(trace);
        let traces: HashMap<usize, Trace> = traces.collect::<Result<_>>()?;

        let (map, layout) = (structure.stage_map, parallel.layout());
        let rank_plan = |(rank, first): (usize, &usize)| RankPlan {
            layers: map
                .stages_of(Rank(layout.coordinate(rank, Axis::Pipeline)))
                .map(|stage| structure.layers(stage))
                .collect(),
            memory: traces[first].memory,
        };
        let ranks: Vec<RankPlan> = firsts.iter().enumerate().map(rank_plan).collect();
        let peak_bytes: Vec<usize> = ranks.iter().map(|rank| rank.memory.peak_bytes).collect();
        let checkpoint_bytes = checkpoint_bytes(run, &structure.tensors);
        let on_node = |bytes: &dyn Fn(&Trace) -> usize| {
            machine
                .fullest_node(&firsts.iter().map(|first| bytes(&traces[first])).collect::<Vec<_>>())
        };
        // A rank stands for others that save less, since it is the first of those with its weights.
        let most_saved = if run.run.save { checkpoint_bytes } else { 0 };
        let saved = on_node(&|trace| trace.host.saving).min(most_saved);
        let offloaded = on_node(&|trace| trace.host.offloading());
        let model = &structure.architecture;
        let reserve_bytes = machine.reserve_bytes + machine.nccl_bytes(parallel, model);
        let taken = peak_bytes.iter().map(|peak| peak + reserve_bytes);
        let (saving_bytes, beside) = match machine.is_one_memory(run) {
            true => (
                saved.min(machine.saving_bytes(run, parallel.ranks(), checkpoint_bytes)),
                offloaded,
            ),
            false => (0, 0),
        };
        let needed_bytes = machine.fullest(run, taken).saturating_add(saving_bytes + beside);
        let arenas = if machine.is_cpu() { machine.fullest_node(&peak_bytes) } else { 0 };
        let host_bytes = saved.saturating_add(offloaded).saturating_add(arenas);
        let (memory_bytes, host_memory_bytes) =
            (machine.memory_for(run), machine.host_memory(parallel.ranks()));
        let fits_host =
            offloaded == 0 || machine.is_one_memory(run) || host_bytes <= host_memory_bytes;

        // The first replica has the most samples.
        let pipeline: Vec<&Trace> = firsts
            .iter()
            .step_by(layout.stride(Axis::Pipeline))
            .map(|first| &traces[first])
            .collect();
        let samples = run.train.batch_size.div_ceil(parallel.data);
        let program =
            Program::new(parallel.schedule, map, samples.div_ceil(run.micro_batch_size()));
        let timing = Timing::of(&program.map_err(Error::input)?, &pipeline)?;
        let tokens = run.sequences(run.train.batch_size) as f64 * run.data.sequence_length as f64;
        let length = run.data.sequence_length;
        let flops = structure.flops(&[length], length) * run.sequences(run.train.batch_size) as f64;
        let cards = parallel.ranks().div_ceil(machine.sharers(run, parallel.ranks())) as f64;
        let operands = match run.train.precision {
            Precision::F32 => DType::F32,
            Precision::Fp8 => DType::F8E4M3,
            _ => DType::BF16,
        };
        let peak =
            paceline_cuda::peak_flops(&machine.profile.name.replace("RTX", "RTX "), operands);
        Ok(Self {
            peak_share: peak.map(|peak| flops / timing.step_seconds / (peak * cards)),
            total_hours: (run.train.steps > 0)
                .then(|| run.train.steps as f64 * timing.step_seconds / 3600.0),
            device: machine.profile.name.clone(),
            device_source: machine.profile.source.clone(),
            parameters: structure.parameters(),
            trained_parameters: structure.trained_parameters(),
            peak_bytes,
            reserve_bytes,
            communicators: machine.communicators(parallel, model),
            saving_bytes,
            needed_bytes,
            memory_bytes,
            host_bytes,
            host_memory_bytes,
            fits: needed_bytes <= memory_bytes && fits_host,
            checkpoint_bytes,
            step_seconds: timing.step_seconds,
            tokens_per_second: tokens / timing.step_seconds,
            idle_share: timing.idle_share,
            setting: Setting::of(run, structure),
            ranks,
            timing,
        })
    }

    /// A picture of one pipeline's schedule, with each rank's live memory beneath.
    pub fn to_svg(&self) -> String {
        let Timing { timeline, chart, .. } = &self.timing;
        let title = format!(
            "{} on {} x {}, predicted: {} of a step of {}",
            self.setting.parallel.schedule,
            self.ranks.len(),
            self.device,
            display::duration(timeline.duration()),
            display::duration(self.step_seconds),
        );
        timeline.to_svg(&title, Some(chart))
    }
}

/// Each master weight with the optimizer's state, in `f32`.
fn checkpoint_bytes(run: &Run, tensors: &[LogicalTensor]) -> usize {
    run.optimizer.saved_values(tensors).saturating_mul(size_of::<f32>())
}
