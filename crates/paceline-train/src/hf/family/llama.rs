//! Llama, and the keys and names that the families derived from it share.

use super::{Family, Names};
use crate::hf::config::layer_count;
use crate::hf::json::Keys;
use crate::hf::rotary::{self, Rotary};
use crate::hf::{Biases, Dropout, Json, Mlp, ModelConfig, Norm, Positions, Role};
use crate::keys::{Checked, require};

pub(super) static LLAMA: Family = derived("llama", "LlamaForCausalLM", read);

static NAMES: Names = Names {
    prefix: "model.",
    blocks: "layers",
    modules: |role| match role {
        Role::Embedding => &["embed_tokens"],
        Role::Positions => &[],
        Role::AttentionNorm => &["input_layernorm"],
        Role::Qkv => &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        Role::QueryNorm => &["self_attn.q_norm"],
        Role::KeyNorm => &["self_attn.k_norm"],
        Role::AttentionOut => &["self_attn.o_proj"],
        Role::MlpNorm => &["post_attention_layernorm"],
        Role::MlpUp => &["mlp.gate_proj", "mlp.up_proj"],
        Role::MlpDown => &["mlp.down_proj"],
        Role::FinalNorm => &["norm"],
        Role::Head => &["lm_head"],
    },
    transposed: false,
    buffers: &["rotary_emb.inv_freq"],
};

/// A family with Llama's weight names.
pub(super) const fn derived(
    model_type: &'static str,
    architecture: &'static str,
    read: fn(&mut Keys) -> Checked<ModelConfig>,
) -> Family {
    Family {
        model_type,
        architecture,
        layers_key: "num_hidden_layers",
        normalize: rotary::to_top_level,
        read,
        residual_scale: |_| 1.0,
        names: &NAMES,
    }
}

/// The defaults in which the derived families differ. `None` follows from the other keys.
pub(super) struct Defaults {
    pub vocabulary: usize,
    pub ffn: usize,
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub max_positions: usize,
}

fn read(keys: &mut Keys) -> Checked<ModelConfig> {
    let defaults = Defaults {
        vocabulary: 32_000,
        ffn: 11_008,
        kv_heads: None,
        head_dim: None,
        max_positions: 2048,
    };
    let config = read_shared(&LLAMA, keys, &defaults)?;
    // transformers 5 refuses a Llama without this, even where `head_dim` is given.
    even_share(config.hidden, config.heads, "num_attention_heads")?;
    let attention = keys.get("attention_bias", false)?;
    let biases = Biases { qkv: attention, out: attention, mlp: keys.get("mlp_bias", false)? };
    Ok(ModelConfig { biases, ..config })
}

/// A model with no biases and no windows.
pub(super) fn read_shared(
    family: &'static Family,
    keys: &mut Keys,
    defaults: &Defaults,
) -> Checked<ModelConfig> {
    let vocabulary = keys.size("vocab_size", defaults.vocabulary)?;
    let hidden = keys.size("hidden_size", 4096)?;
    let layers = layer_count(keys, family.layers_key, 32)?;
    let (heads, kv_heads, head_dim) = read_heads(keys, hidden, defaults)?;
    let max_positions = keys.size("max_position_embeddings", defaults.max_positions)?;
    let activation = keys.get("hidden_act", "silu".to_owned())?;
    require!(
        matches!(activation.as_str(), "silu" | "swish"),
        "hidden_act",
        "\"{activation}\" is not supported; only \"silu\" is"
    );
    let attention = keys.probability("attention_dropout", 0.0)?;
    Ok(ModelConfig {
        vocabulary,
        hidden,
        layers,
        heads,
        kv_heads,
        head_dim,
        ffn: keys.size("intermediate_size", defaults.ffn)?,
        norm: Norm::Rms,
        norm_epsilon: keys.positive("rms_norm_eps", 1e-6)? as f32,
        mlp: Mlp::SwiGlu,
        biases: Biases::default(),
        qk_norm: false,
        positions: Positions::Rotary(Rotary::read(keys, max_positions)?),
        max_positions,
        windows: vec![None; layers],
        dropout: Dropout { attention, ..Dropout::default() },
        tied: keys.get("tie_word_embeddings", false)?,
        initializer_range: keys.positive("initializer_range", 0.02)? as f32,
        padding_row: read_padding_row(keys, vocabulary)?,
        eos: Vec::new(),
        generation: Json::new(),
        family,
        json: Json::new(),
        overridden: Vec::new(),
    })
}

/// The width of a head where the heads share out the hidden size.
pub(super) fn even_share(hidden: usize, heads: usize, heads_key: &str) -> Checked<usize> {
    require!(
        hidden.is_multiple_of(heads),
        heads_key,
        "{heads} heads do not divide the hidden size, {hidden}"
    );
    Ok(hidden / heads)
}

fn read_heads(
    keys: &mut Keys,
    hidden: usize,
    defaults: &Defaults,
) -> Checked<(usize, usize, usize)> {
    let heads = keys.size("num_attention_heads", 32)?;
    let kv_heads = keys.optional_size("num_key_value_heads", defaults.kv_heads)?.unwrap_or(heads);
    require!(
        heads.is_multiple_of(kv_heads),
        "num_key_value_heads",
        "{kv_heads} key and value heads do not divide the {heads} attention heads"
    );
    let head_dim = match keys.optional_size("head_dim", defaults.head_dim)? {
        Some(head_dim) => head_dim,
        None => even_share(hidden, heads, "num_attention_heads")?,
    };
    require!(
        head_dim.is_multiple_of(2),
        "head_dim",
        "rotary positions need heads of an even width, but these have {head_dim}"
    );
    keys.record("num_key_value_heads", kv_heads);
    keys.record("head_dim", head_dim);
    Ok((heads, kv_heads, head_dim))
}

/// A negative id counts from the end, as in PyTorch; early Llama conversions have -1.
fn read_padding_row(keys: &mut Keys, vocabulary: usize) -> Checked<Option<usize>> {
    let Some(id) = keys.get("pad_token_id", None::<i64>)? else { return Ok(None) };
    let rows = vocabulary as i64;
    require!(
        (-rows..rows).contains(&id),
        "pad_token_id",
        "{id} is outside the vocabulary of {rows}"
    );
    Ok(Some(id.rem_euclid(rows) as usize))
}
