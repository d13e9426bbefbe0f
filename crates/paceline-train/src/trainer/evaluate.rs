//! The loss on the validation data.

use serde::Serialize;

use super::memory::{self, Task};
use super::setup::{self, Data, Shared, gather, speaking};
use super::{Event, Report, Runner};
use crate::checkpoint::{self, Store};
use crate::data::{Batch, Corpus};
use crate::run_file::Run;
use crate::{Result, launch};

/// A model's loss on the validation data.
#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// The mean over all tokens.
    pub loss: f64,
    /// Its exponential.
    pub perplexity: f64,
    /// How many tokens were predicted.
    pub tokens: u64,
    /// Each source's name and loss.
    #[serde(skip)]
    pub sources: Vec<(String, f64)>,
}

/// Evaluates the run's newest checkpoint, or else the model that it starts from, on the run's
/// layout. Only the first rank's process gets the result.
pub fn evaluate(run: &Run, report: Report<'_>) -> Result<Option<Evaluation>> {
    if run.data.validation.is_empty() {
        return Err(run.error_at(
            "data.validation",
            "there is nothing to evaluate on; name the held-out data",
        ));
    }
    let structure = setup::structure(run, speaking(launch::is_first_process(), report))?;
    let (data, weights) = (Shared::default(), Shared::default());
    let evaluation = launch::run(run, &|line| report(Event::Note(line)), |device, mesh| {
        let report = speaking(mesh.world().rank() == 0, report);
        memory::check(run, &structure, Task::Evaluate, device, mesh)?;
        let data = data.get(|| Data::open(run, &structure, Task::Evaluate, report))?;
        let runner = Runner::new(run, &structure, device, mesh)?;
        let note = &|line: &str| report(Event::Note(line));
        match checkpoint::newest(&Store::of(&run.run.dir), mesh.world(), note)?.checkpoint {
            Some(checkpoint) => {
                checkpoint.check_shape(&structure.config)?;
                note(&format!("Evaluating {}.", checkpoint.folder().display()));
                runner.model.load(&checkpoint)?;
            }
            None => setup::start_weights(run, &runner.model, &weights, report)?,
        }
        validate(&runner, &data.corpus, &mut |batch| batch.map(Some))
    });
    evaluation.map(Option::flatten)
}

/// Takes the validation samples in batches no larger than a training step's, so that it needs no
/// more memory than one. Each batch that was read, or the failure to read it, passes through
/// `proceed`, and if that gives `None`, so does the validation.
pub(super) fn validate(
    runner: &Runner<'_>,
    corpus: &Corpus,
    proceed: &mut dyn FnMut(Result<Batch>) -> Result<Option<Batch>>,
) -> Result<Option<Evaluation>> {
    let (train, length) = (&runner.run.train, runner.structure.sequence_length as u64);
    let (mut total, mut tokens, mut sources) = (0.0, 0, Vec::new());
    for set in corpus.validation(usize::try_from(train.validation_samples).unwrap_or(usize::MAX)) {
        let mut sum = 0.0;
        for samples in set.samples.chunks(train.batch_size) {
            let read = corpus.read(&samples[runner.share(samples.len())]);
            let Some(batch) = proceed(read)? else { return Ok(None) };
            let own = runner.evaluate(&batch)?;
            sum += gather(runner.mesh, [own])?.iter().map(|[loss]| loss).sum::<f64>();
        }
        let count = set.samples.len() as u64 * length;
        (total, tokens) = (total + sum, tokens + count);
        sources.push((set.name, sum / count as f64));
    }
    let loss = total / tokens as f64;
    Ok(Some(Evaluation { loss, perplexity: loss.exp(), tokens, sources }))
}
