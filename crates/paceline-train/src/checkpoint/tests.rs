//! What one layout saves is, element for element, what any other holds after loading it.

use std::collections::BTreeMap;
use std::path::Path;

use paceline::{Device, Layout, Mesh};

use super::{Identity, Saver, Store, newest};
use crate::Result;
use crate::data::{Context, Corpus, Position, SampleId};
use crate::model::Structure;
use crate::run_file::Run;
use crate::trainer::{Runner, Trainer};

/// Sizes that nothing divides, a key head that tensor ranks share, and a head on another stage than
/// the embedding that it is tied to.
const RUN_FILE: &str = r#"
data = { token_bytes = 1, sequence_length = 5 }
train = { steps = 9, batch_size = 6, precision = "bf16" }

[model.config]
model_type = "qwen2"
vocab_size = 37
hidden_size = 12
intermediate_size = 22
num_hidden_layers = 3
num_attention_heads = 6
num_key_value_heads = 1
tie_word_embeddings = true
"#;

/// What all ranks hold together.
#[derive(Debug, Default, PartialEq)]
struct State {
    /// By tensor, row and column: the bits of the weight and of its moments.
    values: BTreeMap<(String, usize, usize), Vec<u32>>,
    updates: u64,
    next_samples: Vec<SampleId>,
}

fn state(trainer: &Trainer<'_>, corpus: &Corpus, mut position: Position) -> Result<State> {
    let mut values = BTreeMap::new();
    for (held, shard) in trainer.runner.model.held().iter().zip(trainer.optimizer.shard_states()?) {
        let placement = held.member.parameter.placement();
        let rows = placement.rows.iter().cloned().flatten();
        let places =
            rows.flat_map(|row| placement.columns.clone().map(move |column| (row, column)));
        let buffers = [&shard.master].into_iter().chain(&shard.moments);
        let bits = buffers.map(|it| it.read::<u32>()).collect::<Result<Vec<_>, _>>()?;
        for (index, (row, column)) in
            places.take(shard.range.end).skip(shard.range.start).enumerate()
        {
            let place = (held.tensor.name.clone(), row, column);
            values.insert(place, bits.iter().map(|it| it[index]).collect());
        }
    }
    let next_samples = corpus.next_step(&mut position, 40);
    Ok(State { values, updates: trainer.optimizer.updates(), next_samples })
}

/// On `layout`, loads the newest checkpoint or else takes two steps, and saves that as `step`.
fn pass_through(folder: &Path, layout: Layout, step: u64) -> Result<State> {
    let sets = [
        format!("run.dir='{}'", folder.display()),
        format!("data.train='{}'", folder.join("tokens.bin").display()),
        format!("parallel.tensor={}", layout.tensor),
        format!("parallel.data={}", layout.data),
        format!("parallel.pipeline={}", layout.pipeline),
    ];
    let run = Run::parse(Path::new("run.toml"), RUN_FILE, &sets)?;
    let structure = Structure::new(run.model_config(&mut |_| {})?, 5, &run.parallel)?;
    let context = Context {
        tokenizer: None,
        vocabulary_size: 37,
        end_of_sequence: None,
        seed: 0,
        cache_dir: folder,
        rules: crate::data::Rules::CURRENT,
    };
    let corpus = Corpus::open(&run.data, context, &mut |_| {})?;
    let rank = |mesh: &Mesh| {
        let device = Device::cpu_with_threads(1)?;
        let runner = Runner::new(&run, &structure, &device, mesh)?;
        let checkpoint = newest(&Store::of(folder), mesh.world(), &|it| panic!("{it}"))?.checkpoint;
        checkpoint.as_ref().map_or_else(|| runner.model.draw(0), |it| runner.model.load(it))?;
        let (mut trainer, mut position) = (Trainer::new(runner)?, Position::default());
        if let Some(checkpoint) = &checkpoint {
            position = checkpoint.restore(&mut trainer)?;
        }
        for step in (1..=2).filter(|_| checkpoint.is_none()) {
            let samples = corpus.next_step(&mut position, 6);
            trainer.step(step, &corpus.read(&samples[trainer.runner.share(6)])?)?;
        }
        let identity = Identity::of(&run, &structure.config, &corpus, &device)?;
        let mut saver = Saver::new(&trainer, identity, None, &|_| {})?;
        saver.save(step, &trainer, &position)?;
        saver.finish()?;
        state(&trainer, &corpus, position)
    };
    let mut ranks = Mesh::on_threads(layout, rank)?.into_iter();
    let mut all = ranks.next().unwrap();
    for State { values, updates, next_samples } in ranks {
        assert_eq!((updates, &next_samples), (all.updates, &all.next_samples));
        for (place, bits) in values {
            assert_eq!(*all.values.entry(place.clone()).or_insert(bits.clone()), bits, "{place:?}");
        }
    }
    assert_eq!(all.values.len(), structure.config.parameters());
    Ok(all)
}

#[test]
fn weights_moments_and_samples_are_identical_on_every_layout() {
    let folder = tempfile::tempdir().unwrap();
    let tokens: Vec<u8> = (0..150_u32).map(|index| (index * index % 37) as u8).collect();
    std::fs::write(folder.path().join("tokens.bin"), tokens).unwrap();
    let one = Layout::default();
    let split = one.tensor(2).pipeline(2);
    let saved = pass_through(folder.path(), split, 2).unwrap();
    assert!(saved.updates == 2 && saved.values.values().filter(|it| it[2] > 0).count() > 3000);
    let layouts = [one.data(3), split, one, one.tensor(3).data(5), split.data(3), one.tensor(6)];
    for (step, layout) in (3..).zip(layouts) {
        assert!(pass_through(folder.path(), layout, step).unwrap() == saved, "{layout}");
    }
}
