//! The run file and `--set`.

use std::path::Path;

use paceline_train::Result;
use paceline_train::model::LayerPolicy;
use paceline_train::run_file::{DeviceChoice, Precision, Run};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::fixtures::assert_refused;

const TEXT: &str = r#"[model.config]
model_type = "llama"
hidden_size = 36
num_attention_heads = 9
num_key_value_heads = 3
num_hidden_layers = 6

[data]
sequence_length = 8

[train]
steps = 10
batch_size = 4
"#;

fn checked(text: &str, sets: &str) -> Result<Run> {
    let sets: Vec<String> = sets.split_whitespace().map(str::to_owned).collect();
    let run = Run::parse(Path::new("dir/small.toml"), text, &sets)?;
    run.model_config(&mut |_| {}).map(|_| run)
}

fn with(sets: &str) -> Run {
    checked(TEXT, sets).unwrap()
}

#[test]
fn defaults_are_the_documented_ones() {
    let run = json!(with(""));
    let expected = json!({
        "run": {"dir": "runs/small", "seed": 0, "device": "auto", "gpus": [], "threads": 0,
            "deterministic": false, "timeout_seconds": 600, "save": true, "sample": null,
            "time_limit": null, "start_from": null},
        "train": {"steps": 10, "batch_size": 4, "micro_batch_size": null, "precision": "auto",
            "validate_every": 0, "validation_samples": 0, "on_non_finite": "stop",
            "most_skipped": 20, "bf16_layers": [0, 0]},
        "optimizer": {"name": "adamw", "learning_rate": 3e-4, "betas": [0.9, 0.95], "epsilon": 1e-8,
            "weight_decay": 0.1, "clip_norm": 1.0, "warmup_steps": 0, "decay": "cosine",
            "warmup_share": null, "decay_steps": null, "final_learning_rate": 0.0},
        "recompute": {"blocks": 0, "norms": 0, "activations": 0, "micro_batches": "always"},
        "parallel": {"pipeline": 1, "tensor": 1, "data": 1, "expert": 1, "context": 1, "sequence": false, "schedule": "1f1b",
            "stages_per_rank": null, "balance": null, "shard": "optimizer"},
        "memory": {"offload": [], "state": "f32", "frozen_weights": "auto"},
        "checkpoint": {"every": 500, "keep": 3, "keep_every": 0},
    });
    for (section, values) in expected.as_object().unwrap() {
        assert_eq!(&run[section], values);
    }
    assert_eq!(json!(serde_json::from_value::<Run>(run.clone()).unwrap()), run);
}

#[test]
fn set_takes_toml_or_else_a_string_and_the_last_wins() {
    let run = with(
        "train.steps=5 train.steps=1e3 run.device=cpu train.precision='fp8' run.gpus=[0,0] \
         run.dir=out/a=b optimizer.clip_norm=0 model.config.hidden_size=72",
    );
    assert_eq!((run.train.steps, run.optimizer.clip_norm), (1000, 0.0));
    assert_eq!((run.run.device, run.train.precision), (DeviceChoice::Cpu, Precision::Fp8));
    assert_eq!((&*run.run.gpus, &*run.run.dir), (&[0, 0][..], Path::new("out/a=b")));
    assert_eq!(run.model_config(&mut |_| {}).unwrap().architecture().hidden, 72);
    assert!(run.states("run.device") && run.states("train.batch_size") && !run.states("run.seed"));
}

#[test]
fn any_line_ending_gives_the_same_run() {
    for ending in ["\r\n", "\r"] {
        assert_eq!(json!(checked(&TEXT.replace('\n', ending), "").unwrap()), json!(with("")));
    }
}

#[test]
fn errors_name_the_line_or_the_argument() {
    for (old, new, parts) in [
        ("steps =", "stpes =", ["small.toml, line 12: train.stpes", "did you mean `steps`?"]),
        ("[train]", "[training]", ["line 11", "did you mean [train]?"]),
        ("batch_size", "learning_rate", ["line 13", "`optimizer.learning_rate`"]),
        ("[model.config]", "seed = 1\n[model.config]", ["line 1", "`run.seed`"]),
        ("steps = 10", "steps = \"ten\"", ["line 12", "expected a whole number"]),
        ("steps = 10", "steps = -1", ["line 12", "found integer `-1`"]),
        ("steps = 10", "", ["line 11", "needs the key `steps`"]),
        ("steps = 10", "steps =\u{a0}10", ["line 12", "steps =\\u{a0}10"]),
        ("steps = 10", "steps = 10 20", ["line 12", "not valid TOML"]),
        ("sequence_length = 8", "sequence_length = 0", ["line 9", "must be from 1"]),
        ("model_type = \"llama\"", "", ["line 1", "model_type: is missing"]),
    ] {
        assert_refused(checked(&TEXT.replace(old, new), ""), &parts);
    }
    for (set, part) in [
        ("train.steps", "section.key=value"),
        ("steps=5", "section.key=value"),
        ("train.steps.more=5", "train.steps is not a table"),
        ("optimizer.lr=1", "did you mean `learning_rate`?"),
        ("data.seq_len=1", "did you mean `sequence_length`?"),
        ("optimizer.learning_rate=nan", "out of range"),
        ("optimizer.epsilon=1e-40", "at least 1.2e-38"),
        ("optimizer.betas=[0.9,1]", "below 1"),
        ("optimizer.betas=[0.9,0.9,0.9]", "invalid length 3"),
        ("optimizer.decay_steps=11", "11 is more than the 10 steps"),
        ("train.precision=fp16", "one of `auto`, `f32`, `f16`, `bf16`, `fp8`"),
        ("train.validate_every=2", "data.validation"),
        ("checkpoint.keep=0", "at least 1"),
        ("recompute.blocks=7", "7 is more than the model's 6 layers"),
        ("recompute.norms=most", "or \"all\""),
        ("recompute.activations=[1,1]", "has 2 for 1"),
        ("parallel.tensor=2", "9 attention heads cannot be split over tensor = 2; use 1, 3 or 9"),
        ("parallel.pipeline=9", "at most 8 stages"),
        ("parallel.balance=[5]", "5 layers, but the model has 6"),
        ("parallel.stages_per_rank=2", "\"interleaved\""),
        ("parallel.schedule=zb", "zb-h1"),
    ] {
        assert_refused(checked(TEXT, set), &[&format!("--set {set}: "), part]);
    }
}

#[test]
fn the_learning_rate_warms_up_holds_and_decays() {
    let common = "train.steps=8 optimizer.learning_rate=3 optimizer.final_learning_rate=1";
    let root = 0.5f64.sqrt();
    for (sets, expected) in [
        ("warmup_steps=2 decay=linear decay_steps=4", [1.5, 3.0, 3.0, 3.0, 3.0, 2.5, 2.0, 1.5]),
        ("warmup_steps=4", [0.75, 1.5, 2.25, 3.0, 3.0, 2.0 + root, 2.0, 2.0 - root]),
        ("decay=linear", [3.0, 2.75, 2.5, 2.25, 2.0, 1.75, 1.5, 1.25]),
        ("warmup_steps=30", [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]),
        ("decay=constant", [3.0; 8]),
    ] {
        let run = with(&format!("{common} optimizer.{}", sets.replace(' ', " optimizer.")));
        for (step, rate) in (1..).zip(expected) {
            assert!((run.learning_rate(step) - rate).abs() < 1e-12, "{sets}, step {step}");
        }
    }
}

#[test]
fn recomputation_counts_from_the_first_layer_of_each_stage() {
    let run = with(
        "parallel.pipeline=2 recompute.blocks=[1,0] recompute.norms=1 recompute.activations=all",
    );
    let policy = |block, norms, activation| LayerPolicy { block, norms, activation };
    let stage = |stage| [0, 1, 2].map(|index| run.recompute.layer(stage, index));
    let (both, activation) = (policy(false, true, true), policy(false, false, true));
    assert_eq!(stage(0), [policy(true, false, false), both, activation]);
    assert_eq!(stage(1), [both, activation, activation]);
}

#[test]
fn unstated_sizes_follow_from_the_layout() {
    assert_eq!(with("parallel.data=3").micro_batch_size(), 2);
    assert_eq!(with("train.micro_batch_size=9").micro_batch_size(), 4);
    assert_eq!(with("parallel.pipeline=2 parallel.schedule=zb-v").parallel.stages(), 4);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_value_for_any_key_is_usable_or_bad_input(
        section in prop::sample::select(vec!["run", "data", "train", "optimizer", "recompute", "parallel"]),
        key: prop::sample::Index,
        value in "[0-9]{1,20}|-?[0-9]e-?[0-9]{1,3}|\\[[0-9,]{0,6}\\]|[a-z{}=\"é.]{0,6}",
    ) {
        let defaults = json!(with(""));
        let keys: Vec<&String> = defaults[section].as_object().unwrap().keys().collect();
        let set = format!("{section}.{}={value}", key.get(&keys));
        match checked(TEXT, &set) {
            Ok(run) => prop_assert!(run.learning_rate(run.train.steps) >= 0.0 && run.micro_batch_size() > 0),
            Err(error) => prop_assert!(matches!(error, paceline_train::Error::Input(_))),
        }
    }
}
