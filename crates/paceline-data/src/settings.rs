//! The run file's `[data]` section.

use std::collections::HashSet;
use std::convert::Infallible;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, slice};

use paceline_files::keys::{Checked, require};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

use super::Format;

/// What to train on, and how to cut it into samples.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The training data. It may be empty for commands that do not train.
    #[serde(default, skip_serializing_if = "Sources::is_empty")]
    pub train: Sources,
    /// Held-out data; may be empty.
    #[serde(default, skip_serializing_if = "Sources::is_empty")]
    pub validation: Sources,
    /// The share of each training source's documents or examples that is held out to validate on.
    #[serde(default)]
    pub validation_share: f64,
    /// `"bytes"`, a hub name, a folder or a `tokenizer.json`; by default the model's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<String>,
    /// What the files hold, where their names do not say it.
    #[serde(default)]
    pub format: Format,
    /// The key or column that holds a row's text.
    #[serde(default = "default_field")]
    pub field: String,
    /// What goes before each document.
    #[serde(default)]
    pub start_of_document: StartOfDocument,
    /// Whether text that spells a special token is plain text; by default as the tokenizer says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split_special_tokens: Option<bool>,
    /// What follows each document; by default the tokenizer's EOS, else the model's first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end_of_document: Option<Token>,
    /// Bytes for each token, in token files that do not state it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token_bytes: Option<usize>,
    /// Input tokens in a sample.
    pub sequence_length: usize,
    /// Whether each epoch is a new permutation of the samples.
    #[serde(default = "yes")]
    pub shuffle: bool,
    /// Whether each epoch cuts the documents into samples at other places.
    #[serde(default)]
    pub shift: bool,
    /// Ranges of steps, with both ends, whose samples are passed over when the run comes to the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skip_steps: Vec<[u64; 2]>,
    /// Whether attention and positions restart with each document.
    #[serde(default)]
    pub mask_documents: bool,
    /// Whether rows are documents or examples.
    #[serde(default)]
    pub rows: Rows,
    /// A Jinja file that renders chats; by default the tokenizer's template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<PathBuf>,
    /// Which tokens of an example are targets.
    #[serde(default)]
    pub loss_on: LossOn,
    /// Whether a sequence holds as many whole examples as fit, or one.
    #[serde(default = "yes")]
    pub pack: bool,
    /// What becomes of an example with more than `sequence_length` tokens.
    #[serde(default)]
    pub too_long: TooLong,
    /// Another name for the key or column `prompt`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt_field: Option<String>,
    /// Another name for the key or column `completion`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub completion_field: Option<String>,
    /// Whether a prompt and a completion that are strings become a user's and an assistant's turn.
    #[serde(default)]
    pub as_chat: bool,
}

impl Settings {
    /// Refuses values that no data can suit.
    pub fn check(&self) -> Checked {
        let share = self.validation_share;
        require!(
            (0.0..1.0).contains(&share),
            "data.validation_share",
            "must be at least 0 and below 1, but is {share}; 0.05 holds out one in twenty"
        );
        for &[first, last] in &self.skip_steps {
            require!(
                (1..=last).contains(&first),
                "data.skip_steps",
                "[{first}, {last}] is no range of steps; give the first and the last, counted from 1"
            );
        }
        Ok(())
    }

    /// How many steps' samples `skip_steps` passes over while the run takes `steps`.
    pub fn skipped_steps(&self, steps: RangeInclusive<u64>) -> u64 {
        let ranges = self.skip_steps.iter().filter(|[first, _]| steps.contains(first));
        ranges.map(|[first, last]| last - first + 1).fold(0, u64::saturating_add)
    }

    /// Whether there is anything to validate on: files of its own, or a share of the training data.
    pub fn has_validation(&self) -> bool {
        !self.validation.is_empty() || self.validation_share > 0.0
    }

    /// Whether some key is set that has a meaning only for examples.
    pub fn expects_examples(&self) -> bool {
        self.key_that_needs_examples().or(self.key_that_arranges_examples()).is_some()
    }

    /// A key that is set and says which part of a row to train on.
    pub(super) fn key_that_needs_examples(&self) -> Option<&'static str> {
        let keys = [
            ("data.prompt_field", self.prompt_field.is_some()),
            ("data.completion_field", self.completion_field.is_some()),
            ("data.as_chat", self.as_chat),
            ("data.loss_on", self.loss_on == LossOn::LastAnswer),
            ("data.rows", self.rows == Rows::Examples),
        ];
        keys.into_iter().find_map(|(key, is_set)| is_set.then_some(key))
    }

    /// A key that is set and says how examples are laid into sequences.
    pub(super) fn key_that_arranges_examples(&self) -> Option<&'static str> {
        let keys = [("data.pack", !self.pack), ("data.too_long", self.too_long != TooLong::Error)];
        keys.into_iter().find_map(|(key, is_set)| is_set.then_some(key))
    }
}

fn default_field() -> String {
    "text".to_owned()
}

fn yes() -> bool {
    true
}

/// The value of `data.rows`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rows {
    /// Documents if they have the key `data.field`, and else what their keys say.
    #[default]
    Auto,
    /// Documents, whatever other keys they have.
    Documents,
    /// Examples, even if they have the key `data.field` too.
    Examples,
}

/// The value of `data.loss_on`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LossOn {
    /// The completion, or each turn of the assistant.
    #[default]
    Answers,
    /// The completion, or the assistant's last turn.
    LastAnswer,
    /// Every token but the first.
    All,
}

/// The value of `data.too_long`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TooLong {
    /// The data is refused.
    #[default]
    Error,
    /// The example keeps its first `sequence_length` tokens.
    Truncate,
    /// The example is left out.
    Skip,
}

/// A token as a user names it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a token's text, or its id from 0 up")]
pub enum Token {
    /// By its id.
    Id(u32),
    /// By its text, such as `</s>`.
    Text(String),
}

impl FromStr for Token {
    type Err = Infallible;

    /// Digits are an id, and anything else is a token's text.
    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(text.parse().map_or_else(|_| Self::Text(text.to_owned()), Self::Id))
    }
}

/// The value of `data.start_of_document`.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum StartOfDocument {
    /// What the tokenizer puts before a text, if anything.
    #[default]
    Auto,
    /// No token.
    Nothing,
    /// This token.
    Token(Token),
}

impl FromStr for StartOfDocument {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text {
            "auto" => Self::Auto,
            "false" => Self::Nothing,
            _ => Self::Token(text.parse()?),
        })
    }
}

impl Serialize for StartOfDocument {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Auto => "auto".serialize(serializer),
            Self::Nothing => false.serialize(serializer),
            Self::Token(token) => token.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for StartOfDocument {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match serde_json::Value::deserialize(deserializer)? {
            value if value == "auto" => Ok(Self::Auto),
            value if value == false => Ok(Self::Nothing),
            value => Token::deserialize(value).map(Self::Token).map_err(|_| {
                de::Error::custom("must be \"auto\", false, a token's text, or its id from 0 up")
            }),
        }
    }
}

/// Where data comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum Sources {
    /// Files, folders and globs that make one stream of tokens, in this order.
    Joined(Vec<String>),
    /// Streams that are drawn from by weight.
    Mixture(Vec<WeightedSource>),
}

/// One stream of a mixture.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WeightedSource {
    /// A file, folder or glob. It is also the source's name.
    pub path: String,
    /// Its share of the samples, relative to the others'. If none has one, they are equal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
}

impl Sources {
    /// Whether nothing was given.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Joined(paths) => paths.is_empty(),
            Self::Mixture(sources) => sources.is_empty(),
        }
    }

    /// Each stream's paths and its share of the samples.
    pub(super) fn shares(&self) -> Result<Vec<(&[String], f64)>, String> {
        let sources = match self {
            _ if self.is_empty() => return Err("not set; name a file, folder or glob".into()),
            Self::Joined(paths) => return Ok(vec![(paths, 1.0)]),
            Self::Mixture(sources) => sources,
        };
        let weighted = sources.iter().any(|source| source.weight.is_some());
        let (mut weights, mut seen) = (Vec::new(), HashSet::new());
        for WeightedSource { path, weight } in sources {
            match weight.or((!weighted).then_some(1.0)) {
                _ if !seen.insert(path) => return Err(format!("{path} is in the mixture twice")),
                None => return Err(format!("{path} has no weight, and other sources have")),
                Some(weight) if weight >= 0.0 => weights.push((slice::from_ref(path), weight)),
                Some(weight) => return Err(format!("{path} has weight {weight}; use 0 or more")),
            }
        }
        let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
        if !total.is_normal() {
            return Err(format!("the weights add up to {total}; use a finite sum above 0"));
        }
        let share = |(paths, weight)| (paths, weight / total);
        Ok(weights.into_iter().map(share).collect())
    }
}

impl Default for Sources {
    fn default() -> Self {
        Self::Joined(Vec::new())
    }
}

impl Serialize for Sources {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Joined(paths) if paths.len() == 1 => paths[0].serialize(serializer),
            Self::Joined(paths) => paths.serialize(serializer),
            Self::Mixture(sources) => sources.serialize(serializer),
        }
    }
}

// By hand, because an untagged enum would hide which key of a table is wrong.
impl<'de> Deserialize<'de> for Sources {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SourcesVisitor)
    }
}

struct SourcesVisitor;

impl<'de> Visitor<'de> for SourcesVisitor {
    type Value = Sources;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a file, folder or glob, a list of them, or a list of { path, weight }")
    }

    fn visit_str<E: de::Error>(self, path: &str) -> Result<Sources, E> {
        Ok(Sources::Joined(vec![path.to_owned()]))
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Sources, A::Error> {
        let source = WeightedSource::deserialize(MapAccessDeserializer::new(table))?;
        Ok(Sources::Mixture(vec![source]))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Sources, A::Error> {
        let (mut paths, mut weighted) = (Vec::new(), Vec::new());
        while let Some(entry) = list.next_element()? {
            match entry {
                Sources::Joined(more) => paths.extend(more),
                Sources::Mixture(more) => weighted.extend(more),
            }
        }
        match (paths.first(), weighted.is_empty()) {
            (_, true) => Ok(Sources::Joined(paths)),
            (None, false) => Ok(Sources::Mixture(weighted)),
            (Some(path), false) => Err(de::Error::custom(format!(
                "in a mixture every entry is a table: write {{ path = {path:?}, weight = 1 }}"
            ))),
        }
    }
}
