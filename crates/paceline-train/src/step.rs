//! One rank's work in a training step or a validation. The planner runs this same code on the dry
//! back end, and checkpoints read its state, so it knows of neither.

use std::borrow::Cow;
use std::ops::Range;

use paceline::internal::{Boundary, Stages, execute, tiling_mlp};
use paceline::nn::{Start, Storage};
use paceline::pipeline::{Recompute, Stage};
use paceline::{Axis, Context, DType, Device, Mesh, Optimizer, Tensor};
use paceline_device::Patience;
use paceline_schedule::{Action, MicroBatch, Program, Rank};

use crate::data::{Batch, Holds};
use crate::model::{
    Dpo, Held, LayerPolicy, Model, NextToken, Objective, PairScore, Pass, Structure, Tokens,
};
use crate::pairs::{self, PairSums, Reference};
use crate::ranks::from_all;
use crate::record::Routing;
use crate::routing::Loads;
use crate::run_file::{RecomputeMicroBatches, Run};
use crate::{Error, Result};

const INITIAL_LOSS_SCALE: f32 = 65536.0;

/// A rank's model, and the means to pass samples through it.
pub struct Runner<'a> {
    /// The settings.
    pub run: &'a Run,
    /// The whole model, and how it is cut.
    pub structure: &'a Structure,
    /// This rank's place.
    pub mesh: &'a Mesh,
    /// This rank's layers.
    pub model: Model,
    /// For DPO, it must know every pair that the model is trained or evaluated on.
    pub reference: Reference,
}

impl<'a> Runner<'a> {
    /// Makes this rank's layers for a [`Trainer`], with their weights not yet set.
    pub fn new(
        run: &'a Run,
        structure: &'a Structure,
        device: &Device,
        mesh: &'a Mesh,
    ) -> Result<Self> {
        Self::with_storage(Storage::Trainable, run, structure, device, mesh)
    }

    /// Like [`Self::new`]. Layers that are only evaluated need no master weights.
    pub fn with_storage(
        storage: Storage,
        run: &'a Run,
        structure: &'a Structure,
        device: &Device,
        mesh: &'a Mesh,
    ) -> Result<Self> {
        let arithmetic = run.train.arithmetic(device)?;
        let model = Model::with_memory(
            structure,
            arithmetic,
            (storage, &run.memory_policy()),
            device,
            mesh,
        )?;
        Ok(Self { run, structure, mesh, model, reference: Reference::new() })
    }

    /// Which of a batch's `samples` this data-parallel rank takes. It may be none.
    pub fn share(&self, samples: usize) -> Range<usize> {
        share(samples, self.mesh.data().rank(), self.mesh.data().size())
    }

    /// What the loss of `batch` is a mean over, on all ranks: its targets, or for DPO its pairs.
    pub fn terms(&self, batch: &Batch) -> u64 {
        if self.run.holds() == Holds::Pairs { batch.step_pairs } else { batch.step_targets }
    }

    /// The summed loss of this rank's share of a batch, without dropout and without gradients.
    /// Only one rank of those that see the same tokens counts it; the others return zero.
    pub fn evaluate(&self, batch: &Batch) -> Result<f64> {
        Ok(self.evaluate_pairs(batch)?.0)
    }

    /// Like [`Self::evaluate`], with the sums over the batch's pairs, if it has any.
    pub fn evaluate_pairs(&self, batch: &Batch) -> Result<(f64, PairSums)> {
        let passed = self.pass(batch, Some(&self.reference), Context::evaluation(), None)?;
        Ok((self.sum(&passed.losses)?, PairSums::of(batch, &passed.scores)))
    }

    /// The log-probabilities of the chosen and the rejected completion of each pair of `batch`, on
    /// the rank that counts its loss. The others return none.
    pub fn log_probabilities(&self, batch: &Batch) -> Result<Vec<[f64; 2]>> {
        let Passed { scores, .. } = self.pass(batch, None, Context::evaluation(), None)?;
        Ok(scores.iter().map(|score| score.log_probabilities).collect())
    }

    /// Takes `batch` through the model and the run's objective.
    fn pass(
        &self,
        batch: &Batch,
        reference: Option<&Reference>,
        context: Context,
        training: Option<Training<'_>>,
    ) -> Result<Passed> {
        let own = batch.inputs.len() / self.structure.sequence_length;
        let batch = &*self.evened(batch, training.is_some())?;
        let (targets, work) = (&batch.targets, |objective: &mut dyn Objective| {
            Work {
                runner: self,
                batch,
                own,
                objective,
                context,
                training,
                actions: Vec::new(),
                done: 0,
            }
            .run()
        });
        if self.run.holds() != Holds::Pairs {
            return Ok(Passed { losses: work(&mut NextToken { targets })?, scores: Vec::new() });
        }
        let (beta, pairs) = (self.run.dpo.beta, pairs::preferences(batch, reference)?);
        let mut dpo = Dpo { beta, targets, pairs, scores: Vec::new() };
        let losses = work(&mut dpo)?;
        let counts = self.counts() && self.mesh.context().rank() == 0;
        Ok(Passed { losses, scores: if counts { dpo.scores } else { Vec::new() } })
    }

    /// Ranks that share weights must take as many micro-batches. One that would take fewer, which is
    /// at most one fewer, gets a sample without targets. Those that share out experts need as many
    /// samples too, since their messages have one size.
    fn evened<'b>(&self, batch: &'b Batch, is_training: bool) -> Result<Cow<'b, Batch>> {
        let Self { run, structure, mesh, .. } = self;
        if !run.parallel.is_in_lockstep() {
            return Ok(Cow::Borrowed(batch));
        }
        let (length, size) = (structure.sequence_length, run.micro_batch_size());
        let own = batch.inputs.len() / run.sequences(length);
        let most = match is_training {
            true => run.train.batch_size.div_ceil(mesh.data().size()),
            false => from_all(mesh.data(), &own)?.into_iter().fold(own, usize::max),
        };
        let samples = match run.parallel.expert {
            1 => own + usize::from(own.div_ceil(size) < most.div_ceil(size)),
            _ => most,
        };
        if samples == own {
            return Ok(Cow::Borrowed(batch));
        }
        let (mut batch, tokens) = (batch.clone(), run.sequences(length) * samples);
        batch.inputs.resize(tokens, 0);
        batch.targets.resize(tokens, -1);
        if let Some(positions) = &mut batch.positions {
            positions.extend((0..length as i32).cycle().take(tokens - positions.len()));
        }
        Ok(Cow::Owned(batch))
    }

    /// Tensor ranks all find the same losses, so only the first of them counts those.
    fn counts(&self) -> bool {
        self.mesh.tensor().rank() == 0
    }

    fn sum(&self, losses: &[Tensor]) -> Result<f64> {
        losses.iter().filter(|_| self.counts()).map(|loss| Ok(f64::from(loss.item()?))).sum()
    }
}

/// What a batch leaves on the rank of the last stage.
struct Passed {
    /// Each micro-batch's summed loss.
    losses: Vec<Tensor>,
    /// One for each pair, if this rank counts them.
    scores: Vec<PairScore>,
}

/// Which of so many `samples` fall to one of the data-parallel `ranks`.
pub(crate) fn share(samples: usize, rank: usize, ranks: usize) -> Range<usize> {
    let (each, rest) = (samples / ranks, samples % ranks);
    let start = |rank: usize| rank * each + rank.min(rest);
    start(rank)..start(rank + 1)
}

/// What one rank knows after a step.
#[derive(Clone, Copy, Debug)]
pub struct StepResult {
    /// The summed loss before the update, counted as in [`Runner::evaluate`].
    pub loss_sum: f64,
    /// The denominator of the mean loss: the step's targets on all ranks, or for DPO its pairs.
    pub targets: u64,
    /// For DPO, counted as the loss is.
    pub pair_sums: PairSums,
    /// For a model with experts, over all ranks.
    pub routing: Option<Routing>,
    /// The whole model's, before clipping.
    pub gradient_norm: f32,
    /// What the loss was multiplied by, in `f16`.
    pub loss_scale: Option<f32>,
    /// Whether the loss or the gradient was not finite, so that no rank changed anything.
    pub skipped: bool,
    /// Whether this rank has lost its patience, which skips the step too.
    pub abandoned: bool,
}

/// A rank's model with its optimizer.
pub struct Trainer<'a> {
    /// The model.
    pub runner: Runner<'a>,
    /// Its optimizer, whose members are the model's [trained](Model::trained) parameters, in order.
    pub optimizer: Optimizer,
}

impl<'a> Trainer<'a> {
    /// Gives a model its gradients and its optimizer's state. Set its weights first.
    pub fn new(runner: Runner<'a>) -> Result<Self> {
        let model = &runner.model;
        let mut config = runner.run.optimizer.config(&runner.structure.architecture, model.held());
        if model.dtype() == DType::F16 {
            config = config.loss_scaling(INITIAL_LOSS_SCALE);
        }
        let numbered =
            model.held().iter().map(|held| (held.slot, held.parameter.clone())).collect();
        let count = runner.structure.tensors.len();
        let optimizer = Optimizer::numbered(numbered, count, config, runner.mesh)?;
        Ok(Self { runner, optimizer })
    }

    /// The same for a model whose trained weights a checkpoint will set afterwards.
    pub(crate) fn blank(runner: Runner<'a>) -> Result<Self> {
        // The optimizer checks that the ends of a pipeline agree on the weights that they share.
        let is_tied = |held: &&Held| held.parameter.replicated_over().contains(&Axis::Pipeline);
        for held in runner.model.trained().filter(is_tied) {
            held.parameter.draw(0, Start::Constant(0.0), None)?;
        }
        Self::new(runner)
    }

    /// Takes step number `step`, from 1, on this rank's [share](Runner::share) of its batch.
    pub fn step(&mut self, step: u64, batch: &Batch) -> Result<StepResult> {
        self.step_watched(step, batch, Patience::default(), &mut |_| Ok(()))
    }

    /// As [`Self::step`], and calls `watcher` after each action of the schedule. If `patience` runs
    /// out before the update, the rank hurries through the rest, and all ranks skip the step.
    pub fn step_watched(
        &mut self,
        step: u64,
        batch: &Batch,
        patience: Patience,
        watcher: Watcher<'_>,
    ) -> Result<StepResult> {
        let Runner { run, structure, mesh, model, .. } = &self.runner;
        let (samples, ranks) = (run.train.batch_size, mesh.data().size());
        let loss_scale = self.optimizer.loss_scale();
        let overlaps = ranks * mesh.context().size() > 1;
        model.round_for(run.run.seed, step);
        let terms = self.runner.terms(batch);
        let (architecture, sequences) = (&structure.architecture, run.sequences(samples));
        let routed_layers = architecture.experts().count();
        let balance_share =
            run.balance_weight(architecture) / (routed_layers.max(1) * sequences) as f64;
        let training = Training {
            balance_gradient: self.optimizer.scaled_gradient(balance_share),
            gradient_scale: self.optimizer.scaled_gradient((terms.max(1) as f64).recip()),
            reducer: overlaps.then_some(&self.optimizer),
            watcher,
        };
        let context = match run.holds() {
            // Dropout would add its noise to the difference from the reference.
            Holds::Pairs => Context::evaluation(),
            _ => Context::training(run.run.seed),
        };
        let context = context.fork(step).starting_at(self.runner.share(samples).start);
        let pass =
            || self.runner.pass(batch, Some(&self.runner.reference), context, Some(training));
        let (passed, abandoned) = model.device().raw().with_patience(patience, pass);
        let Passed { mut losses, scores } = passed?;
        if abandoned {
            losses = vec![Tensor::full(model.device(), &[], f32::NAN)?];
        }

        self.optimizer
            .set_learning_rates(&vec![run.learning_rate(step); run.optimizer.groups()])?;
        let outcome = self.optimizer.step_if_finite(&losses)?;
        let routing = || Loads::take(model, mesh)?.over_ranks(mesh, sequences);
        Ok(StepResult {
            routing: (routed_layers > 0).then(routing).transpose()?,
            loss_sum: self.runner.sum(&losses)?,
            targets: terms,
            pair_sums: PairSums::of(batch, &scores),
            gradient_norm: outcome.gradient_norm,
            loss_scale: (model.dtype() == DType::F16).then_some(loss_scale),
            skipped: outcome.skipped,
            abandoned,
        })
    }
}

/// Is told of each action that is done.
pub type Watcher<'a> = &'a mut dyn FnMut(Action) -> paceline::Result<()>;

struct Training<'a> {
    /// The loss scale over the step's [terms](Runner::terms) on all ranks: never a mean of means.
    gradient_scale: f32,
    /// The same for the balancing loss of one layer on one sequence, times its weight.
    balance_gradient: f32,
    reducer: Option<&'a Optimizer>,
    watcher: Watcher<'a>,
}

/// One rank's samples, on their way through its stages.
struct Work<'a, 'b> {
    runner: &'a Runner<'a>,
    batch: &'a Batch,
    /// The batch's sequences, without those that [even](Runner::evened) it.
    own: usize,
    objective: &'a mut dyn Objective,
    context: Context,
    training: Option<Training<'b>>,
    /// The rank's actions, and how many of them are done.
    actions: Vec<Action>,
    done: usize,
}

impl Work<'_, '_> {
    /// Each micro-batch's summed loss, on the last stage's rank.
    fn run(mut self) -> Result<Vec<Tensor>> {
        let Runner { run, structure, mesh, model, .. } = self.runner;
        let program = match (self.micro_batches(), &self.training) {
            (0, _) => return Ok(Vec::new()),
            (count, Some(_)) => Program::new(run.parallel.schedule, structure.stage_map, count),
            (count, None) => Program::forward_only(structure.stage_map, count),
        };
        let program = program.map_err(Error::input)?;
        self.actions = program.actions(Rank(mesh.pipeline().rank())).collect();
        self.announce()?;
        Ok(execute(&program, mesh.pipeline(), model.device(), &mut self)?)
    }

    /// Tells the model's loader of the next action and the one after it, or that there is none. A
    /// validation leaves out the second, or it would hold the head and the next embedding at once,
    /// which can be more than a step holds.
    fn announce(&self) -> paceline::Result<()> {
        let Some(loader) = self.runner.model.loader() else { return Ok(()) };
        let ahead = if self.training.is_some() { 2 } else { 1 };
        match &self.actions[self.done..self.actions.len().min(self.done + ahead)] {
            [] => loader.finish(),
            next => loader.expect(&self.runner.structure.itinerary(next)),
        }
    }

    fn length(&self) -> usize {
        self.runner.structure.sequence_length
    }

    fn micro_batches(&self) -> usize {
        (self.batch.inputs.len() / self.length()).div_ceil(self.micro_batch_sequences())
    }

    fn micro_batch_sequences(&self) -> usize {
        self.runner.run.sequences(self.runner.run.micro_batch_size())
    }

    fn sequences(&self, micro_batch: MicroBatch) -> Range<usize> {
        let size = self.micro_batch_sequences();
        micro_batch.0 * size
            ..((micro_batch.0 + 1) * size).min(self.batch.inputs.len() / self.length())
    }

    /// `[batch, sequence]` of this rank's activations, before any sequence parallelism.
    fn own_shape(&self, micro_batch: MicroBatch) -> [usize; 2] {
        let sequences = self.sequences(micro_batch).len();
        match self.runner.mesh.context().size() {
            1 => [sequences, self.length()],
            ranks => [1, (sequences * self.length()).div_ceil(ranks)],
        }
    }

    /// The tokens of a sequence before its padding.
    fn unpadded(&self, sequence: usize) -> usize {
        let (Batch { targets, positions, .. }, length) = (self.batch, self.length());
        let is_padding = |at: usize| {
            sequence >= self.own
                || targets[at] < 0 && positions.as_ref().is_some_and(|it| it[at] == 0)
        };
        (0..length).rfind(|at| !is_padding(sequence * length + at)).map_or(0, |last| last + 1)
    }

    /// What each layer of `stage` recomputes in this micro-batch.
    fn policies(&self, stage: Stage, micro_batch: MicroBatch) -> Vec<LayerPolicy> {
        let Runner { run, structure, .. } = self.runner;
        let when = match run.recompute.micro_batches {
            _ if self.training.is_none() => Recompute::Never,
            RecomputeMicroBatches::Always => Recompute::Always,
            RecomputeMicroBatches::ExceptLast => Recompute::ExceptLast,
            RecomputeMicroBatches::Never => Recompute::Never,
        };
        match when.applies(micro_batch.0, self.micro_batches()) {
            true => run.recompute.policies(stage.0, structure.layers(stage).len()),
            false => Vec::new(),
        }
    }
}

impl Stages for Work<'_, '_> {
    fn forward(
        &mut self,
        stage: Stage,
        micro_batch: MicroBatch,
        mut inputs: Vec<Tensor>,
    ) -> paceline::Result<Vec<Tensor>> {
        let (Runner { structure, mesh, model, .. }, length) = (self.runner, self.length());
        let (sequences, is_last) =
            (self.sequences(micro_batch), micro_batch.0 + 1 == self.micro_batches());
        let pass = Pass {
            recompute: &self.policies(stage, micro_batch),
            reducer: self.training.as_ref().and_then(|it| it.reducer).filter(|_| is_last),
            balance_gradient: self.training.as_ref().map(|it| it.balance_gradient),
        };
        let span = sequences.start * length..sequences.end * length;
        let tokens = Tokens {
            shape: [sequences.len(), length],
            inputs: &self.batch.inputs[span.clone()],
            positions: self.batch.positions.as_ref().map(|positions| &positions[span.clone()]),
        };
        let tile = self.runner.run.mlp_tile(model.device().raw().info().target);
        let mut context = tiling_mlp(self.context.starting_at(sequences.start), tile);
        if !model.balances().is_empty() {
            context = context
                .with_lengths(&Vec::from_iter(sequences.clone().map(|it| self.unpadded(it))));
        }
        context = context.context_parallel(mesh.context(), sequences.len(), length);
        if structure.sequence_parallel {
            let [batch, sequence] = self.own_shape(micro_batch);
            context = context.sequence_parallel(mesh.tensor(), batch, sequence);
        }

        let x = inputs.pop().map_or_else(|| model.embed(tokens, &context), Ok)?;
        let x = model.run_blocks(stage, x, tokens, pass, &context)?;
        if stage != structure.stage_map.last() {
            return Ok(vec![x]);
        }
        let (hidden, gradient) = (model.hidden(x, pass, &context)?, self.loss_gradient());
        Ok(vec![self.objective.loss(model.head()?, hidden, span, gradient, &context)?])
    }

    fn loss_gradient(&self) -> f32 {
        self.training.as_ref().map_or(0.0, |training| training.gradient_scale)
    }

    fn finished(&mut self, action: Action) -> paceline::Result<()> {
        self.done += 1;
        self.announce()?;
        self.training.as_mut().map_or(Ok(()), |training| (training.watcher)(action))
    }

    fn boundary(&self, from: Stage, micro_batch: MicroBatch) -> Option<Vec<Boundary>> {
        let Runner { structure, mesh, model, .. } = self.runner;
        let [batch, sequence] = self.own_shape(micro_batch);
        let (hidden, ranks) = (structure.architecture.hidden, mesh.tensor().size());
        let shape = match structure.sequence_parallel && ranks > 1 {
            true => vec![(batch * sequence).div_ceil(ranks), hidden],
            false => vec![batch, sequence, hidden],
        };
        Some(vec![Boundary {
            shape,
            dtype: model.dtype(),
            tracked: structure.needs_gradient_after(from),
        }])
    }
}
