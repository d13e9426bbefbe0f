//! LoRA and frozen weights on many ranks against those on one.

use std::collections::{BTreeMap, BTreeSet};

use paceline_device::random;
use paceline_train::trainer::Trainer;

use super::equivalence::{assert_agree, random_layout};
use super::{GPT2, LLAMA, batch, on_ranks, run_file, train, weights};

const UNTIED: &str = "model.config.tie_word_embeddings=false";
const ONE_KEY_HEAD: &str = "model.config.num_key_value_heads=1";

/// Whole stages are frozen in some of these: the first, the last, or those between.
const CASES: [(&str, &[&str]); 8] = [
    (LLAMA, &["lora.rank=3", "lora.alpha=7", "lora.dropout=0.2"]),
    (GPT2, &["lora.rank=2", "lora.dropout=0.1", "data.mask_documents=true"]),
    (LLAMA, &["lora.rank=2", "lora.targets=['v_proj', 'up_proj']", ONE_KEY_HEAD, UNTIED]),
    (LLAMA, &["lora.rank=2", "model.freeze=['blocks.[0134].*']"]),
    (GPT2, &["lora.rank=1", "lora.targets=mlp.c_proj", "model.freeze=blocks.4.*"]),
    (LLAMA, &["model.freeze=['embedding', 'blocks.0.*', '*.mlp.up']"]),
    (GPT2, &["model.freeze=['blocks.*', 'final_norm', 'positions']"]),
    (LLAMA, &["model.freeze=['embedding', 'blocks.*', 'final_norm']", UNTIED]),
];

#[test]
fn random_layouts_train_the_adapters_and_weights_of_one_rank() {
    let mut references = BTreeMap::new();
    for seed in 0..80 {
        let mut draws = (0..).map(|turn| random::block(seed, turn)[0] as usize);
        let which = seed as usize % CASES.len();
        let (model, common) = CASES[which];
        let mut case: Vec<String> = common.iter().map(ToString::to_string).collect();
        case.extend(random_layout(&mut |count| draws.next().unwrap() % count));
        let whole = references.entry(which).or_insert_with(|| train(&run_file(model, common)));
        assert_agree(&train(&run_file(model, &case)), whole, 1e-4, &case);
    }
}

#[test]
fn in_every_precision_depth_and_recomputation_change_no_bit() {
    for precision in ["f32", "bf16", "f16", "fp8"].map(|name| format!("train.precision={name}")) {
        for (model, common) in [CASES[0], CASES[1], CASES[3], CASES[5]] {
            let fixed = [common, &[&precision, "parallel.tensor=2", "parallel.data=2"]].concat();
            let plain = train(&run_file(model, &fixed));
            let others: [&[&str]; 2] = [
                &["parallel.pipeline=3", "parallel.balance=[0, 5, 0]", "recompute.blocks=all"],
                &[
                    "parallel.pipeline=2",
                    "parallel.schedule=zb-v",
                    "recompute.norms=all",
                    "recompute.activations=all",
                ],
            ];
            for other in others {
                let trained = train(&run_file(model, &[&fixed, other].concat()));
                // An overflow of f16's loss scale gives a norm that equals nothing, itself included.
                assert!(format!("{trained:?}") == format!("{plain:?}"), "{fixed:?} with {other:?}");
            }
        }
    }
}

#[test]
fn exactly_the_tensors_that_are_meant_change() {
    let changed = |(model, sets): (&str, &[&str])| {
        let run = run_file(model, sets);
        let before = on_ranks(&run, |runner| weights(&runner.model)).concat();
        let after = train(&run).weights;
        let changed = before.into_iter().filter(|(place, weight)| after[place] != *weight);
        changed.map(|((name, _), _)| name).collect::<BTreeSet<_>>()
    };
    let factors = |layers: std::ops::Range<usize>, modules: &[&str]| {
        let paths =
            layers.flat_map(|layer| modules.iter().map(move |it| format!("blocks.{layer}.{it}")));
        paths.flat_map(|path| ["a", "b"].map(|it| format!("{path}.lora_{it}"))).collect()
    };
    let all = ["attention.qkv", "attention.out", "mlp.up", "mlp.down"];
    assert_eq!(changed(CASES[0]), factors(0..5, &all));
    assert_eq!(changed(CASES[2]), factors(0..5, &["attention.qkv", "mlp.up"]));
    assert_eq!(changed(CASES[3]), factors(2..3, &all));
    assert_eq!(changed(CASES[4]), factors(0..4, &["mlp.down"]));
    assert_eq!(changed(CASES[6]), ["embedding.weight".to_owned()].into());
    assert_eq!(changed(CASES[7]), ["head.weight".to_owned()].into());
    let mut expected = changed((LLAMA, &[]));
    expected
        .retain(|it| !["embedding", "blocks.0.", "mlp.up"].iter().any(|part| it.contains(part)));
    assert_eq!(changed(CASES[5]), expected);
}

#[test]
fn a_new_adapter_changes_no_loss() {
    let first_loss = |sets: &[&str]| train(&run_file(LLAMA, sets)).losses[0];
    assert_eq!(first_loss(&["lora.rank=3"]), first_loss(&[]));
}

#[test]
fn a_loss_that_is_not_finite_on_a_rank_that_trains_nothing_makes_every_rank_skip_the_step() {
    let run = run_file(LLAMA, &["lora.rank=2", "parallel.pipeline=2", "parallel.balance=[5, 0]"]);
    on_ranks(&run, |runner| {
        let mut trainer = Trainer::new(runner)?;
        let (model, is_last) = (&trainer.runner.model, trainer.runner.mesh.world().rank() == 1);
        assert_eq!(model.trained().count() == 0, is_last);
        let loss = paceline::Tensor::full(model.device(), &[1], f32::INFINITY)?;
        assert!(trainer.optimizer.step_if_finite(is_last.then_some(loss).as_slice())?.skipped);
        assert!(!trainer.step(1, &batch(&trainer.runner, 1))?.skipped);
        Ok(())
    });
}
