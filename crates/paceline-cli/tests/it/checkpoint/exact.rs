//! A resume changes no bit, and another layout changes only the rounding.

use super::{copy, furnished, project, train};
use crate::sandbox::Sandbox;

fn assert_three_fives_are_fifteen(sandbox: &Sandbox, sets: &str) {
    sandbox.succeeds(&train("whole", sets));
    for stop in [5, 10] {
        sandbox.succeeds(&train("parts", &format!("{sets} --stop-after={stop}")));
        assert_eq!(sandbox.saved_steps("parts").pop(), Some(stop));
        assert!(!sandbox.path("parts/model").exists());
    }
    assert!(sandbox.succeeds(&train("parts", sets)).stderr.contains("Resuming from parts/"));
    sandbox.assert_same_run("parts", "whole");
    let record = sandbox.record("parts");
    let steps = record.iter().filter(|line| line.get("loss").is_some());
    assert!(steps.map(|line| line["step"].as_u64().unwrap()).eq(1..=15), "{record:?}");
    assert_eq!(record.len(), 15 + 3);
}

/// With steps that overflow, so that the loss scale and the count of updates have to be restored.
fn assert_so_in_f16(sandbox: &Sandbox, sets: &str) {
    assert_three_fives_are_fifteen(sandbox, &format!("{sets} train.precision=f16"));
    let manifest = sandbox.manifest("parts", 10);
    assert!((1..10).contains(&manifest["updates"].as_u64().unwrap()), "{manifest:#}");
    assert!(manifest["loss_scale"]["scale"].as_f64().unwrap() < 65536.0);
}

#[test]
fn five_and_five_and_five_steps_are_fifteen() {
    for sets in
        ["train.precision=f32", "train.precision=bf16", "train.precision=fp8", "optimizer.name=sgd"]
    {
        assert_three_fives_are_fifteen(&project(), sets);
    }
    assert_so_in_f16(&project(), "model.config.initializer_range=1.5");
}

#[test]
fn so_they_are_on_every_axis_at_once() {
    let layout = "parallel.tensor=2 parallel.pipeline=2 parallel.data=3 parallel.sequence=true";
    assert_three_fives_are_fifteen(&project(), &format!("{layout} train.precision=bf16"));
}

#[test]
fn another_schedule_and_depth_change_no_bit() {
    let sandbox = project();
    sandbox.succeeds(&train("whole", "model.config.n_layer=4"));
    for sets in [
        "parallel.pipeline=2 parallel.schedule=zb-v --stop-after=4",
        "parallel.pipeline=3 recompute.blocks=all --stop-after=9",
        "",
    ] {
        sandbox.succeeds(&train("parts", &format!("model.config.n_layer=4 {sets}")));
    }
    let last = |dir| super::files(&sandbox.checkpoint(dir, 15));
    assert!(last("parts") == last("whole"));
}

#[test]
fn another_layout_takes_the_same_samples_and_follows_the_same_curve() {
    let sandbox = project();
    sandbox.succeeds(&train("whole", ""));
    sandbox.succeeds(&train("split", "parallel.tensor=2 parallel.pipeline=2 --stop-after=5"));
    for (dir, sets) in [("three", "parallel.data=3"), ("one", "train.micro_batch_size=3")] {
        copy(&sandbox.path("split"), &sandbox.path(dir));
        sandbox.succeeds(&train(dir, sets));
        sandbox.assert_close_run(dir, "whole");
        assert_eq!(
            sandbox.manifest(dir, 15)["position"],
            sandbox.manifest("whole", 15)["position"]
        );
    }
}

#[test]
fn saving_changes_no_bit_and_takes_no_memory_of_the_device() {
    let sandbox = project();
    sandbox.succeeds(&train("never", "run.save=false"));
    let log = sandbox.succeeds(&train("always", "checkpoint.every=1")).stderr;
    assert_eq!(log.matches("held training up for").count(), 15, "{log}");
    assert_eq!(sandbox.record("always"), sandbox.record("never"));
}

/// Wide enough for the libraries' fast paths.
const ON_A_GPU: &str = "run.device=cuda model.config.n_embd=128";

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_in_f32() {
    let sets = format!("{ON_A_GPU} train.precision=f32");
    assert_three_fives_are_fifteen(&furnished(Sandbox::with_gpus()), &sets);
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_in_f16() {
    let sets = format!("{ON_A_GPU} model.config.initializer_range=1.0");
    assert_so_in_f16(&furnished(Sandbox::with_gpus()), &sets);
}

/// Without attention dropout, which takes attention to cuDNN.
#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu_in_fp8() {
    let sets = format!("{ON_A_GPU} train.precision=fp8 model.config.attn_pdrop=0");
    assert_three_fives_are_fifteen(&furnished(Sandbox::with_gpus()), &sets);
}

#[test]
#[ignore = "needs a GPU"]
fn a_run_moves_between_a_gpu_and_the_cpu() {
    let sandbox = furnished(Sandbox::with_gpus());
    sandbox.succeeds(&train("whole", "train.precision=f32"));
    for sets in ["--stop-after=5", "run.device=cuda --stop-after=10", ""] {
        sandbox.succeeds(&train("parts", &format!("train.precision=f32 {sets}")));
    }
    sandbox.assert_close_run("parts", "whole");
}

#[test]
fn muon_on_shifted_epochs_resumes_with_the_same_bits_and_on_another_layout() {
    let sandbox = project();
    let sets = "optimizer.name=muon data.shift=true parallel.data=2";
    sandbox.succeeds(&train("whole", sets));
    sandbox.succeeds(&train("run", &format!("{sets} --stop-after=6")));
    sandbox.succeeds(&train("run", sets));
    sandbox.assert_same_run("run", "whole");
    let plan = sandbox.succeeds("plan run.toml --set optimizer.name=muon --on H100 --json").stdout;
    let plan: serde_json::Value = serde_json::from_str(&plan).unwrap();
    // Two values for each weight of the blocks' matrices, and three for each other one.
    let parameters = plan["parameters"].as_u64().unwrap();
    assert_eq!(plan["checkpoint_bytes"], 4 * (3 * parameters - 2 * 12 * 16 * 16));
    sandbox.succeeds(&train(
        "run",
        "optimizer.name=muon data.shift=true parallel.tensor=2 train.steps=16",
    ));
    sandbox.refuses(&train("run", "train.steps=17"), &["optimizer.name", "data.shift: was true"]);
    sandbox.succeeds(&train("run", "train.steps=17 --accept-changes"));
    assert_eq!(sandbox.manifest("run", 17)["updates"], 1);
}
