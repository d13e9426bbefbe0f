//! How the ranks agree to stop. A signal or a failure may reach only one rank, but saving needs all
//! of them. So before every batch the ranks tell each other of any signal or failure.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use paceline::Group;
use paceline_device::Patience;
use paceline_device::transport::Collectives;
use serde::{Deserialize, Serialize};

use crate::checkpoint::Saver;
use crate::ranks::from_all;
use crate::{Error, Result};

/// Launchers kill a run some time after their signal, torchrun after 30 s. Most of that is for saving.
const GRACE: Duration = Duration::from_secs(3);

/// Why the steps ended. All ranks find the same, and all hold the state after the same step.
pub(super) enum Halt {
    LastStep,
    Signal,
    /// The next step would end too late for `run.time_limit`.
    TimeLimit,
    /// One of those two has cut the next step short.
    Abandoned,
    /// Something has failed outside a step.
    Failed(Error),
    /// The next step had this loss and gradient norm, and `train.on_non_finite` is `"stop"`.
    NotFinite {
        loss: f64,
        norm: f64,
    },
    /// `train.most_skipped` steps in a row were not finite.
    MostSkipped,
}

/// What a rank tells the others, from the lowest priority to the highest.
#[derive(Serialize, Deserialize)]
enum News {
    Nothing,
    TimeLimit,
    Signal,
    Failure(Error),
}

pub(super) struct Lookout<'a> {
    /// Unless the run saves nothing.
    pub saver: Option<Saver<'a>>,
    world: Group,
    /// Is set when this process is asked to stop.
    stop: Option<&'static AtomicBool>,
    /// When the run must have saved its last step.
    end: Option<Instant>,
    /// How long the last step took.
    pub step_time: Duration,
    /// The first failure that the other ranks have not been told of.
    failure: Option<Error>,
}

impl<'a> Lookout<'a> {
    pub fn new(world: Group, saver: Option<Saver<'a>>, stop: Option<&'static AtomicBool>) -> Self {
        Self { saver, world, stop, end: None, step_time: Duration::ZERO, failure: None }
    }

    /// The same for a run that `began` then, and has a time `limit`. A little of that is for exiting.
    pub fn within(self, limit: Option<Duration>, began: Instant) -> Self {
        let for_exiting = |limit: Duration| (limit / 20).min(Duration::from_secs(60));
        Self { end: limit.map(|limit| began + (limit - for_exiting(limit))), ..self }
    }

    /// When the last step must be done.
    fn deadline(&self) -> Option<Instant> {
        let saving = self.saver.as_ref().map_or(Duration::ZERO, Saver::time_needed);
        self.end.map(|end| end.checked_sub(saving).unwrap_or_else(Instant::now))
    }

    /// Whether a signal has come to this process.
    pub fn is_asked(&self) -> bool {
        self.stop.is_some_and(|asked| asked.load(Ordering::Relaxed))
    }

    /// How long the next step may go on.
    pub fn patience(&self) -> Patience {
        let patience = Patience::until(self.deadline());
        self.stop.map_or(patience, |is_asked| patience.or_after(is_asked, GRACE))
    }

    /// Defers an error that left the training state intact until the ranks' next exchange. If the
    /// ranks have lost contact there will be no exchange, so the error is returned at once.
    pub fn endure(&mut self, result: Result<()>) -> Result<()> {
        if self.world.alarm().reason().is_some() {
            return result;
        }
        self.failure = self.failure.take().or(result.err());
        Ok(())
    }

    /// All ranks call this before each batch. It advances the save in progress, and returns the
    /// batch that was `read`, or the reason to stop if any rank has had a failure or a signal.
    pub fn go_on_with<T>(&mut self, read: Result<T>) -> Result<Result<T, Halt>> {
        let polled = self.saver.iter_mut().try_for_each(Saver::poll);
        self.endure(polled)?;
        Ok(match self.exchange(read.as_ref().err())? {
            News::Nothing => Ok(read?),
            News::TimeLimit => Err(Halt::TimeLimit),
            News::Signal => Err(Halt::Signal),
            News::Failure(error) => Err(Halt::Failed(error)),
        })
    }

    /// This rank's `result`, or on every rank the failure that any has had.
    pub fn agreed<T>(&mut self, result: Result<T>) -> Result<Result<T>> {
        Ok(match self.exchange(result.as_ref().err())? {
            News::Nothing | News::TimeLimit | News::Signal => result,
            News::Failure(error) => Err(error),
        })
    }

    /// Returns once the save that is under way is published. All ranks get the same result.
    pub fn finish_save(&mut self) -> Result<()> {
        self.saver.iter_mut().try_for_each(Saver::finish)
    }

    /// Gathers every rank's news, and returns the one of the highest priority.
    fn exchange(&mut self, latest: Option<&Error>) -> Result<News> {
        let own = match self.failure.take().or_else(|| latest.cloned()) {
            Some(error) => News::Failure(error),
            None if self.is_asked() => News::Signal,
            None if self.deadline().is_some_and(|it| Instant::now() + self.step_time >= it) => {
                News::TimeLimit
            }
            None => News::Nothing,
        };
        let weightier = |first, second| match (first, second) {
            (first @ News::Failure(_), _)
            | (first, News::Nothing)
            | (first @ News::Signal, News::TimeLimit) => first,
            (_, second) => second,
        };
        Ok(from_all(&self.world, &own)?.into_iter().fold(News::Nothing, weightier))
    }
}
