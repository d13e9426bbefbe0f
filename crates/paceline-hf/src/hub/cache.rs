//! One model in the hub cache: contents in `blobs/`, links to them in `snapshots/COMMIT/`, the
//! commit of each branch and tag in `refs/`, and files known to be absent in `.no_exist/COMMIT/`.
//!
//! Everything is written under a name of its own and then renamed, so no two processes ever write
//! to one file. Locks only spare a second download, since cluster file systems often lack them.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::{Builder, NamedTempFile};

use super::blob::{Blob, is_hash};
use super::revision::is_commit;

/// The content of a marker in `.no_exist/` when the hub itself has confirmed the file's absence.
const CONFIRMED: &str = "EntryNotFound";
/// A partial download that has not changed for this long is taken to be abandoned.
const ABANDONED: Duration = Duration::from_secs(15 * 60);

pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

/// What the cache knows of one file of a commit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Entry {
    Sound,
    /// It does not have the hash that it is stored under.
    Damaged,
    /// The hub has said that there is no such file.
    Absent,
    /// Another program has marked it as absent, perhaps after a proxy's passing 404.
    Doubtful,
    Unknown,
}

impl Cache {
    pub fn new(cache: &Path, model: &str) -> Self {
        let folder = format!("models--{}", model.replace('/', "--"));
        Self { root: cache.join(&folder), locks: cache.join(".locks").join(folder) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// The commit that `revision` stood for when the hub was last asked.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return self.snapshot(revision).is_dir().then(|| revision.to_owned());
        }
        let text = fs::read_to_string(self.root.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_hash(commit))
    }

    /// A complete cache may be read-only, so failing to write this is no error.
    pub fn set_commit(&self, revision: &str, commit: &str) {
        if !is_commit(revision) && self.commit(revision).as_deref() != Some(commit) {
            let _ = self.write(&self.root.join("refs").join(revision), commit);
        }
    }

    /// What is known of `file`. Unless it holds weights, its hash is checked on each use.
    pub fn entry(&self, commit: &str, file: &str) -> Entry {
        let link = self.snapshot(commit).join(file);
        let Some(data) = fs::metadata(&link).ok().filter(fs::Metadata::is_file) else {
            return match fs::read_to_string(self.marker(commit, file)) {
                Ok(text) if text == CONFIRMED => Entry::Absent,
                Ok(_) => Entry::Doubtful,
                Err(_) => Entry::Unknown,
            };
        };
        // A cache that was copied without its links has no hashes.
        let target = fs::read_link(&link).unwrap_or_default();
        let hash = target.file_name().unwrap_or_default().to_string_lossy().into_owned();
        // A file that cannot be read is for its reader to report.
        match is_sound(&link, file, &Blob { hash, bytes: data.len() }) {
            Ok(false) => Entry::Damaged,
            _ => Entry::Sound,
        }
    }

    /// The marker only saves a request, so failing to write it is no error.
    pub fn note_absence(&self, commit: &str, file: &str) {
        let _ = self.write(&self.marker(commit, file), CONFIRMED);
    }

    /// Whether `blob`, the content of `file`, is stored.
    pub fn holds(&self, file: &str, blob: &Blob) -> bool {
        is_sound(&self.blobs().join(&blob.hash), file, blob).unwrap_or(false)
    }

    /// Takes `huggingface_hub`'s lock on `blob`, where there are locks. It lasts as long as the
    /// returned file.
    pub fn lock(&self, blob: &Blob, before_waiting: impl FnOnce()) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let file = File::create(self.locks.join(format!("{}.lock", blob.hash))).ok()?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            before_waiting();
            file.lock().ok()?;
        }
        Some(file)
    }

    /// A new file to download `blob` into. With `resume` it begins as a copy of the longest one
    /// that another process has left, or may still be writing.
    pub fn partial<'a>(&'a self, blob: &'a Blob, resume: bool) -> io::Result<Partial<'a>> {
        let earlier = self.partials(blob).into_iter().filter(|_| resume);
        let earlier = earlier.filter_map(|path| Some((fs::metadata(&path).ok()?, path)));
        let longest = earlier.max_by_key(|(data, _)| data.len());
        let (mut file, path) = self.temporary(&partial_prefix(blob))?.keep()?;
        if let Some((data, source)) = longest {
            // Even an incomplete copy is a valid prefix to resume from.
            let copy = |source: File| io::copy(&mut source.take(blob.bytes), &mut file);
            let age = data.modified().ok().and_then(|time| time.elapsed().ok());
            if File::open(&source).and_then(copy).is_ok() && age > Some(ABANDONED) {
                let _ = fs::remove_file(source);
            }
        }
        Ok(Partial { cache: self, blob, file, path })
    }

    /// Gives a stored blob its name in a snapshot.
    pub fn link(&self, commit: &str, file: &str, blob: &Blob) -> io::Result<()> {
        let link = self.snapshot(commit).join(file);
        let up = "../".repeat(1 + Path::new(file).components().count());
        let target = Path::new(&up).join("blobs").join(&blob.hash);
        if fs::read_link(&link).ok().as_ref() != Some(&target) {
            make_parent(&link)?;
            let new = Builder::new().make_in(self.blobs(), |path| symlink(&target, path))?;
            new.persist(&link)?;
        }
        let _ = fs::remove_file(self.marker(commit, file));
        Ok(())
    }

    fn blobs(&self) -> PathBuf {
        self.root.join("blobs")
    }

    fn marker(&self, commit: &str, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(file)
    }

    /// Every process's partial file of `blob`, and the one that older clients share.
    fn partials(&self, blob: &Blob) -> Vec<PathBuf> {
        let (prefix, shared) = (partial_prefix(blob), format!("{}.incomplete", blob.hash));
        let entries = fs::read_dir(self.blobs()).into_iter().flatten().flatten();
        let partials = entries.filter(|entry| {
            entry.file_name().to_str().is_some_and(|it| it.starts_with(&prefix) || it == shared)
        });
        partials.map(|entry| entry.path()).collect()
    }

    /// The umask decides who may read it, since a cache may serve many users.
    fn temporary(&self, prefix: &str) -> io::Result<NamedTempFile> {
        fs::create_dir_all(self.blobs())?;
        (Builder::new().prefix(prefix).suffix(".incomplete"))
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(self.blobs())
    }

    fn write(&self, path: &Path, text: &str) -> io::Result<()> {
        let mut file = self.temporary(".")?;
        file.write_all(text.as_bytes())?;
        make_parent(path)?;
        Ok(file.persist(path).map(drop)?)
    }
}

/// One process's download of a blob. What it holds outlasts a failure, for the next to go on from.
pub(super) struct Partial<'a> {
    cache: &'a Cache,
    blob: &'a Blob,
    file: File,
    path: PathBuf,
}

impl Partial<'_> {
    /// The file, positioned at its end.
    pub fn file(&mut self) -> &mut File {
        &mut self.file
    }

    /// Stores the download as the content of `name` if it is sound, and else discards it. It
    /// returns which of these it did.
    pub fn finish(&mut self, name: &str) -> io::Result<bool> {
        let Self { cache, blob, file, path } = self;
        if !blob.is_in(file)? {
            let _ = fs::remove_file(path);
            return Ok(false);
        }
        file.sync_all()?;
        let stored = cache.blobs().join(&blob.hash);
        // Unlike a rename, a link leaves alone the copy of a process that has finished first.
        if fs::hard_link(&path, &stored).is_err() && !cache.holds(name, blob) {
            // If a file is there it is damaged, but that may be a user's edit.
            let _ = fs::hard_link(&stored, stored.with_extension("damaged"));
            fs::rename(path, stored)?;
        }
        for path in cache.partials(blob) {
            let _ = fs::remove_file(path);
        }
        Ok(true)
    }
}

impl Drop for Partial<'_> {
    fn drop(&mut self) {
        if self.file.metadata().is_ok_and(|data| data.len() == 0) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn partial_prefix(blob: &Blob) -> String {
    format!("{}.paceline-", blob.hash)
}

/// Whether `path` holds `blob`, the content of `file`. Weights were hashed when they arrived, and
/// are too large to hash on each use.
fn is_sound(path: &Path, file: &str, blob: &Blob) -> io::Result<bool> {
    match file.ends_with(".safetensors") {
        true => Ok(fs::metadata(path)?.len() == blob.bytes),
        false => blob.is_in(&mut File::open(path)?),
    }
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
