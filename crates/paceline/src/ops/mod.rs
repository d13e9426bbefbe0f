//! The built-in ops, each with its forward and its backward side by side.

mod attention;
mod collective;
mod delta;
mod elementwise;
mod embedding;
mod experts;
mod gated;
mod gather;
mod head;
mod head_exchange;
mod layout;
mod linear;
mod lora;
mod loss;
mod matmul;
mod norm;
mod offload;
mod output_gate;
mod reduce;
mod softmax;

pub(crate) use attention::{Angles, Attend};
pub(crate) use collective::{TensorSplit, expect_tokens_of};
pub(crate) use delta::{Convolve, DeltaRule};
pub(crate) use elementwise::{dropout, swiglu};
pub(crate) use embedding::Lookup;
pub(crate) use experts::{Route, Sizes, Stacked, sort, through_experts};
pub(crate) use gated::Gated;
pub(crate) use head::HeadLoss;
pub(crate) use head_exchange::HeadExchange;
pub(crate) use layout::after_backward;
pub(crate) use linear::Project;
pub(crate) use lora::{InputDropout, LowRank};
pub use loss::Reduce;
pub(crate) use norm::{Normalize, NormalizeHeads};
pub use offload::Offloader;
pub(crate) use output_gate::{gate, split_gates};
