//! Granite: Llama with four constant factors.

use paceline_files::keys::Checked;
use paceline_model::{Architecture, Multipliers};

use super::Family;
use super::llama::{DEFAULTS, derived, read_attention_bias, read_mlp_bias, read_shared};
use crate::json::Keys;

pub(super) static GRANITE: Family = derived("granite", "GraniteForCausalLM", read);

fn read(keys: &mut Keys) -> Checked<Architecture> {
    let mut model = read_shared(keys, &DEFAULTS)?;
    read_attention_bias(keys, &mut model)?;
    read_mlp_bias(keys, &mut model)?;
    model.multipliers = Multipliers {
        embedding: keys.positive("embedding_multiplier", 1.0)? as f32,
        residual: keys.positive("residual_multiplier", 1.0)? as f32,
        logits: keys.positive("logits_scaling", 1.0)?.recip() as f32,
    };
    let scale = keys.positive("attention_multiplier", 1.0)? as f32;
    model.attentions_mut().for_each(|attention| attention.scale = Some(scale));
    Ok(model)
}
