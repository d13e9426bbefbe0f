//! One rank in the middle of a run: its steps, and the validations and saves between them.

use std::thread;
use std::time::Instant;

use super::evaluate::validate;
use super::setup::gather;
use super::{Ending, Event, Options, Outcome, Profile, Report, Runner, StepResult, Trainer};
use crate::checkpoint::{Saver, StopRequest, on_any_rank};
use crate::data::{Batch, Corpus, Position};
use crate::record::{Recorder, StepMetrics};
use crate::run_file::OnNonFinite;
use crate::{Error, Result};

/// The step that a profile times: late enough that kernels are compiled and algorithms chosen.
const PROFILED_STEP: u64 = 3;

pub(super) struct Rank<'a> {
    pub trainer: Trainer<'a>,
    pub corpus: &'a Corpus,
    /// Where the next step's samples start.
    pub position: Position,
    /// The last step that was taken.
    pub done: u64,
    /// The last step whose save has begun.
    pub saved: u64,
    /// On the first rank.
    pub recorder: Option<Recorder>,
    /// Unless the run saves nothing.
    pub saver: Option<Saver<'a>>,
    pub stop: StopRequest,
    pub options: &'a Options,
    pub report: Report<'a>,
}

/// Why the steps ended. All ranks find the same.
enum Halt {
    LastStep,
    Signal,
    NotFinite(Error),
}

impl Rank<'_> {
    /// Takes the remaining steps. Unless it fails, the last of them is saved when it returns.
    pub fn run(mut self) -> Result<Outcome> {
        let Runner { run, mesh, .. } = self.trainer.runner;
        let last = self.options.stop_after.unwrap_or(u64::MAX).min(run.train.steps);
        let ending = match self.take_steps(last) {
            Ok(Halt::LastStep) if last == run.train.steps => Ending::Finished,
            Ok(Halt::LastStep) => Ending::Stopped,
            Ok(Halt::Signal) => {
                let step = self.done;
                (self.report)(Event::Note(&format!(
                    "Stopping after step {step}, as a signal asked. A second one exits at once."
                )));
                Ending::Stopped
            }
            Ok(Halt::NotFinite(error)) => return Err(self.after_earlier_save(error)),
            Err(error) if mesh.world().size() == 1 => return Err(self.after_earlier_save(error)),
            // The other ranks are elsewhere, so no save can be finished with them.
            Err(error) => return Err(error),
        };
        self.save()?;
        self.saver.iter_mut().try_for_each(Saver::finish)?;
        self.recorder.map_or(Ok(()), Recorder::finish)?;
        Ok(Outcome { step: self.done, ending, model: None })
    }

    /// `error`, once the save of an earlier step, which it does not concern, is done.
    fn after_earlier_save(&mut self, error: Error) -> Error {
        if let Err(other) = self.saver.iter_mut().try_for_each(Saver::finish) {
            (self.report)(Event::Note(&format!("warning: {other}")));
        }
        error
    }

    fn take_steps(&mut self, last: u64) -> Result<Halt> {
        let Runner { run, mesh, .. } = self.trainer.runner;
        // The run may have been stopped during the validation after its last step.
        let lacks_validation = self.recorder.iter().any(|it| !it.has_validation(self.done));
        if on_any_rank(mesh.world(), lacks_validation)? && !self.validate_if_due()? {
            return Ok(Halt::Signal);
        }
        let (corpus, share) = (self.corpus, self.trainer.runner.share(run.train.batch_size));
        let read = |mut position: Position| {
            let samples = corpus.next_step(&mut position, run.train.batch_size);
            corpus.read(&samples[share.clone()]).map(|batch| (batch, position))
        };
        let (first, mut next) = (self.done + 1, read(self.position.clone()));
        for step in first..=last {
            if should_stop(&self.trainer.runner, &mut self.saver, &self.stop)? {
                return Ok(Halt::Signal);
            }
            let (batch, position) = next?;
            let profiles = self.options.profile && step == last.min(first + PROFILED_STEP - 1);
            // The next batch comes off the disk while this one is computed.
            let halt;
            (halt, next) = thread::scope(|scope| {
                let reader = scope.spawn(|| read(position.clone()));
                let halt = self.step(step, &batch, profiles);
                let failed = |_| Err(Error::failure("reading the next batch failed"));
                (halt, reader.join().unwrap_or_else(failed))
            });
            if let Some(halt) = halt? {
                return Ok(halt);
            }
            (self.done, self.position) = (step, position);
            if step == first {
                let warnings = paceline_cuda::fallbacks(self.trainer.runner.model.device().raw());
                warnings.iter().for_each(|warning| (self.report)(Event::Note(warning)));
            }
            if step == last || step.checked_rem(run.checkpoint.every) == Some(0) {
                self.save()?;
            }
            if !self.validate_if_due()? {
                return Ok(Halt::Signal);
            }
        }
        Ok(Halt::LastStep)
    }

    fn step(&mut self, step: u64, batch: &Batch, profiles: bool) -> Result<Option<Halt>> {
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
        let is_sound = if skipped { overflowed } else { metrics.loss.is_finite() };
        if !is_sound && run.train.on_non_finite == OnNonFinite::Stop {
            return Ok(Some(Halt::NotFinite(Error::failure(format!(
                "step {step} is not finite, with a loss of {} and a gradient norm of \
                 {gradient_norm}, and is not saved; lower optimizer.learning_rate, or set \
                 train.on_non_finite = \"skip\"",
                metrics.loss
            )))));
        }
        self.recorder.iter_mut().try_for_each(|recorder| recorder.step(&metrics))?;
        (self.report)(Event::Step(&metrics));
        if profiles {
            (self.report)(Event::Profile(&Profile::take(&device, seconds)?));
        }
        Ok(None)
    }

    /// Begins to save the last step, unless that has begun.
    fn save(&mut self) -> Result<()> {
        let Some(saver) = self.saver.as_mut().filter(|_| self.saved < self.done) else {
            return Ok(());
        };
        self.recorder.iter().try_for_each(Recorder::sync)?;
        self.saved = self.done;
        saver.save(self.done, &self.trainer, &self.position)
    }

    /// Returns false if a signal cut the validation short.
    fn validate_if_due(&mut self) -> Result<bool> {
        let (runner, step) = (&self.trainer.runner, self.done);
        let (train, sources) = (&runner.run.train, &runner.run.data.validation);
        let is_due = step == train.steps || step.checked_rem(train.validate_every) == Some(0);
        if !is_due || step == 0 || sources.is_empty() {
            return Ok(true);
        }
        let stops = &mut || should_stop(runner, &mut self.saver, &self.stop);
        let Some(evaluation) = validate(runner, self.corpus, stops)? else { return Ok(false) };
        if let Some(recorder) = &mut self.recorder {
            recorder.validation(step, evaluation.loss, &evaluation.sources)?;
        }
        (self.report)(Event::Validation { step, loss: evaluation.loss });
        Ok(true)
    }
}

/// What all ranks do before each batch: move a save along, and ask whether any has had a signal.
fn should_stop(runner: &Runner, saver: &mut Option<Saver>, stop: &StopRequest) -> Result<bool> {
    saver.iter_mut().try_for_each(Saver::poll)?;
    on_any_rank(runner.mesh.world(), stop.has_come())
}
