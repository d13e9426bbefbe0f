//! Ends a run: saves the last good state, and fails if the weights have diverged.
//!
//! An update can be finite and still ruin the weights, so that the next step gives NaN or infinity.
//! After the last step the ranks therefore take a trial step, once the state is copied for saving.

use paceline::internal::{LossScale, Shards};
use paceline_device::transport::Collectives;

use super::{Halt, Rank};
use crate::checkpoint::{Saver, Store};
use crate::data::{Batch, Position};
use crate::ranks::{floats_from_all, from_all, on_any_rank};
use crate::record::{Recorder, State};
use crate::trainer::{Ending, Outcome, Runner};
use crate::{Error, Result};

/// How many batches a trial takes where none is known to have been finite before.
const TRIAL_BATCHES: usize = 3;

const SIGNAL: &str = "as a signal asked. A second SIGTERM or Ctrl-C exits at once.";
const TIME_LIMIT: &str = "to keep within run.time_limit.";
const LOWER_RATE: &str = "a lower optimizer.learning_rate";

impl Rank<'_> {
    pub(super) fn end(mut self, halt: Halt) -> Result<Outcome> {
        let Runner { run, mesh, .. } = self.trainer.runner;
        let step = self.done;
        let ending = match halt {
            Halt::LastStep if step == run.train.steps => self.finish()?,
            Halt::LastStep => self.stop()?,
            Halt::Signal => {
                self.note(&format!("Stopping after step {step}, {SIGNAL}"));
                self.stop()?
            }
            Halt::Abandoned => {
                let is_asked = on_any_rank(mesh.world(), self.lookout.is_asked())?;
                let cause = if is_asked { SIGNAL } else { TIME_LIMIT };
                self.note(&format!("Abandoning step {}, {cause}", step + 1));
                self.stop_at_once(is_asked)?
            }
            Halt::TimeLimit => {
                self.note(&format!("Stopping after step {step}, {TIME_LIMIT}"));
                self.stop_at_once(false)?
            }
            Halt::Failed(error) => Err(self.after_saving(error)?),
            Halt::NotFinite { loss, norm } => Err(self.after_trial(
                &format!(
                    "step {} is not finite, with a loss of {loss:.4} and a gradient norm of {}",
                    step + 1,
                    norm as f32
                ),
                "To leave such steps out, set train.on_non_finite = \"skip\"",
            )?),
            Halt::MostSkipped => Err(self.after_trial(
                &format!(
                    "step {step} is not finite, which makes {} in a row, and train.most_skipped is {}",
                    self.skips.not_finite, run.train.most_skipped
                ),
                "To go on past them, raise train.most_skipped",
            )?),
        };
        let skipped = self.recorder.as_ref().map_or(0, Recorder::skipped_steps);
        let state = match ending {
            Ok(Ending::Stopped) => State::Stopped,
            Ok(_) => State::Finished,
            Err(_) => State::Failed,
        };
        let warnings = self.recorder.take().map(|it| it.finish(state)).unwrap_or_default();
        warnings.iter().for_each(|it| self.note(&format!("warning: {it}")));
        // An error on one rank stops the others, so all finish their work before any returns.
        mesh.world().barrier()?;
        ending.map(|ending| Outcome {
            step,
            skipped,
            ending,
            model: None,
            has_chats: self.corpus.has_chats(),
        })
    }

    /// The end of the whole run. Here and below, an inner error is one that all ranks share.
    fn finish(&mut self) -> Result<Result<Ending>> {
        let step = self.done;
        match self.save_and_try(true)? {
            Ok(true) => Ok(Ok(Ending::Finished)),
            Ok(false) => {
                let cause =
                    format!("the model after step {step} is not finite, and is not exported");
                self.ruined(&cause).map(Err)
            }
            Err(error) => Ok(Err(error)),
        }
    }

    /// Ends the run early, on request. A trial step is taken only if old checkpoints await pruning.
    fn stop(&mut self) -> Result<Result<Ending>> {
        let is_finite = self.save_and_try(false)?;
        if self.skips.not_finite > 0 || matches!(is_finite, Ok(false)) {
            let step = self.done;
            self.note(&format!(
                "warning: the weights after step {step} may be ruined, since their last step was \
                 not finite. Earlier checkpoints are kept."
            ));
        }
        Ok(is_finite.map(|_| Ending::Stopped))
    }

    /// The same with no time for a trial step. Unless it `is_asked` to stop, its time is up.
    fn stop_at_once(&mut self, is_asked: bool) -> Result<Result<Ending>> {
        if !is_asked && self.done == self.inherited {
            self.note("warning: run.time_limit has left no time for a step and a save; raise it.");
        }
        Ok(self.save_all()?.map(|()| Ending::Stopped))
    }

    /// Saves the last step, and waits until that is done.
    fn save_all(&mut self) -> Result<Result<()>> {
        self.save()?;
        self.record(Recorder::sync)?;
        let saved = self.lookout.finish_save();
        self.lookout.endure(saved)?;
        match self.lookout.agreed(Ok(()))? {
            Ok(()) => Ok(Ok(())),
            Err(error) => self.after_saving(error).map(Err),
        }
    }

    /// Saves the last step. Returns false if a trial step then finds the weights ruined.
    fn save_and_try(&mut self, always_tries: bool) -> Result<Result<bool>> {
        if let Err(error) = self.save_all()? {
            return Ok(Err(error));
        }
        let prunes = self.skips.not_finite == 0 && self.lookout.saver.iter().any(Saver::has_spares);
        if !prunes && !always_tries {
            return Ok(Ok(true));
        }
        match self.trial()? {
            Ok(true) if prunes => self.lookout.saver.iter_mut().for_each(Saver::prune_spares),
            Ok(is_finite) => return Ok(Ok(is_finite)),
            Err(error) => return self.after_saving(error).map(Err),
        }
        Ok(Ok(true))
    }

    /// Saves the last step if it can, and adds to `error` which step is saved.
    fn after_saving(&mut self, error: Error) -> Result<Error> {
        self.save()?;
        self.finish_save_or_warn()?;
        let Some(saver) = &self.lookout.saver else { return Ok(error) };
        Ok(error.followed_by(match saver.newest() {
            0 => "No step is saved.".to_owned(),
            step if step == self.done => format!("Step {step} is saved. Train again to resume."),
            step => format!("The newest step that is saved is {step}."),
        }))
    }

    /// Waits for the save in progress. Its failure is only a warning, since the run has failed
    /// already.
    pub(super) fn finish_save_or_warn(&mut self) -> Result<()> {
        if let Err(error) = self.lookout.finish_save() {
            if self.trainer.runner.mesh.world().alarm().reason().is_some() {
                return Err(error);
            }
            self.note(&format!("warning: {error}"));
        }
        Ok(())
    }

    /// The error for a step that was not finite. `advice` is added if a trial step clears the
    /// weights.
    fn after_trial(&mut self, cause: &str, advice: &str) -> Result<Error> {
        self.finish_save_or_warn()?;
        self.save()?;
        match self.trial()? {
            Ok(false) => self.ruined(cause),
            Ok(true) => self.after_saving(Error::failure(format!(
                "{cause}\nThe same weights give a finite step on other samples. {advice}."
            ))),
            Err(error) => self.after_saving(Error::failure(cause).followed_by(error)),
        }
    }

    /// Whether the weights give a finite step. It changes them, so no save may begin afterwards.
    fn trial(&mut self) -> Result<Result<bool>> {
        if let Some(batch) = self.last_finite_batch.take() {
            let is_finite = self.is_finite_on(&batch);
            self.last_finite_batch = Some(batch);
            return is_finite.map(Ok);
        }
        let (size, mut position) = (self.trainer.runner.run.train.batch_size, Position::default());
        for _ in 0..TRIAL_BATCHES {
            let samples = self.corpus.next_step(&mut position, size);
            let read = self.corpus.read_share(&samples, self.trainer.runner.share(size));
            match self.lookout.agreed(read)? {
                Ok(batch) if self.is_finite_on(&batch)? => return Ok(Ok(true)),
                Ok(_) => {}
                Err(error) => return Ok(Err(error)),
            }
        }
        Ok(Ok(false))
    }

    fn is_finite_on(&mut self, batch: &Batch) -> Result<bool> {
        // In f16 an overflow at a higher scale would say nothing about the weights.
        let unscaled = LossScale { scale: 1.0, steady_steps: 0 };
        self.trainer.optimizer.resume(self.trainer.optimizer.updates(), Some(unscaled));
        let result = self.trainer.step(self.last_update().max(1), batch)?;
        let losses = floats_from_all(self.trainer.runner.mesh.world(), [result.loss_sum])?;
        Ok(!result.skipped && losses.iter().all(|[loss]| loss.is_finite()))
    }

    /// The last step that changed the weights, or 0.
    fn last_update(&self) -> u64 {
        self.done.saturating_sub(self.skips.steps)
    }

    /// The error for weights that give no finite step, with advice on how to recover.
    fn ruined(&mut self, cause: &str) -> Result<Error> {
        self.lookout.saver.iter_mut().try_for_each(Saver::abandon)?;
        let world = self.trainer.runner.mesh.world();
        let way_back = || self.way_back().unwrap_or_else(|error| error.to_string());
        let way_back = if world.rank() == 0 { way_back() } else { String::new() };
        Ok(Error::failure(cause).followed_by(from_all(world, &way_back)?.concat()))
    }

    /// Marks the checkpoints that hold the ruined weights, and says how to carry on.
    fn way_back(&self) -> Result<String> {
        let (store, step) = (Store::of(&self.trainer.runner.run.run.dir), self.last_update());
        // Weights that fail from the moment they are loaded may be sound, and the new settings or
        // a faulty device to blame. Then a resume must not pass them over.
        let is_witnessed = self.last_finite_batch.is_some() || self.inherited_skips.not_finite > 0;
        let all = store.steps()?;
        let (earlier, ruined) = all.split_at(all.partition_point(|&it| it < step));
        for &it in ruined.iter().filter(|&&it| is_witnessed || it > step) {
            store.mark_ruined(it)?;
        }
        let way = match earlier.last().map(|&it| store.folder(it)) {
            Some(folder) => format!(
                "train again with {LOWER_RATE} and --accept-changes, which resumes from {}",
                folder.display()
            ),
            None if ruined.is_empty() => format!("train again from the start, with {LOWER_RATE}"),
            None => format!("start over in another run.dir, with {LOWER_RATE}"),
        };
        if step == 0 {
            return Ok("No step has been finite. Check the weights that the run starts from, and \
                       that train.precision has the range for them."
                .to_owned());
        }
        if is_witnessed {
            return Ok(format!(
                "The update of step {step} has ruined the weights. To carry on, {way}."
            ));
        }
        let first = match ruined.contains(&step) && !earlier.is_empty() {
            true => format!("move {} elsewhere, and ", store.folder(step).display()),
            false => String::new(),
        };
        Ok(format!(
            "The weights of step {step} give no finite step. If the settings or the device have \
             changed since, undo that. Otherwise {first}{way}."
        ))
    }
}
