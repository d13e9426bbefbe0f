//! The tokens of a document, and where it ends.

use super::*;

#[test]
fn each_document_begins_with_the_start_token_once() {
    let sandbox = project();
    let documents = ["a heron", "", "<s> cold"];
    assert_eq!(sandbox.ids(&documents, "base"), [1, 4, 5, 2, 1, 2, 1, 8, 2]);
    let with = |token: &str| sandbox.ids(&["a"], &format!("base --start-of-document {token}"));
    assert_eq!(
        [with("false"), with("today"), with("9")],
        [vec![4, 2], vec![10, 4, 2], vec![9, 4, 2]]
    );
    assert_eq!(sandbox.ids(&["a"], "bytes --start-of-document 2"), [2, 97, 256]);
    let long = sandbox.ids(&[&"cold ".repeat(30_000)], "base");
    assert!(long[0] == 1 && long[1..30_001] == [8; 30_000], "a piece of a document has none");
    let unknown = on("no", "data.start_of_document=egret");
    sandbox.refuses(&format!("train {unknown}"), &["data.start_of_document", "not one token"]);
}

#[test]
fn training_takes_the_tokens_that_tokenize_gives() {
    let sandbox = project();
    for (dir, set, flag) in [
        ("auto", "", ""),
        ("none", "data.start_of_document=false", "--start-of-document false"),
        ("word", "data.start_of_document=today", "--start-of-document today"),
    ] {
        sandbox.run(dir, set);
        let trained = sandbox.ids(&[LINE; 20], &format!("base {flag}"));
        sandbox.run(&format!("{dir}-ids"), "data.train=out");
        assert_eq!(sandbox.losses(dir), sandbox.losses(&format!("{dir}-ids")));
        assert_eq!(sandbox.ids(&[LINE; 20], &format!("{dir}/model")), trained, "{dir}");
    }
    assert_ne!(sandbox.losses("auto"), sandbox.losses("none"));
    let changed = format!("train {}", on("auto", "data.start_of_document=false train.steps=3"));
    sandbox.refuses(&changed, &["data.start_of_document: was [1], is []"]);
}

#[test]
fn a_prompt_begins_with_the_start_token() {
    let sandbox = project();
    let after = |prompt: &str, start: &str| {
        let text = sandbox.continuation(&format!("base --start-of-document {start}"), prompt);
        text.strip_prefix(prompt).unwrap().to_owned()
    };
    let all =
        |before: &str, start| ["a", "by", "cold"].map(|it| after(&format!("{before}{it}"), start));
    assert_eq!(all("", "auto"), all("<s>", "false"));
    assert_eq!(all("", "auto"), all("<s>", "auto"));
    assert_ne!(all("", "auto"), all("", "false"));
}

#[test]
fn tokens_that_only_the_other_files_list_get_transformers_ids() {
    let sandbox = project();
    let decoder = json!({"13": {"content": "<two>", "special": true}, "12": {"content": "<one>"}});
    let settings = json!({
        "added_tokens_decoder": decoder, "mask_token": "<mask>", "extra_special_tokens": ["<extra>"],
    });
    sandbox.tokenizer("listed", WORDS, settings);
    let text = ["a<one>by <two><extra> <mask>"];
    assert_eq!(sandbox.ids(&text, "listed"), [1, 4, 12, 7, 13, 15, 14, 2]);

    sandbox.tokenizer("older", WORDS, json!({}));
    sandbox.write("older/added_tokens.json", r#"{"<two>": 13, "<one>": 12}"#);
    sandbox.write("older/special_tokens_map.json", r#"{"eos_token": {"content": "<two>"}}"#);
    assert_eq!(sandbox.ids(&["<one> a"], "older"), [1, 12, 4, 13]);

    sandbox.run("run", "data.tokenizer=listed");
    sandbox.write("run/model/tokenizer_config.json", r#"{"eos_token": "</s>"}"#);
    assert_eq!(sandbox.ids(&text, "run/model"), [1, 4, 12, 7, 13, 15, 14, 2]);
}

#[test]
fn special_tokens_in_a_document_can_stay_text() {
    let sandbox = project();
    assert_eq!(sandbox.ids(&["a</s>by cold"], "base"), [1, 4, 2, 7, 8, 2]);
    assert_eq!(sandbox.ids(&["a</s>by cold"], "base --split-special-tokens"), [1, 0, 8, 2]);
    sandbox.rows("marked.jsonl", &["a</s>by cold"; 9]);
    sandbox.rows("unknown.jsonl", &["egret cold"; 9]);
    sandbox.run("whole", "data.train=marked.jsonl");
    sandbox.run("split", "data.train=marked.jsonl data.split_special_tokens=true");
    sandbox.run("unknown", "data.train=unknown.jsonl");
    assert_eq!(sandbox.losses("split"), sandbox.losses("unknown"));
    assert_ne!(sandbox.losses("split"), sandbox.losses("whole"));
}

#[test]
fn an_end_token_inside_a_row_is_no_border() {
    let sandbox = project();
    // Each row fills one sample, so masks at the rows' borders hide nothing.
    let chats = ["a heron </s> by cold reeds"; 9];
    sandbox.rows("rows.jsonl", &chats);
    sandbox.ids(&chats, "base");
    fs::copy(sandbox.path("out.bin"), sandbox.path("bare.bin")).unwrap();
    sandbox.run("open", "");
    let agrees = |dir: &str, sets: &str| {
        sandbox.run(dir, &format!("data.mask_documents=true {sets}"));
        (sandbox.losses(dir)[0] - sandbox.losses("open")[0]).abs() < 1e-6
    };
    assert!(agrees("rows", "") && agrees("indexed", "data.train=out"));
    assert!(!agrees("bare", "data.train=bare.bin data.token_bytes=2"));

    sandbox.write("one.txt", chats.join(" </s> "));
    let log = sandbox.run("text", "data.mask_documents=true data.train=one.txt").stderr;
    assert_says(&log, &["warning: each file of one.txt is one document"]);
}
