//! Granite: Llama with four constant factors, with experts or without.

use paceline_files::keys::Checked;
use paceline_model::{Architecture, Multipliers};

use super::experts::{self, ExpertDefaults, LOCAL_COUNT};
use super::llama::{
    DEFAULTS, MODULES, NAMES, derived, read_attention_bias, read_mlp_bias, read_shared,
};
use super::{Family, Modules, Names};
use crate::json::Keys;

pub(super) static GRANITE: Family = derived("granite", "GraniteForCausalLM", |keys| {
    let mut model = read(keys)?;
    read_mlp_bias(keys, &mut model).map(|()| model)
});

const EXPERTS: Modules = &[
    ("mlp.router", &["block_sparse_moe.router.layer"]),
    ("mlp.experts.up", &["block_sparse_moe.input_linear"]),
    ("mlp.experts.down", &["block_sparse_moe.output_linear"]),
];
const STACKED: Modules = &[
    ("mlp.router", &["block_sparse_moe.router"]),
    ("mlp.experts.up", &["block_sparse_moe.experts.gate_up_proj"]),
    ("mlp.experts.down", &["block_sparse_moe.experts.down_proj"]),
];

pub(super) static GRANITE_MOE: Family = Family {
    names: &Names { modules: &[EXPERTS, MODULES], stacked: STACKED, ..NAMES },
    ..derived("granitemoe", "GraniteMoeForCausalLM", read_with_experts)
};

/// Its softmax over the chosen logits is the renormalized one.
fn read_with_experts(keys: &mut Keys) -> Checked<Architecture> {
    let mut model = read(keys)?;
    let defaults =
        ExpertDefaults { count_keys: LOCAL_COUNT, experts: 8, top_k: 2, balance_weight: 0.001 };
    let experts = experts::read(keys, &mut model, &defaults)?;
    Ok(experts::in_all_layers(model, &experts))
}

fn read(keys: &mut Keys) -> Checked<Architecture> {
    let mut model = read_shared(keys, &DEFAULTS)?;
    read_attention_bias(keys, &mut model)?;
    model.multipliers = Multipliers {
        embedding: keys.positive("embedding_multiplier", 1.0)? as f32,
        residual: keys.positive("residual_multiplier", 1.0)? as f32,
        logits: keys.positive("logits_scaling", 1.0)?.recip() as f32,
    };
    let scale = keys.positive("attention_multiplier", 1.0)? as f32;
    model.attentions_mut().for_each(|attention| attention.scale = Some(scale));
    Ok(model)
}
