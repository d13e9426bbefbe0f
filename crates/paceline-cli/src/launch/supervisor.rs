//! Runs a process for each rank, and leaves none behind.

use std::io::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use libc::c_int;
use paceline_device::transport::{Alarm, Ranks};

use super::signals::stop_signals;
use paceline_train::{Error, Result};

/// The exit status of a rank that has refused its input.
const BAD_INPUT: i32 = 2;

/// From now on the signals that stop a run do not end this process, but leave their number in the
/// result.
pub(super) fn stop_requests() -> Result<Arc<AtomicUsize>> {
    let request = Arc::default();
    for signal in stop_signals() {
        signal_hook::flag::register_usize(signal, Arc::clone(&request), signal as usize)
            .map_err(|error| Error::failure(format!("cannot handle signal {signal}: {error}")))?;
    }
    Ok(request)
}

/// A rank's process. Dropping it kills it, if it still runs.
struct Rank {
    child: Child,
    status: Option<ExitStatus>,
}

impl Rank {
    fn start(rank: usize, mut command: Command) -> Result<Self> {
        // In a process group of its own it gets a Ctrl-C once, from here, and not from the terminal too.
        command.stdin(Stdio::piped()).process_group(0);
        #[cfg(target_os = "linux")]
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe {
            command.pre_exec(|| match libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            });
        }
        let child = command
            .spawn()
            .map_err(|error| Error::failure(format!("cannot start rank {rank}: {error}")))?;
        Ok(Self { child, status: None })
    }

    fn is_running(&mut self) -> bool {
        self.status = self.status.or_else(|| self.child.try_wait().ok().flatten());
        self.status.is_none()
    }

    fn signal(&mut self, signal: c_int) {
        if self.is_running() {
            // SAFETY: the child has not been waited for, so its id is still its own.
            unsafe { libc::kill(self.child.id() as libc::pid_t, signal) };
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if self.is_running() {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

/// Runs the commands as ranks 0, 1, ... until all have ended, and passes on to them each signal that
/// turns up in `request`. When one fails, the others get a line on their standard input that says
/// so, and `grace` in which to say what they were waiting for.
pub(super) fn supervise(
    commands: impl Iterator<Item = Command>,
    grace: Duration,
    request: &AtomicUsize,
) -> Result<()> {
    let mut ranks: Vec<Rank> = commands
        .enumerate()
        .map(|(rank, command)| Rank::start(rank, command))
        .collect::<Result<_>>()?;
    let mut failure: Option<(String, Instant)> = None;
    loop {
        let running: Vec<usize> =
            (0..ranks.len()).filter(|&rank| ranks[rank].is_running()).collect();
        if let (None, Some(news)) = (&failure, first_failure(&ranks)) {
            for input in ranks.iter_mut().filter_map(|rank| rank.child.stdin.as_mut()) {
                let _ = writeln!(input, "{news}");
            }
            failure = Some((news, Instant::now()));
        }
        match &failure {
            None if running.is_empty() => return Ok(()),
            Some((news, at)) if running.is_empty() || at.elapsed() > grace => {
                return Err(verdict(&ranks, news, &running));
            }
            _ => thread::sleep(Alarm::POLL),
        }
        if let signal @ 1.. = request.swap(0, Ordering::Relaxed) {
            ranks.iter_mut().for_each(|rank| rank.signal(signal as c_int));
        }
    }
}

/// Of ranks that were found dead together, one that was killed is the likeliest cause.
fn first_failure(ranks: &[Rank]) -> Option<String> {
    let failed = ranks
        .iter()
        .enumerate()
        .filter_map(|(rank, it)| Some((rank, it.status.filter(|status| !status.success())?)));
    let (rank, status) = failed.min_by_key(|(_, status)| status.signal().is_none())?;
    Some(match status.signal() {
        Some(signal) => format!("rank {rank} was killed by signal {signal}"),
        None => format!("rank {rank} exited with status {}", status.code().unwrap_or(1)),
    })
}

fn verdict(ranks: &[Rank], news: &str, stuck: &[usize]) -> Error {
    let killed = if stuck.is_empty() {
        String::new()
    } else {
        format!("; {} did not stop and had to be killed", Ranks(stuck))
    };
    let is_bad_input =
        ranks.iter().any(|rank| rank.status.is_some_and(|status| status.code() == Some(BAD_INPUT)));
    let message = format!("the run stopped: {news}{killed}");
    if is_bad_input { Error::Input(message) } else { Error::Failure(message) }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Runs shell scripts as the ranks, and returns the outcome with their folder.
    fn run(scripts: &[&str], request: &AtomicUsize) -> (Result<()>, tempfile::TempDir) {
        let dir = tempfile::tempdir().unwrap();
        let command = |script: &&str| {
            let mut command = Command::new("sh");
            command.args(["-c", script]).current_dir(dir.path());
            command
        };
        (supervise(scripts.iter().map(command), Duration::from_secs(1), request), dir)
    }

    #[test]
    fn it_succeeds_when_all_ranks_do_and_keeps_their_kind_of_failure() {
        let outcome = |scripts| run(scripts, &AtomicUsize::new(0)).0;
        assert!(outcome(&["true", "sleep 0.1"]).is_ok());
        assert!(matches!(outcome(&["true", "exit 2"]), Err(Error::Input(_))));
        assert!(matches!(outcome(&["exit 1", "true"]), Err(Error::Failure(_))));
    }

    #[test]
    fn the_others_are_told_of_a_death_and_a_frozen_one_is_killed() {
        let dying = "until [ -s frozen ]; do sleep 0.02; done; kill -KILL $$";
        let scripts =
            ["read news; echo $news > heard; exit 1", dying, "echo $$ > frozen; kill -STOP $$"];
        let (outcome, dir) = run(&scripts, &AtomicUsize::new(0));
        let read = |name| fs::read_to_string(dir.path().join(name)).unwrap();
        let expected = "the run stopped: rank 1 was killed by signal 9; rank 2 did not stop and had to be killed";
        assert_eq!(outcome.unwrap_err().to_string(), expected);
        assert_eq!(read("heard"), "rank 1 was killed by signal 9\n");
        // SAFETY: signal 0 only asks whether the process exists.
        assert_eq!(unsafe { libc::kill(read("frozen").trim().parse().unwrap(), 0) }, -1);
    }

    #[test]
    fn a_request_to_stop_reaches_every_rank() {
        let (outcome, _) = run(&["exec sleep 60"; 2], &AtomicUsize::new(libc::SIGTERM as usize));
        let message = outcome.unwrap_err().to_string();
        assert!(message.ends_with("was killed by signal 15"), "{message}");
    }
}
