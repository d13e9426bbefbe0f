//! The model that comes out is the one that was trained.

mod base;
mod documents;
mod export;
mod reporting;

use std::fs;

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, Streams};

/// Ids 0 to 11.
const WORDS: &str = "<unk> <s> </s> <pad> a heron waits by cold reeds today <stop>";
const LINE: &str = "a heron waits by cold reeds";

const RUN_FILE: &str = r#"
run = { device = "cpu", threads = 1 }
model = { from = "base" }
data = { train = "rows.jsonl", sequence_length = 8, shuffle = false }
train = { steps = 2, batch_size = 2 }
optimizer = { learning_rate = 0.02, decay = "constant" }
"#;

/// A sandbox with `run.toml`, its rows, and in `base` a small Llama of 14 tokens and 16 positions.
fn project() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("run.toml", RUN_FILE);
    sandbox.rows("rows.jsonl", &[LINE; 20]);
    let config = json!({
        "model_type": "llama", "vocab_size": 14, "hidden_size": 16, "intermediate_size": 24,
        "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 16,
        "initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3,
    });
    sandbox.write("base/config.json", config.to_string());
    sandbox.tokenizer("base", WORDS, json!({}));
    sandbox.run("seed", "model.fresh=true train.steps=1 optimizer.learning_rate=0");
    let weights = ["seed/model", "base"].map(|it| sandbox.path(it).join("model.safetensors"));
    fs::copy(&weights[0], &weights[1]).unwrap();
    sandbox
}

/// The arguments for `run.toml` with `dir` as its folder. Each of `words` is a flag, or a `--set`.
fn on(dir: &str, words: &str) -> String {
    let flag =
        |word: &str| if word.starts_with("--") { word.into() } else { format!("--set={word}") };
    let words: Vec<String> = words.split_whitespace().map(flag).collect();
    format!("run.toml --set=run.dir={dir} {}", words.join(" "))
}

impl Sandbox {
    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    fn rows(&self, name: &str, texts: &[&str]) {
        let line = |text| format!("{}\n", json!({"text": text}));
        self.write(name, texts.iter().map(line).collect::<String>());
    }

    /// One id for each of `words`. As Llama's does, it puts `<s>` before a text.
    fn tokenizer(&self, folder: &str, words: &str, mut settings: Value) {
        let vocabulary: Value = words.split(' ').zip(0..).collect();
        let added = ["<unk>", "<s>", "</s>", "<pad>"].map(|text| {
            json!({
                "id": vocabulary[text], "content": text, "special": true, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false,
            })
        });
        let single = json!([
            {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}},
        ]);
        let definition = json!({
            "added_tokens": added,
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "post_processor": {
                "type": "TemplateProcessing", "single": single, "pair": single,
                "special_tokens": {"<s>": {"id": "<s>", "ids": [vocabulary["<s>"]], "tokens": ["<s>"]}},
            },
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
        });
        self.write(&format!("{folder}/tokenizer.json"), definition.to_string());
        settings.as_object_mut().unwrap().entry("eos_token").or_insert("</s>".into());
        self.write(&format!("{folder}/tokenizer_config.json"), settings.to_string());
    }

    #[track_caller]
    fn run(&self, dir: &str, words: &str) -> Streams {
        self.succeeds(&format!("train {}", on(dir, words)))
    }

    fn losses(&self, dir: &str) -> Vec<f64> {
        let text = fs::read_to_string(self.path(dir).join("metrics.jsonl")).unwrap();
        let loss = |line| serde_json::from_str::<Value>(line).unwrap()["loss"].as_f64();
        text.lines().filter_map(loss).collect()
    }

    /// What `tokenize` makes of `documents`.
    #[track_caller]
    fn ids(&self, documents: &[&str], tokenizer: &str) -> Vec<u16> {
        self.rows("in.jsonl", documents);
        self.succeeds(&format!("tokenize in.jsonl --out out --tokenizer {tokenizer}"));
        let bytes = fs::read(self.path("out.bin")).unwrap();
        bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect()
    }

    /// The likeliest continuation of the one word `prompt`.
    fn continuation(&self, model: &str, prompt: &str) -> String {
        let options = "--temperature 0 --max-tokens 9 --device cpu";
        self.succeeds(&format!("generate {model} --prompt {prompt} {options}")).stdout
    }
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{text} lacks some of {parts:?}");
}
