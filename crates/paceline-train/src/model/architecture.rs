//! What a model computes, whatever family and files it comes from.

use std::sync::Arc;

use paceline::nn::{AttentionConfig, FeedForwardConfig, NormKind};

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
}

/// What one block computes.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerDescription {
    /// Its attention, without the table of rotary angles, which lives on a device.
    pub attention: AttentionConfig,
    /// For that table: the angle for each position of each pair in a head, if heads are rotated.
    pub rotary_frequencies: Option<Arc<[f32]>>,
    /// Its MLP.
    pub mlp: FeedForwardConfig,
    /// On what attention and the MLP add to the residual stream.
    pub dropout: f32,
}
