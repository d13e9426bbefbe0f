//! Each rank's weights, optimizer state and activations shrink as its layout implies.

use paceline::Context;
use paceline::pipeline::Rank;
use paceline_train::model::{Pass, Tokens};
use paceline_train::trainer::Trainer;

use super::{LLAMA, on_ranks, run_file};

const LAYERS: usize = 4;
const HIDDEN: usize = 512;
const FFN: usize = 1024;
const HEADS: usize = 8;
const VOCABULARY: usize = 256;
const SEQUENCE: usize = 32;
const TOKENS: usize = 2 * SEQUENCE;

/// The bytes of one rank. The sizes above make every buffer fill its blocks of the arena.
#[derive(Debug, PartialEq)]
struct Bytes {
    /// Working and master weights, gradients and Adam's two moments.
    state: usize,
    /// What the blocks hold for one micro-batch, with their output.
    activations: usize,
}

fn measured(layout: &[&str]) -> Vec<Bytes> {
    let shape = [
        ("num_hidden_layers", LAYERS),
        ("hidden_size", HIDDEN),
        ("intermediate_size", FFN),
        ("num_attention_heads", HEADS),
        ("num_key_value_heads", HEADS),
        ("head_dim", HIDDEN / HEADS),
        ("vocab_size", VOCABULARY),
    ];
    let mut sets = shape.map(|(key, value)| format!("model.config.{key}={value}")).to_vec();
    sets.push(format!("data.sequence_length={SEQUENCE}"));
    let rest = ["train.precision=bf16", "model.config.tie_word_embeddings=false"];
    sets.extend(rest.iter().chain(layout).map(ToString::to_string));
    let run = run_file(LLAMA, &sets);
    on_ranks(&run, |runner| {
        let structure = runner.structure;
        let trainer = Trainer::new(runner)?;
        let (model, mesh) = (&trainer.runner.model, trainer.runner.mesh);
        let rotary_table = SEQUENCE * HIDDEN / HEADS * 4;
        let state = model.device().live_bytes() - rotary_table;

        let mut context = Context::training(0);
        if run.parallel.sequence {
            context = context.sequence_parallel(mesh.tensor(), 2, SEQUENCE);
        }
        let whole = paceline::Tensor::normal(model.device(), &[2, SEQUENCE, HIDDEN], 0)?;
        let x = whole.to_dtype(model.dtype())?.split_tokens(&context)?.tracked();
        let tokens = Tokens { shape: [2, SEQUENCE], inputs: &[], positions: None };
        let stage = trainer
            .runner
            .structure
            .stage_map
            .stages_of(Rank(mesh.pipeline().rank()))
            .next()
            .unwrap();
        let pass = Pass {
            balance_gradient: None,
            recompute: &run.recompute.policies(stage.0, structure.layers(stage).len()),
            reducer: None,
        };
        let before = model.device().live_bytes();
        let _output = model.run_blocks(stage, x.clone(), tokens, pass, &context)?;
        Ok(Bytes { state, activations: model.device().live_bytes() - before })
    })
}

/// The state of a rank with `layers` blocks, `tables` of embedding and head, and `norms` more norms.
fn state([layers, tables, norms]: [usize; 3], tensor: usize, data: usize) -> usize {
    let matrices = layers * HIDDEN * (4 * HIDDEN + 3 * FFN) + tables * VOCABULARY * HIDDEN;
    let parameters = matrices / tensor + (2 * layers + norms) * HIDDEN;
    parameters * (2 + 4 + 12 / data)
}

/// What a block holds: two residuals and two norms' outputs, of which a rank has one `token_share`,
/// and what lies between the column and the row layers.
fn block(tensor: usize, token_share: usize) -> usize {
    let inner = 2 * (4 * HIDDEN + 3 * FFN) + 4 * HEADS;
    TOKENS * (2 * 4 * HIDDEN / token_share + inner / tensor)
}

#[test]
fn each_axis_shrinks_what_it_should() {
    let all = |ranks, tensor, data, token_share| {
        let bytes = |_| Bytes {
            state: state([LAYERS, 2, 1], tensor, data),
            activations: LAYERS * block(tensor, token_share),
        };
        (0..ranks).map(bytes).collect::<Vec<_>>()
    };
    assert_eq!(measured(&[]), all(1, 1, 1, 1));
    assert_eq!(measured(&["parallel.data=4"]), all(4, 1, 4, 1));
    assert_eq!(measured(&["parallel.tensor=4"]), all(4, 4, 1, 1));
    assert_eq!(measured(&["parallel.tensor=4", "parallel.sequence=true"]), all(4, 4, 1, 4));
}

#[test]
fn the_axes_multiply() {
    let layout = [
        "parallel.pipeline=2",
        "parallel.balance=[3, 1]",
        "parallel.tensor=2",
        "parallel.data=2",
        "parallel.sequence=true",
    ];
    let expected = (0..8).map(|rank| {
        let (layers, norms) = if rank < 4 { (3, 0) } else { (1, 1) };
        Bytes { state: state([layers, 1, norms], 2, 2), activations: layers * block(2, 2) }
    });
    assert_eq!(measured(&layout), expected.collect::<Vec<_>>());
}

#[test]
fn each_recompute_count_of_the_run_file_saves_its_bytes() {
    let saved = |sets: &[&str]| LAYERS * block(1, 1) - measured(sets)[0].activations;
    let (residual, activation) = (2 * TOKENS * HIDDEN, 2 * TOKENS * FFN);
    assert_eq!(saved(&["recompute.norms=3"]), 3 * 2 * residual);
    assert_eq!(saved(&["recompute.activations=all"]), LAYERS * activation);
    assert_eq!(
        saved(&["recompute.blocks=3", "recompute.norms=2"]),
        3 * (block(1, 1) - residual) + 2 * residual
    );
}
