//! Training each family gives what transformers and PyTorch gave.

use std::sync::Mutex;

use paceline_train::run_file::Run;
use paceline_train::trainer::{self, Event};

use crate::fixtures::{self, Step};

#[track_caller]
pub fn assert_close(what: &str, ours: f64, theirs: f64, tolerance: f64) {
    assert!((ours - theirs).abs() <= tolerance * theirs.abs(), "{what}: {ours}, and not {theirs}");
}

fn trains_as_transformers_does(model: &str) {
    trains_on("cpu", model);
}

fn trains_on(device: &str, model: &str) {
    let (folder, expected) = (tempfile::tempdir().unwrap(), fixtures::expected(model));
    let tokens = fixtures::path("tokens.bin");
    let sets = [
        format!("run.device={device}"),
        "train.precision=f32".to_owned(),
        format!("model.from={}", fixtures::path(model).display()),
        format!("data.train={}", tokens.display()),
        format!("data.validation={}", tokens.display()),
        format!("run.dir={}", folder.path().display()),
    ];
    let run = Run::load(&fixtures::path("run.toml"), &sets).unwrap();
    let (steps, validations) = (Mutex::new(Vec::new()), Mutex::new(Vec::new()));
    let report = |event: Event| match event {
        Event::Step(metrics) => steps.lock().unwrap().push(metrics.clone()),
        Event::Validation { loss, .. } => validations.lock().unwrap().push(loss),
        _ => {}
    };
    fixtures::train(&run, &report);

    let steps = steps.into_inner().unwrap();
    assert_eq!(steps.len(), expected.steps.len());
    for (ours, &Step { loss, grad_norm, learning_rate }) in steps.iter().zip(&expected.steps) {
        let step = ours.step;
        assert_close(&format!("loss {step}"), ours.loss, loss, 2e-5);
        assert_close(&format!("gradient norm {step}"), ours.grad_norm, grad_norm, 1e-4);
        assert_close(&format!("learning rate {step}"), ours.learning_rate, learning_rate, 1e-12);
    }
    let [before, validation] = validations.into_inner().unwrap()[..] else {
        panic!("one validation comes before the steps, and one after them");
    };
    assert!(before > validation);
    assert_close("validation loss", validation, expected.trained_loss, 2e-5);

    let logits = trainer::logits(&folder.path().join("model"), &expected.prompt).unwrap();
    assert_eq!(logits.len(), expected.trained_logits.len());
    for (ours, theirs) in logits.iter().zip(&expected.trained_logits) {
        assert!((ours - theirs).abs() < 1e-4, "a logit is {ours}, and not {theirs}");
    }
}

#[test]
fn llama_tied_with_llama3_scaling() {
    trains_as_transformers_does("llama-tied");
}

#[test]
fn llama_with_biases_linear_scaling_and_a_padding_row() {
    trains_as_transformers_does("llama-biased");
}

#[test]
fn gpt2() {
    trains_as_transformers_does("gpt2");
}

#[test]
fn qwen2_with_windows_in_its_last_layers() {
    trains_as_transformers_does("qwen2");
}

#[test]
fn qwen3() {
    trains_as_transformers_does("qwen3");
}

#[test]
fn mistral_with_a_short_window() {
    trains_as_transformers_does("mistral");
}

#[test]
fn smollm3_with_yarn_and_layers_without_positions() {
    trains_as_transformers_does("smollm3");
}

#[test]
fn phi3_with_a_partial_rotation_and_both_sides_of_long_rope() {
    trains_as_transformers_does("phi3-long");
    trains_as_transformers_does("phi3-short");
}

#[test]
fn olmo2() {
    trains_as_transformers_does("olmo2");
}

#[test]
fn olmo3_with_yarn_in_its_full_layers() {
    trains_as_transformers_does("olmo3");
}

#[test]
fn granite() {
    trains_as_transformers_does("granite");
}

#[test]
fn gemma3_alone_and_beside_a_vision_tower() {
    trains_as_transformers_does("gemma3-text");
    trains_as_transformers_does("gemma3");
}

#[test]
fn qwen3_5_alone_and_beside_a_vision_tower() {
    trains_as_transformers_does("qwen3_5-text");
    trains_as_transformers_does("qwen3_5");
}

#[test]
fn every_family_with_experts() {
    ["qwen3_moe", "olmoe", "mixtral", "granitemoe", "qwen3_5_moe"]
        .into_iter()
        .for_each(trains_as_transformers_does);
}

#[test]
#[ignore = "needs a GPU"]
fn every_family_on_a_gpu() {
    fixtures::MODELS.into_iter().for_each(|model| trains_on("cuda", model));
}
