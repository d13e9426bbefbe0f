//! The tests of `paceline-train`, in one binary.

mod fixtures;
mod generation;
mod hub;
mod layouts;
mod model_config;
mod model_files;
mod muon;
mod peft;
mod plan;
mod run_file;
mod transformers;
