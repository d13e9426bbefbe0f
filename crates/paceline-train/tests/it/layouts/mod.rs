//! Any layout trains the model that one rank trains.

mod abandoning;
mod context;
mod documents;
mod equivalence;
mod evaluation;
mod experts;
mod families;
mod fine_tuning;
mod memory;
mod muon;
mod sparing;
mod targets;

use std::collections::BTreeMap;
use std::path::Path;

use paceline::{Device, Mesh};
use paceline_device::random;
use paceline_train::data::Batch;
use paceline_train::model::Model;
use paceline_train::record::Routing;
use paceline_train::run_file::Run;
use paceline_train::trainer::{Runner, Trainer};

const COMMON: &str = r#"
data = { train = "unused.bin", sequence_length = 7 }
train = { steps = 3, batch_size = 7, micro_batch_size = 2, precision = "f32" }
# The clipping is active. A large epsilon keeps Adam from blowing rounding noise up into whole steps
# where the true gradient is zero, as it is for the keys' bias.
optimizer = { learning_rate = 0.02, epsilon = 1e-3, clip_norm = 0.5, decay = "constant" }
"#;

/// Fewer key heads than some layouts have tensor ranks, and sizes that nothing divides.
const LLAMA: &str = r#"
[model.config]
model_type = "llama"
vocab_size = 37
hidden_size = 12
intermediate_size = 22
num_hidden_layers = 5
num_attention_heads = 4
num_key_value_heads = 2
head_dim = 6
attention_dropout = 0.1
initializer_range = 0.2
tie_word_embeddings = true
"#;

const GPT2: &str = r#"
[model.config]
model_type = "gpt2"
vocab_size = 37
n_embd = 12
n_layer = 5
n_head = 4
n_positions = 9
initializer_range = 0.2
bos_token_id = 0
eos_token_id = 0
"#;

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

/// Gives numbers below a bound, which depend on `seed` alone.
fn draws(seed: u64) -> impl FnMut(usize) -> usize {
    let mut draws = (0..).map(move |turn| random::block(seed, turn)[0] as usize);
    move |count| draws.next().unwrap() % count
}

fn run_file(model: &str, sets: &[impl ToString]) -> Run {
    let sets: Vec<String> = sets.iter().map(ToString::to_string).collect();
    Run::parse(Path::new("layout.toml"), &format!("{COMMON}{model}"), &sets).unwrap()
}

/// Runs `work` on a thread for each rank, with fresh weights and a device of its own.
fn on_ranks<T: Send>(
    run: &Run,
    work: impl Fn(Runner<'_>) -> paceline_train::Result<T> + Sync,
) -> Vec<T> {
    let config = run.model_config(&mut |_| {}).unwrap();
    let structure = run.structure(config.architecture()).unwrap();
    let rank = |mesh: &Mesh| {
        let runner = Runner::new(run, &structure, &Device::cpu_with_threads(1)?, mesh)?;
        runner.model.draw(run.run.seed)?;
        work(runner)
    };
    Mesh::on_threads(run.parallel.layout(), rank).unwrap()
}

/// This rank's share of a step's batch, whose tokens depend on the step alone.
fn batch(runner: &Runner<'_>, step: u64) -> Batch {
    let (share, length) =
        (runner.share(runner.run.train.batch_size), runner.run.data.sequence_length);
    let token = |index: usize| {
        (random::block(step, index as u64)[0] as usize % runner.structure.architecture.vocabulary)
            as i32
    };
    let span = share.start * length..share.end * length;
    let position = |index: usize| {
        (0..index % length).take_while(|back| token(index - back - 1) % 4 != 0).count() as i32
    };
    Batch {
        inputs: span.clone().map(token).collect(),
        targets: span.clone().map(|index| token(index + 1)).collect(),
        positions: runner.run.data.mask_documents.then(|| span.map(position).collect()),
        step_targets: (runner.run.train.batch_size * length) as u64,
        ..Batch::default()
    }
}

/// What a run of three steps gives.
#[derive(Debug, PartialEq)]
struct Trained {
    losses: Vec<f64>,
    gradient_norms: Vec<f32>,
    routing: Vec<Routing>,
    /// The whole model, by tensor and element.
    weights: BTreeMap<(String, usize), f32>,
}

fn weights(model: &Model) -> paceline_train::Result<Vec<((String, usize), f32)>> {
    let mut all = Vec::new();
    for held in model.held() {
        let (parameter, placement) = (&held.parameter, held.parameter.placement());
        let rows = placement.rows.iter().cloned().flatten();
        let places = rows.flat_map(|row| {
            placement.columns.clone().map(move |column| row * placement.row_len() + column)
        });
        all.extend(
            places
                .map(|place| (held.tensor.name.clone(), place))
                .zip(parameter.weights()?.to_vec()?),
        );
    }
    Ok(all)
}

/// Trains, and asserts that all ranks see one norm and that all copies of a weight have the same bits.
fn train(run: &Run) -> Trained {
    let ranks = on_ranks(run, |runner| {
        let mut trainer = Trainer::new(runner)?;
        let steps =
            (1..=run.train.steps).map(|step| trainer.step(step, &batch(&trainer.runner, step)));
        Ok((steps.collect::<Result<Vec<_>, _>>()?, weights(&trainer.runner.model)?))
    });
    let mut trained = Trained {
        losses: vec![0.0; ranks[0].0.len()],
        gradient_norms: Vec::new(),
        routing: ranks[0].0.iter().filter_map(|step| step.routing).collect(),
        weights: BTreeMap::new(),
    };
    trained.gradient_norms = ranks[0].0.iter().map(|step| step.gradient_norm).collect();
    for (steps, weights) in ranks {
        for (index, step) in steps.iter().enumerate() {
            trained.losses[index] += step.loss_sum / step.targets as f64;
            assert_eq!(step.gradient_norm.to_bits(), trained.gradient_norms[index].to_bits());
        }
        for (place, weight) in weights {
            let first = *trained.weights.entry(place.clone()).or_insert(weight);
            assert_eq!(
                first.to_bits(),
                weight.to_bits(),
                "the copies of {place:?} have drifted apart"
            );
        }
    }
    trained
}
