//! Llama, and the keys and names that the families derived from it share.

use paceline::nn::{AttentionConfig, FeedForwardConfig, Mlp, NormKind};
use paceline_files::keys::{Checked, require};
use paceline_model::{Architecture, LayerDescription, Tuning};

use super::{Family, Names};
use crate::json::{Keys, layer_count};
use crate::rotary;

pub(super) static LLAMA: Family = derived("llama", "LlamaForCausalLM", read);

static NAMES: Names = Names {
    prefix: "model.",
    blocks: "layers",
    modules: &[
        ("embedding", &["embed_tokens"]),
        ("attention_norm", &["input_layernorm"]),
        ("attention.qkv", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        ("attention.query_norm", &["self_attn.q_norm"]),
        ("attention.key_norm", &["self_attn.k_norm"]),
        ("attention.out", &["self_attn.o_proj"]),
        ("mlp_norm", &["post_attention_layernorm"]),
        ("mlp.up", &["mlp.gate_proj", "mlp.up_proj"]),
        ("mlp.down", &["mlp.down_proj"]),
        ("final_norm", &["norm"]),
        ("head", &["lm_head"]),
    ],
    transposed: false,
    buffers: &["rotary_emb.inv_freq"],
};

/// A family with Llama's weight names.
pub(super) const fn derived(
    model_type: &'static str,
    class: &'static str,
    read: fn(&mut Keys) -> Checked<Architecture>,
) -> Family {
    Family {
        model_type,
        class,
        layers_key: "num_hidden_layers",
        positions_key: "max_position_embeddings",
        normalize: rotary::to_top_level,
        read,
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

fn read(keys: &mut Keys) -> Checked<Architecture> {
    let defaults = Defaults {
        vocabulary: 32_000,
        ffn: 11_008,
        kv_heads: None,
        head_dim: None,
        max_positions: 2048,
    };
    let mut model = read_shared(&LLAMA, keys, &defaults)?;
    // transformers 5 refuses a Llama without this, even where `head_dim` is given.
    even_share(model.hidden, model.layers[0].attention.heads, "num_attention_heads")?;
    let (attention_bias, mlp_bias) =
        (keys.get("attention_bias", false)?, keys.get("mlp_bias", false)?);
    for LayerDescription { attention, mlp, .. } in &mut model.layers {
        (attention.qkv_bias, attention.out_bias, mlp.bias) =
            (attention_bias, attention_bias, mlp_bias);
    }
    Ok(model)
}

/// A model with no biases and no windows.
pub(super) fn read_shared(
    family: &Family,
    keys: &mut Keys,
    defaults: &Defaults,
) -> Checked<Architecture> {
    let vocabulary = keys.size("vocab_size", defaults.vocabulary)?;
    let hidden = keys.size("hidden_size", 4096)?;
    let layers = layer_count(keys, family.layers_key, 32)?;
    let mut attention = read_heads(keys, hidden, defaults)?;
    let max_positions = keys.size(family.positions_key, defaults.max_positions)?;
    let activation = keys.get("hidden_act", "silu".to_owned())?;
    require!(
        matches!(activation.as_str(), "silu" | "swish"),
        "hidden_act",
        "\"{activation}\" is not supported; only \"silu\" is"
    );
    attention.dropout = keys.probability("attention_dropout", 0.0)?;
    let mut mlp =
        FeedForwardConfig::new(hidden, keys.size("intermediate_size", defaults.ffn)?, Mlp::SwiGlu);
    (attention.qkv_bias, attention.out_bias, mlp.bias) = (false, false, false);
    let norm_epsilon = keys.positive("rms_norm_eps", 1e-6)? as f32;
    let rotary = Some(rotary::read(keys, max_positions)?);
    let tied = keys.get("tie_word_embeddings", false)?;
    let initial_deviation = keys.positive("initializer_range", 0.02)? as f32;
    Ok(Architecture {
        vocabulary,
        hidden,
        padding_row: read_padding_row(keys, vocabulary)?,
        learned_positions: None,
        embedding_dropout: 0.0,
        norm: NormKind::Rms,
        norm_epsilon,
        layers: vec![
            LayerDescription {
                attention,
                rotary,
                mlp,
                dropout: 0.0,
                tuning: Tuning::default()
            };
            layers
        ],
        tied,
        initial_deviation,
        initial_residual_deviation: initial_deviation,
        tuning: Tuning::default(),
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

fn read_heads(keys: &mut Keys, hidden: usize, defaults: &Defaults) -> Checked<AttentionConfig> {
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
    let mut attention = AttentionConfig::new(hidden, heads);
    (attention.kv_heads, attention.head_dim) = (kv_heads, head_dim);
    Ok(attention)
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
