//! The signals that ask a run to save and stop. Asking twice by hand ends it at once.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use libc::{
    SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, c_int, siginfo_t,
};

use paceline_train::{Error, Result};

/// Signals that users send. A second one of these ends the process at once.
const COMMANDS: [c_int; 3] = [SIGTERM, SIGINT, SIGQUIT];
/// What terminals and schedulers send to say that the end is near. It may come many times: a
/// terminal that closes and its shell each send SIGHUP, and SIGXCPU comes every second.
const NOTICES: [c_int; 5] = [SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM];

/// Signals this close together count as one, since `timeout` signals its child and then its group.
const ECHO_MICROSECONDS: u64 = 10_000;

static HAS_COME: AtomicBool = AtomicBool::new(false);

/// When the first command came from the parent process, and when from anyone else; 0 is not yet.
///
/// They count apart because Slurm and systemd signal every process of a job, and a launcher then
/// passes its own signal on: that too is one request.
static FIRST: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// The signals to handle. One that the process was started to ignore, as SIGHUP is under `nohup`,
/// is not among them. SIGTERM and SIGINT always are: a script's `&` ignores SIGINT unasked.
pub(super) fn stop_signals() -> impl Iterator<Item = c_int> {
    let is_ignored = |signal| {
        // SAFETY: zeros are a valid `sigaction`, and without a new action the call only reads.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0
                && action.sa_sigaction == libc::SIG_IGN
        }
    };
    let all = COMMANDS.into_iter().chain(NOTICES);
    all.filter(move |&signal| matches!(signal, SIGTERM | SIGINT) || !is_ignored(signal))
}

/// From now on the first signal does not end the process, but sets the flag that this returns.
pub fn listen_for_stop() -> Result<&'static AtomicBool> {
    static INSTALLED: OnceLock<Result<()>> = OnceLock::new();
    let install = || {
        // A write past `ulimit -f` then fails as any other does, and does not end the process.
        // SAFETY: ignoring a signal runs no code.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        let start = Instant::now();
        stop_signals().try_for_each(|signal| {
            let action = move |info: &siginfo_t| handle(info, start);
            // SAFETY: the action uses only atomics and calls that are allowed in a handler.
            let registered = unsafe { signal_hook_registry::register_sigaction(signal, action) };
            let failed = |cause| Error::failure(format!("cannot handle signal {signal}: {cause}"));
            registered.map(drop).map_err(failed)
        })
    };
    INSTALLED.get_or_init(install).clone().map(|()| &HAS_COME)
}

fn handle(info: &siginfo_t, start: Instant) {
    HAS_COME.store(true, Ordering::Relaxed);
    if !COMMANDS.contains(&info.si_signo) {
        return;
    }
    let now = start.elapsed().as_micros() as u64 + 1;
    // SAFETY: these signals carry their sender, which is 0 for the terminal.
    let from_parent = unsafe { info.si_pid() == libc::getppid() };
    let first = &FIRST[usize::from(from_parent)];
    if let Err(first) = first.compare_exchange(0, now, Ordering::Relaxed, Ordering::Relaxed)
        && now.saturating_sub(first) > ECHO_MICROSECONDS
    {
        signal_hook::low_level::exit(128 + info.si_signo);
    }
}
