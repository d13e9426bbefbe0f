//! What a model computes, whatever family and files it comes from.

use std::collections::{BTreeMap, BTreeSet};

use paceline::nn::{
    AttentionConfig, DeltaNetConfig, ExpertsConfig, FeedForwardConfig, Lora, NormKind,
};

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
    /// Where a block has them.
    pub norm_placement: NormPlacement,
    /// Constant factors, which most models lack.
    pub multipliers: Multipliers,
    /// Each block, in order.
    pub layers: Vec<LayerDescription>,
    /// Whether the head's weight is the embedding.
    pub tied: bool,
    /// The standard deviation of fresh matrices.
    pub initial_deviation: f32,
    /// The same for the matrices that write to the residual stream.
    pub initial_residual_deviation: f32,
    /// What the experts' balancing loss is multiplied by, unless a run says otherwise.
    pub balance_weight: f64,
    /// The modules whose weight is one tensor in the family's files, whatever is merged in it.
    pub stored_whole: Vec<&'static str>,
    /// What is frozen outside the blocks.
    pub tuning: Tuning,
}

/// Where the norms stand around each of a block's two branches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormPlacement {
    /// On its input.
    Before,
    /// On its output.
    After,
    /// On both.
    Both,
}

/// Constant factors. By default each is 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Multipliers {
    /// On the token embeddings.
    pub embedding: f32,
    /// On each branch, before it joins the residual stream.
    pub residual: f32,
    /// On the logits.
    pub logits: f32,
}

impl Default for Multipliers {
    fn default() -> Self {
        Self { embedding: 1.0, residual: 1.0, logits: 1.0 }
    }
}

/// What mixes a block's tokens.
#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    /// Attention, without the table of rotary angles, which lives on a device.
    Attention(AttentionConfig),
    /// Gated DeltaNet.
    Delta(DeltaNetConfig),
}

/// What a block does with each token alone.
#[derive(Clone, Debug, PartialEq)]
pub enum Mlps {
    /// One MLP for all tokens.
    Dense(FeedForwardConfig),
    /// A mixture of experts.
    Experts(ExpertsConfig),
}

/// What one block computes.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerDescription {
    /// What mixes its tokens.
    pub mixer: Mixer,
    /// The rotary positions of its attention, if it has any.
    pub rotary: Option<Rotary>,
    /// Its MLP.
    pub mlp: Mlps,
    /// The dropout on the outputs of the mixer and the MLP, before they join the residual stream.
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

impl Architecture {
    /// The experts of each layer that has some.
    pub fn experts(&self) -> impl Iterator<Item = &ExpertsConfig> {
        self.layers.iter().filter_map(|layer| layer.mlp.experts())
    }

    /// The attention of each layer that has one.
    pub fn attentions_mut(&mut self) -> impl Iterator<Item = &mut AttentionConfig> {
        self.layers.iter_mut().filter_map(|layer| match &mut layer.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Delta(_) => None,
        })
    }
}

impl Mlps {
    /// Its settings, if it has experts.
    pub fn experts(&self) -> Option<&ExpertsConfig> {
        match self {
            Self::Experts(experts) => Some(experts),
            Self::Dense(_) => None,
        }
    }

    /// The least inner width, which tensor ranks have to share out.
    pub fn narrowest(&self) -> usize {
        match self {
            Self::Dense(it) => it.inner_width,
            Self::Experts(it) => it.inner_width.min(it.shared_width.unwrap_or(usize::MAX)),
        }
    }
}

impl Mixer {
    /// Its settings, if it is attention.
    pub fn attention(&self) -> Option<&AttentionConfig> {
        match self {
            Self::Attention(attention) => Some(attention),
            Self::Delta(_) => None,
        }
    }

    /// Its query heads, its value heads, and the size of a query.
    pub fn heads(&self) -> [usize; 3] {
        match self {
            Self::Attention(it) => [it.heads, it.kv_heads, it.head_dim],
            Self::Delta(it) => [it.key_heads, it.value_heads, it.key_dim],
        }
    }

    /// The heads that this many tensor ranks cannot share out, in words, if there are any.
    pub fn unsplittable(&self, ranks: usize) -> Option<String> {
        match self {
            Self::Attention(it) if it.splits_over(ranks) => None,
            Self::Attention(it) if it.heads.is_multiple_of(ranks) => {
                Some(format!("{} key and value heads", it.kv_heads))
            }
            Self::Attention(it) => Some(format!("{} attention heads", it.heads)),
            Self::Delta(it) if it.splits_over(ranks) => None,
            Self::Delta(it) => Some(format!("{} key heads of linear attention", it.key_heads)),
        }
    }

    /// The operations of forward for one token that are no products with weights, in sequences of
    /// `length`. Causal attention counts only the keys that it sees.
    pub(crate) fn flops(&self, length: usize) -> f64 {
        match *self {
            Self::Attention(AttentionConfig { heads, head_dim, window, .. }) => {
                let (length, reach) =
                    (length as f64, window.map_or(length, |it| it.min(length)) as f64);
                let mean_keys = reach * (1.0 - reach / length / 2.0);
                4.0 * mean_keys * (heads * head_dim) as f64
            }
            // A token reads each head's state twice, and writes it once.
            Self::Delta(DeltaNetConfig { value_heads, key_dim, value_dim, .. }) => {
                6.0 * (value_heads * value_dim) as f64 * key_dim as f64
            }
        }
    }
}
