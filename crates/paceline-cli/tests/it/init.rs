//! `init`, `completions` and `--events`: what a new user and another program start from.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

/// A sandbox with text, chats, pairs, and a small model that has a chat template.
fn furnished() -> Sandbox {
    let sandbox = Sandbox::new();
    let rows = |row: &dyn Fn(usize) -> Value| {
        (0..20).map(|it| format!("{}\n", row(it))).collect::<String>()
    };
    let turn = |role, it: usize| json!({"role": role, "content": it.to_string()});
    for (name, text) in [
        ("a\"text.txt", "To be, or not to be. ".repeat(40)),
        (
            "chats.jsonl",
            rows(&|it| json!({"messages": [turn("user", it), turn("assistant", it + 1)]})),
        ),
        (
            "pairs.jsonl",
            rows(&|it| json!({"prompt": it.to_string(), "chosen": "a", "rejected": "b"})),
        ),
        ("base.toml", BASE.to_owned()),
        (
            "chat.jinja",
            "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}\
                        {% if add_generation_prompt %}assistant:{% endif %}"
                .to_owned(),
        ),
    ] {
        fs::write(sandbox.path(name), text).unwrap();
    }
    sandbox
}

const BASE: &str = r#"
model.config = { model_type = "gpt2", vocab_size = 257, n_embd = 16, n_layer = 1, n_head = 2, n_positions = 48 }
data = { train = "chats.jsonl", tokenizer = "bytes", chat_template = "chat.jinja", sequence_length = 48, validation_share = 0.2 }
train = { steps = 2, batch_size = 2 }
"#;

#[test]
fn each_jobs_run_file_trains_as_it_is_printed() {
    let sandbox = furnished();
    sandbox.succeeds("train base.toml");
    let model = "--model runs/base/model";
    for (index, (arguments, part)) in [
        ("--data a\"text.txt".to_owned(), "[model.config]"),
        (format!("pretrain {model} --data a\"text.txt"), "fresh = true"),
        (format!("{model} --data a\"text.txt"), "learning_rate = 5e-5"),
        (format!("finetune {model}"), "[lora]"),
        (format!("{model} --data pairs.jsonl"), "[dpo]"),
    ]
    .into_iter()
    .enumerate()
    {
        let text = sandbox.succeeds(&format!("init {arguments}")).stdout;
        assert!(text.contains(part), "{text}");
        fs::write(sandbox.path(format!("{index}.toml")), text).unwrap();
        sandbox.succeeds(&format!("train {index}.toml"));
        assert!(sandbox.path(Path::new("runs").join(index.to_string()).join("model")).is_dir());
    }
}

#[test]
fn a_job_that_is_guessed_is_named() {
    let said = furnished().succeeds("init --data pairs.jsonl").stderr;
    assert!(said.contains("This is for dpo: tune a model on pairs"), "{said}");
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Sandbox::new().succeeds(&format!("completions {shell}")).stdout;
        assert!(script.contains("generate") && script.contains("stop-after"), "{shell}");
    }
}

#[test]
fn events_are_all_that_is_printed_and_a_steps_is_its_line_of_metrics() {
    let sandbox = furnished();
    let parse = |text: &str| {
        Vec::from_iter(text.lines().map(|it| serde_json::from_str::<Value>(it).unwrap()))
    };
    let streams = sandbox.succeeds("train base.toml --events --set parallel.data=2");
    assert_eq!(streams.stderr, "");
    let events = parse(&streams.stdout);
    let of = |name: &str| Vec::from_iter(events.iter().filter(|it| it["event"] == name).cloned());
    let mut metrics = parse(&fs::read_to_string(sandbox.path("runs/base/metrics.jsonl")).unwrap());
    for line in &mut metrics {
        line["event"] = if line["loss"].is_null() { "validation" } else { "step" }.into();
    }
    assert_eq!([&of("validation")[..1], &of("step"), &of("validation")[1..]].concat(), metrics);
    assert_eq!(of("started"), [json!({"event": "started", "steps_done": 0, "steps": 2})]);
    assert_eq!(of("result")[0]["value"]["model_dir"], "runs/base/model");

    let error = parse(&sandbox.exits(2, "--events plan absent.toml").stdout).remove(0);
    assert!(error["kind"] == "input" && error["message"].as_str().unwrap().contains("absent.toml"));
}
