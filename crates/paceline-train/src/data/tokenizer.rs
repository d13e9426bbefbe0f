//! Text to token ids and back, by a Hugging Face `tokenizer.json` or as plain bytes.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::{Model, ModelWrapper};
use twox_hash::XxHash64;

use super::{Token, byte_vocabulary};
use crate::text::read_text;
use crate::{Error, Result};

const DEFINITION: &str = "tokenizer.json";
const CONFIGURATION: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const CHAT_TEMPLATE: &str = "chat_template.jinja";

/// A tokenizer, with the files that it came from.
pub struct Tokenizer {
    /// `None` for bytes, which need no library.
    library: Option<tokenizers::Tokenizer>,
    /// The text of `tokenizer.json`.
    definition: String,
    /// `tokenizer_config.json`, with the special tokens that only the older map file names.
    configuration: Map<String, Value>,
    chat_template: Option<String>,
    vocabulary_size: usize,
    end_of_sequence: Option<u32>,
}

impl Tokenizer {
    /// The names that [`Self::files`] may give.
    pub(crate) const FILE_NAMES: [&str; 3] = [DEFINITION, CONFIGURATION, CHAT_TEMPLATE];

    /// Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document.
    pub fn bytes() -> Self {
        Self {
            library: None,
            definition: byte_vocabulary::definition().to_string(),
            configuration: byte_vocabulary::configuration(),
            chat_template: None,
            vocabulary_size: byte_vocabulary::END_OF_DOCUMENT as usize + 1,
            end_of_sequence: Some(byte_vocabulary::END_OF_DOCUMENT),
        }
    }

    /// Loads a `tokenizer.json` under any name, or the one in a folder.
    pub fn open(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            return Self::load(path);
        }
        Self::in_folder(path)?.ok_or_else(|| {
            let way_out = "AutoTokenizer.from_pretrained(...).save_pretrained(...) writes one";
            Error::reading(path, format!("holds no {DEFINITION}; {way_out}"))
        })
    }

    /// Loads the tokenizer of a model's folder, if it has one.
    pub fn in_folder(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(DEFINITION);
        path.exists().then(|| Self::load(&path)).transpose()
    }

    fn load(path: &Path) -> Result<Self> {
        let (definition, bytes) = (read_text(path)?, Self::bytes());
        if definition == bytes.definition {
            return Ok(bytes);
        }
        let mut library = parse(&definition).map_err(|cause| Error::reading(path, cause))?;
        let mut configuration = read_object(&path.with_file_name(CONFIGURATION))?;
        for (key, token) in read_object(&path.with_file_name(SPECIAL_TOKENS))? {
            configuration.entry(key).or_insert(token);
        }
        let split_special = configuration.get("split_special_tokens");
        library.set_encode_special_tokens(split_special == Some(&Value::Bool(true)));
        let largest_id = library.get_vocab(true).into_values().max();
        let vocabulary_size = largest_id.map_or(0, |id| id as usize + 1);
        let end_of_sequence = match named_end_of_sequence(&configuration) {
            Some(text) => library.token_to_id(text),
            None => models_end_of_sequence(&path.with_file_name("config.json")),
        };
        let template = path.with_file_name(CHAT_TEMPLATE);
        Ok(Self {
            library: Some(library),
            definition,
            configuration,
            chat_template: template.exists().then(|| read_text(&template)).transpose()?,
            vocabulary_size,
            end_of_sequence: end_of_sequence.filter(|&id| (id as usize) < vocabulary_size),
        })
    }

    /// The ids of `text`, with no special tokens added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let Some(library) = &self.library else {
            return Ok(text.bytes().map(u32::from).collect());
        };
        let encoding = (library.encode_fast(text, false))
            .map_err(|cause| Error::input(format!("the tokenizer refuses the text: {cause}")))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// The text of `ids`, without special tokens and ids that the tokenizer does not know.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let Some(library) = &self.library else {
            let bytes: Vec<u8> = ids.iter().flat_map(|&id| u8::try_from(id)).collect();
            return Ok(String::from_utf8_lossy(&bytes).into_owned());
        };
        library.decode(ids, true).map_err(Error::failure)
    }

    /// One more than the largest id.
    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary_size
    }

    /// The EOS that the files beside `tokenizer.json` name.
    pub fn end_of_sequence(&self) -> Option<u32> {
        self.end_of_sequence
    }

    /// The id of `token`, which must be in the vocabulary.
    pub fn id_of(&self, token: &Token) -> Result<u32> {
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
        match &self.library {
            Some(library) => library.token_to_id(text),
            None => (text == byte_vocabulary::END_OF_DOCUMENT_TEXT)
                .then_some(byte_vocabulary::END_OF_DOCUMENT),
        }
    }

    /// Writes the files that transformers' `AutoTokenizer` loads into an existing folder.
    pub fn save(&self, folder: &Path) -> Result<()> {
        self.files().into_iter().try_for_each(|(name, text)| {
            let path = folder.join(name);
            fs::write(&path, text).map_err(|cause| Error::writing(&path, cause))
        })
    }

    /// The name and text of each file that [`Self::save`] writes.
    pub(crate) fn files(&self) -> Vec<(&'static str, String)> {
        let mut configuration = self.configuration.clone();
        // Without a class transformers would pick the model family's, which may cut text otherwise.
        (configuration.entry("tokenizer_class")).or_insert("PreTrainedTokenizerFast".into());
        let library = self.library.as_ref();
        if let Some(text) = (self.end_of_sequence).and_then(|id| library?.id_to_token(id)) {
            configuration.entry("eos_token").or_insert(text.into());
        }
        let configuration = format!("{:#}\n", Value::from(configuration));
        let mut files = vec![(DEFINITION, self.definition.clone()), (CONFIGURATION, configuration)];
        files.extend(self.chat_template.clone().map(|template| (CHAT_TEMPLATE, template)));
        files
    }

    pub(super) fn library(&self) -> Option<&tokenizers::Tokenizer> {
        self.library.as_ref()
    }

    /// The tokens that ordinary text can give: all but the added ones.
    pub(super) fn base_vocabulary_size(&self) -> usize {
        let bytes = usize::from(u8::MAX) + 1;
        (self.library()).map_or(bytes, |library| library.get_model().get_vocab_size())
    }

    /// Changes with anything that could change the ids of a text.
    pub(super) fn digest(&self) -> u64 {
        let split_special = (self.library()).is_some_and(|it| it.get_encode_special_tokens());
        XxHash64::oneshot(split_special.into(), self.definition.as_bytes())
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

/// The JSON object in `path`; empty if there is no such file.
fn read_object(path: &Path) -> Result<Map<String, Value>> {
    if !path.exists() {
        return Ok(Map::new());
    }
    serde_json::from_str(&read_text(path)?).map_err(|cause| Error::reading(path, cause))
}

fn named_end_of_sequence(configuration: &Map<String, Value>) -> Option<&str> {
    let token = configuration.get("eos_token")?;
    token.get("content").unwrap_or(token).as_str()
}

/// GPT-2's folder names its EOS only in the model's file. That file is not the tokenizer's, so
/// one that cannot be read is no error here.
fn models_end_of_sequence(config: &Path) -> Option<u32> {
    let ids = read_object(config).ok()?.remove("eos_token_id")?;
    ids.get(0).unwrap_or(&ids).as_u64()?.try_into().ok()
}
