//! The loss on the validation data.

use paceline::Group;

use super::Runner;
use crate::Result;
use crate::data::{Batch, Corpus, ValidationSet};
use crate::pairs::PairSums;
use crate::ranks::floats_from_all;
use crate::record::Rewards;
use crate::run_file::Run;

/// A model's loss on the validation data.
#[derive(Clone, Debug)]
pub struct Evaluation {
    /// The mean over all targets, or for DPO over all pairs.
    pub loss: f64,
    /// The exponential of the targets' mean cross-entropy. For DPO, of the chosen completions'.
    pub perplexity: f64,
    /// How many tokens were predicted.
    pub tokens: u64,
    /// Each source's name and loss.
    pub sources: Vec<(String, f64)>,
    /// How many pairs there were.
    pub pairs: u64,
    /// For DPO.
    pub rewards: Option<Rewards>,
}

/// The samples that `run` validates on.
pub(super) fn validation_sets(run: &Run, corpus: &Corpus) -> Vec<ValidationSet> {
    corpus.validation(usize::try_from(run.train.validation_samples).unwrap_or(usize::MAX))
}

/// Takes the validation samples in batches no larger than a training step's, so that it needs no
/// more memory than one. Each batch that was read, or the failure to read it, passes through
/// `proceed`, and if that gives `None`, so does the validation.
pub(super) fn validate(
    runner: &Runner<'_>,
    corpus: &Corpus,
    proceed: &mut dyn FnMut(Result<Batch>) -> Result<Option<Batch>>,
) -> Result<Option<Evaluation>> {
    let (run, world) = (runner.run, runner.mesh.world());
    let (mut total, mut terms, mut sources) = (0.0, 0, Vec::new());
    let (mut tokens, mut pairs, mut pair_sums) = (0, 0, PairSums::default());
    for set in validation_sets(run, corpus) {
        let (mut sum, mut count) = (0.0, 0);
        for samples in set.samples.chunks(run.train.batch_size) {
            let read = corpus.read_share(samples, runner.share(samples.len()));
            let Some(batch) = proceed(read)? else { return Ok(None) };
            count += runner.terms(&batch);
            (tokens, pairs) = (tokens + batch.step_targets, pairs + batch.step_pairs);
            let (loss, own_sums) = runner.evaluate_pairs(&batch)?;
            sum += floats_from_all(world, [loss])?.iter().map(|[loss]| loss).sum::<f64>();
            pair_sums = pair_sums.plus(own_sums.to_array());
        }
        (total, terms) = (total + sum, terms + count);
        sources.push((set.name, sum / count as f64));
    }
    let (loss, pair_sums) = (total / terms as f64, over_ranks(world, pair_sums, pairs)?);
    let cross_entropy =
        if pairs > 0 { pair_sums.chosen_loss / pair_sums.chosen_targets } else { loss };
    let (perplexity, rewards) = (cross_entropy.exp(), Rewards::of(pair_sums, pairs));
    Ok(Some(Evaluation { loss, perplexity, tokens, sources, pairs, rewards }))
}

/// The total of each rank's `own` sums. They have so many `pairs` together.
pub(super) fn over_ranks(world: &Group, own: PairSums, pairs: u64) -> Result<PairSums> {
    let all = if pairs > 0 { floats_from_all(world, own.to_array())? } else { Vec::new() };
    Ok(all.into_iter().fold(PairSums::default(), PairSums::plus))
}
