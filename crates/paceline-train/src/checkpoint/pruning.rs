//! When older checkpoints may go.
//!
//! The update that ruins the weights is itself finite, so a checkpoint is known to be sound only
//! once a finite step has followed it. Until then the one before it is the way back.

use super::Store;
use super::manifest::Skips;
use crate::run_file::CheckpointSettings;

/// What all ranks know of the run's checkpoints and of its latest steps.
#[derive(Clone)]
pub(super) struct Pruning {
    pub settings: CheckpointSettings,
    /// The last step that changed the weights in this start. It vouches for all steps before it.
    pub last_update: u64,
    pub skips: Skips,
}

impl Pruning {
    /// How many checkpoints to keep, if that of `newest` is the newest. `None` keeps all.
    pub fn keep(&self, newest: u64) -> Option<usize> {
        match self.last_update > newest {
            true => Some(self.settings.keep),
            false => (self.skips.steps == 0).then_some(self.settings.keep.max(2)),
        }
    }

    /// Whether that is more than the settings ask for.
    pub fn keeps_spares(&self, newest: u64) -> bool {
        self.keep(newest) != Some(self.settings.keep)
    }

    /// Removes the others, and returns why it could not. That does not end a run.
    pub fn apply(&self, store: &Store, newest: u64) -> Option<String> {
        let settings = CheckpointSettings { keep: self.keep(newest)?, ..self.settings };
        store.prune(newest, &settings).err().map(|error| error.to_string())
    }
}
