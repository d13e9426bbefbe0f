//! The ops of a layer of experts. None of them waits for the device, or sizes anything by what it finds.

mod mlp;
mod routing;
mod stack;

pub(crate) use mlp::through_experts;
pub(crate) use routing::{Route, Sizes, sort};
pub(crate) use stack::Stacked;
