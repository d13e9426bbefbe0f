//! `plan`, its profiles and its search, and the advice with which `train` refuses a run.

use std::fs;

use serde_json::Value;

use crate::sandbox::Sandbox;
use crate::train::with_run_file;

fn json(sandbox: &Sandbox, arguments: &str) -> Value {
    let streams = sandbox.succeeds(&format!("plan tiny.toml --json {arguments}"));
    serde_json::from_str(&streams.stdout).unwrap()
}

#[test]
fn the_plan_for_this_machine_has_the_peaks_that_training_then_writes() {
    let (sandbox, layout) = (with_run_file(), "--set parallel.pipeline=2 --set parallel.data=3");
    let plan = json(&sandbox, layout);
    assert!(!sandbox.path("runs").exists());
    assert!(plan["fits"] == true && plan["tokens_per_second"].as_f64() > Some(0.0), "{plan}");

    sandbox.succeeds(&format!("train tiny.toml {layout}"));
    let metrics = fs::read_to_string(sandbox.path("runs/tiny/metrics.jsonl")).unwrap();
    let last: Value = serde_json::from_str(metrics.lines().last().unwrap()).unwrap();
    assert_eq!(plan["peak_bytes"], last["peak_bytes"]);
    assert_eq!(plan["ranks"][5]["peak_bytes"], last["peak_bytes"][5]);
}

#[test]
fn a_plan_needs_no_data_and_is_shown_as_a_table_and_a_picture() {
    let sandbox = with_run_file();
    fs::remove_file(sandbox.path("text.txt")).unwrap();
    let layout = "--set parallel.pipeline=2 --set parallel.data=2 --set train.micro_batch_size=1";
    let text =
        sandbox.succeeds(&format!("plan tiny.toml --on a100 {layout} --timeline t.svg")).stdout;
    for part in
        ["A100 (not measured", "pipeline 2 (1f1b) x data 2", "optimizer", ": fits", "% idle"]
    {
        assert!(text.contains(part), "{text} lacks {part}");
    }
    let svg = fs::read_to_string(sandbox.path("t.svg")).unwrap();
    assert!(svg.contains("rank 1") && svg.contains("Live memory") && !svg.contains("NaN"), "{svg}");

    let failure = sandbox.exits(1, "plan tiny.toml --on H100 --timeline missing/t.svg").stderr;
    assert!(failure.contains("cannot write missing/t.svg"), "{failure}");
}

#[test]
fn fit_prints_the_winner_with_its_alternatives() {
    let sandbox = with_run_file();
    let found = json(&sandbox, "--fit 2xH100");
    assert_eq!(found["peak_bytes"].as_array().unwrap().len(), 2);
    assert!(found["alternatives"][0]["step_seconds"].as_f64() >= found["step_seconds"].as_f64());
    assert_eq!(found, json(&sandbox, "--fit 2 --on h100"));

    let keys = found["setting"].as_object().unwrap().iter();
    let sets: String = keys.map(|(key, value)| format!(" --set {key}={value}")).collect();
    assert_eq!(json(&sandbox, &format!("--on H100 {sets}"))["peak_bytes"], found["peak_bytes"]);

    let text = sandbox.succeeds("plan tiny.toml --fit 2xH100").stdout;
    assert!(text.contains("of best") && text.contains("\n[parallel]\npipeline = "), "{text}");
}

#[test]
fn a_profile_of_ones_own_sets_the_memory_and_the_rates() {
    let sandbox = with_run_file();
    let profile = "base = \"H100\"\nmemory_gib = 1\nlaunch_microseconds = 1000\n";
    fs::write(sandbox.path("rtx.toml"), profile).unwrap();
    let (own, base) = (json(&sandbox, "--on rtx.toml"), json(&sandbox, "--on H100"));
    assert!(own["device"] == "rtx" && own["memory_bytes"] == 1 << 30 && own["fits"] == false);
    assert!(own["step_seconds"].as_f64().unwrap() > 10.0 * base["step_seconds"].as_f64().unwrap());
    assert_eq!(json(&sandbox, "--fit 1xrtx.toml --memory 4")["memory_bytes"], 4u64 << 30);

    let text = sandbox.succeeds("plan tiny.toml --on rtx.toml").stdout;
    assert!(text.contains("DOES NOT FIT") && text.contains("No layout"), "{text}");
    sandbox.refuses("plan tiny.toml --fit 2xrtx.toml", &["nothing fits on 2 x rtx, by 1."]);
}

#[test]
fn a_bad_profile_is_refused_at_its_line() {
    let sandbox = with_run_file();
    let refuses = |text: &str, message: &str| {
        fs::write(sandbox.path("card.toml"), text).unwrap();
        sandbox.refuses("plan tiny.toml --on card.toml", &[message]);
    };
    refuses("base = \"V100\"", "line 1: base: must be H100, H200, A100, B200");
    refuses("memory_gib = 24", "card.toml: kind: is missing");
    for (line, message) in [
        ("memory_gb = 24", "memory_gb: unknown key; did you mean `memory_gib`?"),
        ("memory_gib = \"24\"", "memory_gib: expected a number"),
        ("bf16_tflops = 0", "bf16_tflops: must be from"),
        ("ramp = -1", "ramp: must be from"),
        ("fp8_tflops = nan", "fp8_tflops: nan is out of range"),
        ("cards_per_node = 0", "cards_per_node: must be from 1"),
        ("kind = \"tpu\"", "kind: expected"),
        ("attention = []", "attention: needs the rates"),
        ("attention = [{ head_dim = 64 }]", "attention[0]: needs the key"),
        ("tile =", "not valid TOML"),
    ] {
        refuses(&format!("base = \"H100\"\n{line}\n"), &format!("card.toml, line 2: {message}"));
    }
}

#[test]
fn bad_arguments_are_refused() {
    let sandbox = with_run_file();
    for (arguments, message) in [
        ("--on H10", "use H100, H200, A100, B200, L40S, RTX4090 or RTX5090"),
        ("--on .", "error: .:"),
        ("--fit H100", "such as 8xH100"),
        ("--fit 8x", "such as 8xH100"),
        ("--fit 0xH100", "must be from 1"),
        ("--fit 99999999999xH100", "must be from 1"),
        ("--fit 2xH100 --on A100", "give one card"),
        ("--fit 7xH100", "no layout uses exactly 7 ranks"),
        ("--fit 3xH100 --set parallel.tensor=2", "states: parallel.tensor"),
        ("--on H100 --memory lots", "such as 32"),
        ("--on H100 --memory nan", "the memory must be from"),
        ("--on A100 --set train.precision=fp8", "use \"bf16\""),
        ("--on H100 --set train.batch_size=1000000000", "train.batch_size"),
        ("--fit 1xH100 --set train.batch_size=1000000000", "train.batch_size"),
    ] {
        sandbox.refuses(&format!("plan tiny.toml {arguments}"), &[message]);
    }
}

#[test]
fn train_refuses_a_run_with_the_change_that_makes_it_fit() {
    let sandbox = with_run_file();
    // The one micro-batch of each rank would take terabytes.
    let large = "--set data.sequence_length=32 --set train.batch_size=4096 --set parallel.data=2 \
                 --set model.config.intermediate_size=1000000 --set model.config.hidden_size=4 \
                 --set model.config.num_hidden_layers=1";
    let refusal = sandbox.exits(2, &format!("train tiny.toml {large}")).stderr;
    assert!(refusal.contains("2 ranks of this run need"), "{refusal}");
    assert!(
        refusal.contains("The cheapest change that fits: train.micro_batch_size = "),
        "{refusal}"
    );
}
