//! Updates a config's special token ids and maximum length to match the training.

use paceline_model::RotaryScaling;
use serde_json::{Value, json};

use crate::config::{one_or_list, token_ids};
use crate::{Json, ModelConfig};

/// Keys that hold token ids, beside those that end in `_token_id`.
const ID_LISTS: [&str; 3] = ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"];

impl ModelConfig {
    /// Drops each special id that `is_stale`, given the id's key, from the config and from the
    /// generation config. A stale padding row would be a word that is never learned.
    pub fn drop_special_ids(&mut self, is_stale: &dyn Fn(&str, u32) -> bool) {
        for json in [&mut self.json, &mut self.generation] {
            drop_stale(json, is_stale);
        }
        self.eos.retain(|&id| !is_stale("eos_token_id", id));
        if self
            .architecture
            .padding_row
            .take_if(|row| is_stale("pad_token_id", *row as u32))
            .is_some()
        {
            self.json.insert("pad_token_id".into(), Value::Null);
        }
    }

    /// Names the token that texts begin with.
    pub fn set_begin_of_sequence(&mut self, id: u32) {
        self.json.insert("bos_token_id".into(), id.into());
        self.generation.shift_remove("bos_token_id");
    }

    /// Whether the config names a token that texts begin with.
    pub fn has_begin_of_sequence(&self) -> bool {
        self.json.get("bos_token_id").is_some_and(Value::is_u64)
    }

    /// Adds `id` to the tokens that end generation. It goes first, since a later run takes the
    /// first one as its default end of document.
    pub fn stop_at(&mut self, id: u32) {
        if !self.eos.contains(&id) {
            self.eos.insert(0, id);
        }
    }

    /// States that the model takes sequences of `length`. Returns the shorter length that it
    /// stated, if it did. Learned positions are a table of fixed size, and stay as they are.
    pub fn allow_length(&mut self, length: usize) -> Option<usize> {
        let stated = self.max_positions();
        if length <= stated || self.architecture.learned_positions.is_some() {
            return None;
        }
        // LongRoPE's amplitude would follow the new length, unless it is stated.
        let mut scalings = self.architecture.layers.iter().filter_map(|it| it.rotary.as_ref());
        let amplitude = scalings.find_map(|rotary| match rotary.scaling {
            RotaryScaling::LongRope { amplitude, .. } => Some(amplitude),
            _ => None,
        });
        if let Some((amplitude, scaling)) = amplitude.zip(self.json.get_mut("rope_scaling")) {
            scaling["attention_factor"] = amplitude.into();
        }
        self.json.insert(self.family.positions_key.into(), length.into());
        Some(stated)
    }

    /// The ids at which sampling stops: those of the config and of the generation config.
    pub fn stop_tokens(&self) -> Vec<u32> {
        let mut ids = self.eos.clone();
        let more = self.generation.get("eos_token_id").and_then(|ids| token_ids(ids).ok());
        ids.extend(more.into_iter().flatten().filter(|id| !self.eos.contains(id)));
        ids
    }

    /// The `generation_config.json`: the original's settings, and the special ids.
    pub fn generation_json(&self) -> Json {
        let mut json = self.generation.clone();
        json.shift_remove("transformers_version");
        json.insert("eos_token_id".into(), one_or_list(&self.stop_tokens()));
        for key in ["bos_token_id", "pad_token_id"] {
            if let Some(id) = self.json.get(key).filter(|id| id.is_u64()) {
                json.entry(key).or_insert(id.clone());
            }
        }
        json.sort_keys();
        json
    }
}

fn drop_stale(json: &mut Json, is_stale: &dyn Fn(&str, u32) -> bool) {
    let holds_ids = |key: &str| key.ends_with("_token_id") || ID_LISTS.contains(&key);
    for (key, value) in json.iter_mut().filter(|(key, _)| holds_ids(key)) {
        let has_stale =
            |ids: &Value| token_ids(ids).is_ok_and(|ids| ids.iter().any(|&id| is_stale(key, id)));
        match value {
            Value::Array(items) => items.retain(|item| !has_stale(item)),
            _ if has_stale(value) => *value = Value::Null,
            _ => {}
        }
        if *value == json!([]) {
            *value = Value::Null;
        }
    }
}
