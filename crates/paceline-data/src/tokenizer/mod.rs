//! Text to token ids and back, by a Hugging Face `tokenizer.json` or as plain bytes.

mod chat;
mod files;
mod special;
mod spelling;

use std::path::Path;
use std::sync::OnceLock;

use paceline_files::{Error, Result};
use serde_json::Value;
use tokenizers::{Model, ModelWrapper};
use twox_hash::XxHash64;

pub(crate) use self::chat::TemplateSource;
pub use self::files::Files;
use self::files::{DEFINITION, Source};
use super::{Rules, StartOfDocument, Token, byte_vocabulary};

const CONVERSION: &str = "With transformers, \
    `AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)` writes one";

/// A tokenizer, with the files that it came from.
pub struct Tokenizer {
    encoding: Encoding,
    source: Source,
    vocabulary_size: usize,
    /// What goes before each document and prompt.
    start: Vec<u32>,
    /// What `tokenizer.json` puts there. Only under the first rules is it something else.
    stated_start: Vec<u32>,
    begin_of_sequence: Option<u32>,
    end_of_sequence: Option<u32>,
    /// The library as it encodes a chat template's text.
    for_chats: OnceLock<Box<tokenizers::Tokenizer>>,
}

enum Encoding {
    /// The library only decodes, since encoding needs none.
    Bytes(Box<tokenizers::Tokenizer>),
    Library(Box<tokenizers::Tokenizer>),
    /// There is no `tokenizer.json`. The other files can only be carried into the export.
    Unreadable,
}

impl Tokenizer {
    /// Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document.
    pub fn bytes() -> Self {
        let source = Source {
            definition: Some(byte_vocabulary::definition().to_string()),
            configuration: byte_vocabulary::configuration(),
            ..Source::default()
        };
        Self::new(source, Rules::CURRENT).expect("the definition of bytes is valid")
    }

    /// Loads a `tokenizer.json` under any name, or the one in a folder.
    pub fn open(path: &Path) -> Result<Self> {
        std::fs::metadata(path).map_err(|cause| Error::reading(path, cause))?;
        let file = if path.is_dir() { path.join(DEFINITION) } else { path.to_owned() };
        let tokenizer = Self::new(Source::beside(&file)?, Rules::CURRENT)?;
        tokenizer.check_readable().map(|()| tokenizer)
    }

    /// Loads the tokenizer of a model's folder, if it has one in any form.
    pub fn in_folder(folder: &Path) -> Result<Option<Self>> {
        let source = Source::beside(&folder.join(DEFINITION))?;
        let has_one = source.definition.is_some() || !source.other_vocabularies().is_empty();
        has_one.then(|| Self::new(source, Rules::CURRENT)).transpose()
    }

    /// The same files, read by `rules`.
    pub fn under(self, rules: Rules) -> Result<Self> {
        match rules == Rules::CURRENT || self.library().is_none() {
            true => Ok(self),
            false => Self::new(Source::beside(&self.source.path)?, rules),
        }
    }

    /// The tokenizer whose `files` the checkpoint in `folder` holds, if it holds any.
    pub fn stored(folder: &Path, files: Files, rules: Rules) -> Result<Option<Self>> {
        (!files.is_empty()).then(|| Self::new(Source::stored(folder, files)?, rules)).transpose()
    }

    fn new(source: Source, rules: Rules) -> Result<Self> {
        let mut tokenizer = Self {
            encoding: Encoding::Unreadable,
            source,
            vocabulary_size: 0,
            start: Vec::new(),
            stated_start: Vec::new(),
            begin_of_sequence: None,
            end_of_sequence: None,
            for_chats: OnceLock::new(),
        };
        let loaded = tokenizer.load(rules);
        loaded.map_err(|cause| Error::reading(&tokenizer.source.path, cause))?;
        Ok(tokenizer)
    }

    fn load(&mut self, rules: Rules) -> tokenizers::Result<()> {
        let Source { definition: Some(definition), configuration, special_tokens, .. } =
            &mut self.source
        else {
            return Ok(());
        };
        let mut library = parse(definition)?;
        let bytes = byte_vocabulary::definition().to_string();
        // It may go on with a start token.
        let is_bytes = definition.starts_with(bytes.strip_suffix('}').unwrap_or(&bytes));
        special::merge_map(configuration, special_tokens, rules);
        let splits = configuration.get("split_special_tokens") == Some(&Value::Bool(true));
        library.set_encode_special_tokens(splits);
        let mut has_added = false;
        self.stated_start = special::start_of_text(&library)?;
        if rules != Rules::First {
            self.start.clone_from(&self.stated_start);
            has_added = special::add_listed(&mut library, &self.source)?;
        }
        if has_added {
            self.amend("added_tokens", serde_json::to_value(library.get_added_vocabulary())?)?;
        }
        let largest_id = library.get_vocab(true).into_values().max();
        self.vocabulary_size = largest_id.map_or(0, |id| id as usize + 1);
        self.encoding = match is_bytes && !has_added {
            true => Encoding::Bytes(Box::new(library)),
            false => Encoding::Library(Box::new(library)),
        };
        self.begin_of_sequence = self.named("bos_token").or(self.models_own("bos_token"));
        self.end_of_sequence = self.named("eos_token").or(self.models_own("eos_token"));
        if self.library().is_none() {
            self.end_of_sequence = Some(byte_vocabulary::END_OF_DOCUMENT);
        }
        Ok(())
    }

    /// Sets one key of `tokenizer.json`, so that the exported file alone gives training's ids.
    fn amend(&mut self, key: &str, value: Value) -> serde_json::Result<()> {
        if let Some(text) = &mut self.source.definition {
            let mut definition: Value = serde_json::from_str(text)?;
            definition[key] = value;
            *text = definition.to_string();
        }
        Ok(())
    }

    /// The special token that `tokenizer_config.json` names under `key`, such as `pad_token`.
    fn named(&self, key: &str) -> Option<u32> {
        self.entry_of(special::content(self.source.configuration.get(key)?)?)
    }

    /// The same from the model's `config.json`, unless the tokenizer's own file names one.
    fn models_own(&self, key: &str) -> Option<u32> {
        if self.source.configuration.get(key).and_then(special::content).is_some() {
            return None;
        }
        let ids = self.source.model_config.get(&format!("{key}_id"))?;
        let id = ids.get(0).unwrap_or(ids).as_u64()?;
        (id < self.vocabulary_size as u64).then_some(id as u32)
    }

    /// Chooses what goes before each document and prompt, here and in the exported files.
    pub fn set_start(&mut self, choice: &StartOfDocument) -> Result<()> {
        let id = match choice {
            StartOfDocument::Auto => return Ok(()),
            StartOfDocument::Nothing => None,
            StartOfDocument::Token(token) => Some(self.id_of(token)?),
        };
        self.start = id.into_iter().collect();
        if self.start == self.stated_start {
            return Ok(());
        }
        self.stated_start.clone_from(&self.start);
        self.source.configuration.insert("add_bos_token".into(), id.is_some().into());
        let token = id.map(|id| (id, self.text_of(id).unwrap_or_else(|| id.to_string())));
        self.amend("post_processor", special::starting_with(token)).map_err(Error::failure)
    }

    /// Chooses whether text that spells a special token is plain text. The exported files keep
    /// their own setting, since a chat template needs its special tokens.
    pub fn split_special_tokens(&mut self, splits: bool) {
        if let Encoding::Library(library) = &mut self.encoding {
            library.set_encode_special_tokens(splits);
        }
    }

    /// Puts the start token before `ids`, unless they begin with it, as a rendered chat does.
    pub fn add_start(&self, ids: &mut Vec<u32>) {
        if !ids.starts_with(&self.start) {
            ids.splice(..0, self.start.iter().copied());
        }
    }

    /// The ids that go before each document and prompt: as a rule the start token, or none.
    pub fn start(&self) -> &[u32] {
        &self.start
    }

    /// Whether documents get no start token, though the exported `tokenizer.json` adds one.
    pub fn withholds_start(&self) -> bool {
        self.start != self.stated_start
    }

    /// Whether `tokenizer_config.json` wants a start token that `tokenizer.json` does not add.
    /// transformers 4 adds one then, and transformers 5 does not.
    pub fn lacks_stated_start(&self) -> bool {
        let stated = self.source.configuration.get("add_bos_token") == Some(&Value::Bool(true));
        stated && self.start.is_empty() && self.is_readable()
    }

    /// Whether it can encode, which needs a `tokenizer.json`.
    pub fn is_readable(&self) -> bool {
        self.vocabulary().is_ok()
    }

    /// Refuses a tokenizer that cannot encode, with the way to convert it.
    pub(super) fn check_readable(&self) -> Result<()> {
        self.vocabulary().map(drop)
    }

    fn vocabulary(&self) -> Result<&tokenizers::Tokenizer> {
        if let Encoding::Library(library) | Encoding::Bytes(library) = &self.encoding {
            return Ok(library);
        }
        let cause = match self.source.other_vocabularies().join(" and ") {
            others if others.is_empty() => {
                format!("holds no {DEFINITION}, nor any other tokenizer")
            }
            others => {
                format!("its tokenizer is in {others}, and text needs a {DEFINITION}. {CONVERSION}")
            }
        };
        Err(Error::reading(self.source.path.parent().unwrap_or(&self.source.path), cause))
    }

    /// The ids of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.check_readable()?;
        let Some(library) = self.library() else {
            return Ok(text.bytes().map(u32::from).collect());
        };
        let encoding = (library.encode_fast(text, false))
            .map_err(|cause| Error::input(format!("the tokenizer refuses the text: {cause}")))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// The text of `ids`, without special tokens and ids that the tokenizer does not know.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.vocabulary()?.decode(ids, true).map_err(Error::failure)
    }

    /// Decodes what follows `prompt`, one id at a time. Each call gives the text that has become
    /// whole, since a token may end within a character.
    pub fn decoder(&self, prompt: &[u32]) -> Result<impl FnMut(u32) -> String + use<'_>> {
        let library = self.vocabulary()?;
        let mut stream = library.decode_stream(true);
        let mut step = move |id| match stream.step(id) {
            Ok(text) => text.unwrap_or_default(),
            // Bytes that are no character have changed the text before them.
            Err(_) => {
                stream = library.decode_stream(true);
                char::REPLACEMENT_CHARACTER.into()
            }
        };
        prompt.iter().for_each(|&id| drop(step(id)));
        Ok(step)
    }

    /// One more than the largest id.
    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary_size
    }

    /// The BOS that the files beside `tokenizer.json` name, whether or not texts begin with it.
    pub fn begin_of_sequence(&self) -> Option<u32> {
        self.begin_of_sequence
    }

    /// The EOS that the files beside `tokenizer.json` name.
    pub fn end_of_sequence(&self) -> Option<u32> {
        self.end_of_sequence
    }

    /// The id of `token`, which must be in the vocabulary.
    pub fn id_of(&self, token: &Token) -> Result<u32> {
        self.check_readable()?;
        let size = self.vocabulary_size;
        match token {
            Token::Id(id) if (*id as usize) < size => Ok(*id),
            Token::Id(id) => Err(Error::input(format!(
                "token id {id} is outside the tokenizer's vocabulary of {size}"
            ))),
            Token::Text(text) => match (self.entry_of(text), &self.encode(text)?[..]) {
                (Some(id), _) => Ok(id),
                // A byte-level vocabulary spells a line break in its own alphabet.
                (None, &[id]) if self.decode(&[id])? == *text => Ok(id),
                _ => Err(Error::input(format!(
                    "{text:?} is not one token of the tokenizer; name one that is, or give an id"
                ))),
            },
        }
    }

    fn entry_of(&self, text: &str) -> Option<u32> {
        let id = self.vocabulary().ok()?.token_to_id(text)?;
        // The name of a byte such as 0xe9 is "é", whose own bytes are others.
        (self.library().is_some() || self.is_added(id)).then_some(id)
    }

    /// How the vocabulary spells `id`.
    pub fn text_of(&self, id: u32) -> Option<String> {
        self.vocabulary().ok()?.id_to_token(id)
    }

    /// Whether `id` is an added token, as special tokens are, and not a part of ordinary words.
    pub fn is_added(&self, id: u32) -> bool {
        let added =
            self.vocabulary().map(|it| it.get_added_vocabulary().get_added_tokens_decoder());
        added.is_ok_and(|added| added.contains_key(&id))
    }

    /// What encodes the text, unless that is taken as bytes.
    pub(super) fn library(&self) -> Option<&tokenizers::Tokenizer> {
        match &self.encoding {
            Encoding::Library(library) => Some(library),
            Encoding::Bytes(_) | Encoding::Unreadable => None,
        }
    }

    /// The tokens that ordinary text can give: all but the added ones.
    pub(super) fn base_vocabulary_size(&self) -> usize {
        let bytes = usize::from(u8::MAX) + 1;
        (self.library()).map_or(bytes, |library| library.get_model().get_vocab_size())
    }

    /// Changes with anything that could change the ids of a document.
    pub(super) fn digest(&self) -> u64 {
        let split_special = (self.library()).is_some_and(|it| it.get_encode_special_tokens());
        let start = XxHash64::oneshot(split_special.into(), bytemuck::cast_slice(&self.start));
        XxHash64::oneshot(start, self.source.definition.as_deref().unwrap_or_default().as_bytes())
    }
}

fn parse(definition: &str) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut library: tokenizers::Tokenizer =
        (definition.parse()).map_err(|cause| format!("not a valid {DEFINITION}: {cause}"))?;
    // Files saved after fine-tuning often carry these, and they would cut or pad every document.
    library.with_truncation(None)?.with_padding(None);
    if matches!(library.get_model(), ModelWrapper::BPE(bpe) if bpe.dropout > Some(0.0)) {
        return Err("BPE dropout gives other tokens each time; set model.dropout to null".into());
    }
    Ok(library)
}
