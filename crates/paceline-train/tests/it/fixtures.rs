//! The small models that `tools/make_fixtures.py` made, and what transformers computed for them.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub const MODELS: [&str; 6] = ["llama-tied", "llama-biased", "gpt2", "qwen2", "qwen3", "mistral"];

#[derive(Deserialize)]
pub struct Expected {
    pub parameters: usize,
    pub inverse_frequencies: Vec<f32>,
    /// The steps of `run.toml`.
    pub steps: Vec<Step>,
    /// After those steps, over all samples.
    pub trained_loss: f64,
    pub prompt: Vec<u32>,
    /// `[prompt, vocabulary]`, after those steps.
    pub trained_logits: Vec<f32>,
}

#[derive(Deserialize)]
pub struct Step {
    pub loss: f64,
    pub grad_norm: f64,
    pub learning_rate: f64,
}

pub fn path(name: &str) -> PathBuf {
    std::path::absolute(Path::new("tests/fixtures/models").join(name)).unwrap()
}

pub fn expected(model: &str) -> Expected {
    serde_json::from_slice(&fs::read(path(model).join("expected.json")).unwrap()).unwrap()
}

/// Asserts that `result` is bad input whose message has every one of `parts`.
#[track_caller]
pub fn assert_refused<T>(result: paceline_train::Result<T>, parts: &[&str]) {
    let Err(paceline_train::Error::Input(message)) = result else {
        panic!("expected bad input with {parts:?}, but got {:?}", result.map(drop));
    };
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks some of {parts:?}");
}
