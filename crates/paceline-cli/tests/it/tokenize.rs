//! `tokenize`.

use std::fs;

use crate::sandbox::Sandbox;

fn with_inputs() -> Sandbox {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("rows.jsonl"), "{\"body\": \"a\"}\n{\"body\": \"bc\"}\n").unwrap();
    fs::write(sandbox.path("note.txt"), "d").unwrap();
    fs::write(sandbox.path("empty.txt"), "").unwrap();
    sandbox
}

#[test]
fn inputs_become_one_pair_in_their_order() {
    let sandbox = with_inputs();
    let streams = sandbox.succeeds(
        "tokenize rows.jsonl *.txt --tokenizer bytes --out new/v1.5 --field body --end-of-document 7",
    );
    let summary = "wrote new/v1.5.bin and new/v1.5.idx: 4 documents, 8 tokens, 2 bytes a token\n";
    assert_eq!(streams.stdout, summary);
    assert!(streams.stderr.contains("tokenizing"), "{}", streams.stderr);
    assert!(streams.stderr.contains("empty.txt is empty"), "{}", streams.stderr);
    let ids = [97u16, 7, 98, 99, 7, 7, 100, 7].map(u16::to_le_bytes);
    assert_eq!(fs::read(sandbox.path("new/v1.5.bin")).unwrap(), ids.as_flattened());
    assert_eq!(fs::read_dir(sandbox.path("new")).unwrap().count(), 2);
}

#[test]
fn bad_input_is_explained_and_writes_nothing() {
    let sandbox = with_inputs();
    for (arguments, expected) in [
        (
            "rows.jsonl --out a",
            "rows.jsonl: line 1, row 1: no field \"text\"; present are [\"body\"]",
        ),
        ("absent.txt --out a", "no such file or folder"),
        ("note.txt --out a --end-of-document 257", "outside the tokenizer's vocabulary of 257"),
        ("note.txt --out a --end-of-document </s>", "not one token"),
        ("note.txt --out a/", "a/tokens"),
    ] {
        sandbox.refuses(&format!("tokenize --tokenizer bytes {arguments}"), &[expected]);
    }
    assert_eq!(fs::read_dir(sandbox.path("")).unwrap().count(), 3);
}

#[test]
fn an_output_that_cannot_be_written_is_a_failure() {
    let streams = with_inputs().exits(1, "tokenize note.txt --tokenizer bytes --out note.txt/a");
    assert!(streams.stderr.contains("cannot write note.txt/a.bin"), "{}", streams.stderr);
}
