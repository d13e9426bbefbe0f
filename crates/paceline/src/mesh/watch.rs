//! Carries the alarm from process to process.
//!
//! A process whose alarm is raised leaves a note with the reason in the shared folder, and a process
//! that finds a note raises its own. Whoever then leaves no note is dead or frozen, which is more
//! than a collective can tell about the rank that it waits for.

use std::fmt::Display;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use paceline_device::transport::{Alarm, Cause, Ranks};

use super::Process;
use super::doorbell::Doorbell;
use super::pulse::Neighbours;
use super::rendezvous::{Folder, pause};
use crate::{Error, Result};

/// A note's first line, which says whether the reason below it is that a process has died.
const DEATH: &str = "death";
const FAILURE: &str = "failure";

pub(super) struct Watch<'a> {
    pub folder: &'a Folder,
    pub process: Process,
    pub alarm: &'a Alarm,
    /// The launch's token, so that notes of an earlier one are passed over.
    pub launch: &'a str,
}

impl Watch<'_> {
    /// Runs `work` while a second thread keeps watch.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let (working, done) = mpsc::channel::<()>();
        let neighbours = Neighbours::find(self.folder, self.process);
        let mut doorbell = Doorbell::join(self.launch);
        thread::scope(|scope| {
            let watch = move || {
                while self.alarm.reason().is_none()
                    && done.recv_timeout(self.interval()) == Err(RecvTimeoutError::Timeout)
                {
                    if doorbell.must_look()
                        && let Some((cause, reason)) = self.news(&neighbours)
                    {
                        self.alarm.raise(cause, reason);
                    }
                }
                if let Some(reason) = self.alarm.reason() {
                    let kind = if self.knows_of_a_death() { DEATH } else { FAILURE };
                    let note = format!("{kind}\n{reason}");
                    // If it cannot be written, the others still stop at their timeout.
                    let _ = self.folder.write(&self.note_name(self.process.rank), &note);
                }
            };
            let failed = |error| Error::Backend(format!("cannot start a thread: {error}"));
            thread::Builder::new().spawn_scoped(scope, watch).map_err(failed)?;
            let _working = working;
            Ok(work())
        })
    }

    /// Why another rank has stopped, if one has.
    fn news(&self, neighbours: &Neighbours) -> Option<(Cause, String)> {
        // A rank leaves its note before it ends, so its own words are found if it had any.
        let death =
            neighbours.dead().map(|rank| (Cause::ProcessDied, format!("rank {rank} has died")));
        let note = self.notes().first().and_then(|&rank| self.folder.read(&self.note_name(rank)));
        let reported =
            note.as_deref().and_then(|note| note.split_once('\n')).map(|(kind, reason)| {
                (if kind == DEATH { Cause::ProcessDied } else { Cause::Other }, reason.to_owned())
            });
        reported.or(death)
    }

    fn knows_of_a_death(&self) -> bool {
        self.alarm.cause() == Some(Cause::ProcessDied)
    }

    /// Adds the ranks that show no sign of life to an error that this rank met in a wait.
    pub fn explain<E: From<Error> + Display>(&self, error: E) -> E {
        let silent = self.silent_ranks();
        if silent.is_empty() || self.alarm.cause() == Some(Cause::RankFailed(self.process.rank)) {
            return error;
        }
        Error::Transport(format!("{error}; no sign of life from {}", Ranks(&silent))).into()
    }

    /// After the alarm: the ranks that show no sign of life. Waiting for the others also lets them
    /// say what they were doing, before a launcher sees this process end and kills them.
    fn silent_ranks(&self) -> Vec<usize> {
        let (began, Process { rank: own, world_size, .. }) = (Instant::now(), self.process);
        let known_dead = usize::from(self.knows_of_a_death());
        loop {
            let notes = self.notes();
            let is_silent = |rank: &usize| *rank != own && notes.binary_search(rank).is_err();
            let silent: Vec<usize> = (0..world_size).filter(is_silent).collect();
            if silent.len() <= known_dead {
                return Vec::new();
            }
            if began.elapsed() > Duration::from_millis(500) + 3 * self.interval() {
                return silent;
            }
            thread::sleep(pause(world_size));
        }
    }

    fn interval(&self) -> Duration {
        pause(self.process.world_size).max(Duration::from_millis(100))
    }

    fn note_name(&self, rank: usize) -> String {
        format!("stopped-{}-{rank}", self.launch)
    }

    /// The ranks that have left a note, in order.
    fn notes(&self) -> Vec<usize> {
        let names = self.folder.list(&format!("stopped-{}-", self.launch));
        let mut ranks: Vec<usize> = names.iter().filter_map(|rank| rank.parse().ok()).collect();
        ranks.sort_unstable();
        ranks
    }
}
