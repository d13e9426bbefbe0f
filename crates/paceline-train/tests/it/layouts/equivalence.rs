//! Losses, gradient norms and weights on many ranks against those on one.

use std::collections::BTreeMap;

use paceline::pipeline::Schedule;
use paceline_device::random;
use paceline_train::record::Routing;
use paceline_train::trainer::Trainer;

use super::{GPT2, LLAMA, Trained, batch, on_ranks, run_file, train};

#[track_caller]
pub(super) fn assert_agree(split: &Trained, whole: &Trained, tolerance: f64, case: &[String]) {
    let close = |a: f64, b: f64| (a - b).abs() <= tolerance * b.abs();
    for (a, b) in split.losses.iter().zip(&whole.losses) {
        assert!(close(*a, *b), "loss {a} against {b} with {case:?}");
    }
    for (&a, &b) in split.gradient_norms.iter().zip(&whole.gradient_norms) {
        assert!(close(a.into(), b.into()), "gradient norm {a} against {b} with {case:?}");
    }
    for (a, b) in split.routing.iter().zip(&whole.routing) {
        let counts = |it: &Routing| (it.busiest_expert_share, it.unused_experts);
        let agree = close(a.balance_loss, b.balance_loss) && counts(a) == counts(b);
        assert!(agree, "{a:?} against {b:?} with {case:?}");
    }
    assert!(split.weights.keys().eq(whole.weights.keys()), "other weights with {case:?}");
    for ((place, a), b) in split.weights.iter().zip(whole.weights.values()) {
        assert!(
            f64::from((a - b).abs()) <= tolerance,
            "{place:?} is {a} against {b} with {case:?}"
        );
    }
}

/// Asserts that the `layout` settings change nothing beyond rounding in a run with the `common` ones.
#[track_caller]
fn assert_trains_alike(model: &str, common: &[&str], layout: &[&str], tolerance: f64) {
    let case: Vec<String> = [common, layout].concat().into_iter().map(String::from).collect();
    assert_agree(
        &train(&run_file(model, &case)),
        &train(&run_file(model, common)),
        tolerance,
        &case,
    );
}

/// The settings of a layout and of its recomputation, for a model of five layers.
pub(super) fn random_layout(below: &mut dyn FnMut(usize) -> usize) -> Vec<String> {
    let schedule = Schedule::ALL[below(Schedule::ALL.len())];
    let pipeline = 1 + below(5 / schedule.default_stages_per_rank());
    let tensor = [1, 2, 4][below(3)];
    let data = 1 + below((16 / (pipeline * tensor)).clamp(1, 3));
    vec![
        format!("parallel.schedule={schedule}"),
        format!("parallel.pipeline={pipeline}"),
        format!("parallel.tensor={tensor}"),
        format!("parallel.data={data}"),
        format!("parallel.sequence={}", below(2) == 1),
        format!("train.micro_batch_size={}", 1 + below(4)),
        format!("recompute.blocks={}", below(3)),
        format!("recompute.norms={}", below(3)),
        format!("recompute.activations={}", below(3)),
        format!("recompute.micro_batches={}", ["always", "except_last"][below(2)]),
    ]
}

#[test]
fn random_layouts_train_the_model_of_one_rank() {
    let models: [(&str, &[&str]); 5] = [
        (LLAMA, &[]),
        (GPT2, &[]),
        (
            LLAMA,
            &[
                "model.config.tie_word_embeddings=false",
                "model.config.num_key_value_heads=1",
                "data.mask_documents=true",
            ],
        ),
        (
            LLAMA,
            &[
                "model.config.model_type=qwen3",
                "model.config.attention_bias=true",
                "model.config.pad_token_id=20",
            ],
        ),
        (GPT2, &["optimizer.name=sgd", "optimizer.learning_rate=0.5", "data.mask_documents=true"]),
    ];
    let mut references = BTreeMap::new();
    for seed in 0..150 {
        let mut draws = (0..).map(|turn| random::block(seed, turn)[0] as usize);
        let mut below = |count: usize| draws.next().unwrap() % count;
        let which = below(models.len());
        let (model, common) = models[which];
        let mut case: Vec<String> = common.iter().map(ToString::to_string).collect();
        case.extend(random_layout(&mut below));
        let whole = references.entry(which).or_insert_with(|| train(&run_file(model, common)));
        assert_agree(&train(&run_file(model, &case)), whole, 1e-4, &case);
    }
}

#[test]
fn with_the_other_degrees_fixed_depth_and_recomputation_change_no_bit() {
    for precision in ["f32", "bf16", "f16", "fp8"].map(|name| format!("train.precision={name}")) {
        for model in [LLAMA, GPT2] {
            let fixed =
                [&precision, "parallel.tensor=2", "parallel.data=2", "parallel.sequence=true"];
            let plain = train(&run_file(model, &fixed));
            let others: [&[&str]; 3] = [
                &["parallel.pipeline=3", "recompute.blocks=all"],
                &[
                    "parallel.pipeline=2",
                    "parallel.schedule=zb-v",
                    "recompute.norms=all",
                    "recompute.activations=all",
                ],
                &[
                    "parallel.pipeline=2",
                    "parallel.schedule=zb-h1",
                    "recompute.blocks=1",
                    "recompute.norms=1",
                ],
            ];
            for other in others {
                let trained = train(&run_file(model, &[&fixed, other].concat()));
                // An overflow of f16's loss scale gives a norm that equals nothing, itself included.
                assert_eq!(
                    format!("{trained:?}"),
                    format!("{plain:?}"),
                    "{precision} with {other:?}"
                );
            }
        }
    }
}

#[test]
fn the_loss_is_no_mean_of_means_where_ranks_and_micro_batches_are_unequal() {
    assert_trains_alike(LLAMA, &[], &["parallel.data=3", "train.micro_batch_size=2"], 1e-5);
}

#[test]
fn a_rank_without_a_sample_adds_nothing() {
    assert_trains_alike(
        GPT2,
        &["train.batch_size=2"],
        &["parallel.data=3", "parallel.pipeline=2"],
        1e-4,
    );
}

#[test]
fn stages_clip_by_the_whole_models_norm() {
    let clipped = ["optimizer.name=sgd", "optimizer.learning_rate=1.0", "optimizer.clip_norm=0.01"];
    assert!(train(&run_file(LLAMA, &clipped)).gradient_norms.iter().all(|&norm| norm > 0.1));
    assert_trains_alike(LLAMA, &clipped, &["parallel.pipeline=4"], 0.0);
}

#[test]
fn tied_and_replicated_weights_count_once_and_stay_equal_under_a_sharded_optimizer() {
    assert_trains_alike(
        LLAMA,
        &[],
        &["parallel.pipeline=2", "parallel.tensor=4", "parallel.data=2"],
        1e-4,
    );
}

#[test]
fn norm_weights_get_whole_gradients_where_padding_rows_fill_the_last_rank() {
    let layout = ["parallel.tensor=4", "parallel.sequence=true", "train.micro_batch_size=1"];
    assert_trains_alike(GPT2, &["data.sequence_length=5"], &layout, 1e-4);
}

#[test]
fn no_probability_goes_to_rows_beyond_an_odd_vocabulary() {
    let flat = ["model.config.initializer_range=1e-6", "parallel.tensor=4"];
    assert!((train(&run_file(LLAMA, &flat)).losses[0] - 37_f64.ln()).abs() < 1e-5);
}

#[test]
fn a_nan_on_one_rank_makes_every_rank_skip_the_step() {
    let run = run_file(LLAMA, &["parallel.pipeline=2", "parallel.tensor=2", "parallel.data=2"]);
    on_ranks(&run, |runner| {
        let mut trainer = Trainer::new(runner)?;
        let before = super::weights(&trainer.runner.model)?;
        if trainer.runner.mesh.world().rank() == 5 {
            let parameter = &trainer.runner.model.held()[2].parameter;
            parameter.tensor()?.scale(f32::NAN)?.sum()?.backward()?;
        }
        assert!(trainer.step(1, &batch(&trainer.runner, 1))?.skipped);
        assert_eq!(super::weights(&trainer.runner.model)?, before);
        assert!(!trainer.step(2, &batch(&trainer.runner, 2))?.skipped);
        Ok(())
    });
}
