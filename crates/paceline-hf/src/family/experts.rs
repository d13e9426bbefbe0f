//! The keys and names that the families with experts share.

use paceline::nn::ExpertsConfig;
use paceline_device::kernel::Router;
use paceline_files::keys::{Checked, Problem, require};
use paceline_model::{Architecture, Mlps};
use serde_json::json;

use super::llama::{MODULES, NAMES};
use super::{Modules, Names};
use crate::json::Keys;
use crate::{Json, rotary};

/// The two spellings of the number of experts. transformers 5 reads both in most families.
pub(super) const COUNT: [&str; 2] = ["num_experts", "num_local_experts"];
pub(super) const LOCAL_COUNT: [&str; 2] = [COUNT[1], COUNT[0]];

/// Qwen's names, which OLMoE has too.
pub(super) const EXPERTS: Modules = &[
    ("mlp.router", &["mlp.gate"]),
    ("mlp.experts.up", &["mlp.experts.*.gate_proj", "mlp.experts.*.up_proj"]),
    ("mlp.experts.down", &["mlp.experts.*.down_proj"]),
    ("mlp.shared.up", &["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"]),
    ("mlp.shared.down", &["mlp.shared_expert.down_proj"]),
    ("mlp.shared_gate", &["mlp.shared_expert_gate"]),
];

pub(super) const EXPERT_NAMES: Names = Names {
    modules: &[EXPERTS, MODULES],
    stacked: &[
        ("mlp.router", &["mlp.gate"]),
        ("mlp.experts.up", &["mlp.experts.gate_up_proj"]),
        ("mlp.experts.down", &["mlp.experts.down_proj"]),
    ],
    ..NAMES
};

/// The defaults in which the families differ.
pub(super) struct ExpertDefaults {
    /// The family's spelling of the number of experts, and the other one.
    pub count_keys: [&'static str; 2],
    pub experts: usize,
    pub top_k: usize,
    pub balance_weight: f64,
}

/// Brings the rotary keys and the number of experts to the family's spelling.
pub(super) fn normalize(config: &mut Json, [own, other]: [&str; 2]) {
    rotary::to_top_level(config);
    if config.get(own).is_none_or(|count| config.get(other) == Some(count)) {
        let count = config.shift_remove(other);
        config.extend(count.map(|count| (own.to_owned(), count)));
    }
}

/// Reads the experts' keys. The experts have the width of the model's dense MLPs, and renormalize.
pub(super) fn read(
    keys: &mut Keys,
    model: &mut Architecture,
    defaults: &ExpertDefaults,
) -> Checked<ExpertsConfig> {
    const TOP_K: &str = "num_experts_per_tok";
    const WEIGHT: &str = "router_aux_loss_coef";
    let ([count_key, other_key], most) = (defaults.count_keys, Router::MOST_EXPERTS);
    let experts = keys.size(count_key, defaults.experts)?;
    require!(experts <= most, count_key, "{experts} is above the limit of {most}");
    let other = keys.inspect(other_key).filter(|it| !it.is_null() && **it != json!(experts));
    if let Some(other) = other {
        let message = format!(
            "is {other}, but this family goes by {count_key}, which is {experts}; state that alone"
        );
        return Err(Problem::new(other_key, message));
    }
    let (top_k, most) = (keys.size(TOP_K, defaults.top_k)?, Router::MOST_CHOICES);
    require!(top_k <= experts, TOP_K, "{top_k} is more than the {experts} experts");
    require!(top_k <= most, TOP_K, "{top_k} is above the limit of {most}");
    keys.inspect("output_router_logits");
    let weight = keys.get(WEIGHT, Some(defaults.balance_weight))?.unwrap_or(0.0);
    require!(weight >= 0.0, WEIGHT, "must be at least 0, but is {weight}");
    model.balance_weight = weight;
    Ok(ExpertsConfig::new(model.hidden, model.layers[0].mlp.narrowest(), experts, top_k))
}

/// The `model` with these `experts` in every layer.
pub(super) fn in_all_layers(mut model: Architecture, experts: &ExpertsConfig) -> Architecture {
    model.layers.iter_mut().for_each(|layer| layer.mlp = Mlps::Experts(experts.clone()));
    model
}
