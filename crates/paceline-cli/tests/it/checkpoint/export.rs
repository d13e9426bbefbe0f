//! `export` and `eval`, which read a run's checkpoints.

use std::fs;

use paceline_train::hf::{ModelConfig, Weights};
use serde_json::Value;

use super::{files, project, train};

#[test]
fn an_export_is_the_model_whatever_the_layout_and_needs_only_the_checkpoint() {
    let sandbox = project();
    sandbox.succeeds(&train("one", "train.steps=2"));
    sandbox.succeeds(&train("split", "train.steps=2 parallel.pipeline=2 checkpoint.every=1"));
    fs::remove_file(sandbox.path("run.toml")).unwrap();
    assert!(sandbox.succeeds("export split newest").stdout.contains("step 2"));
    let model = files(&sandbox.path("one/model"));
    assert!(files(&sandbox.path("newest")) == model && model.len() == 5);
    assert!(files(&sandbox.path("split/model")) == model);
    assert!(
        sandbox.succeeds("export split/checkpoints/step-00000001 older").stdout.contains("step 1")
    );
    assert!(files(&sandbox.path("older")) != model);

    sandbox.succeeds("export split short --dtype bf16");
    let [exact, short] = ["newest", "short"].map(|name| {
        let folder = &sandbox.path(name);
        let weights = Weights::open(folder, &ModelConfig::open(folder).unwrap()).unwrap();
        weights.read("blocks.1.attention.qkv.weight", 0..48).unwrap()
    });
    for (exact, short) in exact.into_iter().zip(short) {
        assert!(short.to_bits() & 0xffff == 0 && (short - exact).abs() <= exact.abs() / 256.0);
    }

    sandbox.refuses("export split newest", &["newest", "other files"]);
    sandbox.succeeds("export newest converted --dtype bf16");
    let weights = |folder: &str| fs::read(sandbox.path(folder).join("model.safetensors")).unwrap();
    assert!(weights("converted") == weights("short"));
    fs::create_dir(sandbox.path("empty")).unwrap();
    sandbox.refuses("export empty out", &["empty", "no checkpoint"]);
    sandbox.refuses("export split out --adapter", &["[lora]"]);
    sandbox.refuses("export split out --base newest", &["all of its weights"]);
    sandbox.refuses("export absent out", &["absent"]);
}

#[test]
fn a_run_can_be_exported_while_it_saves_and_prunes() {
    let sandbox = project();
    let sets = "train.steps=1000000 checkpoint.every=1 checkpoint.keep=1";
    let mut running = sandbox.start(&train("run", sets));
    sandbox.wait_for_step("run", 3);
    for count in 0..10 {
        assert_eq!(sandbox.succeeds(&format!("export run out-{count}")).stderr, "");
    }
    running.child.kill().unwrap();
    running.ends(&[]);
}

#[test]
fn eval_takes_the_newest_checkpoint() {
    let sandbox = project();
    sandbox.succeeds(&train("run", "checkpoint.every=2 --stop-after=5"));
    let eval = "eval run.toml --set run.dir=run --json --set";
    let found = sandbox.succeeds(&format!("{eval} parallel.pipeline=2")).stdout;
    let found: Value = serde_json::from_str(&found).unwrap();
    assert_eq!(found["loss"], sandbox.record("run")[5]["validation_loss"]);
    sandbox.refuses(&format!("{eval} model.config.n_layer=1"), &["another shape"]);
}
