//! Steps that are not finite: from ruined weights, from a few bad samples, and from f16's scale.

use std::fs;

use serde_json::Value;

use super::{files, project, train};
use crate::sandbox::Sandbox;

/// The first step with these settings is finite, and no later one is.
const RUIN: &str = "optimizer.learning_rate=1e30 --accept-changes";
const SKIP: &str = "train.on_non_finite=skip train.most_skipped=5";
const TIGHT: &str = "checkpoint.every=1 checkpoint.keep=1";
const RANKS: &str = "parallel.pipeline=2 parallel.data=2";

fn skipped_steps(sandbox: &Sandbox, dir: &str) -> Vec<u64> {
    let skipped = sandbox.record(dir).into_iter().filter(|line| line["skipped"] == true);
    skipped.map(|line| line["step"].as_u64().unwrap()).collect()
}

/// Runs a command that must fail, with a message that has every one of `parts`.
#[track_caller]
fn fails(sandbox: &Sandbox, arguments: &str, parts: &[&str]) {
    let log = sandbox.exits(1, arguments).stderr;
    assert!(parts.iter().all(|part| log.contains(part)), "{log} lacks some of {parts:?}");
}

#[test]
fn ruined_weights_stop_the_run_and_the_way_back_leads_to_the_bits_of_a_sound_one() {
    let sandbox = project();
    for (index, layout) in ["", RANKS].into_iter().enumerate() {
        let (whole, sound) =
            (&format!("whole-{index}"), format!("{layout} {TIGHT} train.steps=12"));
        sandbox.succeeds(&train(whole, &sound));
        let cases = [
            ("skip", SKIP, "step 9 is not finite, which makes 5 in a row"),
            ("stop", "", "step 5 is not finite"),
        ];
        for (name, policy, cause) in cases {
            let dir = &format!("{name}-{index}");
            sandbox.succeeds(&train(dir, &format!("{sound} --stop-after=3")));
            let parts = [cause, "update of step 4", "--accept-changes", "step-00000003."];
            fails(&sandbox, &train(dir, &format!("{sound} {policy} {RUIN}")), &parts);
            assert!(!sandbox.path(dir).join("model").exists());
            assert!(sandbox.succeeds(&format!("export {dir} {dir}-out")).stdout.contains("step 3"));
            sandbox.succeeds(&train(dir, &sound));
            sandbox.assert_same_run(dir, whole);
            assert!(sandbox.path(dir).join("checkpoints/ruined-step-00000004").is_dir());
        }
    }
}

#[test]
fn skips_are_counted_across_resumes_and_no_stop_or_restart_among_them_prunes() {
    let sandbox = project();
    let sets = format!("checkpoint.every=2 checkpoint.keep=2 {SKIP}");
    sandbox.succeeds(&train("run", &format!("{sets} --stop-after=4")));
    for step in [7, 8, 9] {
        let log = sandbox.succeeds(&train("run", &format!("{sets} {RUIN} --stop-after={step}")));
        assert!(log.stderr.contains("may be ruined"), "{}", log.stderr);
    }
    let parts = ["step 10 is not finite", "update of step 5", "step-00000004."];
    fails(&sandbox, &train("run", &format!("{sets} {RUIN} checkpoint.keep=1")), &parts);
    assert_eq!(skipped_steps(&sandbox, "run"), [6, 7, 8, 9, 10]);
    assert_eq!(sandbox.saved_steps("run"), [2, 4, 6, 7, 8, 9]);
}

#[test]
fn a_stop_right_after_the_ruin_keeps_the_way_back_too() {
    let sandbox = project();
    sandbox.succeeds(&train("run", &format!("{TIGHT} --stop-after=3")));
    sandbox.succeeds(&train("run", &format!("{TIGHT} {RUIN} --stop-after=4")));
    let parts = ["move run/checkpoints/step-00000004 elsewhere", "step-00000003."];
    fails(&sandbox, &train("run", &format!("{TIGHT} {RUIN}")), &parts);
    fs::rename(sandbox.checkpoint("run", 4), sandbox.path("elsewhere")).unwrap();
    sandbox.succeeds(&train("run", TIGHT));
}

#[test]
fn a_run_that_ends_with_ruined_weights_exports_nothing() {
    let sandbox = project();
    // It ends with the ruinous update, or two skips later.
    for (dir, steps) in [("at-once", 4), ("later", 6)] {
        let sets = format!("{RANKS} {TIGHT} {SKIP} train.steps={steps}");
        sandbox.succeeds(&train(dir, &format!("{sets} --stop-after=3")));
        for _ in 0..2 {
            let parts = ["is not exported", "step-00000003."];
            fails(&sandbox, &train(dir, &format!("{sets} {RUIN}")), &parts);
            assert!(!sandbox.path(dir).join("model").exists());
        }
    }
    for _ in 0..2 {
        let sets = format!("{RUIN} train.steps=1");
        fails(&sandbox, &train("first", &sets), &["is not exported", "another run.dir"]);
    }
    sandbox.refuses("export first out", &["only ruined weights"]);
    fails(
        &sandbox,
        &train("unsaved", &format!("{RUIN} train.steps=1 run.save=false")),
        &["ruined"],
    );
}

/// Settings for a model that is finite on all tokens but one, which the `bad_steps` hold.
fn with_bad_steps(sandbox: &Sandbox, bad_steps: &[usize]) -> String {
    const BAD_TOKEN: u8 = 250;
    let untied = "model.config.tie_word_embeddings=false";
    sandbox.succeeds(&train("base", &format!("{untied} train.steps=1")));
    let path = sandbox.path("base/model/model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..start]).unwrap();
    // Each of the two embeddings is finite, and their sum is not.
    for (name, row) in [("wte", usize::from(BAD_TOKEN)), ("wpe", 11)] {
        let table = header[format!("transformer.{name}.weight")]["data_offsets"][0].as_u64();
        let row = &mut bytes[start + table.unwrap() as usize + row * 64..][..64];
        row.copy_from_slice(&3e38_f32.to_le_bytes().repeat(16));
    }
    fs::write(path, bytes).unwrap();

    let mut tokens: Vec<u8> = (0..2000_u32).map(|index| (index * index % 97) as u8).collect();
    bad_steps.iter().for_each(|step| tokens[step * 64 - 5] = BAD_TOKEN);
    fs::write(sandbox.path("tokens.bin"), tokens).unwrap();
    format!(
        "{untied} model.from=base/model data.train=tokens.bin data.token_bytes=1 data.shuffle=false"
    )
}

#[test]
fn bad_samples_cost_no_sound_step_and_the_advice_leads_past_them() {
    let sandbox = project();
    let sets = format!("{} {RANKS} {SKIP}", with_bad_steps(&sandbox, &[4, 7, 8, 9, 10, 11, 15]));
    let patient = format!("{sets} train.most_skipped=6");
    let news = sandbox.succeeds(&train("whole", &patient)).stdout;
    assert!(news.contains("Trained to step 15. 7 steps were skipped. The model"), "{news}");

    let parts = ["step 4 is not finite", "on_non_finite = \"skip\"", "Step 3 is saved"];
    fails(&sandbox, &train("run", &format!("{sets} train.on_non_finite=stop")), &parts);
    let parts = ["5 in a row", "raise train.most_skipped", "Step 11 is saved"];
    fails(&sandbox, &train("run", &sets), &parts);
    assert!(sandbox.succeeds(&train("run", &patient)).stdout.contains("7 steps were skipped"));
    assert!(files(&sandbox.path("run/model")) == files(&sandbox.path("whole/model")));
    assert_eq!(skipped_steps(&sandbox, "run"), [4, 7, 8, 9, 10, 11, 15]);
}

#[test]
fn the_overflows_of_a_loss_scale_that_comes_down_do_not_count() {
    let sandbox = project();
    // A single token makes the scaled gradient too large for f16 at first.
    let sets = "train.precision=f16 train.batch_size=1 train.micro_batch_size=1 \
                data.sequence_length=1 model.config.initializer_range=1 train.most_skipped=1";
    for (dir, policy) in [("skip", "train.on_non_finite=skip"), ("stop", "")] {
        sandbox.succeeds(&train(dir, &format!("{sets} {policy}")));
        assert_eq!(skipped_steps(&sandbox, dir)[..2], [1, 2]);
    }
}
