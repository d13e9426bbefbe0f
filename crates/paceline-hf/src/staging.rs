//! Publishes a folder whole or not at all, and keeps the user's files in one that it replaces.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use paceline_data::Tokenizer;
use walkdir::WalkDir;

use crate::{INDEX_FILE, WEIGHTS_FILE};

/// A hidden folder that becomes the target by a rename. Its name is fixed, so that the next export
/// clears what a killed one left, and it is locked against an export that is still alive.
pub(crate) struct Staging {
    pub path: PathBuf,
    target: PathBuf,
    _lock: File,
}

impl Staging {
    pub fn beside(target: &Path) -> io::Result<Self> {
        let target = target.canonicalize().or_else(|_| std::path::absolute(target))?;
        let name = target.file_name().unwrap_or_default().to_string_lossy();
        let path = target.with_file_name(format!(".{name}.partial"));
        fs::create_dir_all(&path)?;
        let lock = File::open(&path)?;
        // Some network file systems lock no folders; the export goes ahead there.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(io::Error::other("another process is writing a model there"));
        }
        for entry in fs::read_dir(&path)? {
            let left = entry?.path();
            if left.is_dir() { fs::remove_dir_all(left) } else { fs::remove_file(left) }?;
        }
        Ok(Self { path, target, _lock: lock })
    }

    pub fn publish(self, replace: bool) -> io::Result<()> {
        for entry in WalkDir::new(&self.path).contents_first(true) {
            File::open(entry?.path())?.sync_all()?;
        }
        let parent = self.target.parent().unwrap_or(&self.target);
        if replace {
            self.replace(parent)?;
        } else {
            fs::rename(&self.path, &self.target)?;
        }
        File::open(parent)?.sync_all()
    }

    /// At every moment each of the user's files is in the target or in the folder set aside.
    fn replace(&self, parent: &Path) -> io::Result<()> {
        let old = tempfile::Builder::new().prefix("replaced-model-").tempdir_in(parent)?.keep();
        fs::rename(&self.target, &old)?;
        if let Err(error) = fs::rename(&self.path, &self.target) {
            fs::rename(&old, &self.target)?;
            return Err(error);
        }
        set_replaced_tokenizer_aside(&old, &self.target)?;
        keep_added_files(&old, &self.target)?;
        fs::remove_dir_all(old)
    }
}

/// If `new` has another tokenizer than `old`, moves the files that only the old one has into a
/// folder in `new`, where transformers does not read them. The user may have added some of them.
fn set_replaced_tokenizer_aside(old: &Path, new: &Path) -> io::Result<()> {
    let [was, is] = [old, new].map(|folder| fs::read(folder.join("tokenizer.json")).ok());
    let mut names =
        fs::read_dir(old)?.map(|it| Ok(it?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.retain(|it| Tokenizer::is_file_name(&it.to_string_lossy()) && !new.join(it).is_file());
    if is.is_none() || was == is || names.is_empty() {
        return Ok(());
    }
    let aside = tempfile::Builder::new().prefix("replaced-tokenizer-").tempdir_in(new)?.keep();
    names.iter().try_for_each(|name| fs::rename(old.join(name), aside.join(name)))
}

/// Moves what the folder `old` has and `new` lacks over, apart from weights.
fn keep_added_files(old: &Path, new: &Path) -> io::Result<()> {
    for entry in fs::read_dir(old)? {
        let entry = entry?;
        let (name, target) = (entry.file_name(), new.join(entry.file_name()));
        let text = name.to_string_lossy();
        let shard = text.starts_with("model-0") && text.ends_with(".safetensors");
        if entry.file_type()?.is_dir() && target.is_dir() {
            keep_added_files(&entry.path(), &target)?;
        } else if !shard && text != WEIGHTS_FILE && text != INDEX_FILE && !target.exists() {
            fs::rename(entry.path(), target)?;
        }
    }
    Ok(())
}

impl Drop for Staging {
    fn drop(&mut self) {
        // Gone already if it was published; otherwise the error that led here is the one to report.
        let _ = fs::remove_dir_all(&self.path);
    }
}
