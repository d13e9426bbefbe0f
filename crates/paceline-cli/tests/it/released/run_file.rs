//! Each released key of the run file, with its values and its default.

use std::fs;

use serde_json::{Value, json};

use super::{fixture, metrics, parse, read};
use crate::sandbox::Sandbox;

/// Each of `sets` as a `--set`.
fn flags(sets: &str) -> String {
    sets.split_whitespace().map(|set| format!(" --set {set}")).collect()
}

/// Trains into a new `out/`, fast enough for every setting to show in the loss.
fn train(sandbox: &Sandbox, sets: &str) -> Vec<Value> {
    let _ = fs::remove_dir_all(sandbox.path("out"));
    let sets = format!("run.dir=out run.threads=1 optimizer.learning_rate=0.01 {sets}");
    sandbox.succeeds(&format!("train run.toml {}", flags(&sets)));
    metrics(sandbox, "out")
}

/// With each of the settings, the last loss or validation loss must be the release's.
#[track_caller]
fn assert_losses(sandbox: &Sandbox, tolerance: f64, cases: &[(&str, f64)]) {
    for (sets, expected) in cases {
        let last = train(sandbox, sets).pop().unwrap();
        let loss = last.get("validation_loss").unwrap_or(&last["loss"]).as_f64().unwrap();
        assert!((loss - expected).abs() < tolerance, "{sets}: {loss} is not {expected}");
    }
}

/// The last loss with no further setting.
const PLAIN: f64 = 4.772590;
/// Room for another CPU's rounding. Every setting below moves the loss by a hundred times as much.
const ROUNDING: f64 = 1e-4;

#[test]
fn an_absent_key_has_its_default() {
    let sandbox = fixture("settings");
    sandbox.succeeds("train run.toml");
    // The report lists the settings in force, also those that four steps on a CPU cannot show.
    let report = read(&sandbox, "runs/run/report.html");
    for (section, defaults) in [
        ("run", r#"dir = "runs/run"; seed = 0; device = "auto"; gpus = []; threads = 0"#),
        ("run", "deterministic = false; timeout_seconds = 600; save = true"),
        ("model", "fresh = false"),
        ("data", r#"field = "text"; shuffle = true; mask_documents = false"#),
        ("train", r#"precision = "auto"; validate_every = 0; validation_samples = 0"#),
        ("train", r#"on_non_finite = "stop""#),
        ("optimizer", r#"name = "adamw"; learning_rate = 0.0003; betas = [0.9, 0.95]"#),
        ("optimizer", "epsilon = 0.00000001; weight_decay = 0.1; clip_norm = 1.0"),
        ("optimizer", r#"warmup_steps = 0; decay = "cosine"; final_learning_rate = 0.0"#),
        ("recompute", r#"blocks = 0; norms = 0; activations = 0; micro_batches = "always""#),
        ("parallel", r#"pipeline = 1; tensor = 1; data = 1; sequence = false; schedule = "1f1b""#),
        ("checkpoint", "every = 500; keep = 3; keep_every = 0"),
    ] {
        let (_, rest) = report.split_once(&format!("[{section}]\n")).unwrap();
        let lines: Vec<&str> = rest.lines().take_while(|line| !line.starts_with('[')).collect();
        for default in defaults.split("; ") {
            assert!(lines.contains(&default), "[{section}] lacks {default}: {lines:?}");
        }
    }
}

#[test]
fn the_keys_of_the_model_keep_their_meaning() {
    let sandbox = fixture("settings");
    sandbox.succeeds("train run.toml");
    let cases = [
        ("run.seed=1", 4.946584),
        ("model.from=runs/run/model", 4.695458),
        ("model.from=runs/run/model model.fresh=true run.seed=2", 5.225374),
        ("model.config.num_hidden_layers=1", 5.151527),
        ("data.tokenizer=runs/run/model", PLAIN),
        ("data.tokenizer=runs/run/model/tokenizer.json", PLAIN),
    ];
    assert_losses(&sandbox, ROUNDING, &cases);
}

#[test]
fn the_keys_of_the_data_keep_their_meaning() {
    let sandbox = fixture("settings");
    sandbox.succeeds("tokenize rows.jsonl --tokenizer bytes --out tokens");
    fs::copy(sandbox.path("tokens.bin"), sandbox.path("bare.bin")).unwrap();
    let cases = [
        ("data.train=*.jsonl", 4.844466),
        ("data.train=tokens", 4.844466),
        ("data.train=bare.bin data.token_bytes=2", 4.844466),
        ("data.train=rows.jsonl data.field=title", 4.476950),
        ("data.train=rows.jsonl data.end_of_document=10", 4.892312),
        ("data.train=rows.jsonl data.end_of_document=!", 5.047503),
        ("data.train=rows.jsonl data.mask_documents=true", 5.138404),
        (r#"data.train=["text.txt","rows.jsonl"]"#, 5.148026),
        (r#"data.train=[{path="text.txt",weight=3},{path="rows.jsonl",weight=1}]"#, 5.011960),
        ("data.sequence_length=5", 5.220675),
        ("data.shuffle=false", 5.066618),
        ("data.validation=rows.jsonl", 5.552145),
        ("data.validation=rows.jsonl train.validation_samples=2", 5.227596),
    ];
    assert_losses(&sandbox, ROUNDING, &cases);
}

#[test]
fn the_keys_of_the_optimizer_keep_their_meaning() {
    let cases = [
        ("", PLAIN),
        ("train.steps=3", 5.120269),
        ("train.batch_size=3", 4.831963),
        ("optimizer.name=adamw optimizer.decay=cosine", PLAIN),
        ("optimizer.name=sgd", 6.036032),
        ("optimizer.learning_rate=2e-3", 5.821734),
        ("optimizer.betas=[0.5,0.6]", 4.760155),
        ("optimizer.epsilon=0.01", 5.299504),
        ("optimizer.weight_decay=2", 4.707140),
        ("optimizer.clip_norm=0", 4.788123),
        ("optimizer.warmup_steps=2", 4.752263),
        ("optimizer.decay=linear", 4.829829),
        ("optimizer.decay=constant", 4.428078),
        ("optimizer.decay_steps=3", 4.539710),
        ("optimizer.final_learning_rate=0.005", 4.593217),
    ];
    assert_losses(&fixture("settings"), ROUNDING, &cases);
}

#[test]
fn each_precision_is_taken() {
    let sandbox = fixture("settings");
    let first_loss = |name| {
        let lines = train(&sandbox, &format!("train.steps=1 train.precision={name}"));
        assert_eq!(lines[0]["loss_scale"].is_number(), name == "f16");
        lines[0]["loss"].as_f64().unwrap()
    };
    let exact = first_loss("f32");
    assert_eq!(first_loss("auto"), exact);
    let [f16, bf16, fp8] = ["f16", "bf16", "fp8"].map(|name| (first_loss(name) - exact).abs());
    assert!([f16, bf16].iter().all(|error| (1e-6..0.01).contains(error)), "{f16} {bf16}");
    assert!((0.01..0.2).contains(&fp8), "{fp8}");
}

#[test]
fn the_keys_of_the_layout_are_taken_and_leave_the_loss_alone() {
    let sandbox = fixture("settings");
    let two = "parallel.pipeline=2 train.micro_batch_size=1";
    for sets in [
        "train.micro_batch_size=3 recompute.blocks=all recompute.micro_batches=except_last",
        "recompute.blocks=1 recompute.norms=all recompute.activations=2",
        "recompute.norms=1 recompute.activations=all recompute.micro_batches=never",
        "parallel.tensor=2 parallel.sequence=true recompute.micro_batches=always",
        "parallel.data=2",
        &format!("{two} parallel.schedule=1f1b parallel.balance=[3,1] recompute.blocks=[2,0]"),
        &format!("{two} parallel.schedule=gpipe recompute.norms=[1,2] recompute.activations=[0,1]"),
        &format!("{two} parallel.schedule=interleaved parallel.stages_per_rank=2"),
        &format!("{two} parallel.schedule=zb-h1"),
        &format!("{two} parallel.schedule=zb-v"),
    ] {
        assert_losses(&sandbox, ROUNDING, &[(sets, PLAIN)]);
        let setting = planned(&sandbox, sets);
        for (key, value) in sets.split(' ').map(|set| set.split_once('=').unwrap()) {
            assert_eq!(setting[key].to_string().replace('"', ""), value, "{key}");
        }
    }
    for (schedule, stages) in [("1f1b", 1), ("interleaved", 2), ("zb-v", 2)] {
        let setting = planned(&sandbox, &format!("{two} parallel.schedule={schedule}"));
        assert_eq!(setting["parallel.stages_per_rank"], stages);
    }
    assert_eq!(planned(&sandbox, "parallel.data=2")["train.micro_batch_size"], 2);
}

/// The keys in force, according to `plan`.
fn planned(sandbox: &Sandbox, sets: &str) -> Value {
    let plan = sandbox.succeeds(&format!("plan run.toml --on H100 --json {}", flags(sets)));
    parse(&plan.stdout)["setting"].take()
}

#[test]
fn the_keys_that_say_what_is_written_keep_their_meaning() {
    let sandbox = fixture("settings");
    let lines = train(
        &sandbox,
        "train.steps=7 checkpoint.every=1 checkpoint.keep=2 checkpoint.keep_every=3 \
         data.validation=rows.jsonl train.validate_every=5 train.validation_samples=1",
    );
    let is_saved = |step: &u64| sandbox.path(format!("out/checkpoints/step-{step:08}")).exists();
    assert_eq!(Vec::from_iter((1..=7).filter(is_saved)), [3, 6, 7]);
    let validated = lines.iter().filter(|line| line["validation_loss"].is_f64());
    assert_eq!(Value::from_iter(validated.map(|line| line["step"].clone())), json!([5, 7]));

    train(&sandbox, "run.save=false run.device=cpu run.deterministic=true run.timeout_seconds=1e3");
    assert!(!sandbox.path("out/model").exists() && !is_saved(&4));

    let sets = flags("model.config.num_hidden_layers=1 run.device=auto run.sample=Plums");
    assert!(sandbox.succeeds(&format!("train run.toml {sets}")).stdout.contains("Plums"));
}

#[test]
fn the_keys_that_name_gpus_are_taken() {
    let sandbox = fixture("settings");
    let sets = flags("run.device=cuda parallel.data=2 run.gpus=[0,0]");
    let shared = sandbox.succeeds(&format!("plan run.toml --on H100 --json {sets}"));
    let apart = sandbox.succeeds("plan run.toml --on H100 --json --set parallel.data=2");
    let needed = |plan: &str| parse(plan)["needed_bytes"].as_u64().unwrap();
    assert!(needed(&shared.stdout) > needed(&apart.stdout));
    sandbox.exits(2, "train run.toml --set run.device=cuda");
}

#[test]
fn a_step_that_is_not_finite_stops_the_run_or_is_skipped() {
    let sandbox = fixture("settings");
    let sets = "model.config.initializer_range=1e38 run.save=false";
    for stop in ["", "train.on_non_finite=stop"] {
        sandbox.exits(1, &format!("train run.toml {}", flags(&format!("{sets} {stop}"))));
    }
    let skip = flags(&format!("{sets} train.on_non_finite=skip"));
    sandbox.command(&format!("train run.toml --stop-after 2 {skip}")).output().unwrap();
    let lines = metrics(&sandbox, "runs/run");
    assert!(lines.len() == 2 && lines.iter().all(|line| line["skipped"] == true), "{lines:?}");
}
