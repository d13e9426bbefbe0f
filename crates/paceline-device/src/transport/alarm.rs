//! How the ranks of a run stop together, and what they say when they do.

use std::fmt::{self, Display};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::pauses::Pauses;
use crate::{Error, Result};

/// What kind of event has raised an [`Alarm`]. Ranks are counted in the world.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// This rank's own work has failed.
    RankFailed(usize),
    /// This rank's wait for others has failed or timed out.
    WaitFailed(usize),
    /// A rank's process has ended without giving a reason.
    ProcessDied,
    /// Anything else, such as the report of another process or of the launcher.
    Other,
}

/// The first reason to stop that this process has learned of. Clones share it, and so do all groups
/// of one world. Once it is raised every wait ends and nothing new starts.
#[derive(Clone, Debug)]
pub struct Alarm {
    reason: Arc<OnceLock<(Cause, String)>>,
    timeout: Duration,
    pauses: Arc<Mutex<Pauses>>,
}

impl Alarm {
    /// The longest that a transport waits before it looks at the alarm again.
    pub const POLL: Duration = Duration::from_millis(20);

    /// An alarm that is raised when a rank has waited `timeout` for another.
    pub fn new(timeout: Duration) -> Self {
        let pauses = Arc::new(Mutex::new(Pauses::new(timeout, Instant::now())));
        Self { reason: Arc::default(), timeout, pauses }
    }

    /// How long a rank waits for another.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Raises it, and returns whether this is the first time. Later reasons are dropped, since they
    /// tend to be consequences.
    pub fn raise(&self, cause: Cause, reason: impl Display) -> bool {
        self.reason.set((cause, reason.to_string())).is_ok()
    }

    /// Why it was raised, if it was.
    pub fn reason(&self) -> Option<&str> {
        self.reason.get().map(|(_, reason)| reason.as_str())
    }

    /// What kind of event has raised it, if one has.
    pub fn cause(&self) -> Option<Cause> {
        self.reason.get().map(|&(cause, _)| cause)
    }

    /// Raises it because the work of world rank `rank` has failed.
    pub fn abort(&self, rank: usize, reason: impl Display) {
        self.raise(Cause::RankFailed(rank), format_args!("rank {rank} failed: {reason}"));
    }

    /// Whether a wait that began `waited` ago has outlasted the timeout. Ask throughout the wait:
    /// a long gap between two calls is taken for a suspension of the process, and does not count.
    pub fn is_overdue(&self, waited: Duration) -> bool {
        let mut pauses = self.pauses.lock().unwrap_or_else(PoisonError::into_inner);
        pauses.awake(waited, Instant::now()) > self.timeout
    }

    /// Fails if the alarm has been raised, or raises it if `waited` is too long.
    pub fn check(&self, wait: &Wait, waited: Duration) -> Result<()> {
        if let Some(reason) = self.reason() {
            return Err(Error::Transport(format!("{wait} when the run stopped: {reason}")));
        }
        if self.is_overdue(waited) {
            let seconds = self.timeout.as_secs_f64();
            return Err(
                self.fail(wait, format_args!("no answer within the timeout of {seconds} s"))
            );
        }
        Ok(())
    }

    /// Raises the alarm because `wait` has ended badly, and returns the error for it.
    pub fn fail(&self, wait: &Wait, cause: impl Display) -> Error {
        let message = format!("{wait}: {cause}");
        self.raise(Cause::WaitFailed(wait.rank), &message);
        Error::Transport(message)
    }
}

/// Who waits for whom, and why. Ranks are counted in the world, as the user knows them.
#[derive(Clone, Debug)]
pub struct Wait {
    /// The rank that waits.
    pub rank: usize,
    /// The ranks that it waits for.
    pub peers: Vec<usize>,
    /// Such as "an all-reduce of the data group".
    pub purpose: String,
}

impl Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} was waiting for {} ({})", self.rank, Ranks(&self.peers), self.purpose)
    }
}

/// Displays as "rank 3" or "ranks 1, 2", and cuts a long list short.
#[derive(Clone, Copy, Debug)]
pub struct Ranks<'a>(pub &'a [usize]);

impl Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let shown: Vec<String> = self.0.iter().take(SHOWN).map(usize::to_string).collect();
        write!(f, "{} {}", if shown.len() == 1 { "rank" } else { "ranks" }, shown.join(", "))?;
        match self.0.len() - shown.len() {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}
