//! The model families. Each maps its config keys to an [`Architecture`], and the model's names to
//! those of its files.

mod experts;
mod gemma;
mod gpt2;
mod granite;
mod layer_types;
mod llama;
mod mistral;
mod olmo;
mod phi;
mod qwen;
mod qwen3_5;
mod smollm;

use std::fmt;

use paceline_files::keys::{Checked, Problem, alternatives};
use paceline_model::Architecture;
use serde_json::Value;

use super::Json;
use super::json::Keys;

static FAMILIES: &[&Family] = &[
    &llama::LLAMA,
    &gpt2::GPT2,
    &qwen::QWEN2,
    &qwen::QWEN3,
    &mistral::MISTRAL,
    &smollm::SMOLLM3,
    &phi::PHI3,
    &olmo::OLMO2,
    &olmo::OLMO3,
    &granite::GRANITE,
    &gemma::GEMMA3_TEXT,
    &gemma::GEMMA3,
    &qwen3_5::QWEN3_5_TEXT,
    &qwen3_5::QWEN3_5,
    &qwen::QWEN3_MOE,
    &olmo::OLMOE,
    &mistral::MIXTRAL,
    &granite::GRANITE_MOE,
    &qwen3_5::QWEN3_5_MOE_TEXT,
    &qwen3_5::QWEN3_5_MOE,
];

/// All that differs between families.
pub(super) struct Family {
    pub model_type: &'static str,
    /// The class that transformers loads the model with.
    pub class: &'static str,
    pub layers_key: &'static str,
    /// The key of the longest sequence that the model is meant for.
    pub positions_key: &'static str,
    /// Brings keys with several spellings to one, so that an override meets the key it means.
    pub normalize: fn(&mut Json),
    /// Brings them to the spelling that an export needs, if that is another.
    pub respell: fn(&mut Json),
    /// The keys that have an entry for each layer, each with those that it follows from if absent.
    pub lists: &'static [(&'static str, &'static [&'static str])],
    /// Reads the keys, with transformers' defaults for those that are absent.
    pub read: fn(&mut Keys) -> Checked<Architecture>,
    pub names: &'static Names,
    /// The starts of the bare names of tensors that are no part of the language model.
    pub foreign: &'static [&'static str],
    /// What differs where a vision tower stands beside the language model.
    pub tower: Option<Tower>,
}

/// A model with a vision tower, whose language model has its keys under `text_config`.
#[derive(Clone, Copy)]
pub(super) struct Tower {
    /// The family of that language model alone.
    pub text: &'static Family,
    /// What the files put before the names of its tensors, and before that of its head.
    pub stored_prefixes: [&'static str; 2],
}

/// For each module of the model, the files' module, or one for each matrix that is merged in it. A `*`
/// stands for each expert's number.
pub(super) type Modules = &'static [(&'static str, &'static [&'static str])];

/// How a family names and lays out its weights.
pub(super) struct Names {
    /// Before every name but the head's. A model that was saved without its head lacks it.
    pub prefix: &'static str,
    /// The list of blocks, as in `layers.0.`.
    pub blocks: &'static str,
    /// The first of these tables that has a module names it.
    pub modules: &'static [Modules],
    /// The router and the experts as transformers 5 holds them, and may store them: each stack of
    /// matrices as one parameter. PEFT goes by these.
    pub stacked: Modules,
    /// Whether the blocks' matrices are stored `[in, out]`.
    pub transposed: bool,
    /// The endings of stored buffers that are no weights.
    pub buffers: &'static [&'static str],
}

/// The family of a config's `model_type`.
pub(super) fn named(model_type: Option<&Value>) -> Checked<&'static Family> {
    let found = FAMILIES.iter().find(|family| model_type.is_some_and(|t| t == family.model_type));
    found.copied().ok_or_else(|| {
        let known = alternatives(FAMILIES.iter().map(|family| format!("{:?}", family.model_type)));
        let fault = model_type.map_or("is missing".into(), |t| format!("{t} is not supported"));
        Problem::new("model_type", format!("{fault}; it must be {known}"))
    })
}

impl fmt::Debug for Family {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.model_type)
    }
}
