//! Checkpoints that hold only what is trained, and the base model that they need.

use std::fs;

use serde_json::Value;

use super::{copy, files, project, train};
use crate::sandbox::Sandbox;

pub(super) const LORA: &str = "model.from=base lora.rank=2 lora.alpha=5 lora.dropout=0.1";
const FROZEN: &str = "model.from=base model.freeze=['embedding','blocks.0.*']";

/// A project with two models of one shape, `base` and `other`.
pub(super) fn with_bases() -> Sandbox {
    let sandbox = project();
    for (name, steps) in [("base", 1), ("other", 2)] {
        sandbox.succeeds(&train("first", &format!("train.steps={steps}")));
        copy(&sandbox.path("first/model"), &sandbox.path(name));
    }
    sandbox
}

/// The JSON that `eval` prints, given the words of [`train`].
pub(super) fn evaluation(sandbox: &Sandbox, dir: &str, words: &str) -> Value {
    let command = train(dir, &format!("--json {words}")).replacen("train", "eval", 1);
    serde_json::from_str(&sandbox.succeeds(&command).stdout).unwrap()
}

#[test]
fn a_resume_has_the_bits_of_a_run_that_never_stopped() {
    let sandbox = with_bases();
    for (index, sets) in [
        LORA,
        FROZEN,
        "lora.rank=2 train.precision=bf16 parallel.tensor=2 parallel.data=2",
        // The first rank, which writes the manifest, trains nothing.
        "lora.rank=2 model.freeze=blocks.0.* parallel.pipeline=2 parallel.balance=[1,1]",
        "model.freeze=*.mlp.* train.precision=f16",
    ]
    .into_iter()
    .enumerate()
    {
        let [whole, parts] = ["whole", "parts"].map(|name| format!("{name}-{index}"));
        sandbox.succeeds(&train(&whole, sets));
        for stop in ["--stop-after=4", "--stop-after=9", ""] {
            sandbox.succeeds(&train(&parts, &format!("{sets} {stop}")));
        }
        sandbox.assert_same_run(&parts, &whole);
        assert!(sandbox.manifest(&whole, 15)["updates"].as_u64() > Some(5), "{sets}");
    }
}

#[test]
fn a_run_resumes_on_other_layouts() {
    let sandbox = with_bases();
    for (name, sets) in [("lora", LORA), ("frozen", FROZEN)] {
        sandbox.succeeds(&train(name, sets));
        let moving = format!("{name}-moving");
        for layout in [
            "parallel.tensor=2 parallel.data=2 --stop-after=3",
            "parallel.pipeline=3 parallel.balance=[0,2,0] --stop-after=7",
            "parallel.data=3 --stop-after=11",
            "parallel.tensor=2 parallel.sequence=true parallel.pipeline=2",
        ] {
            sandbox.succeeds(&train(&moving, &format!("{sets} {layout}")));
        }
        sandbox.assert_close_run(&moving, name);
    }
}

#[test]
fn a_checkpoint_holds_only_what_is_trained_and_the_summary_says_what_that_is() {
    let sandbox = with_bases();
    let log = sandbox.succeeds(&train("run", &format!("{LORA} lora.targets=c_attn"))).stderr;
    let values = 2 * 2 * (16 + 48);
    assert!(log.contains(&format!("Training LoRA adapters of {values} parameters on")), "{log}");
    assert!(log.contains("with rank 2 and alpha 5, for c_attn"), "{log}");
    let bytes = fs::read(sandbox.checkpoint("run", 15).join("rank-00000.safetensors")).unwrap();
    let header = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    assert_eq!(bytes.len(), 8 + header + 12 * values);
    let manifest = sandbox.manifest("run", 15);
    assert_eq!(manifest["version"], 2);
    assert_eq!(manifest["run"]["base"]["source"]["name"], "base");

    let log = sandbox.succeeds(&train("frozen", FROZEN)).stderr;
    assert!(log.contains("Training 3568 of 10960 parameters"), "{log}");
    assert!(log.contains("with embedding, blocks.0.* frozen"), "{log}");
}

#[test]
fn a_base_that_has_changed_or_gone_is_refused_and_one_that_has_moved_is_taken() {
    let sandbox = with_bases();
    for (name, sets) in [("lora", LORA), ("frozen", FROZEN)] {
        let (dir, resume) = (format!("{name}-stopped"), |more: &str| format!("{sets} {more}"));
        sandbox.succeeds(&train(name, sets));
        sandbox.succeeds(&train(&dir, &resume("--stop-after=4")));
        sandbox.succeeds(&format!("export {dir} {name}-before"));
        let before = files(&sandbox.path(&dir));
        let commands = [
            train(&dir, &resume("--accept-changes")),
            train(&dir, sets).replacen("train", "eval", 1),
            format!("export {dir} out"),
        ];
        fs::rename(sandbox.path("base"), sandbox.path("moved")).unwrap();
        for command in &commands {
            sandbox.refuses(command, &["base cannot be read", "model.from", "--base"]);
        }
        copy(&sandbox.path("other"), &sandbox.path("base"));
        for command in &commands {
            sandbox.refuses(command, &["base is another one", "tensors differ", "model.from"]);
        }
        assert!(files(&sandbox.path(&dir)) == before && !sandbox.path("out").exists());

        sandbox.succeeds(&format!("export {dir} {name}-after --base moved"));
        let model = |dir: &str| fs::read(sandbox.path(dir).join("model.safetensors")).unwrap();
        assert!(model(&format!("{name}-after")) == model(&format!("{name}-before")));
        sandbox.succeeds(&train(&dir, &resume("model.from=moved")));
        assert_eq!(sandbox.record(&dir), sandbox.record(name));
        assert!(model(&format!("{dir}/model")) == model(&format!("{name}/model")));
        fs::remove_dir_all(sandbox.path("base")).unwrap();
        fs::rename(sandbox.path("moved"), sandbox.path("base")).unwrap();
    }
}

#[test]
fn a_resume_that_would_train_something_else_is_refused() {
    let sandbox = with_bases();
    sandbox.succeeds(&train("run", &format!("{LORA} --stop-after=2")));
    for (set, line) in [
        ("lora.rank=3", "lora.rank: was 2, is 3"),
        ("lora.alpha=2", "lora.alpha: was 5.0, is 2.0"),
        ("lora.targets=c_fc", "lora.targets: was"),
        ("model.freeze=blocks.0.*", "model.freeze: was []"),
    ] {
        let command = train("run", &format!("{LORA} {set} --accept-changes"));
        sandbox.refuses(&command, &["trains something else", line]);
    }
    sandbox.refuses(&train("run", "model.from=base"), &["lora.rank: was 2, is not set"]);
    sandbox.refuses(&train("first", "lora.rank=2"), &["lora.rank: was not set, is 2"]);
    let changed = format!("{LORA} lora.dropout=0 lora.targets=['c_attn','c_proj','c_fc']");
    sandbox.refuses(&train("run", &changed), &["lora.dropout: was 0.1, is 0", "--accept-changes"]);
    sandbox.succeeds(&train("run", &format!("{changed} --accept-changes")));
}

#[test]
fn a_random_base_is_drawn_again_as_it_was() {
    let sandbox = project();
    sandbox.succeeds(&train("run", "lora.rank=2 --stop-after=5"));
    let loss = &sandbox.record("run").last().unwrap()["validation_loss"].clone();
    assert_eq!(&evaluation(&sandbox, "run", "lora.rank=2 run.seed=9")["loss"], loss);
    let wider = "lora.rank=2 model.config.initializer_range=0.2 --accept-changes";
    sandbox.refuses(&train("run", wider), &["random weights of seed 0", "[model.config]"]);

    sandbox.succeeds("export run merged");
    let merged = evaluation(&sandbox, "none", "model.from=merged")["loss"].as_f64().unwrap();
    assert!((merged - loss.as_f64().unwrap()).abs() < 1e-5, "{merged} against {loss}");
}

#[test]
fn a_base_with_fewer_layers_and_more_tokens_is_found_again() {
    let sandbox = with_bases();
    let sets = format!("{LORA} model.config.n_layer=1 model.config.vocab_size=260");
    let log = sandbox.succeeds(&train("whole", &sets)).stderr;
    assert!(log.contains("PEFT knows nothing of [model.config]"), "{log}");
    for stop in ["--stop-after=4", ""] {
        sandbox.succeeds(&train("parts", &format!("{sets} {stop}")));
    }
    sandbox.assert_same_run("parts", "whole");
    sandbox.succeeds("export whole/adapter merged");
    assert!(files(&sandbox.path("merged")) == files(&sandbox.path("whole/model")));
}

#[test]
fn bad_keys_are_refused_by_name() {
    let sandbox = project();
    for (sets, parts) in [
        ("lora.rank=0", &["lora.rank", "from 1 to 4096"][..]),
        ("lora.alpha=0", &["lora.alpha", "above 0"]),
        ("lora.dropout=1", &["lora.dropout", "below 1"]),
        ("lora.targets=[]", &["lora.targets", "is empty"]),
        ("lora.targets=3", &["lora.targets", "a list of strings"]),
        ("lora.targets=q_proj", &["\"q_proj\" names no matrix", "c_attn, c_fc or c_proj"]),
        ("lora.targets=lm_head", &["outside the blocks"]),
        ("lora.from=text.txt", &["lora.from", "this is a file"]),
        ("model.freeze=blocks.0", &["model.freeze", "matches no tensor", "blocks.N.mlp.up"]),
        ("model.freeze=head", &["tied to its embedding"]),
        ("model.freeze=*", &["nothing to train"]),
        ("model.freeze=blocks.* lora.rank=2", &["nothing to train"]),
    ] {
        sandbox.refuses(&train("run", sets), parts);
    }
}
