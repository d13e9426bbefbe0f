//! From the paths, folders and globs that users write to files.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};

use paceline_files::{Error, Result};
use walkdir::WalkDir;

use super::{Progress, Rules};

/// In lower case, and empty if there is none.
pub(super) fn extension(path: &Path) -> String {
    let extension = path.extension().unwrap_or_default();
    extension.to_string_lossy().to_ascii_lowercase()
}

/// `path` followed by `suffix`. Unlike `with_extension`, this keeps the `.5` of `corpus-1.5`.
pub(super) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// The existing file that is `path` followed by `suffix` in lower or upper case.
pub(super) fn companion(path: &Path, suffix: &str) -> Option<PathBuf> {
    [suffix, &suffix.to_ascii_uppercase()]
        .into_iter()
        .map(|suffix| with_suffix(path, suffix))
        .find(|path| path.is_file())
}

/// The files that `pattern` names, in the order of their paths.
pub(super) fn find(
    pattern: &Path,
    rules: Rules,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<PathBuf>> {
    let mut found = Found::default();
    found.search(pattern)?;
    if let Some(example) = found.hidden.iter().min() {
        progress(Progress::Note(&format!(
            "{}: left out what is hidden ({} in all, such as {})",
            pattern.display(),
            found.hidden.len(),
            example.display()
        )));
    }
    let mut files = found.files;
    if files.is_empty() {
        return Err(nothing_at(pattern));
    }
    files.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    files.dedup();
    if rules != Rules::First && pattern.iter().any(|part| part == "**") {
        refuse_loops(pattern, &files)?;
    }
    // Tokenizing may take hours to reach a file. A pipe is left alone, since opening it may wait.
    for path in &files {
        let open =
            |metadata: fs::Metadata| metadata.is_file().then(|| File::open(path)).transpose();
        fs::metadata(path).and_then(open).map_err(|cause| inaccessible(path, &cause))?;
    }
    Ok(files)
}

/// Says why `path` cannot be opened.
fn inaccessible(path: &Path, cause: &io::Error) -> Error {
    let cause = match (cause.kind(), fs::read_link(path)) {
        (io::ErrorKind::PermissionDenied, _) => {
            "no permission to read it; get access to it and its folders, or leave it out".to_owned()
        }
        (io::ErrorKind::NotFound, Ok(target)) => format!(
            "a broken symbolic link: {} does not exist; restore that, or remove the link",
            target.display()
        ),
        _ if cause.raw_os_error() == Some(libc::ELOOP) => LOOP.to_owned(),
        _ => cause.to_string(),
    };
    Error::reading(path, cause)
}

const LOOP: &str = "a loop of symbolic links; remove the link, or name the files without it";

/// `**` follows a link to a folder above it as far as the system allows, and so finds each file
/// dozens of times.
fn refuse_loops(pattern: &Path, files: &[PathBuf]) -> Result<()> {
    let leads_up = |link: &Path| {
        let folder = std::path::absolute(link).ok()?.parent()?.canonicalize().ok()?;
        Some(folder.starts_with(link.canonicalize().ok()?))
    };
    let mut seen = HashSet::new();
    let folders = files.iter().flat_map(|file| file.ancestors().skip(1));
    let links =
        folders.filter(|it| seen.insert(*it) && !pattern.starts_with(it) && it.is_symlink());
    let first = links.filter(|link| leads_up(link) == Some(true)).min();
    first.map_or(Ok(()), |link| Err(Error::reading(link, LOOP)))
}

fn nothing_at(pattern: &Path) -> Error {
    if pattern.is_dir() {
        return Error::reading(pattern, "the folder holds no data files");
    }
    if let Err(cause) = pattern.try_exists()
        && cause.kind() == io::ErrorKind::PermissionDenied
    {
        return inaccessible(pattern, &cause);
    }
    let base = match std::env::current_dir() {
        Ok(folder) if pattern.is_relative() => format!(" (looked from {})", folder.display()),
        _ => String::new(),
    };
    Error::input(format!(
        "no such file or folder, and none matches it as a glob: \"{}\"{base}",
        pattern.display()
    ))
}

#[derive(Default)]
struct Found {
    files: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
}

impl Found {
    fn search(&mut self, pattern: &Path) -> Result<()> {
        // A name that exists is taken as it is, even if it holds brackets.
        if pattern.exists() || pattern.is_symlink() {
            return self.add(pattern);
        }
        if let Some(file) = companion(pattern, ".bin").or_else(|| companion(pattern, ".idx")) {
            return self.add(&file);
        }
        let Some(text) = pattern.to_str().filter(|text| !text.is_empty()) else {
            return Ok(());
        };
        let matches = glob::glob(text).map_err(|cause| {
            Error::reading(pattern, format!("no such file, and not a glob: {cause}"))
        })?;
        for path in matches {
            let path = path.map_err(|cause| inaccessible(cause.path(), cause.error()))?;
            if hidden_components(&path) > hidden_components(pattern) {
                self.hidden.push(path);
            } else {
                self.add(&path)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        if !path.is_dir() {
            self.files.push(path.to_owned());
            return Ok(());
        }
        let walk = WalkDir::new(path).follow_links(true).into_iter();
        let visible = walk.filter_entry(|entry| {
            let hidden = entry.depth() > 0 && is_hidden(entry.file_name());
            if hidden {
                self.hidden.push(entry.path().to_owned());
            }
            !hidden
        });
        for entry in visible {
            match entry {
                Ok(entry) if entry.file_type().is_dir() => {}
                Ok(entry) => self.files.push(entry.into_path()),
                Err(cause) => {
                    let place = cause.path().unwrap_or(path);
                    match cause.io_error() {
                        // Editors mark an open file with a hidden link to nothing.
                        _ if cause.depth() > 0 && place.file_name().is_some_and(is_hidden) => {}
                        Some(cause) => return Err(inaccessible(place, cause)),
                        None => return Err(Error::reading(place, LOOP)),
                    }
                }
            }
        }
        Ok(())
    }
}

fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".")
}

fn hidden_components(path: &Path) -> usize {
    let hidden = |part: &Component| matches!(part, Component::Normal(name) if is_hidden(name));
    path.components().filter(hidden).count()
}
