//! The figures of a step, from those of all ranks.

use std::time::{Instant, SystemTime};

use super::Rank;
use crate::Result;
use crate::data::{Batch, Position};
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
        let Runner { run, mesh, model, .. } = &self.trainer.runner;
        let StepResult { loss_sum, targets, pair_sums, gradient_norm, loss_scale, skipped } =
            result;
        let is_first_of_replica = mesh.tensor().rank() == 0 && mesh.pipeline().rank() == 0;
        let own_tokens = if is_first_of_replica { unpadded_tokens(batch) } else { 0 };
        let own = [loss_sum, own_tokens as f64, model.device().peak_bytes() as f64];
        let ranks = floats_from_all(mesh.world(), own)?;
        let pair_sums = over_ranks(mesh.world(), pair_sums, batch.step_pairs)?;
        let seconds = std::mem::replace(began, Instant::now()).elapsed().as_secs_f64();

        let tokens: f64 = ranks.iter().map(|[_, tokens, _]| tokens).sum();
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
            time: now.as_millis() as f64 / 1e3,
            tokens_seen: self.position.tokens_seen.unwrap_or(uncounted) + tokens as u64,
            epoch: position.samples() as f64 / self.corpus.epoch_samples() as f64,
            seconds,
        })
    }
}

/// A padding token has no target, and is a whole document.
fn unpadded_tokens(batch: &Batch) -> usize {
    let Some(positions) = &batch.positions else { return batch.inputs.len() };
    let starts_document = |at: usize| positions.get(at).is_none_or(|&position| position == 0);
    let is_padding =
        |at: usize| batch.targets[at] < 0 && starts_document(at) && starts_document(at + 1);
    (0..positions.len()).filter(|&at| !is_padding(at)).count()
}
