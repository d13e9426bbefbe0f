//! Tokenizes a list of files once, however many runs and ranks ask for it.
//!
//! An entry is a folder named after what is asked for: the files' paths and the conversion. The
//! token file in it is named after the files' present state, so an edit replaces it.

use std::fs::{self, File, TryLockError};
use std::hash::{Hash, Hasher};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use twox_hash::XxHash64;

use super::Progress;
use super::files::with_suffix;
use super::token_file::TokenFile;
use super::tokenize::{Conversion, Input, convert};
use crate::{Error, Result};

/// Raised whenever the same files and conversion would give other tokens than before.
const CACHE_VERSION: u64 = 1;
/// A file's start is hashed too, since some file systems keep times only to the second.
const HASHED_BYTES: u64 = 4096;
const LOCK: &str = "lock";

/// Where tokenized text is kept: `tokens` in `$PACELINE_CACHE`, or else in `paceline` under
/// `$XDG_CACHE_HOME`, `~/.cache` or the temporary folder.
pub fn default_cache_dir() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty());
    let root = variable("PACELINE_CACHE").map(PathBuf::from).unwrap_or_else(|| {
        (variable("XDG_CACHE_HOME").map(PathBuf::from))
            .or_else(|| Some(std::env::home_dir()?.join(".cache")))
            .unwrap_or_else(std::env::temp_dir)
            .join("paceline")
    });
    root.join("tokens")
}

/// The tokens of `inputs` and their hash, from the cache or else made now.
pub(super) fn tokenized(
    cache_dir: &Path,
    inputs: &[Input],
    conversion: Conversion,
    progress: &mut dyn FnMut(Progress),
) -> Result<(TokenFile, u64)> {
    let (request, state) = describe(inputs, conversion)?;
    let entry = cache_dir.join(format!("{request:016x}"));
    let prefix = entry.join(format!("{state:016x}"));
    if let Ok(found) = load(&prefix) {
        return Ok(found);
    }
    let unwritable = |cause| {
        Error::writing(&entry, format!("{cause}; set PACELINE_CACHE to move the token cache"))
    };
    let _lock = lock(&entry, progress).map_err(unwritable)?;
    if let Ok(found) = load(&prefix) {
        return Ok(found);
    }
    clear(&entry).map_err(unwritable)?;
    let summary = convert(inputs, conversion, &prefix, progress)?;
    if describe(inputs, conversion)? != (request, state) {
        let names = summarize(inputs);
        return Err(Error::input(format!("{names} changed while being tokenized; run again")));
    }
    fs::write(with_suffix(&prefix, ".digest"), summary.digest.to_le_bytes()).map_err(unwritable)?;
    load(&prefix)
}

/// Names a list of files in a few words.
pub(super) fn summarize(inputs: &[Input]) -> String {
    match inputs {
        [] => "nothing".to_owned(),
        [only] => only.path.display().to_string(),
        [first, .., last] => format!("{} to {}", first.path.display(), last.path.display()),
    }
}

/// The digest is written last, so an entry that has one is complete.
fn load(prefix: &Path) -> Result<(TokenFile, u64)> {
    let path = with_suffix(prefix, ".digest");
    let digest = (fs::read(&path).ok().and_then(|bytes| bytes.try_into().ok()))
        .ok_or_else(|| Error::failure(format!("{} is missing or cut off", path.display())))?;
    let tokens = TokenFile::open(&with_suffix(prefix, ".idx"), None)?;
    Ok((tokens, u64::from_le_bytes(digest)))
}

/// Waits until no other thread or process is making this entry. The lock dies with its holder.
fn lock(entry: &Path, progress: &mut dyn FnMut(Progress)) -> io::Result<File> {
    fs::create_dir_all(entry)?;
    let file = File::create(entry.join(LOCK))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            progress(Progress::Note("waiting for another process to tokenize the same data"));
            file.lock()?;
        }
        Err(TryLockError::Error(cause)) => return Err(cause),
    }
    Ok(file)
}

/// Removes the tokens of earlier states, and whatever a killed attempt left.
fn clear(entry: &Path) -> io::Result<()> {
    for file in fs::read_dir(entry)? {
        let file = file?;
        if file.file_name() != LOCK {
            fs::remove_file(file.path())?;
        }
    }
    Ok(())
}

/// Hashes of what is asked for, and of the state that its files are in.
fn describe(inputs: &[Input], conversion: Conversion) -> Result<(u64, u64)> {
    let mut request = XxHash64::with_seed(CACHE_VERSION);
    let mut state = XxHash64::default();
    conversion.tokenizer.digest().hash(&mut request);
    (conversion.field, conversion.end_of_document).hash(&mut request);
    for Input { path, .. } in inputs {
        (std::path::absolute(path))
            .map(|path| path.hash(&mut request))
            .and_then(|()| hash_state(path, &mut state))
            .map_err(|cause| Error::reading(path, cause))?;
    }
    Ok((request.finish(), state.finish()))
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
