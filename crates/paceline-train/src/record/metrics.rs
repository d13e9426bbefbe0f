//! `metrics.jsonl`: a line for each step and for each validation, once each.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::pairs::PairSums;
use crate::{Error, Result};

pub(super) const FILE: &str = "metrics.jsonl";
/// Holds a line that could not be appended to `metrics.jsonl`, until the next start appends it. Its
/// step was saved, so a resume would not produce the line again.
const UNWRITTEN_FILE: &str = ".metrics-unwritten.jsonl";

/// Whether a file that starts with `text` is a run's, though a failure may have torn its first line.
pub(super) fn is_own(text: &str) -> bool {
    const STARTS: [&str; 2] = [r#"{"step": 1, "loss": "#, r#"{"step": 0, "validation_loss": "#];
    match text.split_once('\n') {
        Some((line, _)) => serde_json::from_str::<Line>(line).is_ok(),
        None => STARTS.iter().any(|start| text.starts_with(start) || start.starts_with(text)),
    }
}

/// One optimizer step. A number that is not finite is written as null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepMetrics {
    /// Counted from 1.
    pub step: u64,
    /// The mean over the step's targets, or for DPO its pairs, before the update.
    #[serde(deserialize_with = "null_as_nan")]
    pub loss: f64,
    /// The whole model's, before clipping.
    #[serde(deserialize_with = "null_as_nan")]
    pub grad_norm: f64,
    /// The rate of this step's update.
    #[serde(deserialize_with = "null_as_nan")]
    pub learning_rate: f64,
    /// By the wall clock over the whole step, for all ranks together, without padding.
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
    /// For DPO.
    #[serde(flatten)]
    pub rewards: Option<Rewards>,
    /// For a model with experts.
    #[serde(flatten)]
    pub routing: Option<Routing>,
    /// When it ended, in seconds since 1970. Release 0.1.0 wrote neither this nor the next two.
    #[serde(default)]
    pub time: f64,
    /// The tokens of all steps so far, without padding.
    #[serde(default)]
    pub tokens_seen: u64,
    /// How often those steps have gone through the training data.
    #[serde(default)]
    pub epoch: f64,
    /// How long it took.
    #[serde(skip)]
    pub seconds: f64,
    /// The model's operations on all ranks, without padding or what masks leave out.
    #[serde(skip)]
    pub flops: f64,
}

/// What the routers of a model's experts did in a step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routing {
    /// The mean over the layers of experts and the sequences, without its weight.
    #[serde(deserialize_with = "null_as_nan")]
    pub balance_loss: f64,
    /// The largest share that one expert had of its layer's choices.
    pub busiest_expert_share: f64,
    /// The experts of all layers that no token chose.
    pub unused_experts: usize,
}

impl Routing {
    /// Each figure with its key.
    pub fn named(self) -> [(&'static str, f64); 3] {
        [
            ("balance_loss", self.balance_loss),
            ("busiest_expert_share", self.busiest_expert_share),
            ("unused_experts", self.unused_experts as f64),
        ]
    }
}

/// DPO's means over pairs. A completion's reward is `beta` times its log-probability less the
/// reference's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rewards {
    /// The chosen completion's reward less the rejected one's.
    #[serde(rename = "reward_margin", deserialize_with = "null_as_nan")]
    pub margin: f64,
    /// The share of pairs whose margin is above zero.
    #[serde(rename = "reward_accuracy", deserialize_with = "null_as_nan")]
    pub accuracy: f64,
    /// The chosen completion's reward.
    #[serde(rename = "reward_chosen", deserialize_with = "null_as_nan")]
    pub chosen: f64,
    /// The rejected one's.
    #[serde(rename = "reward_rejected", deserialize_with = "null_as_nan")]
    pub rejected: f64,
}

impl Rewards {
    /// The means of `sums` over so many `pairs`, unless there are none.
    pub(crate) fn of(sums: PairSums, pairs: u64) -> Option<Self> {
        let mean = |sum: f64| sum / pairs as f64;
        (pairs > 0).then(|| Self {
            margin: mean(sums.chosen_reward - sums.rejected_reward),
            accuracy: mean(sums.ranked_rightly),
            chosen: mean(sums.chosen_reward),
            rejected: mean(sums.rejected_reward),
        })
    }

    /// Each figure with its key.
    pub fn named(self) -> [(&'static str, f64); 4] {
        [
            ("reward_margin", self.margin),
            ("reward_accuracy", self.accuracy),
            ("reward_chosen", self.chosen),
            ("reward_rejected", self.rejected),
        ]
    }
}

impl fmt::Display for Rewards {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "margin {:.4}  ranked rightly {:.1}%", self.margin, 100.0 * self.accuracy)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct ValidationMetrics {
    pub(super) step: u64,
    #[serde(deserialize_with = "null_as_nan")]
    pub(super) validation_loss: f64,
    /// Left out for a single source, whose loss is `validation_loss`.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    validation_loss_by_source: Map<String, Value>,
    /// The [`Rewards`] of DPO, with `validation_` before their keys.
    #[serde(flatten)]
    rewards: Map<String, Value>,
}

impl ValidationMetrics {
    pub(super) fn new(
        step: u64,
        validation_loss: f64,
        sources: &[(String, f64)],
        rewards: Option<Rewards>,
    ) -> Self {
        let several = if sources.len() > 1 { sources } else { &[] };
        let entries = several.iter().map(|(name, loss)| (name.clone(), Value::from(*loss)));
        let rewards = rewards.into_iter().flat_map(Rewards::named);
        let rewards = rewards.map(|(key, it)| (format!("validation_{key}"), it.into())).collect();
        Self { step, validation_loss, validation_loss_by_source: entries.collect(), rewards }
    }

    pub(super) fn rewards(&self) -> Option<Rewards> {
        let unprefixed = self
            .rewards
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix("validation_")?, value.clone())));
        serde_json::from_value(Value::from_iter(unprefixed)).ok()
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
/// With 0 the run starts anew, perhaps from other weights, so its first validation goes too.
fn cut_after(mut file: &File, last_step: u64, mut replay: impl FnMut(Line)) -> io::Result<()> {
    let stored = file.metadata()?.len();
    let (mut reader, mut text) = (BufReader::new(file), Vec::new());
    let (mut read, mut kept, mut ends_line) = (0, 0, true);
    while read < stored && reader.read_until(b'\n', &mut text)? > 0 {
        read += text.len() as u64;
        match serde_json::from_slice::<Line>(&text) {
            Ok(line) if line.step() > last_step || last_step == 0 => break,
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
