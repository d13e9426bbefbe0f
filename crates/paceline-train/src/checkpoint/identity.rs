//! The settings, model and data that a checkpoint records, so that a resume can detect changes.

use std::path::{Component, Path, PathBuf};

use paceline::{DType, Device};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::base::{Base, Source};
use crate::data::{ChatTemplate, Corpus, Fingerprint, Holds, Rules, StartOfDocument, Tokenizer};
use crate::hf::{FineTuning, FloatType, Json, LoraConfig, ModelConfig};
use crate::model::Arithmetic;
use crate::run_file::{OptimizerSettings, Precision, Run};
use crate::{Error, Result};

/// The settings that decide what a run learns. Layout, schedule and device are not among them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    /// The model's `config.json`.
    config: Json,
    generation_config: Json,
    /// The step that the run is to end with.
    pub(super) steps: u64,
    pub(super) precision: Precision,
    /// What `precision` meant on the run's device.
    pub(super) arithmetic: Precision,
    /// Values by their key in the run file. Sources are known by their content instead, so that
    /// files can move.
    pub(super) settings: Json,
    pub(super) data: Fingerprint,
    #[serde(default = "first_rules")]
    rules: Rules,
    #[serde(default)]
    origin: Option<Origin>,
    /// What the run trains. The checkpoint holds nothing else.
    #[serde(default)]
    fine_tuning: FineTuning,
    /// The model that holds the other weights, if there are any.
    #[serde(default)]
    pub base: Option<Base>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parent: Option<Parent>,
}

/// The checkpoint that a run has branched from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Parent {
    /// `run.start_from`, as it was given.
    pub(super) name: PathBuf,
    pub step: u64,
    /// That of its manifest.
    pub(super) checksum: u64,
}

/// What the config and the tokenizer were made from. While the run file says the same, a resume
/// can take them from the checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Origin {
    /// The hub's commit of `model.from`.
    commit: Option<String>,
    /// `[model.config]`.
    overrides: Json,
    /// `data.tokenizer`.
    tokenizer: Option<PathBuf>,
    start_of_document: StartOfDocument,
    /// The id that followed each document.
    end_of_document: Option<u32>,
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
        let Contents { corpus, rules, .. } = contents;
        let config = as_trained(run, &contents);
        let origin = Origin {
            commit: contents.commit.map(str::to_owned),
            overrides: run.model.config.clone(),
            tokenizer: run.data.tokenizer.as_ref().map(plain),
            start_of_document: run.data.start_of_document.clone(),
            end_of_document: corpus.end_of_document(),
        };
        let arithmetic = match run.train.precision.arithmetic(device)? {
            Arithmetic { fp8: true, .. } => Precision::Fp8,
            Arithmetic { dtype: DType::F32, .. } => Precision::F32,
            Arithmetic { dtype: DType::F16, .. } => Precision::F16,
            Arithmetic { .. } => Precision::Bf16,
        };
        Ok(Self {
            config: config.config_json(FloatType::F32),
            fine_tuning: config.fine_tuning().clone(),
            base: None,
            parent: None,
            generation_config: config.generation,
            steps: run.train.steps,
            precision: run.train.precision,
            arithmetic,
            settings: settings(run, &contents),
            data: corpus.fingerprint(),
            rules,
            origin: Some(origin),
        })
    }

    /// The learning rate that the run would take `step` with.
    pub fn learning_rate(&self, step: u64) -> Option<f64> {
        let own = |(key, value): (&String, &Value)| {
            Some((key.strip_prefix("optimizer.")?.to_owned(), value.clone()))
        };
        let settings = Value::Object(self.settings.iter().filter_map(own).collect());
        Some(OptimizerSettings::deserialize(settings).ok()?.learning_rate_at(step, self.steps))
    }

    pub fn rules(&self) -> Rules {
        self.rules
    }

    /// The hub's commit of the model that the run began with.
    pub fn commit(&self) -> Option<&str> {
        self.origin.as_ref()?.commit.as_deref()
    }

    /// The id that followed each document, if that is on record.
    pub fn end_of_document(&self) -> Option<u32> {
        self.origin.as_ref()?.end_of_document
    }

    /// The overrides that turn the stored config into `run`'s. There are none if an override was
    /// removed, since only the base model's file has the original value.
    pub fn overrides_for(&self, run: &Run) -> Option<Json> {
        let mut overrides = run.model.config.clone();
        for (key, earlier) in self.origin.iter().flat_map(|origin| &origin.overrides) {
            if overrides.get(key)? == earlier {
                overrides.shift_remove(key);
            }
        }
        (run.model.from.is_some() && self.has_base_of(run)).then_some(overrides)
    }

    /// Whether `run` asks for the tokenizer that it was trained with, if that is on record.
    pub fn has_tokenizer_of(&self, run: &Run) -> Option<bool> {
        if run.data.tokenizer.is_none() && !self.has_base_of(run) {
            return Some(false);
        }
        let Origin { tokenizer, start_of_document, .. } = self.origin.as_ref()?;
        let has_name = *tokenizer == run.data.tokenizer.as_ref().map(plain);
        // A start token that the run file has chosen has replaced the tokenizer's own.
        let has_own_start = *start_of_document == StartOfDocument::Auto;
        Some(has_name && (has_own_start || run.data.start_of_document != StartOfDocument::Auto))
    }

    /// Whether `run` names the model that it began with.
    pub fn has_base_of(&self, run: &Run) -> bool {
        differences("", &self.settings, &base(run)).is_empty()
    }

    /// Where `run` has the base model, unless the recorded place is the better guide. `commit` is
    /// that of its `model.from`.
    pub fn moved_base(&self, run: &Run, commit: Option<&str>) -> Option<Source> {
        let is_drawn = matches!(self.base.as_ref()?.source, Source::Drawn { .. });
        let is_folder = Path::new(run.model.from.as_ref()?).is_dir();
        let has_moved = !is_drawn && !run.model.fresh && (is_folder || !self.has_base_of(run));
        has_moved.then(|| Source::of(run, commit))
    }

    /// The adapters of `run`, if it continues the `lora.from` that it began with.
    pub fn continued_adapter(&self, run: &Run) -> Option<LoraConfig> {
        let from = run.lora.as_ref()?.from.as_ref()?;
        let is_same = self.settings.get("lora.from") == Some(&json!(plain(from)));
        self.fine_tuning.lora.clone().filter(|_| is_same)
    }

    pub(super) fn model_config(&self) -> Result<ModelConfig> {
        let mut config = ModelConfig::from_json(&self.config)?;
        config.generation.clone_from(&self.generation_config);
        config.tuned(&self.fine_tuning).map_err(|problem| Error::input(problem.message))
    }
}

/// The config as the trained model states it: with the tokens that start and end its documents
/// and answers, and the length of its sequences.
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
    let chats = tokenizer.filter(|_| contents.corpus.has_chats());
    let end_of_turn = chats.and_then(|it| ChatTemplate::of(it).ok()?.end_of_turn());
    end_of_turn.into_iter().for_each(|id| config.stop_at(id));
    contents.corpus.end_of_document().into_iter().for_each(|id| config.stop_at(id));
    config.allow_length(run.data.sequence_length);
    config
}

/// A name or path without the `./` that changes nothing.
fn plain(path: impl AsRef<Path>) -> PathBuf {
    path.as_ref().components().filter(|part| *part != Component::CurDir).collect()
}

/// The keys that name the model that a run starts from.
fn base(run: &Run) -> Json {
    Json::from_iter([
        ("model.from".into(), json!(run.model.from.as_ref().map(plain))),
        ("model.revision".into(), json!(run.model.revision)),
    ])
}

fn settings(run: &Run, &Contents { config, corpus, tokenizer, .. }: &Contents<'_>) -> Json {
    let masks = run.data.mask_documents;
    let stated = [
        ("run.seed", json!(run.run.seed)),
        ("model.fresh", json!(run.model.is_drawn())),
        ("data.train (shares of the sources)", json!(corpus.shares())),
        ("data.sequence_length", json!(run.data.sequence_length)),
        ("data.shuffle", json!(run.data.shuffle)),
        ("data.shift", json!(run.data.shift)),
        (SKIP_STEPS, json!(run.data.skip_steps)),
        ("data.mask_documents", json!(masks)),
        ("data.validation_share", json!(run.data.validation_share)),
        ("data.loss_on", json!(run.data.loss_on)),
        ("data.pack", json!(run.data.pack)),
        ("train.batch_size", json!(run.train.batch_size)),
        ("train.bf16_layers", json!(run.train.bf16_layers)),
    ];
    let mut settings: Json = stated.into_iter().map(|(key, value)| (key.into(), value)).collect();
    settings.extend(base(run));
    if config.architecture().experts().next().is_some() {
        settings.insert(
            "train.balance_weight".into(),
            json!(run.balance_weight(config.architecture())),
        );
    }
    if run.freezes() {
        settings.insert("memory.frozen_weights".into(), json!(run.memory.frozen_weights));
    }
    if let Some(lora) = &run.lora {
        settings.insert("lora.dropout".into(), json!(lora.dropout));
        settings.insert("lora.from".into(), json!(lora.from.as_ref().map(plain)));
    }
    if let Some(tokenizer) = tokenizer.filter(|_| corpus.has_text()) {
        settings.insert("data.start_of_document".into(), json!(tokenizer.start()));
    }
    if corpus.holds() == Holds::Pairs {
        settings.insert("dpo.beta".into(), json!(run.dpo.beta));
    }
    if masks {
        // Without document masks this id only affects the tokens, which are compared anyway.
        settings.insert("data.end_of_document".into(), json!(corpus.end_of_document()));
    }
    if let Value::Object(optimizer) = json!(run.optimizer) {
        let named = optimizer.into_iter().map(|(key, value)| (format!("optimizer.{key}"), value));
        settings.extend(named);
    }
    settings
}

const SKIP_STEPS: &str = "data.skip_steps";

/// `settings` as far as they have shaped the steps up to `step`. Keys that came after release 0.1.0
/// have their defaults there.
pub(super) fn in_force(settings: &Json, step: u64) -> Json {
    let mut all = Json::from_iter([
        ("data.shift".into(), json!(false)),
        (SKIP_STEPS.into(), json!([])),
        ("train.bf16_layers".into(), json!([0, 0])),
        ("optimizer.warmup_share".into(), Value::Null),
    ]);
    all.extend(settings.clone());
    if let Value::Array(ranges) = &mut all[SKIP_STEPS] {
        ranges.retain(|range| range[0].as_u64() <= Some(step));
    }
    all
}

/// A line for each key whose value differs. A key that only one side has is ignored, since another
/// release may have written it.
pub(super) fn differences(prefix: &str, earlier: &Json, now: &Json) -> Vec<String> {
    let changed = now.iter().filter_map(|(key, is)| {
        let was = earlier.get(key).filter(|&was| was != is)?;
        Some(line(&format!("{prefix}{key}"), was, is))
    });
    changed.collect()
}

pub(super) fn line(key: &str, was: &Value, is: &Value) -> String {
    let [was, is] =
        [was, is].map(|it| if it.is_null() { "not set".into() } else { it.to_string() });
    format!("{key}: was {was}, is {is}")
}
