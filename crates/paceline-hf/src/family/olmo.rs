//! OLMo 2: norms after the branches, and on all queries and all keys. OLMo 3 adds sliding layers.
//! OLMoE has experts, and its norms before the branches.

use paceline_files::keys::Checked;
use paceline_model::{Architecture, NormPlacement};
use serde_json::json;

use super::experts::{self, COUNT, EXPERT_NAMES, ExpertDefaults};
use super::layer_types::{self, read_local_layers};
use super::llama::{
    self, Defaults, MODULES, NAMES, add_head_norms, derived, read_attention_bias, read_shared,
};
use super::{Family, Modules, Names};
use crate::json::Keys;
use crate::{Json, rotary};

const POST_NORMS: Modules = &[
    ("attention_post_norm", &["post_attention_layernorm"]),
    ("mlp_post_norm", &["post_feedforward_layernorm"]),
];
const OLMO_NAMES: Names = Names { modules: &[POST_NORMS, MODULES], ..NAMES };

pub(super) static OLMO2: Family = Family {
    names: &OLMO_NAMES,
    ..derived("olmo2", "Olmo2ForCausalLM", |keys| read(keys, &DEFAULTS))
};

pub(super) static OLMO3: Family = Family {
    normalize: rotary::by_layer_type_to_top_level,
    respell,
    lists: &[(layer_types::KEY, &[])],
    names: &OLMO_NAMES,
    ..derived("olmo3", "Olmo3ForCausalLM", read_olmo3)
};

pub(super) static OLMOE: Family = Family {
    normalize: |config| experts::normalize(config, COUNT),
    names: &EXPERT_NAMES,
    ..derived("olmoe", "OlmoeForCausalLM", read_olmoe)
};

const DEFAULTS: Defaults =
    Defaults { vocabulary: 50_304, epsilon: 1e-5, padding_row: Some(1), ..llama::DEFAULTS };

/// OLMo 3's base. In transformers 5 the sliding layers keep it whatever `rope_theta` says.
const THETA: f64 = 500_000.0;

fn read(keys: &mut Keys, defaults: &Defaults) -> Checked<Architecture> {
    let mut model = read_shared(keys, defaults)?;
    read_attention_bias(keys, &mut model)?;
    add_head_norms(&mut model);
    model.attentions_mut().for_each(|attention| attention.norm_spans_heads = true);
    Ok(Architecture { norm_placement: NormPlacement::After, ..model })
}

fn read_olmo3(keys: &mut Keys) -> Checked<Architecture> {
    let mut model =
        read(keys, &Defaults { rotary: rotary::Defaults::with_theta(THETA), ..DEFAULTS })?;
    read_local_layers(keys, &mut model, (4, THETA)).map(|()| model)
}

fn read_olmoe(keys: &mut Keys) -> Checked<Architecture> {
    keys.only("clip_qkv", json!(null))?;
    let defaults = Defaults {
        hidden: 2048,
        layers: 16,
        ffn: 2048,
        heads: 16,
        max_positions: 4096,
        ..DEFAULTS
    };
    let mut model =
        Architecture { norm_placement: NormPlacement::Before, ..read(keys, &defaults)? };
    let defaults =
        ExpertDefaults { count_keys: COUNT, experts: 64, top_k: 8, balance_weight: 0.01 };
    let mut experts = experts::read(keys, &mut model, &defaults)?;
    experts.renormalize = keys.get("norm_topk_prob", false)?;
    Ok(experts::in_all_layers(model, &experts))
}

/// Only `rope_parameters` can state another base for the sliding layers.
fn respell(config: &mut Json) {
    if let Some(theta) = config.shift_remove(rotary::LOCAL_THETA).filter(|theta| *theta != THETA) {
        let sliding = json!({"rope_type": "default", "rope_theta": theta});
        let both =
            json!({"full_attention": rotary::as_parameters(config), "sliding_attention": sliding});
        config.insert("rope_parameters".into(), both);
    }
}
