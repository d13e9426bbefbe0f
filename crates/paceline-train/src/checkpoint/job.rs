//! A background thread on each rank, with one outcome that all ranks agree on.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use paceline::Group;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ranks::from_all;
use crate::{Error, Result};

/// One rank's part of some work. Dropping it does not wait: a run that fails need not finish a save.
pub(super) struct Job<T> {
    receiver: Receiver<Result<T, String>>,
    outcome: Option<Result<T, String>>,
}

impl<T: Send + Serialize + DeserializeOwned + 'static> Job<T> {
    pub fn start(work: impl FnOnce() -> Result<T> + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::channel();
        let run = move || sender.send(work().map_err(|error| error.to_string())).is_ok();
        let started = thread::Builder::new().name("checkpoint".into()).spawn(run);
        let outcome = started.err().map(|cause| Err(Error::no_thread(cause).to_string()));
        Self { receiver, outcome }
    }

    /// This rank's outcome, if it comes within `patience`.
    pub fn wait(&mut self, patience: Duration) -> Option<&Result<T, String>> {
        if self.outcome.is_none() {
            self.outcome = match self.receiver.recv_timeout(patience) {
                Ok(outcome) => Some(outcome),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => Some(Err("its thread has failed".into())),
            };
        }
        self.outcome.as_ref()
    }

    /// Every rank's result once all have one, or on every rank the same error once one has failed.
    pub fn agreed(&mut self, world: &Group, patience: Duration) -> Result<Option<Vec<T>>> {
        self.wait(patience);
        let outcomes = from_all(world, &self.outcome)?.into_iter().map(Option::transpose);
        let results = outcomes.collect::<Result<Vec<_>, _>>().map_err(Error::Failure)?;
        Ok(results.into_iter().collect())
    }
}
