//! Predicted times against steps that were timed on an H100, and against what schedules imply.

use super::{LLAMA_1B, h100, plan, run_file};

#[test]
fn the_h100_profile_gives_the_speeds_that_were_measured() {
    let shape = |[layers, hidden, heads, kv_heads, ffn, vocabulary]: [usize; 6]| {
        format!(
            "model.config.num_hidden_layers={layers} model.config.hidden_size={hidden} \
             model.config.num_attention_heads={heads} model.config.num_key_value_heads={kv_heads} \
             model.config.intermediate_size={ffn} model.config.vocab_size={vocabulary}"
        )
    };
    let smol = shape([30, 576, 9, 3, 1536, 49152]) + " train.batch_size=64";
    let stage = shape([8, 4096, 32, 8, 14336, 32000])
        + " model.config.tie_word_embeddings=false data.sequence_length=4096 train.batch_size=16";
    for (sets, micro_batch_size, measured) in [
        ("", 8, 71_300.0),
        ("train.precision=fp8", 8, 89_800.0),
        (&smol, 16, 354_600.0),
        (&stage, 2, 49_000.0),
    ] {
        let run = run_file(LLAMA_1B, &format!("{sets} train.micro_batch_size={micro_batch_size}"));
        let ratio = plan(&run, &h100()).tokens_per_second / measured;
        assert!((0.95..1.05).contains(&ratio), "{ratio} with {sets}");
    }
}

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
