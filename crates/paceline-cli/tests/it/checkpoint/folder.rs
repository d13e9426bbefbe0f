//! What stays in `run.dir`, and who may use it.

use std::fs;

use super::{files, project, train};

#[test]
fn the_newest_are_kept_and_the_milestones() {
    let sandbox = project();
    sandbox.succeeds(&train("run", "checkpoint.every=2 checkpoint.keep=2 checkpoint.keep_every=6"));
    assert_eq!(sandbox.saved_steps("run"), [6, 12, 14, 15]);
}

#[test]
fn pruning_leaves_the_users_files_and_another_runs_checkpoint() {
    let sandbox = project();
    sandbox.succeeds(&train("first", "--stop-after=1"));
    let linked = files(&sandbox.checkpoint("first", 1));
    fs::create_dir_all(sandbox.path("run/checkpoints/step-best")).unwrap();
    std::os::unix::fs::symlink(sandbox.checkpoint("first", 1), sandbox.checkpoint("run", 1))
        .unwrap();
    sandbox.succeeds(&train("run", "checkpoint.keep=1 --stop-after=2"));
    fs::write(sandbox.checkpoint("run", 2).join("notes.txt"), "mine").unwrap();
    sandbox.succeeds(&train("run", "checkpoint.keep=1"));
    assert_eq!(sandbox.saved_steps("run"), [15]);
    assert!(files(&sandbox.checkpoint("first", 1)) == linked);
    assert!(sandbox.path("run/checkpoints/step-best").exists());
    let left = files(&sandbox.path("run/checkpoints/pruned-step-00000002"));
    assert_eq!(left.into_values().collect::<Vec<_>>(), [b"mine"]);
}

#[test]
fn a_new_run_overwrites_nothing_of_value() {
    let sandbox = project();
    for name in ["metrics.jsonl", "report.html"] {
        let path = sandbox.path(name).join(name);
        fs::create_dir(sandbox.path(name)).unwrap();
        fs::write(&path, "{\"step\": 1, \"loss\": 2.0}\n").unwrap();
        let before = files(&sandbox.path(name));
        sandbox.refuses(&train(name, ""), &[&format!("{name}/{name}"), "overwrite"]);
        assert!(files(&sandbox.path(name)) == before);
    }
    for _ in 0..2 {
        sandbox.succeeds(&train("run", "train.steps=1 run.save=false"));
    }
    sandbox.succeeds(&train("run", "train.steps=1"));
    fs::remove_dir_all(sandbox.path("run/checkpoints")).unwrap();
    sandbox.refuses(&train("run", ""), &["run/model", "no checkpoint"]);
}

#[test]
fn a_refused_run_leaves_no_folder() {
    let sandbox = project();
    sandbox.refuses(&train("runs/refused", "data.train=absent.txt"), &["absent.txt"]);
    assert!(!sandbox.path("runs").exists());
    sandbox.refuses(&train("text.txt", ""), &["text.txt", "run.dir"]);
}

#[test]
fn a_second_run_is_kept_out_until_the_first_has_died() {
    let sandbox = project();
    let mut first = sandbox.start(&train("run", "train.steps=1000000 checkpoint.every=0"));
    sandbox.wait_for_step("run", 1);
    for _ in 0..2 {
        sandbox.refuses(&train("run", ""), &["another run is using"]);
    }
    first.child.kill().unwrap();
    first.ends(&[]);
    sandbox.succeeds(&train("run", "--stop-after=1"));
}
