//! Phi-3 and Phi-4: Llama with merged matrices, a partial rotation and LongRoPE.

use paceline_files::keys::{Checked, require};
use paceline_model::{Architecture, RotaryScaling};
use serde_json::Value;

use super::llama::{DEFAULTS, Defaults, MODULES, NAMES, derived, read_shared};
use super::{Family, Modules, Names};
use crate::json::Keys;
use crate::{Json, rotary};

const MERGED: Modules =
    &[("attention.qkv", &["self_attn.qkv_proj"]), ("mlp.up", &["mlp.gate_up_proj"])];

pub(super) static PHI3: Family = Family {
    normalize,
    respell,
    names: &Names { modules: &[MERGED, MODULES], ..NAMES },
    ..derived("phi3", "Phi3ForCausalLM", read)
};

/// Early configs have other names for LongRoPE.
fn normalize(config: &mut Json) {
    rotary::to_top_level(config);
    let kind = config.get_mut("rope_scaling").and_then(|scaling| scaling.get_mut("rope_type"));
    if let Some(kind) = kind.filter(|kind| *kind == "su" || *kind == "yarn") {
        *kind = "longrope".into();
    }
}

/// transformers 4 wants `type` and the two lists in this table, and nothing else.
fn respell(config: &mut Json) {
    if let Some(Value::Object(scaling)) = config.get_mut("rope_scaling") {
        scaling.shift_remove("original_max_position_embeddings");
        let kind = scaling.shift_remove("rope_type");
        scaling.extend(kind.map(|kind| ("type".into(), kind)));
    }
}

fn read(keys: &mut Keys) -> Checked<Architecture> {
    let defaults = Defaults {
        vocabulary: 32_064,
        hidden: 3072,
        ffn: 8192,
        max_positions: 4096,
        epsilon: 1e-5,
        padding_row: Some(32_000),
        rotary: rotary::Defaults {
            share: Some(1.0),
            original_positions: Some(4096),
            ..DEFAULTS.rotary
        },
        ..DEFAULTS
    };
    let mut model = read_shared(keys, &defaults)?;
    let scaling = model.layers[0].rotary.as_ref().map(|rotary| &rotary.scaling);
    require!(
        matches!(scaling, Some(RotaryScaling::None | RotaryScaling::LongRope { .. })),
        "rope_scaling.rope_type",
        "transformers loads this family only with \"longrope\", or unscaled"
    );
    // transformers has this key, and never applies it.
    keys.inspect("embd_pdrop");
    let (dropout, window) =
        (keys.probability("resid_pdrop", 0.0)?, keys.optional_size("sliding_window", None)?);
    model.layers.iter_mut().for_each(|layer| layer.dropout = dropout);
    model.attentions_mut().for_each(|attention| attention.window = window);
    Ok(model)
}
