//! From rows in every form and format to tokens and targets.

use std::io::Write;
use std::sync::Arc;

use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::templates::PLAIN;
use super::*;
use crate::examples::{Example, Reader, peek};
use crate::kinds::Kind;
use crate::tokenize::Input;

const ONE_TURN: &str = "<user>q<end>\n<assistant>«a<end>»\n";

/// A folder whose tokenizer has the template [`PLAIN`].
fn scratch() -> Scratch {
    let mut scratch = Scratch::new();
    scratch.tokenizer.set_chat_template(&scratch.write("plain.jinja", PLAIN)).unwrap();
    scratch
}

fn settings(mut keys: Value) -> Settings {
    (keys["train"], keys["sequence_length"]) = (json!("rows"), json!(8));
    serde_json::from_value(keys).unwrap()
}

fn input(path: PathBuf) -> Input {
    let Ok(Kind::Documents(layout)) = Kind::of(&path, Format::Auto, Rules::CURRENT) else {
        panic!("not rows")
    };
    Input { path, layout }
}

/// An example's tokens, with each run of targets in « and », and $ for the EOS.
fn shown(tokenizer: &Tokenizer, Example { tokens, is_target }: &Example) -> String {
    let labelled: Vec<_> = tokens.iter().zip(is_target).collect();
    let runs = labelled.chunk_by(|a, b| a.1 == b.1).map(|run| {
        let ids: Vec<u32> = run.iter().map(|&(&id, _)| if id == 256 { 36 } else { id }).collect();
        let text = tokenizer.decode(&ids).unwrap();
        if *run[0].1 { format!("«{text}»") } else { text }
    });
    runs.collect()
}

/// The examples of a file, and then the warnings.
fn read(scratch: &Scratch, path: PathBuf, keys: Value) -> Result<Vec<String>> {
    let (settings, mut examples, mut notes) = (settings(keys), Vec::new(), Vec::new());
    let input = input(path);
    assert_ne!(peek(&input.path, input.layout, &settings)?, Holds::Documents);
    let progress = &mut |progress: Progress| {
        // That is true of every chat in `PLAIN`.
        if let Progress::Note(note) = progress
            && !note.contains("\"<end>\", which is not one token")
        {
            notes.push(note.to_owned());
        }
    };
    Reader::new(&settings, &scratch.tokenizer, 256)?.read(&[input], progress, &mut |row| {
        examples.extend(row.examples.iter().map(|it| shown(&scratch.tokenizer, it)));
        Ok(())
    })?;
    Ok([examples, notes].concat())
}

fn read_row(row: Value, keys: Value) -> Result<Vec<String>> {
    let scratch = scratch();
    read(&scratch, scratch.write("rows.jsonl", row.to_string()), keys)
}

fn turns(texts: &[&str]) -> Value {
    let turn = |text: &&str| json!({"role": if *text < "n" { "assistant" } else { "user" }, "content": text});
    texts.iter().map(turn).collect()
}

#[test]
fn every_form_of_one_chat_gives_the_same_example() {
    let share_gpt = json!([{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]);
    let padded = json!([
        {"role": "user", "content": [{"type": "text", "text": "q", "image": null}], "tool_calls": null},
        {"role": "assistant", "content": "a", "tool_calls": [], "name": null},
    ]);
    for row in [
        json!({"messages": turns(&["q", "a"]), "prompt": "q", "id": 1}),
        json!({"messages": turns(&["q", "a"]).to_string(), "tools": "", "images": []}),
        json!({"messages": padded, "tools": null, "text": null, "chosen": null, "rejected": null}),
        json!({"conversations": share_gpt, "system": ""}),
        json!({"prompt": turns(&["q"]), "completion": turns(&["a"])}),
        json!({"prompt": turns(&["q"]), "completion": "a"}),
        json!({"prompt": "q", "completion": turns(&["q", "a"])}),
        json!({"instruction": "q", "input": "", "output": "a"}),
    ] {
        assert_eq!(read_row(row.clone(), json!({})).unwrap(), [ONE_TURN], "{row}");
    }
    let keys = json!({"prompt_field": "text", "completion_field": "answer", "as_chat": true});
    assert_eq!(read_row(json!({"text": "q", "answer": "a"}), keys).unwrap(), [ONE_TURN]);
    let alpaca = json!({"instruction": "q", "input": "r", "output": 4, "system": "s", "history": [["o", "b"]]});
    assert_eq!(
        read_row(alpaca, json!({})).unwrap(),
        [
            "<system>s<end>\n<user>o<end>\n<assistant>b<end>\n<user>q\n\nr<end>\n<assistant>«4<end>»\n"
        ]
    );
}

#[test]
fn loss_on_and_the_prompt_choose_the_targets() {
    let chat = json!({"messages": turns(&["q", "a", "r", "b"])});
    let last = "<user>q<end>\n<assistant>a<end>\n<user>r<end>\n<assistant>«b<end>»\n";
    assert_eq!(read_row(chat.clone(), json!({"loss_on": "last_answer"})).unwrap(), [last]);
    let split = json!({"prompt": turns(&["q", "a", "r"]), "completion": turns(&["b"])});
    assert_eq!(read_row(split, json!({})).unwrap(), [last]);
    let mut weighted = chat;
    weighted["messages"][1]["weight"] = json!(0);
    assert_eq!(read_row(weighted, json!({})).unwrap(), [last]);
    let all = || json!({"loss_on": "all"});
    assert_eq!(read_row(json!({"messages": turns(&["q"])}), all()).unwrap(), ["<«user>q<end>\n»"]);
    assert_eq!(read_row(json!({"prompt": "qr", "completion": "a"}), all()).unwrap(), ["q«ra$»"]);
}

#[test]
fn a_token_that_spans_prompt_and_answer_is_a_target() {
    let mut scratch = Scratch::new();
    let mut definition = byte_vocabulary::definition();
    definition["model"]["vocab"]["<|endoftext|>"] = json!(256);
    definition["model"]["vocab"][">a"] = json!(257);
    definition["model"]["merges"] = json!([[">", "a"]]);
    definition["post_processor"] =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    scratch.tokenizer =
        Tokenizer::open(&scratch.write("tokenizer.json", definition.to_string())).unwrap();
    scratch.tokenizer.set_chat_template(&scratch.write("plain.jinja", PLAIN)).unwrap();
    scratch.tokenizer.set_start(&StartOfDocument::Token(Token::Id(256))).unwrap();
    let rows = [
        json!({"prompt": "q>", "completion": "ab"}),
        json!({"messages": turns(&["q", "ab", "r", " b"])}),
    ];
    let path = scratch.write("rows.json", json!(rows).to_string());
    assert_eq!(
        read(&scratch, path, json!({})).unwrap(),
        ["$q«>ab$»", "<user>q<end>\n<assistant«>ab<end>»\n<user>r<end>\n<assistant>« b<end>»\n"]
    );
}

#[test]
fn a_pair_gives_two_examples_with_or_without_a_stated_prompt() {
    let (chosen, rejected) = (turns(&["q", "c", "r", "a"]), turns(&["q", "c", "r", "b"]));
    let expected = ["a", "b"].map(|answer| {
        format!("<user>q<end>\n<assistant>c<end>\n<user>r<end>\n<assistant>«{answer}<end>»\n")
    });
    let prompt = turns(&["q", "c", "r"]);
    for row in [
        json!({"prompt": prompt, "chosen": turns(&["a"]), "rejected": turns(&["b"])}),
        json!({"prompt": prompt, "chosen": "a", "rejected": "b"}),
        json!({"conversations": prompt, "chosen": chosen[3], "rejected": rejected[3]}),
        json!({"chosen": chosen, "rejected": rejected}),
        json!({"prompt": "q", "chosen": chosen, "rejected": rejected, "messages": chosen}),
    ] {
        assert_eq!(read_row(row.clone(), json!({})).unwrap(), expected, "{row}");
    }
    for row in [
        json!({"prompt": "é is", "chosen": " à", "rejected": " è"}),
        json!({"chosen": "é is à", "rejected": "é is è"}),
    ] {
        assert_eq!(read_row(row, json!({})).unwrap(), ["é is« à$»", "é is« è$»"]);
    }
}

#[test]
fn tables_and_compressed_files_give_the_same_examples() {
    let scratch = scratch();
    let messages = turns(&["q", "a"]).to_string();
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    write!(packed, "{{\"instruction\": \"q\", \"input\": NaN, \"output\": \"a\"}}").unwrap();
    let quoted = format!("\"{}\"", messages.replace('"', "\"\""));
    for (name, content) in [
        ("a.jsonl.gz", packed.finish().unwrap()),
        ("part-00000", format!("{{\"messages\": {messages}}}\n").into()),
        ("a.csv", format!("id,messages\r\n1,{quoted}\r\n").into()),
        ("b.csv", format!("prompt,completion\nq,{quoted}\n").into()),
        ("c.csv", "\u{feff}My rows\n\nOutput; Instruction; Input\na; q; \n;;\n".into()),
        ("d.tsv", "instruction\toutput\nq\ta\n".into()),
    ] {
        assert_eq!(
            read(&scratch, scratch.write(name, content), json!({})).unwrap(),
            [ONE_TURN],
            "{name}"
        );
    }
    let printed = scratch.write("e.csv", "messages,id\n\"[{'role': 'user', 'content': 'q'}]\",1\n");
    assert_refused(read(&scratch, printed, json!({})), "line 2: a cell holds messages as Python");
}

#[test]
fn parquet_gives_nested_messages_without_the_nulls_that_it_adds() {
    let schema = "message rows { required group messages (LIST) { repeated group list {
        required group element {
            required binary role (UTF8);
            optional binary content (JSON);
            optional group tool_calls (LIST) { repeated group list { required group element {
                required binary name (UTF8);
                required group arguments { optional binary a (UTF8); optional binary b (UTF8); }
            } } }
        } } } }";
    // Each column's values, with their levels of definition and of repetition.
    let columns: [(&[&str], [i16; 2]); 5] = [
        (&["user", "assistant"], [1, 1]),
        (&["\"q\""], [2, 1]),
        (&["f"], [1, 3]),
        (&[], [1, 3]),
        (&["x"], [1, 4]),
    ];
    let scratch = scratch();
    let (path, schema) = (scratch.path("a.parquet"), Arc::new(parse_message_type(schema).unwrap()));
    let file = fs::File::create(&path).unwrap();
    let mut writer = SerializedFileWriter::new(file, schema, Default::default()).unwrap();
    for _ in 0..2 {
        let mut group = writer.next_row_group().unwrap();
        for (values, defined) in &columns {
            let values: Vec<ByteArray> = values.iter().map(|&it| it.into()).collect();
            let mut column = group.next_column().unwrap().unwrap();
            column
                .typed::<ByteArrayType>()
                .write_batch(&values, Some(defined), Some(&[0, 1]))
                .unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    writer.close().unwrap();
    let call = r#"<call>{"name": "f", "arguments": {"b": "x"}}</call>"#;
    let expected = format!("<user>q<end>\n<assistant>«{call}<end>»\n");
    assert_eq!(read(&scratch, path, json!({})).unwrap(), [expected.as_str(); 2]);
}

#[test]
fn rows_keep_their_order_and_a_bad_one_is_named_by_line() {
    let scratch = scratch();
    let rows: String =
        (0..3000).map(|it| format!("{{\"prompt\": \"q\",\r\n\"completion\": {it}}}\r\n")).collect();
    let expected: Vec<_> = (0..3000).map(|it| format!("q«{it}$»")).collect();
    assert_eq!(read(&scratch, scratch.write("a.jsonl", &rows), json!({})).unwrap(), expected);
    let path =
        scratch.write("b.jsonl", rows + "{\"prompt\": \"q\", \"completion\": null}\n{broken");
    assert_refused(
        read(&scratch, path, json!({})),
        "b.jsonl: line 6001, row 3001: the row holds no example",
    );
}

#[test]
fn bad_rows_are_refused_with_the_way_out() {
    let with = |message: Value| json!({"messages": [turns(&["q"])[0], message]});
    let image = json!([{"type": "image_url", "image_url": {"url": "a.png"}}]);
    let call = json!([{"function": {"name": "f", "arguments": "{a: 1}"}}]);
    for (row, expected) in [
        (
            with(json!({"role": "robot", "content": "a"})),
            "row 1: message 2 of \"messages\": unknown role \"robot\"; use",
        ),
        (with(json!({"role": "assistant", "content": image})), "type \"image_url\", and only text"),
        (with(json!({"role": "assistant", "content": null})), "it has no content"),
        (with(json!({"role": "assistant", "content": 1.5})), "its content is a number"),
        (with(json!({"role": "assistant", "content": "a", "weight": 0.5})), "its weight is 0.5"),
        (
            with(json!({"role": "assistant", "tool_calls": call})),
            "arguments is a string that is not JSON",
        ),
        (with(json!({"speaker": "a"})), "give it \"role\" and \"content\""),
        (json!({"messages": turns(&["q", "a"]), "image": "a.png"}), "the row has \"image\""),
        (
            json!({"messages": turns(&["q"])}),
            "no target, since its chat has no turn of the assistant",
        ),
        (json!({"messages": []}), "no target"),
        (json!({"messages": turns(&["a"; 2001])}), "the limit is 2000"),
        (
            json!({"prompt": turns(&["q", "a"]), "completion": turns(&["r"])}),
            "its completion has no turn",
        ),
        (json!({"prompt": "", "completion": ""}), "no target"),
        (
            json!({"prompt": "q", "completion": "a", "label": false}),
            "keep only the rows whose label",
        ),
        (json!({"chosen": "a", "rejected": "b"}), "the pair has no prompt"),
        (
            json!({"question": "q", "chosen": "It is", "rejected": "It was"}),
            "data.prompt_field = \"question\"",
        ),
        (
            json!({"prompt": "q", "chosen": turns(&["a"]), "rejected": []}),
            "rejected: the example has no target",
        ),
    ] {
        assert_refused(read_row(row, json!({})), expected);
    }
    let misspelt = json!({"prompt_field": "qestion", "completion_field": "answer"});
    assert_refused(
        read_row(json!({"question": "q", "answer": "a"}), misspelt),
        "keys are [\"question\", \"answer\"]",
    );
    let spelled = json!({"messages": turns(&["q<|endoftext|>", "a"])});
    assert_refused(
        read_row(spelled, json!({"split_special_tokens": true})),
        "cannot make plain text",
    );
    let bare = Scratch::new();
    let path = bare.write("a.jsonl", json!({"messages": turns(&["q", "a"])}).to_string());
    assert_refused(
        read(&bare, path, json!({})),
        "a.jsonl: line 1, row 1: the tokenizer has no chat template",
    );
}

#[test]
fn what_a_template_leaves_out_is_counted() {
    let mut scratch = Scratch::new();
    let source = PLAIN.replace("in messages", "in messages if m.role != 'system'");
    scratch.tokenizer.set_chat_template(&scratch.write("a.jinja", source)).unwrap();
    let row = json!({"instruction": "q", "output": "a", "system": "s"});
    let lines = read(&scratch, scratch.write("a.jsonl", format!("{row}{row}")), json!({})).unwrap();
    assert_eq!(lines[..2], [ONE_TURN; 2]);
    assert!(lines[2].contains("leaves out a turn of the role \"system\" in 2 rows"), "{lines:?}");
    for (end, expected) in
        [("", "puts no end token after"), ("<stop>", "\"<stop>\", which is not one")]
    {
        let source = PLAIN.replace("<end>", end);
        scratch.tokenizer.set_chat_template(&scratch.write("a.jinja", source)).unwrap();
        let lines = read(&scratch, scratch.path("a.jsonl"), json!({})).unwrap();
        assert!(lines[2].contains(expected), "{lines:?}");
    }
}

#[test]
fn rows_with_the_field_are_documents_unless_examples_are_asked_for() {
    let scratch = scratch();
    let both =
        input(scratch.write("a.jsonl", r#"{"text": "t", "instruction": "q", "output": "a"}"#));
    let pairs = input(scratch.write("b.csv", "prompt,chosen,rejected\nq,a,b\n"));
    let text = input(scratch.write("c.txt", "prompt, completion and other words\n"));
    for (file, rows, expected) in [
        (&both, "auto", Holds::Documents),
        (&both, "examples", Holds::Examples),
        (&pairs, "auto", Holds::Pairs),
        (&pairs, "documents", Holds::Documents),
        (&text, "examples", Holds::Documents),
    ] {
        let holds = peek(&file.path, file.layout, &settings(json!({"rows": rows})));
        assert_eq!(holds.unwrap(), expected, "{} as {rows}", file.path.display());
    }
}

#[test]
fn the_digest_follows_all_that_changes_an_example() {
    let digest = |scratch: &Scratch, keys: Value, end| {
        Reader::new(&settings(keys), &scratch.tokenizer, end).unwrap().digest()
    };
    let mut digests =
        vec![digest(&Scratch::new(), json!({}), 256), digest(&scratch(), json!({}), 0)];
    for keys in [
        json!({}),
        json!({"loss_on": "all"}),
        json!({"as_chat": true}),
        json!({"prompt_field": "a"}),
        json!({"completion_field": "a"}),
    ] {
        digests.push(digest(&scratch(), keys, 256));
    }
    assert!((1..digests.len()).all(|it| !digests[..it].contains(&digests[it])), "{digests:?}");
    assert_eq!(digests[2], digest(&scratch(), json!({"pack": false}), 256));
}
