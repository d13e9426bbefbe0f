//! The small models that `tools/make_fixtures.py` made, and what transformers computed for them.

use std::fs;
use std::path::{Path, PathBuf};

use paceline::{Device, Mesh};
use paceline_train::run_file::{DeviceChoice, Run};
use paceline_train::trainer::{Options, Report, Training};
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

/// Trains `run` to its end, with a thread for each rank.
pub fn train(run: &Run, report: Report<'_>) {
    let options = Options::default();
    let training = Training::new(run, &options, report).unwrap();
    let rank = |mesh: &Mesh| {
        let device = match run.run.device {
            DeviceChoice::Cuda => Device::cuda(0),
            _ => Device::cpu_with_threads(run.run.threads.max(1)),
        };
        training.on_rank(&device?, mesh)
    };
    let outcome = Mesh::on_threads(run.parallel.layout(), rank).unwrap().swap_remove(0);
    training.finish(outcome).unwrap();
}
