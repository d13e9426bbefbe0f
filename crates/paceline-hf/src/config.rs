//! One validated description of a model, for every family, and the `config.json` that states it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use paceline_files::json::read_object;
use paceline_files::keys::{Checked, Problem, parse, require};
use paceline_files::{Error, Result};
use paceline_model::{Architecture, LogicalTensor};
use serde_json::{Value, json};

use crate::family::{self, Family};
use crate::json::Keys;
use crate::rotary::SCALING_KEYS;
use crate::{
    ADAPTER_CONFIG_FILE, CONFIG_FILE, FineTuning, FloatType, GENERATION_FILE, Json, STALE_KEYS,
    WRITER_KEY, overrides, tower,
};

/// What is wrong with an adapter in the place of a model.
pub(crate) const LONE_ADAPTER: &str = "only an adapter, and no whole model; name its base model in \
                                       model.from, and the adapter in lora.from";

const MOST_PARAMETERS: f64 = 1e15;

/// Keys that transformers writes and that do not change the arithmetic of training.
const INERT_KEYS: [&str; 14] = [
    "_name_or_path",
    "architectures",
    "dtype",
    "n_ctx",
    "pretraining_tp",
    "reorder_and_upcast_attn",
    "summary_activation",
    "summary_first_dropout",
    "summary_proj_to_labels",
    "summary_type",
    "summary_use_proj",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

/// A model as its Hugging Face files state it: the [`Architecture`], and all else that they hold.
///
/// To store one and read it back, use [`Self::config_json`] and [`Self::from_json`].
#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub(crate) architecture: Architecture,
    /// Its parameters, without the adapters. The family has names for them all.
    pub(crate) tensors: Arc<[LogicalTensor]>,
    /// The factors of its adapters.
    pub(crate) adapters: Arc<[LogicalTensor]>,
    /// What the architecture's adapters and frozen weights were made from.
    pub(crate) fine_tuning: FineTuning,
    /// The ids that end a text, as `config.json` lists them. The export writes this field.
    pub eos: Vec<u32>,
    /// The folder's `generation_config.json`; empty where there is none.
    pub generation: Json,
    pub(crate) family: &'static Family,
    /// The config as given, with every key that was read stated.
    pub(crate) json: Json,
    /// With a vision tower `json` is the language model's part, and these are the other keys.
    pub(crate) outer: Option<Json>,
    /// The keys that the run file set. With those of the sizes, a folder may hold more layers or a
    /// smaller vocabulary.
    pub(crate) overridden: Vec<String>,
}

/// Why a config was refused. The caller words errors in overrides, since it knows their lines.
pub enum ConfigError {
    /// The folder is at fault.
    File(Error),
    /// An override is.
    Override(Problem),
}

impl ModelConfig {
    /// The config of a model folder.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::resolve(Some(folder), &Json::new()).map_err(|error| match error {
            ConfigError::File(error) => error,
            ConfigError::Override(problem) => refusal(&folder.join(CONFIG_FILE), &problem),
        })
    }

    /// The config that `json` states, as the content of a `config.json`.
    pub fn from_json(json: &Json) -> Result<Self> {
        Self::merge(json.clone(), Json::new())
            .map_err(|problem| refusal(Path::new(CONFIG_FILE), &problem))
    }

    /// A folder's config under `overrides`, or without a folder the overrides alone.
    pub fn resolve(folder: Option<&Path>, overrides: &Json) -> Result<Self, ConfigError> {
        let Some(folder) = folder else {
            // A family's usual padding id would be a word that is never learned in another vocabulary.
            let blank = Json::from_iter([("pad_token_id".into(), Value::Null)]);
            return Self::merge(blank, overrides.clone()).map_err(ConfigError::Override);
        };
        let (path, file, generation) = read_folder(folder).map_err(ConfigError::File)?;
        match Self::merge(file.clone(), overrides.clone()) {
            Ok(config) => Ok(Self { generation, ..config }),
            // The file is to blame only if it has the same fault without the overrides.
            Err(problem) => Err(match Self::merge(file, Json::new()) {
                Err(own) if own.message == problem.message => {
                    ConfigError::File(refusal(&path, &problem))
                }
                _ => ConfigError::Override(problem),
            }),
        }
    }

    /// This config under `overrides`, without its fine-tuning.
    pub fn overridden(&self, overrides: &Json) -> Checked<Self> {
        let config = Self::merge(self.whole(self.json.clone()), overrides.clone())?;
        Ok(Self { generation: self.generation.clone(), ..config })
    }

    /// Its language model alone, for new weights, which have no vision tower.
    pub fn without_tower(mut self) -> Self {
        if let Some(tower) = self.family.tower {
            self.json.insert("model_type".into(), tower.text.model_type.into());
            (self.family, self.outer) = (tower.text, None);
        }
        self
    }

    /// Whether a vision tower stands beside the language model.
    pub fn has_tower(&self) -> bool {
        self.outer.is_some()
    }

    /// A stored config that knows again of the `overrides` that it was made with, so that it fits
    /// the base model's weights.
    pub fn made_with(&self, overrides: &Json) -> Self {
        let mut overrides = overrides.clone();
        overrides::normalize(self.family, &mut overrides);
        Self { overridden: overrides.keys().cloned().collect(), ..self.clone() }
    }

    fn merge(mut json: Json, mut overrides: Json) -> Checked<Self> {
        let mut family = family::named(overrides.get("model_type").or(json.get("model_type")))?;
        let outer = tower::unwrap(&mut json)?.filter(|_| family.tower.is_some());
        if let (Some(tower), None) = (family.tower, &outer) {
            family = tower.text;
        }
        (family.normalize)(&mut json);
        overrides::normalize(family, &mut overrides);
        let file_keys: Vec<String> = json.keys().cloned().collect();
        overrides::apply(family, &mut json, &overrides);

        let mut keys = Keys::new(&json);
        let read = read_keys(family, &mut keys);
        // A misspelt key leaves a default in force, which may be invalid, so the misspelling is
        // reported first.
        let known = known_keys(family, &file_keys);
        check_spelling(&overrides, &known)?;
        let ((architecture, eos), resolved) = (read?, keys.resolved);
        json.extend(resolved);
        Ok(Self {
            tensors: list_tensors(family, &architecture)?.into(),
            adapters: Arc::default(),
            fine_tuning: FineTuning::default(),
            architecture,
            eos,
            generation: Json::new(),
            family,
            json,
            outer,
            overridden: overrides.keys().cloned().collect(),
        })
    }

    /// What the model computes.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// Every parameter that the model's files hold, in its order. Adapters are not among them.
    pub fn tensors(&self) -> &[LogicalTensor] {
        &self.tensors
    }

    /// The number of those weights. A tied embedding counts once.
    pub fn parameters(&self) -> usize {
        self.tensors.iter().map(LogicalTensor::elements).sum()
    }

    /// The sequence length that the config names. Only learned positions are bound by it.
    pub fn max_positions(&self) -> usize {
        let stated = self.json.get(self.family.positions_key).and_then(Value::as_u64);
        stated.map_or(usize::MAX, |positions| positions as usize)
    }

    /// The `model_type` of the family, such as `llama`.
    pub fn model_type(&self) -> &'static str {
        self.family.model_type
    }

    /// The `config.json` for weights stored as `float_type`, for transformers 4 and 5.
    pub fn config_json(&self, float_type: FloatType) -> Json {
        let mut json = self.stated_keys(float_type);
        (self.family.respell)(&mut json);
        json = self.whole(json);
        json.sort_keys();
        json
    }

    /// The keys of that file's language model, as `[model.config]` spells them.
    pub fn stated_keys(&self, float_type: FloatType) -> Json {
        let mut json = self.json.clone();
        json.retain(|key, _| !STALE_KEYS.contains(&key.as_str()));
        json.insert("architectures".into(), json!([self.family.class]));
        json.insert("dtype".into(), float_type.torch_name().into());
        json.insert("torch_dtype".into(), float_type.torch_name().into());
        json.insert("eos_token_id".into(), one_or_list(&self.eos));
        json.insert(WRITER_KEY.into(), env!("CARGO_PKG_VERSION").into());
        json.sort_keys();
        json
    }

    /// The whole config around the language model's `keys`.
    fn whole(&self, keys: Json) -> Json {
        match self.family.tower.zip(self.outer.as_ref()) {
            Some((tower, outer)) => tower::wrap(keys, tower.text, outer),
            None => keys,
        }
    }
}

/// The model that `keys` describe, and the ids that end its texts.
fn read_keys(family: &Family, keys: &mut Keys) -> Checked<(Architecture, Vec<u32>)> {
    keys.record("model_type", family.model_type);
    require!(
        keys.inspect("quantization_config").is_none(),
        "quantization_config",
        "a quantized model cannot be trained; use the model that it was made from"
    );
    keys.only("is_causal", json!(true))?;
    keys.only("add_cross_attention", json!(false))?;
    keys.only("pruned_heads", json!({}))?;
    keys.only("per_layer_config", json!({}))?;
    keys.get("bos_token_id", None::<i64>)?;
    let architecture =
        Architecture { stored_whole: family.whole_modules(), ..(family.read)(keys)? };
    Ok((architecture, keys.inspect("eos_token_id").map_or(Ok(Vec::new()), token_ids)?))
}

/// The model's parameters, unless they are too many or the family lacks a name for one.
fn list_tensors(family: &Family, architecture: &Architecture) -> Checked<Vec<LogicalTensor>> {
    let too_many = |count: &str| {
        let layers = architecture.layers.len();
        let message =
            format!("{layers} layers of this shape make {count} parameters; the limit is 1e15");
        Problem::new(family.layers_key, message)
    };
    let tensors = architecture.tensors().map_err(|error| match error {
        paceline::Error::OutOfMemory { .. } => too_many("over 1e18"),
        _ => Problem::new("model_type", error.to_string()),
    })?;
    let count: f64 = tensors.iter().map(|tensor| tensor.elements() as f64).sum();
    if count >= MOST_PARAMETERS {
        return Err(too_many(&format!("about {count:.0e}")));
    }
    let named = tensors.iter().try_for_each(|tensor| family.stored(tensor).map(drop));
    named.map(|()| tensors).map_err(|error| Problem::new("model_type", error.to_string()))
}

fn refusal(path: &Path, problem: &Problem) -> Error {
    Error::reading(path, format!("{}: {}", problem.key, problem.message))
}

/// Refuses a `folder` that lacks a part of a model because it holds an adapter.
pub(crate) fn refuse_lone_adapter(folder: &Path) -> Result<()> {
    match folder.join(ADAPTER_CONFIG_FILE).exists() {
        true => Err(Error::reading(folder, format!("it holds {LONE_ADAPTER}"))),
        false => Ok(()),
    }
}

fn read_folder(folder: &Path) -> Result<(PathBuf, Json, Json)> {
    let path = folder.join(CONFIG_FILE);
    if !path.exists() {
        refuse_lone_adapter(folder)?;
        let inner = folder.join("model");
        let advice = match inner.join(CONFIG_FILE).exists() {
            true => format!("did you mean {}?", inner.display()),
            false => "name a Hugging Face model folder".to_owned(),
        };
        return Err(Error::reading(folder, format!("there is no {CONFIG_FILE} in it; {advice}")));
    }
    let config = read_object(&path)?;
    let generation = folder.join(GENERATION_FILE);
    let generation = if generation.exists() { read_object(&generation)? } else { Json::new() };
    Ok((path, config, generation))
}

/// The keys that a family reads, found by reading its defaults, and those that are merely carried.
fn known_keys(family: &'static Family, file_keys: &[String]) -> Vec<String> {
    let nothing = Json::new();
    let mut keys = Keys::new(&nothing);
    let defaults = read_keys(family, &mut keys);
    debug_assert!(defaults.is_ok(), "a family's defaults are valid");
    let fixed = keys.inspected.into_iter().chain(INERT_KEYS).map(str::to_owned);
    let read = keys.resolved.into_iter().map(|(key, _)| key);
    file_keys.iter().cloned().chain(fixed).chain(read).collect()
}

fn check_spelling(overrides: &Json, known: &[String]) -> Checked {
    if let Some(key) = overrides.keys().find(|key| !known.contains(key)) {
        return Err(Problem::unknown(key, known.iter().map(String::as_str)));
    }
    let scaling = overrides.get("rope_scaling").and_then(Value::as_object);
    match scaling.into_iter().flat_map(Json::keys).find(|key| !SCALING_KEYS.contains(&key.as_str()))
    {
        Some(key) => Err(Problem::unknown(key, SCALING_KEYS).inside("rope_scaling")),
        None => Ok(()),
    }
}

pub(crate) fn token_ids(value: &Value) -> Checked<Vec<u32>> {
    match value {
        Value::Array(_) => parse("eos_token_id", value),
        _ => Ok(vec![parse("eos_token_id", value)?]),
    }
}

pub(crate) fn one_or_list(ids: &[u32]) -> Value {
    match ids {
        [] => Value::Null,
        [id] => json!(id),
        _ => json!(ids),
    }
}
