//! One rank in the middle of a run: its steps, and the validations and saves between them.

mod ending;
mod lookout;
mod start;

use std::thread;
use std::time::Instant;

use self::lookout::{Halt, Lookout};
pub(super) use self::start::Start;
use paceline::internal::Shards;

use super::evaluate::validate;
use super::{Event, Options, Outcome, Profile, Report, Runner, StepResult, Trainer};
use crate::checkpoint::Skips;
use crate::data::{Batch, Corpus, Position};
use crate::ranks::{floats_from_all, on_any_rank};
use crate::record::{Recorder, StepMetrics};
use crate::run_file::OnNonFinite;
use crate::{Error, Result};

/// The step that a profile times: late enough that kernels are compiled and algorithms chosen.
const PROFILED_STEP: u64 = 3;

pub(super) struct Rank<'a> {
    trainer: Trainer<'a>,
    corpus: &'a Corpus,
    /// Where the next step's samples start.
    position: Position,
    /// The last step that was taken.
    done: u64,
    /// The last step whose save has begun.
    saved: u64,
    /// The skipped steps since the last update of the weights.
    skips: Skips,
    /// The same for the checkpoint that this start resumed from.
    inherited_skips: Skips,
    /// The samples of the last step that changed the weights, if this start has taken one.
    last_finite_batch: Option<Batch>,
    /// On the first rank.
    recorder: Option<Recorder>,
    lookout: Lookout<'a>,
    options: &'a Options,
    report: Report<'a>,
}

impl Rank<'_> {
    /// Takes the remaining steps. When it returns, the last of them is saved, unless the error says
    /// otherwise or has come in the middle of a step.
    pub fn run(mut self) -> Result<Outcome> {
        let Runner { run, mesh, .. } = self.trainer.runner;
        let last = self.options.stop_after.unwrap_or(u64::MAX).min(run.train.steps);
        match self.take_steps(last) {
            Ok(halt) => self.end(halt),
            Err(error) => {
                // After an error within a step the ranks are out of sync, so only a lone rank can
                // save.
                if mesh.world().size() == 1 {
                    self.finish_save_or_warn()?;
                }
                Err(error)
            }
        }
    }

    fn take_steps(&mut self, last: u64) -> Result<Halt> {
        let Runner { run, mesh, .. } = self.trainer.runner;
        // The run may have been stopped during the validation after its last step.
        let lacks_validation = self.recorder.iter().any(|it| !it.has_validation(self.done));
        if on_any_rank(mesh.world(), lacks_validation)?
            && self.is_validation_due()
            && let Some(halt) = self.validate()?
        {
            return Ok(halt);
        }
        let (corpus, share) = (self.corpus, self.trainer.runner.share(run.train.batch_size));
        let read = |mut position: Position| {
            let samples = corpus.next_step(&mut position, run.train.batch_size);
            corpus.read_share(&samples, share.clone()).map(|batch| (batch, position))
        };
        let (first, mut began) = (self.done + 1, Instant::now());
        let mut next = read(self.position.clone());
        for step in first..=last {
            let (batch, position) = match self.lookout.go_on_with(next)? {
                Ok(next) => next,
                Err(halt) => return Ok(halt),
            };
            let profiles = self.options.profile && step == last.min(first + PROFILED_STEP - 1);
            let device = self.trainer.runner.model.device().clone();
            if profiles {
                device.raw().start_trace();
            }
            let (scale, computing) = (self.trainer.optimizer.loss_scale_state(), Instant::now());
            // The next batch comes off the disk while this one is computed.
            let (result, computed);
            ((result, computed), next) = beside(
                || (self.trainer.step(step, &batch), computing.elapsed()),
                || read(position.clone()),
            );
            let metrics = self.measure(step, result?, &mut began)?;

            let is_finite = is_finite_but_for_scale(&metrics);
            if !is_finite && run.train.on_non_finite == OnNonFinite::Stop {
                // The step is not taken, so it must leave no trace in the loss scale either.
                self.trainer.optimizer.resume(self.trainer.optimizer.updates(), scale);
                return Ok(Halt::NotFinite { loss: metrics.loss, norm: metrics.grad_norm });
            }
            (self.done, self.position) = (step, position);
            self.skips = self.skips.after(metrics.skipped, is_finite);
            self.lookout.saver.iter_mut().for_each(|saver| saver.follow(step, self.skips));
            if !metrics.skipped {
                self.last_finite_batch = Some(batch);
            }
            self.record(|recorder| recorder.step(&metrics))?;
            (self.report)(Event::Step(&metrics));
            if step == first {
                paceline_cuda::fallbacks(device.raw()).iter().for_each(|it| self.note(it));
            }
            if profiles {
                let profile = Profile::take(&device, computed.as_secs_f64());
                self.lookout.endure(profile.map(|it| (self.report)(Event::Profile(&it))))?;
            }
            if !is_finite && self.skips.not_finite >= run.train.most_skipped {
                return Ok(Halt::MostSkipped);
            }
            if !is_finite && self.skips.not_finite == 1 {
                self.note(&format!(
                    "warning: step {step} is not finite, and is skipped; {} in a row stop the run.",
                    run.train.most_skipped
                ));
            }

            let saves = step == last || step.checked_rem(run.checkpoint.every) == Some(0);
            if saves {
                self.save()?;
            }
            let validates = self.is_validation_due();
            if validates && let Some(halt) = self.validate()? {
                return Ok(halt);
            }
            if profiles || saves || validates {
                began = Instant::now();
            }
        }
        Ok(Halt::LastStep)
    }

    /// The figures of all ranks for a step that `began` then. The next one begins now.
    fn measure(&self, step: u64, result: StepResult, began: &mut Instant) -> Result<StepMetrics> {
        let Runner { run, mesh, model, .. } = &self.trainer.runner;
        let StepResult { loss_sum, targets, gradient_norm, loss_scale, skipped } = result;
        let ranks = floats_from_all(mesh.world(), [loss_sum, model.device().peak_bytes() as f64])?;
        let seconds = std::mem::replace(began, Instant::now()).elapsed().as_secs_f64();
        let tokens = (run.train.batch_size * run.data.sequence_length) as f64;
        Ok(StepMetrics {
            step,
            loss: ranks.iter().map(|[loss, _]| loss).sum::<f64>() / targets.max(1) as f64,
            grad_norm: gradient_norm.into(),
            learning_rate: run.learning_rate(step),
            tokens_per_second: tokens / seconds,
            peak_bytes: ranks.iter().map(|&[_, bytes]| bytes as u64).collect(),
            loss_scale: loss_scale.map(f64::from),
            skipped,
        })
    }

    /// Lets the first rank's recorder `write`. A failure halts the run before its next batch.
    fn record(&mut self, write: impl FnOnce(&mut Recorder) -> Result<()>) -> Result<()> {
        let Some(recorder) = &mut self.recorder else { return Ok(()) };
        let written = write(recorder);
        recorder.take_warnings().iter().for_each(|it| self.note(&format!("warning: {it}")));
        self.lookout.endure(written)
    }

    fn note(&self, line: &str) {
        (self.report)(Event::Note(line));
    }

    /// Begins to save the last step, unless that has begun.
    fn save(&mut self) -> Result<()> {
        if self.saved == self.done || self.lookout.saver.is_none() {
            return Ok(());
        }
        let earlier = self.lookout.finish_save();
        self.lookout.endure(earlier)?;
        self.record(Recorder::sync)?;
        self.saved = self.done;
        let mut saver = self.lookout.saver.iter_mut();
        saver.try_for_each(|saver| saver.save(self.done, &self.trainer, &self.position))
    }

    fn is_validation_due(&self) -> bool {
        let (run, step) = (self.trainer.runner.run, self.done);
        let is_due =
            step == run.train.steps || step.checked_rem(run.train.validate_every) == Some(0);
        is_due && step > 0 && !run.data.validation.is_empty()
    }

    /// Returns what has cut the validation short, if anything has.
    fn validate(&mut self) -> Result<Option<Halt>> {
        let (runner, step, mut halt) = (&self.trainer.runner, self.done, None);
        let proceed =
            &mut |batch| Ok(self.lookout.go_on_with(batch)?.map_err(|it| halt = Some(it)).ok());
        let evaluation = match validate(runner, self.corpus, proceed) {
            Ok(Some(evaluation)) => evaluation,
            Ok(None) => return Ok(halt),
            // A validation changes nothing, and there is no other rank to be out of step with.
            Err(error) if runner.mesh.world().size() == 1 => return Ok(Some(Halt::Failed(error))),
            Err(error) => return Err(error),
        };
        self.record(|recorder| recorder.validation(step, evaluation.loss, &evaluation.sources))?;
        (self.report)(Event::Validation { step, loss: evaluation.loss });
        Ok(None)
    }
}

/// Whether a step was finite, or only overflowed at a loss scale that can still come down.
fn is_finite_but_for_scale(metrics: &StepMetrics) -> bool {
    let scale_can_shrink = metrics.loss_scale.is_some_and(|scale| scale > 1.0);
    metrics.loss.is_finite() && (!metrics.skipped || scale_can_shrink)
}

/// Runs `work` while another thread does `read`, and waits for both.
fn beside<T, R: Send>(
    work: impl FnOnce() -> T,
    read: impl FnOnce() -> Result<R> + Send,
) -> (T, Result<R>) {
    thread::scope(|scope| {
        let reader = thread::Builder::new().name("reader".into()).spawn_scoped(scope, read);
        let value = work();
        let failed = |_| Err(Error::failure("reading the next batch failed"));
        (value, reader.map_err(Error::no_thread).and_then(|it| it.join().unwrap_or_else(failed)))
    })
}
