//! The `"bytes"` tokenizer in Hugging Face's terms, so that an exported model can carry it.

use serde_json::{Map, Value, json};

/// The id that follows the 256 bytes.
pub(super) const END_OF_DOCUMENT: u32 = 256;
const END_OF_DOCUMENT_TEXT: &str = "<|endoftext|>";

/// How the vocabulary spells each byte. The byte-level alphabet keeps visible Latin-1 characters,
/// and moves the others past 255.
fn symbols() -> impl Iterator<Item = String> {
    let mut stand_ins = '\u{100}'..;
    (0..=u8::MAX).map(move |byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff => char::from(byte).to_string(),
        _ => String::from_iter(stand_ins.next()),
    })
}

/// A byte-level BPE with no merges, in which each byte's id is its value.
pub(super) fn definition() -> Value {
    let vocabulary: Map<_, _> = symbols().zip((0..).map(|id: u32| id.into())).collect();
    let byte_level = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    });
    json!({
        "version": "1.0",
        "added_tokens": [{
            "id": END_OF_DOCUMENT, "content": END_OF_DOCUMENT_TEXT, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    })
}

/// Its `tokenizer_config.json`. Text that spells the end-of-document token is bytes like any other.
pub(super) fn configuration() -> Map<String, Value> {
    Map::from_iter([
        ("eos_token".to_owned(), END_OF_DOCUMENT_TEXT.into()),
        ("split_special_tokens".to_owned(), true.into()),
        ("clean_up_tokenization_spaces".to_owned(), false.into()),
    ])
}
