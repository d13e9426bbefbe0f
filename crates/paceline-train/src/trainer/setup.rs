//! What the ranks of one process fetch and open together, before their first step.

use std::sync::{Arc, Mutex, PoisonError};

use super::{Event, Report};
use crate::Result;
use crate::data::{self, Corpus, Tokenizer};
use crate::hf::Weights;
use crate::model::{Model, Structure};
use crate::run_file::Run;

use super::memory::Task;

/// Reads the model's config, and cuts the model as the run file says. No weights are fetched.
pub(super) fn structure(run: &Run, report: Report<'_>) -> Result<Structure> {
    let config = run.model_config(&mut |download| report(Event::Download(download)))?;
    Structure::new(config, run.data.sequence_length, &run.parallel)
}

/// The data of a run.
pub(super) struct Data {
    pub tokenizer: Option<Tokenizer>,
    pub corpus: Corpus,
}

impl Data {
    pub fn open(run: &Run, structure: &Structure, task: Task, report: Report<'_>) -> Result<Self> {
        let tokenizer = run.tokenizer(&mut |download| report(Event::Download(download)))?;
        let context = data::Context {
            tokenizer: tokenizer.as_ref(),
            vocabulary_size: structure.config.vocabulary,
            end_of_sequence: structure.config.eos.first().copied(),
            seed: run.run.seed,
            cache_dir: &data::default_cache_dir(),
            rules: data::Rules::CURRENT,
        };
        let progress = &mut |progress: data::Progress<'_>| report(Event::Data(progress));
        let corpus = match task {
            Task::Train => Corpus::open(&run.data, context, progress),
            Task::Evaluate => Corpus::open_validation(&run.data, context, progress),
        }?;
        Ok(Self { tokenizer, corpus })
    }
}

/// Something that the first rank to want it makes for all ranks of the process.
pub(super) struct Shared<T>(Mutex<Option<Arc<T>>>);

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T> Shared<T> {
    pub fn get(&self, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut slot = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let value = slot.take().map_or_else(|| make().map(Arc::new), Ok)?;
        Ok(Arc::clone(slot.insert(value)))
    }
}

/// Gives `model` the weights of `model.from`, or fresh ones.
pub(super) fn start_weights(
    run: &Run,
    model: &Model,
    weights: &Shared<Option<Weights>>,
    report: Report<'_>,
) -> Result<()> {
    let open = || run.weights(model.config(), &mut |download| report(Event::Download(download)));
    match &*weights.get(open)? {
        Some(weights) => model.load(weights),
        None => model.draw(run.run.seed),
    }
}

/// `report` in the process that speaks for the run, and silence in the others.
pub(super) fn speaking<'a>(speaks: bool, report: Report<'a>) -> Report<'a> {
    if speaks { report } else { &|_| {} }
}

/// Every rank's `values`, in the order of the ranks.
pub(super) fn gather<const N: usize>(
    mesh: &paceline::Mesh,
    values: [f64; N],
) -> Result<Vec<[f64; N]>> {
    let messages = mesh.world().exchange(bytemuck::cast_slice(&values))?;
    let decode = |message: Vec<u8>| {
        let mut values = [0.0; N];
        values
            .iter_mut()
            .zip(message.as_chunks().0)
            .for_each(|(value, bytes)| *value = f64::from_ne_bytes(*bytes));
        values
    };
    Ok(messages.into_iter().map(decode).collect())
}
