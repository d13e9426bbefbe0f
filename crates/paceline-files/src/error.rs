//! Errors of two kinds: bad input from the user, and failures while running.

use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The result of anything that reads or runs what a user gives.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A message for the user, with the cause and, where there is one, the way out.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    /// Something that the user gave cannot work as it is.
    #[error("{0}")]
    Input(String),
    /// The input was acceptable, and the work failed.
    #[error("{0}")]
    Failure(String),
}

impl Error {
    /// Bad input.
    pub fn input(message: impl Display) -> Self {
        Self::Input(message.to_string())
    }

    /// A failure while running.
    pub fn failure(message: impl Display) -> Self {
        Self::Failure(message.to_string())
    }

    /// A file of the user's that cannot be read, or whose content is wrong.
    pub fn reading(path: &Path, cause: impl Display) -> Self {
        Self::Input(format!("{}: {cause}", path.display()))
    }

    /// A file that could not be written.
    pub fn writing(path: &Path, cause: impl Display) -> Self {
        Self::Failure(format!("cannot write {}: {cause}", path.display()))
    }

    /// A thread that the system would not start.
    pub fn no_thread(cause: impl Display) -> Self {
        Self::Failure(format!(
            "cannot start a thread: {cause}; see the limits of `ulimit -u` and `ulimit -v`"
        ))
    }

    /// The same kind of error, with a further `line`.
    pub fn followed_by(self, line: impl Display) -> Self {
        match self {
            Self::Input(message) => Self::Input(format!("{message}\n{line}")),
            Self::Failure(message) => Self::Failure(format!("{message}\n{line}")),
        }
    }
}

/// The library's ops that validate the user's input directly: the launcher's variables, the
/// parallel degrees, a block's split over them, and `run.threads`. Any other op's refusal is a bug
/// of ours.
const CHECKS_OF_INPUT: [&str; 4] = ["launch", "layout", "block", "threads"];

impl From<paceline_device::Error> for Error {
    fn from(error: paceline_device::Error) -> Self {
        match &error {
            paceline_device::Error::Invalid { op, .. }
                if CHECKS_OF_INPUT.contains(&op.as_str()) =>
            {
                Self::input(error)
            }
            paceline_device::Error::Unavailable(_) => Self::input(error),
            _ => Self::failure(error),
        }
    }
}
