//! A training run, from its first step to its model folder.

use std::path::PathBuf;
use std::thread;
use std::time::Instant;

use paceline::{Device, Mesh};

use super::evaluate::validate;
use super::memory::{self, Task};
use super::setup::{self, Data, Shared, gather, speaking};
use super::{Event, Profile, Report, Runner, StepResult, Trainer};
use crate::data::{Batch, Position};
use crate::hf::{Existing, Export, FloatType};
use crate::model::{Arithmetic, Structure};
use crate::record::{Recorder, StepMetrics};
use crate::run_file::{OnNonFinite, Run};
use crate::{Error, Result, launch};

/// The step that a profile times: late enough that kernels are compiled and algorithms chosen.
const PROFILED_STEP: u64 = 3;

/// What the command line adds to the run file.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Reports where one step's time goes.
    pub profile: bool,
}

/// How a run ended.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The last step that was taken.
    pub step: u64,
    /// The model's folder, if one was written.
    pub model: Option<PathBuf>,
}

/// Trains, as every rank that falls to this process. Only the first rank's process gets the outcome.
pub fn train(run: &Run, options: &Options, report: Report<'_>) -> Result<Option<Outcome>> {
    let structure = setup::structure(run, speaking(launch::is_first_process(), report))?;
    let export = run
        .run
        .save
        .then(|| Export::new(run.run.dir.join("model"), FloatType::F32, Existing::ReplaceOwn));
    export.iter().try_for_each(Export::check)?;
    let (data, weights) = (Shared::default(), Shared::default());
    launch::run(run, &|line| report(Event::Note(line)), |device, mesh| {
        let is_first = mesh.world().rank() == 0;
        let report = speaking(is_first, report);
        memory::check(run, &structure, Task::Train, device, mesh)?;
        let data = data.get(|| Data::open(run, &structure, Task::Train, report))?;
        let runner = Runner::new(run, &structure, device, mesh)?;
        setup::start_weights(run, &runner.model, &weights, report)?;
        let mut rank = Rank {
            trainer: Trainer::new(runner)?,
            data: &data,
            position: Position::default(),
            recorder: is_first
                .then(|| Recorder::open(&run.run.dir, 0, &settings_text(run)))
                .transpose()?,
            options,
            report,
        };
        report(started(run, &structure, device, mesh, 0)?);
        rank.take_steps(1)?;
        rank.recorder.take().map_or(Ok(()), Recorder::finish)?;
        let export = export.as_ref().filter(|_| mesh.world().size() == 1);
        export.map_or(Ok(()), |export| rank.export(export))?;
        Ok(Outcome { step: run.train.steps, model: export.map(|export| export.folder.clone()) })
    })
}

fn settings_text(run: &Run) -> String {
    toml::to_string(run).unwrap_or_else(|_| format!("{:#}", serde_json::json!(run)))
}

fn started(
    run: &Run,
    structure: &Structure,
    device: &Device,
    mesh: &Mesh,
    steps_done: u64,
) -> Result<Event<'static>> {
    let Arithmetic { dtype, fp8 } = Arithmetic::of(run.train.precision, device)?;
    let peak = paceline_cuda::peak_flops(
        &device.raw().info().name,
        if fp8 { paceline::DType::F8E4M3 } else { dtype },
    );
    Ok(Event::Started {
        steps_done,
        flops_per_token: structure.flops_per_token(),
        peak_flops: peak.map(|card| card * mesh.world().size() as f64),
    })
}

/// One rank in the middle of a run.
struct Rank<'a> {
    trainer: Trainer<'a>,
    data: &'a Data,
    /// Where the next step's samples start.
    position: Position,
    /// On the first rank.
    recorder: Option<Recorder>,
    options: &'a Options,
    report: Report<'a>,
}

impl Rank<'_> {
    fn take_steps(&mut self, first: u64) -> Result<()> {
        let Runner { run, .. } = self.trainer.runner;
        let (corpus, share) = (&self.data.corpus, self.trainer.runner.share(run.train.batch_size));
        let read = |mut position: Position| {
            let samples = corpus.next_step(&mut position, run.train.batch_size);
            corpus.read(&samples[share.clone()]).map(|batch| (batch, position))
        };
        let mut next = read(self.position.clone());
        for step in first..=run.train.steps {
            let batch;
            (batch, self.position) = next?;
            // The next batch comes off the disk while this one is computed.
            let position = self.position.clone();
            next = thread::scope(|scope| {
                let reader = scope.spawn(|| read(position));
                self.step(
                    step,
                    &batch,
                    self.options.profile && step == run.train.steps.min(first + PROFILED_STEP - 1),
                )?;
                reader.join().map_err(|_| Error::failure("reading the next batch failed"))
            })?;
            if step == first {
                let device = self.trainer.runner.model.device().raw();
                paceline_cuda::fallbacks(device)
                    .iter()
                    .for_each(|warning| (self.report)(Event::Note(warning)));
            }
            if step == run.train.steps || step.checked_rem(run.train.validate_every) == Some(0) {
                self.validate(step)?;
            }
        }
        Ok(())
    }

    fn step(&mut self, step: u64, batch: &Batch, profiles: bool) -> Result<()> {
        let Runner { run, mesh, .. } = self.trainer.runner;
        let device = self.trainer.runner.model.device().clone();
        if profiles {
            device.raw().start_trace();
        }
        let began = Instant::now();
        let StepResult { loss_sum, gradient_norm, loss_scale, skipped } =
            self.trainer.step(step, batch)?;
        let ranks = gather(mesh, [loss_sum, device.peak_bytes() as f64])?;
        let (seconds, tokens) = (
            began.elapsed().as_secs_f64(),
            (run.train.batch_size * run.data.sequence_length) as f64,
        );
        let metrics = StepMetrics {
            step,
            loss: ranks.iter().map(|[loss, _]| loss).sum::<f64>() / tokens,
            grad_norm: gradient_norm.into(),
            learning_rate: run.learning_rate(step),
            tokens_per_second: tokens / seconds,
            peak_bytes: ranks.iter().map(|&[_, bytes]| bytes as u64).collect(),
            loss_scale: loss_scale.map(f64::from),
            skipped,
        };
        let overflowed = loss_scale.is_some_and(|scale| scale > 1.0);
        if skipped && !overflowed && run.train.on_non_finite == OnNonFinite::Stop {
            return Err(Error::failure(format!(
                "step {step} has a loss of {} and a gradient norm of {gradient_norm}, and changed no weight; \
                 lower optimizer.learning_rate, or set train.on_non_finite = \"skip\"",
                metrics.loss
            )));
        }
        self.recorder.iter_mut().try_for_each(|recorder| recorder.step(&metrics))?;
        (self.report)(Event::Step(&metrics));
        if profiles {
            (self.report)(Event::Profile(&Profile::take(&device, seconds)?));
        }
        Ok(())
    }

    fn validate(&mut self, step: u64) -> Result<()> {
        if self.trainer.runner.run.data.validation.is_empty() {
            return Ok(());
        }
        let evaluation = validate(&self.trainer.runner, &self.data.corpus)?;
        self.recorder.iter_mut().try_for_each(|recorder| {
            recorder.validation(step, evaluation.loss, &evaluation.sources)
        })?;
        (self.report)(Event::Validation { step, loss: evaluation.loss });
        Ok(())
    }

    fn export(&self, export: &Export) -> Result<()> {
        let model = &self.trainer.runner.model;
        let mut config = model.config().clone();
        if self.trainer.runner.run.model.from.is_none()
            && !self.trainer.runner.run.states("model.config.eos_token_id")
        {
            config.eos = self.data.corpus.end_of_document().into_iter().collect();
        }
        let mut held = model.held().iter();
        let source = &mut |tensor: &crate::hf::LogicalTensor| {
            let held = held
                .next()
                .ok_or_else(|| Error::failure(format!("{} is on another rank", tensor.name)))?;
            Ok(held.member.parameter.weights()?.to_vec()?)
        };
        export.write(&config, source, |folder| {
            self.data.tokenizer.iter().try_for_each(|tokenizer| tokenizer.save(folder))
        })
    }
}
