//! Runs that release 0.1.0 stored, which resume with no flag and with their bits.
//!
//! In each fixture, `run/` was stopped after step 4 of 9. `expected/` has the metrics of the run
//! that never stopped, and what `eval --json` and `export` gave for `run/`.
//!
//! - `chats` continues a model whose tokenizer puts `<s>` before a text, which the release left
//!   out. Its texts hold `<|bot|>`, which only `tokenizer_config.json` lists and the release spelt
//!   out, and `</s>` within rows, where the release's document masks had a border.
//! - `tables` trains GPT-2 with dropout on a mixture of a CSV file and JSON Lines named
//!   `part-00000`, and validates on a TSV file. The release read all three as plain text, and
//!   ignored `data.field`. `finished/` is the whole run.

use serde_json::Value;

use super::{fixture, metrics, parse, read, tensors};
use crate::sandbox::Sandbox;

const FIXTURES: [&str; 2] = ["chats", "tables"];

/// Whether this machine rounds as the one that stored the runs. AVX2 and AVX-512 give the same
/// bits; other CPUs sum products in another order, and other C libraries round `exp` otherwise.
fn rounds_as_stored() -> bool {
    #[cfg(all(target_arch = "x86_64", target_os = "linux", target_env = "gnu"))]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        return true;
    }
    false
}

/// Every number of `expected` that depends on neither the clock nor the memory must be in `found`.
#[track_caller]
fn assert_same_numbers(found: &Value, expected: &Value) {
    let tolerance = if rounds_as_stored() { 0.0 } else { 2e-5 };
    for (key, number) in expected.as_object().unwrap() {
        if !["tokens_per_second", "peak_bytes"].contains(&key.as_str()) {
            let number = number.as_f64().unwrap();
            let error = (found[key].as_f64().unwrap_or(f64::NAN) - number).abs();
            assert!(error <= tolerance * number.max(1.0), "{key}: {found} is not {expected}");
        }
    }
}

/// Trains `run/` on, and checks that it began at the checkpoint of step `from`.
#[track_caller]
fn resume(sandbox: &Sandbox, from: u64, flags: &str) {
    let before = metrics(sandbox, "run");
    assert_eq!(before.last().unwrap()["step"], from);
    sandbox.succeeds(&format!("train run.toml {flags}"));
    // A step that is taken again gets another speed.
    assert!(metrics(sandbox, "run").starts_with(&before), "the run started again");
}

#[track_caller]
fn assert_undisturbed(sandbox: &Sandbox) {
    let (found, expected) = (metrics(sandbox, "run"), metrics(sandbox, "expected"));
    assert_eq!(found.len(), expected.len());
    found.iter().zip(&expected).for_each(|(found, expected)| assert_same_numbers(found, expected));
}

#[test]
fn a_stored_run_resumes_with_its_bits() {
    for name in FIXTURES {
        let sandbox = fixture(name);
        resume(&sandbox, 4, "");
        assert_undisturbed(&sandbox);
    }
}

#[test]
fn it_keeps_them_through_checkpoints_of_this_version() {
    for name in FIXTURES {
        let sandbox = fixture(name);
        resume(&sandbox, 4, "--stop-after 5");
        resume(&sandbox, 5, "--stop-after 7");
        resume(&sandbox, 7, "");
        assert_undisturbed(&sandbox);
    }
}

#[test]
fn it_keeps_them_when_its_base_model_has_moved_or_is_gone() {
    for flags in ["", "--set model.from=moved --accept-changes"] {
        let sandbox = fixture("chats");
        std::fs::rename(sandbox.path("base"), sandbox.path("moved")).unwrap();
        resume(&sandbox, 4, &format!("{flags} --stop-after 6"));
        resume(&sandbox, 6, &format!("{flags} --set data.start_of_document=false"));
        assert_undisturbed(&sandbox);
        let exported = parse(&read(&sandbox, "run/model/tokenizer.json"));
        assert_eq!(exported["post_processor"]["special_tokens"], serde_json::json!({}));
    }
}

#[test]
fn a_stored_run_is_evaluated_as_the_release_did() {
    for name in FIXTURES {
        let sandbox = fixture(name);
        let found = parse(&sandbox.succeeds("eval run.toml --json").stdout);
        assert_same_numbers(&found, &parse(&read(&sandbox, "expected/eval.json")));
    }
}

#[test]
fn a_stored_run_is_exported_with_its_weights_and_its_tokenizer() {
    for name in FIXTURES {
        let sandbox = fixture(name);
        sandbox.succeeds("export run out");
        assert!(tensors(&sandbox, "out") == tensors(&sandbox, "expected"), "{name}");
        let vocabulary = |dir: &str| {
            parse(&read(&sandbox, &format!("{dir}/tokenizer.json")))["model"]["vocab"].take()
        };
        assert_eq!(vocabulary("out"), vocabulary("run/checkpoints/step-00000004"));
        sandbox.succeeds("generate out --prompt and --max-tokens 2");
    }
}

#[test]
fn a_finished_run_stays_finished_and_can_go_further() {
    let (sandbox, train) = (fixture("tables"), "train run.toml --set run.dir=finished");
    let before = (metrics(&sandbox, "finished"), tensors(&sandbox, "finished/model"));
    sandbox.succeeds("generate finished/model --prompt and --max-tokens 2");
    sandbox.succeeds(train);
    assert!((metrics(&sandbox, "finished"), tensors(&sandbox, "finished/model")) == before);

    sandbox.succeeds(&format!("{train} --set train.steps=10"));
    let after = metrics(&sandbox, "finished");
    assert!(after.starts_with(&before.0) && after.last().unwrap()["step"] == 10);
    assert!(tensors(&sandbox, "finished/model") != before.1);
}
