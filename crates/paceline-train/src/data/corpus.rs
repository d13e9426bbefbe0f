//! A run's training and validation data, cut into samples.

use std::path::Path;

use super::files::Kind;
use super::fingerprint::Identity;
use super::sources::{Planned, plan};
use super::stream::{Origin, Stream};
use super::token_file::{IdType, TokenFile};
use super::tokenize::{Conversion, Input};
use super::{Fingerprint, Position, Progress, Rules, Settings, Token, Tokenizer, cache, order};
use crate::{Error, Result};

/// What the data needs to know of the rest of the run.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// Needed only if some source is not tokens yet.
    pub tokenizer: Option<&'a Tokenizer>,
    /// The model's: every id must be below it.
    pub vocabulary_size: usize,
    /// The model's first EOS id.
    pub end_of_sequence: Option<u32>,
    /// Keys the shuffle.
    pub seed: u64,
    /// Where tokenized text is kept; usually [`default_cache_dir`](super::default_cache_dir).
    pub cache_dir: &'a Path,
    /// Those of the checkpoint that the run resumes from, or else the current ones.
    pub rules: Rules,
}

/// One sample of the [`Corpus`] that gave it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SampleId {
    /// Among the training sources and then the validation sources.
    source: usize,
    index: u64,
}

/// Samples as the model takes them, each field `[samples, sequence_length]`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// Token ids, all inside the vocabulary.
    pub inputs: Vec<i32>,
    /// The token that follows each input.
    pub targets: Vec<i32>,
    /// With `mask_documents`, each input's position in its document: 0 at the start of a sample
    /// and after each end-of-document token.
    pub positions: Option<Vec<i32>>,
}

/// One source of validation data.
#[derive(Clone, Debug, PartialEq)]
pub struct ValidationSet {
    /// Its path, as the run file has it.
    pub name: String,
    /// Its samples, in order.
    pub samples: Vec<SampleId>,
}

/// All of a run's data, memory-mapped. It can be shared between threads.
pub struct Corpus {
    /// The training sources, and then the validation sources.
    sources: Vec<Source>,
    /// Each training source's identity and share of the samples.
    training: Vec<(Identity, f64)>,
    sequence_length: usize,
    shuffle_seed: Option<u64>,
    end_of_document: Option<u32>,
    mask_documents: bool,
}

struct Source {
    name: String,
    stream: Stream,
    samples: u64,
}

impl Corpus {
    /// Opens the training and validation data, and tokenizes what is not in the cache.
    pub fn open(
        settings: &Settings,
        context: Context,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let training = plan("data.train", &settings.train, settings, context.rules, progress)?;
        let validation = match settings.validation.is_empty() {
            true => Vec::new(),
            false => {
                plan("data.validation", &settings.validation, settings, context.rules, progress)?
            }
        };
        Opener { settings, context }.open(training, validation, progress)
    }

    /// Opens only the validation data. Its [`next_step`](Self::next_step) gives no samples.
    pub fn open_validation(
        settings: &Settings,
        context: Context,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let validation =
            plan("data.validation", &settings.validation, settings, context.rules, progress)?;
        Opener { settings, context }.open(Vec::new(), validation, progress)
    }

    /// The samples of the step at `position`, which moves past them. This reads no data.
    pub fn next_step(&self, position: &mut Position, batch_size: usize) -> Vec<SampleId> {
        let shares: Vec<_> = self.training.iter().map(|(it, share)| (it, *share)).collect();
        position.follow(&shares);
        let draws = std::iter::from_fn(|| position.advance()).take(batch_size);
        let sample = |(source, taken): (usize, u64)| {
            let count = self.sources[source].samples;
            let index = match self.shuffle_seed {
                Some(seed) => order::shuffled(taken % count, count, seed, taken / count),
                None => taken % count,
            };
            SampleId { source, index }
        };
        draws.map(sample).collect()
    }

    /// The tokens of `samples`. An id outside the vocabulary is an error that says where it is.
    pub fn read(&self, samples: &[SampleId]) -> Result<Batch> {
        let length = self.sequence_length;
        let mut batch = Batch::default();
        for &SampleId { source, index } in samples {
            let start = index * length as u64;
            let ids = (self.sources[source].stream).read(start..start + length as u64 + 1)?;
            batch.inputs.extend(&ids[..length]);
            batch.targets.extend(&ids[1..]);
        }
        batch.positions = self.end_of_document.filter(|_| self.mask_documents).map(|end| {
            let samples = batch.inputs.chunks(length);
            let documents =
                samples.flat_map(|sample| sample.split_inclusive(move |&id| id == end as i32));
            documents.flat_map(|ids| 0..ids.len() as i32).collect()
        });
        Ok(batch)
    }

    /// Each validation source with its first `most_samples` samples, or with all for 0.
    pub fn validation(&self, most_samples: usize) -> Vec<ValidationSet> {
        let limit = if most_samples == 0 { u64::MAX } else { most_samples as u64 };
        let sources = self.sources.iter().enumerate().skip(self.training.len());
        let set = |(source, it): (usize, &Source)| ValidationSet {
            name: it.name.clone(),
            samples: (0..it.samples.min(limit)).map(|index| SampleId { source, index }).collect(),
        };
        sources.map(set).collect()
    }

    /// The id that ends a document, if one is known.
    pub fn end_of_document(&self) -> Option<u32> {
        self.end_of_document
    }

    /// The tokens of all training sources together.
    pub fn training_tokens(&self) -> u64 {
        self.training.iter().map(|(source, _)| source.tokens).sum()
    }

    /// Each training source's share of the samples.
    pub(crate) fn shares(&self) -> Vec<f64> {
        self.training.iter().map(|(_, share)| *share).collect()
    }

    /// What the training sources hold, to be kept with a checkpoint.
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint { sources: self.training.iter().map(|(it, _)| it.clone()).collect() }
    }
}

struct Opener<'a> {
    settings: &'a Settings,
    context: Context<'a>,
}

impl Opener<'_> {
    fn open(
        &self,
        training: Vec<Planned>,
        validation: Vec<Planned>,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Corpus> {
        let settings = self.settings;
        if settings.sequence_length == 0 {
            return Err(Error::input("data.sequence_length must be at least 1"));
        }
        // Token files need none, unless documents are masked.
        let end_of_document = match self.end_of_document() {
            Err(cause) if settings.mask_documents => return Err(cause),
            known => known.ok(),
        };
        // Tokenizing may take hours, so whatever can fail at once goes first.
        for (path, kind) in training.iter().chain(&validation).flat_map(|it| &it.files) {
            match kind {
                Kind::Tokens => self.empty_stream().push(self.token_file(path)?, None)?,
                Kind::Documents(_) => self.conversion(path).map(drop)?,
            }
        }
        let mut open_all = |planned: &[Planned]| -> Result<Vec<Source>> {
            planned.iter().map(|it| self.source(it, progress)).collect()
        };
        let held_out = open_all(&validation)?;
        let mut sources = open_all(&training)?;
        let identify = |(source, planned): (&Source, Planned)| {
            let identity = Identity {
                name: planned.name,
                tokens: source.stream.tokens(),
                digest: format!("{:016x}", source.stream.digest()),
            };
            (identity, planned.share)
        };
        let training = sources.iter().zip(training).map(identify).collect();
        sources.extend(held_out);
        Ok(Corpus {
            sources,
            training,
            sequence_length: settings.sequence_length,
            shuffle_seed: settings.shuffle.then_some(self.context.seed),
            end_of_document,
            mask_documents: settings.mask_documents,
        })
    }

    fn source(&self, planned: &Planned, progress: &mut dyn FnMut(Progress)) -> Result<Source> {
        let mut stream = self.empty_stream();
        // Neighbouring files of documents share one token file, since there may be millions.
        let runs = (planned.files).chunk_by(|a, b| a.1 != Kind::Tokens && b.1 != Kind::Tokens);
        for run in runs {
            let documents = run.iter().filter_map(|(path, kind)| match *kind {
                Kind::Documents(layout) => Some(Input { path: path.clone(), layout }),
                Kind::Tokens => None,
            });
            let (inputs, first) = (documents.collect::<Vec<_>>(), &run[0].0);
            if inputs.is_empty() {
                stream.push(self.token_file(first)?, None)?;
            } else {
                let (cache_dir, conversion) = (self.context.cache_dir, self.conversion(first)?);
                let (file, digest) = cache::tokenized(cache_dir, &inputs, conversion, progress)?;
                let name = cache::summarize(&inputs);
                stream.push(file, Some(Origin { name, digest }))?;
            }
        }
        let (name, tokens) = (planned.name.clone(), stream.tokens());
        let length = self.settings.sequence_length as u64;
        match tokens.saturating_sub(1) / length {
            0 => Err(Error::input(format!(
                "{name} holds {tokens} tokens, and one sample needs {}; add data, or lower \
                 data.sequence_length",
                length.saturating_add(1)
            ))),
            samples => Ok(Source { name, stream, samples }),
        }
    }

    fn empty_stream(&self) -> Stream {
        Stream::new(self.context.vocabulary_size)
    }

    fn token_file(&self, path: &Path) -> Result<TokenFile> {
        let bare_type = self.settings.token_bytes.map(|bytes| {
            IdType::of_width(bytes).ok_or_else(|| {
                Error::input(format!("data.token_bytes is {bytes}; use 1, 2, 4 or 8"))
            })
        });
        TokenFile::open(path, bare_type.transpose()?)
    }

    fn conversion(&self, path: &Path) -> Result<Conversion<'_>> {
        let tokenizer = self.context.tokenizer.ok_or_else(|| {
            let way_out = "set data.tokenizer to \"bytes\", a hub name, a folder or a file";
            Error::reading(
                path,
                format!("text needs a tokenizer, and the model has none; {way_out}"),
            )
        })?;
        let (needed, size) = (tokenizer.vocabulary_size(), self.context.vocabulary_size);
        if tokenizer.base_vocabulary_size() > size {
            return Err(Error::reading(
                path,
                format!(
                    "the tokenizer's ids go up to {}, outside the model's vocabulary of {size}; use \
                 the model's tokenizer, or set model.config.vocab_size = {needed}",
                    needed - 1
                ),
            ));
        }
        Ok(Conversion {
            tokenizer,
            field: &self.settings.field,
            end_of_document: self.end_of_document()?,
        })
    }

    fn end_of_document(&self) -> Result<u32> {
        let refuse = |cause: &str| Error::input(format!("data.end_of_document: {cause}"));
        let Context { tokenizer, vocabulary_size, .. } = self.context;
        let id = match (&self.settings.end_of_document, tokenizer) {
            (Some(Token::Id(id)), _) => *id,
            (Some(token), Some(tokenizer)) => {
                (tokenizer.id_of(token)).map_err(|cause| refuse(&cause.to_string()))?
            }
            (Some(_), None) => return Err(refuse("there is no tokenizer, so give the token's id")),
            (None, _) => (tokenizer.and_then(Tokenizer::end_of_sequence))
                .or(self.context.end_of_sequence)
                .ok_or_else(|| refuse("neither tokenizer nor model has an EOS, so name a token"))?,
        };
        if id as usize >= vocabulary_size {
            return Err(refuse(&format!(
                "id {id} is outside the model's vocabulary of {vocabulary_size}; name another \
                 token, or raise model.config.vocab_size"
            )));
        }
        Ok(id)
    }
}
