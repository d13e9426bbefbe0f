//! One rank's real step, taken on the dry back end: the source of every byte count in a plan.

use paceline::internal::{Loader, Shards};
use paceline::nn::Storage;
use paceline::{Device, Mesh};
use paceline_device::transport::{Movements, Operation};
use paceline_device::{Dry, Info, Patience, Target, WorkspaceRule};
use paceline_schedule::Action;
use serde::Serialize;

use super::Machine;
use super::host::HostNeeds;
use crate::Result;
use crate::checkpoint::host_copy_bytes;
use crate::data::Batch;
use crate::model::Structure;
use crate::run_file::Run;
use crate::step::{Runner, Trainer};

/// A rank holds its share of a step on the host. The largest published batches are a quarter of this.
const MOST_TOKENS: usize = 1 << 28;
/// About how many points a rank's curve of memory has, which is a picture's width.
const CURVE_POINTS: usize = 1200;

/// Gives `work` the model of world rank `rank`, on a device that allocates as `info`'s would but
/// has no limit.
pub(crate) fn rehearse<T>(
    run: &Run,
    structure: &Structure,
    (info, rank): (&Info, usize),
    storage: Storage,
    work: impl FnOnce(Runner<'_>, &Movements) -> Result<T>,
) -> Result<T> {
    let workspace_rule: WorkspaceRule = match info.target {
        Target::Cpu => paceline_device::cpu::workspace_bytes,
        Target::Cuda => paceline_cuda::workspace_bytes,
    };
    let backend = Dry { info: Info { capacity: usize::MAX / 2, ..info.clone() }, workspace_rule };
    let device = Device::from_raw(paceline_device::Device::new(backend));
    let (layout, movements) = (run.parallel.layout(), Movements::default());
    let mesh = Mesh::new(layout, &movements.world(rank, layout.ranks()))?;
    let runner = Runner::with_storage(storage, run, structure, &device, &mesh)?;
    // A frozen tensor is drawn by way of a copy in `f32`, which can be the peak of a small step.
    if run.model.is_drawn() {
        runner.model.draw_some(0, &|tensor| !tensor.trained || storage == Storage::Frozen)?;
    }
    work(runner, &movements)
}

/// The rank's share of a step. No allocation depends on the tokens, so they are all zero. Each
/// sequence is one document, whose attention takes the longest.
pub(crate) fn blank_batch(runner: &Runner<'_>) -> Result<Batch> {
    let Runner { run, structure, .. } = runner;
    let samples = runner.share(run.train.batch_size).len();
    let tokens = run.sequences(samples) * structure.sequence_length;
    if tokens > MOST_TOKENS {
        let message =
            format!("gives one rank {tokens} tokens in a step, and the limit is {MOST_TOKENS}");
        return Err(run.error_at("train.batch_size", message));
    }
    let zeros = || vec![0; tokens];
    let positions = || (0..structure.sequence_length as i32).cycle().take(tokens).collect();
    let step_targets =
        run.sequences(run.train.batch_size) as u64 * structure.sequence_length as u64;
    Ok(Batch {
        inputs: zeros(),
        targets: zeros(),
        positions: run.has_positions().then(positions),
        step_targets,
        ..Batch::default()
    })
}

/// A rank's arena at its fullest. The parts add up to the peak.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Memory {
    /// The working copy, any FP8 copy, and the table of rotary angles.
    pub weights_bytes: usize,
    /// The accumulators.
    pub gradients_bytes: usize,
    /// This rank's shard of the master weights and of the moments.
    pub optimizer_bytes: usize,
    /// Activations, their gradients, logits, and all that is in flight or loaded for a block.
    pub activations_bytes: usize,
    /// The workspace of the kernel that runs at that moment.
    pub workspace_bytes: usize,
    /// Holes between buffers.
    pub gaps_bytes: usize,
    /// The arena's high-water mark.
    pub peak_bytes: usize,
    /// What is pinned in host memory, beside the arena.
    pub offloaded_bytes: usize,
}

impl Memory {
    /// What stays from step to step.
    pub(super) fn state_bytes(&self) -> usize {
        self.weights_bytes + self.gradients_bytes + self.optimizer_bytes
    }
}

/// One action of the schedule, or all that follows the last.
#[derive(Clone, Debug, Default)]
pub(super) struct Stretch {
    /// The time of its kernels and of what collectives add to that, or that of the loader's copies
    /// beside them if that is longer.
    pub seconds: f64,
    /// Of the transfer that it starts.
    pub send_seconds: f64,
    /// The time of each gradient reduction that it starts, which overlaps the kernels.
    pub reductions: Vec<f64>,
    /// The time of each all-gather of new weights that it starts, which overlaps the next step.
    pub gathers: Vec<f64>,
    /// Live bytes at its end.
    pub live_bytes: usize,
    /// What the loader holds of those.
    pub loader_bytes: usize,
    /// The peak of live bytes in each of several equal intervals of its time.
    pub curve: Vec<usize>,
}

/// What one rank holds and does in a step.
#[derive(Clone, Debug)]
pub(super) struct Trace {
    pub memory: Memory,
    pub host: HostNeeds,
    pub actions: Vec<(Action, Stretch)>,
    /// The optimizer's step.
    pub update: Stretch,
}

impl Trace {
    /// Takes a step as world rank `rank`, with kernels `slowdown` times as slow as `machine`'s.
    pub fn of(
        run: &Run,
        structure: &Structure,
        (machine, rank): (&Machine, usize),
        slowdown: f64,
    ) -> Result<Self> {
        rehearse(
            run,
            structure,
            (&machine.info(run), rank),
            Storage::Trainable,
            |runner, movements| {
                let (batch, device) = (blank_batch(&runner)?, runner.model.device().raw().clone());
                let micro_batches =
                    runner.share(run.train.batch_size).len() / run.micro_batch_size();
                let stretches = 2 * micro_batches.max(1) * structure.stage_map.stages_per_rank();
                let points = CURVE_POINTS.div_ceil(stretches);
                let mut trainer = Trainer::new(runner)?;
                let memory = lasting(&trainer)?;

                let mut meter = Meter {
                    machine,
                    rank,
                    slowdown,
                    copied: device.copied_bytes(),
                    device,
                    loader: trainer.runner.model.loader().cloned(),
                    is_sharded: run.parallel.shards_weights(),
                    tensor_ranks: trainer.runner.mesh.tensor().members(),
                    movements,
                    points,
                    memory,
                };
                meter.device.start_trace();
                let mut actions = Vec::new();
                let watcher =
                    &mut |action| meter.read().map(|stretch| actions.push((action, stretch)));
                trainer.step_watched(1, &batch, Patience::default(), watcher)?;
                let mut update = meter.read()?;
                update.seconds += meter.gathering(&update.gathers, &actions);
                let host = HostNeeds::of(&trainer.runner, host_copy_bytes(&trainer)?);
                let memory = Memory { offloaded_bytes: host.pinned.iter().sum(), ..meter.finish() };
                Ok(Self { memory, host, actions, update })
            },
        )
    }
}

/// What a trainer holds before its first step.
fn lasting(trainer: &Trainer<'_>) -> Result<Memory> {
    let (model, states) = (&trainer.runner.model, trainer.optimizer.shard_states()?);
    let optimizer_bytes = states.iter().map(|state| state.optimizer_bytes).sum();
    let gradients_bytes = states.iter().map(|state| state.gradient_bytes).sum();
    let weights_bytes = model.device().live_bytes() - optimizer_bytes - gradients_bytes;
    Ok(Memory { weights_bytes, gradients_bytes, optimizer_bytes, ..Memory::default() })
}

/// Estimates the time of the kernels and transfers that a dry run has recorded.
struct Meter<'a> {
    machine: &'a Machine,
    rank: usize,
    slowdown: f64,
    device: paceline_device::Device,
    /// The bytes that had crossed the host's link in each direction at the last reading.
    copied: [usize; 2],
    loader: Option<Loader>,
    is_sharded: bool,
    tensor_ranks: &'a [usize],
    movements: &'a Movements,
    /// In the curve of each stretch.
    points: usize,
    /// At the fullest moment so far.
    memory: Memory,
}

impl Meter<'_> {
    /// All that has happened since the last reading.
    fn read(&mut self) -> paceline::Result<Stretch> {
        let (profile, mut launches) = (&self.machine.profile, self.device.take_trace()?);
        self.device.start_trace();
        let mut stretch = Stretch { live_bytes: self.device.live_bytes(), ..Stretch::default() };
        stretch.loader_bytes = self.loader.as_ref().map_or(0, Loader::live_bytes);
        for launch in &mut launches {
            launch.seconds = self.slowdown * profile.kernel_seconds(launch);
            stretch.seconds += launch.seconds;
            let passing = launch.live_bytes.saturating_sub(self.memory.state_bytes());
            if passing > self.memory.activations_bytes + self.memory.workspace_bytes {
                self.memory.workspace_bytes = launch.workspace_bytes;
                self.memory.activations_bytes = passing - launch.workspace_bytes;
            }
        }
        stretch.curve = vec![0; if launches.is_empty() { 0 } else { self.points }];
        let point =
            |at: f64| ((at / stretch.seconds * self.points as f64) as usize).min(self.points - 1);
        let mut clock = 0.0;
        for launch in &launches {
            let covered = &mut stretch.curve[point(clock)..=point(clock + launch.seconds)];
            covered.iter_mut().for_each(|most| *most = launch.live_bytes.max(*most));
            clock += launch.seconds;
        }
        let mut sharing = 0.0;
        for movement in self.movements.take() {
            let seconds = profile.movement_seconds(&movement, self.rank);
            match movement.operation {
                Operation::SendTo(_) => stretch.send_seconds += seconds,
                Operation::ReceiveFrom(_) => {}
                _ if !movement.overlaps => stretch.seconds += seconds,
                _ if *movement.members == *self.tensor_ranks => {
                    let beside = launches.get(movement.beside).unwrap_or_default();
                    let work = beside.iter().map(|launch| launch.seconds).sum();
                    stretch.seconds += profile.exposed_seconds(seconds, work);
                }
                _ if self.is_sharded => sharing += seconds,
                Operation::AllGather => stretch.gathers.push(seconds),
                _ => stretch.reductions.push(seconds),
            }
        }
        stretch.seconds += profile.overlap_cost(stretch.reductions.iter().sum(), stretch.seconds);
        stretch.seconds += profile.exposed_seconds(sharing, stretch.seconds);
        let [up, down] = std::mem::replace(&mut self.copied, self.device.copied_bytes());
        let crossed = (self.copied[0] - up).max(self.copied[1] - down);
        let copying = crossed as f64 / (profile.host_gb_per_second * 1e9);
        Ok(Stretch { seconds: stretch.seconds.max(copying), ..stretch })
    }

    /// What the `gathers` of new weights add to the next step. Its first action waits for the first of
    /// them, and runs beside the others.
    fn gathering(&self, gathers: &[f64], actions: &[(Action, Stretch)]) -> f64 {
        let Some((first, rest)) = gathers.split_first() else { return 0.0 };
        let forward = actions.first().map_or(0.0, |(_, stretch)| stretch.seconds);
        first + self.machine.profile.exposed_seconds(rest.iter().sum(), forward)
    }

    fn finish(self) -> Memory {
        let (memory, peak_bytes) = (self.memory, self.device.peak_bytes());
        let used = memory.state_bytes() + memory.activations_bytes + memory.workspace_bytes;
        Memory { gaps_bytes: peak_bytes - used, peak_bytes, ..memory }
    }
}
