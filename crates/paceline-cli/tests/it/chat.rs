//! `generate` with a chat template, on a tiny model that learns a few chats by heart.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

const RUN_FILE: &str = r#"
run.sample = "cat"

[model.config]
model_type = "llama"
vocab_size = 257
hidden_size = 48
intermediate_size = 64
num_hidden_layers = 2
num_attention_heads = 4
max_position_embeddings = 64

[data]
train = "chats.jsonl"
tokenizer = "bytes"
chat_template = "turns.jinja"
sequence_length = 48

[train]
steps = 200
batch_size = 3

[optimizer]
learning_rate = 5e-3
"#;

const TEMPLATE: &str = "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}{{ eos_token }}\
                        {% endfor %}{% if add_generation_prompt %}a:{% endif %}";

fn chat(turns: &[(&str, &str)]) -> Value {
    let turns = turns.iter().map(|(role, text)| json!({ "role": role, "content": text }));
    json!({ "messages": Value::from_iter(turns) })
}

fn lines(rows: &[Value]) -> String {
    rows.iter().map(|row| format!("{row}\n")).collect()
}

/// What it writes to standard output and to standard error, given `input`.
fn converse(sandbox: &Sandbox, input: &str) -> [String; 2] {
    let mut command = sandbox.command("generate runs/chat/model --chat --max-tokens 8");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap())
}

#[test]
fn a_model_trained_on_chats_answers_and_stops() {
    let sandbox = Sandbox::new();
    let (user, assistant) = (|text| ("user", text), |text| ("assistant", text));
    let chats = [
        chat(&[user("cat"), assistant("miaou"), user("again"), assistant("miaou!")]),
        chat(&[user("dog"), assistant("wœf"), user("again"), assistant("wœf!")]),
        chat(&[("system", "loud"), user("cat"), assistant("MIAOU")]),
    ];
    fs::write(sandbox.path("chat.toml"), RUN_FILE).unwrap();
    fs::write(sandbox.path("turns.jinja"), TEMPLATE).unwrap();
    fs::write(sandbox.path("chats.jsonl"), lines(&chats)).unwrap();
    let trained = sandbox.succeeds("train chat.toml").stdout;
    assert!(trained.ends_with("\nmiaou\n"), "{trained}");

    let command = |options: &str| format!("generate runs/chat/model {options}");
    let generate = |options: &str| sandbox.succeeds(&command(options));
    assert_eq!(generate("--chat --prompt dog").stdout, "wœf\n");
    assert_eq!(generate("--chat --prompt cat --system loud").stdout, "MIAOU\n");
    for model in ["runs/chat", "runs/chat/checkpoints/step-00000200"] {
        assert_eq!(
            sandbox.succeeds(&format!("generate {model} --chat --prompt dog")).stdout,
            "wœf\n"
        );
    }
    let cut = generate("--chat --prompt dog --max-tokens 2");
    assert!(cut.stdout == "w\n" && cut.stderr.contains("had not ended its turn after 2 tokens"));

    assert_eq!(converse(&sandbox, "dog\n\nagain\n")[0], "wœf\nwœf!\n");
    let [answers, notes] = converse(&sandbox, &"cat\nagain\n".repeat(4));
    assert!(answers.starts_with("miaou\nmiaou!\n") && notes.contains("oldest turns"), "{notes}");

    let rows = [
        chat(&[user("cat"), assistant("miaou"), user("again")]),
        json!({ "id": 7, "prompt": "dog" }),
        json!({ "prompt": "cat" }),
    ];
    fs::write(sandbox.path("asked.jsonl"), lines(&rows)).unwrap();
    let mut expected = rows.clone();
    for ((row, text), number) in expected.iter_mut().zip(["miaou!", "wœf", "miaou"]).zip(1..) {
        row["row"] = json!(number);
        row["generated"] = text.into();
        row["generated_tokens"] = text.len().into();
        row["finish_reason"] = "stop".into();
    }
    assert_eq!(generate("--chat --prompts asked.jsonl").stdout, lines(&expected));
    let wild = |size| {
        generate(&format!("--chat --prompts asked.jsonl --temperature 4 --batch-size {size}"))
            .stdout
    };
    assert!(wild(1) == wild(2) && wild(1) != lines(&expected));

    // The model's own settings are the defaults of a chat, and of nothing else.
    let settings = json!({ "eos_token_id": 256, "max_new_tokens": 3, "num_beams": 4 });
    fs::write(sandbox.path("runs/chat/model/generation_config.json"), settings.to_string())
        .unwrap();
    let limited = generate("--chat --prompt cat");
    assert!(limited.stdout == "mia\n" && limited.stderr.contains("does not follow num_beams"));
    assert_eq!(generate("--chat --prompt cat --max-tokens 9").stdout, "miaou\n");

    sandbox.refuses(&command("--prompts asked.jsonl"), &["asked.jsonl", "line 1", "--chat"]);
    sandbox.refuses(
        &command(&format!("--chat --prompt {}", "a".repeat(70))),
        &["none of the model's 64"],
    );
    sandbox.refuses(&command("--prompt a --system b"), &["--chat"]);
}

#[test]
fn a_chat_needs_a_template() {
    let sandbox = crate::train::with_run_file();
    sandbox.succeeds("train tiny.toml");
    let command = "generate runs/tiny/model --chat --prompt a --max-tokens 1";
    sandbox.refuses(command, &["no chat template", "--chat-template"]);
    fs::write(sandbox.path("turns.jinja"), TEMPLATE).unwrap();
    sandbox.succeeds(&format!("{command} --chat-template turns.jinja"));
}

#[test]
fn a_resume_on_another_day_has_the_same_tokens_and_the_export_has_the_template() {
    let sandbox = Sandbox::new();
    let template = format!("{{{{ strftime_now('%d') }}}}{TEMPLATE}");
    fs::write(sandbox.path("chat.toml"), RUN_FILE).unwrap();
    fs::write(sandbox.path("turns.jinja"), &template).unwrap();
    let rows = [chat(&[("user", "cat"), ("assistant", "miaou")])];
    fs::write(sandbox.path("chats.jsonl"), lines(&rows)).unwrap();
    let weights = |dir: &str, starts: &[(&str, &str)]| {
        for (zone, stop) in starts {
            let line = format!("train chat.toml --set train.steps=3 --set run.dir={dir} {stop}");
            let output = sandbox.command(&line).env("TZ", zone).output().unwrap();
            assert!(output.status.success(), "{output:?}");
        }
        fs::read(sandbox.path(dir).join("model/model.safetensors")).unwrap()
    };
    // These two zones are 26 hours apart, so their dates always differ.
    let (first, second) = ("AAA+12", "BBB-14");
    let resumed = weights("runs/chat", &[(first, "--stop-after 1"), (second, "")]);
    assert!(resumed == weights("first", &[(first, "")]));
    assert!(resumed != weights("second", &[(second, "")]));
    let exported = sandbox.path("runs/chat/model/chat_template.jinja");
    assert_eq!(fs::read_to_string(exported).unwrap(), template);
}
