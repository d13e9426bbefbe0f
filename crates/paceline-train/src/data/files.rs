//! From the paths, folders and globs that users write to files of known kinds.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::Progress;
use crate::{Error, Result};

/// The value of `data.format`: what the files hold, whatever they are named.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// Each file's name says it.
    #[default]
    Auto,
    /// One document in each file.
    Text,
    /// JSON rows.
    Jsonl,
    /// Parquet rows.
    Parquet,
    /// Token ids.
    Tokens,
}

/// How a file holds its documents.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layout {
    Text,
    Json,
    Parquet,
}

/// What a file's name says that it holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Documents(Layout),
    Tokens,
}

impl Kind {
    pub(super) fn of(path: &Path, format: Format) -> Result<Self> {
        match format {
            Format::Auto => Self::by_name(path),
            Format::Text => Ok(Self::Documents(Layout::Text)),
            Format::Jsonl => Ok(Self::Documents(Layout::Json)),
            Format::Parquet => Ok(Self::Documents(Layout::Parquet)),
            Format::Tokens => Ok(Self::Tokens),
        }
    }

    fn by_name(path: &Path) -> Result<Self> {
        let compressed = matches!(extension(path).as_str(), "gz" | "zst" | "zstd");
        let inner = if compressed { extension(&path.with_extension("")) } else { extension(path) };
        let refuse = |cause| Err(Error::reading(path, cause));
        match inner.as_str() {
            "jsonl" | "ndjson" | "json" => Ok(Self::Documents(Layout::Json)),
            "parquet" => Ok(Self::Documents(Layout::Parquet)),
            "bin" | "idx" | "ds" if compressed => {
                refuse("token files are read in place, so decompress this one first")
            }
            "bin" | "idx" | "ds" => Ok(Self::Tokens),
            "pkl" | "pickle" | "pt" | "pth" => refuse(PICKLE),
            _ => Ok(Self::Documents(Layout::Text)),
        }
    }
}

pub(super) const PICKLE: &str = "a pickle, which is never loaded because it can run code; \
    save the data as JSON Lines, Parquet or bare token ids";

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

/// The files that `patterns` name, in their order, and within each in the order of their paths.
/// Files that only describe another one in the list are left to that one.
pub(super) fn find<P: AsRef<Path>>(
    patterns: &[P],
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for pattern in patterns {
        let pattern = pattern.as_ref();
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
        if found.files.is_empty() {
            return Err(nothing_at(pattern));
        }
        found.files.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        found.files.dedup();
        files.append(&mut found.files);
    }
    Ok(without_companions(files))
}

fn nothing_at(pattern: &Path) -> Error {
    if pattern.is_dir() {
        return Error::reading(pattern, "the folder holds no data files");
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
        if pattern.exists() {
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
            let path = path.map_err(|cause| Error::reading(cause.path(), cause.error()))?;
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
            let entry = entry.map_err(|cause| Error::reading(path, cause))?;
            if !entry.file_type().is_dir() {
                self.files.push(entry.into_path());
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

fn without_companions(mut files: Vec<PathBuf>) -> Vec<PathBuf> {
    let pairs: HashSet<PathBuf> = (files.iter())
        .filter(|path| extension(path) == "bin")
        .map(|path| path.with_extension(""))
        .collect();
    let has_datatrove = files.iter().any(|path| extension(path) == "ds");
    files.retain(|path| match extension(path).as_str() {
        "idx" => !pairs.contains(&path.with_extension("")),
        // datatrove also describes a whole folder in a `.ds.metadata` with no `.ds` of its own.
        "index" | "metadata" | "loss" => {
            !(has_datatrove && extension(&path.with_extension("")) == "ds")
        }
        _ => true,
    });
    files
}
