//! Ranks that share the tokens of each sequence.

use std::collections::BTreeMap;

use super::equivalence::{assert_agree, random_layout};
use super::{GPT2, LLAMA, draws, run_file, train, words};
use crate::fixtures::{assert_refused, expert_family, family, without_dense_width};

/// Every family but the one with DeltaNet, with dropout in all its places.
fn models() -> Vec<(String, Vec<String>)> {
    let dense = [words(""), words("model.config.num_key_value_heads=1")].into_iter();
    let all = dense.chain((0..6).map(family)).chain((0..3).map(expert_family));
    let llamas = all.map(|sets| (without_dense_width(LLAMA, &sets), sets));
    llamas.chain([(GPT2.to_owned(), Vec::new())]).collect()
}

#[test]
fn random_layouts_train_the_model_of_one_rank() {
    let jobs = [
        "",
        "data.mask_documents=true",
        "data.sequence_length=8 data.mask_documents=true",
        "data.sequence_length=2 train.batch_size=2",
        "lora.rank=2 lora.dropout=0.1",
    ];
    let (models, mut references) = (models(), BTreeMap::new());
    for seed in 0..8 * models.len() {
        let (below, (model, sets)) = (&mut draws(seed as u64), &models[seed % models.len()]);
        let has_experts = sets.iter().any(|it| it.contains("experts"));
        let job = jobs[below(jobs.len())];
        let job = if has_experts { job.replace("lora.dropout=0.1", "") } else { job.to_owned() };
        let common = [sets.clone(), words(&job)].concat();
        let ([tensor, context], data) = ([[1, 2], [1, 4], [2, 2]][below(3)], 1 + below(2));
        let (expert, shard) =
            (if has_experts { data } else { 1 }, ["optimizer", "weights"][below(2)]);
        let degrees = format!(
            "parallel.tensor={tensor} parallel.context={context} parallel.data={data} \
             parallel.expert={expert} parallel.shard={shard}"
        );
        let case = [common.clone(), random_layout(below), words(&degrees)].concat();
        let key = (model, common.clone());
        let whole = references.entry(key).or_insert_with(|| train(&run_file(model, &common)));
        assert_agree(&train(&run_file(model, &case)), whole, 1e-4, &case);
    }
}

#[test]
fn a_degree_that_is_no_power_of_two_works() {
    for kv_heads in [1, 3, 6] {
        let common = format!(
            "model.config.num_attention_heads=6 model.config.num_key_value_heads={kv_heads}"
        );
        let case = words(&format!("{common} parallel.context=3"));
        let whole = train(&run_file(LLAMA, &words(&common)));
        assert_agree(&train(&run_file(LLAMA, &case)), &whole, 1e-4, &case);
    }
}

#[test]
fn in_every_precision_depth_recomputation_and_offloading_change_no_bit() {
    let forms = [
        "f32 parallel.tensor=2 parallel.sequence=true",
        "f16 data.mask_documents=true",
        "bf16 memory.state=compact parallel.shard=weights",
        "fp8 parallel.data=2",
        "fp8 lora.rank=2 memory.frozen_weights=nf4",
    ];
    let others = [
        "parallel.pipeline=3 recompute.blocks=all memory.offload=['weights','gradients','activations']",
        "parallel.pipeline=2 parallel.schedule=zb-v recompute.norms=all recompute.activations=all",
    ];
    for form in forms {
        let case = |other| words(&format!("parallel.context=2 train.precision={form} {other}"));
        // An overflow of f16's loss scale gives a norm that equals nothing, itself included.
        let bits = |other| format!("{:?}", train(&run_file(LLAMA, &case(other))));
        let plain = bits("");
        others.into_iter().for_each(|other| assert!(bits(other) == plain, "{form} {other}"));
    }
}

#[test]
fn what_cannot_be_split_is_refused_by_name() {
    for (sets, parts) in [
        (words("parallel.context=3"), ["4 attention heads", "use 1, 2 or 4"]),
        (words("parallel.context=4 parallel.tensor=2"), ["times tensor = 2", "use 1 or 2"]),
        ([family(6), words("parallel.context=2")].concat(), ["parallel.context", "DeltaNet"]),
    ] {
        assert_refused(run_file(LLAMA, &sets).model_config(&mut |_| {}), &parts);
    }
}
