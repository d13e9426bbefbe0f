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
mod fine_tuning;
mod float_type;
pub mod hub;
mod json;
mod lora_config;
mod overrides;
mod rotary;
mod special_ids;
mod staging;
mod targets;
mod tensors;
mod tower;
mod weights;

pub use adapter::Adapter;
pub use config::ConfigError;
pub use config::ModelConfig;
pub use export::safetensors_header;
pub use export::{BaseName, Existing, Export};
pub use float_type::{FloatType, are_finite};
pub use lora_config::{FineTuning, LoraConfig};
pub use targets::ALL_TARGETS;
pub use weights::Weights;

/// A JSON object, with its keys in the order of the file.
pub type Json = serde_json::Map<String, serde_json::Value>;

/// The name of a model folder's config.
pub const CONFIG_FILE: &str = "config.json";
/// The file in which an adapter that Paceline wrote records the model that it was trained on.
pub const RECORD_FILE: &str = "paceline.json";
const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
const ADAPTER_WEIGHTS_FILE: &str = "adapter_model.safetensors";
const GENERATION_FILE: &str = "generation_config.json";
const WEIGHTS_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

/// Marks a config, and so its folder, as written by Paceline.
const WRITER_KEY: &str = "paceline_version";
/// These describe the folder that a config came from, whose custom code is not copied.
const STALE_KEYS: [&str; 3] = ["_name_or_path", "auto_map", "transformers_version"];
