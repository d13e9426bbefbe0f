//! Signals, suspensions, limits and kills.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use paceline_train::checkpoint::Checkpoint;

use super::{project, train};
use crate::ranks::{Running, wait_until};

const ENDLESS: &str = "train.steps=1000000 checkpoint.every=0";

/// `command`, started with `signal` at its default or ignored, whatever the tests have inherited.
fn with_signal(mut command: Command, signal: libc::c_int, action: libc::sighandler_t) -> Command {
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::signal(signal, action);
            Ok(())
        });
    }
    command
}

#[test]
fn a_signal_saves_the_step_on_all_ranks_and_the_run_carries_on_exactly() {
    for (signal, layout) in [("TERM", "parallel.pipeline=2 parallel.data=2"), ("INT", "")] {
        let (sandbox, sets) = (project(), format!("{layout} train.steps=1000000"));
        let mut running = sandbox.start(&train("run", &sets));
        sandbox.wait_for_step("run", 1);
        running.signal(signal);
        running.exits(0, &["as a signal asked", "which is saved"]);
        let step = sandbox.record("run").pop().unwrap()["step"].as_u64().unwrap();
        assert_eq!(sandbox.saved_steps("run").pop(), Some(step));
        let [run, whole] = ["run", "whole"].map(|dir| {
            sandbox.succeeds(&train(dir, &format!("{sets} --stop-after={}", step + 2)));
            (sandbox.record(dir), super::files(&sandbox.checkpoint(dir, step + 2)))
        });
        assert!(run == whole);
    }
}

#[test]
fn the_signals_of_terminals_and_schedulers_save_too() {
    use libc::{SIGALRM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU};
    let sandbox = project();
    for signal in [SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU, SIGALRM] {
        let dir = &format!("run-{signal}");
        let command = sandbox.command(&train(dir, &format!("{ENDLESS} parallel.data=2")));
        let command = with_signal(command, signal, libc::SIG_DFL);
        let mut running = Running::start(command, sandbox.path("log"));
        sandbox.wait_for_step(dir, 1);
        running.signal(&signal.to_string());
        running.exits(0, &["which is saved"]);
        let step = sandbox.record(dir).pop().unwrap()["step"].as_u64().unwrap();
        assert_eq!(sandbox.saved_steps(dir), [step]);
    }
}

#[test]
fn under_nohup_a_hangup_changes_nothing_and_a_closed_pipe_never_does() {
    let sandbox = project();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command =
        with_signal(sandbox.command(&train("run", ENDLESS)), libc::SIGHUP, libc::SIG_IGN);
    let mut child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    for signal in [libc::SIGHUP, libc::SIGTERM] {
        sandbox.wait_for_step("run", sandbox.record("run").len() as u64 + 5);
        // SAFETY: the child has not been waited for, so its id is still its own.
        unsafe { libc::kill(child.id() as libc::pid_t, signal) };
    }
    assert_eq!(child.wait().unwrap().code(), Some(0));
    assert_eq!(sandbox.saved_steps("run").len(), 1);
}

#[test]
fn ranks_that_were_suspended_for_longer_than_the_timeout_go_on() {
    let sandbox = project();
    let sets = format!("{ENDLESS} parallel.pipeline=4 run.timeout_seconds=5");
    let mut running = sandbox.start(&train("run", &sets));
    sandbox.wait_for_step("run", 1);
    running.signal("STOP");
    thread::sleep(Duration::from_secs(6));
    let lines = sandbox.record("run").len();
    running.signal("CONT");
    wait_until("further steps", || {
        assert!(running.child.try_wait().unwrap().is_none());
        sandbox.record("run").len() > lines + 3
    });
    running.signal("TERM");
    running.exits(0, &["which is saved"]);
}

#[test]
#[cfg(target_os = "linux")]
fn four_ranks_share_a_limited_address_space() {
    let sandbox = project();
    for count in 0..10 {
        let sets = "parallel.pipeline=2 parallel.data=2 train.steps=2";
        let mut command = sandbox.command(&train(&format!("run-{count}"), sets));
        let limit = libc::rlimit { rlim_cur: 4 << 30, rlim_max: 4 << 30 };
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe {
            command.pre_exec(move || {
                libc::setrlimit(libc::RLIMIT_AS, &raw const limit);
                Ok(())
            });
        }
        Running::start(command, sandbox.path("log")).exits(0, &["Trained to step 2"]);
    }
}

#[test]
fn a_thread_that_cannot_start_is_a_failure_and_no_bug() {
    let sandbox = project();
    fs::write(sandbox.path("tokens.bin"), [7; 999]).unwrap();
    for layout in ["", "parallel.data=2"] {
        let sets = "data.train=tokens.bin data.validation=tokens.bin data.token_bytes=1";
        let mut command = sandbox.command(&train("run", &format!("{sets} {layout}")));
        command.env("RUST_MIN_STACK", (1_u64 << 60).to_string());
        Running::start(command, sandbox.path("log")).exits(1, &["cannot start a thread"]);
    }
}

#[test]
fn a_signal_cuts_a_validation_short_and_the_resume_makes_up_for_it() {
    let sandbox = project();
    fs::write(sandbox.path("long.bin"), vec![7_u8; 20_000_000]).unwrap();
    let sets = "parallel.pipeline=2 data.validation=long.bin data.token_bytes=1 train.steps=10";
    sandbox.succeeds(&train("whole", sets));
    for step in [5, 10] {
        let mut running =
            sandbox.start(&train("run", &format!("{sets} train.validation_samples=0")));
        sandbox.wait_for_step("run", step);
        thread::sleep(Duration::from_millis(50));
        running.signal("TERM");
        running.exits(0, &[&format!("Stopped after step {step},")]);
        assert!(sandbox.record("run").pop().unwrap().get("validation_loss").is_none());
        assert!(!sandbox.path("run/model").exists());
        sandbox.succeeds(&train("run", &format!("{sets} --stop-after={}", step + 1)));
    }
    sandbox.assert_same_run("run", "whole");
}

#[test]
fn sixty_kills_at_random_moments_lose_no_checkpoint_and_change_no_bit() {
    let sandbox = project();
    let sets = "parallel.data=2 checkpoint.every=1 checkpoint.keep=1";
    sandbox.succeeds(&train("whole", sets));
    let mut draws = std::iter::successors(Some(1_u64), |it| Some(it * 48_271 % 0x7fff_ffff));
    let (mut kills, mut runs) = (0, 0);
    while kills < 60 {
        runs += 1;
        let (dir, mut newest) = (&format!("run-{runs}"), None);
        loop {
            let mut running = sandbox.start(&train(dir, sets));
            // Most kills wait for a step or a save, or on a busy machine all would hit the start.
            let draw = draws.next().unwrap();
            let news = ["", "loss", "loss", "Saved"][draw as usize % 4];
            wait_until(news, || running.log().contains(news));
            thread::sleep(Duration::from_micros(draw % 25_000));
            running.child.kill().unwrap();
            let status = running.child.wait().unwrap();
            let steps = sandbox.saved_steps(dir);
            assert!(steps.last() >= newest.as_ref(), "{steps:?} after {newest:?}");
            newest = steps.last().copied();
            for step in steps {
                Checkpoint::open(&sandbox.checkpoint(dir, step)).unwrap();
            }
            if status.signal().is_none() {
                running.exits(0, &[]);
                break;
            }
            kills += 1;
            if newest == Some(15) {
                sandbox.succeeds(&train(dir, sets));
                break;
            }
        }
        sandbox.assert_same_run(dir, "whole");
    }
}

#[test]
fn a_step_that_outlasts_the_signal_is_abandoned_and_the_one_before_is_saved() {
    let sandbox = project();
    let sets = "train.batch_size=1200 train.precision=f16 parallel.pipeline=2";
    let mut running = sandbox.start(&train("run", sets));
    sandbox.wait_for_step("run", 1);
    // The suspension makes the step a long one.
    for (signal, milliseconds) in [("TERM", 50), ("STOP", 100), ("CONT", 3100)] {
        thread::sleep(Duration::from_millis(milliseconds));
        running.signal(signal);
    }
    running.exits(0, &["Abandoning step 2", "Stopped after step 1, which is saved"]);
    sandbox.succeeds(&train("whole", &format!("{sets} --stop-after=1")));
    let [run, whole] = ["run", "whole"].map(|dir| super::files(&sandbox.checkpoint(dir, 1)));
    assert!(run == whole && sandbox.record("run") == sandbox.record("whole"));
}
