//! `metrics.jsonl`: a line for each step and for each validation, once each.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::{Error, Result};

pub(super) const FILE: &str = "metrics.jsonl";
/// Holds a line that could not be appended to `metrics.jsonl`, until the next start appends it. Its
/// step was saved, so a resume would not produce the line again.
const UNWRITTEN_FILE: &str = ".metrics-unwritten.jsonl";

/// Whether a file that starts with `text` is a run's, though a failure may have torn its first line.
pub(super) fn is_own(text: &str) -> bool {
    const START: &str = r#"{"step": 1, "loss": "#;
    match text.split_once('\n') {
        Some((line, _)) => serde_json::from_str::<Line>(line).is_ok(),
        None => text.starts_with(START) || START.starts_with(text),
    }
}

/// One optimizer step. A number that is not finite is written as null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepMetrics {
    /// Counted from 1.
    pub step: u64,
    /// The mean over the step's tokens, before the update.
    #[serde(deserialize_with = "null_as_nan")]
    pub loss: f64,
    /// The whole model's, before clipping.
    #[serde(deserialize_with = "null_as_nan")]
    pub grad_norm: f64,
    /// The rate of this step's update.
    #[serde(deserialize_with = "null_as_nan")]
    pub learning_rate: f64,
    /// By the wall clock over the whole step, for all ranks together.
    #[serde(deserialize_with = "null_as_nan")]
    pub tokens_per_second: f64,
    /// The arena's high-water mark so far, for each rank.
    pub peak_bytes: Vec<u64>,
    /// The loss scale, in f16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<f64>,
    /// Whether the update was left out, because something was not finite.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ValidationMetrics {
    pub(super) step: u64,
    #[serde(deserialize_with = "null_as_nan")]
    pub(super) validation_loss: f64,
    /// Left out for a single source, whose loss is `validation_loss`.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    validation_loss_by_source: Map<String, Value>,
}

impl ValidationMetrics {
    pub(super) fn new(step: u64, validation_loss: f64, sources: &[(String, f64)]) -> Self {
        let several = if sources.len() > 1 { sources } else { &[] };
        let entries = several.iter().map(|(name, loss)| (name.clone(), Value::from(*loss)));
        Self { step, validation_loss, validation_loss_by_source: entries.collect() }
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = (&str, f64)> {
        let entries = self.validation_loss_by_source.iter();
        entries.map(|(name, loss)| (name.as_str(), loss.as_f64().unwrap_or(f64::NAN)))
    }
}

fn null_as_nan<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f64::NAN))
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Line {
    Step(StepMetrics),
    Validation(ValidationMetrics),
}

impl Line {
    pub(super) fn step(&self) -> u64 {
        match self {
            Self::Step(metrics) => metrics.step,
            Self::Validation(metrics) => metrics.step,
        }
    }
}

pub(super) struct MetricsFile {
    file: File,
    path: PathBuf,
}

impl MetricsFile {
    /// Cuts the file off after the lines of `resumed_step`, and shows `replay` what stays.
    pub(super) fn open(
        run_dir: &Path,
        resumed_step: u64,
        mut replay: impl FnMut(Line),
    ) -> Result<Self> {
        let (path, mut last_step) = (run_dir.join(FILE), 0);
        let follow = |line: Line| {
            last_step = line.step();
            replay(line);
        };
        let file = (File::options().read(true).append(true).create(true).open(&path))
            .and_then(|file| cut_after(&file, resumed_step, follow).map(|()| file))
            .map_err(|cause| Error::writing(&path, cause))?;
        let (mut metrics, unwritten) = (Self { file, path }, run_dir.join(UNWRITTEN_FILE));
        if let Ok(text) = fs::read(&unwritten) {
            let is_missing = |line: &Line| line.step() == resumed_step && last_step < resumed_step;
            if let Some(line) = serde_json::from_slice(&text).ok().filter(is_missing) {
                metrics.append(&line)?;
                metrics.sync()?;
                replay(line);
            }
            fs::remove_file(&unwritten).map_err(|cause| Error::writing(&unwritten, cause))?;
        }
        Ok(metrics)
    }

    /// Appends `line` in one write, so that whoever follows the file sees it at once and whole.
    pub(super) fn append(&mut self, line: &Line) -> Result<()> {
        let mut text = Vec::new();
        (line.serialize(&mut serde_json::Serializer::with_formatter(&mut text, Spaced)))
            .map_err(|cause| Error::writing(&self.path, cause))?;
        text.push(b'\n');
        self.file.write_all(&text).map_err(|cause| {
            // If this fails too, the record lacks a line, and the first error is the one to report.
            let _ = fs::write(self.path.with_file_name(UNWRITTEN_FILE), &text);
            Error::writing(&self.path, cause)
        })
    }

    pub(super) fn sync(&self) -> Result<()> {
        self.file.sync_data().map_err(|cause| Error::writing(&self.path, cause))
    }
}

/// Truncates the file after its last valid line up to `last_step`. Invalid lines before that stay.
fn cut_after(mut file: &File, last_step: u64, mut replay: impl FnMut(Line)) -> io::Result<()> {
    let stored = file.metadata()?.len();
    let (mut reader, mut text) = (BufReader::new(file), Vec::new());
    let (mut read, mut kept, mut ends_line) = (0, 0, true);
    while read < stored && reader.read_until(b'\n', &mut text)? > 0 {
        read += text.len() as u64;
        match serde_json::from_slice::<Line>(&text) {
            Ok(line) if line.step() > last_step => break,
            Ok(line) => {
                (kept, ends_line) = (read, text.ends_with(b"\n"));
                replay(line);
            }
            Err(_) => {}
        }
        text.clear();
    }
    if kept < stored {
        file.set_len(kept)?;
    }
    if !ends_line {
        file.write_all(b"\n")?;
    }
    Ok(())
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl serde_json::ser::Formatter for Spaced {
    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}
