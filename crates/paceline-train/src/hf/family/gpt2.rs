//! GPT-2: LayerNorm, biases, learned positions, dropout, and matrices stored `[in, out]`.

use serde_json::json;

use super::llama::even_share;
use super::{Family, Names};
use crate::hf::config::layer_count;
use crate::hf::json::Keys;
use crate::hf::{Activation, Biases, Dropout, Json, Mlp, ModelConfig, Norm, Positions, Role};
use crate::keys::{Checked, Problem};

pub(super) static GPT2: Family = Family {
    model_type: "gpt2",
    architecture: "GPT2LMHeadModel",
    layers_key: "n_layer",
    normalize,
    read,
    residual_scale: |layers| (2.0 * layers as f32).sqrt().recip(),
    names: &Names {
        prefix: "transformer.",
        blocks: "h",
        modules: |role| match role {
            Role::Embedding => &["wte"],
            Role::Positions => &["wpe"],
            Role::AttentionNorm => &["ln_1"],
            Role::Qkv => &["attn.c_attn"],
            Role::QueryNorm | Role::KeyNorm => &[],
            Role::AttentionOut => &["attn.c_proj"],
            Role::MlpNorm => &["ln_2"],
            Role::MlpUp => &["mlp.c_fc"],
            Role::MlpDown => &["mlp.c_proj"],
            Role::FinalNorm => &["ln_f"],
            Role::Head => &["lm_head"],
        },
        transposed: true,
        buffers: &[".attn.bias", ".attn.masked_bias"],
    },
};

/// transformers takes Llama's names for these keys too, and lets them win.
fn normalize(config: &mut Json) {
    for (alias, key) in [
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ] {
        if let Some(value) = config.shift_remove(alias) {
            config.insert(key.to_owned(), value);
        }
    }
}

fn read(keys: &mut Keys) -> Checked<ModelConfig> {
    keys.only("scale_attn_weights", json!(true))?;
    keys.only("scale_attn_by_inverse_layer_idx", json!(false))?;
    keys.get("pad_token_id", None::<i64>)?;
    let hidden = keys.size("n_embd", 768)?;
    let layers = layer_count(keys, GPT2.layers_key, 12)?;
    let heads = keys.size("n_head", 12)?;
    let max_positions = keys.size("n_positions", 1024)?;
    Ok(ModelConfig {
        vocabulary: keys.size("vocab_size", 50_257)?,
        hidden,
        layers,
        heads,
        kv_heads: heads,
        head_dim: even_share(hidden, heads, "n_head")?,
        ffn: keys.optional_size("n_inner", None)?.unwrap_or(4 * hidden),
        norm: Norm::Layer,
        norm_epsilon: keys.positive("layer_norm_epsilon", 1e-5)? as f32,
        mlp: Mlp::Plain(read_activation(keys)?),
        biases: Biases { qkv: true, out: true, mlp: true },
        qk_norm: false,
        positions: Positions::Learned(max_positions),
        max_positions,
        windows: vec![None; layers],
        dropout: Dropout {
            embedding: keys.probability("embd_pdrop", 0.1)?,
            attention: keys.probability("attn_pdrop", 0.1)?,
            residual: keys.probability("resid_pdrop", 0.1)?,
        },
        tied: keys.get("tie_word_embeddings", true)?,
        initializer_range: keys.positive("initializer_range", 0.02)? as f32,
        padding_row: None,
        eos: Vec::new(),
        generation: Json::new(),
        family: &GPT2,
        json: Json::new(),
        overridden: Vec::new(),
    })
}

fn read_activation(keys: &mut Keys) -> Checked<Activation> {
    const KEY: &str = "activation_function";
    match keys.get(KEY, "gelu_new".to_owned())?.as_str() {
        "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Ok(Activation::GeluTanh),
        "gelu" | "gelu_python" => Ok(Activation::Gelu),
        "relu" => Ok(Activation::Relu),
        other => Err(Problem::new(
            KEY,
            format!("\"{other}\" is not supported; \"gelu_new\", \"gelu\" and \"relu\" are"),
        )),
    }
}
