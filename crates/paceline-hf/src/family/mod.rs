//! The model families. Each maps its config keys to an [`Architecture`], and the model's names to
//! those of its files.

mod gpt2;
mod llama;
mod mistral;
mod qwen;

use std::fmt;

use paceline_files::keys::{Checked, Problem, alternatives};
use paceline_model::Architecture;
use serde_json::Value;

use super::Json;
use super::json::Keys;

static FAMILIES: [&Family; 5] =
    [&llama::LLAMA, &gpt2::GPT2, &qwen::QWEN2, &qwen::QWEN3, &mistral::MISTRAL];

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
    /// Reads the keys, with transformers' defaults for those that are absent.
    pub read: fn(&mut Keys) -> Checked<Architecture>,
    pub names: &'static Names,
}

/// How a family names and lays out its weights.
pub(super) struct Names {
    /// Before every name but the head's. A model that was saved without its head lacks it.
    pub prefix: &'static str,
    /// The list of blocks, as in `layers.0.`.
    pub blocks: &'static str,
    /// For each module of the model, the files' module, or one for each matrix that is merged in it.
    pub modules: &'static [(&'static str, &'static [&'static str])],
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
