//! Training data: from users' files to batches of token ids.

mod settings;

pub use settings::{Settings, Sources, Token, WeightedSource};
