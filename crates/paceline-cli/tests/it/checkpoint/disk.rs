//! A disk that is too small, fills up, hangs or fails to read, and a death at each call that writes:
//! `faults.c` stands between the real binary and the C library.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use paceline_train::checkpoint::Checkpoint;

use super::{copy, files, project, train};
use crate::ranks::Running;
use crate::sandbox::Sandbox;

const SETS: &str = "parallel.data=2 train.steps=2 checkpoint.keep=1";

/// A project with the library built.
fn project_with_faults() -> Sandbox {
    let sandbox = project();
    fs::write(sandbox.path("faults.c"), include_str!("faults.c")).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args("-shared -fPIC -o faults.so faults.c -ldl".split(' '));
    assert!(compiler.current_dir(sandbox.path("")).status().unwrap().success());
    sandbox
}

fn start(sandbox: &Sandbox, sets: &str, variables: &[(&str, &str)]) -> Running {
    let mut command = sandbox.command(&train("disturbed", sets));
    command.env("LD_PRELOAD", sandbox.path("faults.so")).envs(variables.iter().copied());
    Running::start(command, sandbox.path("log"))
}

/// Leaves a run in `stopped` one step before its end, and the finished one in `whole`. Returns the
/// calls that lead from the one to the other: a resume, a save, a pruning and the model.
fn calls(sandbox: &Sandbox) -> Vec<String> {
    sandbox.succeeds(&train("whole", SETS));
    sandbox.succeeds(&train("stopped", &format!("{SETS} --stop-after=1")));
    copy(&sandbox.path("stopped"), &sandbox.path("disturbed"));
    start(sandbox, SETS, &[("FAULT_LOG", "calls")]).exits(0, &[]);
    fs::read_to_string(sandbox.path("calls")).unwrap().lines().map(str::to_owned).collect()
}

/// Disturbs each call in turn, lets `check` see how that run ends, and runs the command again.
fn disturb_each_call(action: &str, check: impl Fn(&str, &mut Running)) {
    let sandbox = project_with_faults();
    let calls: BTreeSet<_> = calls(&sandbox).into_iter().collect();
    assert!(calls.len() > 50, "{calls:#?}");
    for call in calls {
        println!("{action} at {call}");
        fs::remove_dir_all(sandbox.path("disturbed")).unwrap();
        copy(&sandbox.path("stopped"), &sandbox.path("disturbed"));
        check(&call, &mut start(&sandbox, SETS, &[("FAULT_AT", &call), ("FAULT_ACTION", action)]));
        let newest = sandbox.saved_steps("disturbed").pop().unwrap();
        Checkpoint::open(&sandbox.checkpoint("disturbed", newest)).unwrap();
        sandbox.succeeds(&train("disturbed", SETS));
        sandbox.assert_same_run("disturbed", "whole");
        let left = fs::read_dir(sandbox.path("disturbed/checkpoints")).unwrap().count();
        assert!(left == 1 || action == "full" && call.contains("pruned-"));
    }
}

#[test]
fn a_full_disk_is_an_error_that_names_the_file_and_loses_nothing() {
    disturb_each_call("full", |call, running| {
        let (kind, path) = call.split_once(' ').unwrap();
        if path.contains("report.html") || path.contains("tensorboard") && kind != "mkdir" {
            running.exits(0, &["No space left"]);
            assert_eq!(running.log().matches("warning: cannot write").count(), 1);
            return;
        }
        // A folder that is there need not be made, and a failure to remove something ends no run.
        if running.ends(&[]) == Some(0) {
            assert!(kind == "mkdir" || kind == "remove" || path.contains("pruned-"));
            return;
        }
        if path.ends_with("metrics.jsonl") && kind != "create" {
            running.exits(1, &["Step 2 is saved"]);
        }
        // Files that are written under a hidden name are reported under the one they would get.
        let name = if path.contains(".model.partial") { "model" } else { path };
        running.exits(1, &[name, "No space left"]);
    });
}

#[test]
fn a_death_at_any_call_loses_nothing() {
    disturb_each_call("kill", |_, running| assert_eq!(running.ends(&[]), None));
}

/// This order is what a power cut needs, and no kill can show.
#[test]
fn all_is_synced_before_it_is_published_and_that_before_anything_is_pruned() {
    let calls = calls(&project_with_faults());
    let place = |call: &str| {
        calls.iter().position(|it| it == call).unwrap_or_else(|| panic!("no {call} in {calls:#?}"))
    };
    let folder = "disturbed/checkpoints/.partial-step-00000002";
    let created = calls.iter().filter_map(|call| call.strip_prefix("create "));
    let files: Vec<_> = created.filter(|path| path.starts_with(folder)).collect();
    assert_eq!(files.len(), 5);
    for file in files.into_iter().chain(["disturbed/metrics.jsonl"]) {
        assert!(place(&format!("sync {file}")) < place(&format!("sync {folder}")), "{file}");
    }
    let order = [
        &format!("sync {folder}"),
        "rename disturbed/checkpoints/step-00000002",
        "sync disturbed/checkpoints",
        "rename disturbed/checkpoints/pruned-step-00000001",
    ];
    assert!(order.map(place).is_sorted());
}

#[test]
fn training_goes_on_beside_a_slow_save_and_a_second_signal_does_not_wait_for_it() {
    let sandbox = project_with_faults();
    let slow = "write disturbed/checkpoints/.partial-step-00000020/rank-00001.safetensors";
    let sets = "parallel.data=2 train.steps=1000 checkpoint.every=20 run.timeout_seconds=2";
    let mut running = start(&sandbox, sets, &[("FAULT_AT", slow), ("FAULT_ACTION", "hang")]);
    sandbox.wait_for_step("disturbed", 40);
    for signal in ["HUP", "XCPU", "HUP", "XCPU", "INT"] {
        running.signal(signal);
        thread::sleep(Duration::from_millis(100));
    }
    // SAFETY: the child has not been waited for, so its id is still its own.
    unsafe { libc::kill(running.child.id() as libc::pid_t, libc::SIGTERM) };
    // Neither repeated notices, nor a signal that its parent passes on, nor a wait for the disk
    // ends the run.
    thread::sleep(Duration::from_secs(3));
    assert!(running.child.try_wait().unwrap().is_none());
    running.signal("INT");
    running.exits(130, &[]);
    assert!(sandbox.saved_steps("disturbed").is_empty());
}

#[test]
fn a_disk_that_is_too_small_is_found_before_the_first_step() {
    let sandbox = project_with_faults();
    // A checkpoint takes about 145 KiB, and the model a third of that.
    let on_disk = |sizes, sets| start(&sandbox, sets, &[("FAULT_DISK", sizes)]);
    for sets in ["", "parallel.pipeline=2 parallel.data=2"] {
        on_disk("9000 100", sets).exits(2, &["a checkpoint takes 1", "100.0 KiB free", "run.dir"]);
        assert!(!sandbox.path("disturbed").exists());
    }
    on_disk("9000 100", "run.save=false train.steps=1").exits(0, &[]);
    let mut tight = on_disk("9000 400", "checkpoint.every=2 --stop-after=1");
    tight.exits(0, &["warning: the run will need 5", "400.0 KiB free", "checkpoint.keep"]);
    for (sizes, sets) in [("9000 400", "--stop-after=2"), ("0 0", "")] {
        let mut running = on_disk(sizes, sets);
        running.exits(0, &[]);
        assert!(!running.log().contains("warning"), "{}", running.log());
    }
}

#[test]
fn a_failure_to_read_is_tried_again_or_reported_and_is_never_damage() {
    let sandbox = project_with_faults();
    sandbox.succeeds(&train("disturbed", "checkpoint.every=1 --stop-after=2"));
    let cases = [
        ("open", "manifest.json", libc::EIO, 1),
        ("open", "tokenizer.json", libc::EMFILE, 1),
        ("open", "rank-00000.safetensors", libc::ENOENT, 1),
        ("open", "rank-00000.safetensors", libc::EACCES, 2),
        ("read", "rank-00000.safetensors", libc::ESTALE, 1),
    ];
    for (step, (call, name, errno, code)) in (2..).zip(cases) {
        let path = format!("disturbed/checkpoints/step-{step:08}/{name}");
        let (line, errno) = (format!("{call} {path}"), errno.to_string());
        let sets = &format!("parallel.data=2 --stop-after={}", step + 1);
        let mut variables = vec![("FAULT_READ", line.as_str()), ("FAULT_ERRNO", &errno)];
        let before = files(&sandbox.path("disturbed"));
        start(&sandbox, sets, &variables).exits(code, &[&path, &format!("os error {errno}")]);
        assert!(files(&sandbox.path("disturbed")) == before);
        // A lack of permission is not tried again.
        variables.push(("FAULT_ONCE", "1"));
        let variables = if code == 1 { &variables[..] } else { &[] };
        start(&sandbox, sets, variables).exits(0, &[&format!("step-{step:08}.\n")]);
    }
}

#[test]
fn the_speed_counts_the_wait_for_data() {
    let sandbox = project_with_faults();
    fs::write(sandbox.path("disturbed.bin"), (1..=200).collect::<Vec<u8>>()).unwrap();
    let sets = "data.train=disturbed.bin data.token_bytes=1 train.steps=3 run.save=false";
    start(&sandbox, sets, &[("FAULT_SLOW", "50")]).exits(0, &[]);
    let text = fs::read_to_string(sandbox.path("disturbed/metrics.jsonl")).unwrap();
    for line in text.lines().take(2) {
        let speed =
            serde_json::from_str::<serde_json::Value>(line).unwrap()["tokens_per_second"].clone();
        // A read brings 16 tokens, and other load can only make a step longer.
        assert!(speed.as_f64().unwrap() <= 16.0 / 0.05, "{line}");
    }
}

#[test]
fn runs_share_a_token_cache_whose_locks_do_not_work() {
    let sandbox = project_with_faults();
    fs::write(sandbox.path("text.txt"), "one cache for both ".repeat(100_000)).unwrap();
    let sets = "train.steps=1 train.validation_samples=1";
    sandbox.succeeds(&train("alone", sets));
    for locks in ["all", "none"] {
        let dirs = [1, 2].map(|number| format!("{locks}-{number}"));
        let runs = dirs.each_ref().map(|dir| {
            let mut command = sandbox.command(&train(dir, sets));
            command.env("LD_PRELOAD", sandbox.path("faults.so")).env("FAULT_LOCKS", locks);
            command.env("PACELINE_CACHE", locks);
            Running::start(command, sandbox.path(format!("{dir}.log")))
        });
        for (mut run, dir) in runs.into_iter().zip(&dirs) {
            run.exits(0, &[]);
            sandbox.assert_same_run(dir, "alone");
        }
        let kept = super::files(&sandbox.path(locks)).into_keys();
        assert_eq!(kept.filter(|path| path.ends_with("tokens.bin")).count(), 1);
    }
}

#[test]
fn a_resume_of_64_ranks_opens_a_few_files_for_each_and_reads_each_byte_once() {
    let sandbox = project_with_faults();
    let sets = "parallel.data=64 model.config.n_embd=32 train.validation_samples=1";
    sandbox.succeeds(&train("disturbed", &format!("{sets} --stop-after=1")));
    let saved = files(&sandbox.checkpoint("disturbed", 1));
    let parts = saved.iter().filter(|(name, _)| name.to_str().unwrap().starts_with("rank-"));
    let saved_bytes: usize = parts.map(|(_, bytes)| bytes.len()).sum();
    for (other, most_opens) in [("", 64), ("parallel.data=5", 5 * 64)] {
        let sets = format!("{sets} {other} run.save=false --stop-after=2");
        start(&sandbox, &sets, &[("FAULT_READS", "reads")]).exits(0, &["Resuming"]);
        let log = fs::read_to_string(sandbox.path("reads")).unwrap();
        let lines = log.lines().filter(|line| line.contains("step-00000001/rank-"));
        let opens = lines.clone().filter(|line| line.starts_with("open")).count();
        let bytes = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap());
        assert_eq!(bytes.sum::<usize>(), saved_bytes, "{other}");
        assert!(opens <= most_opens, "{opens}");
        fs::remove_file(sandbox.path("reads")).unwrap();
    }
}
