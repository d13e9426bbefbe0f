//! Hugging Face model folders, in and out.
//!
//! The rest of the trainer sees one [`Architecture`](crate::model::Architecture) with its own names
//! for the weights, whatever the family. A family is a file under `family/` that maps config keys
//! and weight names to those.

mod adapter;
mod config;
mod export;
mod family;
mod json;
mod rotary;
mod special_ids;
mod tensors;
mod weights;

pub(crate) use config::ConfigError;
pub use config::ModelConfig;
pub(crate) use export::safetensors_header;
pub use export::{Existing, Export, FloatType};
pub use weights::Weights;
pub(crate) use weights::shard_names;

/// A JSON object, with its keys in the order of the file.
pub type Json = serde_json::Map<String, serde_json::Value>;

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const GENERATION_FILE: &str = "generation_config.json";
pub(crate) const WEIGHTS_FILE: &str = "model.safetensors";
pub(crate) const INDEX_FILE: &str = "model.safetensors.index.json";
