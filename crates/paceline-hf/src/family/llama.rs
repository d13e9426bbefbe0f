//! Llama, and the keys and names that the families derived from it share.

use paceline::nn::{AttentionConfig, FeedForwardConfig, Mlp, NormKind};
use paceline_files::keys::{Checked, require};
use paceline_model::{
    Architecture, LayerDescription, Mixer, Mlps, Multipliers, NormPlacement, Tuning,
};

use super::{Family, Modules, Names};
use crate::json::{Keys, layer_count};
use crate::rotary;

pub(super) static LLAMA: Family = derived("llama", "LlamaForCausalLM", read);

pub(super) const MODULES: Modules = &[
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
];

pub(super) const NAMES: Names = Names {
    prefix: "model.",
    blocks: "layers",
    modules: &[MODULES],
    stacked: &[],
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
        layers_key: LAYERS_KEY,
        positions_key: POSITIONS_KEY,
        normalize: rotary::to_top_level,
        respell: |_| {},
        lists: &[],
        read,
        names: &NAMES,
        foreign: &[],
        tower: None,
    }
}

const LAYERS_KEY: &str = "num_hidden_layers";
const POSITIONS_KEY: &str = "max_position_embeddings";

/// The defaults in which the derived families differ. `None` follows from the other keys.
pub(super) struct Defaults {
    pub vocabulary: usize,
    pub hidden: usize,
    pub layers: usize,
    pub ffn: usize,
    pub ffn_key: &'static str,
    pub heads: usize,
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub max_positions: usize,
    pub epsilon: f64,
    pub tied: bool,
    pub padding_row: Option<usize>,
    pub rotary: rotary::Defaults,
    /// The key that names the MLP's activation function, and the names that mean `mlp`.
    pub activation: (&'static str, &'static [&'static str]),
    pub mlp: Mlp,
}

pub(super) const DEFAULTS: Defaults = Defaults {
    vocabulary: 32_000,
    hidden: 4096,
    layers: 32,
    ffn: 11_008,
    ffn_key: "intermediate_size",
    heads: 32,
    kv_heads: None,
    head_dim: None,
    max_positions: 2048,
    epsilon: 1e-6,
    tied: false,
    padding_row: None,
    rotary: rotary::Defaults::with_theta(10_000.0),
    activation: ("hidden_act", &["silu", "swish"]),
    mlp: Mlp::SwiGlu,
};

fn read(keys: &mut Keys) -> Checked<Architecture> {
    let mut model = read_shared(keys, &DEFAULTS)?;
    // transformers 5 refuses a Llama without this, even where `head_dim` is given.
    even_share(model.hidden, model.layers[0].mixer.heads()[0], "num_attention_heads")?;
    read_attention_bias(keys, &mut model)?;
    read_mlp_bias(keys, &mut model).map(|()| model)
}

pub(super) fn read_attention_bias(keys: &mut Keys, model: &mut Architecture) -> Checked {
    let bias = keys.get("attention_bias", false)?;
    model.attentions_mut().for_each(|it| (it.qkv_bias, it.out_bias) = (bias, bias));
    Ok(())
}

pub(super) fn read_mlp_bias(keys: &mut Keys, model: &mut Architecture) -> Checked {
    let bias = keys.get("mlp_bias", false)?;
    for layer in &mut model.layers {
        if let Mlps::Dense(mlp) = &mut layer.mlp {
            mlp.bias = bias;
        }
    }
    Ok(())
}

/// Gives the queries and the keys the model's kind of norm.
pub(super) fn add_head_norms(model: &mut Architecture) {
    let norm = (model.norm, Some(model.norm_epsilon));
    model.attentions_mut().for_each(|it| (it.head_norm_kind, it.head_norm) = norm);
}

/// A model with no biases and no windows.
pub(super) fn read_shared(keys: &mut Keys, defaults: &Defaults) -> Checked<Architecture> {
    let vocabulary = keys.size("vocab_size", defaults.vocabulary)?;
    let hidden = keys.size("hidden_size", defaults.hidden)?;
    let layers = layer_count(keys, LAYERS_KEY, defaults.layers)?;
    let mut attention = read_heads(keys, hidden, defaults)?;
    let max_positions = keys.size(POSITIONS_KEY, defaults.max_positions)?;
    let (key, names) = defaults.activation;
    let activation = keys.get(key, names[0].to_owned())?;
    require!(
        names.contains(&activation.as_str()),
        key,
        "\"{activation}\" is not supported; only \"{}\" is",
        names[0]
    );
    attention.dropout = keys.probability("attention_dropout", 0.0)?;
    let mut mlp =
        FeedForwardConfig::new(hidden, keys.size(defaults.ffn_key, defaults.ffn)?, defaults.mlp);
    (attention.qkv_bias, attention.out_bias, mlp.bias) = (false, false, false);
    let norm_epsilon = keys.positive("rms_norm_eps", defaults.epsilon)? as f32;
    let rotary = Some(rotary::read(keys, defaults.rotary, [attention.head_dim, max_positions])?);
    let tied = keys.get("tie_word_embeddings", defaults.tied)?;
    let initial_deviation = keys.positive("initializer_range", 0.02)? as f32;
    let (mixer, mlp, tuning) = (Mixer::Attention(attention), Mlps::Dense(mlp), Tuning::default());
    Ok(Architecture {
        vocabulary,
        hidden,
        padding_row: read_padding_row(keys, vocabulary, defaults.padding_row)?,
        learned_positions: None,
        embedding_dropout: 0.0,
        norm: NormKind::Rms,
        norm_epsilon,
        norm_placement: NormPlacement::Before,
        multipliers: Multipliers::default(),
        layers: vec![LayerDescription { mixer, rotary, mlp, dropout: 0.0, tuning }; layers],
        tied,
        initial_deviation,
        initial_residual_deviation: initial_deviation,
        stored_whole: Vec::new(),
        balance_weight: 0.0,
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
    let heads = keys.size("num_attention_heads", defaults.heads)?;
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

/// A negative id counts from the end, as in PyTorch; early Llama conversions have -1. The
/// family's `usual` id does not apply to a vocabulary that is too small for it.
fn read_padding_row(
    keys: &mut Keys,
    vocabulary: usize,
    usual: Option<usize>,
) -> Checked<Option<usize>> {
    let usual = usual.filter(|&id| id < vocabulary).map(|id| id as i64);
    let Some(id) = keys.get("pad_token_id", usual)? else { return Ok(None) };
    let rows = vocabulary as i64;
    require!(
        (-rows..rows).contains(&id),
        "pad_token_id",
        "{id} is outside the vocabulary of {rows}"
    );
    Ok(Some(id.rem_euclid(rows) as usize))
}
