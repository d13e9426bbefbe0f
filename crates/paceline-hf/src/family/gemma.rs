//! Gemma 3: norms on both sides of each branch that scale by `1 + weight`, GeGLU, scaled
//! embeddings, and sliding layers with a rotary base of their own.

use paceline::nn::{Mlp, NormKind};
use paceline_files::keys::{Checked, require};
use paceline_model::{Architecture, NormPlacement};
use serde_json::json;

use super::layer_types::{self, read_local_layers};
use super::llama::{
    DEFAULTS, Defaults, MODULES, NAMES, add_head_norms, derived, even_share, read_attention_bias,
    read_shared,
};
use super::{Family, Modules, Names, Tower};
use crate::json::Keys;
use crate::rotary;

const PERIOD: &str = "sliding_window_pattern";

const NORMS: Modules = &[
    ("attention_post_norm", &["post_attention_layernorm"]),
    ("mlp_norm", &["pre_feedforward_layernorm"]),
    ("mlp_post_norm", &["post_feedforward_layernorm"]),
];

const TEXT: Family = Family {
    normalize: rotary::by_layer_type_to_top_level,
    lists: &[(layer_types::KEY, &[PERIOD])],
    names: &Names { modules: &[NORMS, MODULES], ..NAMES },
    foreign: &["vision_tower.", "multi_modal_projector."],
    ..derived("gemma3_text", "Gemma3ForCausalLM", read)
};

pub(super) static GEMMA3_TEXT: Family = TEXT;

pub(super) static GEMMA3: Family = Family {
    model_type: "gemma3",
    class: "Gemma3ForConditionalGeneration",
    tower: Some(Tower {
        text: &GEMMA3_TEXT,
        stored_prefixes: ["language_model.model.", "language_model."],
    }),
    ..TEXT
};

fn read(keys: &mut Keys) -> Checked<Architecture> {
    for key in ["final_logit_softcapping", "attn_logit_softcapping"] {
        require!(keys.inspect(key).is_none(), key, "is not supported; only null is");
    }
    keys.only("use_bidirectional_attention", json!(false))?;
    let defaults = Defaults {
        vocabulary: 262_208,
        hidden: 2304,
        layers: 26,
        ffn: 9216,
        heads: 8,
        kv_heads: Some(4),
        head_dim: Some(256),
        max_positions: 131_072,
        tied: true,
        padding_row: Some(0),
        rotary: rotary::Defaults::with_theta(1e6),
        activation: ("hidden_activation", &["gelu_pytorch_tanh", "gelu_new", "gelu_fast"]),
        mlp: Mlp::GeGlu,
        ..DEFAULTS
    };
    let mut model = read_shared(keys, &defaults)?;
    // transformers 5 refuses a Gemma without this, although `head_dim` is given.
    even_share(model.hidden, model.layers[0].mixer.heads()[0], "num_attention_heads")?;
    (model.norm, model.norm_placement) = (NormKind::ZeroCenteredRms, NormPlacement::Both);
    model.multipliers.embedding = (model.hidden as f64).sqrt() as f32;
    read_attention_bias(keys, &mut model)?;
    add_head_norms(&mut model);
    let scale = (keys.size("query_pre_attn_scalar", 256)? as f64).sqrt().recip() as f32;
    model.attentions_mut().for_each(|attention| attention.scale = Some(scale));
    let period = keys.size(PERIOD, 6)?;
    read_local_layers(keys, &mut model, (period, 10_000.0)).map(|()| model)
}
