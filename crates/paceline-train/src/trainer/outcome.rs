//! The result of a training run.

use std::path::PathBuf;

/// How a run ended.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The last step that was taken, now or earlier.
    pub step: u64,
    /// How many of the run's steps were skipped. It is 0 if there was nothing left to do.
    pub skipped: u64,
    /// Why there was no further one.
    pub ending: Ending,
    /// The model's folder, if the run is finished and has one.
    pub model: Option<PathBuf>,
    /// Whether its steps were on chats. It is false if there was nothing left to do.
    pub has_chats: bool,
}

/// Why a run took no further step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It has come to its end.
    Finished,
    /// It had come to its end before, and nothing was left to do.
    AlreadyFinished,
    /// A signal or [`Options::stop_after`](super::Options::stop_after) asked for that.
    Stopped,
}
