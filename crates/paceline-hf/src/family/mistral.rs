//! Mistral: Llama with one sliding window for all layers.

use paceline_files::keys::{Checked, require};
use paceline_model::Architecture;

use super::Family;
use super::llama::{Defaults, derived, read_shared};
use crate::json::Keys;

pub(super) static MISTRAL: Family = derived("mistral", "MistralForCausalLM", read);

fn read(keys: &mut Keys) -> Checked<Architecture> {
    let defaults = Defaults {
        vocabulary: 32_000,
        ffn: 14_336,
        kv_heads: Some(8),
        head_dim: None,
        max_positions: 131_072,
    };
    let mut model = read_shared(&MISTRAL, keys, &defaults)?;
    require!(
        keys.inspect("layer_types").is_none(),
        "layer_types",
        "makes this a Ministral to transformers, and that family is not supported"
    );
    let window = keys.optional_size("sliding_window", Some(4096))?;
    model.layers.iter_mut().for_each(|layer| layer.attention.window = window);
    Ok(model)
}
