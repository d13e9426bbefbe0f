//! What a step of a run would be given, found without weights or a device.

use super::basis::Basis;
use super::setup::open_corpus;
use super::{Report, summary};
use crate::data::{Batch, Corpus, Holds, Position, SampleId, Tokenizer};
use crate::plan::Task;
use crate::run_file::Run;
use crate::{Error, Result};

/// A mixture is followed sample by sample, and this many take most of a minute.
const MOST_PASSED_SAMPLES: u64 = 1 << 32;

/// A run's data, as a new start of the run reads it.
pub struct Preview {
    run: Run,
    basis: Basis,
    corpus: Corpus,
}

/// One sequence of a step.
pub struct ShownSequence<'a> {
    /// The name of its source.
    pub source: &'a str,
    /// What that holds.
    pub holds: Holds,
    /// For pairs: `"chosen"` or `"rejected"`.
    pub side: Option<&'static str>,
    /// The model's inputs, with their padding.
    pub tokens: Vec<i32>,
    /// The token to predict at each, or -1.
    pub targets: Vec<i32>,
    /// The position of each. Attention starts anew at 0.
    pub positions: Vec<i32>,
}

impl Preview {
    /// Opens the data, and tokenizes what is not in the cache.
    pub fn new(run: &Run, report: Report<'_>) -> Result<Self> {
        let basis = Basis::new(run, None, report)?;
        let corpus = open_corpus(run, &basis, Task::Train, report)?;
        Ok(Self { run: run.with_steps(&corpus)?, basis, corpus })
    }

    /// The run's last step.
    pub fn steps(&self) -> u64 {
        self.run.train.steps
    }

    /// The run's tokenizer. Token files need none.
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.basis.tokenizer.as_ref()
    }

    /// The lines about the model and each source that `train` begins with.
    pub fn summary(&self) -> Vec<String> {
        summary::lines(&self.run, &self.basis.config, &self.corpus, &Position::default(), 0)
    }

    /// The sequences of each sample of `step`, which counts from 1. They are read one by one.
    pub fn samples(
        &self,
        step: u64,
    ) -> Result<impl Iterator<Item = Result<Vec<ShownSequence<'_>>>>> {
        let batch_size = self.run.train.batch_size;
        let passed = step.saturating_sub(1).saturating_add(self.run.data.skipped_steps(1..=step));
        let passed = passed.saturating_mul(batch_size as u64);
        if passed > MOST_PASSED_SAMPLES {
            return Err(Error::input(format!(
                "step {step} comes after more than {MOST_PASSED_SAMPLES} samples; choose one up to {}",
                MOST_PASSED_SAMPLES / batch_size as u64 + 1
            )));
        }
        let mut position = Position::default();
        self.corpus.pass_over(&mut position, passed);
        let next = move || self.corpus.next_step(&mut position, 1).pop();
        Ok(std::iter::from_fn(next).take(batch_size).map(|sample| self.sequences(sample)))
    }

    fn sequences(&self, sample: SampleId) -> Result<Vec<ShownSequence<'_>>> {
        let (source, holds) = self.corpus.source_of(sample);
        let Batch { inputs, targets, positions, .. } = self.corpus.read(&[sample])?;
        let length = self.run.data.sequence_length;
        let positions = positions.unwrap_or_else(|| (0..length as i32).collect());
        let sequence = |index: usize| {
            let part = |all: &[i32]| all[index * length..][..length].to_vec();
            ShownSequence {
                source,
                holds,
                side: (holds == Holds::Pairs).then(|| ["chosen", "rejected"][index]),
                tokens: part(&inputs),
                targets: part(&targets),
                positions: part(&positions),
            }
        };
        Ok((0..holds.sequences_per_sample()).map(sequence).collect())
    }
}
