//! When older checkpoints may go.
//!
//! An update can be finite and still make the next step's loss NaN. So a checkpoint is known to be
//! good only after a finite step has followed it, and until then the one before it is kept.

use super::Store;
use super::manifest::Skips;
use crate::run_file::CheckpointSettings;

/// What all ranks know of the run's checkpoints and of its latest steps.
#[derive(Clone)]
pub(super) struct Pruning {
    pub settings: CheckpointSettings,
    /// The last step that updated the weights since this process started. It shows that all earlier
    /// checkpoints are good.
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

    /// Whether [`Self::keep`] keeps more checkpoints than the settings ask for.
    pub fn keeps_spares(&self, newest: u64) -> bool {
        self.keep(newest) != Some(self.settings.keep)
    }

    /// Removes the checkpoints that are not kept. A failure is returned as a warning.
    pub fn apply(&self, store: &Store, newest: u64) -> Option<String> {
        let settings = CheckpointSettings { keep: self.keep(newest)?, ..self.settings };
        store.prune(newest, &settings).err().map(|error| error.to_string())
    }
}
