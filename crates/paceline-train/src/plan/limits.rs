//! How long a step may be. It is rehearsed whole before it is planned or run, and that takes time
//! and memory for each micro-batch in each layer.

use crate::Result;
use crate::model::Architecture;
use crate::run_file::Run;

const MOST_MICRO_BATCHES: usize = 1 << 17;
/// Micro-batches times layers. This bounds the stages too, of which there are at most two more.
const MOST_LAYER_PASSES: usize = 1 << 22;

/// The most micro-batches that a data rank may have in one step.
pub(super) fn most_micro_batches(model: &Architecture) -> usize {
    MOST_MICRO_BATCHES.min(MOST_LAYER_PASSES / model.layers.len().max(1))
}

/// Refuses a run whose step has too many micro-batches.
pub(crate) fn check_step(run: &Run, model: &Architecture) -> Result<()> {
    let samples = run.train.batch_size.div_ceil(run.parallel.data);
    check_micro_batches(run, model, samples.div_ceil(run.micro_batch_size()))
}

pub(super) fn check_micro_batches(run: &Run, model: &Architecture, count: usize) -> Result<()> {
    let (batch_size, most) = (run.train.batch_size, most_micro_batches(model));
    if count <= most {
        return Ok(());
    }
    let depth = match most {
        MOST_MICRO_BATCHES => String::new(),
        _ => format!(" for a model of {} layers", model.layers.len()),
    };
    Err(run.error_at(
        "train.batch_size",
        format!(
            "{batch_size} sequences give a rank {count} micro-batches in a step, and the \
             limit{depth} is {most}. It counts sequences, and not tokens; lower it, or raise \
             train.micro_batch_size or parallel.data"
        ),
    ))
}
