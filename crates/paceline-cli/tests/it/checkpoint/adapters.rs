//! PEFT's adapters, on their way out and in.

use std::fs;

use serde_json::{Value, json};

use super::fine_tuning::{LORA, evaluation, with_bases};
use super::{copy, files, train};
use crate::sandbox::Sandbox;

/// A project with a finished LoRA run in `run`, and in `peft` its adapter as PEFT would save it.
fn with_adapter() -> Sandbox {
    let sandbox = with_bases();
    sandbox.succeeds(&train("run", LORA));
    fs::create_dir(sandbox.path("peft")).unwrap();
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(sandbox.path("run/adapter").join(file), sandbox.path("peft").join(file)).unwrap();
    }
    sandbox
}

fn settings(sandbox: &Sandbox) -> Value {
    serde_json::from_slice(&fs::read(sandbox.path("run/adapter/adapter_config.json")).unwrap())
        .unwrap()
}

/// Gives `peft` the settings of the run's adapter, but for `changes`.
fn change(sandbox: &Sandbox, changes: &Value) {
    let mut settings = settings(sandbox);
    settings.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    fs::write(sandbox.path("peft/adapter_config.json"), settings.to_string()).unwrap();
}

const CONTINUING: &str = "model.from=base lora.from=peft";

#[test]
fn the_adapter_and_the_merged_model_have_the_loss_of_the_run() {
    let sandbox = with_adapter();
    let settings = settings(&sandbox);
    assert_eq!(settings["target_modules"], json!(["c_attn", "c_fc", "c_proj"]));
    assert_eq!([&settings["r"], &settings["lora_alpha"]], [2, 5]);
    assert_eq!(settings["fan_in_fan_out"], true);
    let trained = sandbox.record("run").last().unwrap()["validation_loss"].as_f64().unwrap();
    let loss = |sets| evaluation(&sandbox, "none", sets)["loss"].as_f64().unwrap();
    assert_eq!(loss("model.from=base lora.from=run/adapter"), trained);
    assert_eq!(loss(CONTINUING), trained);
    assert!((loss("model.from=run/model") - trained).abs() < 1e-5);
    assert!(loss("model.from=base") > trained + 0.1);

    // rsLoRA divides by the square root of the rank.
    change(&sandbox, &json!({"use_rslora": true, "lora_alpha": 2.5 * 2_f64.sqrt()}));
    assert_eq!(loss(CONTINUING), trained);
    change(&sandbox, &json!({"target_modules": r".*\.c_(attn|fc|proj)", "use_dora": false}));
    assert_eq!(loss(CONTINUING), trained);
}

#[test]
fn eval_scores_any_model_that_is_named_and_needs_nothing_of_the_run_files_own() {
    let sandbox = with_adapter();
    let named = |model: &str, sets: &str| {
        evaluation(&sandbox, "first", &format!("model.from=absent --model={model} {sets}"))
    };
    let loss = |model: &str, sets: &str| named(model, sets)["loss"].as_f64().unwrap();
    let trained = sandbox.record("run").last().unwrap()["validation_loss"].as_f64().unwrap();
    for model in ["run", "run/checkpoints/step-00000015", "run/adapter", "peft"] {
        assert_eq!(loss(model, ""), trained, "{model}");
    }
    for (model, sets) in [("run/model", ""), ("peft", "parallel.tensor=2 parallel.pipeline=2")] {
        assert!((loss(model, sets) - trained).abs() < 1e-5, "{model}");
    }
    assert_eq!(named("base", "")["loss"], evaluation(&sandbox, "none", "model.from=base")["loss"]);
    let [run, adapter] = ["run", "peft"].map(|model| named(model, ""));
    assert_eq!(json!([run["weights"], run["step"]]), json!(["checkpoint", 15]));
    assert_eq!(json!([adapter["weights"], adapter["model"]]), json!(["model", "peft"]));
    sandbox.refuses("eval run.toml --model absent", &["absent is not a folder"]);
    sandbox.refuses("eval run.toml --model run --set data.sequence_length=17", &["16 positions"]);
}

#[test]
fn generate_gives_the_merged_models_text_from_any_form() {
    let sandbox = with_adapter();
    let text = |model: &str| {
        sandbox
            .succeeds(&format!("generate {model} --prompt 12 --max-tokens 12 --temperature 0"))
            .stdout
    };
    let merged = text("run/model");
    assert_ne!(text("base"), merged);
    for model in ["run", "run/checkpoints/step-00000015", "run/adapter", "peft"] {
        assert_eq!(text(model), merged, "{model}");
    }
}

#[test]
fn an_export_has_both_whatever_it_is_made_from() {
    let sandbox = with_adapter();
    let [model, adapter] = ["run/model", "run/adapter"].map(|it| files(&sandbox.path(it)));
    sandbox.succeeds("export run both");
    assert!(files(&sandbox.path("both/adapter")) == adapter);
    fs::remove_dir_all(sandbox.path("both/adapter")).unwrap();
    assert!(files(&sandbox.path("both")) == model);
    sandbox.succeeds("export run/adapter from-ours");
    assert!(files(&sandbox.path("from-ours")) == model);
    sandbox.succeeds("export peft from-theirs");
    assert!(files(&sandbox.path("from-theirs")) == model);

    fs::rename(sandbox.path("base"), sandbox.path("moved")).unwrap();
    sandbox.succeeds("export run alone --adapter");
    assert!(files(&sandbox.path("alone")) == adapter);
    sandbox.refuses("export peft out", &["base model is missing", "base_model_name_or_path"]);
    sandbox.succeeds("export peft found --base moved");
    assert!(files(&sandbox.path("found")) == model);
}

#[test]
fn a_run_that_continues_an_adapter_resumes_without_it() {
    let sandbox = with_adapter();
    let sets = format!("{CONTINUING} lora.rank=2 lora.targets=all");
    sandbox.succeeds(&train("whole", &sets));
    sandbox.succeeds(&train("parts", &format!("{sets} --stop-after=3")));
    fs::remove_dir_all(sandbox.path("peft")).unwrap();
    sandbox.succeeds(&train("parts", &sets));
    sandbox.assert_same_run("parts", "whole");
    assert!(files(&sandbox.path("parts/adapter")) == files(&sandbox.path("whole/adapter")));
}

#[test]
fn an_adapter_that_computes_anything_else_is_refused_by_name() {
    let sandbox = with_adapter();
    for changes in [
        json!({"peft_type": "IA3"}),
        json!({"task_type": "SEQ_CLS"}),
        json!({"use_dora": true}),
        json!({"bias": "all"}),
        json!({"lora_bias": true}),
        json!({"modules_to_save": ["lm_head"]}),
        json!({"rank_pattern": {"c_fc": 4}}),
        json!({"alpha_pattern": {"c_fc": 4}}),
        json!({"init_lora_weights": "pissa"}),
        json!({"layer_replication": [[0, 2], [1, 2]]}),
        json!({"trainable_token_indices": [3]}),
        json!({"target_modules": ["c_attn", "c_fc", "c_proj", "lm_head"]}),
        json!({"target_modules": "("}),
        json!({"target_modules": null}),
        json!({"r": 0}),
        json!({"an_option_of_a_later_release": 1}),
    ] {
        change(&sandbox, &changes);
        let key = changes.as_object().unwrap().keys().next().unwrap();
        let part = format!("adapter_config.json: {key}: ");
        sandbox.refuses(&train("new", CONTINUING), &[&part]);
        sandbox.refuses("export peft out", &[&part]);
    }
    change(&sandbox, &json!({}));
    for set in ["lora.rank=3", "lora.alpha=2", "lora.targets=c_fc", "model.freeze=blocks.0.*"] {
        let key = set.split_once('=').unwrap().0;
        sandbox.refuses(&train("new", &format!("{CONTINUING} {set}")), &[key, "lora.from"]);
    }
    let weights = sandbox.path("peft/adapter_model.safetensors");
    fs::rename(&weights, weights.with_extension("bin")).unwrap();
    sandbox.refuses(&train("new", CONTINUING), &["adapter_model.bin", "pickle"]);
}

#[test]
fn an_adapter_for_another_model_is_refused() {
    let sandbox = with_adapter();
    let another = "the adapter is for another model";
    for (sets, part) in [
        ("model.from=other lora.from=run/adapter", "tensors differ"),
        ("model.from=other lora.from=peft", "tensors differ"),
        ("lora.from=run/adapter", "random weights"),
        ("lora.from=peft model.config.n_embd=8", "should be [2, 8]"),
        ("lora.from=peft model.config.n_layer=3", "h.2.attn.c_attn.lora_A.weight is missing"),
    ] {
        sandbox.refuses(&train("new", sets), &[another, part]);
    }
    for (changes, part) in [
        (json!({"target_modules": ["q_proj"]}), "names no matrix"),
        (json!({"target_modules": ["c_attn"]}), "has no place for"),
        (json!({"r": 4}), "should be [4, 16]"),
    ] {
        change(&sandbox, &changes);
        sandbox.refuses(&train("new", CONTINUING), &[another, part]);
    }
    sandbox.refuses("export run/adapter out --base other", &["other is another one"]);

    change(&sandbox, &json!({"base_model_name_or_path": "someone/something"}));
    let log = sandbox.succeeds(&train("new", CONTINUING)).stderr;
    assert!(log.contains("warning: the adapter in peft was trained on someone/something"), "{log}");
    copy(&sandbox.path("base"), &sandbox.path("copy"));
    let log = sandbox.succeeds(&train("newer", "model.from=copy lora.from=run/adapter")).stderr;
    assert!(!log.contains("warning: the adapter"), "{log}");
}

#[test]
fn a_run_replaces_its_own_adapter_and_no_other() {
    let sandbox = with_adapter();
    copy(&sandbox.path("peft"), &sandbox.path("foreign/adapter"));
    sandbox.refuses(&train("foreign", LORA), &["foreign/adapter", "other files"]);
    copy(&sandbox.path("run/adapter"), &sandbox.path("earlier/adapter"));
    sandbox.refuses(&train("earlier", LORA), &["earlier/adapter", "no checkpoint"]);

    let adapter = files(&sandbox.path("run/adapter"));
    fs::remove_dir_all(sandbox.path("run/adapter")).unwrap();
    sandbox.succeeds(&train("run", LORA));
    assert!(files(&sandbox.path("run/adapter")) == adapter);
    fs::write(sandbox.path("run/adapter/README.md"), "mine").unwrap();
    sandbox.succeeds(&train("run", &format!("{LORA} train.steps=16")));
    let further = files(&sandbox.path("run/adapter"));
    assert!(
        further.len() == adapter.len() + 1
            && further.iter().any(|(name, it)| adapter.get(name).is_some_and(|old| old != it))
    );
}
