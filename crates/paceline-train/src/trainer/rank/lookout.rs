//! How the ranks agree to stop. A signal or a failure may reach only one rank, but saving needs all
//! of them. So before every batch the ranks tell each other of any signal or failure.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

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
    /// A signal has cut the next step short.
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
    Signal,
    Failure(Error),
}

pub(super) struct Lookout<'a> {
    /// Unless the run saves nothing.
    pub saver: Option<Saver<'a>>,
    world: Group,
    /// Is set when this process is asked to stop.
    stop: Option<&'static AtomicBool>,
    /// The first failure that the other ranks have not been told of.
    failure: Option<Error>,
}

impl<'a> Lookout<'a> {
    pub fn new(world: Group, saver: Option<Saver<'a>>, stop: Option<&'static AtomicBool>) -> Self {
        Self { saver, world, stop, failure: None }
    }

    /// How long a step may go on after a signal.
    pub fn patience(&self) -> Option<Patience> {
        self.stop.map(|is_asked| Patience::new(is_asked, GRACE))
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
            News::Signal => Err(Halt::Signal),
            News::Failure(error) => Err(Halt::Failed(error)),
        })
    }

    /// This rank's `result`, or on every rank the failure that any has had.
    pub fn agreed<T>(&mut self, result: Result<T>) -> Result<Result<T>> {
        Ok(match self.exchange(result.as_ref().err())? {
            News::Nothing | News::Signal => result,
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
            None if self.stop.is_some_and(|asked| asked.load(Ordering::Relaxed)) => News::Signal,
            None => News::Nothing,
        };
        let weightier = |first, second| match (first, second) {
            (first @ News::Failure(_), _) | (first, News::Nothing) => first,
            (_, second) => second,
        };
        Ok(from_all(&self.world, &own)?.into_iter().fold(News::Nothing, weightier))
    }
}
