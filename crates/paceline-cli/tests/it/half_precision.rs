//! LoRA and DPO in bf16 and FP8: they learn, reach the planned peak, and resume to the bit.

use std::fs;

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

/// On Hopper these shapes take our own attention and products. Runs stop before their last step, so
/// that none exports a model.
const RUN_FILE: &str = r#"
[run]
device = "cuda"

[model.config]
model_type = "llama"
vocab_size = 257
hidden_size = 512
intermediate_size = 2048
num_hidden_layers = 2
num_attention_heads = 8
num_key_value_heads = 4

[data]
tokenizer = "bytes"
sequence_length = 1024
validation_share = 0.05

[train]
steps = 7
batch_size = 4
micro_batch_size = 2
validate_every = 2
validation_samples = 1

[optimizer]
learning_rate = 1e-3
decay = "constant"
"#;

const SMALL: &str = "run.device=cpu model.config.hidden_size=32 model.config.intermediate_size=64 \
                     model.config.initializer_range=0.1 data.sequence_length=64";

const CASES: [&str; 3] = [
    "data.train=completions.jsonl lora.rank=16 lora.dropout=0.05",
    "data.train=pairs.jsonl lora.rank=16",
    "data.train=pairs.jsonl optimizer.learning_rate=1e-4",
];

fn write_files(sandbox: &Sandbox) {
    let rows = |row: &dyn Fn(String, usize) -> Value| -> String {
        let sums = (0..1500).map(|at| [at * 7 % 97, at * 13 % 89]);
        sums.map(|[a, b]| format!("{}\n", row(format!("{a} plus {b}?"), a + b))).collect()
    };
    let completion =
        |prompt, sum| json!({ "prompt": prompt, "completion": format!(" It is {sum}.") });
    let pair = |prompt, sum| json!({ "prompt": prompt, "chosen": format!(" It is {sum}."), "rejected": " Who knows?" });
    fs::write(sandbox.path("completions.jsonl"), rows(&completion)).unwrap();
    fs::write(sandbox.path("pairs.jsonl"), rows(&pair)).unwrap();
    fs::write(sandbox.path("run.toml"), RUN_FILE).unwrap();
}

fn command(verb: &str, sets: &str) -> String {
    let sets: String = sets.split_whitespace().map(|set| format!(" --set {set}")).collect();
    format!("{verb} run.toml{sets}")
}

/// Trains in `dir` up to each of `stops`, and returns the loss, norm and peak of each step.
fn steps(sandbox: &Sandbox, dir: &str, sets: &str, stops: &[u64]) -> Vec<[Value; 3]> {
    for stop in stops {
        sandbox.succeeds(&command(
            &format!("train --stop-after {stop}"),
            &format!("run.dir={dir} {sets}"),
        ));
    }
    let text = fs::read_to_string(sandbox.path(dir).join("metrics.jsonl")).unwrap();
    fs::remove_dir_all(sandbox.path(dir)).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let steps = lines.filter(|line| line.get("loss").is_some());
    steps.map(|line| ["loss", "grad_norm", "peak_bytes"].map(|key| line[key].clone())).collect()
}

fn fine_tunes(sandbox: &Sandbox, common: &str) {
    write_files(sandbox);
    for case in CASES {
        let sets = &format!("{common} {case}");
        let plan = sandbox.succeeds(&command("plan --json", sets)).stdout;
        let planned = &serde_json::from_str::<Value>(&plan).unwrap()["peak_bytes"];
        let fast = steps(sandbox, "fast", sets, &[6]);
        eprintln!("{sets}: planned {planned}, and {}", json!(fast));
        assert!(fast.len() == 6 && fast.iter().all(|[.., peak]| peak == planned), "{sets}");
        assert!(fast[5][0].as_f64().unwrap() < fast[0][0].as_f64().unwrap() - 0.01, "{sets}");

        let sets = &format!("{sets} run.deterministic=true");
        assert_eq!(
            steps(sandbox, "parts", sets, &[2, 4]),
            steps(sandbox, "whole", sets, &[4]),
            "{sets}"
        );
    }
}

#[test]
fn on_a_cpu() {
    for precision in ["bf16", "fp8"] {
        fine_tunes(&Sandbox::new(), &format!("{SMALL} train.precision={precision}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn in_bf16_on_a_gpu() {
    fine_tunes(&Sandbox::with_gpus(), "train.precision=bf16");
}

#[test]
#[ignore = "needs a GPU"]
fn in_fp8_on_a_gpu() {
    fine_tunes(&Sandbox::with_gpus(), "train.precision=fp8");
}
