//! What one layout saves is, element for element, what any other holds after loading it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use paceline::internal::Shards;
use paceline::{Device, Layout, Mesh};
use tempfile::TempDir;

use super::manifest::{self, Manifest, Seal};
use super::{Checkpoint, Contents, Identity, SavedModel, Saver, Store, newest};
use crate::Result;
use crate::data::{Context, Corpus, Position, SampleId};
use crate::hf::{Existing, Export, FloatType};
use crate::run_file::{CheckpointSettings, Run};
use crate::step::{Runner, Trainer};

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

/// A binary file, and two that lie deeper, of which one is named as a rank's file is.
fn tokenizer_files() -> Vec<(String, Vec<u8>)> {
    let files = [
        ("pieces.model", &b"\x00\xff\xfe"[..]),
        ("templates/old/rank-00000.safetensors", b""),
        ("templates/tools.jinja", b"{{ tools }}"),
    ];
    files.map(|(name, bytes)| (name.to_owned(), bytes.to_vec())).into()
}

fn folder_with_tokens() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let tokens: Vec<u8> = (0..150_u32).map(|index| (index * index % 37) as u8).collect();
    fs::write(folder.path().join("tokens.bin"), tokens).unwrap();
    folder
}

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
        let placement = held.parameter.placement();
        let rows = placement.rows.iter().cloned().flatten();
        let places =
            rows.flat_map(|row| placement.columns.clone().map(move |column| (row, column)));
        let paceline::internal::ShardValues::Floats { master, state } = &shard.values else {
            unreachable!("the run's state is not compact")
        };
        let buffers = [master].into_iter().chain(state);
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
    let config = &run.model_config(&mut |_| {})?;
    let structure = run.structure(config.architecture())?;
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
        runner.model.draw(step)?;
        let (mut trainer, mut position) = (Trainer::new(runner)?, Position::default());
        if let Some(checkpoint) = &checkpoint {
            position = checkpoint.restore(&mut trainer)?;
        }
        for step in (1..=2).filter(|_| checkpoint.is_none()) {
            let samples = corpus.next_step(&mut position, 6);
            trainer.step(step, &corpus.read_share(&samples, trainer.runner.share(6))?)?;
        }
        let rules = context.rules;
        let contents = Contents { config, tokenizer: None, corpus: &corpus, rules, commit: None };
        let identity = Identity::of(&run, contents, &device)?;
        let mut saver = Saver::new(&trainer, identity, tokenizer_files(), &|_| {})?;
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
    assert_eq!(all.values.len(), structure.parameters());
    Ok(all)
}

#[test]
fn weights_moments_and_samples_are_identical_on_every_layout() {
    let folder = folder_with_tokens();
    let one = Layout::default();
    let split = one.tensor(2).pipeline(2);
    let saved = pass_through(folder.path(), split, 2).unwrap();
    assert!(saved.updates == 2 && saved.values.values().filter(|it| it[2] > 0).count() > 3000);
    let layouts = [one.data(3), split, one, one.tensor(3).data(5), split.data(3), one.tensor(6)];
    for (step, layout) in (3..).zip(layouts) {
        assert!(pass_through(folder.path(), layout, step).unwrap() == saved, "{layout}");
    }
}

#[test]
fn any_tokenizer_files_are_carried_exported_and_removed_and_the_users_own_stay() {
    let folder = folder_with_tokens();
    let store = Store::of(folder.path());
    for step in 2..=4 {
        pass_through(folder.path(), Layout::default().data(2), step).unwrap();
    }
    let checkpoint = Checkpoint::open(&store.folder(4)).unwrap();
    assert_eq!(checkpoint.tokenizer_files().unwrap(), tokenizer_files());
    let target = Export::new(folder.path().join("out"), FloatType::F32, Existing::Refuse);
    let saved = SavedModel::open(folder.path().to_str().unwrap(), &mut |it| panic!("{it:?}"));
    saved.unwrap().export(&target, &mut |it| panic!("{it:?}")).unwrap();
    for (name, bytes) in tokenizer_files() {
        assert_eq!(fs::read(target.folder.join(name)).unwrap(), bytes);
    }

    fs::write(store.folder(2).join("templates/mine.jinja"), "mine").unwrap();
    store.prune(4, &CheckpointSettings { keep: 1, ..CheckpointSettings::default() }).unwrap();
    fs::rename(store.folder(4), store.partial(4)).unwrap();
    store.sweep().unwrap();
    let left = walkdir::WalkDir::new(store.root()).min_depth(1).into_iter();
    let left: Vec<_> = left.map(|entry| entry.unwrap().file_name().to_owned()).collect();
    assert_eq!(left, ["pruned-step-00000002", "templates", "mine.jinja"]);
}

#[test]
fn a_manifest_leads_neither_a_reader_nor_a_removal_out_of_its_folder() {
    let folder = folder_with_tokens();
    let (store, outside) = (Store::of(folder.path()), folder.path().join("tools.jinja"));
    fs::write(&outside, "mine").unwrap();
    for name in ["../../tools.jinja", "templates/../../../tools.jinja", outside.to_str().unwrap()] {
        pass_through(folder.path(), Layout::default(), 2).unwrap();
        let (mut manifest, _) = Manifest::read(&store.folder(2)).unwrap();
        manifest.files.insert(name.to_owned(), Seal::of(b"mine"));
        fs::write(store.folder(2).join(manifest::FILE), manifest.text()).unwrap();
        let error = Checkpoint::open(&store.folder(2)).err().unwrap().to_string();
        assert!(error.contains("not a file of its folder"), "{error}");
        fs::rename(store.folder(2), store.partial(2)).unwrap();
        store.sweep().unwrap();
        assert!(outside.exists() && !store.partial(2).exists());
    }

    pass_through(folder.path(), Layout::default(), 2).unwrap();
    fs::remove_dir_all(store.folder(2).join("templates")).unwrap();
    std::os::unix::fs::symlink(folder.path(), store.folder(2).join("templates")).unwrap();
    fs::rename(store.folder(2), store.partial(2)).unwrap();
    store.sweep().unwrap();
    assert!(outside.exists());
}
