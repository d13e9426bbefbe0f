//! Signals and kills.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;
use std::{fs, thread};

use paceline_train::checkpoint::Checkpoint;

use super::{project, train};
use crate::ranks::wait_until;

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
