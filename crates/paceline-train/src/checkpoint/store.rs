//! The `checkpoints/` folder. A checkpoint gains and loses its name `step-…` by one rename each, so
//! that a folder of that name is always whole.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::manifest::{self, Fault, Manifest};
use super::write::SealedFile;
use crate::run_file::CheckpointSettings;
use crate::{Error, Result};

/// Prefixes of a checkpoint's name while it is written, while it is removed, and once set aside.
const PARTIAL: &str = ".partial-";
const PRUNED: &str = "pruned-";
const DAMAGED: &str = "damaged-";
const RUINED: &str = "ruined-";
/// A file in a checkpoint whose weights have turned out to give no finite step.
const RUINED_FILE: &str = "ruined.txt";

/// A run's checkpoints.
#[derive(Clone, Debug)]
pub(crate) struct Store {
    root: PathBuf,
}

fn name(step: u64) -> String {
    format!("step-{step:08}")
}

fn step_named(text: &str) -> Option<u64> {
    text.strip_prefix("step-")?.parse().ok().filter(|&step| name(step) == text)
}

/// The name of the file with a rank's tensors.
pub(super) fn part_name(rank: usize) -> String {
    format!("rank-{rank:05}.safetensors")
}

pub(super) fn is_part(name: &str) -> bool {
    let rank = || name.strip_prefix("rank-")?.strip_suffix(".safetensors")?.parse::<usize>().ok();
    rank().is_some()
}

/// The folders between a checkpoint's `folder` and its file `name`, innermost first.
fn subfolders(folder: &Path, name: &str) -> impl Iterator<Item = PathBuf> {
    name.rmatch_indices('/').map(|(end, _)| folder.join(&name[..end]))
}

impl Store {
    pub fn of(run_dir: &Path) -> Self {
        Self { root: run_dir.join("checkpoints") }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The step of the checkpoint that `folder` is by its name.
    pub(super) fn step_of(folder: &Path) -> Option<u64> {
        step_named(folder.file_name()?.to_str()?)
    }

    pub fn folder(&self, step: u64) -> PathBuf {
        self.root.join(name(step))
    }

    /// Where the ranks write the checkpoint of `step`.
    pub(super) fn partial(&self, step: u64) -> PathBuf {
        self.root.join(format!("{PARTIAL}{}", name(step)))
    }

    /// The steps that have a checkpoint, oldest first.
    pub fn steps(&self) -> Result<Vec<u64>> {
        self.steps_after("")
    }

    /// Those of them that are [marked](Self::mark_ruined).
    pub(super) fn ruined_steps(&self) -> Result<Vec<u64>> {
        let mut steps = self.steps()?;
        steps.retain(|&step| self.is_ruined(step));
        Ok(steps)
    }

    fn is_ruined(&self, step: u64) -> bool {
        self.folder(step).join(RUINED_FILE).exists()
    }

    /// Makes a resume pass over the checkpoint of `step`. Another run's, behind a link, is left alone.
    pub fn mark_ruined(&self, step: u64) -> Result<()> {
        if self.folder(step).is_symlink() {
            return Ok(());
        }
        let text = "These weights give no finite step. While this file is here, Paceline prefers \
                    an earlier checkpoint.\n";
        SealedFile::holding(&self.folder(step).join(RUINED_FILE), text.as_bytes()).map(drop)
    }

    fn steps_after(&self, prefix: &str) -> Result<Vec<u64>> {
        let entries = match fs::read_dir(&self.root).and_then(Iterator::collect) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Vec::new(),
            entries => entries.map_err(|cause| Fault::reading(&self.root, &cause))?,
        };
        let step =
            |entry: fs::DirEntry| step_named(entry.file_name().to_str()?.strip_prefix(prefix)?);
        let mut steps: Vec<u64> = entries.into_iter().filter_map(step).collect();
        steps.sort_unstable();
        Ok(steps)
    }

    /// Renames a partial checkpoint, whose files are all synced, to its final name.
    pub(super) fn publish(&self, manifest: &Manifest) -> Result<()> {
        let (partial, folder) = (self.partial(manifest.step), self.folder(manifest.step));
        let inner = manifest.files.keys().flat_map(|name| subfolders(&partial, name));
        inner.collect::<BTreeSet<_>>().iter().try_for_each(|it| sync_folder(it))?;
        sync_folder(&partial)?;
        fs::rename(&partial, &folder).map_err(|cause| Error::writing(&folder, cause))?;
        sync_folder(&self.root)?;
        sync_folder(self.root.parent().unwrap_or(&self.root))
    }

    /// Removes what `settings` does not keep, given that the checkpoint of step `good` is sound.
    pub(super) fn prune(&self, good: u64, settings: &CheckpointSettings) -> Result<()> {
        let steps = self.steps()?.into_iter().rev().filter(|&step| step <= good);
        let is_kept = |step: &u64| step.checked_rem(settings.keep_every) == Some(0);
        for step in steps.skip(settings.keep).filter(|step| !is_kept(step)) {
            remove(&self.rename(step, PRUNED)?)?;
        }
        Ok(())
    }

    /// Moves a checkpoint that was passed over out of the run's way, and says where to.
    pub fn set_aside(&self, step: u64) -> Result<PathBuf> {
        self.rename(step, if self.is_ruined(step) { RUINED } else { DAMAGED })
    }

    fn rename(&self, step: u64, prefix: &str) -> Result<PathBuf> {
        let first = self.root.join(format!("{prefix}{}", name(step)));
        let (mut target, mut count) = (first.clone(), 1);
        while target.symlink_metadata().is_ok() {
            count += 1;
            target = first.with_extension(count.to_string());
        }
        fs::rename(self.folder(step), &target).map_err(|cause| Error::writing(&target, cause))?;
        Ok(target)
    }

    /// Removes what a run that was killed or failed had half written or half removed.
    pub fn sweep(&self) -> Result<()> {
        for prefix in [PARTIAL, PRUNED] {
            for step in self.steps_after(prefix)? {
                remove(&self.root.join(format!("{prefix}{}", name(step))))?;
            }
        }
        Ok(())
    }
}

/// Removes a checkpoint's own files, and its folder unless the user has put others there. Of a
/// link to another run's checkpoint, only the link goes.
fn remove(folder: &Path) -> Result<()> {
    let attempt = || {
        if folder.is_symlink() {
            return fs::remove_file(folder);
        }
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_name().to_str().is_some_and(is_part) {
                fs::remove_file(entry.path())?;
            }
        }
        // The manifest goes last, so that a removal that was cut short can be finished.
        let mut names = manifest::listed_files(folder)?;
        names.retain(|name| !subfolders(folder, name).any(|it| it.is_symlink()));
        for name in names.iter().map(String::as_str).chain([RUINED_FILE, manifest::FILE]) {
            unless_gone_or_in_use(fs::remove_file(folder.join(name)))?;
            subfolders(folder, name)
                .try_for_each(|it| unless_gone_or_in_use(fs::remove_dir(it)))?;
        }
        unless_gone_or_in_use(fs::remove_dir(folder))
    };
    attempt()
        .map_err(|cause| Error::failure(format!("cannot remove {}: {cause}", folder.display())))
}

/// It is no failure to find nothing to remove, or a folder that still holds something.
fn unless_gone_or_in_use(removal: io::Result<()>) -> io::Result<()> {
    use io::ErrorKind::{DirectoryNotEmpty, NotFound};
    match removal {
        Err(cause) if matches!(cause.kind(), NotFound | DirectoryNotEmpty) => Ok(()),
        removal => removal,
    }
}

fn sync_folder(folder: &Path) -> Result<()> {
    use io::ErrorKind::{InvalidInput, Unsupported};
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        // Some network file systems have no such call, and store a rename before they answer.
        Err(cause) if matches!(cause.kind(), InvalidInput | Unsupported) => Ok(()),
        synced => synced.map_err(|cause| Error::writing(folder, cause)),
    }
}
