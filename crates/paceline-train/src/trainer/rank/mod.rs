//! One rank in the middle of a run: its steps, and the validations and saves between them.

mod ending;
mod lookout;
mod measure;
mod start;

use std::thread;
use std::time::{Duration, Instant};

use self::lookout::{Halt, Lookout};
pub(super) use self::start::Start;
use paceline::internal::Shards;

use super::validation::validate;
use super::{Evaluation, Event, Options, Outcome, Profile, Report, Runner, Trainer};
use crate::checkpoint::{Saver, Skips};
use crate::data::{Batch, Corpus, Holds, Position};
use crate::ranks::on_any_rank;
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
    /// The same when this start began.
    inherited: u64,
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
        // This is the validation before step 1, or one during which the run was stopped.
        let lacks_validation = self.recorder.iter().any(|it| !it.has_validation(self.done));
        if on_any_rank(mesh.world(), lacks_validation)?
            && self.is_validation_due()
            && let Some(halt) = self.validate()?
        {
            return Ok(halt);
        }
        let (corpus, share) = (self.corpus, self.trainer.runner.share(run.train.batch_size));
        let read = |step: u64, mut position: Position| {
            let samples = run.samples_of(step, corpus, &mut position);
            corpus.read_share(&samples, share.clone()).map(|batch| (batch, position))
        };
        let (first, mut began) = (self.done + 1, Instant::now());
        let mut next = read(first, self.position.clone());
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
            let patience = self.lookout.patience();
            ((result, computed), next) = beside(
                || {
                    (
                        self.trainer.step_watched(step, &batch, patience, &mut |_| Ok(())),
                        computing.elapsed(),
                    )
                },
                || read(step + 1, position.clone()),
            );
            let result = result?;
            // The first step also compiles kernels, and says little about the next.
            self.lookout.step_time = if step > first { computed } else { Duration::ZERO };
            if result.skipped && on_any_rank(mesh.world(), result.abandoned)? {
                self.trainer.optimizer.resume(self.trainer.optimizer.updates(), scale);
                return Ok(Halt::Abandoned);
            }
            let metrics = self.measure(step, (&batch, &position), result, &mut began)?;

            let is_finite = is_finite_but_for_scale(&metrics);
            if !is_finite && run.train.on_non_finite == OnNonFinite::Stop {
                // The step is not taken, so it must leave no trace in the loss scale either.
                self.trainer.optimizer.resume(self.trainer.optimizer.updates(), scale);
                return Ok(Halt::NotFinite { loss: metrics.loss, norm: metrics.grad_norm });
            }
            (self.done, self.position) = (step, position);
            self.position.tokens_seen = Some(metrics.tokens_seen);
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
        saver.try_for_each(|saver| saver.save(self.done, &self.trainer, &self.position))?;
        if self.lookout.saver.iter().any(Saver::holds_training_up) {
            let saved = self.lookout.finish_save();
            self.lookout.endure(saved)?;
        }
        Ok(())
    }

    fn is_validation_due(&self) -> bool {
        let (run, step) = (self.trainer.runner.run, self.done);
        let is_due = match step {
            // Pre-training has no gain to show over its random weights, and scripts rely on its
            // metrics.jsonl beginning with step 1.
            0 => {
                let has_weights = run.model.from.is_some() && !run.model.fresh;
                has_weights || run.holds() != Holds::Documents || run.data.validation_share > 0.0
            }
            _ => step == run.train.steps || step.checked_rem(run.train.validate_every) == Some(0),
        };
        is_due && run.data.has_validation()
    }

    /// Returns what has cut the validation short, if anything has.
    fn validate(&mut self) -> Result<Option<Halt>> {
        let (runner, step, mut halt) = (&self.trainer.runner, self.done, None);
        let proceed =
            &mut |batch| Ok(self.lookout.go_on_with(batch)?.map_err(|it| halt = Some(it)).ok());
        // On a frozen stage it can span more than a step, whose peak is the one that is planned.
        let device = runner.model.device().raw();
        let evaluation = device.outside_peak(|| validate(runner, self.corpus, proceed));
        let Evaluation { loss, sources, rewards, .. } = match evaluation {
            Ok(Some(evaluation)) => evaluation,
            Ok(None) => return Ok(halt),
            // A validation changes nothing, and there is no other rank to be out of step with.
            Err(error) if runner.mesh.world().size() == 1 => return Ok(Some(Halt::Failed(error))),
            Err(error) => return Err(error),
        };
        self.record(|recorder| recorder.validation(step, loss, &sources, rewards))?;
        (self.report)(Event::Validation { step, loss, rewards });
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
