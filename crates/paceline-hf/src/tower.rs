//! The config of a model with a vision tower, whose language model has its keys under `text_config`.
//!
//! All other code sees those keys alone, and `[model.config]` sets them by their plain names.

use paceline_files::keys::{Checked, parse};
use serde_json::Value;

use crate::Json;
use crate::family::Family;

const TEXT: &str = "text_config";

/// Keys that may stand on either level, and for which the outer one wins.
const SHARED: [&str; 3] = ["tie_word_embeddings", "eos_token_id", "quantization_config"];
/// Keys that describe the whole folder.
const OUTER: [&str; 3] = ["architectures", "model_type", crate::WRITER_KEY];

/// Replaces `config` with its language model's keys, and returns the others, if it has both.
pub(crate) fn unwrap(config: &mut Json) -> Checked<Option<Json>> {
    let Some(text) = config.shift_remove(TEXT) else { return Ok(None) };
    let outer = std::mem::replace(config, parse::<Option<Json>>(TEXT, &text)?.unwrap_or_default());
    let stated = |key: &str| Some((key.into(), outer.get(key).filter(|it| !it.is_null())?.clone()));
    config.extend(SHARED.into_iter().filter_map(stated));
    Ok(Some(outer))
}

/// Puts the language model's keys, as the family `text` has them, back among the `outer` ones.
pub(crate) fn wrap(mut keys: Json, text: &Family, outer: &Json) -> Json {
    let mut whole = outer.clone();
    whole.retain(|key, _| !crate::STALE_KEYS.contains(&key.as_str()));
    for key in SHARED.into_iter().chain(["dtype", "torch_dtype"]) {
        whole.extend(keys.get(key).map(|value| (key.into(), value.clone())));
    }
    whole.extend(OUTER.into_iter().filter_map(|key| Some((key.into(), keys.shift_remove(key)?))));
    keys.insert("model_type".into(), text.model_type.into());
    keys.sort_keys();
    whole.insert(TEXT.into(), Value::Object(keys));
    whole
}
