//! Runs with `[memory]` or sharded weights: their bits, their peaks, and resumes between them.

use serde_json::Value;

use super::{files, furnished, project, train};
use crate::sandbox::Sandbox;

const ALL: &str = "memory.offload=['optimizer','gradients','weights','activations']";

/// On Hopper these shapes take our own kernels, and the embedding's update has several pieces.
const ON_A_GPU: &str = "run.device=cuda model.config.model_type=llama model.config.hidden_size=512 \
    model.config.intermediate_size=2048 model.config.num_hidden_layers=3 model.config.vocab_size=20000 \
    model.config.num_attention_heads=8 model.config.initializer_range=0.02 data.sequence_length=256 \
    optimizer.learning_rate=1e-3 train.steps=9 recompute.blocks=2";

impl Sandbox {
    fn plan(&self, sets: &str) -> Value {
        let arguments = train("unused", &format!("{sets} --json")).replacen("train", "plan", 1);
        serde_json::from_str(&self.succeeds(&arguments).stdout).unwrap()
    }

    /// `sets` with a limit that leaves no room for what they offload.
    fn tight(&self, sets: &str) -> String {
        let least = self.plan(&format!("{sets} memory.limit_gib=1e-6"))["needed_bytes"].as_f64();
        format!("{sets} memory.limit_gib={}", (least.unwrap() + 1.0) / f64::from(1 << 30))
    }

    /// The run's record without its peaks, and the tensors of its newest checkpoint.
    fn results(&self, dir: &str) -> (Vec<Value>, Vec<Vec<u8>>) {
        let mut record = self.record(dir);
        record.iter_mut().for_each(|line| line["peak_bytes"] = Value::Null);
        let mut saved = files(&self.checkpoint(dir, self.saved_steps(dir).pop().unwrap()));
        saved.retain(|name, _| name.extension().is_some_and(|it| it == "safetensors"));
        assert!(!saved.is_empty());
        (record, saved.into_values().collect())
    }

    /// A run that offloads each of `choices` for one step must have the bits of one that offloads
    /// nothing, and each step the peak that is planned.
    fn assert_offloading_changes_no_bit(&self, common: &str, choices: &[&str]) {
        let (last, mut peaks) = (choices.len(), Vec::new());
        self.succeeds(&train("plain", &format!("{common} --stop-after={last}")));
        for (step, choice) in (1..).zip(choices) {
            let sets = self.tight(&format!("{common} {choice}"));
            self.succeeds(&train("moved", &format!("{sets} --stop-after={step}")));
            let plan = self.plan(&sets);
            assert!(plan["ranks"][0]["offloaded_bytes"].as_u64() > Some(0), "{sets}");
            peaks.push(plan["peak_bytes"].clone());
        }
        let record = self.record("moved").into_iter();
        assert_eq!(
            record.filter_map(|line| line.get("peak_bytes").cloned()).collect::<Vec<_>>(),
            peaks
        );
        let (moved, plain) = (self.results("moved"), self.results("plain"));
        assert_eq!(moved.0, plain.0, "{common}");
        assert!(moved.1 == plain.1, "{common}");
    }
}

const CHOICES: [&str; 6] = [
    "memory.offload=['optimizer']",
    ALL,
    "memory.offload=['gradients','weights']",
    "memory.offload=['gradients']",
    "memory.offload=['weights']",
    "memory.offload=['activations']",
];

#[test]
fn a_resume_may_offload_anything_and_keeps_its_bits() {
    for common in
        ["", "memory.state=compact parallel.data=2", "parallel.data=3 parallel.shard=weights"]
    {
        project().assert_offloading_changes_no_bit(common, &CHOICES);
    }
}

fn on_a_gpu(sets: &str, choices: &[&str]) {
    let sandbox = furnished(Sandbox::with_gpus());
    let text = std::fs::read_to_string(sandbox.path("run.toml")).unwrap();
    let kept: Vec<_> = text.lines().filter(|line| !line.starts_with("n_")).collect();
    std::fs::write(sandbox.path("run.toml"), kept.join("\n")).unwrap();
    let words: String = (0..2000).map(|number| format!("{number} {} ", number * number)).collect();
    std::fs::write(sandbox.path("text.txt"), words).unwrap();
    sandbox.assert_offloading_changes_no_bit(&format!("{ON_A_GPU} {sets}"), choices);
}

#[test]
#[ignore = "needs a GPU"]
fn so_may_one_on_a_gpu() {
    on_a_gpu("", &CHOICES);
}

#[test]
#[ignore = "needs a GPU"]
fn so_may_one_with_compact_state_in_fp8_on_a_gpu() {
    on_a_gpu("memory.state=compact train.precision=fp8", &[ALL, ALL]);
}

#[test]
#[ignore = "needs a GPU"]
fn so_may_one_with_nf4_on_a_gpu() {
    on_a_gpu("lora.rank=16 memory.frozen_weights=nf4", &[ALL, ALL]);
}

#[test]
#[ignore = "needs a GPU"]
fn so_may_one_with_sharded_weights_on_a_gpu() {
    on_a_gpu("run.gpus=[0,0] parallel.data=2 parallel.shard=weights", &[ALL, ALL]);
}

#[test]
fn sharded_weights_resume_from_any_layout_and_to_any() {
    let sandbox = project();
    sandbox.succeeds(&train("whole", ""));
    sandbox.succeeds(&train("parts", "--stop-after=4"));
    sandbox.succeeds(&train(
        "parts",
        "--stop-after=9 parallel.data=3 parallel.shard=weights parallel.tensor=2",
    ));
    sandbox.succeeds(&train("parts", "parallel.pipeline=2"));
    sandbox.assert_close_run("parts", "whole");
}

#[test]
fn compact_state_resumes_exactly_and_as_f32() {
    let (sandbox, compact) = (project(), "train.precision=bf16 memory.state=compact");
    sandbox.succeeds(&train("whole", compact));
    sandbox.succeeds(&train("parts", &format!("{compact} --stop-after=6")));
    super::copy(&sandbox.path("parts"), &sandbox.path("widened"));
    sandbox.succeeds(&train("parts", compact));
    sandbox.assert_same_run("parts", "whole");

    sandbox.succeeds(&train("widened", "train.precision=bf16"));
    let last = |dir| sandbox.record(dir).pop().unwrap()["validation_loss"].as_f64().unwrap();
    assert!(
        last("widened") != last("whole") && (last("widened") / last("whole") - 1.0).abs() < 5e-3
    );
}

#[test]
fn quantized_weights_are_a_part_of_what_a_run_learns() {
    let (sandbox, nf4) = (project(), "lora.rank=2 memory.frozen_weights=nf4");
    sandbox.succeeds(&train("whole", nf4));
    sandbox.succeeds(&train("parts", &format!("{nf4} --stop-after=6")));
    sandbox.refuses(&train("parts", "lora.rank=2"), &["memory.frozen_weights: was \"nf4\""]);
    sandbox.succeeds(&train("parts", nf4));
    sandbox.assert_same_run("parts", "whole");
}

#[test]
fn settings_that_cannot_work_are_refused_by_name() {
    let sandbox = project();
    for (sets, parts) in [
        ("memory.state=compact train.precision=f16", ["memory.state", "bf16"]),
        ("memory.state=compact optimizer.name=sgd", ["memory.state", "adamw"]),
        ("memory.frozen_weights=nf4", ["memory.frozen_weights", "[lora]"]),
        ("memory.offload=['moments']", ["moments", "optimizer"]),
        ("memory.limit_gib=0", ["memory.limit_gib", "above 0"]),
        ("parallel.shard=all", ["parallel.shard", "weights"]),
    ] {
        sandbox.refuses(&train("run", sets), &parts);
    }
}

#[test]
fn a_run_beyond_its_limit_is_told_to_offload_and_that_fits() {
    let (sandbox, wide) = (project(), "model.config.n_embd=128 train.steps=2");
    let limit = sandbox.plan(wide)["needed_bytes"].as_f64().unwrap() / 2.0;
    let limited = format!("{wide} memory.limit_gib={}", limit / f64::from(1 << 30));
    let refusal = sandbox.exits(2, &train("run", &limited)).stderr;
    assert!(
        refusal.contains("memory.limit_gib allows") && refusal.contains("memory.offload"),
        "{refusal}"
    );
    let changes = refusal.split_once("that fits: ").unwrap().1.replace(' ', "").replace(';', " ");
    sandbox.succeeds(&train("run", &format!("{limited} {changes}")));
    assert!(sandbox.record("run")[0]["peak_bytes"][0].as_f64().unwrap() <= limit);
}
