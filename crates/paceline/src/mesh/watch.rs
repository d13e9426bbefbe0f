//! Carries the alarm from process to process.
//!
//! A process whose alarm is raised leaves a note with the reason in the shared folder, and a process
//! that finds a note raises its own. Whoever then leaves no note is dead or frozen, which is more
//! than a collective can tell about the rank that it waits for.

use std::fmt::Display;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use paceline_device::transport::{Alarm, Ranks};

use super::Process;
use super::pulse::Neighbours;
use super::roll_call::{Folder, pause};
use crate::Error;

pub(super) struct Watch<'a> {
    pub folder: &'a Folder,
    pub process: Process,
    pub alarm: &'a Alarm,
    /// The launch's token, so that notes of an earlier one are passed over.
    pub launch: &'a str,
}

impl Watch<'_> {
    /// Runs `work` while a second thread keeps watch.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let (working, done) = mpsc::channel::<()>();
        let neighbours = Neighbours::find(self.folder, self.process);
        thread::scope(|scope| {
            scope.spawn(move || {
                while self.alarm.reason().is_none()
                    && done.recv_timeout(self.interval()) == Err(RecvTimeoutError::Timeout)
                {
                    if let Some(news) = self.news(&neighbours) {
                        self.alarm.raise(news);
                    }
                }
                if let Some(reason) = self.alarm.reason() {
                    // If it cannot be written, the others still stop at their timeout.
                    let _ = self.folder.write(&self.note_name(self.process.rank), reason);
                }
            });
            let _working = working;
            work()
        })
    }

    /// Why another rank has stopped, if one has.
    fn news(&self, neighbours: &Neighbours) -> Option<String> {
        // A rank leaves its note before it ends, so its own words are found if it had any.
        let death = neighbours.dead().map(|rank| format!("rank {rank} has died"));
        self.notes().first().and_then(|&rank| self.folder.read(&self.note_name(rank))).or(death)
    }

    /// Adds the ranks that show no sign of life to an error that this rank met in a wait.
    pub fn explain<E: From<Error> + Display>(&self, error: E) -> E {
        let silent = self.silent_ranks();
        let own_failure = format!("rank {} failed", self.process.rank);
        if silent.is_empty()
            || self.alarm.reason().is_some_and(|reason| reason.starts_with(&own_failure))
        {
            return error;
        }
        Error::Transport(format!("{error}; no sign of life from {}", Ranks(&silent))).into()
    }

    /// After the alarm: the ranks that show no sign of life. Waiting for the others also lets them
    /// say what they were doing, before a launcher sees this process end and kills them.
    fn silent_ranks(&self) -> Vec<usize> {
        let began = Instant::now();
        loop {
            let notes = self.notes();
            let silent: Vec<usize> = (0..self.process.world_size)
                .filter(|rank| notes.binary_search(rank).is_err())
                .collect();
            if silent.is_empty()
                || began.elapsed() > Duration::from_millis(500) + 2 * self.interval()
            {
                return silent.into_iter().filter(|&rank| rank != self.process.rank).collect();
            }
            thread::sleep(pause(self.process.world_size));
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
