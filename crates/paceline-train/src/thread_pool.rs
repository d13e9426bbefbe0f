//! The threads on which checkpoints are checked and plans are made.

use std::error::Error as _;
use std::sync::OnceLock;

use crate::{Error, Result};

/// Starts the threads of rayon's global pool, whose first use would panic if they cannot start.
pub(crate) fn start() -> Result<()> {
    static STARTED: OnceLock<Result<()>> = OnceLock::new();
    let start = || match rayon::ThreadPoolBuilder::new().build_global() {
        // The error that has no source says that the pool is running already.
        Err(error) if error.source().is_some() => Err(Error::no_thread(error)),
        _ => Ok(()),
    };
    STARTED.get_or_init(start).clone()
}
