//! `layer_types`, which says for each layer what its attention is.

use paceline_files::keys::{Checked, parse, require};
use paceline_model::Architecture;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::json::Keys;

pub(super) const KEY: &str = "layer_types";

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub(super) enum LayerType {
    #[serde(rename = "full_attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
    #[serde(rename = "linear_attention")]
    Linear,
}

impl LayerType {
    /// `layers` of this type, but for each `period`th, which is full.
    pub fn with_full_every(self, period: usize, layers: usize) -> Vec<Self> {
        (1..=layers).map(|layer| if layer % period == 0 { Self::Full } else { self }).collect()
    }

    /// The listed types, or else the `implied` ones. Each is this one, or full.
    pub fn read(self, keys: &mut Keys, implied: Vec<Self>) -> Checked<Vec<Self>> {
        let layers = implied.len();
        let types = keys.inspect(KEY).map_or(Ok(implied), |listed| parse(KEY, listed))?;
        require!(types.len() == layers, KEY, "has {} entries for {layers} layers", types.len());
        let is_known = types.iter().all(|kind| [Self::Full, self].contains(kind));
        require!(is_known, KEY, "can hold only {} and {}", json!(Self::Full), json!(self));
        Ok(types)
    }
}

/// Gives the sliding layers their `window`. `needs` names the keys that would state one.
pub(super) fn set_windows(
    model: &mut Architecture,
    types: &[LayerType],
    (window, needs): (Option<usize>, &str),
) -> Checked {
    require!(
        window.is_some() || !types.contains(&LayerType::Sliding),
        KEY,
        "has sliding layers, which need {needs}"
    );
    for (attention, &kind) in model.attentions_mut().zip(types) {
        attention.window = window.filter(|_| kind == LayerType::Sliding);
    }
    Ok(())
}

/// Reads the windows of a family whose sliding layers have rotary positions of their own.
pub(super) fn read_local_layers(
    keys: &mut Keys,
    model: &mut Architecture,
    (period, absent_theta): (usize, f64),
) -> Checked {
    let implied = LayerType::Sliding.with_full_every(period, model.layers.len());
    let types = LayerType::Sliding.read(keys, implied)?;
    keys.record(KEY, &types);
    let window = keys.optional_size("sliding_window", Some(4096))?;
    set_windows(model, &types, (window, "a sliding_window"))?;
    let full = model.layers[0].rotary.as_ref();
    let local = full.map(|full| crate::rotary::read_local(keys, full, absent_theta)).transpose()?;
    for (layer, _) in model.layers.iter_mut().zip(types).filter(|it| it.1 == LayerType::Sliding) {
        layer.rotary.clone_from(&local);
    }
    Ok(())
}

/// What Qwen's and SmolLM3's sliding layers need.
pub(super) const SWITCHED_WINDOW: &str = "use_sliding_window = true and a sliding_window";
