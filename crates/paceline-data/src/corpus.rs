//! A run's training and validation data, cut into samples.

use std::ops::Range;

use paceline_files::Result;

use super::fingerprint::Identity;
use super::source::Source;
use super::{Batch, Fingerprint, Holds, Position, SampleId, SourceSummary, order};

/// One source of validation data.
#[derive(Clone, Debug, PartialEq)]
pub struct ValidationSet {
    /// Its path, as the run file has it.
    pub name: String,
    /// Its samples, in order.
    pub samples: Vec<SampleId>,
}

/// All of a run's data, read in place. It can be shared between threads.
pub struct Corpus {
    /// The training sources, and then the validation sources.
    pub(super) sources: Vec<Source>,
    /// Each training source's identity and share of the samples.
    pub(super) training: Vec<(Identity, f64)>,
    pub(super) holds: Holds,
    pub(super) sequence_length: usize,
    pub(super) shuffle_seed: Option<u64>,
    pub(super) shift_seed: Option<u64>,
    pub(super) end_of_document: Option<u32>,
    pub(super) has_positions: bool,
}

impl Corpus {
    /// The samples of the step at `position`, which moves past them. This reads no data.
    pub fn next_step(&self, position: &mut Position, batch_size: usize) -> Vec<SampleId> {
        self.pass_over(position, 0);
        let draws = std::iter::from_fn(|| position.advance()).take(batch_size);
        let sample = |(source, taken): (usize, u64)| {
            let count = self.sources[source].samples;
            let index = match self.shuffle_seed {
                Some(seed) => order::shuffled(taken % count, count, seed, taken / count),
                None => taken % count,
            };
            let shift =
                self.shift_seed.filter(|_| self.sources[source].holds() == Holds::Documents);
            // Each offset comes once before any comes again.
            let (epoch, length) = (taken / count, self.sequence_length as u64);
            let shift =
                shift.map(|seed| order::shuffled(epoch % length, length, !seed, epoch / length));
            SampleId { source, index, shift: shift.unwrap_or(0) }
        };
        draws.map(sample).collect()
    }

    /// Moves `position` past the next `samples`.
    pub fn pass_over(&self, position: &mut Position, samples: u64) {
        let shares: Vec<_> = self.training.iter().map(|(it, share)| (it, *share)).collect();
        position.follow(&shares);
        for _ in 0..samples {
            position.advance();
        }
    }

    /// The tokens of `samples`. An id outside the vocabulary is an error that says where it is.
    pub fn read(&self, samples: &[SampleId]) -> Result<Batch> {
        self.read_share(samples, 0..samples.len())
    }

    /// Like [`Self::read`], for one rank's `share` of a step's `samples`.
    pub fn read_share(&self, samples: &[SampleId], share: Range<usize>) -> Result<Batch> {
        let mut batch = Batch { positions: self.has_positions.then(Vec::new), ..Batch::default() };
        for &sample in samples {
            self.sources[sample.source].count(sample, &mut batch)?;
        }
        for &sample in &samples[share] {
            self.sources[sample.source].append(sample, &mut batch)?;
        }
        Ok(batch)
    }

    /// The name of the source that `sample` is from, and what that holds.
    pub fn source_of(&self, sample: SampleId) -> (&str, Holds) {
        let source = &self.sources[sample.source];
        (&source.name, source.holds())
    }

    /// Each source, as it will be once training has taken `samples` more from `position` on.
    pub fn summary(&self, position: &Position, samples: f64) -> Vec<SourceSummary<'_>> {
        let mut position = position.clone();
        self.pass_over(&mut position, 0);
        let shares = self.training.iter().map(|(_, share)| share);
        let mut taken = position.taken().zip(shares).map(|(taken, it)| taken as f64 + it * samples);
        (self.sources.iter())
            .map(|source| SourceSummary {
                source,
                sequence_length: self.sequence_length,
                epochs: taken.next().map(|taken| taken / source.samples as f64),
            })
            .collect()
    }

    /// Each validation source with its first `most_samples` samples, or with all for 0.
    pub fn validation(&self, most_samples: usize) -> Vec<ValidationSet> {
        let limit = if most_samples == 0 { u64::MAX } else { most_samples as u64 };
        let sources = self.sources.iter().enumerate().skip(self.training.len());
        let set = |(source, it): (usize, &Source)| ValidationSet {
            name: it.name.clone(),
            samples: (0..it.samples.min(limit))
                .map(|index| SampleId { source, index, shift: 0 })
                .collect(),
        };
        sources.map(set).collect()
    }

    /// What its samples are made of.
    pub fn holds(&self) -> Holds {
        self.holds
    }

    /// The samples of one epoch: those of all training sources that have a weight above 0.
    pub fn epoch_samples(&self) -> u64 {
        let sources = self.sources.iter().zip(&self.training);
        sources.filter(|(_, (_, share))| *share > 0.0).map(|(source, _)| source.samples).sum()
    }

    /// The id that ends a document, if one is known.
    pub fn end_of_document(&self) -> Option<u32> {
        self.end_of_document
    }

    /// Whether some training source was tokenized here, and not given as tokens.
    pub fn has_text(&self) -> bool {
        self.sources[..self.training.len()].iter().any(Source::has_text)
    }

    /// Whether some training source is cut from documents.
    pub fn has_documents(&self) -> bool {
        self.sources[..self.training.len()].iter().any(|it| it.holds() == Holds::Documents)
    }

    /// Whether some training example went through the chat template.
    pub fn has_chats(&self) -> bool {
        self.sources[..self.training.len()].iter().any(Source::has_chats)
    }

    /// The tokens of all training sources together.
    pub fn training_tokens(&self) -> u64 {
        self.training.iter().map(|(source, _)| source.tokens).sum()
    }

    /// Each training source's share of the samples.
    pub fn shares(&self) -> Vec<f64> {
        self.training.iter().map(|(_, share)| *share).collect()
    }

    /// What the training sources hold, to be kept with a checkpoint.
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint { sources: self.training.iter().map(|(it, _)| it.clone()).collect() }
    }
}
