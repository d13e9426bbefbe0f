//! GPT-2: LayerNorm, biases, learned positions, dropout, and matrices stored `[in, out]`.

use paceline::nn::{Activation, AttentionConfig, FeedForwardConfig, Mlp, NormKind};
use paceline_files::keys::{Checked, Problem};
use paceline_model::{
    Architecture, LayerDescription, Mixer, Mlps, Multipliers, NormPlacement, Tuning,
};
use serde_json::json;

use super::llama::even_share;
use super::{Family, Names};
use crate::Json;
use crate::json::{Keys, layer_count};

pub(super) static GPT2: Family = Family {
    model_type: "gpt2",
    class: "GPT2LMHeadModel",
    layers_key: "n_layer",
    positions_key: "n_positions",
    normalize,
    respell: |_| {},
    lists: &[],
    read,
    foreign: &[],
    tower: None,
    names: &Names {
        prefix: "transformer.",
        blocks: "h",
        modules: &[&[
            ("embedding", &["wte"]),
            ("positions", &["wpe"]),
            ("attention_norm", &["ln_1"]),
            ("attention.qkv", &["attn.c_attn"]),
            ("attention.out", &["attn.c_proj"]),
            ("mlp_norm", &["ln_2"]),
            ("mlp.up", &["mlp.c_fc"]),
            ("mlp.down", &["mlp.c_proj"]),
            ("final_norm", &["ln_f"]),
            ("head", &["lm_head"]),
        ]],
        stacked: &[],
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

fn read(keys: &mut Keys) -> Checked<Architecture> {
    keys.only("scale_attn_weights", json!(true))?;
    keys.only("scale_attn_by_inverse_layer_idx", json!(false))?;
    keys.get("pad_token_id", None::<i64>)?;
    let hidden = keys.size("n_embd", 768)?;
    let layers = layer_count(keys, GPT2.layers_key, 12)?;
    let heads = keys.size("n_head", 12)?;
    let positions = keys.size(GPT2.positions_key, 1024)?;
    let vocabulary = keys.size("vocab_size", 50_257)?;
    let mut attention = AttentionConfig::new(hidden, heads);
    attention.head_dim = even_share(hidden, heads, "n_head")?;
    let inner_width = keys.optional_size("n_inner", None)?.unwrap_or(4 * hidden);
    let norm_epsilon = keys.positive("layer_norm_epsilon", 1e-5)? as f32;
    let mlp = FeedForwardConfig::new(hidden, inner_width, Mlp::Plain(read_activation(keys)?));
    let embedding_dropout = keys.probability("embd_pdrop", 0.1)?;
    attention.dropout = keys.probability("attn_pdrop", 0.1)?;
    let dropout = keys.probability("resid_pdrop", 0.1)?;
    let tied = keys.get("tie_word_embeddings", true)?;
    let initial_deviation = keys.positive("initializer_range", 0.02)? as f32;
    Ok(Architecture {
        vocabulary,
        hidden,
        padding_row: None,
        learned_positions: Some(positions),
        embedding_dropout,
        norm: NormKind::Layer,
        norm_epsilon,
        norm_placement: NormPlacement::Before,
        multipliers: Multipliers::default(),
        layers: vec![
            LayerDescription {
                mixer: Mixer::Attention(attention),
                rotary: None,
                mlp: Mlps::Dense(mlp),
                dropout,
                tuning: Tuning::default()
            };
            layers
        ],
        tied,
        initial_deviation,
        initial_residual_deviation: initial_deviation * (2.0 * layers as f32).sqrt().recip(),
        stored_whole: Vec::new(),
        balance_weight: 0.0,
        tuning: Tuning::default(),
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
