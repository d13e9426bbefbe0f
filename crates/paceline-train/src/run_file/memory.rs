//! `[memory]`: how a run spares the memory of its devices.

use paceline::internal::Residence;
use paceline_device::Target;
use paceline_device::blocks::BlockFormat;
use serde::{Deserialize, Serialize};

use super::{OptimizerKind, Precision, Run};
use crate::data::Rules;
use crate::keys::{Checked, require};
use crate::model::MemoryPolicy;

const GIB: f64 = (1u64 << 30) as f64;
const MOST_GIB: f64 = 1e9;
/// Enough positions for products to run at full speed.
const GPU_MLP_TILE: usize = 16384;
const CPU_MLP_TILE: usize = 1024;

/// `[memory]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemorySettings {
    /// The most to use of each card, the reserve included. On a CPU, of each rank's arena.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_gib: Option<f64>,
    /// What is kept in host memory, as far as the card has no room for it.
    pub offload: Vec<Offload>,
    /// The form of the master weights, the gradients and the moments.
    pub state: State,
    /// The form of the blocks' frozen matrices.
    pub frozen_weights: FrozenWeights,
}

/// An entry of `memory.offload`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Offload {
    /// The master weights and the moments.
    Optimizer,
    /// The gradients.
    Gradients,
    /// The working weights.
    Weights,
    /// The blocks' inputs.
    Activations,
}

/// The value of `memory.state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// All in `f32`.
    #[default]
    F32,
    /// Seven bytes for each weight, its working copy included.
    Compact,
}

/// The value of `memory.frozen_weights`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FrozenWeights {
    /// The type of the arithmetic.
    #[default]
    Auto,
    /// Blocks of E4M3.
    Fp8,
    /// Blocks of 4-bit NormalFloat, as in QLoRA.
    Nf4,
}

impl MemorySettings {
    /// `limit_gib` in bytes.
    pub fn limit_bytes(&self) -> Option<usize> {
        self.limit_gib.map(|gib| (gib * GIB) as usize)
    }
}

impl Run {
    /// Whether any weights are frozen.
    pub fn freezes(&self) -> bool {
        self.lora.is_some() || !self.model.freeze.is_empty()
    }

    /// The positions that an MLP takes at once on `target`, if the sequences are long enough for tiles.
    /// They change the order of sums, so a run that release 0.1.0 began has none.
    pub fn mlp_tile(&self, target: Target) -> Option<usize> {
        let tile = if target == Target::Cpu { CPU_MLP_TILE } else { GPU_MLP_TILE };
        let is_new = self.data_rules.get() != Some(&Rules::First);
        (is_new && self.data.sequence_length > 2 * tile).then_some(tile)
    }

    /// The same run, in which a rank keeps `room` bytes on its device of what it may offload. All
    /// there is, which is `usize::MAX`, keeps the activations too.
    pub fn with_room(&self, room: usize) -> Self {
        Self { room, ..self.clone() }
    }

    /// See [`Self::with_room`].
    pub fn room(&self) -> usize {
        self.room
    }

    /// What `[memory]` and `parallel.shard` mean for a rank's model.
    pub fn memory_policy(&self) -> MemoryPolicy {
        let offloads = |what| self.room < usize::MAX && self.memory.offload.contains(&what);
        let matrices = Residence {
            is_sharded: self.parallel.shards_weights(),
            weights_on_host: offloads(Offload::Weights),
            gradient_on_host: offloads(Offload::Gradients),
            optimizer_on_host: offloads(Offload::Optimizer),
            is_compact: self.memory.state == State::Compact,
            format: match self.memory.frozen_weights {
                FrozenWeights::Auto => None,
                FrozenWeights::Fp8 => Some(BlockFormat::Fp8),
                FrozenWeights::Nf4 => Some(BlockFormat::Nf4),
            },
        };
        MemoryPolicy {
            matrices,
            offloads_activations: offloads(Offload::Activations),
            room: self.room,
            state_values: self.optimizer.matrix_state(),
        }
    }

    /// Checks `[memory]`. With compact state, the automatic precision becomes bf16 on any device.
    pub(crate) fn settle_memory(&mut self) -> Checked {
        if let Some(gib) = self.memory.limit_gib {
            let is_sound = gib > 0.0 && gib <= MOST_GIB;
            require!(
                is_sound,
                "memory.limit_gib",
                "must be above 0 and at most {MOST_GIB}, but is {gib}"
            );
        }
        require!(
            self.memory.frozen_weights == FrozenWeights::Auto || self.freezes(),
            "memory.frozen_weights",
            "nothing is frozen; add [lora] or model.freeze, or remove the key"
        );
        if self.memory.state == State::Compact {
            require!(
                self.optimizer.name == OptimizerKind::AdamW,
                "memory.state",
                "\"compact\" is for optimizer.name = \"adamw\"; remove the key"
            );
            require!(
                !matches!(self.train.precision, Precision::F32 | Precision::F16),
                "memory.state",
                "\"compact\" keeps the weights in bf16; set train.precision to \"bf16\" or \"fp8\""
            );
            if self.train.precision == Precision::Auto {
                self.train.precision = Precision::Bf16;
            }
        }
        Ok(())
    }
}
