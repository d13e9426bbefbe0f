//! Sharded weights, offloading, compact state and quantized frozen weights.

use std::collections::BTreeMap;

use paceline::internal::Shards;
use paceline_device::blocks::{BLOCK, NF4};
use paceline_train::data::Rules;
use paceline_train::run_file::Run;
use paceline_train::trainer::Trainer;

use super::equivalence::{assert_agree, random_layout};
use super::{GPT2, LLAMA, draws, on_ranks, run_file, train, words};

const OFFLOADS: [&str; 4] = ["'optimizer'", "'gradients'", "'weights'", "'activations'"];

/// A tied model, one with learned positions and biases, one with copies of its key heads, and tuned ones.
const MODELS: [(&str, &str); 5] = [
    (LLAMA, "model.config.intermediate_size=90"),
    (GPT2, "data.mask_documents=true"),
    (LLAMA, "model.config.tie_word_embeddings=false model.config.num_key_value_heads=1"),
    (LLAMA, "lora.rank=2 lora.dropout=0.1"),
    (GPT2, "model.freeze=['embedding','positions','blocks.[01].*']"),
];

fn with(model: &str, sets: &str) -> Run {
    run_file(model, &words(sets))
}

/// The entries that the bits of `choice` name.
fn offload(choice: usize) -> String {
    let chosen = (0..4).filter(|bit| choice >> bit & 1 == 1).map(|bit| OFFLOADS[bit]);
    format!("memory.offload=[{}]", chosen.collect::<Vec<_>>().join(","))
}

/// An overflow of f16's loss scale gives a norm that equals nothing, so the results are compared as text.
fn bits(run: &Run) -> String {
    format!("{:?}", train(run))
}

#[test]
fn sharded_weights_train_the_model_of_one_rank_in_random_layouts() {
    let mut references = BTreeMap::new();
    for seed in 0..60 {
        let below = &mut draws(seed);
        let (which, samples) = (below(MODELS.len()), [2, 7][below(2)]);
        let (model, common) =
            (MODELS[which].0, format!("{} train.batch_size={samples}", MODELS[which].1));
        let mut case = [words(&common), random_layout(below)].concat();
        case.extend(words(&format!("parallel.shard=weights parallel.data={}", 2 + below(2))));
        let whole =
            references.entry((which, samples)).or_insert_with(|| train(&with(model, &common)));
        assert_agree(&train(&run_file(model, &case)), whole, 1e-4, &case);
    }
}

#[test]
fn every_choice_of_offload_gives_the_bits_of_the_plain_run() {
    for seed in 0..60 {
        let below = &mut draws(seed);
        let (model, common) = MODELS[below(MODELS.len())];
        let forms =
            ["f32", "f16", "bf16", "fp8", "bf16 memory.state=compact", "fp8 memory.state=compact"];
        let plain = format!(
            "{common} {} parallel.shard={} train.precision={}",
            random_layout(below).join(" "),
            ["optimizer", "weights"][below(2)],
            forms[below(forms.len())]
        );
        let (offloaded, room) =
            (format!("{plain} {}", offload(1 + seed as usize % 15)), [0, 3000][below(2)]);
        let same = bits(&with(model, &offloaded).with_room(room)) == bits(&with(model, &plain));
        assert!(same, "{offloaded} with a room of {room}");
    }
}

#[test]
fn depth_schedule_and_recomputation_change_no_bit_of_sharded_compact_or_quantized_runs() {
    for fixed in [
        "parallel.shard=weights",
        "parallel.shard=weights train.precision=fp8",
        "train.precision=bf16 memory.state=compact",
        "parallel.shard=weights train.precision=bf16 memory.state=compact",
        "parallel.shard=weights train.precision=fp8 lora.rank=2 memory.frozen_weights=nf4",
    ] {
        let fixed = format!("parallel.tensor=2 parallel.data=3 parallel.sequence=true {fixed}");
        let plain = bits(&with(LLAMA, &fixed));
        for other in [
            "parallel.pipeline=3 recompute.blocks=all",
            "parallel.pipeline=2 parallel.schedule=zb-v recompute.norms=all recompute.activations=all",
            "parallel.schedule=zb-h1 recompute.blocks=1",
        ] {
            assert!(bits(&with(LLAMA, &format!("{fixed} {other}"))) == plain, "{fixed} {other}");
        }
    }
}

const WIDE: &str = "model.config.hidden_size=256 model.config.intermediate_size=512 model.config.head_dim=64 \
                    model.config.tie_word_embeddings=false train.precision=bf16";

/// What each rank keeps on its device between steps, for each of the model's weights.
fn bytes_per_weight(sets: &str) -> Vec<f64> {
    on_ranks(&with(LLAMA, &format!("{WIDE} {sets}")), |runner| {
        let weights = runner.structure.parameters() as f64;
        let trainer = Trainer::new(runner)?;
        assert!(!trainer.optimizer.shard_states()?.is_empty());
        Ok(trainer.runner.model.device().live_bytes() as f64 / weights)
    })
}

#[test]
fn each_rank_keeps_the_bytes_that_are_implied() {
    for (sets, implied) in [
        ("parallel.data=4", 6.0 + 12.0 / 4.0),
        ("parallel.data=4 parallel.shard=weights", 18.0 / 4.0),
        ("memory.state=compact", 7.0),
        ("memory.state=compact train.precision=fp8", 7.0),
        ("memory.state=compact parallel.data=2 parallel.shard=weights", 3.5),
        ("memory.offload=['optimizer']", 6.0),
        ("memory.offload=['optimizer','gradients','weights']", 0.0),
        ("model.freeze=['blocks.*'] memory.frozen_weights=nf4", 0.5625 + 0.11),
        ("model.freeze=['blocks.*'] memory.frozen_weights=fp8", 1.0625 + 0.11),
    ] {
        for bytes in bytes_per_weight(sets) {
            assert!((implied..implied + 0.04).contains(&bytes), "{sets}: {bytes}");
        }
    }
}

/// How far three steps move each weight of the matrices of the MLPs.
fn movement(sets: &str) -> Vec<f64> {
    let sets = format!(
        "{WIDE} model.config.num_hidden_layers=1 optimizer.epsilon=1e-8 optimizer.weight_decay=0 {sets}"
    );
    let start = train(&with(LLAMA, &format!("{sets} optimizer.learning_rate=0 train.steps=1")));
    let end = train(&with(LLAMA, &sets)).weights;
    let moved = start.weights.iter().filter(|((name, _), _)| name.contains(".mlp."));
    moved.map(|(place, weight)| f64::from(end[place]) - f64::from(*weight)).collect()
}

#[test]
fn compact_state_moves_the_weights_as_f32_does_even_by_less_than_its_last_place() {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    // The weights are near 0.2, where the last place is 1e-3 in bf16 and 1.5e-5 in compact state.
    for (rate, least_cosine) in [(3e-4, 0.99), (2e-6, 0.3)] {
        let sets = format!("optimizer.learning_rate={rate}");
        let (exact, compact) = (movement(&sets), movement(&format!("{sets} memory.state=compact")));
        let along = dot(&compact, &exact) / dot(&exact, &exact);
        let cosine = along * (dot(&exact, &exact) / dot(&compact, &compact)).sqrt();
        assert!((along - 1.0).abs() < 0.02 && cosine > least_cosine, "{rate}: {along}, {cosine}");
    }
}

#[test]
fn a_compact_gradient_goes_on_growing_over_many_micro_batches() {
    // With one token to read, every micro-batch gives nearly the same gradient.
    let sets = "model.config.num_hidden_layers=1 model.config.tie_word_embeddings=false train.steps=1 \
                train.precision=bf16 train.batch_size=700 train.micro_batch_size=1";
    let norm = |state: &str| {
        on_ranks(&with(LLAMA, &format!("{sets} memory.state={state}")), |runner| {
            let mut batch = super::batch(&runner, 1);
            batch.inputs.fill(3);
            batch.targets.fill(5);
            Ok(Trainer::new(runner)?.step(1, &batch)?.gradient_norm)
        })[0]
    };
    let (exact, compact) = (norm("f32"), norm("compact"));
    assert!((compact / exact - 1.0).abs() < 0.02, "{compact} against {exact}");
}

#[test]
fn nf4_gives_each_block_of_a_row_its_nearest_values_under_any_layout() {
    let common = "model.config.intermediate_size=200 model.config.num_hidden_layers=2 lora.rank=2";
    let (plain, quantized) =
        (train(&with(LLAMA, common)), format!("{common} memory.frozen_weights=nf4"));
    let whole = train(&with(LLAMA, &quantized));
    let of = |weights: &BTreeMap<(String, usize), f32>, name: &str| -> Vec<f32> {
        weights.iter().filter(|((other, _), _)| other == name).map(|(_, weight)| *weight).collect()
    };
    let (name, mut expected) = ("blocks.1.mlp.down.weight", Vec::new());
    for block in of(&plain.weights, name).chunks(200).flat_map(|row| row.chunks(BLOCK)) {
        let amax = block.iter().fold(0.0, |amax: f32, weight| amax.max(weight.abs()));
        let nearest = |weight: &f32| {
            let values = NF4.map(|value| value * amax).into_iter();
            values.min_by(|a, b| (a - weight).abs().total_cmp(&(b - weight).abs())).unwrap()
        };
        expected.extend(block.iter().map(nearest));
    }
    assert_eq!(of(&whole.weights, name), expected);
    assert_eq!(of(&whole.weights, "embedding.weight"), of(&plain.weights, "embedding.weight"));

    for layout in [
        "parallel.tensor=4",
        "parallel.tensor=2 parallel.data=3 parallel.shard=weights memory.offload=['weights']",
    ] {
        let case = words(&format!("{quantized} {layout}"));
        assert_agree(&train(&run_file(LLAMA, &case)), &whole, 1e-4, &case);
    }
}

#[test]
fn tiles_of_a_long_sequence_spare_memory_and_change_only_the_rounding() {
    let long = "data.sequence_length=2100 train.batch_size=1 train.steps=1 model.config.num_hidden_layers=1 \
                model.config.attention_dropout=0 model.config.intermediate_size=300";
    let [tiled, whole] = [Rules::CURRENT, Rules::First].map(|rules| {
        let run = with(LLAMA, &format!("{long} recompute.blocks=all"));
        run.pin_data_rules(rules);
        let peak = on_ranks(&run, |runner| {
            let (batch, device) = (super::batch(&runner, 1), runner.model.device().clone());
            Trainer::new(runner)?.step(1, &batch).map(|_| device.peak_bytes())
        });
        (train(&run), peak[0])
    });
    assert_agree(&tiled.0, &whole.0, 1e-5, &[]);
    assert!(tiled.1 * 10 < whole.1 * 7, "{} against {}", tiled.1, whole.1);
    let other =
        format!("{long} recompute.norms=all recompute.activations=all parallel.schedule=zb-h1");
    assert!(train(&with(LLAMA, &other)) == tiled.0);
}
