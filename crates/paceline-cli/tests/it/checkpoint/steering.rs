//! Branches, skipped samples, time limits, and checkpoints as models.

use std::fs;
use std::time::{Duration, Instant};

use super::{files, project, train};

const START: &str = "run.start_from=parent/checkpoints/step-00000006";

#[test]
fn a_branch_that_changes_nothing_has_its_parents_bits_and_leaves_it_alone() {
    let sandbox = project();
    sandbox.succeeds(&train("parent", "checkpoint.every=6"));
    let before = files(&sandbox.path("parent"));
    let log = sandbox.succeeds(&train("branch", &format!("{START} --stop-after=9"))).stderr;
    assert!(log.contains("Branching from") && !log.contains("warning"), "{log}");
    let report = || fs::read_to_string(sandbox.path("branch/report.html")).unwrap();
    assert!(report().contains(">Stopped</b> step 9 of 15 (60%), about"), "{}", report());
    assert!(files(&sandbox.path("parent")) == before);

    let mut later = sandbox.record("parent");
    later.retain(|line| line["step"].as_u64() > Some(6));
    let model = files(&sandbox.path("parent/model"));
    fs::remove_dir_all(sandbox.path("parent")).unwrap();
    sandbox.succeeds(&train("branch", START));
    assert_eq!(sandbox.record("branch"), later);
    assert!(files(&sandbox.path("branch/model")) == model);
    for part in [">Finished</b> step 15 of 15", "Branched after step</dt><dd>6", ">parent<"] {
        assert!(report().contains(part), "{part} is not in {}", report());
    }
}

#[test]
fn a_branch_names_its_changes_and_a_jump_and_is_always_a_new_run() {
    let sandbox = project();
    sandbox.succeeds(&train("parent", "checkpoint.every=3 --stop-after=9"));
    let sets = format!("{START} optimizer.learning_rate=0.002 parallel.tensor=2");
    let log = sandbox.succeeds(&train("branch", &sets)).stderr;
    for part in
        ["Changed: optimizer.learning_rate: was 0.01", "jumps from 1.00e-2 to 2.00e-3 at step 7"]
    {
        assert!(log.contains(part), "{log}");
    }
    for dir in ["parent", "branch"] {
        let other = "run.start_from=parent/checkpoints/step-00000003 --accept-changes";
        sandbox.refuses(&train(dir, other), &["run.start_from", "did not start there"]);
    }
    sandbox
        .refuses(&train("new", "run.start_from=parent/checkpoints/step-00000007"), &["[3, 6, 9]"]);
    sandbox.refuses(&train("new", "run.start_from=parent train.steps=9"), &["raise train.steps"]);
    let path = sandbox.checkpoint("parent", 6).join("rank-00000.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
    sandbox.refuses(&train("new", START), &["step-00000006/rank-00000.safetensors: its checksum"]);
    assert!(!sandbox.path("new").exists());
}

#[test]
fn skipped_samples_are_those_of_their_steps_through_a_resume_and_another_layout() {
    let sandbox = project();
    let (first, both) = ("data.skip_steps=[[3,4]]", "data.skip_steps=[[3,4],[8,8]]");
    let shown = |step, sets| {
        sandbox.succeeds(&format!("show run.toml --json --step {step} --set {sets}")).stdout
    };
    for (step, plain) in [(2, 2), (3, 5), (7, 9), (8, 11)] {
        assert_eq!(shown(step, both), shown(plain, "data.skip_steps=[]"));
    }
    sandbox.succeeds(&train("whole", both));
    assert_eq!(sandbox.manifest("whole", 15)["position"]["sources"][0]["taken"], 4 * 18);
    // A range that lies ahead is no change, and one that lies behind is.
    for (dir, layout) in [("same", ""), ("other", "parallel.data=2 parallel.pipeline=2")] {
        sandbox.succeeds(&train(dir, &format!("{first} --stop-after=3")));
        sandbox.refuses(&train(dir, ""), &["data.skip_steps: was [[3,4]], is []"]);
        sandbox.succeeds(&train(dir, &format!("{both} {layout}")));
    }
    sandbox.assert_same_run("same", "whole");
    sandbox.assert_close_run("other", "whole");
    sandbox.refuses(&train("new", "data.skip_steps=[[4,3]]"), &["[4, 3] is no range"]);
}

#[test]
fn each_start_with_a_time_limit_saves_and_the_run_keeps_its_bits() {
    let sandbox = project();
    let (sets, mut step) = ("train.steps=1000000 train.validate_every=0", 0);
    for layout in ["", "parallel.pipeline=2"] {
        let began = Instant::now();
        let log =
            sandbox.succeeds(&train("run", &format!("{sets} {layout} run.time_limit=3s"))).stderr;
        assert!(
            began.elapsed() > Duration::from_secs(1)
                && log.contains("to keep within run.time_limit"),
            "{log}"
        );
        let last = sandbox.record("run").pop().unwrap()["step"].as_u64().unwrap();
        assert!(last > std::mem::replace(&mut step, last));
        assert_eq!(sandbox.saved_steps("run").pop(), Some(step));
    }
    sandbox.succeeds(&train("whole", &format!("{sets} --stop-after={step}")));
    let losses = |dir| Vec::from_iter(sandbox.record(dir).iter().map(|line| line["loss"].clone()));
    assert_eq!(losses("run"), losses("whole"));
    let log = sandbox.succeeds(&train("run", &format!("{sets} run.time_limit=0.001s"))).stderr;
    assert!(log.contains("no time for a step"), "{log}");
}

#[test]
fn a_checkpoint_starts_a_new_run_as_its_export_does() {
    let sandbox = project();
    sandbox.succeeds(&train("first", "--stop-after=3"));
    sandbox.succeeds("export first exported");
    let from = "model.from=first/checkpoints/step-00000003 train.steps=3";
    sandbox.succeeds(&train("direct", from));
    sandbox.succeeds(&train("plain", "model.from=exported train.steps=3"));
    assert_eq!(sandbox.record("direct"), sandbox.record("plain"));
    for (sets, cause) in [("lora.rank=2", "get pruned"), ("model.config.n_layer=3", "shapes")] {
        sandbox.refuses(&train("new", &format!("{from} {sets}")), &[cause, "paceline export"]);
    }
}

#[test]
fn a_share_of_warm_up_is_so_many_steps() {
    let sandbox = project();
    sandbox.succeeds(&train("share", "optimizer.warmup_share=0.41"));
    sandbox.succeeds(&train("steps", ""));
    assert_eq!(sandbox.record("share"), sandbox.record("steps"));
    sandbox.refuses(&train("new", "optimizer.warmup_share=3"), &["from 0 to 1"]);
}
