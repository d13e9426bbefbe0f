//! A checkpoint as a Hugging Face folder, one tensor at a time.

use std::path::Path;

use paceline::Group;

use super::write::SealedFile;
use super::{Checkpoint, Kind, Store, manifest, newest};
use crate::hf::Export;
use crate::model::LogicalTensor;
use crate::{Error, Note, Result};

/// Exports the checkpoint at `source`, or the newest of the run there, and returns its step.
pub fn export(source: &Path, target: &Export, note: Note<'_>) -> Result<u64> {
    target.check()?;
    let checkpoint = if Store::step_of(source).is_some() || source.join(manifest::FILE).exists() {
        Checkpoint::open(source)?
    } else {
        newest_of_run(source, note)?
    };
    checkpoint.export(target).map(|()| checkpoint.step())
}

fn newest_of_run(run_dir: &Path, note: Note<'_>) -> Result<Checkpoint> {
    std::fs::read_dir(run_dir).map_err(|cause| Error::reading(run_dir, cause))?;
    let absent = "it holds no checkpoint; name a run.dir, or a folder in its checkpoints/";
    let store = Store::of(run_dir);
    let search = newest(&store, &Group::single(), note)?;
    let checkpoint = search.checkpoint.ok_or_else(|| Error::reading(run_dir, absent))?;
    if store.ruined_steps()?.contains(&checkpoint.step()) {
        let cause = "its checkpoints hold only ruined weights; to export one all the same, name \
                     its folder";
        return Err(Error::reading(run_dir, cause));
    }
    Ok(checkpoint)
}

impl Checkpoint {
    pub(super) fn export(&self, target: &Export) -> Result<()> {
        let source = &mut |tensor: &LogicalTensor| self.whole(Kind::Weights, &tensor.name);
        target.write(self.config(), source, |folder| {
            let write = |(name, bytes): &(String, Vec<u8>)| {
                SealedFile::holding(&folder.join(name), bytes).map(drop)
            };
            self.tokenizer_files()?.iter().try_for_each(write)
        })
    }
}
