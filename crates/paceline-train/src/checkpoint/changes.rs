//! What makes a run the same run, and the list of what differs.

use std::path::{Component, Path, PathBuf};

use paceline::{DType, Device};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Checkpoint;
use crate::data::{Corpus, Fingerprint, Rules, Tokenizer};
use crate::hf::{FloatType, Json, ModelConfig};
use crate::model::Arithmetic;
use crate::run_file::{Precision, Run};
use crate::{Error, Result};

/// All that decides a run's course, and none of its layout, schedule or device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    /// The model's `config.json`.
    config: Json,
    generation_config: Json,
    /// The step that the run is to end with.
    steps: u64,
    precision: Precision,
    /// What `precision` meant on the run's device.
    arithmetic: Precision,
    /// Values by their key in the run file. Sources are known by their content instead, so that
    /// files can move.
    settings: Json,
    data: Fingerprint,
    #[serde(default = "first_rules")]
    rules: Rules,
    #[serde(default)]
    origin: Option<Origin>,
}

/// Where the config and the tokenizer came from. While the run file says the same, a resume takes
/// them from the checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Origin {
    /// The hub's commit of `model.from`.
    commit: Option<String>,
    /// The keys of `[model.config]`.
    overrides: Vec<String>,
    /// `data.tokenizer`.
    tokenizer: Option<String>,
}

fn first_rules() -> Rules {
    Rules::First
}

/// What a run has found in its files.
pub(crate) struct Contents<'a> {
    pub config: &'a ModelConfig,
    pub tokenizer: Option<&'a Tokenizer>,
    pub corpus: &'a Corpus,
    pub rules: Rules,
    /// The hub's commit of `model.from`.
    pub commit: Option<&'a str>,
}

impl Identity {
    pub fn of(run: &Run, contents: Contents<'_>, device: &Device) -> Result<Self> {
        let Contents { tokenizer, corpus, rules, .. } = contents;
        let config = as_trained(run, &contents);
        let origin = Origin {
            commit: contents.commit.map(str::to_owned),
            overrides: run.model.config.keys().cloned().collect(),
            tokenizer: run.data.tokenizer.clone(),
        };
        let arithmetic = match run.train.precision.arithmetic(device)? {
            Arithmetic { fp8: true, .. } => Precision::Fp8,
            Arithmetic { dtype: DType::F32, .. } => Precision::F32,
            Arithmetic { dtype: DType::F16, .. } => Precision::F16,
            Arithmetic { .. } => Precision::Bf16,
        };
        Ok(Self {
            config: config.config_json(FloatType::F32),
            generation_config: config.generation,
            steps: run.train.steps,
            precision: run.train.precision,
            arithmetic,
            settings: settings(run, corpus, tokenizer),
            data: corpus.fingerprint(),
            rules,
            origin: Some(origin),
        })
    }

    pub fn rules(&self) -> Rules {
        self.rules
    }

    /// The hub's commit of the model that the run began with.
    pub fn commit(&self) -> Option<&str> {
        self.origin.as_ref()?.commit.as_deref()
    }

    /// Whether its config, under `run`'s overrides, is that of `run`. What an override has hidden
    /// is only in the base model's own file.
    pub fn describes_model_of(&self, run: &Run) -> bool {
        let mut overrides = self.origin.iter().flat_map(|origin| &origin.overrides);
        run.model.from.is_some()
            && self.has_base_of(run)
            && overrides.all(|key| run.model.config.contains_key(key))
    }

    /// Whether `run` names the tokenizer that it was trained with, if that is on record.
    pub fn has_tokenizer_of(&self, run: &Run) -> Option<bool> {
        if run.data.tokenizer.is_none() && !self.has_base_of(run) {
            return Some(false);
        }
        Some(self.origin.as_ref()?.tokenizer == run.data.tokenizer)
    }

    /// Whether `run` names the model that it began with.
    pub fn has_base_of(&self, run: &Run) -> bool {
        differences("", &self.settings, &base(run)).is_empty()
    }

    pub(super) fn model_config(&self) -> Result<ModelConfig> {
        let mut config = ModelConfig::from_json(&self.config)?;
        config.generation.clone_from(&self.generation_config);
        Ok(config)
    }

    /// Whether this run may carry on from `checkpoint`. It returns the differences that it accepts.
    pub fn may_follow(&self, checkpoint: &Checkpoint, accepts: bool) -> Result<Vec<String>> {
        let (config, earlier) = (self.model_config()?, &checkpoint.manifest.run);
        let (folder, step) = (checkpoint.folder().display(), checkpoint.step());
        checkpoint.check_shape(&config)?;
        if step > self.steps {
            return Err(Error::input(format!(
                "{folder} is at step {step}, past train.steps = {}; raise that, or choose another \
                 run.dir",
                self.steps
            )));
        }
        let mut lines = config_differences(checkpoint.config(), &config);
        lines.extend(differences("", &earlier.settings, &self.settings));
        if self.precision != earlier.precision && self.arithmetic != earlier.arithmetic {
            lines.push(line("train.precision", &json!(earlier.precision), &json!(self.precision)));
        }
        if self.steps < earlier.steps {
            lines.push(line("train.steps", &json!(earlier.steps), &json!(self.steps)));
        }
        lines.extend(self.data.differences(&earlier.data));
        if accepts || lines.is_empty() {
            return Ok(lines);
        }
        Err(Error::input(format!(
            "the run differs from the one that saved {folder}:\n  {}\n\
             Undo the changes, carry on with them by --accept-changes, or choose another run.dir",
            lines.join("\n  ")
        )))
    }
}

impl Checkpoint {
    /// Refuses a model that its weights do not fit.
    pub(crate) fn check_shape(&self, config: &ModelConfig) -> Result<()> {
        let shape = |config: &ModelConfig| {
            let tensors = config.tensors().iter().map(|it| (it.name.clone(), it.shape.clone()));
            let attentions = config.architecture().layers.iter().map(|layer| &layer.attention);
            let heads = attentions.map(|it| [it.heads, it.kv_heads, it.head_dim]);
            (tensors.collect::<Vec<_>>(), heads.collect::<Vec<_>>())
        };
        if shape(config) == shape(self.config()) {
            return Ok(());
        }
        Err(Error::input(format!(
            "{} holds a model of another shape:\n  {}\nUndo the changes, or choose another run.dir",
            self.folder().display(),
            config_differences(self.config(), config).join("\n  ")
        )))
    }
}

/// The config as the trained model states it: with the tokens that start and end its documents,
/// and the length of its sequences.
fn as_trained(run: &Run, contents: &Contents<'_>) -> ModelConfig {
    let (mut config, tokenizer) = (contents.config.clone(), contents.tokenizer);
    let start = tokenizer.and_then(|it| it.start().first().copied());
    let named = tokenizer.and_then(Tokenizer::begin_of_sequence);
    let begin = start.or(named.filter(|_| !config.has_begin_of_sequence()));
    if let Some(id) = begin.filter(|&id| (id as usize) < config.architecture().vocabulary)
        && !run.model.config.contains_key("bos_token_id")
    {
        config.set_begin_of_sequence(id);
    }
    contents.corpus.end_of_document().into_iter().for_each(|id| config.stop_at(id));
    config.allow_length(run.data.sequence_length);
    config
}

/// The keys that name the model that a run starts from.
fn base(run: &Run) -> Json {
    let plain = |path: &String| -> PathBuf {
        Path::new(path).components().filter(|part| *part != Component::CurDir).collect()
    };
    Json::from_iter([
        ("model.from".into(), json!(run.model.from.as_ref().map(plain))),
        ("model.revision".into(), json!(run.model.revision)),
    ])
}

fn settings(run: &Run, corpus: &Corpus, tokenizer: Option<&Tokenizer>) -> Json {
    let masks = run.data.mask_documents;
    let stated = [
        ("run.seed", json!(run.run.seed)),
        ("model.fresh", json!(run.model.fresh || run.model.from.is_none())),
        ("data.train (shares of the sources)", json!(corpus.shares())),
        ("data.sequence_length", json!(run.data.sequence_length)),
        ("data.shuffle", json!(run.data.shuffle)),
        ("data.mask_documents", json!(masks)),
        ("train.batch_size", json!(run.train.batch_size)),
    ];
    let mut settings: Json = stated.into_iter().map(|(key, value)| (key.into(), value)).collect();
    settings.extend(base(run));
    if let Some(tokenizer) = tokenizer.filter(|_| corpus.has_text()) {
        settings.insert("data.start_of_document".into(), json!(tokenizer.start()));
    }
    if masks {
        // Otherwise it matters only as far as it changes the tokens.
        settings.insert("data.end_of_document".into(), json!(corpus.end_of_document()));
    }
    if let Value::Object(optimizer) = json!(run.optimizer) {
        let named = optimizer.into_iter().map(|(key, value)| (format!("optimizer.{key}"), value));
        settings.extend(named);
    }
    settings
}

/// The keys that differ, unless the two models compute the same.
fn config_differences(earlier: &ModelConfig, now: &ModelConfig) -> Vec<String> {
    if earlier.model_type() == now.model_type() && earlier.architecture() == now.architecture() {
        return Vec::new();
    }
    let [mut earlier, mut now] = [earlier, now].map(|config| config.config_json(FloatType::F32));
    for key in earlier.keys().chain(now.keys()).cloned().collect::<Vec<_>>() {
        earlier.entry(&key).or_insert(Value::Null);
        now.entry(key).or_insert(Value::Null);
    }
    differences("model.config.", &earlier, &now)
}

/// Only keys that both have count, since another release may know more of them.
fn differences(prefix: &str, earlier: &Json, now: &Json) -> Vec<String> {
    let changed = now.iter().filter_map(|(key, is)| {
        let was = earlier.get(key).filter(|&was| was != is)?;
        Some(line(&format!("{prefix}{key}"), was, is))
    });
    changed.collect()
}

fn line(key: &str, was: &Value, is: &Value) -> String {
    let [was, is] =
        [was, is].map(|it| if it.is_null() { "not set".into() } else { it.to_string() });
    format!("{key}: was {was}, is {is}")
}
