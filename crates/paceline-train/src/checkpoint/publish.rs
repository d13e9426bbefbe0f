//! The first rank's part in a save: it turns the ranks' files into a checkpoint.

use std::fs;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Store;
use super::manifest::{self, Manifest, Seal};
use super::pruning::Pruning;
use super::room::{self, Needs};
use super::store::part_name;
use super::write::SealedFile;
use crate::run_file::Run;
use crate::{Error, Result};

/// Trouble that does not end the run, such as older checkpoints that could not be pruned.
pub(super) type Warning = Option<String>;

/// What a rank says of its file.
#[derive(Serialize, Deserialize)]
pub(super) struct RankFile {
    pub seal: Seal,
    pub values: usize,
    pub held_up: Duration,
}

/// What the first rank needs to turn the ranks' files into a checkpoint.
pub(super) struct Publisher {
    pub store: Store,
    /// The tokenizer's files and any carried tensors: paths from a checkpoint, with their content.
    pub side_files: Vec<(String, Vec<u8>)>,
    /// How many values the ranks' files must hold together.
    pub values: usize,
    /// How many weights the exported model and its adapter have.
    pub parameters: usize,
}

impl Publisher {
    /// Whether the disk will hold what `run` saves after step `done`, if the ranks' files take
    /// `tensor_bytes` together.
    pub fn check_room(&self, run: &Run, done: u64, tensor_bytes: usize) -> Result<Warning> {
        let Some(free) = room::free_bytes(self.store.root()) else { return Ok(None) };
        let beside: usize = self.side_files.iter().map(|(_, bytes)| bytes.len()).sum();
        let needs = Needs {
            settings: &run.checkpoint,
            done,
            last: run.train.steps,
            existing: self.store.steps()?.len() as u64,
            checkpoint_bytes: (tensor_bytes + beside) as u64,
            model_bytes: (self.parameters * size_of::<f32>() + beside) as u64,
        };
        needs.check(&run.run.dir, free)
    }

    pub fn publish(
        &self,
        mut manifest: Manifest,
        parts: &[RankFile],
        pruning: &Pruning,
    ) -> Result<Warning> {
        let (step, folder) = (manifest.step, self.store.partial(manifest.step));
        let values: usize = parts.iter().map(|part| part.values).sum();
        if values != self.values {
            return Err(Error::failure(format!(
                "the ranks wrote {values} of {} values",
                self.values
            )));
        }
        for (rank, part) in parts.iter().enumerate() {
            let path = folder.join(part_name(rank));
            // Opening the file also refreshes a network file system's cache.
            fs::File::open(&path).map_err(|cause| {
                Error::reading(&path, format!("{cause}; all ranks must share run.dir"))
            })?;
            manifest.files.insert(part_name(rank), part.seal);
        }
        let seals = self.side_files.iter().map(|(name, bytes)| (name.clone(), Seal::of(bytes)));
        manifest.files.extend(seals);
        // The manifest is written first, so that a clean-up after a crash knows which files to
        // remove.
        SealedFile::holding(&folder.join(manifest::FILE), manifest.text().as_bytes())?;
        for (name, bytes) in &self.side_files {
            SealedFile::holding(&folder.join(name), bytes)?;
        }
        self.store.publish(&manifest)?;
        Ok(pruning.apply(&self.store, step))
    }
}
