//! A tokenizer's part in chats: the templates among its files, and the ids of their text.

use std::ops::Range;
use std::path::Path;

use chrono::{DateTime, Local, NaiveDate, NaiveTime};
use paceline_files::text::read_text;
use paceline_files::{Error, Result, json};
use serde_json::{Map, Value};

use super::files::{CONFIGURATION, NAMED_TEMPLATES, PROCESSOR_TEMPLATE, TEMPLATE};
use super::{Tokenizer, special};

/// The key of a template in a JSON file.
const KEY: &str = "chat_template";
/// Our own key of `tokenizer_config.json`: the day that a run's template was told.
const DATE: &str = "chat_template_date";

/// One Jinja template among a tokenizer's files.
pub(crate) struct TemplateSource {
    /// `default`, or a name such as `tool_use`.
    pub name: String,
    /// Its file, for messages.
    pub origin: String,
    pub text: String,
}

impl TemplateSource {
    /// The template in a Jinja file, or the default one in a JSON file of a tokenizer's.
    pub fn read(path: &Path) -> Result<Self> {
        let origin = path.display().to_string();
        if path.extension().is_none_or(|it| it != "json") {
            return Ok(Self { name: "default".to_owned(), origin, text: read_text(path)? });
        }
        let mut named = Self::listed(&json::read_object(path)?, &origin).into_iter();
        let cause = "it has no default \"chat_template\"; name a file of Jinja";
        named.find(|it| it.name == "default").ok_or_else(|| Error::reading(path, cause))
    }

    /// Those in the settings of a JSON file: one string, or a list of names and templates.
    fn listed(settings: &Map<String, Value>, origin: &str) -> Vec<Self> {
        let source = |name: Option<&str>, text: &Value| {
            let (name, text) = (name?.to_owned(), text.as_str()?.to_owned());
            Some(Self { name, origin: origin.to_owned(), text })
        };
        match settings.get(KEY) {
            Some(Value::Array(list)) => {
                list.iter().filter_map(|it| source(it["name"].as_str(), &it["template"])).collect()
            }
            Some(Value::Object(map)) => {
                map.iter().filter_map(|(name, text)| source(Some(name), text)).collect()
            }
            text => text.and_then(|text| source(Some("default"), text)).into_iter().collect(),
        }
    }

    /// Whether its text may depend on the day.
    pub fn tells_date(&self) -> bool {
        self.text.contains("strftime_now")
    }
}

/// The name of the template that the carried `file` holds.
fn template_name(file: &str) -> Option<&str> {
    let named = || file.strip_prefix(NAMED_TEMPLATES)?.strip_prefix('/')?.strip_suffix(".jinja");
    (file == TEMPLATE).then_some("default").or_else(named)
}

impl Tokenizer {
    /// Its chat templates. As in transformers, files of Jinja win over `tokenizer_config.json`.
    pub(crate) fn chat_templates(&self) -> Vec<TemplateSource> {
        let origin = |file: &str| self.source.path.with_file_name(file).display().to_string();
        let carried = || self.source.carried.iter();
        let mut templates = Vec::from_iter(carried().filter_map(|(file, content)| {
            let (name, text) = (template_name(file)?.to_owned(), String::from_utf8_lossy(content));
            let origin = self.source.template_origin.clone().unwrap_or_else(|| origin(file));
            Some(TemplateSource { name, origin, text: text.into_owned() })
        }));
        if templates.is_empty() {
            templates = TemplateSource::listed(&self.source.configuration, &origin(CONFIGURATION));
        }
        if let Some((file, content)) = carried().find(|(file, _)| file == PROCESSOR_TEMPLATE)
            && let (true, Ok(settings)) = (templates.is_empty(), serde_json::from_slice(content))
        {
            templates = TemplateSource::listed(&settings, &origin(file));
        }
        templates
    }

    /// Replaces its chat templates with the one in `path`, here and in the exported files.
    pub fn set_chat_template(&mut self, path: &Path) -> Result<()> {
        let TemplateSource { origin, text, .. } = TemplateSource::read(path)?;
        let source = &mut self.source;
        source.configuration.shift_remove(KEY);
        source
            .carried
            .retain(|(file, _)| template_name(file).is_none() && file != PROCESSOR_TEMPLATE);
        source.carried.push((TEMPLATE.to_owned(), text.into_bytes()));
        source.carried.sort();
        source.template_origin = Some(origin);
        Ok(())
    }

    /// Whether a chat template of its own asks for the date.
    pub fn template_tells_date(&self) -> bool {
        self.chat_templates().iter().any(TemplateSource::tells_date)
    }

    /// Fixes the day that its templates are told in training: that of the `stored` tokenizer of a
    /// checkpoint, or else today. The day goes into its files, so that a resume has the same tokens.
    pub fn pin_template_date(&mut self, stored: Option<&Self>) {
        let day = stored.and_then(Self::pinned_day);
        let day = day.unwrap_or_else(|| Local::now().date_naive());
        self.source.configuration.insert(DATE.into(), day.to_string().into());
    }

    fn pinned_day(&self) -> Option<NaiveDate> {
        self.source.configuration.get(DATE)?.as_str()?.parse().ok()
    }

    /// The time that its templates are told in training: noon, which every day has.
    pub(crate) fn template_time(&self) -> DateTime<Local> {
        let day = self.pinned_day().unwrap_or_else(|| Local::now().date_naive());
        let noon = day.and_time(NaiveTime::MIN + chrono::TimeDelta::hours(12));
        noon.and_local_timezone(Local).earliest().unwrap_or_else(Local::now)
    }

    /// The special tokens by the names that templates use, such as `eos_token`.
    pub(crate) fn template_variables(&self) -> Map<String, Value> {
        let configuration = self.exported_configuration();
        let own = configuration.get("extra_special_tokens").and_then(Value::as_object);
        let named = configuration.iter().chain(own.into_iter().flatten());
        let tokens = named.filter(|(key, _)| key.ends_with("_token"));
        tokens.filter_map(|(key, it)| Some((key.clone(), special::content(it)?.into()))).collect()
    }

    /// The texts of its special tokens.
    pub(crate) fn special_tokens(&self) -> Vec<String> {
        let added = self.vocabulary().map(|it| it.get_added_tokens_decoder()).unwrap_or_default();
        added.into_values().filter(|token| token.special).map(|token| token.content).collect()
    }

    /// The ids of a chat template's text. Its special tokens are always tokens, and none is added.
    pub fn encode_chat(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_with_places(text)?.into_iter().map(|(id, _)| id).collect())
    }

    /// The same, each id with the bytes of `text` that it stands for.
    pub(crate) fn encode_with_places(&self, text: &str) -> Result<Vec<(u32, Range<usize>)>> {
        let library = self.vocabulary()?;
        let library = self.for_chats.get_or_init(|| {
            let mut library = Box::new(library.clone());
            library.set_encode_special_tokens(false);
            // It would add nothing, but may take a token's spaces out of its place.
            library.with_post_processor(None::<tokenizers::PostProcessorWrapper>);
            library
        });
        let encoding = (library.encode(text, false))
            .map_err(|cause| Error::input(format!("the tokenizer refuses the text: {cause}")))?;
        let places = encoding.get_offsets().iter().map(|&(start, end)| start..end);
        Ok(encoding.get_ids().iter().copied().zip(places).collect())
    }
}
