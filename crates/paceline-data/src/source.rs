//! One source of samples, whatever they are made of, and its description for the user.

use std::fmt;

use paceline_files::Result;

use super::packing::{Packed, Totals};
use super::windows::{Documents, Windows};
use super::{Batch, Holds, SampleId};

pub(super) struct Source {
    pub name: String,
    pub files: usize,
    pub samples: u64,
    /// Without padding.
    pub tokens: u64,
    /// A hash of its content.
    pub digest: u64,
    content: Content,
}

enum Content {
    Documents(Windows),
    Examples(Packed),
}

impl Source {
    pub fn of_documents(name: String, files: usize, windows: Windows) -> Result<Self> {
        let (samples, tokens, digest) = (windows.samples(), windows.tokens(), windows.digest()?);
        Ok(Self { name, files, samples, tokens, digest, content: Content::Documents(windows) })
    }

    pub fn of_examples(name: String, files: usize, packed: Packed) -> Self {
        let Totals { samples, tokens, digest, .. } = packed.totals;
        Self { name, files, samples, tokens, digest, content: Content::Examples(packed) }
    }

    pub fn holds(&self) -> Holds {
        match &self.content {
            Content::Documents(_) => Holds::Documents,
            Content::Examples(packed) => packed.holds(),
        }
    }

    /// Whether some of it was tokenized here, and not given as tokens.
    pub fn has_text(&self) -> bool {
        match &self.content {
            Content::Documents(windows) => windows.has_text(),
            Content::Examples(_) => true,
        }
    }

    pub fn has_chats(&self) -> bool {
        matches!(&self.content, Content::Examples(packed) if packed.has_chats())
    }

    /// Adds the targets and pairs of `sample` to those of the batch's step.
    pub fn count(&self, sample: SampleId, batch: &mut Batch) -> Result<()> {
        let (targets, examples) = match &self.content {
            Content::Documents(windows) => (windows.targets(sample)?, 0),
            Content::Examples(packed) => packed.counts(sample.index)?,
        };
        batch.step_targets += targets;
        batch.step_pairs += if self.holds() == Holds::Pairs { examples } else { 0 };
        Ok(())
    }

    /// Adds the tokens of `sample` to `batch`.
    pub fn append(&self, sample: SampleId, batch: &mut Batch) -> Result<()> {
        match &self.content {
            Content::Documents(windows) => windows.append(sample, batch),
            Content::Examples(packed) => packed.append(sample.index, batch),
        }
    }
}

/// What one source holds, and how much of it a run takes. It prints as a line for the user.
pub struct SourceSummary<'a> {
    pub(super) source: &'a Source,
    pub(super) sequence_length: usize,
    /// How often training goes through it. `None` for validation data.
    pub epochs: Option<f64>,
}

impl SourceSummary<'_> {
    /// What its samples are made of.
    pub fn holds(&self) -> Holds {
        self.source.holds()
    }
}

impl fmt::Display for SourceSummary<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Source { name, files, samples, tokens, content, .. } = self.source;
        let purpose = if self.epochs.is_some() { "on" } else { "validating on" };
        write!(out, "{purpose} {name}: {}, ", counted(*files as u64, "file"))?;
        match content {
            Content::Documents(windows) => {
                let documents = match windows.documents {
                    Documents::Whole(count) => counted(count, "document"),
                    Documents::Unknown => "no index of documents".to_owned(),
                    Documents::Cut => "divided by tokens".to_owned(),
                };
                write!(out, "{documents}, {}", counted(*tokens, "token"))?;
                if windows.has_masks() {
                    write!(out, " with loss masks")?;
                }
            }
            Content::Examples(packed) => {
                let sequences = samples * packed.holds().sequences_per_sample() as u64;
                let room = sequences * self.sequence_length as u64;
                write!(
                    out,
                    "{}, {} ({:.1}% targets) in {} ({:.1}% padding)",
                    counted(packed.totals.examples, packed.holds().noun()),
                    counted(*tokens, "token"),
                    100.0 * packed.totals.targets as f64 / *tokens as f64,
                    counted(sequences, "sequence"),
                    100.0 * (room - tokens) as f64 / room as f64,
                )?;
            }
        }
        match self.epochs {
            Some(epochs) if epochs > 0.0 && epochs < 0.1 => {
                let digits = 1 - epochs.log10().floor() as i32;
                write!(out, ", {epochs:.*} epochs", digits as usize)
            }
            Some(epochs) => write!(out, ", {epochs:.2} epochs"),
            None => Ok(()),
        }
    }
}

/// `count` with its `noun`, in the plural if need be.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
