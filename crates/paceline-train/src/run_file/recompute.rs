//! `[recompute]`: which activations are dropped in forward and made again in backward.

use serde::{Deserialize, Serialize};

use crate::keys::{Checked, require};
use crate::model::{Architecture, LayerPolicy};

/// `[recompute]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RecomputeSettings {
    /// The first layers of a stage, which keep only their input.
    pub blocks: LayerCount,
    /// The first of the other layers, which drop their norms' outputs.
    pub norms: LayerCount,
    /// The first of the other layers, which drop their activation function's output.
    pub activations: LayerCount,
    /// The micro-batches that all this applies to.
    pub micro_batches: RecomputeMicroBatches,
}

/// A number of layers in each stage. A stage with fewer gives all that it has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[serde(expecting = "expected a count of layers, a list with a count for each stage, or \"all\"")]
pub enum LayerCount {
    /// Every layer.
    All,
    /// The same count in every stage.
    #[serde(untagged)]
    Each(usize),
    /// A count for each stage.
    #[serde(untagged)]
    ByStage(Vec<usize>),
}

impl Default for LayerCount {
    fn default() -> Self {
        Self::Each(0)
    }
}

impl LayerCount {
    /// The count for `stage`, which may have fewer layers.
    pub(crate) fn in_stage(&self, stage: usize) -> usize {
        match self {
            Self::All => usize::MAX,
            Self::Each(count) => *count,
            Self::ByStage(counts) => counts.get(stage).copied().unwrap_or(0),
        }
    }
}

/// The value of `recompute.micro_batches`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecomputeMicroBatches {
    /// All of them.
    #[default]
    Always,
    /// All but a step's last.
    ExceptLast,
    /// None.
    Never,
}

impl RecomputeSettings {
    /// The policy of each of a stage's `layers`.
    pub fn policies(&self, stage: usize, layers: usize) -> Vec<LayerPolicy> {
        (0..layers).map(|index| self.layer(stage, index)).collect()
    }

    /// The policy of a stage's layer number `index`, counted from that stage's first.
    pub fn layer(&self, stage: usize, index: usize) -> LayerPolicy {
        let Some(index) = index.checked_sub(self.blocks.in_stage(stage)) else {
            return LayerPolicy { block: true, ..LayerPolicy::default() };
        };
        LayerPolicy {
            block: false,
            norms: index < self.norms.in_stage(stage),
            activation: index < self.activations.in_stage(stage),
        }
    }

    fn counts(&self) -> [(&'static str, &LayerCount); 3] {
        [
            ("recompute.blocks", &self.blocks),
            ("recompute.norms", &self.norms),
            ("recompute.activations", &self.activations),
        ]
    }

    pub(super) fn check(&self, stages: usize) -> Checked {
        for (key, count) in self.counts() {
            if let LayerCount::ByStage(counts) = count {
                let given = counts.len();
                require!(
                    given == stages,
                    key,
                    "the list needs a count for each stage, and has {given} for {stages}"
                );
            }
        }
        Ok(())
    }

    pub(super) fn check_model(&self, model: &Architecture) -> Checked {
        let layers = model.layers.len();
        for (key, count) in self.counts() {
            let most = match count {
                LayerCount::All => 0,
                LayerCount::Each(count) => *count,
                LayerCount::ByStage(counts) => counts.iter().copied().max().unwrap_or(0),
            };
            require!(
                most <= layers,
                key,
                "{most} is more than the model's {layers} layers; use at most {layers}, or \"all\""
            );
        }
        Ok(())
    }
}
