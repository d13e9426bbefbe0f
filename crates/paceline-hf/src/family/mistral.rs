//! Mistral: Llama with one sliding window for all layers.

use paceline_files::keys::{Checked, require};
use paceline_model::Architecture;

use super::Family;
use super::llama::{DEFAULTS, Defaults, derived, read_shared};
use crate::json::Keys;

pub(super) static MISTRAL: Family = derived("mistral", "MistralForCausalLM", read);

fn read(keys: &mut Keys) -> Checked<Architecture> {
    let defaults = Defaults { ffn: 14_336, kv_heads: Some(8), max_positions: 131_072, ..DEFAULTS };
    let mut model = read_shared(keys, &defaults)?;
    require!(
        keys.inspect("layer_types").is_none(),
        "layer_types",
        "makes this a Ministral to transformers, and that family is not supported"
    );
    let window = keys.optional_size("sliding_window", Some(4096))?;
    model.attentions_mut().for_each(|attention| attention.window = window);
    Ok(model)
}
