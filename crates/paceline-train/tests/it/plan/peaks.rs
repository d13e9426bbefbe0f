//! The predicted `peak_bytes` of every rank is the one that training writes.

use std::fs;
use std::sync::LazyLock;

use paceline::pipeline::Schedule;
use paceline_device::random;
use paceline_train::plan::Machine;
use serde_json::Value;

use super::{LLAMA_1B, h100, plan, run_file};
use crate::fixtures::{FAMILIES, expert_family, family, without_dense_width};

const VOCABULARY: u32 = 131;

const COMMON: &str = r#"
run = { device = "cpu", threads = 1 }
data = { sequence_length = 11, token_bytes = 2, end_of_document = 0 }
train = { steps = 3, validate_every = 1, on_non_finite = "skip" }
checkpoint = { every = 2 }

[model.config]
vocab_size = 131
bos_token_id = 0
eos_token_id = 0
"#;

/// Sizes that nothing divides, and large enough that the ranks' shares differ in whole blocks.
const LLAMA: &str = "hidden_size = 40\nintermediate_size = 70\nnum_hidden_layers = 5\n\
                     num_attention_heads = 4\nnum_key_value_heads = 2\nhead_dim = 6\n";
const GPT2: &str = "n_embd = 36\nn_layer = 5\nn_head = 4\nn_positions = 13\n";

/// A run file and its `--set` arguments, drawn from `seed`.
fn case(seed: u64) -> (String, String) {
    let mut draws = (0..).map(|turn| random::block(seed, turn)[0] as usize);
    let mut below = |count: usize| draws.next().unwrap() % count;
    let (family, shape) =
        [("llama", LLAMA), ("qwen2", LLAMA), ("qwen3", LLAMA), ("gpt2", GPT2)][below(4)];
    let schedule = Schedule::ALL[below(Schedule::ALL.len())];
    let pipeline = 1 + below(6 / schedule.default_stages_per_rank());
    let tensor = [1, 1, 2, 4][below(4)];
    let data = 1 + below((12 / (pipeline * tensor)).clamp(1, 5));
    let sets = [
        format!("model.config.tie_word_embeddings={}", below(2) == 1),
        format!("data.mask_documents={}", below(2) == 1),
        format!("parallel.schedule={schedule}"),
        format!("parallel.pipeline={pipeline}"),
        format!("parallel.tensor={tensor}"),
        format!("parallel.data={data}"),
        format!("parallel.sequence={}", below(2) == 1),
        format!("train.batch_size={}", 1 + below(11)),
        format!("train.micro_batch_size={}", 1 + below(4)),
        format!("train.precision={}", ["f32", "f16", "bf16", "fp8"][below(4)]),
        format!("optimizer.name={}", ["adamw", "adamw", "sgd"][below(3)]),
        format!("recompute.blocks={}", ["0", "0", "1", "all"][below(4)]),
        format!("recompute.norms={}", below(3)),
        format!("recompute.activations={}", below(3)),
        format!("recompute.micro_batches={}", ["always", "except_last", "never"][below(3)]),
        format!("run.save={}", below(8) == 0),
    ];
    (format!("{COMMON}model_type = \"{family}\"\n{shape}"), sets.join(" "))
}

/// Like [`case`], with adapters or frozen weights. The weights are random, and in some steps the
/// vocabulary is so large that drawing them is the peak.
fn fine_tuning_case(seed: u64) -> (String, String) {
    let (text, sets) = case(seed);
    let [kind, rank, frozen, vocabulary] = random::block(seed, 1000).map(|it| it as usize);
    let targets = match text.contains("gpt2") {
        true => ["all", "c_attn", "c_proj"],
        false => ["all", "['q_proj','v_proj']", "['k_proj','gate_proj','down_proj']"],
    };
    let mut own = vec![format!("model.config.vocab_size={}", [131, 131, 3001][vocabulary % 3])];
    let frozen = match kind % 5 {
        kind @ 0..3 => {
            let (rank, dropout) = (1 + rank % 9, [0.0, 0.1][rank / 9 % 2]);
            own.push(format!("lora.rank={rank} lora.dropout={dropout}"));
            own.push(format!("lora.targets={}", targets[kind]));
            ["[]", "[]", "blocks.[012].*", "blocks.[1234].*"][frozen % 4]
        }
        _ => ["embedding", "['embedding','blocks.[01].*']", "blocks.*", "*norm"][frozen % 4],
    };
    (text, format!("{sets} {} model.freeze={frozen}", own.join(" ")))
}

/// Either kind of case, with sharded, offloaded, compact or quantized weights. Under a limit, some
/// of what is offloaded has room to stay.
fn sparing_case(seed: u64) -> (String, String) {
    let [kind, offload, form, limit] = random::block(seed, 2000).map(|it| it as usize);
    let (text, mut sets) = if kind % 3 == 0 { fine_tuning_case(seed) } else { case(seed) };
    let names =
        ["'optimizer'", "'gradients'", "'weights'", "'activations'"].into_iter().enumerate();
    let names: Vec<_> = names.filter(|(bit, _)| offload >> bit & 1 == 1).map(|it| it.1).collect();
    sets += &format!(" memory.offload=[{}]", names.join(","));
    sets += [" parallel.shard=weights", ""][kind / 3 % 2];
    if form % 3 == 0 {
        sets += " memory.state=compact optimizer.name=adamw train.precision=";
        sets += ["bf16", "fp8"][form / 3 % 2];
    }
    if kind % 3 == 0 {
        sets += &format!(" memory.frozen_weights={}", ["auto", "fp8", "nf4"][form / 6 % 3]);
    }
    if limit % 2 == 0 {
        let least = format!("{sets} data.train=unused.bin data.validation=unused.bin");
        let least = plan(&run_file(&text, &least), this_cpu());
        let least = least.peak_bytes.into_iter().max().unwrap() as f64;
        sets += &format!(" memory.limit_gib={}", 1.3 * least / f64::from(1 << 30));
    }
    (text, sets)
}

/// Any of those kinds of case that can be turned into another family.
fn llama_case(seed: u64) -> (String, String) {
    let kinds = [case, fine_tuning_case, sparing_case].into_iter().cycle().skip(seed as usize % 3);
    // They must have Llama's keys, and no settings that depend on its matrices.
    let suits = |(text, sets): &(String, String)| {
        text.contains(LLAMA) && !sets.contains("_proj") && !sets.contains("limit_gib")
    };
    kinds.zip(1000 * seed..).map(|(kind, seed)| kind(seed)).find(suits).unwrap()
}

fn family_case(seed: u64) -> (String, String) {
    let (text, sets) = llama_case(seed);
    (text, format!("{sets} {}", family(seed).join(" ")))
}

fn experts_case(seed: u64) -> (String, String) {
    let ((text, sets), family) = (llama_case(seed), expert_family(seed / 3));
    let [data, expert] = [[1, 1], [2, 2], [3, 3], [4, 2], [2, 1]][seed as usize % 5];
    let sets = sets.replace("lora.dropout=0.1", "lora.dropout=0");
    let sets = format!("{sets} {} parallel.data={data} parallel.expert={expert}", family.join(" "));
    (without_dense_width(&text, &family), sets)
}

fn context_case(seed: u64) -> (String, String) {
    let (text, sets) = match seed % 4 {
        0 => experts_case(seed),
        1 => fine_tuning_case(seed),
        2 => llama_case(seed),
        _ => case(seed),
    };
    let [tensor, context] = [[1, 2], [1, 4], [2, 2]][seed as usize % 3];
    (text, format!("{sets} parallel.tensor={tensor} parallel.context={context}"))
}

fn this_cpu() -> &'static Machine {
    static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
        Machine::here(&run_file(LLAMA_1B, "run.device=cpu"), &paceline::Device::cpu().unwrap())
            .unwrap()
    });
    &MACHINE
}

#[test]
fn so_do_runs_that_shard_offload_or_round() {
    assert_exact_peaks(60, sparing_case);
}

#[test]
fn real_runs_reach_exactly_the_predicted_peaks() {
    assert_exact_peaks(100, case);
}

#[test]
fn so_do_runs_with_adapters_and_frozen_weights() {
    assert_exact_peaks(80, fine_tuning_case);
}

#[test]
fn so_do_runs_of_the_later_families() {
    assert_exact_peaks(8 * FAMILIES.len() as u64, family_case);
}

#[test]
fn so_do_runs_with_experts() {
    assert_exact_peaks(30, experts_case);
}

#[test]
fn so_do_runs_with_context_parallelism() {
    assert_exact_peaks(36, context_case);
}

#[test]
fn context_ranks_share_out_the_activations_and_the_optimizer() {
    // A small vocabulary leaves out the head's logits, which come in parts of a fixed size.
    let sets = "data.sequence_length=8192 train.micro_batch_size=1 model.config.vocab_size=256";
    let [one, four] = [1, 4].map(|context| {
        let run = run_file(LLAMA_1B, &format!("{sets} parallel.context={context}"));
        plan(&run, &h100()).ranks[0].memory
    });
    assert_eq!(
        (four.weights_bytes, 4 * four.optimizer_bytes),
        (one.weights_bytes, one.optimizer_bytes)
    );
    // Attention's output is kept twice, by heads and by tokens, which adds about a twentieth.
    let share = four.activations_bytes as f64 / one.activations_bytes as f64;
    assert!((0.25..0.27).contains(&share), "{share}");
}

fn assert_exact_peaks(seeds: u64, case: fn(u64) -> (String, String)) {
    let folder = tempfile::tempdir().unwrap();
    let tokens = folder.path().join("tokens.bin");
    // A fifth of the tokens end a document. Validation has 13 samples, so its last batch is short.
    let token = |index| match random::block(1, index) {
        [kind, ..] if kind % 5 == 0 => 0,
        [_, id, ..] => (id % VOCABULARY) as u16,
    };
    fs::write(&tokens, (0..13 * 11 + 1).map(token).flat_map(u16::to_le_bytes).collect::<Vec<_>>())
        .unwrap();
    let machine = this_cpu();

    let mut wrong = Vec::new();
    for seed in 0..seeds {
        let (text, sets) = case(seed);
        let mut run = run_file(
            &text,
            &format!("{sets} data.train={0} data.validation={0}", tokens.display()),
        );
        run.run.dir = folder.path().join(seed.to_string());
        let predicted = Value::from(plan(&run, machine).peak_bytes);
        crate::fixtures::train(&run, &|_| {});
        let metrics = fs::read_to_string(run.run.dir.join("metrics.jsonl")).unwrap();
        let lines = metrics.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let real: Vec<Value> = lines.filter_map(|line| line.get("peak_bytes").cloned()).collect();
        if real != vec![predicted.clone(); 3] {
            wrong.push(format!(
                "seed {seed}: {predicted} against {} with {sets}",
                Value::from(real)
            ));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_parts_of_a_peak_are_what_the_parameters_imply() {
    let run = run_file(LLAMA_1B, "model.config.tie_word_embeddings=false parallel.data=4");
    let parameters = run.model_config(&mut |_| {}).unwrap().parameters();
    let plan = plan(&run, &h100());
    let (memory, rotary_table) = (plan.ranks[3].memory, 2048 * 64 * 4);
    assert_eq!(memory.weights_bytes, 2 * parameters + rotary_table);
    assert_eq!(memory.gradients_bytes, 4 * parameters);
    assert_eq!(memory.optimizer_bytes, 12 * parameters / 4);
    assert_eq!(plan.checkpoint_bytes, 12 * parameters);
    assert_eq!(plan.needed_bytes, memory.peak_bytes + plan.reserve_bytes);
}

#[test]
fn frozen_weights_take_their_working_copy_and_nothing_else() {
    let run = run_file(LLAMA_1B, "lora.rank=16 parallel.data=4");
    let base = run.model_config(&mut |_| {}).unwrap().parameters();
    // The inputs and outputs of Q, K, V, the attention's output, gate, up and down.
    let adapters = 16 * 16 * (2 * (2048 + 2048) + 2 * (2048 + 512) + 3 * (2048 + 8192));
    let plan = plan(&run, &h100());
    let (memory, rotary_table) = (plan.ranks[3].memory, 2048 * 64 * 4);
    assert_eq!((plan.parameters, plan.trained_parameters), (base + adapters, adapters));
    assert_eq!(memory.weights_bytes, 2 * (base + adapters) + rotary_table);
    assert_eq!(memory.gradients_bytes, 4 * adapters);
    assert_eq!(memory.optimizer_bytes, 12 * adapters / 4);
    assert_eq!(plan.checkpoint_bytes, 12 * adapters);
}

#[test]
fn ranks_that_share_a_card_are_counted_together() {
    let plan = plan(&run_file(LLAMA_1B, "parallel.pipeline=3 run.gpus=[0,1,0]"), &h100());
    let shared = plan.peak_bytes[0] + plan.peak_bytes[2];
    assert_eq!(plan.needed_bytes, shared + 2 * plan.reserve_bytes);
}

/// The search corrects its estimates with such short steps. Gaps can differ, so it then checks the
/// whole step.
#[test]
fn two_rounds_of_micro_batches_hold_what_a_long_step_holds() {
    for schedule in &Schedule::ALL[1..] {
        let held = |micro_batches: usize| {
            let sets = format!(
                "parallel.pipeline=3 parallel.schedule={schedule} train.micro_batch_size=1 \
                 train.batch_size={micro_batches}"
            );
            let ranks = plan(&run_file(LLAMA_1B, &sets), &h100()).ranks;
            ranks.into_iter().map(|rank| rank.memory.peak_bytes - rank.memory.gaps_bytes)
        };
        // Each further micro-batch leaves its loss behind, in a block of 256 bytes. A rank of the
        // long step may also have one more transfer under way.
        let (losses, transfer) = (18 * 256, 2048 * 2048 * 2);
        for (short, long) in held(6).zip(held(24)) {
            assert!(
                (short..=short + losses + transfer).contains(&long),
                "{schedule}: {short}, {long}"
            );
        }
    }
}

#[test]
fn each_communicator_adds_its_buffers_to_the_reserve() {
    let alone = plan(&run_file(LLAMA_1B, ""), &h100());
    let plan = plan(&run_file(LLAMA_1B, "parallel.pipeline=4 parallel.data=2"), &h100());
    let mib: Vec<_> = plan.communicators.iter().map(|it| (it.group, it.bytes >> 20)).collect();
    assert_eq!(mib, [("world", 288), ("data", 288), ("pipeline", 144), ("embedding", 288)]);
    assert_eq!(
        (alone.communicators.len(), plan.reserve_bytes - alone.reserve_bytes),
        (0, 1008 << 20)
    );
}
