//! What the embedding, one layer and the head each take, from dry runs of a model of few layers.

use paceline::Axis;
use paceline_schedule::{Action, Schedule, Stage, Work};

use super::Search;
use crate::Result;
use crate::plan::Setting;
use crate::plan::dry_run::Trace;
use crate::run_file::{LayerCount, ParallelSettings, RecomputeSettings};

/// The time and memory of some layers on one tensor rank. A stage's load is the sum of its layers'.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    /// The times of one micro-batch.
    pub forward_seconds: f64,
    pub input_gradient_seconds: f64,
    pub weight_gradient_seconds: f64,
    /// The bytes that one micro-batch holds.
    pub held_after_forward: f64,
    pub held_after_input_gradient: f64,
    pub weights: f64,
    pub gradients: f64,
    /// The optimizer's bytes and time, before they are sharded over the replicas.
    pub optimizer: f64,
    pub update_seconds: f64,
}

impl Load {
    /// This and `times` of `other`.
    pub fn plus(self, other: &Self, times: f64) -> Self {
        let sum = |own: f64, theirs: f64| (own + times * theirs).max(0.0);
        Self {
            forward_seconds: sum(self.forward_seconds, other.forward_seconds),
            input_gradient_seconds: sum(self.input_gradient_seconds, other.input_gradient_seconds),
            weight_gradient_seconds: sum(
                self.weight_gradient_seconds,
                other.weight_gradient_seconds,
            ),
            held_after_forward: sum(self.held_after_forward, other.held_after_forward),
            held_after_input_gradient: sum(
                self.held_after_input_gradient,
                other.held_after_input_gradient,
            ),
            weights: sum(self.weights, other.weights),
            gradients: sum(self.gradients, other.gradients),
            optimizer: sum(self.optimizer, other.optimizer),
            update_seconds: sum(self.update_seconds, other.update_seconds),
        }
    }

    pub fn work_seconds(&self) -> f64 {
        self.forward_seconds + self.input_gradient_seconds + self.weight_gradient_seconds
    }

    pub fn state(&self, parallel: &ParallelSettings) -> f64 {
        let sharers = if parallel.shards_weights() { parallel.replicas() } else { 1 };
        (self.weights + self.gradients) / sharers as f64
            + self.optimizer / parallel.replicas() as f64
    }
}

/// What a part of the model takes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Footprint {
    pub load: Load,
    /// The bytes that it needs beyond what is held, only while it runs.
    pub transient: f64,
}

/// The parts of the model at one micro-batch size, and one degree of tensor, context and expert.
#[derive(Clone, Debug)]
pub(super) struct Probe {
    pub embedding: Footprint,
    /// A layer that recomputes nothing, its norms, its activation, both, or all of itself.
    pub plain: Footprint,
    pub norms: Footprint,
    pub activation: Footprint,
    pub both: Footprint,
    pub block: Footprint,
    pub head: Footprint,
    /// The bytes that go from stage to stage.
    pub boundary: f64,
}

/// All that a probe depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Shape {
    pub tensor: usize,
    pub sequence: bool,
    pub expert: usize,
    pub context: usize,
    pub micro_batch_size: usize,
}

impl Probe {
    /// Measures the embedding, the layers and the head, each on a pipeline rank of its own. A
    /// layer's load is the difference between two layers and one, which cancels the transfers'
    /// buffers.
    pub fn of(search: &Search<'_>, shape: Shape) -> Result<Self> {
        let layer = |[blocks, norms, activations]: [usize; 3]| -> Result<Footprint> {
            let [blocks, norms, activations] =
                [blocks, norms, activations].map(|applies| LayerCount::Each(2 * applies));
            let recompute = RecomputeSettings { blocks, norms, activations, ..Default::default() };
            let [one, two] =
                [1, 2].map(|layers| footprint(search, shape, layers, &recompute, Stage(1)));
            let (one, two) = (one?, two?);
            Ok(Footprint { load: two.load.plus(&one.load, -1.0), transient: one.transient })
        };
        let end = |stage| footprint(search, shape, 1, &RecomputeSettings::default(), Stage(stage));
        let mut embedding = end(0)?;
        // The embedding holds only its output while that is sent, so this is the size of a
        // transfer.
        let boundary = std::mem::take(&mut embedding.load.held_after_forward);
        embedding.load.held_after_input_gradient = 0.0;
        Ok(Self {
            embedding,
            plain: layer([0, 0, 0])?,
            norms: layer([0, 1, 0])?,
            activation: layer([0, 0, 1])?,
            both: layer([0, 1, 1])?,
            block: layer([1, 0, 0])?,
            head: end(2)?,
            boundary,
        })
    }
}

/// Measures `stage` of a three-stage pipeline that has `layers` in the middle. Of two micro-batches
/// the second is timed, since the first includes work that is done once per step.
fn footprint(
    search: &Search<'_>,
    Shape { tensor, sequence, expert, context, micro_batch_size }: Shape,
    layers: usize,
    recompute: &RecomputeSettings,
    stage: Stage,
) -> Result<Footprint> {
    let (schedule, balance) = (Schedule::ZbH1, Some(vec![0, layers, 0]));
    let parallel = ParallelSettings {
        pipeline: 3,
        tensor,
        data: expert,
        expert,
        context,
        sequence,
        schedule,
        balance,
        ..Default::default()
    };
    let (recompute, memory) = (recompute.clone(), search.run.memory.clone());
    let setting = Setting { micro_batch_size, parallel, recompute, memory };
    let mut run = setting.applied_to(search.run);
    run.train.bf16_layers = [0; 2];
    run.train.batch_size = 2 * micro_batch_size * expert;
    let structure = run.structure(&search.config.architecture().with_layers(layers))?;
    let rank = stage.0 * run.parallel.layout().stride(Axis::Pipeline);
    let Trace { memory, actions, update, .. } =
        Trace::of(&run, &structure, (search.machine, rank), search.slowdown)?;

    let stretch = |work, micro_batch| {
        let wanted = Action::new(work, stage, micro_batch);
        actions.iter().find(|(action, _)| *action == wanted).map(|(_, stretch)| stretch)
    };
    let held = |work, micro_batch| {
        let live = stretch(work, micro_batch).map_or(0, |it| it.live_bytes - it.loader_bytes);
        live.saturating_sub(memory.state_bytes()) as f64
    };
    let seconds = |work| stretch(work, 1).map_or(0.0, |stretch| stretch.seconds);
    let load = Load {
        forward_seconds: seconds(Work::Forward),
        input_gradient_seconds: seconds(Work::BackwardInput),
        weight_gradient_seconds: seconds(Work::BackwardWeight),
        held_after_forward: held(Work::Forward, 0),
        held_after_input_gradient: held(Work::BackwardInput, 1) / 2.0,
        weights: memory.weights_bytes as f64,
        gradients: memory.gradients_bytes as f64,
        optimizer: (memory.optimizer_bytes * context) as f64,
        update_seconds: update.seconds * context as f64,
    };
    let most = (memory.activations_bytes + memory.workspace_bytes) as f64;
    let transient = most - held(Work::Forward, 1).max(held(Work::BackwardInput, 1));
    Ok(Footprint { load, transient })
}
