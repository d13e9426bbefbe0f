//! What other trainers call our keys, and their keys for what Paceline lacks. The names are those of
//! transformers and TRL, torchtitan, Megatron, nanotron and axolotl.
//!
//! A name applies in any section, unless it is written with one. A final `*` stands for any ending.

use crate::keys::{misspelt, plain};

/// What to tell the writer of another trainer's key.
#[derive(Clone, Copy)]
pub(super) enum Advice {
    /// Our key, which means the same.
    Same(&'static str),
    /// Our key, and how its meaning differs.
    Similar(&'static str, &'static str),
    /// Why there is no such key.
    NoKey(&'static str),
}

use Advice::{NoKey, Same, Similar};

#[rustfmt::skip]
pub(super) const KEYS: &[(&str, Advice)] = &[
    ("output_dir out_dir output dump_folder save_dir checkpoint_dir checkpoints_path run_name run.name \
      checkpoint.folder checkpoint.path",
     Similar("run.dir", "It holds the run's metrics, checkpoints and model")),
    ("data_seed random_seed", Similar("run.seed", "It decides fresh weights, dropout and the samples' order")),
    ("use_cpu no_cuda", Similar("run.device", "It is \"auto\", \"cpu\" or \"cuda\"")),
    ("full_determinism deterministic_mode", Same("run.deterministic")),
    ("ddp_timeout train_timeout_seconds distributed_timeout_minutes",
     Similar("run.timeout_seconds", "It is how many seconds a rank waits for another")),

    ("model model_name model_name_or_path pretrained_model_name_or_path base_model model_id model_path \
      model.name model.path model.pretrained",
     Same("model.from")),
    ("model_revision revision_of_model model.branch model.commit model.tag", Same("model.revision")),
    ("model_type hidden_size intermediate_size vocab_size num_hidden_layers num_attention_heads \
      num_key_value_heads max_position_embeddings tie_word_embeddings rope_theta rope_scaling num_layers \
      n_layer n_layers n_head n_heads n_embd ffn_hidden_size model_config model.dropout attention_dropout",
     NoKey("the model's shape goes under [model.config], with the keys of config.json")),

    ("data dataset datasets dataset_name dataset_path dataset_folder data_path data_files data_dir train_file \
      train_data train_data_path train_dataset data.path data.files data.name data.from",
     Similar("data.train", "It takes local files, folders or globs")),
    ("eval_dataset validation_file valid_data_path val_data test_datasets data.eval data.val data.test",
     Similar("data.validation", "It takes local files, folders or globs")),
    ("seq_len seq_length sequence_len max_seq_len max_seq_length max_length block_size context_length",
     Same("data.sequence_length")),
    ("tokenizer_name tokenizer_path tokenizer_name_or_path tokenizer_model tokenizer_config",
     Same("data.tokenizer")),
    ("dataset_text_field text_field text_column text_column_name json_keys data.column", Same("data.field")),
    ("bos_token add_bos_token add_special_tokens",
     Similar("data.start_of_document", "It names the token before each document, or is false for none")),
    ("eos_token append_eod", Similar("data.end_of_document", "It names the token that follows each document")),
    ("reset_attention_mask reset_position_ids", Same("data.mask_documents")),
    ("packing sample_packing packing_strategy padding_free",
     Similar("data.pack", "It packs whole examples. Documents are always packed, and data.mask_documents = true \
              keeps them from attending to each other")),
    ("val_set_size validation_split* test_size split", Same("data.validation_share")),
    ("chat_template_path chat_template_jinja chat_template_file",
     Similar("data.chat_template", "It names a Jinja file")),
    ("assistant_only_loss completion_only_loss train_on_inputs roles_to_train train_on_responses_only",
     Similar("data.loss_on", "It is \"answers\", \"last_answer\" or \"all\"")),
    ("truncation truncation_mode excess_length_strategy max_prompt_length max_completion_length",
     Similar("data.too_long", "It is \"error\", \"truncate\" or \"skip\", for an example beyond \
              data.sequence_length")),
    ("prompt_column field_instruction", Same("data.prompt_field")),
    ("completion_column response_field field_output", Same("data.completion_field")),

    ("max_steps num_steps total_steps train_steps training_steps train_iters max_iters iterations",
     Same("train.steps")),
    ("epoch num_epochs num_train_epochs max_epochs n_epochs", Same("train.epochs")),
    ("global_batch_size total_batch_size train_batch_size",
     Similar("train.batch_size", "It counts the sequences of one step, over all ranks")),
    ("per_device_train_batch_size per_device_batch_size local_batch_size device_batch_size \
      train_micro_batch_size_per_gpu",
     Similar("train.micro_batch_size", "It counts the sequences of one forward pass on one rank, and \
              train.batch_size those of a whole step, over all ranks")),
    ("gradient_accumulation* grad_acc* accumulation_steps accumulate_grad_batches \
      batch_accumulation_per_replica num_microbatches num_micro_batches train.micro_batches parallel.micro_batches",
     NoKey("accumulation follows from two keys: set train.micro_batch_size to the sequences of one forward \
            pass, and train.batch_size to that times the accumulation steps times parallel.data")),
    ("per_device_eval_batch_size eval_batch_size",
     NoKey("validation uses train.micro_batch_size, as training does")),
    ("bf16 fp16 fp8 dtype torch_dtype mixed_precision mixed_precision_param fp8_format",
     Similar("train.precision", "It is \"auto\", \"f32\", \"f16\", \"bf16\" or \"fp8\"")),
    ("eval_steps eval_interval eval_every eval_freq eval_strategy evaluation_strategy val_check_interval",
     Similar("train.validate_every", "It counts the steps between validations")),
    ("eval_iters limit_val_batches max_eval_samples",
     Similar("train.validation_samples", "It counts sequences, and not batches")),

    ("optimizer optim", Similar("optimizer.name", "It is \"adamw\" or \"sgd\"")),
    ("lr max_lr peak_lr", Same("optimizer.learning_rate")),
    ("min_lr min_decay_lr min_learning_rate", Same("optimizer.final_learning_rate")),
    ("min_lr_factor min_lr_rate cosine_min_lr_ratio",
     Similar("optimizer.final_learning_rate", "It is a rate, and not a share of learning_rate")),
    ("adam_beta1 adam_beta2 beta1 beta2", Similar("optimizer.betas", "It takes both, as in [0.9, 0.95]")),
    ("eps adam_eps adam_epsilon", Same("optimizer.epsilon")),
    ("wd", Same("optimizer.weight_decay")),
    ("max_grad_norm max_norm clip_grad grad_clip gradient_clipping gradient_clip_val", Same("optimizer.clip_norm")),
    ("lr_warmup_iters lr_warmup_steps warmup_iters num_warmup_steps", Same("optimizer.warmup_steps")),
    ("warmup_ratio lr_warmup_fraction", Same("optimizer.warmup_share")),
    ("lr_scheduler lr_scheduler_type lr_schedule lr_decay_style decay_type scheduler optimizer.schedule",
     Similar("optimizer.decay", "It is \"cosine\", \"linear\" or \"constant\"")),
    ("lr_decay_iters lr_decay_steps decay_ratio",
     Similar("optimizer.decay_steps", "It counts the last steps of the run, over which the rate falls")),

    ("gradient_checkpointing activation_checkpoint* recompute_granularity recompute_method recompute_layer \
      recompute_activations recompute_num_layers recompute recompute.mode",
     Similar("recompute.blocks", "It counts the layers that are recomputed, and \"all\" is full activation \
              checkpointing")),

    ("tp tp_size tensor_parallel tensor_parallel_size tensor_parallel_degree tensor_model_parallel_size",
     Same("parallel.tensor")),
    ("pp pp_size pipeline_parallel pipeline_parallel_size pipeline_parallel_degree pipeline_model_parallel_size",
     Same("parallel.pipeline")),
    ("dp dp_size data_parallel data_parallel_size data_parallel_degree data_parallel_replicate_degree",
     Same("parallel.data")),
    ("sequence_parallel", Same("parallel.sequence")),
    ("pp_engine pipeline_parallel_schedule", Same("parallel.schedule")),
    ("virtual_pipeline_model_parallel_size num_layers_per_virtual_pipeline_stage",
     Similar("parallel.stages_per_rank", "It counts each rank's stages, with schedule = \"interleaved\"")),
    ("world_size num_gpus nproc_per_node num_processes",
     NoKey("the run has parallel.pipeline times parallel.tensor times parallel.data times parallel.context ranks, \
            one for each GPU")),
    ("fsdp* deepspeed zero zero_stage use_distributed_optimizer data_parallel_shard_degree",
     Similar("parallel.shard", "It is \"optimizer\", as in ZeRO-1, or \"weights\", as in ZeRO-3 and FSDP, over the \
              ranks of parallel.data")),

    ("save_steps save_interval save_every save_freq save_strategy checkpoint_interval checkpoint.interval \
      checkpoint.steps",
     Similar("checkpoint.every", "It counts the steps between checkpoints")),
    ("save_total_limit keep_latest_k keep_last", Same("checkpoint.keep")),
    ("resume resume_from_checkpoint resume_checkpoint_path auto_resume_from_checkpoints load checkpoint.from",
     NoKey("`paceline train` resumes by itself from the newest checkpoint in run.dir")),
    ("overwrite overwrite_output_dir", NoKey("a run is never overwritten; to start anew, choose another run.dir")),
    ("logging* log_interval log_freq log_every report_to wandb* tensorboard* enable_tensorboard metrics",
     NoKey("every step is recorded in run.dir, in metrics.jsonl and for TensorBoard")),
    ("flash_attention use_flash_attn attn_implementation compile torch_compile use_liger_kernel",
     NoKey("Paceline chooses its kernels by itself")),

    ("freeze_* frozen* unfrozen_parameters trainable*",
     Similar("model.freeze", "It lists patterns of the tensors that do not train, as in [\"embedding\", \"blocks.0.*\"]")),
    ("lora_r lora_rank lora_dim lora.r", Same("lora.rank")),
    ("lora_alpha", Same("lora.alpha")),
    ("lora_dropout", Same("lora.dropout")),
    ("target_modules lora_target* lora.modules", Same("lora.targets")),
    ("lora_model_dir adapter_name_or_path adapter_path lora.path", Same("lora.from")),
    ("use_rslora peft_use_rslora",
     NoKey("for the scale of rsLoRA, set lora.alpha to its alpha times the square root of the rank")),
    ("use_dora peft_use_dora modules_to_save lora_modules_to_save lora.bias",
     NoKey("Paceline has plain LoRA only, in which nothing but the adapters trains")),
    ("lora peft peft_config peft_type use_peft use_lora adapter lora.enabled lora.task_type",
     NoKey("the section [lora] turns LoRA on, even if it is empty")),
    ("max_hours max_minutes max_seconds max_time max_duration max_runtime walltime hours \
      exit_duration_in_mins",
     Similar("run.time_limit", "It has its units, as in \"3h50m\"")),
    ("dpo_beta rl_beta pref_beta", Same("dpo.beta")),
    ("rl dpo.loss_type dpo.label_smoothing",
     NoKey("rows with prompt, chosen and rejected are trained on by DPO with its sigmoid loss. Paceline has \
            no other method of preference or reinforcement learning")),
    ("ref_model* precompute_ref_log_probs",
     NoKey("DPO's reference is the model that the run starts from, which scores all pairs before step 1")),
    ("offload_* cpu_offload enable_cpu_offload activation_offloading optimizer_cpu_offload",
     Similar("memory.offload", "It lists any of \"optimizer\", \"gradients\", \"weights\" and \"activations\"")),
    ("qlora load_in_4bit load_in_8bit quantization* bnb_4bit_*",
     Similar("memory.frozen_weights", "It is \"nf4\", as in QLoRA, or \"fp8\"")),
    ("max_memory gpu_memory_limit", Similar("memory.limit_gib", "It is a number of GiB for each card")),
    ("cp context_parallel*", Same("parallel.context")),
    ("ep expert_parallel* expert_model_parallel_size", Same("parallel.expert")),
    ("router_aux_loss_coef moe_aux_loss_coeff aux_loss_coeff", Same("train.balance_weight")),
    ("momentum sgd_momentum nesterov", NoKey("Paceline's SGD has no momentum, and AdamW's is in optimizer.betas")),
];

/// Other names for whole sections.
#[rustfmt::skip]
pub(super) const SECTIONS: &[(&str, &str)] = &[
    ("job general", "run"),
    ("config model_config", "model.config"),
    ("peft peft_config lora_config adapter", "lora"),
    ("dataset datasets data_stages", "data"),
    ("training trainer training_args tokens", "train"),
    ("optim lr_scheduler scheduler", "optimizer"),
    ("activation_checkpoint activation_checkpointing", "recompute"),
    ("parallelism distributed", "parallel"),
    ("checkpointing", "checkpoint"),
];

/// The advice for `key`, if it is one of these names when it stands in `section`.
pub(super) fn exactly(section: &str, key: &str) -> Option<Advice> {
    let key = plain(key);
    find(|name| name.split_once('.') == Some((section, &key))).or_else(|| {
        find(|name| name.strip_suffix('*').map_or(name == key, |it| key.starts_with(it)))
    })
}

/// The advice for `key`, if it is a slip away from one of the long names.
pub(super) fn nearly(key: &str) -> Option<Advice> {
    find(|name| name.len() >= 12 && !misspelt(key, &[name]).is_empty())
}

fn find(matches: impl Fn(&str) -> bool) -> Option<Advice> {
    KEYS.iter().find(|(names, _)| names.split_whitespace().any(&matches)).map(|entry| entry.1)
}
