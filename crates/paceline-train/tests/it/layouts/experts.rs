//! Models with experts under every layout, with the balancing loss on.

use std::collections::BTreeMap;

use paceline_train::data::Batch;
use paceline_train::run_file::Run;
use paceline_train::trainer::Trainer;

use super::equivalence::{assert_agree, random_layout};
use super::{LLAMA, batch, draws, on_ranks, run_file, train, words};
use crate::fixtures::{EXPERT_FAMILIES, assert_refused, expert_family, without_dense_width};

fn with(family: u64, sets: &str) -> Run {
    let sets = [expert_family(family), words(sets)].concat();
    run_file(&without_dense_width(LLAMA, &sets), &sets)
}

#[test]
fn random_layouts_train_the_model_of_one_rank() {
    let jobs = ["", "data.mask_documents=true train.batch_size=2", "lora.rank=2"];
    let mut references = BTreeMap::new();
    for seed in 0..54 {
        let (below, family) = (&mut draws(seed), seed % EXPERT_FAMILIES.len() as u64);
        let (job, [data, expert]) =
            (jobs[below(3)], [[1, 1], [2, 1], [2, 2], [3, 3], [4, 2]][below(5)]);
        let shard = ["optimizer", "weights"][below(2)];
        let layout = random_layout(below).join(" ");
        let case = format!(
            "{job} {layout} parallel.data={data} parallel.expert={expert} parallel.shard={shard}"
        );
        let whole = references.entry((family, job)).or_insert_with(|| train(&with(family, job)));
        assert_eq!(whole.routing.len(), 3);
        assert_agree(&train(&with(family, &case)), whole, 1e-4, &words(&case));
    }
}

#[test]
fn in_every_precision_schedule_depth_recomputation_and_offloading_change_no_bit() {
    let forms = [
        "f32 parallel.tensor=2",
        "f16 parallel.data=2 parallel.expert=2",
        "bf16 memory.state=compact parallel.data=4 parallel.expert=2 parallel.shard=weights",
        "fp8",
        "fp8 lora.rank=2 memory.frozen_weights=nf4 parallel.data=2 parallel.expert=2",
    ];
    let others = [
        "parallel.pipeline=3 recompute.blocks=all memory.offload=['weights','gradients','activations']",
        "parallel.pipeline=2 parallel.schedule=zb-v recompute.norms=all recompute.activations=all",
    ];
    for family in 0..EXPERT_FAMILIES.len() as u64 {
        for form in forms {
            // An overflow of f16's loss scale gives a norm that equals nothing, itself included.
            let bits = |other| {
                format!("{:?}", train(&with(family, &format!("train.precision={form} {other}"))))
            };
            let plain = bits("");
            others
                .into_iter()
                .for_each(|other| assert!(bits(other) == plain, "{family} {form} {other}"));
        }
    }
}

#[test]
fn the_weight_of_the_balancing_loss_is_the_configs_unless_the_run_has_one() {
    let [default, same, none] =
        ["", "train.balance_weight=0.5", "train.balance_weight=0"].map(|it| train(&with(0, it)));
    assert!(default == same && default.gradient_norms[0] != none.gradient_norms[0]);
    assert_eq!((default.losses[0], default.routing[0]), (none.losses[0], none.routing[0]));
    assert!(default.routing[2].balance_loss < none.routing[2].balance_loss);
}

/// Only the balancing loss has a gradient here, and SGD turns that into a change of the loss.
#[test]
fn the_gradient_is_that_of_the_reported_balancing_loss_times_its_weight() {
    let sets = "optimizer.name=sgd optimizer.learning_rate=1e-4 optimizer.weight_decay=0 optimizer.clip_norm=0 \
                model.config.attention_dropout=0 train.precision=f32";
    on_ranks(&with(0, sets), |runner| {
        let mut trainer = Trainer::new(runner)?;
        let mut batch = batch(&trainer.runner, 1);
        batch.targets.fill(-1);
        let [first, second] = [trainer.step(1, &batch)?, trainer.step(2, &batch)?];
        let fall =
            0.5 * (first.routing.unwrap().balance_loss - second.routing.unwrap().balance_loss);
        let expected = 1e-4 * f64::from(first.gradient_norm).powi(2);
        assert!((fall / expected - 1.0).abs() < 0.02, "{fall} against {expected}");
        Ok(())
    });
}

#[test]
fn padding_takes_no_part() {
    let step = |length: usize| {
        let sets = format!(
            "data.sequence_length={length} train.batch_size=1 model.config.attention_dropout=0"
        );
        on_ranks(&with(1, &sets), |runner| {
            let padded = |start: [i32; 5], padding| {
                start.into_iter().chain([padding; 9]).take(length).collect()
            };
            let (inputs, targets) = (padded([3, 9, 4, 1, 8], 7), padded([-1, 4, -1, 8, -1], -1));
            let positions = Some(padded([0, 1, 2, 0, 1], 0));
            Trainer::new(runner)?
                .step(1, &Batch { inputs, targets, positions, step_targets: 2, ..Batch::default() })
        })[0]
    };
    let (plain, padded) = (step(5), step(11));
    assert_eq!(plain.routing, padded.routing);
    assert!((plain.gradient_norm / padded.gradient_norm - 1.0).abs() < 1e-6);
}

#[test]
fn what_cannot_work_is_refused_by_name() {
    let config = |run: Run| run.model_config(&mut |_| {});
    for (sets, parts) in [
        (
            "parallel.data=8 parallel.expert=8",
            &["parallel.expert", "the 12 experts", "use 1, 2 or 4"][..],
        ),
        ("parallel.expert=2", &["parallel.data = 1", "use 1"]),
        ("lora.dropout=0.1", &["lora.dropout", "experts"]),
        (
            "model.config.num_experts_per_tok=13",
            &["num_experts_per_tok", "more than the 12 experts"],
        ),
        ("model.config.num_experts=2000", &["num_experts", "limit of 1024"]),
    ] {
        assert_refused(config(with(0, sets)), parts);
    }
    assert_refused(
        config(with(1, "model.config.router_jitter_noise=0.1")),
        &["router_jitter_noise"],
    );
    for set in ["parallel.expert=2", "train.balance_weight=0.1"] {
        assert_refused(config(run_file(LLAMA, &["parallel.data=2", set])), &["has no experts"]);
    }
}

#[test]
fn the_usual_names_of_an_mlps_matrices_mean_the_experts_too() {
    let adapted = |family, targets: &str| {
        with(family, &format!("lora.targets={targets}"))
            .model_config(&mut |_| {})
            .unwrap()
            .adapted_modules()
    };
    assert_eq!(adapted(0, "up_proj"), ["gate_up_proj", "up_proj"]);
    assert_eq!(adapted(0, "mlp.down_proj"), ["mlp.down_proj"]);
    assert_eq!(adapted(1, "['w1','w2','w3']"), ["down_proj", "gate_up_proj"]);
}
