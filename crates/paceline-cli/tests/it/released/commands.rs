//! Each released command, with its flags, its exit codes and the keys of its JSON.

use std::fs;

use serde_json::{Value, json};

use super::{fixture, metrics, parse, read, tensors};
use crate::sandbox::Sandbox;

/// `found` must have each key of `example` with a value of the same type, at every depth. A list's
/// first element stands for all. Further keys are welcome.
#[track_caller]
fn assert_shape(found: &Value, example: &Value, path: &str) {
    match (found, example) {
        (Value::Object(_), Value::Object(keys)) => {
            for (key, example) in keys {
                assert_shape(&found[key], example, &format!("{path}.{key}"));
            }
        }
        (Value::Array(list), Value::Array(example)) if !list.is_empty() => {
            list.iter().for_each(|found| assert_shape(found, &example[0], &format!("{path}[]")));
        }
        (Value::Number(number), Value::Number(example)) if example.is_f64() || number.is_u64() => {}
        (Value::String(_), Value::String(_)) | (Value::Bool(_), Value::Bool(_)) => {}
        _ => panic!("{path} is {found}, and was like {example}"),
    }
}

#[test]
fn the_program_describes_itself_and_refuses_bad_input_with_2() {
    let sandbox = fixture("settings");
    for flag in ["--version", "-V"] {
        assert!(sandbox.succeeds(flag).stdout.starts_with("paceline "));
    }
    for command in ["", "train", "plan", "eval", "export", "generate", "tokenize", "doctor"] {
        for help in
            [format!("{command} --help"), format!("{command} -h"), format!("help {command}")]
        {
            assert!(sandbox.succeeds(&help).stdout.contains("Usage"));
        }
        sandbox.exits(2, &format!("{command} --no-such-flag"));
    }
    sandbox.succeeds("doctor");
    for arguments in [
        "train absent.toml",
        "train run.toml --set train.no_such_key=1",
        "plan run.toml --on no-such-card",
        "eval run.toml",
        "export absent out",
        "generate ./absent --prompt a",
        "tokenize absent.txt --tokenizer bytes --out tokens",
    ] {
        assert_eq!(sandbox.exits(2, arguments).stdout, "");
    }
}

#[test]
fn train_keeps_its_flags_and_its_files() {
    let sandbox = fixture("settings");
    let profile = sandbox.succeeds("train run.toml --stop-after 3 --profile").stdout;
    assert!(profile.contains("matmul"), "{profile}");
    assert_eq!(metrics(&sandbox, "runs/run").len(), 3);
    sandbox.exits(2, "train run.toml --set run.seed=1");
    sandbox.succeeds("train run.toml --set run.seed=1 --accept-changes");
    for file in [
        "report.html",
        "tensorboard",
        "checkpoints/step-00000004/manifest.json",
        "checkpoints/step-00000004/rank-00000.safetensors",
        "model/config.json",
        "model/generation_config.json",
        "model/model.safetensors",
        "model/tokenizer.json",
        "model/tokenizer_config.json",
    ] {
        assert!(sandbox.path("runs/run").join(file).exists(), "{file}");
    }
}

#[test]
fn metrics_and_eval_keep_their_keys() {
    let sandbox = fixture("settings");
    let sets = r#"--set data.validation=[{path="text.txt"},{path="rows.jsonl"}]
        --set train.steps=1 --set train.validation_samples=2 --set train.precision=f16"#;
    sandbox.succeeds(&format!("train run.toml {sets}"));
    let lines = metrics(&sandbox, "runs/run");
    let step = json!({
        "step": 1, "loss": 0.5, "grad_norm": 0.5, "learning_rate": 0.5, "tokens_per_second": 0.5,
        "peak_bytes": [1], "loss_scale": 0.5,
    });
    assert_shape(&lines[0], &step, "step");
    let by_source = json!({"text.txt": 0.5, "rows.jsonl": 0.5});
    let validation =
        json!({"step": 1, "validation_loss": 0.5, "validation_loss_by_source": by_source});
    assert_shape(&lines[1], &validation, "validation");

    let scores = parse(&sandbox.succeeds(&format!("eval run.toml --json {sets}")).stdout);
    assert_shape(&scores, &json!({"loss": 0.5, "perplexity": 0.5, "tokens": 1}), "eval");
    assert_eq!(scores["loss"], lines[1]["validation_loss"]);
    assert!(sandbox.succeeds(&format!("eval run.toml {sets}")).stdout.contains("perplexity"));
}

fn plan(sandbox: &Sandbox, flags: &str) -> Value {
    parse(&sandbox.succeeds(&format!("plan run.toml --json {flags}")).stdout)
}

#[test]
fn plan_keeps_its_keys() {
    let sandbox = fixture("settings");
    let example = json!({
        "device": "", "device_source": "", "peak_bytes": [1], "reserve_bytes": 1, "saving_bytes": 1,
        "needed_bytes": 1, "memory_bytes": 1, "fits": true, "checkpoint_bytes": 1,
        "step_seconds": 0.5, "tokens_per_second": 0.5, "idle_share": 0.5,
        "setting": {
            "train.micro_batch_size": 1, "parallel.pipeline": 1, "parallel.tensor": 1,
            "parallel.data": 1, "parallel.sequence": true, "parallel.schedule": "",
            "parallel.stages_per_rank": 1, "parallel.balance": [1], "recompute.blocks": 1,
            "recompute.norms": 1, "recompute.activations": 1, "recompute.micro_batches": "",
        },
        "ranks": [{
            "layers": [{"start": 1, "end": 1}], "weights_bytes": 1, "gradients_bytes": 1,
            "optimizer_bytes": 1, "activations_bytes": 1, "workspace_bytes": 1, "gaps_bytes": 1,
            "peak_bytes": 1,
        }],
    });
    assert_shape(&plan(&sandbox, ""), &example, "plan");
    let fit = plan(&sandbox, "--fit 2xH100");
    assert_shape(&fit, &example, "fit");
    assert_shape(&fit["alternatives"], &json!([example]), "alternatives");
    assert_eq!(fit, plan(&sandbox, "--fit 2 --on h100"));
}

#[test]
fn plan_keeps_its_flags_and_the_keys_of_a_profile() {
    let sandbox = fixture("settings");
    for card in ["H100", "H200", "A100"] {
        assert_eq!(plan(&sandbox, &format!("--on {card}"))["device"], card);
    }
    for memory in ["23.5", "23.5GiB"] {
        let plan = plan(&sandbox, &format!("--on H100 --memory {memory}"));
        assert_eq!(plan["memory_bytes"], 47_u64 << 29);
    }
    let too_large = "--memory 3 --set model.config.vocab_size=20000000";
    assert_eq!(plan(&sandbox, &format!("--on H100 {too_large}"))["fits"], false);
    sandbox.exits(2, &format!("plan run.toml --fit 1xH100 {too_large}"));
    sandbox.succeeds("plan run.toml --on H100 --timeline plan.svg");
    assert!(read(&sandbox, "plan.svg").contains("<svg"));

    let every_key = r#"
        name = "mine"
        source = "a guess"
        kind = "gpu"
        memory_gib = 20
        context_mib = 500
        memory_gb_per_second = 700
        launch_microseconds = 4
        f32_tflops = 30
        bf16_tflops = 200
        fp8_tflops = 0
        tile = 128
        tiles_per_wave = 100
        ramp = 64
        attention = [{ head_dim = 64, forward_tflops = 150, backward_tflops = 120 }]
        cards_per_node = 4
        link_gb_per_second = 20
        link_microseconds = 5
        network_gb_per_second = 10
        network_microseconds = 20
    "#;
    for profile in [every_key, "base = \"H100\"\nmemory_gib = 20"] {
        fs::write(sandbox.path("card.toml"), profile).unwrap();
        assert_eq!(plan(&sandbox, "--on card.toml")["memory_bytes"], 20_u64 << 30);
    }
}

#[test]
fn export_keeps_its_number_types() {
    let sandbox = fixture("tables");
    for (dir, flag, expected) in [
        ("a", "", "F32"),
        ("b", "--dtype f32", "F32"),
        ("c", "--dtype float32", "F32"),
        ("d", "--dtype bf16", "BF16"),
        ("e", "--dtype bfloat16", "BF16"),
        ("f", "--dtype f16", "F16"),
        ("g", "--dtype float16", "F16"),
    ] {
        sandbox.succeeds(&format!("export run/checkpoints/step-00000004 {dir} {flag}"));
        assert_eq!(tensors(&sandbox, dir)["transformer.wte.weight"]["dtype"], expected);
    }
    sandbox.exits(2, "export run a");
}

#[test]
fn generate_keeps_its_flags_and_their_defaults() {
    let sandbox = fixture("tables");
    let command = "generate finished/model --prompt -a";
    let generate = |flags: &str| sandbox.succeeds(&format!("{command} {flags}")).stdout;
    let text = generate("");
    assert!(text.starts_with("-a"), "{text}");
    assert_eq!(
        generate("--max-tokens 200 --temperature 0.8 --top-k 40 --seed 0 --device auto"),
        text
    );
    assert_eq!(generate("--device cpu"), text);
    for flags in ["--max-tokens 199", "--temperature 2", "--top-k 0", "--seed 1"] {
        assert_ne!(generate(flags), text, "{flags}");
    }
    assert_eq!(generate("--max-tokens 9 --temperature 0"), generate("--max-tokens 9 --top-k 1"));
    let refusal = sandbox.exits(2, &format!("{command} --device cuda")).stderr;
    assert!(!refusal.contains("invalid value"), "{refusal}");
}

#[test]
fn tokenize_keeps_its_flags_and_their_defaults() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("rows.jsonl"), r#"{"text": "a", "title": "b"}"#).unwrap();
    fs::write(sandbox.path("note.txt"), "c").unwrap();
    for (flags, ids) in [
        ("", [97_u16, 256, 99, 256]),
        ("--field title --end-of-document 7", [98, 7, 99, 7]),
        ("--end-of-document !", [97, 33, 99, 33]),
    ] {
        sandbox
            .succeeds(&format!("tokenize rows.jsonl note.txt --tokenizer bytes --out t {flags}"));
        let bytes = fs::read(sandbox.path("t.bin")).unwrap();
        assert_eq!(bytes, ids.map(u16::to_le_bytes).as_flattened(), "{flags}");
        assert!(fs::read(sandbox.path("t.idx")).unwrap().starts_with(b"MMIDIDX"));
    }
    sandbox.exits(1, "tokenize note.txt --tokenizer bytes --out note.txt/t");
}
