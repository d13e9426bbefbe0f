//! `[optimizer]`, with the learning-rate schedule.

use paceline::OptimizerConfig;
use serde::{Deserialize, Serialize};

use crate::keys::{Checked, require};

/// `[optimizer]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OptimizerSettings {
    /// The update rule.
    pub name: OptimizerKind,
    /// The rate between warm-up and decay.
    pub learning_rate: f64,
    /// The decay rates of AdamW's two moments.
    pub betas: [f64; 2],
    /// Added to the root of AdamW's second moment.
    pub epsilon: f64,
    /// Applies to matrices and embeddings, and not to norms and biases.
    pub weight_decay: f64,
    /// The gradient's largest norm; 0 does not clip.
    pub clip_norm: f64,
    /// Steps over which the rate rises from 0.
    pub warmup_steps: u64,
    /// The shape of the rate's fall.
    pub decay: Decay,
    /// The last steps, over which the rate falls; by default all after the warm-up.
    pub decay_steps: Option<u64>,
    /// The rate that the fall would reach one step after the last.
    pub final_learning_rate: f64,
}

/// The value of `optimizer.name`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerKind {
    /// `torch.optim.AdamW`.
    AdamW,
    /// `torch.optim.SGD`, without momentum.
    Sgd,
}

/// The value of `optimizer.decay`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decay {
    /// Half a cosine.
    Cosine,
    /// A straight line.
    Linear,
    /// No fall.
    Constant,
}

impl Default for OptimizerSettings {
    fn default() -> Self {
        Self {
            name: OptimizerKind::AdamW,
            learning_rate: 3e-4,
            betas: [0.9, 0.95],
            epsilon: 1e-8,
            weight_decay: 0.1,
            clip_norm: 1.0,
            warmup_steps: 0,
            decay: Decay::Cosine,
            decay_steps: None,
            final_learning_rate: 0.0,
        }
    }
}

impl OptimizerSettings {
    /// The library's optimizer, whose learning rate each step sets.
    pub fn config(&self) -> OptimizerConfig {
        let [first, second] = self.betas;
        let rule = match self.name {
            OptimizerKind::AdamW => {
                OptimizerConfig::adamw(0.0).betas(first, second).epsilon(self.epsilon)
            }
            OptimizerKind::Sgd => OptimizerConfig::sgd(0.0),
        };
        let config =
            rule.weight_decay(self.weight_decay).decay_vectors(false).skip_non_finite(true);
        if self.clip_norm > 0.0 { config.clip_norm(self.clip_norm) } else { config }
    }

    /// The `f32` values that a checkpoint holds for each weight: itself and the optimizer's state.
    pub fn saved_values(&self) -> usize {
        1 + self.config().state_names().len()
    }

    /// The rate of `step`, from 1, in a run of `steps`.
    pub(super) fn learning_rate_at(&self, step: u64, steps: u64) -> f64 {
        let (peak, end) = (self.learning_rate, self.final_learning_rate);
        if step <= self.warmup_steps {
            return peak * step as f64 / self.warmup_steps.max(1) as f64;
        }
        let decay_steps = self.decay_steps.unwrap_or(steps.saturating_sub(self.warmup_steps));
        let decayed = (step - 1).saturating_sub(steps.saturating_sub(decay_steps));
        let way = (decayed as f64 / decay_steps as f64).min(1.0);
        match self.decay {
            _ if decayed == 0 => peak,
            Decay::Constant => peak,
            Decay::Linear => peak + (end - peak) * way,
            Decay::Cosine => end + (peak - end) * (1.0 + (std::f64::consts::PI * way).cos()) / 2.0,
        }
    }

    pub(super) fn check(&self, steps: u64) -> Checked {
        for (name, value) in [
            ("learning_rate", self.learning_rate),
            ("final_learning_rate", self.final_learning_rate),
            ("epsilon", self.epsilon),
            ("weight_decay", self.weight_decay),
            ("clip_norm", self.clip_norm),
        ] {
            let key = format!("optimizer.{name}");
            require!(value >= 0.0, key, "must not be below 0, but is {value}");
            require!((value as f32).is_finite(), key, "{value:e} is beyond the range of f32");
        }
        // A parameter without a gradient, such as an unused token's row, would become 0 / 0.
        require!(
            self.epsilon as f32 >= f32::MIN_POSITIVE,
            "optimizer.epsilon",
            "must be at least 1.2e-38"
        );
        let betas = self.betas;
        require!(
            betas.iter().all(|&beta| (0.0..1.0).contains(&(beta as f32))),
            "optimizer.betas",
            "each must be at least 0 and below 1, but they are {betas:?}"
        );
        let (warmup, decay) = (self.warmup_steps, self.decay_steps.unwrap_or(0));
        let room = steps.saturating_sub(warmup);
        require!(
            decay <= room || self.decay == Decay::Constant,
            "optimizer.decay_steps",
            "{decay} is more than the {room} steps that train.steps = {steps} leaves after \
             {warmup} of warm-up"
        );
        Ok(())
    }
}
