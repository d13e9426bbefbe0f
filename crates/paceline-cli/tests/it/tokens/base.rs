//! What a run takes from the model that it starts from, and when it no longer needs that.

use paceline_train::checkpoint::{Checkpoint, Kind};

use super::*;

#[test]
fn the_advice_for_a_grown_tokenizer_keeps_the_weights() {
    let sandbox = project();
    sandbox.tokenizer("base", &format!("{WORDS} x y z <end>"), json!({"eos_token": "<end>"}));
    sandbox.refuses(&format!("train {}", on("run", "")), &["model.config.vocab_size = 16"]);
    let rows = |dir: &str, name: &str| {
        let folder = sandbox.path(dir).join("checkpoints/step-00000001");
        Checkpoint::open(&folder).unwrap().whole(Kind::Weights, name).unwrap()
    };
    let grown = "model.config.vocab_size=16 train.steps=1 optimizer.learning_rate=0";
    for (dir, layout) in [("one", ""), ("split", "parallel.tensor=2")] {
        let log = sandbox.run(dir, &format!("{grown} {layout}")).stderr;
        assert_says(&log, &["grows from 14 to 16"]);
        for name in ["embedding.weight", "head.weight"] {
            let (before, after) = (rows("seed", name), rows(dir, name));
            assert_eq!((&after[..14 * 16], after.len()), (&before[..], 16 * 16));
            for (index, value) in after.iter().enumerate().skip(14 * 16) {
                let mean = before.iter().skip(index % 16).step_by(16).sum::<f32>() / 14.0;
                assert!((value - mean).abs() < 1e-6, "{name}");
            }
        }
    }
    let smaller = on("smaller", "model.config.vocab_size=13 data.train=out");
    sandbox.ids(&[LINE; 20], "seed/model");
    sandbox.refuses(&format!("train {smaller}"), &["is [14, 16], and should be [13, 16]"]);
}

#[test]
fn an_added_token_without_a_row_is_found_before_the_first_step() {
    let sandbox = project();
    sandbox.tokenizer("base", WORDS, json!({"extra_special_tokens": ["<x>", "<y>", "<z>"]}));
    sandbox.rows("rows.jsonl", &[&"cold ".repeat(20_000), "a <z>"]);
    let parts = ["rows.jsonl", "\"<z>\"", "model.config.vocab_size = 15"];
    sandbox.refuses(&format!("train {}", on("run", "")), &parts);
    sandbox.run("run", "model.config.vocab_size=15");
}

#[test]
fn an_adapter_is_named() {
    let sandbox = project();
    sandbox.write("base/adapter_config.json", r#"{"peft_type": "LORA"}"#);
    sandbox.write("alone/adapter_config.json", r#"{"peft_type": "LORA"}"#);
    let evaluate = format!("eval {}", on("unused", "data.validation=rows.jsonl"));
    for command in [&format!("train {}", on("run", "")), &evaluate, "generate base --prompt a"] {
        let parts = ["warning: the adapter", "base/adapter_config.json", "lora.from"];
        assert_says(&sandbox.succeeds(command).stderr, &parts);
    }
    sandbox.refuses(&format!("train {}", on("no", "model.from=alone")), &["adapter", "lora.from"]);
}

#[test]
fn the_checkpoint_is_enough_to_resume_and_to_evaluate() {
    let sandbox = project();
    sandbox.tokenizer("named", WORDS, json!({}));
    let sets = |own: &str| {
        let common = "train.steps=4 data.validation=rows.jsonl data.sequence_length=20";
        format!("{common} model.config.attention_dropout=0.1 {own}")
    };
    let runs = [("a", sets("")), ("b", sets("data.tokenizer=named parallel.data=2"))];
    for (dir, sets) in &runs {
        sandbox.run(&format!("{dir}-whole"), sets);
        sandbox.run(dir, &format!("{sets} --stop-after=2"));
    }
    let without_override = on("a", "train.steps=4 data.sequence_length=20");
    sandbox.refuses(&format!("train {without_override}"), &["attention_dropout: was 0.1, is 0"]);
    for folder in ["base", "named"] {
        fs::remove_dir_all(sandbox.path(folder)).unwrap();
    }
    for (dir, sets) in &runs {
        sandbox.run(dir, sets);
        let [resumed, whole] = [dir.to_string(), format!("{dir}-whole")];
        for file in fs::read_dir(sandbox.path(&whole).join("model")).unwrap().map(Result::unwrap) {
            let found = fs::read(sandbox.path(&resumed).join("model").join(file.file_name()));
            assert!(found.unwrap() == fs::read(file.path()).unwrap(), "{file:?}");
        }
        let score = |dir| sandbox.succeeds(&format!("eval {}", on(dir, sets))).stdout;
        assert_eq!(score(&resumed), score(&whole));
    }
}

#[test]
fn without_the_base_a_resume_keeps_its_rotary_scaling_and_its_end_token() {
    let sandbox = project();
    // Only a file that no checkpoint holds says that this tokenizer's documents end with "<stop>".
    sandbox.tokenizer("named", WORDS, json!({"eos_token": null}));
    sandbox.write("named/config.json", r#"{"eos_token_id": 11}"#);
    let scaling = "{rope_type='llama3',factor=4.0,low_freq_factor=1.0,high_freq_factor=4.0}";
    let sets = format!(
        "train.steps=4 data.sequence_length=40 data.tokenizer=named model.config.rope_scaling={scaling}"
    );
    sandbox.run("whole", &sets);
    sandbox.run("run", &format!("{sets} --stop-after=1"));
    sandbox.run("run", &format!("{sets} data.tokenizer=./named --stop-after=2"));
    for folder in ["base", "named"] {
        fs::remove_dir_all(sandbox.path(folder)).unwrap();
    }
    sandbox.run("run", &sets);
    assert_eq!(sandbox.losses("run"), sandbox.losses("whole"));
    assert_eq!(sandbox.json("run/model/config.json"), sandbox.json("whole/model/config.json"));
}

#[test]
fn a_resume_sees_what_has_been_edited() {
    let sandbox = project();
    sandbox.run("run", "data.start_of_document=false");
    let own_start = format!("train {}", on("run", "train.steps=3"));
    sandbox.refuses(&own_start, &["data.start_of_document: was [], is [1]"]);
    sandbox.write("base/chat_template.jinja", "corrected");
    sandbox.run("run", "data.start_of_document=false train.steps=3");
    assert_eq!(fs::read(sandbox.path("run/model/chat_template.jinja")).unwrap(), b"corrected");

    sandbox.tokenizer("other", &format!("{WORDS} egret"), json!({}));
    sandbox.run("run", "data.tokenizer=other train.steps=4 --accept-changes");
    assert!(!sandbox.path("run/model/chat_template.jinja").exists());
    let mut entries = fs::read_dir(sandbox.path("run/model")).unwrap().map(Result::unwrap);
    assert!(entries.any(|entry| entry.path().join("chat_template.jinja").exists()));
}
