//! Tokenizers: loading, saving, and that words and pieces give the ids of the whole text.

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use tokenizers::models::TrainerWrapper;
use tokenizers::models::bpe::BpeTrainer;

use super::super::pieces::Cutter;
use super::super::words::{Encoder, PATTERNS};
use super::*;

const FRAGMENTS: [&str; 22] = [
    "the", " the", " cat", "s", "'s", "'", " ", "  ", "\n", "\r\n", "\t", "\u{a0}", "1", "2345",
    ".", "!?", "e", "\u{301}", "猫が", "。", "</s>", "<mask>",
];

/// A BPE that has learned to merge [`FRAGMENTS`], behind the given steps.
fn trained(normalizer: Value, pre_tokenizer: Value) -> Value {
    let mut definition = byte_vocabulary::definition();
    definition["normalizer"] = normalizer;
    definition["pre_tokenizer"] = pre_tokenizer;
    definition["added_tokens"] = json!([]);
    let mut library: tokenizers::Tokenizer = definition.to_string().parse().unwrap();
    let trainer = BpeTrainer::builder().vocab_size(400).show_progress(false);
    let pairs = FRAGMENTS.iter().flat_map(|a| FRAGMENTS.map(|b| format!("{a}{b}")));
    (library.train(&mut TrainerWrapper::from(trainer.build()), pairs)).unwrap();
    let special = |text| tokenizers::AddedToken::from(text, true);
    (library.add_special_tokens([special("</s>"), special("<mask>").lstrip(true)])).unwrap();
    serde_json::to_value(library).unwrap()
}

fn byte_level(add_prefix_space: bool, use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex})
}

/// The designs of GPT-2, SmolLM, Llama 3, Qwen, Llama 2 and Mistral.
fn families() -> [Value; 6] {
    let then_bytes = |first: Value, use_regex: bool| json!({"type": "Sequence", "pretokenizers": [first, byte_level(false, use_regex)]});
    let [llama, qwen] = PATTERNS.map(|pattern| {
        json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
    });
    let digits = json!({"type": "Digits", "individual_digits": true});
    let sentence_piece = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]});
    let metaspace =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    [
        trained(Value::Null, byte_level(true, true)),
        trained(Value::Null, then_bytes(digits, true)),
        trained(Value::Null, then_bytes(llama, false)),
        trained(json!({"type": "NFC"}), then_bytes(qwen, false)),
        trained(sentence_piece, Value::Null),
        trained(Value::Null, metaspace),
    ]
}

fn load(scratch: &Scratch, definition: &Value) -> Tokenizer {
    Tokenizer::open(&scratch.write("model/tokenizer.json", definition.to_string())).unwrap()
}

/// The ids of `text` when it is cut into the smallest pieces, and the number of those.
fn in_pieces(tokenizer: &Tokenizer, text: &[&str]) -> (Vec<u32>, usize) {
    let (mut cutter, mut encoder) = (Cutter::new(tokenizer, 0), Encoder::new(tokenizer));
    let mut pieces: Vec<_> = text.iter().filter_map(|it| cutter.push(it).unwrap()).collect();
    pieces.push(cutter.finish());
    let ids = pieces.iter().flat_map(|it| it.encode(&mut encoder).unwrap());
    (ids.collect(), pieces.len())
}

#[test]
fn pieces_and_remembered_words_give_the_ids_of_the_whole_text() {
    let scratch = Scratch::new();
    let fragment = prop::sample::select(&FRAGMENTS[..]);
    let texts = (prop::collection::vec(fragment, 1500), any::<bool>()).no_shrink();
    for definition in families() {
        let tokenizer = load(&scratch, &definition);
        let check = |(mut text, has_spaces): (Vec<&str>, bool)| {
            text.retain(|fragment| has_spaces || !fragment.contains(char::is_whitespace));
            // Digits group from the start of their run, however far back that is.
            text.splice(400..400, ["12"; 700]);
            let (ids, pieces) = in_pieces(&tokenizer, &text);
            prop_assert!(pieces > 2);
            prop_assert!(ids == tokenizer.encode(&text.concat()).unwrap());
            Ok(())
        };
        let outcome = TestRunner::new(seeded(4)).run(&texts, check);
        assert!(outcome.is_ok(), "{}", definition["pre_tokenizer"]);
    }
}

#[test]
fn truncation_and_padding_in_the_file_are_ignored() {
    let scratch = Scratch::new();
    let mut definition = byte_vocabulary::definition();
    definition["truncation"] = json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0});
    definition["padding"] = json!({
        "strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "",
    });
    assert_eq!(load(&scratch, &definition).encode("abc").unwrap(), [97, 98, 99]);
}

#[test]
fn the_end_of_sequence_comes_from_the_files_beside_and_survives_saving() {
    let scratch = Scratch::new();
    let definition = trained(Value::Null, byte_level(false, true));
    assert_eq!(load(&scratch, &definition).end_of_sequence(), None);
    scratch.write("model/config.json", r#"{"eos_token_id": [5, 6]}"#);
    assert_eq!(load(&scratch, &definition).end_of_sequence(), Some(5));
    scratch.write("model/tokenizer_config.json", r#"{"eos_token": {"content": "</s>"}}"#);
    let tokenizer = load(&scratch, &definition);
    let expected = tokenizer.encode("</s>").unwrap()[0];
    assert_eq!(tokenizer.id_of(&"</s>".parse().unwrap()).unwrap(), expected);
    assert_refused(tokenizer.id_of(&"the cat".parse().unwrap()), "not one token");

    tokenizer.save(scratch.folder.path()).unwrap();
    let saved = Tokenizer::open(scratch.folder.path()).unwrap();
    assert_eq!(saved.end_of_sequence(), Some(expected));
    assert_eq!(saved.digest(), tokenizer.digest());
}

#[test]
fn saved_bytes_mean_the_same_to_the_library() {
    let scratch = Scratch::new();
    let text = String::from_iter('\0'..'\u{180}') + "🦀 <|endoftext|>";
    let ids = scratch.tokenizer.encode(&text).unwrap();
    assert_eq!(scratch.tokenizer.decode(&ids).unwrap(), text);
    scratch.tokenizer.save(scratch.folder.path()).unwrap();
    assert!(Tokenizer::open(scratch.folder.path()).unwrap().library().is_none());

    // Laid out otherwise, the file is no longer recognized, and goes through the library.
    let path = scratch.write("tokenizer.json", format!("{:#}", byte_vocabulary::definition()));
    let loaded = Tokenizer::open(&path).unwrap();
    assert!(loaded.library().is_some());
    assert_eq!(loaded.encode(&text).unwrap(), ids);
    assert_eq!((loaded.vocabulary_size(), loaded.end_of_sequence()), (257, Some(256)));
}

#[test]
fn text_is_decoded_as_its_characters_become_whole() {
    let tokenizer = Tokenizer::bytes();
    let mut text_of = tokenizer.decoder(&tokenizer.encode("né").unwrap()).unwrap();
    let pieces = [0xc3, 0xaf, 256, b'v'.into(), 0xff, b'e'.into()].map(&mut text_of);
    assert_eq!(pieces, ["", "ï", "", "v", "", "\u{fffd}e"]);
    let named = ["\n", " ", "a", "<|endoftext|>"].map(|it| tokenizer.id_of(&it.parse().unwrap()));
    assert_eq!(named.map(Result::unwrap), [10, 32, 97, 256]);
}
