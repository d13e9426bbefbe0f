//! Layers, and the traits that make a model of your own out of them.
//!
//! A layer converts a float input to the type that it computes in, so a model with `f16` or `bf16`
//! parameters takes `f32` data as it is.

mod attention;
mod attention_config;
mod block;
mod branch;
mod delta_net;
mod embedding;
mod experts;
mod feed_forward;
mod head;
pub(crate) mod init;
mod key_value_cache;
mod layer;
mod linear;
mod lora;
mod module;
mod norm;
mod pointwise;
pub(crate) mod rotary;
mod sequential;
mod sub_layer;

pub use attention::Attention;
pub use attention_config::AttentionConfig;
pub use block::{Block, BlockConfig};
pub use branch::Branch;
pub use delta_net::{DeltaNet, DeltaNetConfig};
pub use embedding::Embedding;
pub use experts::{Experts, ExpertsConfig};
pub use feed_forward::{FeedForward, FeedForwardConfig, Mlp};
pub use head::Head;
pub use init::Init;
pub use layer::Layer;
pub use linear::Linear;
pub use lora::Lora;
pub use module::{Module, Visitor};
pub use norm::{Norm, NormKind};
pub use pointwise::{Activation, Dropout};
pub use rotary::Rotary;
pub use sequential::{Recomputed, Sequential};
pub use sub_layer::{Residual, SubLayer};

pub use crate::balance::Balance;
pub use crate::context::BlockRecompute;
pub use crate::parameter::{Start, Storage};
