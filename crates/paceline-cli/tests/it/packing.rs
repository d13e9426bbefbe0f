//! Training on examples and loss masks: what a step sees, and that no layout or stop changes it.

use std::fs;

use serde_json::{Value, json};

use crate::sandbox::Sandbox;
use crate::train::with_run_file;

const EXAMPLES: &str = "data.train=rows.jsonl";
const MASKED: &str = "data.train=part.ds data.token_bytes=2 data.shuffle=false";

/// `tiny.toml`, with 21 examples in `rows.jsonl`, and 12 samples with a loss mask in `part.ds`.
fn project() -> Sandbox {
    let sandbox = with_run_file();
    let row = |number: usize| {
        let completion = &"herons wait by reeds"[number % 5..][..1 + number * 7 % 13];
        format!("{}\n", json!({"prompt": format!("{number}:"), "completion": completion}))
    };
    fs::write(sandbox.path("rows.jsonl"), (0..21).map(row).collect::<String>()).unwrap();
    let ids = (0..289u16).flat_map(|place| (place * 37 % 251).to_le_bytes());
    // Of each four samples, the second has no target, and the others have ever fewer.
    let is_target = |place: usize| place / 24 % 4 != 1 && place.is_multiple_of(1 + place / 24 % 4);
    let mask = [0].into_iter().chain((0..288).map(|place| u8::from(is_target(place))));
    fs::write(sandbox.path("part.ds"), ids.collect::<Vec<_>>()).unwrap();
    fs::write(sandbox.path("part.ds.loss"), mask.collect::<Vec<_>>()).unwrap();
    sandbox
}

/// The arguments of `command` on `tiny.toml`. Each of `words` is a flag, or a `--set`.
fn on(command: &str, dir: &str, words: &str) -> String {
    let flag =
        |word: &str| if word.starts_with("--") { word.into() } else { format!("--set={word}") };
    let words: Vec<String> = words.split_whitespace().map(flag).collect();
    format!("{command} tiny.toml --set=run.dir={dir} --set=run.threads=1 {}", words.join(" "))
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Trains, and gives the loss and the gradient's norm of each step on record.
#[track_caller]
fn train(sandbox: &Sandbox, dir: &str, words: &str) -> Vec<[f64; 2]> {
    sandbox.succeeds(&on("train", dir, words));
    let text = fs::read_to_string(sandbox.path(dir).join("metrics.jsonl")).unwrap();
    let figures = |line: &Value| Some([line["loss"].as_f64()?, line["grad_norm"].as_f64()?]);
    lines(&text).iter().filter_map(figures).collect()
}

/// The loss and the count of targets.
#[track_caller]
fn evaluate(sandbox: &Sandbox, dir: &str, words: &str) -> (f64, u64) {
    let result = &lines(&sandbox.succeeds(&on("eval", dir, &format!("{words} --json"))).stdout)[0];
    (result["loss"].as_f64().unwrap(), result["tokens"].as_u64().unwrap())
}

#[track_caller]
fn assert_close(ours: &[[f64; 2]], expected: &[[f64; 2]], what: &str) {
    let mut pairs = ours.as_flattened().iter().zip(expected.as_flattened());
    let is_close = pairs.all(|(a, b)| (a - b).abs() <= 2e-5 * b.abs().max(1.0));
    assert!(is_close && ours.len() == expected.len(), "{what}: {ours:?} is not {expected:?}");
}

#[test]
fn layouts_agree_though_masks_differ_and_a_micro_batch_or_a_rank_has_no_target() {
    let sandbox = project();
    let shown = lines(&sandbox.succeeds(&on("show", "none", &format!("{MASKED} --json"))).stdout);
    let targets =
        |it: &Value| it["targets"].as_array().unwrap().iter().filter(|&id| id != -1).count();
    assert_eq!(shown.iter().map(targets).collect::<Vec<_>>(), [24, 0, 8, 6]);
    for (name, data) in [("examples", EXAMPLES), ("masked", MASKED)] {
        let common =
            format!("{data} run.save=false optimizer.name=sgd optimizer.learning_rate=0.3");
        let expected = train(&sandbox, name, &common);
        assert_eq!(expected.len(), 3);
        for (index, layout) in [
            "train.micro_batch_size=1",
            "parallel.data=4",
            "parallel.data=3 train.micro_batch_size=1",
            "parallel.pipeline=2 parallel.schedule=zb-h1 train.micro_batch_size=1",
            "parallel.tensor=2 parallel.sequence=true train.micro_batch_size=1 recompute.blocks=1",
        ]
        .into_iter()
        .enumerate()
        {
            let ours = train(&sandbox, &format!("{name}-{index}"), &format!("{common} {layout}"));
            assert_close(&ours, &expected, &format!("{name} with {layout}"));
        }
    }
}

#[test]
fn a_step_without_any_target_has_no_loss_and_no_gradient() {
    let steps = train(&project(), "run", &format!("{MASKED} train.batch_size=1"));
    assert_eq!(steps[1], [0.0, 0.0]);
    assert!(steps[2][0] > 1.0 && steps[2][1] > 0.0, "{steps:?}");
}

#[test]
fn packed_examples_train_as_they_do_apart() {
    let sandbox = project();
    // A space ends each example and pads each sequence, and it is within examples too.
    let common = format!("{EXAMPLES} data.end_of_document=32 run.save=false");
    let one_sequence = format!("{common} data.sequence_length=256 train.batch_size=1");
    let packed = train(&sandbox, "packed", &one_sequence);
    let apart = train(&sandbox, "apart", &format!("{common} data.pack=false train.batch_size=21"));
    assert_close(&packed, &apart, "packed");
    assert!(packed[2][0] < packed[0][0], "{packed:?}");
}

#[test]
fn validation_has_each_held_out_example_once_packed_or_not() {
    let sandbox = project();
    train(&sandbox, "run", &format!("{EXAMPLES} train.steps=20"));
    // Each completion's bytes, and its end token, though that is the padding token too.
    let all_targets: u64 = (0..21).map(|number| 2 + number * 7 % 13).sum();
    for (data, is_all) in
        [("data.validation=rows.jsonl", true), ("data.validation_share=0.4", false)]
    {
        let [(loss, targets), (apart, targets_apart)] = ["true", "false"]
            .map(|pack| evaluate(&sandbox, "run", &format!("{EXAMPLES} {data} data.pack={pack}")));
        assert!((loss - apart).abs() < 1e-5, "{loss} {apart}");
        assert_eq!((targets, targets == all_targets), (targets_apart, is_all));
    }
}

#[test]
fn a_mixture_resumes_exactly_in_the_middle_of_an_epoch() {
    let sandbox = project();
    let sets = "data.train=[{path='rows.jsonl',weight=3},{path='text.txt',weight=1}] \
                data.validation_share=0.2 train.epochs=0.75";
    let whole = train(&sandbox, "whole", sets);
    assert_eq!(train(&sandbox, "parts", &format!("{sets} --stop-after=1")).len(), 1);
    fs::remove_dir_all(sandbox.path("home")).unwrap();
    train(&sandbox, "parts", &format!("{sets} --stop-after=5"));
    let changed = on("train", "parts", &format!("{sets} data.loss_on=all"));
    sandbox.refuses(&changed, &["data.loss_on", "training data: was rows.jsonl"]);
    assert_eq!(train(&sandbox, "parts", sets), whole);
    let weights = |dir: &str| fs::read(sandbox.path(dir).join("model/model.safetensors")).unwrap();
    assert!(weights("whole") == weights("parts"));
    let record = fs::read_to_string(sandbox.path("parts/metrics.jsonl")).unwrap();
    assert!(record.contains("rows.jsonl (held out)"), "{record}");
}

#[test]
fn epochs_stand_for_steps() {
    let sandbox = project();
    let common = format!("{EXAMPLES} data.pack=false");
    let by_epochs = train(&sandbox, "epochs", &format!("{common} train.epochs=1.5"));
    assert_eq!(by_epochs, train(&sandbox, "steps", &format!("{common} train.steps=8")));
    let again = sandbox.succeeds(&on("train", "epochs", &format!("{common} train.epochs=1.5")));
    assert!(again.stdout.contains("already finished, at step 8"), "{}", again.stdout);
    let longer = sandbox.succeeds(&on("train", "epochs", &format!("{common} train.epochs=2")));
    assert!(longer.stderr.contains("11/11"), "{}", longer.stderr);
    sandbox.succeeds(&on("plan", "none", "data.train=absent train.epochs=2 --on=H100"));

    let refuses = |sets: &str, parts: &[&str]| {
        sandbox.refuses(&on("train", "none", &format!("{common} {sets}")), parts);
    };
    refuses("train.epochs=0", &["train.epochs: must be above 0"]);
    refuses("train.epochs=1e300", &["train.epochs", "more than 1073741824 steps"]);
    refuses("train.epochs=1 optimizer.decay_steps=7", &["the 6 steps", "train.epochs = 1"]);
    let text = fs::read_to_string(sandbox.path("tiny.toml")).unwrap();
    fs::write(sandbox.path("tiny.toml"), text.replace("steps = 3", "steps = 3\nepochs = 1"))
        .unwrap();
    refuses("", &["train.epochs: stands in place of train.steps"]);
    assert_eq!(train(&sandbox, "set", &format!("{common} train.steps=2")).len(), 2);
}

#[test]
fn show_marks_the_targets_of_any_step_and_writes_no_run() {
    let sandbox = project();
    let rows = [
        json!({"prompt": "é\u{1b}", "completion": "ü"}),
        json!({"prompt": "b", "completion": "c"}),
    ];
    fs::write(sandbox.path("two.jsonl"), format!("{}\n{}\n", rows[0], rows[1])).unwrap();
    let common =
        "data.train=two.jsonl data.shuffle=false data.sequence_length=10 train.batch_size=1";
    let text = sandbox.succeeds(&on("show", "run", common)).stdout;
    for part in [
        "on two.jsonl: 1 file, 2 examples, 9 tokens (55.6% targets) in 1 sequence (10.0% padding)",
        "Sample 1, from two.jsonl: 9 tokens, 5 targets, 1 of padding",
        "example 1: 6 tokens, 3 targets\né\\u{1b}⟦ü<",
        "example 2: 3 tokens, 2 targets\nb⟦c<",
    ] {
        assert!(text.contains(part), "{text} lacks {part}");
    }
    let second = on("show", "run", &format!("{common} data.pack=false --step=2 --json"));
    let expected = json!({
        "source": "two.jsonl",
        "tokens": [98, 99, 256, 256, 256, 256, 256, 256, 256, 256],
        "targets": [99, 256, -1, -1, -1, -1, -1, -1, -1, -1],
        "positions": [0, 1, 2, 0, 0, 0, 0, 0, 0, 0],
    });
    assert_eq!(lines(&sandbox.succeeds(&second).stdout), [expected]);
    assert!(sandbox.succeeds(&on("show", "run", "")).stdout.contains("zebra"));
    sandbox.refuses(&on("show", "run", "--step=99999999999"), &["choose one up to"]);
    assert!(!sandbox.path("run").exists());
}
