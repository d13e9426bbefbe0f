//! SmolLM3: Llama with some layers that have no rotary positions.

use paceline_files::keys::{Checked, require};
use paceline_model::Architecture;

use super::Family;
use super::layer_types::{self, LayerType, SWITCHED_WINDOW, set_windows};
use super::llama::{DEFAULTS, Defaults, derived, read_attention_bias, read_mlp_bias, read_shared};
use crate::json::Keys;
use crate::rotary;

/// Despite its name, a 1 in this list is a layer that has rotary positions.
const ROTATED: &str = "no_rope_layers";
const INTERVAL: &str = "no_rope_layer_interval";

pub(super) static SMOLLM3: Family = Family {
    lists: &[
        (ROTATED, &[INTERVAL]),
        (layer_types::KEY, &[ROTATED, INTERVAL, "use_sliding_window", "sliding_window"]),
    ],
    ..derived("smollm3", "SmolLM3ForCausalLM", read)
};

fn read(keys: &mut Keys) -> Checked<Architecture> {
    let defaults = Defaults {
        vocabulary: 128_256,
        hidden: 2048,
        layers: 36,
        heads: 16,
        kv_heads: Some(4),
        max_positions: 32_768,
        tied: true,
        padding_row: Some(128_004),
        rotary: rotary::Defaults::with_theta(2e6),
        ..DEFAULTS
    };
    let mut model = read_shared(keys, &defaults)?;
    read_attention_bias(keys, &mut model)?;
    read_mlp_bias(keys, &mut model)?;

    let (layers, interval) = (model.layers.len(), keys.size(INTERVAL, 4)?);
    let implied = || (1..=layers).map(|layer| u8::from(layer % interval != 0)).collect();
    let rotated: Vec<u8> = keys.get(ROTATED, None)?.unwrap_or_else(implied);
    require!(rotated.len() >= layers, ROTATED, "has {} entries for {layers} layers", rotated.len());
    keys.record(ROTATED, &rotated);
    for (layer, &is_rotated) in model.layers.iter_mut().zip(&rotated) {
        layer.rotary.take_if(|_| is_rotated == 0);
    }

    let used = keys.get("use_sliding_window", false)?;
    let window = keys.optional_size("sliding_window", None)?.filter(|_| used);
    let implied = rotated[..layers].iter().map(|&is_rotated| match window {
        Some(_) if is_rotated == 0 => LayerType::Sliding,
        _ => LayerType::Full,
    });
    let types = LayerType::Sliding.read(keys, implied.collect())?;
    keys.record(layer_types::KEY, &types);
    set_windows(&mut model, &types, (window, SWITCHED_WINDOW)).map(|()| model)
}
