//! Applies `[model.config]` to a model's own config.

use serde_json::Value;

use crate::family::Family;
use crate::{Json, rotary};

/// Brings `overrides` to the spelling in which the keys of `family` are read.
pub(crate) fn normalize(family: &Family, overrides: &mut Json) {
    if let Some(Value::Object(text)) = overrides.get("text_config").cloned() {
        overrides.shift_remove("text_config");
        overrides.extend(text);
    }
    (family.normalize)(overrides);
}

/// Changes `json` by the `overrides`. Both are normalized.
pub(crate) fn apply(family: &Family, json: &mut Json, overrides: &Json) {
    if overrides.get("vocab_size").is_some_and(|size| json.get("vocab_size") != Some(size)) {
        count_padding_from_the_start(json);
    }
    fit_lists(family, json, overrides);
    let mut overrides = overrides.clone();
    rotary::complete_override(json, &mut overrides);
    overrides.iter().for_each(|(key, value)| override_key(json, key, value));
}

/// A list with an entry for each layer is cut with the layers. It would defeat an override that
/// adds layers or changes what the list follows from, so it then goes.
fn fit_lists(family: &Family, json: &mut Json, overrides: &Json) {
    let layers = overrides.get(family.layers_key).and_then(Value::as_u64).map(|it| it as usize);
    for &(key, sources) in family.lists {
        let changes = |key: &&str| overrides.get(*key).is_some_and(|it| json.get(*key) != Some(it));
        let is_outdated = sources.iter().any(changes);
        let Some(Value::Array(entries)) = json.get_mut(key) else { continue };
        entries.truncate(layers.unwrap_or(usize::MAX));
        if is_outdated || layers > Some(entries.len()) {
            json.shift_remove(key);
        }
    }
}

/// A table that names no type changes only the keys that it has, so that a scaling factor can be
/// set alone. TOML has no null, so the string "null" stands for it.
fn override_key(json: &mut Json, key: &str, value: &Value) {
    match (json.get_mut(key), value) {
        (Some(Value::Object(old)), Value::Object(new)) if !new.contains_key("rope_type") => {
            old.extend(new.clone());
        }
        _ => {
            let value = if value == "null" { Value::Null } else { value.clone() };
            json.insert(key.to_owned(), value);
        }
    }
}

/// A negative id counts from the vocabulary's end, and would become one of the rows that it gains.
fn count_padding_from_the_start(json: &mut Json) {
    let number = |key| json.get(key).and_then(Value::as_i64);
    if let (Some(id @ ..0), Some(size)) = (number("pad_token_id"), number("vocab_size")) {
        json.insert("pad_token_id".into(), size.saturating_add(id).into());
    }
}
