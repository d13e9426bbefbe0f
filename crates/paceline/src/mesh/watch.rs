//! Carries the alarm from process to process.
//!
//! A process whose alarm is raised leaves a note with the reason in the shared folder, and a process
//! that finds a note raises its own. Whoever then leaves no note is dead or frozen, which is more
//! than a collective can tell about the rank that it waits for.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use paceline_device::transport::Alarm;

use super::Process;
use super::roll_call::{Folder, pause};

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
        thread::scope(|scope| {
            scope.spawn(move || {
                while self.alarm.reason().is_none()
                    && done.recv_timeout(self.interval()) == Err(RecvTimeoutError::Timeout)
                {
                    if let Some(note) = self
                        .notes()
                        .first()
                        .and_then(|&rank| self.folder.read(&self.note_name(rank)))
                    {
                        self.alarm.raise(note);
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

    /// After the alarm: the ranks that show no sign of life. Waiting for the others also lets them
    /// say what they were doing, before a launcher sees this process end and kills them.
    pub fn silent_ranks(&self) -> Vec<usize> {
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
