//! Failures that leave the state sound, which is then saved.

use std::fs;

use super::{files, project, train};

const LAYOUTS: [&str; 3] = ["", "parallel.data=2", "parallel.pipeline=2 parallel.data=2"];
const LARGE: &str = "train.batch_size=300 train.micro_batch_size=150";

/// A file of 16-bit ids, with one beyond the vocabulary in the middle of sample `bad_sample`. Only
/// a file's start is checked when it is opened.
fn tokens(bad_sample: usize) -> Vec<u8> {
    let id = |index| if index == bad_sample * 16 + 8 { 999 } else { index as u16 % 200 };
    (0..40_000_usize).flat_map(|index| id(index).to_le_bytes()).collect()
}

#[test]
fn a_batch_that_one_rank_cannot_read_saves_the_steps_before_it() {
    let sandbox = project();
    // The last sample of step 4, which falls to the last data rank.
    fs::write(sandbox.path("bad.bin"), tokens(1199)).unwrap();
    for (index, layout) in LAYOUTS.into_iter().enumerate() {
        let sets =
            format!("{layout} data.train=bad.bin data.token_bytes=2 data.shuffle=false {LARGE}");
        let [failed, stopped] = ["failed", "stopped"].map(|name| format!("{name}-{index}"));
        sandbox.refuses(&train(&failed, &sets), &["bad.bin", "999", "Step 3 is saved"]);
        sandbox.succeeds(&train(&stopped, &format!("{sets} --stop-after=3")));
        assert!(files(&sandbox.checkpoint(&failed, 3)) == files(&sandbox.checkpoint(&stopped, 3)));
    }
}

#[test]
fn so_does_a_validation_which_the_resume_then_makes_up_for() {
    let sandbox = project();
    for (index, layout) in LAYOUTS.into_iter().enumerate() {
        let sets = format!(
            "{layout} data.validation=held.bin data.token_bytes=2 train.validation_samples=0 \
             train.steps=3 train.validate_every=2 {LARGE}"
        );
        let [failed, whole] = ["failed", "whole"].map(|name| format!("{name}-{index}"));
        fs::write(sandbox.path("held.bin"), tokens(1199)).unwrap();
        sandbox.refuses(&train(&failed, &sets), &["held.bin", "Step 2 is saved"]);
        fs::write(sandbox.path("held.bin"), tokens(0).split_off(39_000 * 2)).unwrap();
        for dir in [&failed, &whole] {
            sandbox.succeeds(&train(dir, &sets));
        }
        sandbox.assert_same_run(&failed, &whole);
    }
}

#[test]
fn a_report_and_a_tensorboard_that_cannot_be_written_are_a_warning_each() {
    let sandbox = project();
    fs::create_dir_all(sandbox.path("run/report.html")).unwrap();
    fs::write(sandbox.path("run/tensorboard"), "mine").unwrap();
    let log = sandbox.succeeds(&train("run", "parallel.data=2")).stderr;
    for name in ["report.html", "tensorboard"] {
        assert_eq!(log.matches(&format!("warning: cannot write run/{name}")).count(), 1, "{log}");
    }
    assert!(sandbox.path("run/model/model.safetensors").exists());
}

#[test]
fn a_size_that_the_layers_refuse_is_bad_input() {
    let sets = "parallel.tensor=2 model.config.n_inner=1";
    project().refuses(&train("run", sets), &["too few for tensor = 2"]);
}
