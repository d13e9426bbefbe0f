//! Rotary positions: their keys in both of transformers' spellings.

use paceline_files::keys::{Checked, Problem, require};
use paceline_model::{Rotary, RotaryScaling};
use serde_json::{Value, json};

use crate::Json;
use crate::json::Keys;

/// Reads the keys as [`to_top_level`] leaves them.
pub(crate) fn read(keys: &mut Keys, max_positions: usize) -> Checked<Rotary> {
    keys.only("partial_rotary_factor", json!(1.0))?;
    keys.only("rope_interleaved", json!(false))?;
    require!(keys.inspect("rope_parameters").is_none(), "rope_parameters", "expected a table");
    let theta = keys.positive("rope_theta", 10_000.0)?;
    let original_positions = keys.inspect("original_max_position_embeddings");
    let mut table = keys.get::<Option<Json>>("rope_scaling", None)?.unwrap_or_default();
    if let Some(positions) = original_positions {
        table.insert("original_max_position_embeddings".into(), positions.clone());
    }
    let mut scaling_keys = Keys::new(&table);
    let scaling = read_scaling(&mut scaling_keys, max_positions)
        .map_err(|problem| problem.inside("rope_scaling"))?;
    let stated = (scaling != RotaryScaling::None).then_some(scaling_keys.resolved);
    keys.record("rope_scaling", stated);
    Ok(Rotary { theta, scaling })
}

/// The keys that `rope_scaling` may hold, besides `type` and `rope_theta`, which are moved.
pub(crate) const SCALING_KEYS: [&str; 6] = [
    "rope_type",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
    "partial_rotary_factor",
];

fn read_scaling(keys: &mut Keys, max_positions: usize) -> Checked<RotaryScaling> {
    keys.only("partial_rotary_factor", json!(1.0))?;
    let needs_type = ["factor", "full_attention", "sliding_attention"];
    if keys.inspect("rope_type").is_none() {
        let plain = needs_type.into_iter().all(|key| keys.inspect(key).is_none());
        require!(plain, "rope_type", "is missing; use \"linear\" or \"llama3\", for all layers");
    }
    let kind = keys.get("rope_type", "default".to_owned())?;
    let mut factor = |key| {
        require!(keys.inspect(key).is_some(), key, "is missing, and {kind} scaling needs it");
        keys.positive(key, 1.0)
    };
    match kind.as_str() {
        "default" => Ok(RotaryScaling::None),
        "linear" => Ok(RotaryScaling::Linear(factor("factor")?)),
        "llama3" => {
            let (low, high) = (factor("low_freq_factor")?, factor("high_freq_factor")?);
            require!(high > low, "high_freq_factor", "{high} must be above the low one, {low}");
            let factor = factor("factor")?;
            let original_positions =
                keys.size("original_max_position_embeddings", max_positions)?;
            Ok(RotaryScaling::Llama3 { factor, low, high, original_positions })
        }
        _ => Err(Problem::new(
            "rope_type",
            format!("\"{kind}\" is not supported; \"default\", \"linear\" and \"llama3\" are"),
        )),
    }
}

/// Rewrites transformers 5's `rope_parameters` as the `rope_theta` and `rope_scaling` of version 4.
/// Both versions read those, while version 4 would silently take a theta of 10,000 otherwise.
pub(crate) fn to_top_level(config: &mut Json) {
    if config.get("rope_parameters").is_some_and(Value::is_object) {
        let parameters = config.shift_remove("rope_parameters").unwrap_or_default();
        // With both present, transformers 5 lets `rope_scaling` win.
        let scaling = config.get("rope_scaling").and_then(Value::as_object);
        if scaling.is_none_or(Json::is_empty) {
            config.insert("rope_scaling".into(), parameters);
        }
    }
    let Some(Value::Object(scaling)) = config.get_mut("rope_scaling") else { return };
    if let Some(kind) = scaling.shift_remove("type") {
        scaling.entry("rope_type").or_insert(kind);
    }
    if let Some(theta) = scaling.shift_remove("rope_theta") {
        config.insert("rope_theta".into(), theta);
    }
}
