//! What a model computes, whatever family and files it comes from.

use std::collections::{BTreeMap, BTreeSet};

use paceline::nn::{AttentionConfig, FeedForwardConfig, Lora, NormKind};

use crate::Rotary;

/// A decoder-only language model. Two that are equal compute the same.
#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    /// The number of token ids.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The embedding's `padding_idx`. That row starts as zeros, and looking it up sends it no
    /// gradient, though a tied head does.
    pub padding_row: Option<usize>,
    /// The rows of a table of positions that is added to the embeddings, if there is one.
    pub learned_positions: Option<usize>,
    /// On the sum of token and position embeddings.
    pub embedding_dropout: f32,
    /// The kind of the blocks' norms and of the final one.
    pub norm: NormKind,
    /// Added to the variance in each of them.
    pub norm_epsilon: f32,
    /// Each block, in order.
    pub layers: Vec<LayerDescription>,
    /// Whether the head's weight is the embedding.
    pub tied: bool,
    /// The standard deviation of fresh matrices.
    pub initial_deviation: f32,
    /// The same for the matrices that write to the residual stream.
    pub initial_residual_deviation: f32,
    /// What is frozen outside the blocks.
    pub tuning: Tuning,
}

/// What one block computes.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerDescription {
    /// Its attention, without the table of rotary angles, which lives on a device.
    pub attention: AttentionConfig,
    /// What that table is made from, if queries and keys are rotated.
    pub rotary: Option<Rotary>,
    /// Its MLP.
    pub mlp: FeedForwardConfig,
    /// The dropout on the outputs of attention and the MLP, before they join the residual stream.
    pub dropout: f32,
    /// What is frozen in it, and its adapters.
    pub tuning: Tuning,
}

/// How one block is fine-tuned, or the parts outside the blocks. By default all weights train.
///
/// The keys are modules as [`TensorName::module`](crate::TensorName::module) gives them, such as `attention.qkv`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tuning {
    /// The modules whose own weights and biases stay as they are.
    pub frozen: BTreeSet<String>,
    /// The linear layers that have a low-rank adapter, which always trains.
    pub adapters: BTreeMap<String, Lora>,
}

impl LayerDescription {
    /// The operations of forward for one token that are no products with weights, in sequences of
    /// `length`. Causal attention counts only the keys that it sees.
    pub(crate) fn mixing_flops(&self, length: usize) -> f64 {
        let AttentionConfig { heads, head_dim, window, .. } = self.attention;
        let (length, reach) = (length as f64, window.map_or(length, |it| it.min(length)) as f64);
        let mean_keys = reach * (1.0 - reach / length / 2.0);
        4.0 * mean_keys * (heads * head_dim) as f64
    }
}
