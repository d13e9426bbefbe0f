//! The figures of a step, from those of all ranks.

use std::time::{Instant, SystemTime};

use paceline_device::kernel::Documents;

use super::Rank;
use crate::Result;
use crate::data::{Batch, Position};
use crate::model::Structure;
use crate::ranks::floats_from_all;
use crate::record::{Rewards, StepMetrics};
use crate::trainer::validation::over_ranks;
use crate::trainer::{Runner, StepResult};

impl Rank<'_> {
    /// For a step that `began` then, and whose `batch` has brought the data to `position`. The next
    /// step begins now.
    pub(super) fn measure(
        &self,
        step: u64,
        (batch, position): (&Batch, &Position),
        result: StepResult,
        began: &mut Instant,
    ) -> Result<StepMetrics> {
        let Runner { run, structure, mesh, model, .. } = &self.trainer.runner;
        let StepResult {
            loss_sum,
            targets,
            pair_sums,
            routing,
            gradient_norm,
            loss_scale,
            skipped,
            ..
        } = result;
        let is_first_of_replica =
            [mesh.tensor(), mesh.context(), mesh.pipeline()].iter().all(|group| group.rank() == 0);
        let [own_tokens, own_flops] =
            if is_first_of_replica { work(structure, batch) } else { [0.0; 2] };
        let own = [loss_sum, own_tokens, own_flops, model.device().peak_bytes() as f64];
        let ranks = floats_from_all(mesh.world(), own)?;
        let pair_sums = over_ranks(mesh.world(), pair_sums, batch.step_pairs)?;
        let seconds = std::mem::replace(began, Instant::now()).elapsed().as_secs_f64();

        let tokens: f64 = ranks.iter().map(|[_, tokens, ..]| tokens).sum();
        // Release 0.1.0 stored no count, and had no padding.
        let uncounted = self.position.samples() * run.data.sequence_length as u64;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(StepMetrics {
            step,
            loss: ranks.iter().map(|[loss, ..]| loss).sum::<f64>() / targets.max(1) as f64,
            grad_norm: gradient_norm.into(),
            learning_rate: run.learning_rate(step),
            tokens_per_second: tokens / seconds,
            peak_bytes: ranks.iter().map(|&[.., bytes]| bytes as u64).collect(),
            loss_scale: loss_scale.map(f64::from),
            skipped,
            rewards: Rewards::of(pair_sums, batch.step_pairs),
            routing,
            time: now.as_millis() as f64 / 1e3,
            tokens_seen: self.position.tokens_seen.unwrap_or(uncounted) + tokens as u64,
            epoch: position.samples() as f64 / self.corpus.epoch_samples() as f64,
            seconds,
            flops: ranks.iter().map(|[_, _, flops, _]| flops).sum(),
        })
    }
}

/// The batch's tokens without its padding, and the model's operations on them.
fn work(structure: &Structure, batch: &Batch) -> [f64; 2] {
    let lengths = document_lengths(batch, structure.sequence_length);
    let targets = batch.targets.iter().filter(|&&target| target >= 0).count();
    [lengths.iter().sum::<usize>() as f64, structure.flops(&lengths, targets)]
}

/// A padding token has no target and is a whole document. It is left out.
fn document_lengths(batch: &Batch, sequence_length: usize) -> Vec<usize> {
    let Some(positions) = &batch.positions else {
        return batch.inputs.chunks(sequence_length).map(<[i32]>::len).collect();
    };
    let (mut lengths, mut end) = (Documents::lengths_of(positions), 0);
    lengths.retain(|&length| {
        end += length;
        length > 1 || batch.targets[end - 1] >= 0
    });
    lengths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documents_are_counted_without_the_padding() {
        let (inputs, targets) = (vec![7; 8], vec![-1, 7, -1, 7, -1, 7, -1, -1]);
        let whole = Batch { inputs, targets, ..Batch::default() };
        assert_eq!(document_lengths(&whole, 4), [4, 4]);
        let packed = Batch { positions: Some(vec![0, 1, 2, 0, 0, 1, 0, 0]), ..whole };
        assert_eq!(document_lengths(&packed, 4), [3, 1, 2]);
    }
}
