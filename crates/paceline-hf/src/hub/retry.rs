//! When to try again, and how long to wait for it.

use std::time::Duration;

use super::fault::Fault;
use super::{Download, Hub};

/// How long a request is worth trying.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    tries: u32,
    /// A server that asks for a longer wait is given up on at once.
    longest_wait: Duration,
}

impl Patience {
    /// The hub counts requests in windows of five minutes, so it asks for no longer a wait.
    pub const FULL: Self = Self { tries: 6, longest_wait: Duration::from_secs(300) };
    /// For a request that can fall back on the cache.
    pub const WITH_A_COPY: Self = Self { tries: 3, longest_wait: Duration::from_secs(10) };
    /// Some mirrors answer every request for a listing with an error.
    pub const FOR_A_LISTING: Self = Self { tries: 3, ..Self::FULL };
}

/// The failures in a row of one request.
pub(super) struct Retries<'a> {
    /// What is asked for, as the user knows it.
    subject: &'a str,
    patience: Patience,
    first_wait: Duration,
    failures: u32,
}

impl<'a> Retries<'a> {
    pub fn new(hub: &Hub, subject: &'a str, patience: Patience) -> Self {
        Self { subject, patience, first_wait: hub.first_wait, failures: 0 }
    }

    /// Calls `attempt` until it succeeds, fails permanently or runs out of tries.
    pub fn run<T>(
        mut self,
        progress: &mut dyn FnMut(Download),
        mut attempt: impl FnMut() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(fault) => self.wait_after(fault, progress)?,
            }
        }
    }

    /// Resets the count of failures, after a try that made progress.
    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Waits until the next try is due, or returns the fault if there is to be none.
    pub fn wait_after(
        &mut self,
        fault: Fault,
        progress: &mut dyn FnMut(Download),
    ) -> Result<(), Fault> {
        let Fault::Passing { cause, wait: asked } = fault else { return Err(fault) };
        let (asked, Patience { tries, longest_wait }) = (asked.unwrap_or_default(), self.patience);
        if asked > longest_wait {
            let (asked, longest) = (asked.as_secs(), longest_wait.as_secs());
            return Err(Fault::passing(format!(
                "{cause}, and asks for a wait of {asked} s, where the longest is {longest} s"
            )));
        }
        let wait = asked.max(self.first_wait * (1 << self.failures));
        self.failures += 1;
        if self.failures == tries {
            return Err(Fault::passing(format!("{cause}, in the last of {tries} tries")));
        }
        let (subject, seconds) = (self.subject, wait.as_secs_f64());
        progress(Download::Note(&format!("{subject}: {cause}; trying again in {seconds:.1} s.")));
        std::thread::sleep(wait);
        Ok(())
    }
}
