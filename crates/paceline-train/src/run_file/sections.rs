//! The small sections: `[run]`, `[model]`, `[train]` and `[checkpoint]`.

use std::path::{Path, PathBuf};

use paceline::{DType, Device};
use paceline_device::Target;
use serde::{Deserialize, Serialize};

use super::{TimeLimit, check_count};
use crate::data;
use crate::hf::Json;
use crate::hub::{DEFAULT_REVISION, is_revision};
use crate::keys::{Checked, Problem, require};
use crate::model::Arithmetic;

const MOST_THREADS: usize = 4096;
const LONGEST_TIMEOUT_SECONDS: u64 = 365 * 24 * 3600;

/// `[run]`: where and on what the run takes place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunSettings {
    /// Where metrics, checkpoints and the model go.
    pub dir: PathBuf,
    /// Decides fresh weights, dropout masks and the order of samples.
    pub seed: u64,
    /// The kind of device.
    pub device: DeviceChoice,
    /// The GPU of each local rank. Empty gives rank `i` GPU `i`.
    pub gpus: Vec<usize>,
    /// CPU threads for each rank; 0 shares the cores out.
    pub threads: usize,
    /// Whether a GPU must give the same bits on every run.
    pub deterministic: bool,
    /// How long a rank waits for another.
    pub timeout_seconds: u64,
    /// Whether checkpoints and the model are written.
    pub save: bool,
    /// A prompt that the trained model continues, after the last step.
    pub sample: Option<String>,
    /// How long after its start the command must have saved and ended.
    pub time_limit: Option<TimeLimit>,
    /// A checkpoint of another run, which this one branches from.
    pub start_from: Option<PathBuf>,
}

impl Default for RunSettings {
    fn default() -> Self {
        Self {
            dir: "runs".into(),
            seed: 0,
            device: DeviceChoice::Auto,
            gpus: Vec::new(),
            threads: 0,
            deterministic: false,
            timeout_seconds: 600,
            save: true,
            sample: None,
            time_limit: None,
            start_from: None,
        }
    }
}

impl RunSettings {
    pub(super) fn check(&self) -> Checked {
        let Self { dir, threads, timeout_seconds, .. } = self;
        require!(!dir.as_os_str().is_empty(), "run.dir", "is empty; name a folder");
        require!(
            *threads <= MOST_THREADS,
            "run.threads",
            "{threads} is above the limit of {MOST_THREADS}"
        );
        require!(
            (1..=LONGEST_TIMEOUT_SECONDS).contains(timeout_seconds),
            "run.timeout_seconds",
            "must be from 1 to {LONGEST_TIMEOUT_SECONDS}, but is {timeout_seconds}"
        );
        Ok(())
    }
}

/// The value of `run.device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceChoice {
    /// A GPU if one can be used, and otherwise the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// A GPU, or an error.
    Cuda,
}

/// `[model]`: the model to start from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelSettings {
    /// A hub name or a folder. Without it, `config` describes a new model.
    pub from: Option<String>,
    /// The branch, tag or commit of `from` on the hub.
    pub revision: String,
    /// Whether to take only the shape of `from`, and draw new weights.
    pub fresh: bool,
    /// Patterns over the names of the tensors that do not train.
    #[serde(deserialize_with = "super::lora::names")]
    pub freeze: Vec<String>,
    /// Keys of `config.json`.
    pub config: Json,
}

impl Default for ModelSettings {
    fn default() -> Self {
        Self {
            from: None,
            revision: DEFAULT_REVISION.into(),
            fresh: false,
            freeze: Vec::new(),
            config: Json::new(),
        }
    }
}

impl ModelSettings {
    /// Whether the weights that a run starts from are random.
    pub fn is_drawn(&self) -> bool {
        self.fresh || self.from.is_none()
    }

    pub(super) fn check(&self) -> Checked {
        require!(
            self.from.is_some() || !self.config.is_empty(),
            "model",
            "needs `from`, with a hub name or a folder, or [model.config] to describe a new model"
        );
        let revision = &self.revision;
        require!(
            is_revision(revision),
            "model.revision",
            "{revision:?} is no branch, tag or commit"
        );
        match &self.from {
            _ if revision == DEFAULT_REVISION => {}
            Some(from) => {
                require!(
                    !Path::new(from).is_dir(),
                    "model.revision",
                    "applies to a model on the hub, and {from} is a folder; remove the key"
                );
            }
            None => {
                let message = "applies to a model on the hub; name one in model.from";
                return Err(Problem::new("model.revision", message));
            }
        }
        Ok(())
    }
}

/// `[train]`: how much to train, and in which number type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrainSettings {
    /// Optimizer steps. With `epochs` it is 0 until [`super::Run::with_steps`] has counted them.
    #[serde(default)]
    pub steps: u64,
    /// Passes over the training data, in place of `steps`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epochs: Option<f64>,
    /// Samples in one optimizer step, over all ranks.
    pub batch_size: usize,
    /// As stated; [`super::Run::micro_batch_size`] gives the one in force.
    #[serde(default)]
    pub micro_batch_size: Option<usize>,
    /// The type of the arithmetic.
    #[serde(default)]
    pub precision: Precision,
    /// In FP8, how many of the first and of the last layers stay in bf16.
    #[serde(default)]
    pub bf16_layers: [usize; 2],
    /// What the experts' balancing loss is multiplied by. By default the model's config says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub balance_weight: Option<f64>,
    /// Steps between validations; 0 validates after the last step only.
    #[serde(default)]
    pub validate_every: u64,
    /// How many samples of each validation source are used; 0 is all.
    #[serde(default)]
    pub validation_samples: u64,
    /// What a loss or gradient that is not finite does.
    #[serde(default)]
    pub on_non_finite: OnNonFinite,
    /// With [`OnNonFinite::Skip`], this many skipped steps in a row stop the run.
    #[serde(default = "default_most_skipped")]
    pub most_skipped: u64,
}

fn default_most_skipped() -> u64 {
    20
}

impl TrainSettings {
    /// What its precision means on `device`, which must be able to do it.
    pub fn arithmetic(&self, device: &Device) -> crate::Result<Arithmetic> {
        Ok(Arithmetic { without_fp8: self.bf16_layers, ..self.precision.arithmetic(device)? })
    }

    pub(super) fn check(&self, data: &data::Settings) -> Checked {
        match self.epochs {
            Some(epochs) => {
                require!(epochs > 0.0, "train.epochs", "must be above 0, but is {epochs}");
            }
            None => check_count("train.steps", usize::try_from(self.steps).unwrap_or(usize::MAX))?,
        }
        check_count("train.batch_size", self.batch_size)?;
        check_count("train.micro_batch_size", self.micro_batch_size.unwrap_or(1))?;
        let weight = self.balance_weight.unwrap_or(0.0);
        require!(
            (0.0..f32::INFINITY).contains(&(weight as f32)),
            "train.balance_weight",
            "must be at least 0 and within the range of f32, but is {weight:?}"
        );
        require!(
            self.bf16_layers == [0; 2] || self.precision == Precision::Fp8,
            "train.bf16_layers",
            "is for train.precision = \"fp8\"; remove the key"
        );
        require!(self.most_skipped > 0, "train.most_skipped", "must be at least 1");
        require!(
            self.validate_every == 0 || data.has_validation(),
            "train.validate_every",
            "there is nothing to validate on; set data.validation or data.validation_share"
        );
        Ok(())
    }
}

/// The value of `train.precision`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// bf16 on a GPU, and f32 on a CPU.
    #[default]
    Auto,
    /// Everything in f32.
    F32,
    /// f16 arithmetic, with a dynamic loss scale.
    F16,
    /// bf16 arithmetic.
    Bf16,
    /// bf16, with the blocks' linear layers in FP8.
    Fp8,
}

impl Precision {
    /// What it means on `device`, which must be able to do it.
    pub fn arithmetic(self, device: &Device) -> crate::Result<Arithmetic> {
        let info = device.raw().info();
        let dtype = match (self, info.target) {
            (Self::F32, _) | (Self::Auto, Target::Cpu) => DType::F32,
            (Self::F16, _) => DType::F16,
            (Self::Bf16 | Self::Fp8 | Self::Auto, _) => DType::BF16,
        };
        let fp8 = self == Self::Fp8;
        if fp8 && !info.fp8 {
            return Err(crate::Error::input(format!(
                "train.precision = \"fp8\" needs a GPU of compute capability 8.9 or later, which \
                 the {} is not; use \"bf16\"",
                info.name
            )));
        }
        Ok(Arithmetic { dtype, fp8, without_fp8: [0; 2] })
    }
}

/// The value of `train.on_non_finite`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnNonFinite {
    /// End the run with an error.
    #[default]
    Stop,
    /// Leave the weights as they are, and go on with the next step.
    Skip,
}

/// `[dpo]`: direct preference optimization, which a run on pairs is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DpoSettings {
    /// The larger it is, the nearer the model stays to its reference.
    pub beta: f64,
}

impl Default for DpoSettings {
    fn default() -> Self {
        Self { beta: 0.1 }
    }
}

impl DpoSettings {
    pub(super) fn check(&self) -> Checked {
        let beta = self.beta;
        require!(beta > 0.0 && beta.is_finite(), "dpo.beta", "must be above 0, but is {beta}");
        Ok(())
    }
}

/// `[checkpoint]`: when to save, and what to keep.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckpointSettings {
    /// Steps between checkpoints; 0 saves only when the run ends or is stopped.
    pub every: u64,
    /// How many of the newest are kept; at least 1.
    pub keep: usize,
    /// Steps that are multiples of this are kept for good; 0 keeps none that way.
    pub keep_every: u64,
}

impl Default for CheckpointSettings {
    fn default() -> Self {
        Self { every: 500, keep: 3, keep_every: 0 }
    }
}

impl CheckpointSettings {
    pub(super) fn check(&self) -> Checked {
        require!(
            self.keep > 0,
            "checkpoint.keep",
            "must be at least 1; to keep all of them, set checkpoint.keep_every = 1"
        );
        Ok(())
    }
}
