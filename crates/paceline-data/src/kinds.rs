//! What a file holds, by its name or by `data.format`.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use paceline_files::{Error, Result};
use serde::{Deserialize, Serialize};

use super::Rules;
use super::compression::PICKLE;
use super::files::{companion, extension};

/// The value of `data.format`: what the files hold, whatever they are named.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// Each file's name says it, or else its first bytes.
    #[default]
    Auto,
    /// One document in each file.
    Text,
    /// JSON rows.
    Jsonl,
    /// Rows under a header, with commas, semicolons or tabs.
    Csv,
    /// Parquet rows.
    Parquet,
    /// Token ids.
    Tokens,
}

/// What a file's rows, or all of a run's data, give to train on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    /// Text or tokens, which are joined into one stream.
    Documents,
    /// Examples with targets of their own. A run may have documents beside them.
    Examples,
    /// Pairs of a chosen and a rejected example.
    Pairs,
}

impl Holds {
    /// The sequences of one sample. Pairs have one for the chosen examples and one for the rejected.
    pub fn sequences_per_sample(self) -> usize {
        if self == Self::Pairs { 2 } else { 1 }
    }

    /// What one row is called.
    pub(super) fn noun(self) -> &'static str {
        match self {
            Self::Documents => "document",
            Self::Examples => "example",
            Self::Pairs => "pair",
        }
    }
}

/// How a file holds its documents.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(super) enum Layout {
    Text,
    Json,
    Csv,
    Parquet,
    /// Rows if it begins like rows, and else text. That is seen when it is read, as pipes require.
    Unknown,
    /// Text under [`Rules::First`], whatever it begins like.
    FirstText,
}

/// What a file holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Documents(Layout),
    Tokens,
}

impl Kind {
    pub(super) fn of(path: &Path, format: Format, rules: Rules) -> Result<Self> {
        let layout = match format {
            Format::Auto => return Self::by_name(path, rules),
            Format::Tokens => return Self::tokens(path),
            // Its index leaves no doubt, and it may be mixed with documents under other names.
            _ if is_megatron(path) => return Ok(Self::Tokens),
            Format::Text => Layout::Text,
            Format::Jsonl => Layout::Json,
            Format::Csv => Layout::Csv,
            Format::Parquet => Layout::Parquet,
        };
        Ok(Self::Documents(layout))
    }

    fn by_name(path: &Path, rules: Rules) -> Result<Self> {
        let inner = if is_compressed(path) { &path.with_extension("") } else { path };
        let layout = match (extension(inner).as_str(), rules) {
            ("bin" | "idx" | "ds", _) | ("npy", Rules::Second) => return Self::tokens(path),
            ("pkl" | "pickle" | "pt" | "pth", _) => return Err(Error::reading(path, PICKLE)),
            ("jsonl" | "ndjson" | "json", _) => Layout::Json,
            ("parquet", _) => Layout::Parquet,
            (_, Rules::First) => Layout::FirstText,
            (_, Rules::Second) => rows_by_name(inner).unwrap_or(Layout::Unknown),
        };
        Ok(Self::Documents(layout))
    }

    fn tokens(path: &Path) -> Result<Self> {
        let cause = "token files are read in place, so decompress this one first";
        if is_compressed(path) { Err(Error::reading(path, cause)) } else { Ok(Self::Tokens) }
    }
}

fn is_compressed(path: &Path) -> bool {
    matches!(extension(path).as_str(), "gz" | "zst" | "zstd")
}

/// The layout that an extension names, also before the marks of parts and copies: `a.csv.1`,
/// `a.jsonl-00001-of-00008`, `a.tsv.gzip`.
fn rows_by_name(path: &Path) -> Option<Layout> {
    let name = path.file_name()?.to_string_lossy().to_ascii_lowercase();
    let (_, extensions) = name.split_once('.')?;
    for extension in extensions.rsplit('.') {
        match extension.split(['-', '_']).next()? {
            "jsonl" | "ndjson" | "json" => return Some(Layout::Json),
            "csv" | "tsv" => return Some(Layout::Csv),
            "parquet" => return Some(Layout::Parquet),
            "gz" | "gzip" | "zst" | "zstd" | "bak" | "old" | "orig" | "part" | "tmp" => {}
            // `split` counts in digits, or from `aa` on.
            part if part.ends_with(|it: char| it.is_ascii_digit()) => {}
            part if part.len() == 2 && part.starts_with('a') => {}
            _ => return None,
        }
    }
    None
}

fn is_megatron(path: &Path) -> bool {
    let mut mark = [0; 7];
    matches!(extension(path).as_str(), "bin" | "idx")
        && companion(&path.with_extension(""), ".idx").is_some_and(|index| {
            File::open(index).and_then(|mut file| file.read_exact(&mut mark)).is_ok()
        })
        && &mark == b"MMIDIDX"
}

/// Leaves files that only describe a token file in the list to that one.
pub(super) fn without_companions(mut files: Vec<(PathBuf, Kind)>) -> Vec<(PathBuf, Kind)> {
    let tokens = || files.iter().filter(|(_, kind)| *kind == Kind::Tokens).map(|(path, _)| path);
    let pairs: HashSet<PathBuf> = (tokens().filter(|path| extension(path) != "idx"))
        .map(|path| path.with_extension(""))
        .collect();
    let has_datatrove = tokens().any(|path| extension(path) == "ds");
    files.retain(|(path, _)| match extension(path).as_str() {
        "idx" => !pairs.contains(&path.with_extension("")),
        // datatrove also describes a whole folder in a `.ds.metadata` with no `.ds` of its own.
        "index" | "metadata" | "loss" => {
            !(has_datatrove && extension(&path.with_extension("")) == "ds")
        }
        _ => true,
    });
    files
}
