//! Predicted times against what schedules and links imply.

use super::{LLAMA_1B, h100, plan, run_file};

#[test]
fn equal_stages_idle_as_their_schedule_implies() {
    // With a tiny vocabulary the stages are equal, and with many tokens the update is brief.
    let idle = |schedule: &str| {
        let sets = format!(
            "model.config.vocab_size=256 parallel.pipeline=4 parallel.schedule={schedule} \
             train.micro_batch_size=4"
        );
        plan(&run_file(LLAMA_1B, &sets), &h100()).idle_share
    };
    let (ranks, micro_batches) = (4.0, 8.0);
    for (schedule, bubble) in [("1f1b", ranks - 1.0), ("interleaved", (ranks - 1.0) / 2.0)] {
        let expected = bubble / (micro_batches + bubble);
        assert!((idle(schedule) - expected).abs() < 0.015, "{schedule}: {}", idle(schedule));
    }
    assert!(idle("zb-v") < idle("zb-h1") && idle("zb-h1") < idle("1f1b"));
}

#[test]
fn communication_and_recomputation_take_time() {
    let seconds = |sets: &str| plan(&run_file(LLAMA_1B, sets), &h100()).step_seconds;
    let alone = seconds("train.batch_size=4");
    assert!(seconds("train.batch_size=4 recompute.blocks=all") > 1.15 * alone);
    // The collectives of tensor ranks do not shrink as their share of the arithmetic does.
    let [within, across] =
        [8, 16].map(|it| seconds(&format!("train.batch_size=4 parallel.tensor={it}")));
    assert!(alone / 8.0 < within && within < alone / 3.0, "{within} against {alone}");
    assert!(across > within / 2.0 * 1.2, "{across} against {within}");
}
