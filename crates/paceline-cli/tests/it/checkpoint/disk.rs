//! A disk that fills up or hangs, and a death, at each call that writes: `faults.c` stands between
//! the real binary and the C library.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use paceline_train::checkpoint::Checkpoint;

use super::{copy, project, train};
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
        // A folder that is there need not be made, and a failure to remove something ends no run.
        if running.ends(&[]) == Some(0) {
            assert!(kind == "mkdir" || kind == "remove" || path.contains("pruned-"));
            return;
        }
        // Files that are written under a hidden name are reported under the one they would get.
        let name = match path {
            _ if path.contains(".model.partial") => "model",
            _ if path.contains(".report.html") => "report.html",
            _ => path,
        };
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
    running.signal("INT");
    thread::sleep(Duration::from_millis(100));
    // SAFETY: the child has not been waited for, so its id is still its own.
    unsafe { libc::kill(running.child.id() as libc::pid_t, libc::SIGTERM) };
    // Neither a signal that its parent passes on nor a wait for the disk ends the run.
    thread::sleep(Duration::from_secs(3));
    assert!(running.child.try_wait().unwrap().is_none());
    running.signal("INT");
    running.exits(130, &[]);
    assert!(sandbox.saved_steps("disturbed").is_empty());
}
