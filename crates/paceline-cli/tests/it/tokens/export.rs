//! What the trained model's folder says of its tokens and its length.

use super::*;

#[test]
fn the_token_that_ended_the_documents_stops_generation() {
    let sandbox = project();
    sandbox.write("base/generation_config.json", r#"{"eos_token_id": [2, 3], "top_k": 7}"#);
    sandbox.tokenizer("chat", WORDS, json!({"eos_token": "<stop>"}));
    for (dir, set) in [("named", "data.end_of_document=<stop>"), ("own", "data.tokenizer=chat")] {
        sandbox.run(dir, &format!("train.steps=60 {set}"));
        let generation = sandbox.json(&format!("{dir}/model/generation_config.json"));
        assert_eq!(generation["eos_token_id"], json!([11, 2, 3]));
        assert_eq!((&generation["pad_token_id"], &generation["top_k"]), (&json!(3), &json!(7)));
        assert_eq!(
            sandbox.json(&format!("{dir}/model/config.json"))["eos_token_id"],
            json!([11, 2])
        );
        assert_eq!(sandbox.continuation(&format!("{dir}/model"), "a"), format!("{LINE}\n"));
    }
}

#[test]
fn with_another_tokenizer_the_old_special_ids_go() {
    let sandbox = project();
    let generation = r#"{"bos_token_id": 1, "eos_token_id": [2, 3], "suppress_tokens": [0]}"#;
    sandbox.write("base/generation_config.json", generation);
    sandbox.tokenizer("other", "a heron waits by cold reeds <unk> <s> </s> <pad>", json!({}));
    let sets = "train.steps=60 model.fresh=true data.tokenizer=other";
    sandbox.run("run", &format!("{sets} --stop-after=5"));
    sandbox.run("run", sets);
    for file in ["config.json", "generation_config.json"] {
        let json = sandbox.json(&format!("run/model/{file}"));
        let keys = ["bos_token_id", "eos_token_id", "pad_token_id", "suppress_tokens"];
        assert_eq!(json!(keys.map(|key| &json[key])), json!([7, 8, null, null]), "{file}");
    }
    // "by" has the id of the old padding row, and "waits" that of the old end token.
    assert_eq!(sandbox.continuation("run/model", "a"), format!("{LINE}\n"));
}

#[test]
fn every_file_of_the_tokenizer_is_carried() {
    let sandbox = project();
    let settings =
        json!({"tokenizer_class": "GPT2Tokenizer", "auto_map": {}, "chat_template": "x"});
    sandbox.tokenizer("base", WORDS, settings);
    let files: [(&str, &[u8]); 5] = [
        ("tokenizer.model", b"\n\x0e\xff\x00"),
        ("merges.txt", b"a b\n"),
        ("special_tokens_map.json", b"{}"),
        ("chat_template.jinja", b"plain"),
        ("additional_chat_templates/tool_use.jinja", b"tools"),
    ];
    files.iter().for_each(|(name, content)| sandbox.write(&format!("base/{name}"), content));
    sandbox.run("run", "");
    sandbox.write("run/model/additional_chat_templates/mine.jinja", "mine");
    sandbox.run("run", "train.steps=3");
    sandbox.succeeds("export run exported");
    assert!(sandbox.path("run/model/additional_chat_templates/mine.jinja").exists());
    for folder in ["run/model", "exported"] {
        for (name, content) in files {
            assert_eq!(fs::read(sandbox.path(folder).join(name)).unwrap(), content, "{name}");
        }
        let settings = sandbox.json(&format!("{folder}/tokenizer_config.json"));
        let keys = ["tokenizer_class", "auto_map", "chat_template"];
        assert_eq!(
            json!(keys.map(|key| &settings[key])),
            json!(["PreTrainedTokenizerFast", null, "x"])
        );
    }
}

#[test]
fn a_tokenizer_in_an_older_form_is_carried_and_named_when_text_needs_it() {
    let sandbox = project();
    sandbox.ids(&[LINE; 20], "base");
    fs::remove_file(sandbox.path("base/tokenizer.json")).unwrap();
    sandbox.write("base/vocab.json", r#"{"a": 0}"#);
    sandbox.write("base/tokenizer_config.json", r#"{"tokenizer_class": "GPT2Tokenizer"}"#);
    let advice = ["vocab.json", "save_pretrained"];
    sandbox.refuses(&format!("train {}", on("text", "")), &advice);
    sandbox.refuses("generate base --prompt a", &advice);
    sandbox.run("run", "data.train=out");
    assert_eq!(sandbox.json("run/model/vocab.json"), json!({"a": 0}));
    assert_eq!(sandbox.json("run/model/tokenizer_config.json")["tokenizer_class"], "GPT2Tokenizer");
}

#[test]
fn the_export_states_the_trained_length() {
    let sandbox = project();
    sandbox.tokenizer("base", WORDS, json!({"model_max_length": 16}));
    for (length, stated) in [(8, 16), (40, 40)] {
        let log =
            sandbox.run(&format!("r{length}"), &format!("data.sequence_length={length}")).stderr;
        assert_eq!(log.contains("max_position_embeddings of 16"), length > 16, "{log}");
        let key =
            |file: &str, key: &str| sandbox.json(&format!("r{length}/model/{file}"))[key].clone();
        assert_eq!(key("config.json", "max_position_embeddings"), stated);
        assert_eq!(key("tokenizer_config.json", "model_max_length"), stated);
    }
}

#[test]
fn token_files_that_the_settings_may_not_describe_get_a_warning() {
    let sandbox = project();
    sandbox.ids(&[LINE; 20], "base --end-of-document <stop>");
    assert_says(&sandbox.run("a", "data.train=out").stderr, &["set data.end_of_document = 11"]);
    let log = sandbox.run("b", "data.train=out data.end_of_document=11").stderr;
    assert!(!log.contains("warning"), "{log}");
    assert_eq!(sandbox.json("b/model/generation_config.json")["eos_token_id"], json!([11, 2]));

    sandbox
        .write("wide.bin", [1000_u16, 2020, 3030].map(u16::to_le_bytes).as_flattened().repeat(9));
    let sets = "data.train=wide.bin data.token_bytes=1 model.config.vocab_size=4000";
    assert_says(&sandbox.run("c", sets).stderr, &["only the first 256 of the model's 4000 ids"]);
}

#[test]
fn a_model_trained_on_chats_also_stops_where_a_turn_ends() {
    let sandbox = project();
    let template = "{% for it in messages %}{{ it.role }} {{ it.content }} <pad> {% endfor %}\
                    {% if add_generation_prompt %}assistant {% endif %}";
    let words = format!("{WORDS} user assistant");
    sandbox.tokenizer("base", &words, json!({"chat_template": template}));
    sandbox.write("chats.jsonl", json!({"prompt": "a heron", "completion": " waits"}).to_string());
    for (as_chat, stops) in [("false", json!(2)), ("true", json!([3, 2]))] {
        sandbox.run(as_chat, &format!("data.train=chats.jsonl data.as_chat={as_chat}"));
        let generation = sandbox.json(&format!("{as_chat}/model/generation_config.json"));
        assert_eq!(generation["eos_token_id"], stops);
    }
}
