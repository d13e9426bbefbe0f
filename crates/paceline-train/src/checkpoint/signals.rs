//! SIGTERM and SIGINT: the first asks the run to save and stop, and a second ends it at once.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use libc::{SIGINT, SIGTERM, siginfo_t};

use crate::{Error, Result};

/// `timeout` signals its child and then its whole group, which is one request.
const ECHO_MICROSECONDS: u64 = 10_000;

/// When the first signal came from the parent process, and when from anyone else; 0 is not yet.
///
/// They count apart because Slurm and systemd signal every process of a job, and a launcher then
/// passes its own signal on: that too is one request.
static FIRST: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// Says whether this process was asked to stop.
pub(crate) struct StopRequest(());

impl StopRequest {
    /// From now on the first signal does not end the process.
    pub fn listen() -> Result<Self> {
        static INSTALLED: OnceLock<Result<(), String>> = OnceLock::new();
        let install = || {
            let start = Instant::now();
            [SIGTERM, SIGINT].into_iter().try_for_each(|signal| {
                let action = move |info: &siginfo_t| handle(info, start);
                // SAFETY: the action uses only atomics and calls that are allowed in a handler.
                let registered =
                    unsafe { signal_hook_registry::register_sigaction(signal, action) };
                registered
                    .map(drop)
                    .map_err(|cause| format!("cannot handle signal {signal}: {cause}"))
            })
        };
        INSTALLED.get_or_init(install).as_ref().map(|()| Self(())).map_err(Error::failure)
    }

    pub fn has_come(&self) -> bool {
        FIRST.iter().any(|time| time.load(Ordering::Relaxed) > 0)
    }
}

fn handle(info: &siginfo_t, start: Instant) {
    let now = start.elapsed().as_micros() as u64 + 1;
    // SAFETY: both signals carry their sender, which is 0 for the terminal.
    let from_parent = unsafe { info.si_pid() == libc::getppid() };
    let first = &FIRST[usize::from(from_parent)];
    if let Err(first) = first.compare_exchange(0, now, Ordering::Relaxed, Ordering::Relaxed)
        && now.saturating_sub(first) > ECHO_MICROSECONDS
    {
        signal_hook::low_level::exit(128 + info.si_signo);
    }
}
