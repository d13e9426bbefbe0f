//! One model in the hub cache: contents in `blobs/`, links to them in `snapshots/COMMIT/`, the
//! newest commit in `refs/main`, and files known to be absent in `.no_exist/COMMIT/`.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};

use super::remote::{Blob, is_hash};
use crate::{Error, Result};

pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(cache: &Path, model: &str) -> Self {
        let folder = format!("models--{}", model.replace('/', "--"));
        Self { root: cache.join(&folder), locks: cache.join(".locks").join(folder) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// The commit that was the newest when the hub was last asked.
    pub fn commit(&self) -> Option<String> {
        let text = fs::read_to_string(self.root.join("refs/main")).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_hash(commit))
    }

    /// Writes only on a change, so that a complete cache may be read-only.
    pub fn set_commit(&self, commit: &str) -> Result<()> {
        if self.commit().as_deref() == Some(commit) {
            return Ok(());
        }
        let (path, partial) = (self.root.join("refs/main"), self.root.join("main.incomplete"));
        let _lock = self.lock("refs")?;
        make_parent(&path)
            .and_then(|()| fs::write(&partial, commit))
            .and_then(|()| fs::rename(&partial, &path))
            .map_err(|error| unwritable(&path, error))
    }

    /// Whether the hub has said that this commit has no such file.
    pub fn lacks(&self, commit: &str, file: &str) -> bool {
        self.lack_marker(commit, file).exists()
    }

    /// The marker only saves a request, so failing to write it is no error.
    pub fn note_lack(&self, commit: &str, file: &str) {
        let marker = self.lack_marker(commit, file);
        let _ = make_parent(&marker).and_then(|()| File::create(marker));
    }

    /// Makes sure that the blob is there. `download` completes a file that may hold its beginning.
    pub fn store(&self, blob: &Blob, download: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let path = self.root.join("blobs").join(&blob.hash);
        let _lock = self.lock(&blob.hash)?;
        if path.exists() {
            return Ok(());
        }
        let partial = path.with_extension("incomplete");
        let failed = |error| unwritable(&partial, error);
        make_parent(&path).map_err(failed)?;
        let mut file =
            File::options().read(true).append(true).create(true).open(&partial).map_err(failed)?;
        download(&mut file)?;
        if !has_hash(&mut file, &blob.hash).map_err(failed)? {
            fs::remove_file(&partial).map_err(failed)?;
            let cause = "arrived damaged, for its SHA-256 is not the one that the hub states";
            return Err(Error::failure(format!("{} {cause}; try again", blob.url)));
        }
        file.sync_all().and_then(|()| fs::rename(&partial, &path)).map_err(failed)
    }

    /// Gives a stored blob its name in a snapshot.
    pub fn link(&self, commit: &str, file: &str, blob: &Blob) -> Result<()> {
        let link = self.snapshot(commit).join(file);
        let _lock = self.lock(&blob.hash)?;
        if link.exists() {
            return Ok(());
        }
        let up = "../".repeat(1 + Path::new(file).components().count());
        let relative = Path::new(&up).join("blobs").join(&blob.hash);
        // What is there, if anything, is a link whose blob was deleted.
        let _ = fs::remove_file(&link);
        make_parent(&link)
            .and_then(|()| std::os::unix::fs::symlink(relative, &link))
            .map_err(|error| unwritable(&link, error))
    }

    fn lack_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(file)
    }

    /// Waits for the lock, which lasts as long as the returned file.
    fn lock(&self, name: &str) -> Result<File> {
        let path = self.locks.join(format!("{name}.lock"));
        let file = make_parent(&path).and_then(|()| File::create(&path));
        file.and_then(|file| file.lock().map(|()| file)).map_err(|error| unwritable(&path, error))
    }
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    Error::writing(path, format!("{error}; HF_HOME moves the cache elsewhere"))
}

/// The hub names large files by their SHA-256. Small ones have Git's hash, and pass by their size.
fn has_hash(file: &mut File, hash: &str) -> io::Result<bool> {
    if hash.len() != 2 * ring::digest::SHA256_OUTPUT_LEN {
        return Ok(true);
    }
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    let mut buffer = vec![0; 1 << 20];
    file.rewind()?;
    while let count @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..count]);
    }
    let found: String = digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(found.eq_ignore_ascii_case(hash))
}
