//! A tokenizer's files: finding them, and writing them so that transformers gives the same ids.

use std::fs;
use std::path::{Path, PathBuf};

use paceline_files::text::read_text;
use paceline_files::{Error, Result, json};
use serde_json::{Map, Value, json};
use tokenizers::PreTokenizerWrapper;

use super::Tokenizer;

pub(super) const DEFINITION: &str = "tokenizer.json";
pub(super) const CONFIGURATION: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";
pub(super) const NAMED_TEMPLATES: &str = "additional_chat_templates";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
pub(super) const PROCESSOR_TEMPLATE: &str = "chat_template.json";
/// The last three say how a model with a vision tower reads images.
const COMPANIONS: [&str; 7] = [
    TEMPLATE,
    PROCESSOR_TEMPLATE,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
];
/// How the files begin that hold a vocabulary in another form than `tokenizer.json`.
const OTHER_VOCABULARIES: [&str; 6] =
    ["tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"];

type Json = Map<String, Value>;

/// The name and content of each file. A name may include a folder.
pub type Files = Vec<(String, Vec<u8>)>;

/// What a tokenizer's files say.
#[derive(Default)]
pub(super) struct Source {
    /// Where `tokenizer.json` is or would be, for messages.
    pub path: PathBuf,
    /// The text of `tokenizer.json`.
    pub definition: Option<String>,
    /// `tokenizer_config.json`.
    pub configuration: Json,
    /// `special_tokens_map.json` and `added_tokens.json`, which older releases of transformers wrote.
    pub special_tokens: Json,
    pub added_tokens: Json,
    /// The model's `config.json`. GPT-2's folder names its special tokens only there.
    pub model_config: Json,
    /// The files that go into an export as they are.
    pub carried: Files,
    /// The file that the chat template was taken from, if that is not the tokenizer's own.
    pub template_origin: Option<String>,
}

impl Source {
    /// The files around `path`, which is a `tokenizer.json` under any name and need not exist.
    pub fn beside(path: &Path) -> Result<Self> {
        let object = |name| object_if_any(&path.with_file_name(name));
        Ok(Self {
            path: path.to_owned(),
            definition: path.exists().then(|| read_text(path)).transpose()?,
            configuration: object(CONFIGURATION)?,
            special_tokens: object(SPECIAL_TOKENS)?,
            added_tokens: object(ADDED_TOKENS)?,
            // This file is not the tokenizer's, so one that cannot be read is no error here.
            model_config: object("config.json").unwrap_or_default(),
            carried: carried_beside(path)?,
            template_origin: None,
        })
    }

    /// The files that [`Tokenizer::files`] gave to the checkpoint in `folder`.
    pub fn stored(folder: &Path, mut carried: Files) -> Result<Self> {
        let mut take = |name| {
            let index = carried.iter().position(|(stored, _)| stored == name)?;
            Some(String::from_utf8_lossy(&carried.remove(index).1).into_owned())
        };
        let (definition, configuration) = (take(DEFINITION), take(CONFIGURATION));
        let configuration = serde_json::from_str(configuration.as_deref().unwrap_or("{}"))
            .map_err(|cause| Error::reading(&folder.join(CONFIGURATION), cause))?;
        let path = folder.join(DEFINITION);
        Ok(Self { path, definition, configuration, carried, ..Self::default() })
    }

    /// The names of the files that hold the vocabulary in a form that is not read here.
    pub fn other_vocabularies(&self) -> Vec<&str> {
        let names = self.carried.iter().map(|(name, _)| name.as_str());
        names.filter(|name| is_other_vocabulary(name)).collect()
    }
}

fn is_other_vocabulary(name: &str) -> bool {
    OTHER_VOCABULARIES.iter().any(|start| name.starts_with(start)) || name.ends_with(".tiktoken")
}

fn carried_beside(path: &Path) -> Result<Files> {
    let folder = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
    let listed = |folder: PathBuf| {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let files = entries.filter(|entry| entry.path().is_file());
        files.filter_map(|entry| entry.file_name().into_string().ok())
    };
    // Beside a definition under another name, a vocabulary may be that of another tokenizer.
    let is_carried = |name: &String| {
        COMPANIONS.contains(&name.as_str())
            || is_other_vocabulary(name) && path.ends_with(DEFINITION)
    };
    let templates = listed(folder.join(NAMED_TEMPLATES)).filter(|name| name.ends_with(".jinja"));
    let mut names: Vec<String> = listed(folder.to_owned()).filter(is_carried).collect();
    names.extend(templates.map(|name| format!("{NAMED_TEMPLATES}/{name}")));
    names.sort();
    let with_content = |name: String| {
        let path = folder.join(&name);
        // transformers reads these as UTF-8 with no byte-order mark.
        let content = match name.ends_with(".jinja") || name.ends_with(".json") {
            true => read_text(&path)?.into_bytes(),
            false => fs::read(&path).map_err(|cause| Error::reading(&path, cause))?,
        };
        Ok((name, content))
    };
    names.into_iter().map(with_content).collect()
}

/// The JSON object in `path`; empty if there is no such file.
fn object_if_any(path: &Path) -> Result<Json> {
    if path.exists() { json::read_object(path) } else { Ok(Json::new()) }
}

impl Tokenizer {
    /// Whether transformers takes a file or folder of this name for a part of a tokenizer.
    pub fn is_file_name(name: &str) -> bool {
        [DEFINITION, CONFIGURATION, NAMED_TEMPLATES].contains(&name)
            || COMPANIONS.contains(&name)
            || is_other_vocabulary(name)
    }

    /// Writes the files that transformers' `AutoTokenizer` loads into an existing folder.
    pub fn save(&self, folder: &Path) -> Result<()> {
        self.files().into_iter().try_for_each(|(name, content)| {
            let path = folder.join(name);
            (path.parent().map_or(Ok(()), fs::create_dir_all))
                .and_then(|()| fs::write(&path, content))
                .map_err(|cause| Error::writing(&path, cause))
        })
    }

    /// The files that [`Self::save`] writes.
    pub fn files(&self) -> Files {
        let Source { definition, carried, .. } = &self.source;
        let configuration = format!("{:#}\n", Value::from(self.exported_configuration()));
        let definition = definition.iter().map(|text| (DEFINITION.into(), text.clone().into()));
        let own = definition.chain([(CONFIGURATION.into(), configuration.into())]);
        own.chain(carried.iter().cloned()).collect()
    }

    /// Raises the length at which transformers would cut a text off to the one that was trained.
    pub fn allow_length(&mut self, length: usize) {
        let limit = self.source.configuration.get_mut("model_max_length");
        if let Some(limit) = limit.filter(|it| it.as_f64().is_some_and(|it| it < length as f64)) {
            *limit = length.into();
        }
    }

    /// A family's class in transformers replaces parts of `tokenizer.json` with its own, and may
    /// then cut text otherwise than training did. The general class takes the file as it is, and
    /// has to be told what the family's would have assumed.
    pub(super) fn exported_configuration(&self) -> Json {
        let mut configuration = self.source.configuration.clone();
        if self.source.definition.is_none() {
            return configuration;
        }
        configuration.shift_remove("auto_map");
        let class =
            configuration.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
        if class.is_some_and(|it| it.as_str().is_some_and(|it| it.starts_with("LlamaTokenizer"))) {
            configuration.entry("padding_side").or_insert("left".into());
        }
        configuration.entry("model_input_names").or_insert(json!(["input_ids", "attention_mask"]));
        let Some(library) = self.library() else { return configuration };
        for (key, id) in
            [("bos_token", self.begin_of_sequence), ("eos_token", self.end_of_sequence)]
        {
            // transformers would treat any other token that is named here as special from then on.
            if let Some(text) = id.filter(|&id| self.is_added(id)).and_then(|id| self.text_of(id))
                && configuration.get(key).is_none_or(Value::is_null)
            {
                configuration.insert(key.into(), text.into());
            }
        }
        if let Some(PreTokenizerWrapper::ByteLevel(level)) = library.get_pre_tokenizer() {
            configuration.insert("add_prefix_space".into(), level.add_prefix_space.into());
        }
        configuration
    }
}
