//! How the tape notices that weights, which live outside it, have changed under it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, Result};

/// Counts the changes to some weights. Clones share the count.
#[derive(Clone, Default)]
pub(crate) struct Version(Arc<AtomicU64>);

impl Version {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn advance(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    /// For an op that reads the weights now, and adds to their gradient if it `trains` them.
    pub fn stamp(&self, trains: bool) -> Stamp {
        Stamp { version: self.clone(), seen: self.get(), trains }
    }
}

/// Which weights a forward read. Backward reads them again, so they must not have changed.
#[derive(Clone)]
pub(crate) struct Stamp {
    version: Version,
    seen: u64,
    pub(super) trains: bool,
}

impl Stamp {
    pub(super) fn check_all(stamps: &[Self], op: &str) -> Result<()> {
        if stamps.iter().all(|stamp| stamp.version.get() == stamp.seen) {
            return Ok(());
        }
        let reason = "its weights changed between forward and backward; step after backward";
        Err(Error::invalid(op, reason))
    }
}
