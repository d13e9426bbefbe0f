//! Qwen2, which is Llama with biases on Q, K and V, and Qwen3, which has norms on Q and K instead.
//! Both can give some layers a sliding window.

use paceline_files::keys::{Checked, parse, require};
use paceline_model::{Architecture, LayerDescription};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Family;
use super::llama::{Defaults, derived, read_shared};
use crate::json::{Keys, layer_count};
use crate::{Json, rotary};

pub(super) static QWEN2: Family =
    Family { normalize, ..derived("qwen2", "Qwen2ForCausalLM", read_qwen2) };
pub(super) static QWEN3: Family =
    Family { normalize, ..derived("qwen3", "Qwen3ForCausalLM", read_qwen3) };

const DEFAULTS: Defaults = Defaults {
    vocabulary: 151_936,
    ffn: 22_016,
    kv_heads: Some(32),
    head_dim: None,
    max_positions: 32_768,
};

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

fn read_qwen2(keys: &mut Keys) -> Checked<Architecture> {
    let mut model = read_shared(&QWEN2, keys, &DEFAULTS)?;
    model.layers.iter_mut().for_each(|layer| layer.attention.qkv_bias = true);
    with_windows(keys, model)
}

fn read_qwen3(keys: &mut Keys) -> Checked<Architecture> {
    let mut model = read_shared(&QWEN3, keys, &Defaults { head_dim: Some(128), ..DEFAULTS })?;
    let bias = keys.get("attention_bias", false)?;
    for LayerDescription { attention, .. } in &mut model.layers {
        (attention.qkv_bias, attention.out_bias) = (bias, bias);
        attention.head_norm = Some(model.norm_epsilon);
    }
    with_windows(keys, model)
}

/// The window, and the layer types that hold where the config lists none.
fn implied_types(keys: &mut Keys, layers: usize) -> Checked<(Option<usize>, Vec<LayerType>)> {
    let used = keys.get("use_sliding_window", false)?;
    let window = keys.optional_size("sliding_window", Some(4096))?.filter(|_| used);
    let first = keys.get("max_window_layers", 28usize)?;
    let layer_type = |layer| match window.is_some() && layer >= first {
        true => LayerType::SlidingAttention,
        false => LayerType::FullAttention,
    };
    Ok((window, (0..layers).map(layer_type).collect()))
}

fn with_windows(keys: &mut Keys, mut model: Architecture) -> Checked<Architecture> {
    const KEY: &str = "layer_types";
    let layers = model.layers.len();
    let (window, implied) = implied_types(keys, layers)?;
    let types = keys.inspect(KEY).map_or(Ok(implied), |listed| parse(KEY, listed))?;
    require!(types.len() == layers, KEY, "has {} entries for {layers} layers", types.len());
    require!(
        window.is_some() || !types.contains(&LayerType::SlidingAttention),
        KEY,
        "has sliding layers, which need use_sliding_window = true and a sliding_window"
    );
    for (layer, kind) in model.layers.iter_mut().zip(types) {
        layer.attention.window = window.filter(|_| kind == LayerType::SlidingAttention);
    }
    Ok(model)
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
