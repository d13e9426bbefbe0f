//! What a refusal advises, and the limits that are refused at once.

use std::fs;

use crate::sandbox::Sandbox;
use crate::train::with_run_file;

/// What follows the key in the refusal of `set`.
#[track_caller]
fn refusal(sandbox: &Sandbox, set: &str) -> String {
    let stderr = sandbox.exits(2, &format!("plan tiny.toml --on H100 --set {set}")).stderr;
    let place = format!("--set {set}: ");
    stderr.split_once(&place).unwrap_or_else(|| panic!("{stderr}")).1.to_owned()
}

#[track_caller]
fn assert_advice(cases: &[(&str, &str)]) {
    let sandbox = with_run_file();
    for (set, part) in cases {
        let text = refusal(&sandbox, set);
        assert!(text.contains(part), "{set}: {text:?} lacks {part:?}");
    }
}

#[test]
fn a_slip_gets_the_near_key_of_any_section() {
    assert_advice(&[
        ("train.Batch-Size=1", "did you mean `batch_size`?"),
        ("optimizer.warmup=1", "did you mean `warmup_steps` or `warmup_share`?"),
        ("data.sequence=1", "did you mean `sequence_length`?"),
        ("train.lerning_rate=1", "did you mean `optimizer.learning_rate`?"),
        ("model.tokenizer=bytes", "did you mean `data.tokenizer`?"),
        ("optimiser.betas=1", "did you mean [optimizer]?"),
        ("steps=1", "did you mean `train.steps`?"),
        ("model.config.n_layers=1", "did you mean `num_hidden_layers`?"),
        ("model.config.vocab_sise=1", "did you mean `vocab_size`?"),
        ("run.device=gpu", "did you mean `cuda`?"),
        ("train.precision=bfloat16", "did you mean `bf16`?"),
        ("optimizer.name=AdamW", "did you mean `adamw`?"),
    ]);
}

#[test]
fn a_far_name_gets_the_list_and_no_guess() {
    let sandbox = with_run_file();
    for (set, list) in [
        ("model.refresh=1", "the keys of [model] are from, "),
        ("run.colour=1", "the keys of [run] are dir, "),
        ("checkpoint.format=1", "the keys of [checkpoint] are every, "),
        ("optimizer.fresh=1", "the keys of [optimizer] are name, "),
        ("cluster.nodes=1", "the sections are [run], [model], "),
        ("model.config.num_experts=1", "the keys here are "),
        ("run.device=tpu", "`auto`, `cpu`, `cuda`"),
    ] {
        let text = refusal(&sandbox, set);
        assert!(text.contains(list) && !text.contains("did you mean"), "{set}: {text}");
    }
}

#[test]
fn another_trainers_name_gets_ours_with_its_meaning() {
    assert_advice(&[
        ("train.gradient_accumulation_steps=2", "train.batch_size to that times the accumulation"),
        ("train.per_device_train_batch_size=2", "`micro_batch_size`? It counts the sequences of"),
        ("train.per_device_trian_batch_size=2", "`micro_batch_size`?"),
        ("train.max_steps=2", "`steps`?"),
        ("train.num_train_epochs=2", "`epochs`?"),
        ("data.val_set_size=0.1", "`validation_share`?"),
        ("train.packing=true", "`data.pack`?"),
        ("train.assistant_only_loss=true", "`data.loss_on`?"),
        ("train.eval_steps=2", "`validate_every`?"),
        ("train.save_steps=2", "`checkpoint.every`?"),
        ("checkpoint.steps=2", "`every`?"),
        ("train.lr=1", "`optimizer.learning_rate`?"),
        ("train.warmup_ratio=0.1", "`optimizer.warmup_share`"),
        ("run.max_hours=2", "`time_limit`"),
        ("train.gradient_checkpointing=true", "`recompute.blocks`?"),
        ("model.qlora=true", "`memory.frozen_weights`?"),
        ("train.offload_optimizer=true", "`memory.offload`?"),
        ("train.bf16=true", "`precision`?"),
        ("train.output_dir=out", "`run.dir`?"),
        ("train.data=a.txt", "`data.train`?"),
        ("model.name=a/b", "`from`?"),
        ("model.freeze_embeddings=true", "`freeze`?"),
        ("model.lora_r=8", "`lora.rank`?"),
        ("lora.r=8", "`rank`?"),
        ("lora.target_modules=q_proj", "`targets`?"),
        ("model.hidden_size=8", "[model.config]"),
        ("parallel.tensor-model-parallel-size=2", "`tensor`?"),
        ("parallelism.dp=2", "[parallel]?"),
    ]);

    let sandbox = with_run_file();
    fs::write(sandbox.path("flat.toml"), "\nbase_model = \"a/b\"\n").unwrap();
    sandbox.refuses("train flat.toml", &["line 2: base_model: is in no section", "`model.from`?"]);
}

#[test]
fn a_feature_that_is_lacking_is_named_and_leads_to_no_other_key() {
    let sandbox = with_run_file();
    for (set, part) in
        [("dpo.loss_type=ipo", "sigmoid loss"), ("lora.use_dora=true", "plain LoRA only")]
    {
        let text = refusal(&sandbox, set);
        assert!(text.contains(part), "{set}: {text}");
        assert!(!text.contains("did you mean") && !text.contains("fresh"), "{set}: {text}");
    }
}

#[test]
fn a_run_beyond_a_limit_is_refused_by_every_command() {
    let sandbox = with_run_file();
    let one_by_one = "train.micro_batch_size=1 train.batch_size";
    for (sets, part) in [
        ("parallel.data=90000".to_owned(), "is 16384 ranks; use at most 4"),
        ("parallel.data=200000".to_owned(), "from 1 to 131072"),
        (format!("{one_by_one}=900000"), "900000 micro-batches in a step, and the limit is 131072"),
        (format!("{one_by_one}=5000 model.config.num_hidden_layers=1024"), "1024 layers is 4096"),
        (
            "parallel.pipeline=2 parallel.schedule=interleaved parallel.stages_per_rank=50000"
                .into(),
            "parallel.stages_per_rank: ",
        ),
    ] {
        let sets: String = sets.split(' ').map(|set| format!(" --set {set}")).collect();
        for command in ["train", "eval --set data.validation=text.txt", "plan --on H100"] {
            sandbox.refuses(&format!("{command} tiny.toml {sets}"), &[part]);
        }
    }
    sandbox.refuses("plan tiny.toml --fit 90000xH100", &["from 1 to 65536", "--on"]);
}

#[test]
fn a_search_keeps_within_the_limit_on_micro_batches() {
    let sandbox = with_run_file();
    let sets = "--set train.micro_batch_size=1 --set train.batch_size=600000";
    // Even four data ranks have too many.
    sandbox.refuses(&format!("plan tiny.toml --fit 4xH100 {sets}"), &["150000 micro-batches"]);
}

#[test]
fn a_large_cluster_can_be_planned() {
    let sets = "--set parallel.data=20000 --set train.batch_size=20000";
    let text = with_run_file().succeeds(&format!("plan tiny.toml --on H100 {sets}")).stdout;
    assert!(text.contains("data 20000") && text.contains(": fits"), "{text}");
}
