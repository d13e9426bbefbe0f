//! What a run trains, in the terms of the run file and of PEFT.

use paceline::nn::Lora;
use paceline_files::keys::{Checked, require};
use serde::{Deserialize, Serialize};

/// Far above real use: an adapter of this rank is as large as a matrix of an 8B model.
const HIGHEST_RANK: usize = 4096;

/// What a run trains. By default that is the whole model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FineTuning {
    /// Adapters, which then are all that trains.
    pub lora: Option<LoraConfig>,
    /// Patterns over [paths](paceline_model::LogicalTensor::path). What they match neither trains nor is adapted.
    pub freeze: Vec<String>,
}

/// Low-rank adapters, in PEFT's terms.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoraConfig {
    /// The inner size of each pair of factors.
    pub rank: usize,
    /// An adapter's output is multiplied by `alpha / rank`.
    pub alpha: f64,
    /// Whether that is `alpha / sqrt(rank)` instead, as in rsLoRA.
    pub rank_stabilized: bool,
    /// On an adapter's input.
    pub dropout: f64,
    /// The ends of the adapted modules' paths in transformers, or [`ALL_TARGETS`](crate::ALL_TARGETS).
    pub targets: Vec<String>,
}

impl LoraConfig {
    /// Checks its numbers, whose keys are called `[rank, alpha, dropout]` where they were written.
    pub fn check(&self, [rank_key, alpha_key, dropout_key]: [&str; 3]) -> Checked {
        let Self { rank, alpha, dropout, .. } = *self;
        require!(
            (1..=HIGHEST_RANK).contains(&rank),
            rank_key,
            "must be from 1 to {HIGHEST_RANK}, but is {rank}"
        );
        require!(alpha > 0.0, alpha_key, "must be above 0, but is {alpha}");
        require!(self.scale().is_normal(), alpha_key, "{alpha:e} is beyond the range of f32");
        require!(
            (0.0..1.0).contains(&(dropout as f32)),
            dropout_key,
            "must be at least 0 and below 1, but is {dropout}"
        );
        Ok(())
    }

    fn scale(&self) -> f32 {
        let rank = self.rank as f64;
        (self.alpha / if self.rank_stabilized { rank.sqrt() } else { rank }) as f32
    }

    /// The library's adapter, with no section yet.
    pub(crate) fn layer(&self) -> Lora {
        let mut lora = Lora::new(self.rank);
        (lora.scale, lora.dropout) = (self.scale(), self.dropout as f32);
        lora
    }
}
