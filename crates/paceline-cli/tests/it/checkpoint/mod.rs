//! Runs that stop, die or lose files, and carry on to the bits of one that did not.

mod adapters;
mod changes;
mod damage;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod disk;
mod exact;
mod experts;
mod export;
mod failures;
mod fine_tuning;
mod folder;
mod interruptions;
mod memory;
mod skips;
mod steering;
mod tower;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::ranks::{Running, wait_until};
use crate::sandbox::Sandbox;

/// GPT-2 has three dropouts and a tied head. An epoch of 22 samples ends inside a step, and the
/// warm-up and the decay each span one of the tests' stops.
const RUN_FILE: &str = r#"
[run]
device = "cpu"
threads = 1
deterministic = true

[model.config]
model_type = "gpt2"
vocab_size = 257
n_embd = 16
n_layer = 2
n_head = 2
n_positions = 16
initializer_range = 0.3

[data]
train = "text.txt"
validation = "text.txt"
tokenizer = "bytes"
sequence_length = 16

[train]
steps = 15
batch_size = 4
micro_batch_size = 2
validate_every = 5
validation_samples = 4

[optimizer]
learning_rate = 0.01
warmup_steps = 7
"#;

/// A sandbox with `run.toml` and its text.
fn project() -> Sandbox {
    furnished(Sandbox::new())
}

fn furnished(sandbox: Sandbox) -> Sandbox {
    let text: String = (0..40).map(|number| format!("{number:3} {:4} ", number * number)).collect();
    fs::write(sandbox.path("text.txt"), text).unwrap();
    fs::write(sandbox.path("run.toml"), RUN_FILE).unwrap();
    sandbox
}

/// A project whose run starts from a copy of the fixture `model`.
fn project_with(model: &str) -> Sandbox {
    let (sandbox, fixtures) = (project(), Path::new("../paceline-train/tests/fixtures/models"));
    copy(&fixtures.join(model), &sandbox.path("base"));
    for name in ["run.toml", "tokens.bin"] {
        fs::copy(fixtures.join(name), sandbox.path(name)).unwrap();
    }
    sandbox
}

/// What its runs need.
const FROM: &str = "model.from=base data.train=tokens.bin";

/// The arguments that train into `dir`. Each of `words` is a flag, or else a `--set`.
fn train(dir: &str, words: &str) -> String {
    let argument =
        |word: &str| format!(" {}{word}", if word.starts_with("--") { "" } else { "--set=" });
    let arguments: String = words.split_whitespace().map(argument).collect();
    format!("train run.toml --set=run.dir={dir}{arguments}")
}

/// Every file under `folder`, by its path from there.
fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            all.extend(files(&entry.path()).into_iter().map(|(it, bytes)| (name.join(it), bytes)));
        } else {
            all.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    all
}

fn copy(from: &Path, to: &Path) {
    for (name, bytes) in files(from) {
        fs::create_dir_all(to.join(&name).parent().unwrap()).unwrap();
        fs::write(to.join(name), bytes).unwrap();
    }
}

impl Sandbox {
    fn checkpoint(&self, dir: &str, step: u64) -> PathBuf {
        self.path(format!("{dir}/checkpoints/step-{step:08}"))
    }

    /// The steps that have a checkpoint, in order.
    fn saved_steps(&self, dir: &str) -> Vec<u64> {
        let entries = fs::read_dir(self.path(dir).join("checkpoints")).into_iter().flatten();
        let step =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok();
        let mut steps: Vec<u64> = entries.flatten().filter_map(step).collect();
        steps.sort_unstable();
        steps
    }

    fn manifest(&self, dir: &str, step: u64) -> Value {
        let bytes = fs::read(self.checkpoint(dir, step).join("manifest.json")).unwrap();
        serde_json::from_slice(&bytes).unwrap()
    }

    /// The whole lines of `metrics.jsonl`, without the keys that depend on the clock.
    fn record(&self, dir: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(dir).join("metrics.jsonl")).unwrap_or_default();
        let parse = |line: &str| {
            let mut line: serde_json::Map<_, _> = serde_json::from_str(line).unwrap();
            line.remove("tokens_per_second");
            line.remove("time");
            Value::Object(line)
        };
        text.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(parse).collect()
    }

    /// The two finished runs must have the same metrics, model and last checkpoint, bit for bit.
    #[track_caller]
    fn assert_same_run(&self, dir: &str, expected: &str) {
        assert_eq!(self.record(dir), self.record(expected), "{dir}");
        let last = self.saved_steps(expected).pop().unwrap();
        let results = |dir| [self.path(dir).join("model"), self.checkpoint(dir, last)];
        for (found, expected) in results(dir).iter().zip(results(expected)) {
            assert!(files(found) == files(&expected), "{} differs", found.display());
        }
    }

    /// The losses of `dir` must be those of `expected` but for rounding, as on another layout.
    #[track_caller]
    fn assert_close_run(&self, dir: &str, expected: &str) {
        let (found, expected) = (self.record(dir), self.record(expected));
        assert_eq!(found.len(), expected.len());
        for (found, expected) in found.iter().zip(expected) {
            let key = if expected["loss"].is_f64() { "loss" } else { "validation_loss" };
            let error = found[key].as_f64().unwrap() - expected[key].as_f64().unwrap();
            assert!(error.abs() < 2e-5, "{dir}: {found} is not {expected}");
        }
    }

    fn start(&self, arguments: &str) -> Running {
        Running::start(self.command(arguments), self.path("log"))
    }

    fn wait_for_step(&self, dir: &str, step: u64) {
        let is_there =
            || self.record(dir).last().is_some_and(|it| it["step"].as_u64() >= Some(step));
        wait_until(&format!("step {step}"), is_there);
    }
}
