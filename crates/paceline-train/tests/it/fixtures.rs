//! The small models that `tools/make_fixtures.py` made, and what transformers computed for them.

use std::fs;
use std::path::{Path, PathBuf};

use paceline::{Device, Mesh};
use paceline_train::run_file::{DeviceChoice, Run};
use paceline_train::trainer::{Options, Report, Training};
use serde::Deserialize;

pub const MODELS: [&str; 21] = [
    "llama-tied",
    "llama-biased",
    "gpt2",
    "qwen2",
    "qwen3",
    "mistral",
    "smollm3",
    "phi3-long",
    "phi3-short",
    "olmo2",
    "olmo3",
    "granite",
    "gemma3-text",
    "gemma3",
    "qwen3_5-text",
    "qwen3_5",
    "qwen3_moe",
    "olmoe",
    "mixtral",
    "granitemoe",
    "qwen3_5_moe",
];

/// Settings that turn a small Llama, with four heads of 6, into each of the later families.
pub const FAMILIES: [&str; 7] = [
    "model_type=smollm3 no_rope_layer_interval=2 rope_scaling={rope_type='yarn',factor=4}",
    "model_type=phi3 partial_rotary_factor=0.7 resid_pdrop=0.1 original_max_position_embeddings=4 \
     rope_scaling={type='longrope',short_factor=[1,2],long_factor=[3,5]}",
    "model_type=olmo2 attention_bias=true",
    "model_type=olmo3 sliding_window=3 num_key_value_heads=4",
    "model_type=granite embedding_multiplier=3 residual_multiplier=0.4 logits_scaling=2",
    "model_type=gemma3_text sliding_window=3 sliding_window_pattern=2 query_pre_attn_scalar=5",
    "model_type=qwen3_5_text partial_rotary_factor=0.7 full_attention_interval=3 rms_norm_eps=1e-2 \
     linear_num_key_heads=4 linear_num_value_heads=8 linear_key_head_dim=5 linear_value_head_dim=3",
];

/// The same for families with experts: with dense layers among them, and with a shared one.
pub const EXPERT_FAMILIES: [&str; 3] = [
    "model_type=qwen3_moe num_experts=12 num_experts_per_tok=3 moe_intermediate_size=10 mlp_only_layers=[1]",
    "model_type=mixtral num_local_experts=6 num_experts_per_tok=4",
    "model_type=qwen3_5_moe_text num_experts=6 num_experts_per_tok=2 moe_intermediate_size=7 \
     shared_expert_intermediate_size=9 partial_rotary_factor=0.7 full_attention_interval=1",
];

/// The `--set` arguments of one of those, in turn, with a balancing loss that matters.
pub fn expert_family(turn: u64) -> Vec<String> {
    let keys = EXPERT_FAMILIES[turn as usize % EXPERT_FAMILIES.len()].split_whitespace();
    keys.chain(["router_aux_loss_coef=0.5"]).map(|key| format!("model.config.{key}")).collect()
}

/// A run file's `text` for such a family, of which one has no key for a dense MLP's width.
pub fn without_dense_width(text: &str, sets: &[String]) -> String {
    let lacks_it = sets.iter().any(|set| set.contains("qwen3_5_moe"));
    let lines = text.lines().filter(|line| !(lacks_it && line.starts_with("intermediate_size")));
    lines.collect::<Vec<_>>().join("\n")
}

/// The `--set` arguments of one of the [`FAMILIES`], in turn.
pub fn family(turn: u64) -> Vec<String> {
    let keys = FAMILIES[turn as usize % FAMILIES.len()].split_whitespace();
    keys.map(|key| format!("model.config.{key}")).collect()
}

#[derive(Deserialize)]
pub struct Expected {
    pub parameters: usize,
    pub inverse_frequencies: Vec<f32>,
    /// The steps of `run.toml`.
    pub steps: Vec<Step>,
    /// After those steps, over all samples.
    pub trained_loss: f64,
    pub prompt: Vec<u32>,
    /// `[prompt, vocabulary]`, after those steps.
    pub trained_logits: Vec<f32>,
}

#[derive(Deserialize)]
pub struct Step {
    pub loss: f64,
    pub grad_norm: f64,
    pub learning_rate: f64,
}

pub fn path(name: &str) -> PathBuf {
    std::path::absolute(Path::new("tests/fixtures/models").join(name)).unwrap()
}

pub fn expected(model: &str) -> Expected {
    serde_json::from_slice(&fs::read(path(model).join("expected.json")).unwrap()).unwrap()
}

/// Asserts that `result` is bad input whose message has every one of `parts`.
#[track_caller]
pub fn assert_refused<T>(result: paceline_train::Result<T>, parts: &[&str]) {
    let Err(paceline_train::Error::Input(message)) = result else {
        panic!("expected bad input with {parts:?}, but got {:?}", result.map(drop));
    };
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks some of {parts:?}");
}

/// Trains `run` to its end, with a thread for each rank.
pub fn train(run: &Run, report: Report<'_>) {
    let options = Options::default();
    let training = Training::new(run, &options, report).unwrap();
    let rank = |mesh: &Mesh| {
        let device = match run.run.device {
            DeviceChoice::Cuda => Device::cuda(0),
            _ => Device::cpu_with_threads(run.run.threads.max(1)),
        };
        training.on_rank(&device?, mesh)
    };
    let outcome = Mesh::on_threads(run.parallel.layout(), rank).unwrap().swap_remove(0);
    training.finish(outcome).unwrap();
}
