//! `train`, `eval` and `generate`, on a tiny model that learns one sentence.

use std::fs;

use serde_json::Value;

use crate::sandbox::Sandbox;

const RUN_FILE: &str = r#"
[model.config]
model_type = "llama"
vocab_size = 257
hidden_size = 32
intermediate_size = 48
num_hidden_layers = 2
num_attention_heads = 2

[data]
train = "text.txt"
tokenizer = "bytes"
sequence_length = 24

[train]
steps = 3
batch_size = 4

[optimizer]
learning_rate = 1e-2
"#;

/// A sandbox with `tiny.toml` and its text.
pub fn with_run_file() -> Sandbox {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("tiny.toml"), RUN_FILE).unwrap();
    fs::write(sandbox.path("text.txt"), "a zebra naïvely hums. ".repeat(50)).unwrap();
    sandbox
}

fn metrics(sandbox: &Sandbox, run: &str) -> Vec<Value> {
    let text = fs::read_to_string(sandbox.path(run).join("metrics.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_model_learns_and_eval_and_generate_show_it() {
    let sandbox = with_run_file();
    let common = "tiny.toml --set data.validation=text.txt";
    let streams =
        sandbox.succeeds(&format!("train {common} --set train.steps=120 --set run.sample=zeb"));
    assert!(streams.stdout.contains("runs/tiny/model"), "{}", streams.stdout);
    assert!(streams.stdout.contains("\nzebra na"), "{}", streams.stdout);
    for part in ["Using the CPU", "step 1/120  loss 5.", "step 120/120  loss 0.", "validation loss"]
    {
        assert!(streams.stderr.contains(part), "{} lacks {part}", streams.stderr);
    }
    assert!(!streams.stderr.contains(['\r', '\x1b']), "a log gets plain lines");
    let lines = metrics(&sandbox, "runs/tiny");
    assert_eq!(lines.len(), 121);

    let elsewhere = "--set model.from=runs/tiny/model --set run.dir=unused";
    let evaluation = sandbox.succeeds(&format!("eval {common} {elsewhere} --json")).stdout;
    let evaluation: Value = serde_json::from_str(&evaluation).unwrap();
    assert_eq!(evaluation["loss"], lines[120]["validation_loss"]);
    assert_eq!(evaluation["perplexity"], evaluation["loss"].as_f64().unwrap().exp());
    assert_eq!(evaluation["tokens"], 47 * 24);
    assert!(!sandbox.path("unused").exists());

    let generate = |options: &str| {
        sandbox.succeeds(&format!("generate runs/tiny/model --prompt zeb {options}")).stdout
    };
    assert_eq!(generate("--temperature 0 --max-tokens 17"), "zebra naïvely hums.\n");
    assert_eq!(generate("--max-tokens 0"), "zeb\n");
    let wild =
        [1, 1, 2].map(|seed| generate(&format!("--temperature 3 --max-tokens 20 --seed {seed}")));
    assert!(wild[0] == wild[1] && wild[0] != wild[2], "{wild:?}");
}

#[test]
fn the_seed_decides_the_run_and_the_thread_count_does_not() {
    let sandbox = with_run_file();
    let [one, three, reseeded] = ["threads=1", "threads=3", "seed=1"].map(|set| {
        sandbox.succeeds(&format!("train tiny.toml --set run.{set} --set run.dir={set}"));
        fs::read(sandbox.path(set).join("model/model.safetensors")).unwrap()
    });
    assert!(one == three && one != reseeded);
}

#[test]
fn a_benchmark_saves_nothing_and_can_be_profiled() {
    let sandbox = with_run_file();
    let streams = sandbox.succeeds("train tiny.toml --set run.save=false --profile");
    assert!(streams.stdout.to_lowercase().contains("matmul"), "{}", streams.stdout);
    assert_eq!(metrics(&sandbox, "runs/tiny").len(), 3);
    assert!(
        !sandbox.path("runs/tiny/model").exists()
            && !sandbox.path("runs/tiny/checkpoints").exists()
    );
}

#[test]
fn a_run_outlives_the_reader_of_its_output() {
    let sandbox = with_run_file();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = sandbox.command("train tiny.toml");
    let status = command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
    assert!(status.success() && sandbox.path("runs/tiny/model/config.json").exists());
}

#[test]
fn the_examples_and_benchmarks_are_valid_run_files() {
    let entries = ["../../examples", "../../bench"].map(|folder| fs::read_dir(folder).unwrap());
    let paths = entries.into_iter().flatten().map(|entry| entry.unwrap().path());
    let paths: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|e| e == "toml")).collect();
    assert!(paths.len() >= 6);
    for path in paths {
        let run = paceline_train::run_file::Run::load(&path, &[]).unwrap();
        if run.model.from.is_none() {
            run.model_config(&mut |_| {}).unwrap();
        }
    }
}
