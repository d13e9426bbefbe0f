//! Errors, sorted by whose move it is: the user's input, or something that failed while running.

use std::fmt::Display;
use std::path::Path;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A message for the user, with the cause and, where there is one, the way out.
#[derive(Debug, thiserror::Error)]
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
}

impl From<paceline::Error> for Error {
    fn from(error: paceline::Error) -> Self {
        match error {
            paceline::Error::Invalid { .. } | paceline::Error::Unavailable(_) => Self::input(error),
            _ => Self::failure(error),
        }
    }
}
