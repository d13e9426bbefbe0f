//! What adapters and frozen weights do to the count of operations and to the search.

use paceline_train::plan::fit;

use super::{LLAMA_1B, h100, plan, run_file};

#[test]
fn the_operations_leave_out_the_gradients_that_are_not_needed() {
    let flops = |sets: &str| {
        let run = run_file(LLAMA_1B, sets);
        let config = run.model_config(&mut |_| {}).unwrap();
        run.structure(config.architecture()).unwrap().flops(&[2048], 2048) / 2048.0
    };
    let (block, head) = (2048.0 * (2.0 * 2048.0 + 2.0 * 512.0 + 3.0 * 8192.0), 2048.0 * 128_256.0);
    let (attention, pair) = (4.0 * 1024.0 * 2048.0, 8.0 * (2048.0 + 2048.0));
    assert_eq!(flops(""), 16.0 * (6.0 * block + 3.0 * attention) + 6.0 * head);
    assert_eq!(
        flops("lora.rank=8 lora.targets=q_proj"),
        16.0 * (4.0 * block + 6.0 * pair + 3.0 * attention) + 4.0 * head
    );
    // Backward ends at block 10.
    assert_eq!(
        flops("model.freeze=['embedding','blocks.?.*']"),
        10.0 * (2.0 * block + attention) + 6.0 * (6.0 * block + 3.0 * attention) + 4.0 * head
    );
}

#[test]
fn the_operations_leave_out_what_masks_spare() {
    let run = run_file(LLAMA_1B, "");
    let config = run.model_config(&mut |_| {}).unwrap();
    let structure = run.structure(config.architecture()).unwrap();
    let (whole, attention) =
        (structure.flops(&[2048], 2048), 16.0 * 12.0 * 1024.0 * 2048.0 * 2048.0);
    assert_eq!(whole - structure.flops(&[512; 4], 2048), 0.75 * attention);
    assert_eq!(whole - structure.flops(&[2048], 2047), 6.0 * 2048.0 * 128_256.0);
}

#[test]
fn a_search_fits_a_fine_tuning_where_the_whole_model_does_not_fit() {
    let machine = h100().with_memory(9.0).unwrap();
    let search = |sets: &str, cards| {
        let run = run_file(LLAMA_1B, &format!("train.batch_size=4 {sets}"));
        fit(&run, &run.model_config(&mut |_| {}).unwrap(), cards, &machine)
    };
    assert!(search("memory.offload=[]", 1).is_err());
    for (sets, cards) in [
        ("lora.rank=16", 1),
        ("lora.rank=16 model.freeze=blocks.?.*", 2),
        ("lora.rank=16 parallel.pipeline=2", 2),
        ("model.freeze=['embedding','blocks.?.*','blocks.1[0-3].*']", 1),
    ] {
        let best = search(sets, cards).unwrap().best;
        let mut run = run_file(LLAMA_1B, &format!("train.batch_size=4 {sets}"));
        run.train.micro_batch_size = Some(best.setting.micro_batch_size);
        (run.parallel, run.recompute) = (best.setting.parallel, best.setting.recompute);
        assert!(best.setting.memory.offload.is_empty(), "{sets}");
        let again = plan(&run, &machine);
        assert!(again.fits && again.peak_bytes == best.peak_bytes, "{sets}");
    }
}
