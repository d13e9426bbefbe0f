//! Qwen2, which is Llama with biases on Q, K and V, and Qwen3, which has norms on Q and K instead.
//! Both can give some layers a sliding window. Qwen3-MoE has experts in some or all layers.

use paceline_files::keys::Checked;
use paceline_model::{Architecture, Mlps};
use serde_json::json;

use super::Family;
use super::experts::{self, COUNT, EXPERT_NAMES, ExpertDefaults};
use super::layer_types::{LayerType, SWITCHED_WINDOW, set_windows};
use super::llama::{self, Defaults, add_head_norms, derived, read_attention_bias, read_shared};
use crate::json::{Keys, layer_count};
use crate::{Json, rotary};

pub(super) static QWEN2: Family =
    Family { normalize, ..derived("qwen2", "Qwen2ForCausalLM", read_qwen2) };
pub(super) static QWEN3: Family =
    Family { normalize, ..derived("qwen3", "Qwen3ForCausalLM", read_qwen3) };
pub(super) static QWEN3_MOE: Family = Family {
    normalize: |config| experts::normalize(config, COUNT),
    names: &EXPERT_NAMES,
    ..derived("qwen3_moe", "Qwen3MoeForCausalLM", read_qwen3_moe)
};

const DEFAULTS: Defaults = Defaults {
    vocabulary: 151_936,
    ffn: 22_016,
    kv_heads: Some(32),
    max_positions: 32_768,
    ..llama::DEFAULTS
};

fn read_qwen2(keys: &mut Keys) -> Checked<Architecture> {
    let mut model = read_shared(keys, &DEFAULTS)?;
    model.attentions_mut().for_each(|attention| attention.qkv_bias = true);
    with_windows(keys, model)
}

fn read_qwen3(keys: &mut Keys) -> Checked<Architecture> {
    let mut model = read_shared(keys, &Defaults { head_dim: Some(128), ..DEFAULTS })?;
    read_attention_bias(keys, &mut model)?;
    add_head_norms(&mut model);
    with_windows(keys, model)
}

fn read_qwen3_moe(keys: &mut Keys) -> Checked<Architecture> {
    let defaults = Defaults { hidden: 2048, layers: 24, ffn: 6144, kv_heads: Some(4), ..DEFAULTS };
    let mut model = read_shared(keys, &defaults)?;
    read_attention_bias(keys, &mut model)?;
    add_head_norms(&mut model);
    let window = switched_window(keys)?;
    model.attentions_mut().for_each(|attention| attention.window = window);

    let defaults =
        ExpertDefaults { count_keys: COUNT, experts: 128, top_k: 8, balance_weight: 0.001 };
    let mut experts = experts::read(keys, &mut model, &defaults)?;
    experts.inner_width = keys.size("moe_intermediate_size", 768)?;
    experts.renormalize = keys.get("norm_topk_prob", false)?;
    let period = keys.size("decoder_sparse_step", 1)?;
    let dense = keys.get("mlp_only_layers", Some(Vec::<usize>::new()))?.unwrap_or_default();
    for (index, layer) in model.layers.iter_mut().enumerate() {
        if (index + 1) % period == 0 && !dense.contains(&index) {
            layer.mlp = Mlps::Experts(experts.clone());
        }
    }
    Ok(model)
}

fn switched_window(keys: &mut Keys) -> Checked<Option<usize>> {
    let used = keys.get("use_sliding_window", false)?;
    Ok(keys.optional_size("sliding_window", Some(4096))?.filter(|_| used))
}

/// The window, and the layer types that hold where the config lists none.
fn implied_types(keys: &mut Keys, layers: usize) -> Checked<(Option<usize>, Vec<LayerType>)> {
    let window = switched_window(keys)?;
    let first = keys.get("max_window_layers", 28usize)?;
    let layer_type = |layer| match window.is_some() && layer >= first {
        true => LayerType::Sliding,
        false => LayerType::Full,
    };
    Ok((window, (0..layers).map(layer_type).collect()))
}

fn with_windows(keys: &mut Keys, mut model: Architecture) -> Checked<Architecture> {
    let (window, implied) = implied_types(keys, model.layers.len())?;
    let types = LayerType::Sliding.read(keys, implied)?;
    set_windows(&mut model, &types, (window, SWITCHED_WINDOW)).map(|()| model)
}

/// transformers lists the layer types in every config that it saves. Where they only repeat the
/// other keys they are dropped, or they would defeat an override of those keys.
fn normalize(config: &mut Json) {
    rotary::to_top_level(config);
    let mut keys = Keys::new(config);
    let implied = layer_count(&mut keys, "num_hidden_layers", 32)
        .and_then(|layers| implied_types(&mut keys, layers));
    if implied.is_ok_and(|(_, types)| config.get("layer_types") == Some(&json!(types))) {
        config.shift_remove("layer_types");
    }
}
