//! The run file: read once, with `--set` applied, into a validated [`Run`].
//!
//! Each section is a struct with its defaults and its checks. A check blames a key, and
//! `Origins` turns that into the file and line, or the `--set` argument, that gave it.

pub(crate) mod document;
mod epochs;
mod lora;
mod memory;
mod optimizer;
mod other_names;
mod parallel;
mod recompute;
mod saved_base;
mod sections;
mod time_limit;
mod unknown;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::document::Origins;
pub use self::lora::LoraSettings;
pub use self::memory::{FrozenWeights, MemorySettings, Offload, State};
pub use self::optimizer::{Decay, OptimizerKind, OptimizerSettings};
pub(crate) use self::parallel::MOST_RANKS;
pub use self::parallel::{ParallelSettings, Shard};
pub use self::recompute::{LayerCount, RecomputeMicroBatches, RecomputeSettings};
pub(crate) use self::saved_base::MANIFEST_FILE;
pub use self::sections::{
    CheckpointSettings, DeviceChoice, DpoSettings, ModelSettings, OnNonFinite, Precision,
    RunSettings, TrainSettings,
};
pub use self::time_limit::TimeLimit;
use self::unknown::check_keys;
use crate::data::{Corpus, Holds, Position, Rules, SampleId, Tokenizer};
use crate::hf::{ConfigError, Json, ModelConfig, Weights};
use crate::hub::{self, Download, FileSet, Hub};
use crate::keys::{Checked, Problem, parse, require};
use crate::model::{Architecture, Structure};
use crate::text::read_text;
use crate::{Error, Result, data};

/// Far above real use, and low enough that no product of two of them overflows.
const LARGEST_COUNT: usize = 1 << 30;

/// Everything that a run file says, with the defaults filled in.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each field is the section of its name")]
pub struct Run {
    pub run: RunSettings,
    pub model: ModelSettings,
    pub lora: Option<LoraSettings>,
    pub data: data::Settings,
    pub train: TrainSettings,
    pub optimizer: OptimizerSettings,
    #[serde(default)]
    pub dpo: DpoSettings,
    pub recompute: RecomputeSettings,
    #[serde(default)]
    pub memory: MemorySettings,
    pub parallel: ParallelSettings,
    pub checkpoint: CheckpointSettings,
    #[serde(skip)]
    origins: Origins,
    /// See [`Self::with_room`].
    #[serde(skip)]
    room: usize,
    /// The model of `model.from`. Clones of the run share it, and with it the commit.
    #[serde(skip)]
    base: Arc<OnceLock<hub::Model>>,
    /// The same for `lora.from`.
    #[serde(skip)]
    adapter_source: Arc<OnceLock<hub::Model>>,
    /// Those of the checkpoint that the run resumes from. Clones share this and the next too.
    #[serde(skip)]
    data_rules: Arc<OnceLock<Rules>>,
    #[serde(skip)]
    data_holds: Arc<OnceLock<Holds>>,
}

impl Run {
    /// Reads the file at `path`, and applies each `section.key=value` of `sets` in turn.
    pub fn load(path: &Path, sets: &[String]) -> Result<Self> {
        Self::parse(path, &read_text(path)?, sets)
    }

    /// As [`Self::load`], for the `text` of a file. `path` names the run and its errors.
    pub fn parse(path: &Path, text: &str, sets: &[String]) -> Result<Self> {
        let (tables, origins) = document::read(path, text, sets)?;
        match Self::from_tables(path, &tables) {
            Ok(run) => Ok(Self { origins, ..run }),
            Err(problem) => Err(origins.blame(&problem)),
        }
    }

    fn from_tables(path: &Path, tables: &Json) -> Checked<Self> {
        check_keys(tables)?;
        let mut run = Self {
            run: section(tables, "run")?,
            model: section(tables, "model")?,
            lora: tables.get("lora").map(|table| parse("lora", table)).transpose()?,
            data: section(tables, "data")?,
            train: section(tables, "train")?,
            optimizer: section(tables, "optimizer")?,
            dpo: section(tables, "dpo")?,
            recompute: section(tables, "recompute")?,
            memory: section(tables, "memory")?,
            parallel: section(tables, "parallel")?,
            checkpoint: section(tables, "checkpoint")?,
            origins: Origins::default(),
            room: 0,
            base: Arc::default(),
            adapter_source: Arc::default(),
            data_rules: Arc::default(),
            data_holds: Arc::default(),
        };
        if tables.get("run").and_then(|table| table.get("dir")).is_none() {
            run.run.dir.push(path.file_stem().unwrap_or_default());
        }
        epochs::check_one_length(tables)?;
        epochs::check_one_warmup(tables)?;
        run.check()?;
        run.settle_memory()?;
        Ok(run)
    }

    fn check(&self) -> Checked {
        self.run.check()?;
        self.model.check()?;
        self.lora.iter().try_for_each(LoraSettings::check)?;
        check_count("data.sequence_length", self.data.sequence_length)?;
        self.data.check()?;
        self.train.check(&self.data)?;
        let skipped =
            self.data.skipped_steps(0..=u64::MAX).saturating_mul(self.train.batch_size as u64);
        require!(
            skipped <= LARGEST_COUNT as u64,
            "data.skip_steps",
            "passes over {skipped} samples, and the limit is {LARGEST_COUNT}"
        );
        self.optimizer.check(self.train.epochs.map_or(self.train.steps, |_| u64::MAX))?;
        require!(
            self.optimizer.name != OptimizerKind::Muon || self.lora.is_none(),
            "optimizer.name",
            "\"muon\" is for the matrices of the blocks, which [lora] freezes; use \"adamw\""
        );
        self.dpo.check()?;
        self.parallel.check(self.train.batch_size)?;
        self.recompute.check(self.parallel.stages())?;
        self.checkpoint.check()
    }

    /// Whether the user wrote `key`, such as `parallel.tensor`, rather than left it to its default.
    pub fn states(&self, key: &str) -> bool {
        self.origins.has(key)
    }

    /// Bad input, placed at the line or `--set` that gave `key`.
    pub fn error_at(&self, key: &str, message: impl Into<String>) -> Error {
        self.origins.blame(&Problem::new(key, message))
    }

    /// This run with `train.steps` filled in, if `train.epochs` over `corpus` gives its length.
    pub fn with_steps(&self, corpus: &Corpus) -> Result<Self> {
        let mut run = self.clone();
        let Some(epochs) = self.train.epochs else { return Ok(run) };
        let (samples, batch_size) = (corpus.epoch_samples(), self.train.batch_size);
        run.train.steps = epochs::steps_of(epochs, samples, batch_size);
        if run.train.steps > LARGEST_COUNT as u64 {
            let cause = format!(
                "{epochs:e} epochs of {samples} samples are more than {LARGEST_COUNT} steps; lower \
                 it, or raise train.batch_size"
            );
            return Err(self.error_at("train.epochs", cause));
        }
        run.optimizer.check(run.train.steps).map_err(|problem| {
            let origin = format!("Those steps come from train.epochs = {epochs}.");
            self.origins.blame(&problem).followed_by(origin)
        })?;
        Ok(run)
    }

    /// The samples of `step`, which `position` stands before. It moves past them, and first past any
    /// that `data.skip_steps` leaves out there.
    pub fn samples_of(&self, step: u64, corpus: &Corpus, position: &mut Position) -> Vec<SampleId> {
        let size = self.train.batch_size;
        corpus
            .pass_over(position, self.data.skipped_steps(step..=step).saturating_mul(size as u64));
        corpus.next_step(position, size)
    }

    /// The learning rate of `step`, counted from 1.
    pub fn learning_rate(&self, step: u64) -> f64 {
        self.optimizer.learning_rate_at(step, self.train.steps)
    }

    /// What the balancing loss of `model`'s experts is multiplied by.
    pub fn balance_weight(&self, model: &Architecture) -> f64 {
        self.train.balance_weight.unwrap_or(model.balance_weight)
    }

    /// Samples in a full micro-batch: as stated, but at most a data rank's share of the batch.
    pub fn micro_batch_size(&self) -> usize {
        let share = self.train.batch_size.div_ceil(self.parallel.data);
        self.train.micro_batch_size.map_or(share, |size| size.min(share))
    }

    /// The sequences of so many `samples`, which for DPO are two each.
    pub fn sequences(&self, samples: usize) -> usize {
        samples * self.holds().sequences_per_sample()
    }

    /// What the data holds, by the first rows of its files. If those are not there, as for a plan
    /// on another machine, the run file's keys decide.
    pub fn holds(&self) -> Holds {
        if self.data_rules.get() == Some(&Rules::First) {
            return Holds::Documents;
        }
        *self.data_holds.get_or_init(|| match data::holds(&self.data, Rules::CURRENT) {
            Some(holds) => holds,
            None if self.states("dpo") || self.states("dpo.beta") => Holds::Pairs,
            None if self.data.expects_examples() => Holds::Examples,
            None => Holds::Documents,
        })
    }

    /// Whether its batches have positions, by which attention starts anew within a sequence.
    pub fn has_positions(&self) -> bool {
        self.data.mask_documents || self.holds() != Holds::Documents
    }

    /// Has [`Self::holds`] read the files by the `rules` of a checkpoint.
    pub fn pin_data_rules(&self, rules: Rules) {
        self.data_rules.get_or_init(|| rules);
    }

    /// The commit on the hub that all files of `model.from` come from. A folder has none.
    pub fn model_commit(&self, progress: &mut dyn FnMut(Download)) -> Result<Option<String>> {
        let commit = self.base().map_or(Ok(None), |base| base.commit(progress));
        commit.map_err(|error| self.placed("model.from", error))
    }

    /// Takes all further files of `model.from` from `commit`, such as the one of another rank.
    pub fn pin_model_commit(&self, commit: &str) {
        if let Some(base) = self.base() {
            base.pin(commit);
        }
    }

    /// The model's config with what the run trains of it. None of the model's weights are fetched.
    pub fn model_config(&self, progress: &mut dyn FnMut(Download)) -> Result<ModelConfig> {
        self.tuned(&self.base_config(progress)?, None, progress)
    }

    /// The config of `[model]`, checked against the rest of the run.
    pub fn base_config(&self, progress: &mut dyn FnMut(Download)) -> Result<ModelConfig> {
        let folder = self.model_folder(FileSet::Config, progress)?;
        let config = match self.base_checkpoint() {
            Some(checkpoint) => self.saved_config(checkpoint).map_err(ConfigError::File),
            None => ModelConfig::resolve(folder.as_deref(), &self.model.config),
        };
        let config = config.map_err(|error| match error {
            ConfigError::File(error) => error,
            ConfigError::Override(problem) => self.origins.blame(&problem.inside("model.config")),
        })?;
        self.check_model(&config)?;
        Ok(if self.model.fresh { config.without_tower() } else { config })
    }

    /// The weights to start from, unless they are to be drawn fresh.
    pub fn weights(
        &self,
        config: &ModelConfig,
        progress: &mut dyn FnMut(Download),
    ) -> Result<Option<Weights>> {
        if self.model.fresh {
            return Ok(None);
        }
        let folder = self.model_folder(FileSet::Weights, progress)?;
        folder.map(|it| Weights::open(&it, &config.made_with(&self.model.config))).transpose()
    }

    /// The tokenizer that `data.tokenizer` names, or else the model's, if that has one.
    pub fn tokenizer(&self, progress: &mut dyn FnMut(Download)) -> Result<Option<Tokenizer>> {
        if let Some(name) = &self.data.tokenizer {
            // The hub ignores the case of a name.
            let is_base = !Path::new(name).exists()
                && self.model.from.as_ref().is_some_and(|from| from.eq_ignore_ascii_case(name));
            let tokenizer = match self.base() {
                Some(base) if is_base && !base.is_folder() => base.tokenizer(progress),
                _ => hub::tokenizer(name, progress),
            };
            return tokenizer.map(Some).map_err(|error| self.placed("data.tokenizer", error));
        }
        let folder = self.model_folder(FileSet::Tokenizer, progress)?;
        folder.map_or(Ok(None), |folder| Tokenizer::in_folder(&folder))
    }

    /// Refuses a layout, a recompute policy or a sequence length that does not suit the model.
    pub fn check_model(&self, config: &ModelConfig) -> Result<()> {
        let check = || {
            let (length, model) = (self.data.sequence_length, config.architecture());
            if let Some(positions) = model.learned_positions {
                require!(
                    length <= positions,
                    "data.sequence_length",
                    "{length} is more than the {positions} positions that the model has"
                );
            }
            require!(
                self.train.balance_weight.is_none_or(|it| it == 0.0)
                    || model.experts().next().is_some(),
                "train.balance_weight",
                "this model has no experts; remove the key"
            );
            let ([first, last], layers) = (self.train.bf16_layers, model.layers.len());
            require!(
                first.saturating_add(last) < layers.max(1),
                "train.bf16_layers",
                "leaves none of the model's {layers} layers in FP8"
            );
            self.parallel.check_model(model)?;
            self.recompute.check_model(model)
        };
        check().map_err(|problem| self.origins.blame(&problem))
    }

    /// `model`, cut as this run says.
    pub fn structure(&self, model: &Architecture) -> Result<Structure> {
        self.parallel.structure(model, self.data.sequence_length)
    }

    fn base(&self) -> Option<&hub::Model> {
        let (name, revision) = (self.model.from.as_ref()?, &self.model.revision);
        Some(self.base.get_or_init(|| hub::Model::on(Hub::from_environment(), name, revision)))
    }

    fn model_folder(
        &self,
        files: FileSet,
        progress: &mut dyn FnMut(Download),
    ) -> Result<Option<PathBuf>> {
        let folder = self.base().map(|base| base.folder(files, progress));
        folder.transpose().map_err(|error| self.placed("model.from", error))
    }

    fn placed(&self, key: &str, error: Error) -> Error {
        match error {
            Error::Input(message) => self.error_at(key, message),
            failure => failure,
        }
    }
}

fn section<T: DeserializeOwned>(tables: &Json, name: &str) -> Checked<T> {
    parse(name, tables.get(name).unwrap_or(&Value::Object(Json::new())))
}

fn check_count(key: &str, count: usize) -> Checked {
    require!(
        (1..=LARGEST_COUNT).contains(&count),
        key,
        "must be from 1 to {LARGEST_COUNT}, but is {count}"
    );
    Ok(())
}
