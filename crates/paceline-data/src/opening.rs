//! Opens the files of a run's sources, and tokenizes those that hold documents or examples.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use paceline_files::{Error, Result};

use super::binary::IdType;
use super::contents::{self, Contents};
use super::examples::Reader;
use super::files::companion;
use super::fingerprint::Identity;
use super::kinds::Kind;
use super::loss_mask::LossMask;
use super::packing::{Arrangement, Packed, Store};
use super::selection::{self, Selection, Split, share_of};
use super::source::Source;
use super::sources::check_field;
use super::stream::Stream;
use super::token_file::TokenFile;
use super::tokenize::{Conversion, Input};
use super::windows::{Cut, Windows};
use super::{
    Corpus, Holds, LossOn, Progress, Rules, Settings, StartOfDocument, Token, Tokenizer, cache,
};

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
        Opener { settings, context, trains: true }.open(progress)
    }

    /// Opens only the validation data. Its [`next_step`](Self::next_step) gives no samples.
    pub fn open_validation(
        settings: &Settings,
        context: Context,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        Opener { settings, context, trains: false }.open(progress)
    }
}

struct Opener<'a> {
    settings: &'a Settings,
    context: Context<'a>,
    trains: bool,
}

/// What the files of a source are opened for.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Training,
    Validation,
    /// Both, by `data.validation_share`.
    Both,
}

/// The samples that some files give, for each purpose that they serve.
#[derive(Default)]
struct Opened {
    training: Vec<Source>,
    validation: Vec<Source>,
}

impl Opener<'_> {
    fn open(&self, progress: &mut dyn FnMut(Progress)) -> Result<Corpus> {
        let (settings, rules) = (self.settings, self.context.rules);
        if settings.sequence_length == 0 {
            return Err(Error::input("data.sequence_length must be at least 1"));
        }
        let role = if settings.validation_share > 0.0 { Role::Both } else { Role::Training };
        let reads_training = self.trains || role == Role::Both;
        let find = |key, sources, progress: &mut dyn FnMut(Progress)| {
            contents::find(key, sources, settings, rules, progress)
        };
        let mut training = match reads_training {
            true => find("data.train", &settings.train, progress)?,
            // They still say what kind of run it is, if they are there.
            false => find("data.train", &settings.train, &mut |_| {}).unwrap_or_default(),
        };
        let validation = match reads_training && settings.validation.is_empty() {
            true => Vec::new(),
            false => find("data.validation", &settings.validation, progress)?,
        };
        let holds = contents::together(&training.iter().chain(&validation).collect::<Vec<_>>())?;
        training.retain(|_| reads_training);
        self.check_files(&training.iter().chain(&validation).collect::<Vec<_>>(), progress)?;
        if self.trains && training.iter().chain(&validation).all(Contents::has_only_documents) {
            self.check_keys_of_examples(progress)?;
        }

        let (mut sources, mut shares, mut held_out) = (Vec::new(), Vec::new(), Vec::new());
        for contents in &validation {
            held_out.extend(self.sources(contents, Role::Validation, progress)?.validation);
        }
        for contents in &training {
            let Opened { training, validation } = self.sources(contents, role, progress)?;
            held_out.extend(validation);
            // Documents and examples that are joined come round equally often.
            let samples: u64 = training.iter().map(|source| source.samples).sum();
            for source in training.into_iter().filter(|_| self.trains) {
                let digest = format!("{:016x}", source.digest);
                let identity =
                    Identity { name: source.name.clone(), tokens: source.tokens, digest };
                shares.push((identity, contents.share * (source.samples as f64 / samples as f64)));
                sources.push(source);
            }
        }
        sources.extend(held_out);
        Ok(Corpus {
            sources,
            training: shares,
            holds,
            sequence_length: settings.sequence_length,
            shuffle_seed: settings.shuffle.then_some(self.context.seed),
            shift_seed: settings.shift.then_some(self.context.seed),
            end_of_document: self.end_of_document().ok(),
            has_positions: settings.mask_documents || holds != Holds::Documents,
        })
    }

    /// For data without examples. A key that chooses targets is refused, since the run would train
    /// on every token instead.
    fn check_keys_of_examples(&self, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        if let Some(key) = self.settings.key_that_needs_examples() {
            return Err(Error::input(format!(
                "{key} is for examples, but all the data is read as documents, in which every token \
                 is a target. Examples are rows of JSON, CSV or Parquet; if they also have the key \
                 {:?}, set data.rows = \"examples\". To train on documents, remove {key}",
                self.settings.field
            )));
        }
        if let Some(key) = self.settings.key_that_arranges_examples() {
            progress(Progress::Note(&format!(
                "warning: {key} is for examples, and the data has none: documents are always joined \
                 and cut into sequences"
            )));
        }
        Ok(())
    }

    /// Tokenizing may take hours, so whatever can fail at once goes first.
    fn check_files(&self, sources: &[&Contents], progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let Self { settings, trains, .. } = *self;
        let (mut has_text, mut unused_masks, mut doubt) = (false, Vec::new(), None);
        let of_examples = sources.iter().find_map(|it| it.examples.first().or(it.pairs.first()));
        if let Some(input) = of_examples {
            has_text = true;
            self.reader(&input.path)?;
        }
        let documents = || sources.iter().flat_map(|source| &source.documents);
        for (path, kind) in documents() {
            if *kind != Kind::Tokens {
                has_text = true;
                self.conversion(path)?;
                continue;
            }
            let file = self.token_file(path)?;
            // Without an index, only this token can tell where a document ends.
            if settings.mask_documents && file.borders().is_none() {
                self.end_of_document()?;
            }
            if doubt.is_none() {
                doubt = self.doubt(&file)?;
            }
            let mut stream = self.empty_stream();
            self.push(&mut stream, file)?;
            if !stream.has_masks() {
                unused_masks.extend(companion(path, ".loss"));
            }
        }
        // `eval` opens only some of the files that the field may be meant for.
        if trains && self.context.rules != Rules::First && of_examples.is_none() {
            check_field("data.field", &settings.field, documents())?;
        }
        doubt.iter().for_each(|warning| progress(Progress::Note(warning)));
        if let Some(first) = unused_masks.first() {
            progress(Progress::Note(&format!(
                "warning: loss masks are not used, so every token is a target: {} ({} in all)",
                first.display(),
                unused_masks.len()
            )));
        }
        if let (Some(_), Err(cause)) = (&settings.end_of_document, self.end_of_document()) {
            progress(Progress::Note(&format!("warning: {cause}")));
        }
        let names_start = matches!(settings.start_of_document, StartOfDocument::Token(_));
        if trains && names_start && !has_text {
            progress(Progress::Note(
                "warning: token files are taken as they are, so data.start_of_document adds nothing",
            ));
        }
        Ok(())
    }

    /// A warning, if `file` looks as if the settings did not describe it.
    fn doubt(&self, file: &TokenFile) -> Result<Option<String>> {
        let (path, size) = (file.path().display(), self.context.vocabulary_size);
        if file.is_bare_bytes() && size > MOST_IDS_FOR_BYTES {
            return Ok(Some(format!(
                "warning: with data.token_bytes = 1, {path} can hold only the first 256 of the \
                 model's {size} ids; check that its ids are not wider"
            )));
        }
        if !self.trains || self.settings.end_of_document.is_some() {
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

    /// The samples of one entry of `data.train` or `data.validation`.
    fn sources(
        &self,
        contents: &Contents,
        role: Role,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Opened> {
        let Contents { name, documents, examples, pairs, .. } = contents;
        let mut opened = Opened::default();
        let is_joined = !documents.is_empty() && !contents.has_only_documents();
        let name_of = |holds: Holds| match is_joined {
            true => format!("{name} ({}s)", holds.noun()),
            false => name.clone(),
        };
        if let Some((first, _)) = documents.first() {
            let name = name_of(Holds::Documents);
            let added = self.add_documents(name, documents, role, &mut opened, progress);
            added.map_err(|error| match is_joined {
                true => error.followed_by(format!(
                    "{} is read as documents, beside files of examples. To leave it out, name only \
                     those, as with a glob",
                    first.display()
                )),
                false => error,
            })?;
            let doubt =
                contents.doubt(self.settings).filter(|_| self.context.rules != Rules::First);
            doubt.iter().for_each(|warning| progress(Progress::Note(warning)));
        }
        for (inputs, holds) in [(examples, Holds::Examples), (pairs, Holds::Pairs)] {
            if !inputs.is_empty() {
                self.add_examples(name_of(holds), inputs, holds, role, &mut opened, progress)?;
            }
        }
        Ok(opened)
    }

    fn add_examples(
        &self,
        name: String,
        inputs: &[Input],
        holds: Holds,
        role: Role,
        opened: &mut Opened,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let (settings, Context { cache_dir, seed, .. }) = (self.settings, self.context);
        let reader = self.reader(&inputs[0].path)?;
        let store = Arc::new(Store::open(cache_dir, inputs, holds, &reader, settings, progress)?);
        self.check_id(&name, store.counts.largest_id)?;
        store.counts.warnings.iter().for_each(|warning| progress(Progress::Note(warning)));
        let (count, noun) = (store.counts.examples, holds.noun());
        match store.losses(settings.too_long) {
            Some(losses) if count == 0 => {
                return Err(Error::input(format!(
                    "{name}: {losses}. That leaves nothing, so raise data.sequence_length"
                )));
            }
            Some(losses) => progress(Progress::Note(&format!("warning: {name}: {losses}."))),
            None if count == 0 => return Err(Error::input(format!("{name} holds no {noun}s"))),
            None => {}
        }
        let mut source = |name: String, examples: Selection, seed: Option<u64>| -> Result<Source> {
            let arrangement = Arrangement { examples, packs: settings.pack, seed };
            let padding = self.end_of_document()?;
            let packed = Packed::open(cache_dir, &store, &arrangement, padding, progress)?;
            Ok(Source::of_examples(name, inputs.len(), packed))
        };
        let seed = (settings.shuffle && settings.pack).then_some(seed);
        match role {
            Role::Training => opened.training.push(source(name, (0..count).into(), seed)?),
            Role::Validation => opened.validation.push(source(name, (0..count).into(), None)?),
            Role::Both if count == 1 => {
                return Err(Error::input(format!(
                    "{name} has only one {noun}, so data.validation_share cannot hold any out; add \
                     data, or remove that key"
                )));
            }
            Role::Both => {
                let held = share_of(count, settings.validation_share).clamp(1, count - 1);
                let Split { training, held_out } = selection::split(count, held);
                opened.validation.push(source(held_out_of(&name), held_out, None)?);
                opened.training.push(source(name, training, seed)?);
            }
        }
        Ok(())
    }

    fn add_documents(
        &self,
        name: String,
        files: &[(PathBuf, Kind)],
        role: Role,
        opened: &mut Opened,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let Settings { sequence_length, mask_documents, validation_share, .. } = *self.settings;
        let end_of_document = self.end_of_document().ok();
        let cut = Cut { sequence_length, masks_documents: mask_documents, end_of_document };
        let whole = Windows::new(self.stream(&name, files, progress)?, cut);
        let source = |name: String, windows: Windows, way_out: &str| match windows.samples() {
            0 => Err(Error::input(format!(
                "{name} holds {} tokens, and one sample needs {}; {way_out}, or lower \
                 data.sequence_length",
                windows.tokens(),
                sequence_length.saturating_add(1)
            ))),
            _ => Source::of_documents(name, files.len(), windows),
        };
        match role {
            Role::Training => opened.training.push(source(name, whole, "add data")?),
            Role::Validation => opened.validation.push(source(name, whole, "add data")?),
            Role::Both => {
                let Split { training, held_out } = whole.split(validation_share)?;
                let (held_name, way_out) = (held_out_of(&name), "raise data.validation_share");
                opened.training.push(source(name, training, "add data, hold out less")?);
                opened.validation.push(source(held_name, held_out, way_out)?);
            }
        }
        Ok(())
    }

    fn stream(
        &self,
        name: &str,
        files: &[(PathBuf, Kind)],
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Stream> {
        let mut stream = self.empty_stream();
        // Neighbouring files of documents share one token file, since there may be millions.
        let runs = files.chunk_by(|a, b| a.1 != Kind::Tokens && b.1 != Kind::Tokens);
        for run in runs {
            let documents = run.iter().filter_map(|(path, kind)| match *kind {
                Kind::Documents(layout) => Some(Input { path: path.clone(), layout }),
                Kind::Tokens => None,
            });
            let (inputs, first) = (documents.collect::<Vec<_>>(), &run[0].0);
            if inputs.is_empty() {
                self.push(&mut stream, self.token_file(first)?)?;
                continue;
            }
            let conversion = self.conversion(first)?;
            let tokens = cache::tokenized(self.context.cache_dir, &inputs, conversion, progress)?;
            self.check_id(&cache::summarize(&inputs), tokens.largest_id)?;
            stream.push_tokenized(tokens.file, tokens.digest);
        }
        if let (true, Ok(end)) = (self.settings.mask_documents, self.end_of_document())
            && stream.documents().is_some_and(|documents| documents <= files.len() as u64)
            && stream.has_inner(end)?
        {
            progress(Progress::Note(&format!(
                "warning: each file of {name} is one document, so data.mask_documents does not part \
                 it at the end tokens inside it; to part it there, give each document a row"
            )));
        }
        if stream.has_masks() && stream.tokens() > 0 && !stream.has_target()? {
            return Err(Error::input(format!(
                "the loss masks of {name} leave no token to train on; write them anew, or set \
                 data.loss_on = \"all\""
            )));
        }
        Ok(stream)
    }

    /// Appends a token file of the user's to `stream`, with its loss mask if that is in use.
    fn push(&self, stream: &mut Stream, file: TokenFile) -> Result<()> {
        let is_used = self.context.rules != Rules::First && self.settings.loss_on != LossOn::All;
        let mask = if is_used { LossMask::of(&file)? } else { None };
        stream.push(file, mask)
    }

    fn reader(&self, path: &Path) -> Result<Reader<'_>> {
        let Conversion { tokenizer, end_of_document, .. } = self.conversion(path)?;
        Reader::new(self.settings, tokenizer, end_of_document)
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

/// The name of the part of source `name` that `data.validation_share` holds out.
fn held_out_of(name: &str) -> String {
    format!("{name} (held out)")
}
