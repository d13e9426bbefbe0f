//! The one error type of the library.

use std::fmt::{self, Display};

/// The result of anything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in words that name the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An op was given arguments that it cannot work with.
    #[error("{op}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The op's name.
        op: String,
        /// What is wrong, with the numbers.
        reason: String,
    },
    /// The device has too little memory.
    #[error("{device} is out of memory: {} needed, {} available", Bytes(*needed), Bytes(*available))]
    #[non_exhaustive]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// Bytes that the arena would have to span.
        needed: usize,
        /// Bytes that it can span.
        available: usize,
    },
    /// A device, library or feature is missing on this machine.
    #[error("{0}")]
    Unavailable(String),
    /// A driver or library failed.
    #[error("{0}")]
    Backend(String),
    /// Another rank failed, or did not answer in time.
    #[error("{0}")]
    Transport(String),
    /// A file could not be read or written.
    #[error("{0}")]
    File(String),
}

impl Error {
    /// An [`Error::Invalid`], as an op of your own should return for bad arguments.
    pub fn invalid(op: impl Display, reason: impl Display) -> Self {
        Self::Invalid { op: op.to_string(), reason: reason.to_string() }
    }

    /// An [`Error::OutOfMemory`].
    pub fn out_of_memory(device: impl Display, needed: usize, available: usize) -> Self {
        Self::OutOfMemory { device: device.to_string(), needed, available }
    }
}

/// Displays a number of bytes in the largest binary unit that it fills.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub usize);

impl Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        match self.0.checked_ilog2().unwrap_or(0) / 10 {
            0 => write!(f, "{} B", self.0),
            power => {
                let amount = self.0 as f64 / 1024_f64.powi(power as i32);
                write!(f, "{amount:.1} {}", UNITS[power as usize - 1])
            }
        }
    }
}
