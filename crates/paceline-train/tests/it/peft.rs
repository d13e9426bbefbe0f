//! Fine-tuning gives what transformers and PEFT gave in `tools/make_fine_tuning_fixtures.py`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use paceline_train::run_file::Run;
use paceline_train::trainer::{self, Event};
use safetensors::SafeTensors;
use serde::Deserialize;
use serde_json::Value;

use crate::fixtures::{self, Step};
use crate::transformers::assert_close;

const CASES: [&str; 13] = [
    "chats",
    "chats-packed",
    "completions",
    "frozen",
    "lora-all",
    "lora-new",
    "lora-layers",
    "lora-gpt2",
    "dpo",
    "dpo-lora",
    "dpo-lora-packed",
    "lora-experts",
    "dpo-lora-experts",
];

/// The token after each turn of a chat, which no model of the fixtures stops at.
const END_OF_TURN: u32 = 5;

#[derive(Deserialize)]
struct Expected {
    model: String,
    data: String,
    /// What the case changes in `run.toml`.
    sets: Vec<String>,
    trained_parameters: usize,
    steps: Vec<Step>,
    /// For DPO, those of each step.
    rewards: Vec<Rewards>,
    /// After those steps, over all examples.
    trained_loss: f64,
    prompt: Vec<u32>,
    trained_logits: Vec<f32>,
}

#[derive(Deserialize)]
struct Rewards {
    margin: f64,
    accuracy: f64,
}

fn path(name: &str) -> PathBuf {
    std::path::absolute(Path::new("tests/fixtures/fine-tuning").join(name)).unwrap()
}

/// The name and shape of each tensor of the adapter in `folder`.
fn factors(folder: &Path) -> BTreeMap<String, Vec<usize>> {
    let bytes = fs::read(folder.join("adapter_model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors.map(|(name, tensor)| (name, tensor.shape().to_vec())).collect()
}

fn trains_as_they_do(case: &str, more: &[&str]) {
    let expected = fs::read(path(case).join("expected.json")).unwrap();
    let expected: Expected = serde_json::from_slice(&expected).unwrap();
    let (folder, adapter) = (tempfile::tempdir().unwrap(), path(case).join("adapter"));
    let paths = [
        ("model.from", fixtures::path(&expected.model)),
        ("data.tokenizer", path("tokenizer")),
        ("data.train", path(&expected.data)),
        ("data.validation", path(&expected.data)),
        ("run.dir", folder.path().to_owned()),
    ];
    let paths = paths.into_iter().chain(adapter.exists().then(|| ("lora.from", adapter.clone())));
    let mut sets: Vec<_> = paths.map(|(key, path)| format!("{key}={}", path.display())).collect();
    sets.extend(expected.sets.into_iter().chain(more.iter().map(ToString::to_string)));
    let run = Run::load(&path("run.toml"), &sets).unwrap();
    let config = run.model_config(&mut |_| {}).unwrap();
    assert_eq!(config.trained_parameters(), expected.trained_parameters, "{case}");

    let (steps, validation) = (Mutex::new(Vec::new()), Mutex::new(f64::NAN));
    fixtures::train(&run, &|event| match event {
        Event::Step(metrics) => steps.lock().unwrap().push(metrics.clone()),
        Event::Validation { loss, .. } => *validation.lock().unwrap() = loss,
        _ => {}
    });
    let steps = steps.into_inner().unwrap();
    assert_eq!(steps.len(), expected.steps.len());
    for (ours, theirs) in steps.iter().zip(&expected.steps) {
        let place = format!("{case}, step {}", ours.step);
        assert_close(&format!("{place}: loss"), ours.loss, theirs.loss, 2e-5);
        assert_close(&format!("{place}: gradient norm"), ours.grad_norm, theirs.grad_norm, 1e-4);
    }
    let rewards: Vec<_> = steps.iter().filter_map(|step| step.rewards).collect();
    assert_eq!(rewards.len(), expected.rewards.len(), "{case}");
    for (step, (ours, theirs)) in (1..).zip(rewards.iter().zip(&expected.rewards)) {
        let (margin, place) = (theirs.margin, format!("{case}, step {step}: {ours:?}"));
        assert!((ours.margin - margin).abs() < 2e-5, "{place}, and not {margin}");
        // Before the first update every margin is zero, and rounding decides its sign.
        assert!(step == 1 || (ours.accuracy - theirs.accuracy).abs() < 1e-9, "{place}");
    }
    assert_close(case, validation.into_inner().unwrap(), expected.trained_loss, 2e-5);

    let logits = trainer::logits(&folder.path().join("model"), &expected.prompt).unwrap();
    assert_eq!(logits.len(), expected.trained_logits.len());
    for (ours, theirs) in logits.iter().zip(&expected.trained_logits) {
        assert!((ours - theirs).abs() < 1e-4, "{case}: a logit is {ours}, and not {theirs}");
    }
    let mut configs = vec!["model/config.json", "model/generation_config.json"];
    configs.extend(adapter.exists().then_some("adapter/generation_config.json"));
    for file in configs {
        let config = fs::read(folder.path().join(file)).unwrap();
        let ends = &serde_json::from_slice::<Value>(&config).unwrap()["eos_token_id"];
        let stops = ends.as_array().is_some_and(|ends| ends.contains(&END_OF_TURN.into()));
        assert_eq!(stops, expected.data.starts_with("chat"), "{case}: {file} has {ends}");
    }
    if adapter.exists() {
        assert_eq!(factors(&folder.path().join("adapter")), factors(&adapter), "{case}");
    }
}

#[test]
fn on_one_rank() {
    CASES.into_iter().for_each(|case| trains_as_they_do(case, &[]));
}

#[test]
fn on_eight_ranks_whose_masks_differ() {
    let layout = [
        "parallel.tensor=2",
        "parallel.sequence=true",
        "parallel.data=2",
        "parallel.pipeline=2",
        "train.micro_batch_size=1",
        "recompute.blocks=1",
    ];
    CASES.into_iter().for_each(|case| trains_as_they_do(case, &layout));
}

#[test]
fn with_the_experts_shared_out() {
    let layout = ["parallel.tensor=2", "parallel.data=4", "parallel.expert=2"];
    ["lora-experts", "dpo-lora-experts"]
        .into_iter()
        .for_each(|case| trains_as_they_do(case, &layout));
}

#[test]
fn with_the_tokens_shared_out() {
    let layout = ["parallel.context=2", "parallel.data=2", "parallel.pipeline=2"];
    CASES.into_iter().for_each(|case| trains_as_they_do(case, &layout));
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu() {
    CASES.into_iter().for_each(|case| trains_as_they_do(case, &["run.device=cuda"]));
}
