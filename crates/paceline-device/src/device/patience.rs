//! How long work may go on in a process that has to stop.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// A deadline, which a request to stop can bring forward. By default there is neither.
#[derive(Clone, Copy, Debug, Default)]
pub struct Patience {
    deadline: Option<Instant>,
    request: Option<(&'static AtomicBool, Duration)>,
    has_run_out: bool,
}

impl Patience {
    /// It runs out at `deadline`, if there is one.
    pub fn until(deadline: Option<Instant>) -> Self {
        Self { deadline, ..Self::default() }
    }

    /// It also runs out `grace` after `is_asked` is first seen to be set.
    #[must_use]
    pub fn or_after(self, is_asked: &'static AtomicBool, grace: Duration) -> Self {
        Self { request: Some((is_asked, grace)), ..self }
    }

    pub(super) fn has_run_out(&mut self) -> bool {
        if let Some((_, grace)) = self.request.take_if(|it| it.0.load(Ordering::Relaxed)) {
            self.deadline = self.deadline.into_iter().chain([Instant::now() + grace]).min();
        }
        self.has_run_out |= self.deadline.is_some_and(|deadline| Instant::now() >= deadline);
        self.has_run_out
    }

    /// The last answer of [`Self::has_run_out`].
    pub(super) fn had_run_out(&self) -> bool {
        self.has_run_out
    }
}
