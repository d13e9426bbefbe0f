//! Tokenizes a list of files once, however many runs and ranks ask for it.
//!
//! An entry is a folder named after what is asked for: the files' paths and the conversion. The
//! folder in it is named after the files' present state, so an edit replaces it.
//!
//! A lock spares others the same work, but nothing depends on it, since a cluster's file system
//! may grant it to everyone or to no one. Each process writes a folder of its own, and renames it.

use std::fs::{self, File, TryLockError};
use std::hash::{Hash, Hasher};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use paceline_files::{Error, Result};
use twox_hash::XxHash64;

use super::token_file::TokenFile;
use super::tokenize::{Conversion, Input, convert};
use super::{Progress, Rules};

/// Raised whenever the same files and conversion would give other tokens than before.
const CACHE_VERSION: u64 = 2;
/// A file's start is hashed too, since some file systems keep times only to the second.
const HASHED_BYTES: u64 = 4096;
const LOCK: &str = "lock";
const TOKENS: &str = "tokens";
const SUMMARY: &str = "tokens.digest";
/// Before the host's name and the process's id, in the name of a folder that is being written.
const PARTIAL: &str = "partial@";
/// Another host's unfinished folder is abandoned once nothing in it has changed for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(6 * 3600);

/// The tokens of some files of documents.
pub(super) struct Tokenized {
    pub file: TokenFile,
    /// A hash of all the tokens.
    pub digest: u64,
    pub largest_id: u32,
}

/// Where tokenized text is kept: `tokens` in `$PACELINE_CACHE`, or else in `paceline` under
/// `$XDG_CACHE_HOME`, `~/.cache` or the temporary folder.
pub fn default_cache_dir() -> PathBuf {
    let root = paceline_device::cache_root();
    root.unwrap_or_else(|| std::env::temp_dir().join("paceline")).join("tokens")
}

/// The names of an entry's two folders.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Key {
    /// A hash of what is asked for.
    pub request: u64,
    /// A hash of the present state of what it is made from.
    state: u64,
}

impl Key {
    pub fn of(request: impl Hash, state: u64) -> Self {
        let mut hasher = XxHash64::with_seed(CACHE_VERSION);
        request.hash(&mut hasher);
        Self { request: hasher.finish(), state }
    }

    /// The key of what `conversion` makes of `inputs` as they are now.
    pub fn of_files(inputs: &[Input], conversion: impl Hash) -> Result<Self> {
        let mut request = XxHash64::with_seed(CACHE_VERSION);
        let mut state = XxHash64::default();
        conversion.hash(&mut request);
        for Input { path, layout } in inputs {
            layout.hash(&mut request);
            (std::path::absolute(path))
                .map(|path| path.hash(&mut request))
                .and_then(|()| hash_state(path, &mut state))
                .map_err(|cause| Error::reading(path, cause))?;
        }
        Ok(Self { request: request.finish(), state: state.finish() })
    }

    /// Refuses `inputs` that have changed since this key was made of them.
    pub fn check_files(self, inputs: &[Input], conversion: impl Hash) -> Result<()> {
        if Self::of_files(inputs, conversion)? == self {
            return Ok(());
        }
        let names = summarize(inputs);
        Err(Error::input(format!("{names} changed while being tokenized; run again")))
    }
}

/// The tokens of `inputs`, from the cache or else made now.
pub(super) fn tokenized(
    cache_dir: &Path,
    inputs: &[Input],
    conversion: Conversion,
    progress: &mut dyn FnMut(Progress),
) -> Result<Tokenized> {
    let asked = (conversion.tokenizer.digest(), conversion.field, conversion.end_of_document);
    let key = Key::of_files(inputs, asked)?;
    entry(cache_dir, key, progress, load_tokens, |folder, progress| {
        let summary = convert(inputs, conversion, &folder.join(TOKENS), progress)?;
        key.check_files(inputs, asked)?;
        let numbers = [summary.digest, summary.largest_id.into()].map(u64::to_le_bytes);
        fs::write(folder.join(SUMMARY), numbers.as_flattened())
            .map_err(|cause| unwritable(folder, cause))
    })
}

/// What `load` finds in the folder of `key`. If that fails, `fill` writes the folder first.
pub(super) fn entry<T>(
    cache_dir: &Path,
    key: Key,
    progress: &mut dyn FnMut(Progress),
    load: impl Fn(&Path) -> Result<T>,
    fill: impl FnOnce(&Path, &mut dyn FnMut(Progress)) -> Result<()>,
) -> Result<T> {
    let entry = cache_dir.join(format!("{:016x}", key.request));
    let finished = entry.join(format!("{:016x}", key.state));
    // A network file system remembers a file that was missing, so none is asked for too early.
    let load = || fs::read_dir(&finished).map_err(Error::failure).and_then(|_| load(&finished));
    if let Ok(found) = load() {
        return Ok(found);
    }
    let unwritable = |cause| unwritable(&entry, cause);
    let _lock = lock(&entry, progress).map_err(unwritable)?;
    // Listing the entry also makes a network file system forget what it has found missing there.
    clear(&entry, &finished).map_err(unwritable)?;
    if let Ok(found) = load() {
        return Ok(found);
    }
    let name = format!("{PARTIAL}{}@{}@", host(), std::process::id());
    let partial = tempfile::Builder::new().prefix(&name).tempdir_in(&entry).map_err(unwritable)?;
    fill(partial.path(), progress)?;
    // If the name is taken, another process has been faster, or what it holds is damaged.
    if fs::rename(partial.path(), &finished).is_err() && load().is_err() {
        let _ = fs::remove_dir_all(&finished);
        fs::rename(partial.path(), &finished).map_err(unwritable)?;
    }
    load()
}

/// The error for a `path` in the cache that cannot be written.
pub(super) fn unwritable(path: &Path, cause: io::Error) -> Error {
    Error::writing(path, format!("{cause}; set PACELINE_CACHE to move the token cache"))
}

/// Names a list of files in a few words.
pub(super) fn summarize(inputs: &[Input]) -> String {
    match inputs {
        [] => "nothing".to_owned(),
        [only] => only.path.display().to_string(),
        [first, .., last] => format!("{} to {}", first.path.display(), last.path.display()),
    }
}

fn load_tokens(folder: &Path) -> Result<Tokenized> {
    let path = folder.join(SUMMARY);
    let bytes = fs::read(&path).unwrap_or_default();
    let (&[digest, largest_id], []) = bytes.as_chunks() else {
        return Err(Error::failure(format!("{} is missing or cut off", path.display())));
    };
    Ok(Tokenized {
        file: TokenFile::open(&folder.join(TOKENS).with_extension("idx"), None, Rules::CURRENT)?,
        digest: u64::from_le_bytes(digest),
        largest_id: u64::from_le_bytes(largest_id) as u32,
    })
}

/// Waits until no other thread or process is making this entry, if the file system has locks. The
/// lock dies with its holder.
fn lock(entry: &Path, progress: &mut dyn FnMut(Progress)) -> io::Result<File> {
    fs::create_dir_all(entry)?;
    let file = File::create(entry.join(LOCK))?;
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        progress(Progress::Note("waiting for another process to tokenize the same data"));
        let _ = file.lock();
    }
    Ok(file)
}

/// Removes the tokens of other states than the `wanted` one, and what killed attempts have left.
fn clear(entry: &Path, wanted: &Path) -> io::Result<()> {
    for item in fs::read_dir(entry)? {
        let (path, name) = item.map(|item| (item.path(), item.file_name()))?;
        let is_stale = match name.to_string_lossy().strip_prefix(PARTIAL) {
            Some(writer) => is_abandoned(&path, writer),
            None => path != wanted && name != LOCK,
        };
        if is_stale {
            // Another process may be removing it too, and what stays only takes room.
            let _ = fs::remove_dir_all(path);
        }
    }
    Ok(())
}

fn is_abandoned(partial: &Path, writer: &str) -> bool {
    let own_host = writer.strip_prefix(&format!("{}@", host()));
    if let Some((process, _)) = own_host.and_then(|rest| rest.split_once('@'))
        && Path::new("/proc/self").exists()
    {
        return !Path::new("/proc").join(process).exists();
    }
    let files = fs::read_dir(partial).into_iter().flatten().flatten().map(|file| file.path());
    let age = |path: PathBuf| path.metadata().ok()?.modified().ok()?.elapsed().ok();
    files.chain([partial.to_owned()]).all(|path| age(path) > Some(ABANDONED_AFTER))
}

fn host() -> String {
    fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().replace('/', "-")
}

fn hash_state(path: &Path, state: &mut impl Hasher) -> io::Result<()> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        let way_out = "pass it through `paceline tokenize` first";
        return Err(io::Error::other(format!("not a regular file; {way_out}")));
    }
    (metadata.len(), metadata.modified().ok()).hash(state);
    // Copying tools set the modification time back. They cannot set this one.
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        (metadata.ctime(), metadata.ctime_nsec()).hash(state);
    }
    let mut start = Vec::new();
    File::open(path)?.take(HASHED_BYTES).read_to_end(&mut start)?;
    start.hash(state);
    Ok(())
}
