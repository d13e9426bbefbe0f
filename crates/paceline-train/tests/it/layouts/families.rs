//! The later families under every layout, precision, adapter and way to spare memory.

use std::collections::BTreeMap;

use super::equivalence::{assert_agree, random_layout};
use super::{LLAMA, draws, run_file, train, words};
use crate::fixtures::{FAMILIES, family};

const JOBS: [&str; 3] =
    ["", "data.mask_documents=true", "lora.rank=2 lora.dropout=0.1 data.mask_documents=true"];

#[test]
fn random_layouts_train_the_model_of_one_rank() {
    let mut references = BTreeMap::new();
    for seed in 0..12 * FAMILIES.len() as u64 {
        let below = &mut draws(seed);
        let common = [family(seed), words(JOBS[below(JOBS.len())])].concat();
        let shard = format!("parallel.shard={}", ["optimizer", "weights"][below(2)]);
        let case = [common.clone(), random_layout(below), vec![shard]].concat();
        let whole = references.entry(common).or_insert_with_key(|it| train(&run_file(LLAMA, it)));
        assert_agree(&train(&run_file(LLAMA, &case)), whole, 1e-4, &case);
    }
}

#[test]
fn in_every_precision_depth_recomputation_and_offloading_change_no_bit() {
    let forms = [
        "f32",
        "f16 data.mask_documents=true",
        "bf16 memory.state=compact",
        "fp8",
        "fp8 lora.rank=2 memory.frozen_weights=nf4",
    ];
    let others = [
        "parallel.pipeline=3 recompute.blocks=all memory.offload=['weights','gradients','activations']",
        "parallel.pipeline=2 parallel.schedule=zb-v recompute.norms=all recompute.activations=all",
    ];
    for turn in 0..FAMILIES.len() as u64 {
        for (form, sequence) in forms.into_iter().zip([true, false].into_iter().cycle()) {
            let fixed =
                format!("parallel.tensor=2 parallel.sequence={sequence} train.precision={form}");
            let case = |other| [family(turn), words(&fixed), words(other)].concat();
            // An overflow of f16's loss scale gives a norm that equals nothing, itself included.
            let bits = |other| format!("{:?}", train(&run_file(LLAMA, &case(other))));
            let plain = bits("");
            others.into_iter().for_each(|other| assert!(bits(other) == plain, "{:?}", case(other)));
        }
    }
}

#[test]
fn layers_that_stay_in_bf16_are_the_same_at_any_depth() {
    let losses =
        |sets: &str| train(&run_file(LLAMA, &words(&format!("train.precision=fp8 {sets}")))).losses;
    let [first, last] = ["[1,0]", "[0,1]"].map(|it| losses(&format!("train.bf16_layers={it}")));
    assert!(first != last && first != losses("") && last != losses(""));
    assert_eq!(last, losses("train.bf16_layers=[0,1] parallel.pipeline=3"));
}
