//! Runs on preference pairs: the reference's scores, resumes, layouts and the plan.

use std::fs;

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

const RUN_FILE: &str = r#"
[model.config]
model_type = "gpt2"
vocab_size = 257
n_embd = 16
n_layer = 2
n_head = 2
n_positions = 40
initializer_range = 0.1

[data]
train = "pairs.jsonl"
validation = "held-out.jsonl"
tokenizer = "bytes"
sequence_length = 40

[train]
steps = 6
batch_size = 3

[optimizer]
learning_rate = 1e-2
epsilon = 1e-4
decay = "constant"

[dpo]
beta = 0.2
"#;

fn pairs(numbers: std::ops::Range<usize>) -> String {
    let pair = |it: usize| {
        let rejected = " no".repeat(1 + it % 4);
        format!(
            "{}\n",
            json!({ "prompt": format!("Is {} odd?", 2 * it + 1), "chosen": " yes", "rejected": rejected })
        )
    };
    numbers.map(pair).collect()
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("dpo.toml"), RUN_FILE).unwrap();
    fs::write(sandbox.path("pairs.jsonl"), pairs(0..70)).unwrap();
    fs::write(sandbox.path("held-out.jsonl"), pairs(70..77)).unwrap();
    sandbox
}

fn command(verb: &str, dir: &str, sets: &[&str]) -> String {
    let sets: String = sets.iter().map(|set| format!(" --set {set}")).collect();
    format!("{verb} dpo.toml --set run.dir={dir}{sets}")
}

/// The lines of `metrics.jsonl`, without what depends on the clock.
fn metrics(sandbox: &Sandbox, dir: &str) -> Vec<Value> {
    let text = fs::read_to_string(sandbox.path(dir).join("metrics.jsonl")).unwrap();
    let parse = |line| {
        let mut line: serde_json::Map<_, _> = serde_json::from_str(line).unwrap();
        line.retain(|key, _| key != "time" && key != "tokens_per_second");
        Value::Object(line)
    };
    text.lines().map(parse).collect()
}

fn number(line: &Value, key: &str) -> f64 {
    line[key].as_f64().unwrap_or_else(|| panic!("{line} lacks {key}"))
}

#[test]
fn it_starts_level_with_its_reference_and_learns_to_rank() {
    let sandbox = sandbox();
    let log = sandbox.succeeds(&command("train", "run", &[])).stderr;
    assert!(log.contains("margin") && log.contains("ranked rightly 100.0%"), "{log}");
    let lines = metrics(&sandbox, "run");
    // The model has dropout, so this also shows that it is off.
    for (line, prefix) in [(&lines[0], "validation_"), (&lines[1], "")] {
        assert!((number(line, &format!("{prefix}loss")) - 2_f64.ln()).abs() < 1e-6, "{line}");
        assert_eq!(number(line, &format!("{prefix}reward_margin")), 0.0);
    }
    let last = &lines[7];
    assert!(
        number(last, "validation_loss") < 0.4 && number(last, "validation_reward_margin") > 0.5
    );

    let evaluate = || sandbox.succeeds(&format!("{} --json", command("eval", "run", &[])));
    let evaluation: Value = serde_json::from_str(&evaluate().stdout).unwrap();
    assert_eq!((&evaluation["loss"], &evaluation["pairs"]), (&last["validation_loss"], &json!(7)));
    assert_eq!(evaluation["reward_accuracy"], 1.0);
    fs::remove_file(sandbox.path("run/.paceline-reference")).unwrap();
    assert_eq!(serde_json::from_str::<Value>(&evaluate().stdout).unwrap(), evaluation);
}

#[test]
fn a_resume_keeps_the_reference_or_scores_what_is_missing() {
    let sandbox = sandbox();
    sandbox.succeeds(&command("train", "whole", &[]));
    let stop = |step| format!("{} --stop-after {step}", command("train", "parts", &[]));
    let scores = |command: &str| sandbox.succeeds(command).stderr.contains("scoring pairs");
    assert!(scores(&stop(2)));
    assert!(!scores(&stop(4)));
    let path = sandbox.path("parts/.paceline-reference");
    let mut damaged = fs::read(&path).unwrap();
    damaged[12] ^= 1;
    fs::write(&path, damaged).unwrap();
    assert!(scores(&command("train", "parts", &[])));
    assert_eq!(metrics(&sandbox, "parts"), metrics(&sandbox, "whole"));

    sandbox.refuses(
        &command("train", "parts", &["train.steps=7", "dpo.beta=1"]),
        &["dpo.beta: was 0.2"],
    );
    assert!(scores(&command("train", "parts", &["train.steps=8"])));
}

#[test]
fn new_pairs_are_not_scored_by_another_model_than_the_first() {
    let sandbox = sandbox();
    sandbox.succeeds(&command("train", "base", &["train.steps=1"]));
    let from = "model.from=base/model";
    sandbox.succeeds(&command("train", "run", &[from, "train.steps=2"]));
    sandbox.succeeds(&command("train", "base", &["train.steps=12"]));
    sandbox.refuses(
        &command("train", "run", &[from]),
        &["no longer the model that the run started from"],
    );
}

#[test]
fn layouts_agree_and_peaks_are_planned() {
    let sandbox = sandbox();
    sandbox.succeeds(&command("train", "one", &[]));
    let expected = metrics(&sandbox, "one");
    let layouts: [&[&str]; 3] = [
        &["parallel.data=2", "train.micro_batch_size=1"],
        &["parallel.tensor=2", "parallel.sequence=true", "train.micro_batch_size=2"],
        &["parallel.pipeline=2", "parallel.data=4", "recompute.blocks=all"],
    ];
    for (index, layout) in layouts.into_iter().enumerate() {
        let dir = format!("layout-{index}");
        sandbox.succeeds(&command("train", &dir, layout));
        let found = metrics(&sandbox, &dir);
        assert_eq!(found.len(), expected.len());
        for (found, expected) in found.iter().zip(&expected) {
            for (key, value) in expected.as_object().unwrap().iter().filter(|it| it.1.is_number()) {
                let (found, value) = (number(found, key), value.as_f64().unwrap());
                assert!(
                    (found - value).abs() < 1e-4 * value.abs().max(1.0),
                    "{layout:?}: {key} is {found}, not {value}"
                );
            }
        }
        let plan = sandbox.succeeds(&format!("{} --json", command("plan", &dir, layout))).stdout;
        let plan: Value = serde_json::from_str(&plan).unwrap();
        let planned =
            plan["ranks"].as_array().unwrap().iter().map(|rank| rank["peak_bytes"].clone());
        assert_eq!(found[6]["peak_bytes"], Value::from_iter(planned), "{layout:?}");
    }
}

#[test]
fn its_keys_are_checked() {
    let sandbox = sandbox();
    sandbox.refuses(&command("train", "run", &["dpo.beta=0"]), &["dpo.beta", "above 0"]);
    fs::write(sandbox.path("text.txt"), "plain text. ".repeat(20)).unwrap();
    let text = ["data.train=text.txt", "data.validation=text.txt"];
    sandbox.refuses(&command("train", "run", &text), &["dpo.beta", "the data has none"]);
}
