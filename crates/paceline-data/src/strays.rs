//! Warns of files that a folder or glob brings in, and that were probably not meant as its data.

use std::path::{Path, PathBuf};

/// How many files a warning names.
const MOST_NAMED: usize = 8;
/// The names, up to a dot, of files that describe a data set.
const DESCRIPTIONS: &[&str] = &[
    "readme",
    "license",
    "licence",
    "copying",
    "notice",
    "citation",
    "changelog",
    "dataset_info",
    "dataset_infos",
    "dataset_dict",
    "dataset_card",
    "dataset-metadata",
    "checksums",
    "md5sums",
    "sha256sums",
    "_success",
    "_metadata",
    "_common_metadata",
];
const HELD_OUT: &[&str] = &["test", "validation", "valid", "val", "dev", "eval"];
const TRAINING: &[&str] = &["train", "training"];

/// What the files are wanted for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Training,
    Validation,
    /// Either, as for `paceline tokenize`.
    Unknown,
}

/// The warnings for the `files` that `pattern` names.
pub(super) fn warnings(pattern: &Path, files: &[PathBuf], purpose: Purpose) -> Vec<String> {
    if files == [pattern] || pattern.is_file() {
        return Vec::new();
    }
    let (splits, what) = match purpose {
        Purpose::Validation => (TRAINING, "a training split"),
        Purpose::Training | Purpose::Unknown => (HELD_OUT, "a test or validation split"),
    };
    let descriptions = files.iter().filter(|path| is_description(path)).collect::<Vec<_>>();
    let mut others: Vec<_> = files.iter().filter(|it| is_in_split(it, pattern, splits)).collect();
    if purpose == Purpose::Unknown && others.len() + descriptions.len() >= files.len() {
        others.clear();
    }
    let warning = |(strays, what): (Vec<&PathBuf>, &str)| {
        let named: Vec<_> =
            strays.iter().take(MOST_NAMED).map(|path| path.display().to_string()).collect();
        let more = match strays.len() - named.len() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        format!(
            "warning: {} includes what looks like {what}, and reads it as data: {}{more}. To \
             leave it out, name only the wanted files, as with a glob",
            pattern.display(),
            named.join(", ")
        )
    };
    let groups = [(descriptions, "a description of the data"), (others, what)];
    groups.into_iter().filter(|(strays, _)| !strays.is_empty()).map(warning).collect()
}

fn is_description(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    // Also README_zh.md and LICENSE-MIT.
    let begins_with = |known: &&str| {
        name.strip_prefix(known).is_some_and(|it| it.is_empty() || it.starts_with(['.', '-', '_']))
    };
    DESCRIPTIONS.iter().any(begins_with)
}

/// Whether a word of `splits` is in the part of `path` that `pattern` does not spell out.
fn is_in_split(path: &Path, pattern: &Path, splits: &[&str]) -> bool {
    // A glob's matches lack its leading `./`.
    let [path, pattern] = [path, pattern].map(|it| it.strip_prefix(".").unwrap_or(it));
    let shared = path.iter().zip(pattern).take_while(|(a, b)| a == b).count();
    let has = |path: &Path, word: &str| {
        path.iter().skip(shared).filter_map(|part| part.to_str()).any(|part| {
            part.split(|it: char| !it.is_alphabetic()).any(|it| it.eq_ignore_ascii_case(word))
        })
    };
    splits.iter().any(|word| has(path, word) && !has(pattern, word))
}
