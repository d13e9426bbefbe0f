//! The options of a training run that are not in its run file.

use std::sync::atomic::AtomicBool;

use crate::Result;

/// What the command line adds to the run file.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Reports where one step's time goes.
    pub profile: bool,
    /// Saves and stops after this step.
    pub stop_after: Option<u64>,
    /// Carries on from a checkpoint although the settings differ from its own.
    pub accept_changes: bool,
    /// Installs the signal handlers, just before the first step. When the flag that it returns is
    /// set, the run saves and stops.
    pub listen_for_stop: Option<fn() -> Result<&'static AtomicBool>>,
}
