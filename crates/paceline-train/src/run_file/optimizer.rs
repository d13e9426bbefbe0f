//! `[optimizer]`, with the learning-rate schedule.

use paceline::OptimizerConfig;
use paceline::internal::of_whole_matrices;
use serde::{Deserialize, Serialize};

use super::epochs::steps_of;
use crate::keys::{Checked, require};
use crate::model::{Architecture, Held, LogicalTensor};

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
    /// The same as a share of the run's steps, in place of `warmup_steps`.
    pub warmup_share: Option<f64>,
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
    /// `torch.optim.Muon` for the matrices of the blocks, and AdamW for all else.
    Muon,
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
            warmup_share: None,
            decay: Decay::Cosine,
            decay_steps: None,
            final_learning_rate: 0.0,
        }
    }
}

impl OptimizerSettings {
    /// The library's optimizer for the `held` parameters of `model`. Each step sets the learning rates
    /// of its [groups](Self::groups).
    pub fn config(&self, model: &Architecture, held: &[Held]) -> OptimizerConfig {
        let mut config = self.rule().skip_non_finite(true);
        if self.name == OptimizerKind::Muon {
            let (whole, merged): (Vec<_>, Vec<_>) =
                (held.iter().filter(|it| it.tensor.is_block_matrix()))
                    .partition(|it| model.stored_whole.contains(&it.tensor.place().module));
            let parameters =
                |all: Vec<&Held>| Vec::from_iter(all.iter().map(|it| it.parameter.clone()));
            config = config
                .group(&parameters(merged), self.muon())
                .group(&parameters(whole), of_whole_matrices(self.muon()));
        }
        if self.clip_norm > 0.0 { config.clip_norm(self.clip_norm) } else { config }
    }

    /// The parameter groups of [`Self::config`], with that of all other parameters.
    pub fn groups(&self) -> usize {
        if self.name == OptimizerKind::Muon { 3 } else { 1 }
    }

    /// The rule of all that Muon does not take.
    fn rule(&self) -> OptimizerConfig {
        let [first, second] = self.betas;
        let rule = match self.name {
            OptimizerKind::AdamW | OptimizerKind::Muon => {
                OptimizerConfig::adamw(0.0).betas(first, second).epsilon(self.epsilon)
            }
            OptimizerKind::Sgd => OptimizerConfig::sgd(0.0),
        };
        rule.weight_decay(self.weight_decay).decay_vectors(false)
    }

    fn muon(&self) -> OptimizerConfig {
        OptimizerConfig::muon(0.0).weight_decay(self.weight_decay)
    }

    /// The names of all state that it keeps, for one weight or another.
    pub fn state_names(&self) -> Vec<&'static str> {
        let muon = if self.name == OptimizerKind::Muon { self.muon().state_names() } else { &[] };
        [self.rule().state_names(), muon].concat()
    }

    /// The `f32` values that it keeps for each weight of a block's matrices.
    pub fn matrix_state(&self) -> usize {
        if self.name == OptimizerKind::Muon { self.muon() } else { self.rule() }.state_names().len()
    }

    /// The `f32` values that a checkpoint holds of `tensors`: those that train, and their state.
    pub fn saved_values(&self, tensors: &[LogicalTensor]) -> usize {
        let (of_matrices, of_others) = (self.matrix_state(), self.rule().state_names().len());
        let values = |it: &LogicalTensor| {
            it.elements()
                .saturating_mul(1 + if it.is_block_matrix() { of_matrices } else { of_others })
        };
        tensors.iter().filter(|it| it.trained).map(values).fold(0, usize::saturating_add)
    }

    /// The steps of warm-up in a run of `steps`.
    fn warmup(&self, steps: u64) -> u64 {
        let of_share = |share: f64| if share > 0.0 { steps_of(share, steps, 1) } else { 0 };
        self.warmup_share.map_or(self.warmup_steps, of_share)
    }

    /// The rate of `step`, from 1, in a run of `steps`.
    pub(crate) fn learning_rate_at(&self, step: u64, steps: u64) -> f64 {
        let (peak, end) = (self.learning_rate, self.final_learning_rate);
        let warmup = self.warmup(steps);
        if step <= warmup {
            return peak * step as f64 / warmup.max(1) as f64;
        }
        let decay_steps = self.decay_steps.unwrap_or(steps.saturating_sub(warmup));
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
        let share = self.warmup_share.unwrap_or(0.0);
        require!(
            (0.0..=1.0).contains(&share),
            "optimizer.warmup_share",
            "must be from 0 to 1, but is {share}; 0.03 is 3% of the steps"
        );
        let (warmup, decay) = (self.warmup(steps), self.decay_steps.unwrap_or(0));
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
