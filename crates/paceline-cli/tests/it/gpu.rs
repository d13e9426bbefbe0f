//! A whole run as a GPU takes it by default: in bf16, not deterministic, on the fast kernels.

use std::fs;

use serde_json::Value;

use crate::sandbox::{Sandbox, Streams};

/// On Hopper these shapes take our own attention and gated products, in both passes. The learning
/// rate is low, since at ten times as much the training itself amplifies differences in rounding.
const RUN_FILE: &str = r#"
[run]
device = "cuda"
save = false

[model.config]
model_type = "llama"
vocab_size = 257
hidden_size = 512
intermediate_size = 2048
num_hidden_layers = 2
num_attention_heads = 8
num_key_value_heads = 4

[data]
train = "text.txt"
tokenizer = "bytes"
sequence_length = 1024

[train]
steps = 30
batch_size = 16
micro_batch_size = 8

[optimizer]
learning_rate = 3e-5
"#;

/// Each step's loss and gradient norm, and what the run wrote.
fn curve(sandbox: &Sandbox, name: &str, options: &str) -> (Vec<[f64; 2]>, Streams) {
    let streams = sandbox.succeeds(&format!("train run.toml --set run.dir={name} {options}"));
    let text = fs::read_to_string(sandbox.path(name).join("metrics.jsonl")).unwrap();
    let step = |line| {
        let line: Value = serde_json::from_str(line).unwrap();
        ["loss", "grad_norm"].map(|key| line[key].as_f64().unwrap())
    };
    (text.lines().map(step).collect(), streams)
}

/// The reference shares none of the fast kernels: `f32` takes the general attention, and SwiGLU apart
/// from its products. Other tests hold that mode against transformers.
#[test]
#[ignore = "needs a GPU"]
fn the_default_bf16_mode_follows_the_same_run_in_f32() {
    let sandbox = Sandbox::with_gpus();
    let sums = (0..40_000).map(|at| [at * 7 % 97, at * 13 % 89]);
    let text: String = sums.map(|[a, b]| format!("{a} plus {b} is {}. ", a + b)).collect();
    fs::write(sandbox.path("text.txt"), text).unwrap();
    fs::write(sandbox.path("run.toml"), RUN_FILE).unwrap();

    let (fast, Streams { stdout: profile, stderr: log }) = curve(&sandbox, "fast", "--profile");
    assert!(profile.contains("gated_matmul bf16"), "{profile}");
    assert!(!log.contains("general kernel"), "{log}");
    let (exact, _) =
        curve(&sandbox, "exact", "--set train.precision=f32 --set run.deterministic=true");
    eprintln!("bf16: {fast:.4?}\nf32: {exact:.4?}");
    assert_eq!([fast.len(), exact.len()], [30; 2]);
    assert!(exact[29][0] < 0.6 * exact[0][0], "it must learn, for the comparison to mean anything");
    assert_ne!(fast, exact);

    // About five times what bf16 costs this model on the CPU.
    for (step, (fast, exact)) in fast.iter().zip(&exact).enumerate() {
        let [loss, norm] = [0, 1].map(|at| (fast[at] / exact[at] - 1.0).abs());
        assert!(loss < 3e-3 && norm < 2e-2, "step {}: {fast:?}, not {exact:?}", step + 1);
    }
}
