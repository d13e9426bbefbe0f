//! Mistral: Llama with one sliding window for all layers. Mixtral has experts too.

use paceline_files::keys::{Checked, require};
use paceline_model::Architecture;
use serde_json::json;

use super::experts::{self, EXPERT_NAMES, ExpertDefaults, LOCAL_COUNT};
use super::llama::{self, Defaults, MODULES, derived, read_shared};
use super::{Family, Modules, Names};
use crate::json::Keys;
use crate::rotary;

pub(super) static MISTRAL: Family = derived("mistral", "MistralForCausalLM", read);

const EXPERTS: Modules = &[
    ("mlp.router", &["block_sparse_moe.gate"]),
    ("mlp.experts.up", &["block_sparse_moe.experts.*.w1", "block_sparse_moe.experts.*.w3"]),
    ("mlp.experts.down", &["block_sparse_moe.experts.*.w2"]),
];

pub(super) static MIXTRAL: Family = Family {
    normalize: |config| experts::normalize(config, LOCAL_COUNT),
    names: &Names { modules: &[EXPERTS, MODULES], ..EXPERT_NAMES },
    ..derived("mixtral", "MixtralForCausalLM", read_mixtral)
};

const DEFAULTS: Defaults =
    Defaults { ffn: 14_336, kv_heads: Some(8), max_positions: 131_072, ..llama::DEFAULTS };

fn read(keys: &mut Keys) -> Checked<Architecture> {
    let mut model = read_shared(keys, &DEFAULTS)?;
    require!(
        keys.inspect("layer_types").is_none(),
        "layer_types",
        "makes this a Ministral to transformers, and that family is not supported"
    );
    let window = keys.optional_size("sliding_window", Some(4096))?;
    model.attentions_mut().for_each(|attention| attention.window = window);
    Ok(model)
}

fn read_mixtral(keys: &mut Keys) -> Checked<Architecture> {
    keys.only("router_jitter_noise", json!(0))?;
    let defaults =
        Defaults { epsilon: 1e-5, rotary: rotary::Defaults::with_theta(1e6), ..DEFAULTS };
    let mut model = read_shared(keys, &defaults)?;
    let window = keys.optional_size("sliding_window", None)?;
    model.attentions_mut().for_each(|attention| attention.window = window);
    let defaults =
        ExpertDefaults { count_keys: LOCAL_COUNT, experts: 8, top_k: 2, balance_weight: 0.001 };
    let experts = experts::read(keys, &mut model, &defaults)?;
    Ok(experts::in_all_layers(model, &experts))
}
