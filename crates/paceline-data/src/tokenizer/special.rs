//! The tokens that stand outside a tokenizer's model: added ones, and those put before a text.

use serde_json::{Map, Value, json};
use tokenizers::{AddedToken, Encoding};

use super::files::Source;
use crate::Rules;

/// The keys of `tokenizer_config.json` that name a special token, in transformers' order.
const NAMED: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
const LISTS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];
const DECODER: &str = "added_tokens_decoder";

/// The text of a token that is written as a string, or as an object with its options.
pub(super) fn content(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// Takes the older `special_tokens_map.json` into `tokenizer_config.json`. transformers lets the
/// map's named tokens win, but reads it only where the configuration has no list of added tokens.
pub(super) fn merge_map(
    configuration: &mut Map<String, Value>,
    map: &Map<String, Value>,
    rules: Rules,
) {
    let is_read = rules == Rules::First || !configuration.contains_key(DECODER);
    for (key, token) in map.iter().filter(|(key, _)| is_read || *key == "eos_token") {
        let wins = is_read && rules != Rules::First && !LISTS.contains(&key.as_str());
        if wins || !configuration.contains_key(key) {
            configuration.insert(key.clone(), token.clone());
        }
    }
}

/// Adds the tokens that only the files beside `tokenizer.json` list, with the ids and options that
/// transformers gives them. Returns whether that changed anything.
pub(super) fn add_listed(
    library: &mut tokenizers::Tokenizer,
    source: &Source,
) -> tokenizers::Result<bool> {
    let special = special_tokens(&source.configuration);
    let is_special = |text: &str| special.iter().any(|token| token.content == text);
    let mut numbered = Vec::new();
    if let Some(Value::Object(decoder)) = source.configuration.get(DECODER) {
        for (id, token) in decoder {
            let (Ok(id), Some(token)) = (id.parse::<u64>(), added_token(token, false)) else {
                return Err(
                    format!("{DECODER} has {id:?}: {token}, which is no id with a token").into()
                );
            };
            numbered.push((id, token));
        }
    } else {
        let known = library.get_added_tokens_decoder();
        for (text, id) in &source.added_tokens {
            let id = id.as_u64().filter(|&id| !known.contains_key(&(id as u32)));
            numbered.extend(id.map(|id| (id, AddedToken::from(text, is_special(text)))));
        }
    }
    numbered.sort_by_key(|(id, _)| *id);
    let before = library.get_added_tokens_decoder();
    let mut tokens: Vec<AddedToken> = numbered.into_iter().map(|(_, token)| token).collect();
    tokens.retain(|token| !before.values().any(|known| known == token));
    tokens.iter_mut().for_each(|token| token.special |= is_special(&token.content));
    for token in &special {
        if !before.values().chain(&tokens).any(|known| known.content == token.content) {
            tokens.push(token.clone());
        }
    }
    Ok(!tokens.is_empty() && library.add_tokens(tokens)? > 0)
}

fn special_tokens(configuration: &Map<String, Value>) -> Vec<AddedToken> {
    let named = NAMED.into_iter().filter_map(|key| configuration.get(key));
    let is_models_own = |key: &str| key.ends_with("_token") && !NAMED.contains(&key);
    let models_own = configuration.iter().filter(|(key, _)| is_models_own(key)).map(|(_, it)| it);
    let listed = LISTS.into_iter().filter_map(|key| configuration.get(key)).flat_map(|list| {
        let by_name = list.as_object().into_iter().flat_map(Map::values);
        list.as_array().into_iter().flatten().chain(by_name)
    });
    let all = named.chain(models_own).chain(listed).filter_map(|token| added_token(token, true));
    all.map(|token| token.special(true)).collect()
}

fn added_token(token: &Value, is_special: bool) -> Option<AddedToken> {
    let option = |name: &str, absent| token.get(name).and_then(Value::as_bool).unwrap_or(absent);
    let is_special = option("special", is_special);
    let token = AddedToken::from(content(token)?, is_special)
        .single_word(option("single_word", false))
        .lstrip(option("lstrip", false))
        .rstrip(option("rstrip", false))
        .normalized(option("normalized", !is_special));
    Some(token)
}

/// The ids that the tokenizer's post-processor puts before a text.
pub(super) fn start_of_text(library: &tokenizers::Tokenizer) -> tokenizers::Result<Vec<u32>> {
    let word = Encoding::from_tokens(vec![tokenizers::Token::new(0, "a".into(), (0, 1))], 0);
    let text = library.post_process(word, None, true)?;
    let count = text.get_special_tokens_mask().iter().take_while(|&&added| added == 1).count();
    Ok(text.get_ids()[..count].to_vec())
}

/// A post-processor that puts this token, given by its id and its text, before each text.
pub(super) fn starting_with(token: Option<(u32, String)>) -> Value {
    let sequence = |name: &str| {
        let start =
            token.iter().map(|(_, text)| json!({"SpecialToken": {"id": text, "type_id": 0}}));
        start.chain([json!({"Sequence": {"id": name, "type_id": 0}})]).collect::<Vec<_>>()
    };
    let entry = |(id, text): &(u32, String)| {
        (text.clone(), json!({"id": text, "ids": [id], "tokens": [text]}))
    };
    json!({
        "type": "TemplateProcessing",
        "single": sequence("A"),
        "pair": ([sequence("A"), sequence("B")].concat()),
        "special_tokens": token.iter().map(entry).collect::<Map<_, _>>(),
    })
}
