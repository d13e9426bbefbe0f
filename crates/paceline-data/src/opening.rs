//! Opens the files of a run's sources, and tokenizes those that hold documents.

use std::path::Path;

use paceline_files::{Error, Result};

use super::binary::IdType;
use super::corpus::Source;
use super::files::companion;
use super::fingerprint::Identity;
use super::kinds::Kind;
use super::sources::{Planned, check_field, plan};
use super::stream::Stream;
use super::token_file::TokenFile;
use super::tokenize::{Conversion, Input};
use super::{Corpus, Holds, Progress, Rules, Settings, StartOfDocument, Token, Tokenizer, cache};

/// A model of bytes has a few special ids, and rows of padding, beyond its 256.
const MOST_IDS_FOR_BYTES: usize = 1024;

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
        let all: Vec<&Planned> = training.iter().chain(&validation).collect();
        self.check_files(&all, !training.is_empty(), progress)?;
        let mut open_all = |planned: &[Planned]| -> Result<Vec<Source>> {
            planned.iter().map(|it| self.source(it, progress)).collect()
        };
        let held_out = open_all(&validation)?;
        let mut sources = open_all(&training)?;
        let identify = |(Source { stream, digest, .. }, planned): (&Source, Planned)| {
            let digest = format!("{digest:016x}");
            Ok((Identity { name: planned.name, tokens: stream.tokens(), digest }, planned.share))
        };
        let training = sources.iter().zip(training).map(identify).collect::<Result<_>>()?;
        sources.extend(held_out);
        Ok(Corpus {
            sources,
            training,
            holds: Holds::Documents,
            sequence_length: settings.sequence_length,
            shuffle_seed: settings.shuffle.then_some(self.context.seed),
            end_of_document: self.end_of_document().ok(),
            mask_documents: settings.mask_documents,
        })
    }

    /// Tokenizing may take hours, so whatever can fail at once goes first.
    fn check_files(
        &self,
        sources: &[&Planned],
        trains: bool,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let (settings, mut has_documents, mut masks) = (self.settings, false, Vec::new());
        let mut doubt = None;
        for (path, kind) in sources.iter().flat_map(|source| &source.files) {
            if *kind != Kind::Tokens {
                has_documents = true;
                self.conversion(path)?;
                continue;
            }
            let file = self.token_file(path)?;
            // Without an index, only this token can tell where a document ends.
            if settings.mask_documents && file.borders().is_none() {
                self.end_of_document()?;
            }
            if doubt.is_none() {
                doubt = self.doubt(&file, trains)?;
            }
            self.empty_stream().push(file)?;
            masks.extend(companion(path, ".loss"));
        }
        // `eval` opens only some of the files that the field may be meant for.
        if trains && self.context.rules != Rules::First {
            check_field("data.field", &settings.field, sources.iter().flat_map(|it| &it.files))?;
        }
        doubt.iter().for_each(|warning| progress(Progress::Note(warning)));
        if let Some(first) = masks.first() {
            progress(Progress::Note(&format!(
                "warning: loss masks are not used, so every token is a target: {} ({} in all)",
                first.display(),
                masks.len()
            )));
        }
        if let (Some(_), Err(cause)) = (&settings.end_of_document, self.end_of_document()) {
            progress(Progress::Note(&format!("warning: {cause}")));
        }
        let names_start = matches!(settings.start_of_document, StartOfDocument::Token(_));
        if trains && names_start && !has_documents {
            progress(Progress::Note(
                "warning: token files are taken as they are, so data.start_of_document adds nothing",
            ));
        }
        Ok(())
    }

    /// A warning, if `file` looks as if the settings did not describe it.
    fn doubt(&self, file: &TokenFile, trains: bool) -> Result<Option<String>> {
        let (path, size) = (file.path().display(), self.context.vocabulary_size);
        if file.is_bare_bytes() && size > MOST_IDS_FOR_BYTES {
            return Ok(Some(format!(
                "warning: with data.token_bytes = 1, {path} can hold only the first 256 of the \
                 model's {size} ids; check that its ids are not wider"
            )));
        }
        if !trains || self.settings.end_of_document.is_some() {
            return Ok(None);
        }
        let end = self.end_of_document().ok().map(i64::from);
        Ok(file.closing_id()?.filter(|&id| Some(id) != end).map(|id| {
            format!(
                "warning: the documents of {path} end with id {id}. If that is their end token, set \
                 data.end_of_document = {id}, so that the trained model stops at it"
            )
        }))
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
                stream.push(self.token_file(first)?)?;
                continue;
            }
            let conversion = self.conversion(first)?;
            let tokens = cache::tokenized(self.context.cache_dir, &inputs, conversion, progress)?;
            self.check_id(&cache::summarize(&inputs), tokens.largest_id)?;
            stream.push_tokenized(tokens.file, tokens.digest);
        }
        let (name, files, tokens) = (planned.name.clone(), planned.files.len(), stream.tokens());
        if let (true, Ok(end)) = (self.settings.mask_documents, self.end_of_document())
            && stream.documents().is_some_and(|documents| documents <= files as u64)
            && stream.has_inner(end)?
        {
            progress(Progress::Note(&format!(
                "warning: each file of {name} is one document, so data.mask_documents does not part \
                 it at the end tokens inside it; to part it there, give each document a row"
            )));
        }
        let length = self.settings.sequence_length as u64;
        match tokens.saturating_sub(1) / length {
            0 => Err(Error::input(format!(
                "{name} holds {tokens} tokens, and one sample needs {}; add data, or lower \
                 data.sequence_length",
                length.saturating_add(1)
            ))),
            samples => Ok(Source { name, files, digest: stream.digest()?, stream, samples }),
        }
    }

    fn empty_stream(&self) -> Stream {
        Stream::new(self.context.vocabulary_size, self.context.rules)
    }

    fn token_file(&self, path: &Path) -> Result<TokenFile> {
        let bare_type = self.settings.token_bytes.map(|bytes| {
            IdType::of_width(bytes).ok_or_else(|| {
                Error::input(format!("data.token_bytes is {bytes}; use 1, 2, 4 or 8"))
            })
        });
        TokenFile::open(path, bare_type.transpose()?, self.context.rules)
    }

    fn conversion(&self, path: &Path) -> Result<Conversion<'_>> {
        let tokenizer = self.context.tokenizer.ok_or_else(|| {
            let way_out = "set data.tokenizer to \"bytes\", a hub name, a folder or a file";
            Error::reading(
                path,
                format!("text needs a tokenizer, and the model has none; {way_out}"),
            )
        })?;
        tokenizer.check_readable()?;
        let last_word = tokenizer.base_vocabulary_size().saturating_sub(1) as u32;
        self.check_id("the tokenizer", last_word).map_err(|error| {
            error.followed_by(
                "But check first that this is the model's own tokenizer, or one that extends it.",
            )
        })?;
        tokenizer.start().iter().try_for_each(|&id| self.check_id("data.start_of_document", id))?;
        Ok(Conversion {
            tokenizer,
            field: &self.settings.field,
            end_of_document: self.end_of_document()?,
        })
    }

    fn end_of_document(&self) -> Result<u32> {
        const KEY: &str = "data.end_of_document";
        let refuse = |cause: &str| Error::input(format!("{KEY}: {cause}"));
        let tokenizer = self.context.tokenizer;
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
        self.check_id(KEY, id).map(|()| id)
    }

    /// Refuses an id, which comes from `origin`, that the model has no row for.
    fn check_id(&self, origin: &str, id: u32) -> Result<()> {
        let Context { tokenizer, vocabulary_size, .. } = self.context;
        if (id as usize) < vocabulary_size {
            return Ok(());
        }
        let needed = tokenizer.map_or(0, Tokenizer::vocabulary_size).max(id as usize + 1);
        let text = tokenizer.and_then(|it| it.text_of(id));
        let text = text.map_or(String::new(), |text| format!(", and stands for {text:?}"));
        Err(Error::input(format!(
            "{origin}: id {id} is outside the model's vocabulary of {vocabulary_size}{text}. If the \
             model is to learn this token, set model.config.vocab_size = {needed}, which adds rows \
             and keeps those that it has"
        )))
    }
}
