//! How long work may go on once the process has been asked to stop.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// A time that starts to run when a flag is seen to be set.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    is_asked: &'static AtomicBool,
    grace: Duration,
    since: Option<Instant>,
    has_run_out: bool,
}

impl Patience {
    /// It runs out `grace` after `is_asked` is first seen to be set.
    pub fn new(is_asked: &'static AtomicBool, grace: Duration) -> Self {
        Self { is_asked, grace, since: None, has_run_out: false }
    }

    pub(super) fn has_run_out(&mut self) -> bool {
        if !self.has_run_out && self.is_asked.load(Ordering::Relaxed) {
            self.has_run_out = self.since.get_or_insert_with(Instant::now).elapsed() >= self.grace;
        }
        self.has_run_out
    }

    /// The last answer of [`Self::has_run_out`].
    pub(super) fn had_run_out(&self) -> bool {
        self.has_run_out
    }
}
