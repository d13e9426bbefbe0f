//! Hugging Face model folders, in and out.
//!
//! The rest of the trainer sees one [`Architecture`](paceline_model::Architecture) with its own names
//! for the weights, whatever the family. A family is a file under `family/` that maps config keys
//! and weight names to those.
//!
//! This crate is internal to the `paceline` command, and its items may change in any release.

mod adapter;
mod config;
mod export;
mod family;
mod float_type;
pub mod hub;
mod json;
mod rotary;
mod special_ids;
mod tensors;
mod weights;

pub use config::ConfigError;
pub use config::ModelConfig;
pub use export::safetensors_header;
pub use export::{Existing, Export};
pub use float_type::{FloatType, are_finite};
pub use weights::Weights;

/// A JSON object, with its keys in the order of the file.
pub type Json = serde_json::Map<String, serde_json::Value>;

/// The name of a model folder's config.
pub const CONFIG_FILE: &str = "config.json";
const GENERATION_FILE: &str = "generation_config.json";
const WEIGHTS_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
