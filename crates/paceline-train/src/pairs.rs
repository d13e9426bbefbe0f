//! What DPO needs beside a batch: its pairs' log-probabilities under the reference model, and the
//! sums from which its figures are made.

use std::collections::HashMap;
use std::hash::Hasher;

use twox_hash::XxHash64;

use crate::data::{Batch, Pair};
use crate::model::{PairScore, Preference};
use crate::{Error, Result};

/// A hash of a pair's tokens and targets. It is the same wherever the pair is packed.
pub fn key(batch: &Batch, pair: &Pair) -> u64 {
    let mut hasher = XxHash64::with_seed(0);
    for side in [&pair.chosen, &pair.rejected] {
        hasher.write(&(side.len() as u64).to_le_bytes());
        for ids in [&batch.inputs, &batch.targets] {
            hasher.write(bytemuck::cast_slice(&ids[side.clone()]));
        }
    }
    hasher.finish()
}

/// The reference model's log-probabilities of the chosen and the rejected completion, by [`key`].
pub type Reference = HashMap<u64, [f64; 2]>;

/// The pairs of `batch`, each with what `reference` has for it. Without one, that is zero.
pub(crate) fn preferences(batch: &Batch, reference: Option<&Reference>) -> Result<Vec<Preference>> {
    let preference = |pair: &Pair| {
        let found = reference.map_or(Some([0.0; 2]), |it| it.get(&key(batch, pair)).copied());
        let unknown = "the reference model has not scored a pair; run the command again";
        let reference = found.ok_or_else(|| Error::failure(unknown))?;
        Ok(Preference { tokens: [pair.chosen.clone(), pair.rejected.clone()], reference })
    };
    batch.pairs.iter().map(preference).collect()
}

/// Sums over some pairs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PairSums {
    /// Of the chosen completions' rewards.
    pub chosen_reward: f64,
    /// Of the rejected ones'.
    pub rejected_reward: f64,
    /// The pairs whose chosen completion has the higher reward.
    pub ranked_rightly: f64,
    /// The chosen completions' cross-entropy.
    pub chosen_loss: f64,
    /// Their targets.
    pub chosen_targets: f64,
}

impl PairSums {
    /// `scores` are those of the pairs of `batch`, or none.
    pub(crate) fn of(batch: &Batch, scores: &[PairScore]) -> Self {
        let mut sums = Self::default();
        for (pair, score) in batch.pairs.iter().zip(scores) {
            let targets = batch.targets[pair.chosen.clone()].iter().filter(|&&it| it >= 0);
            sums.chosen_reward += score.rewards[0];
            sums.rejected_reward += score.rewards[1];
            sums.ranked_rightly += f64::from(score.margin() > 0.0);
            sums.chosen_loss -= score.log_probabilities[0];
            sums.chosen_targets += targets.count() as f64;
        }
        sums
    }

    pub(crate) fn to_array(self) -> [f64; 5] {
        let Self { chosen_reward, rejected_reward, ranked_rightly, chosen_loss, chosen_targets } =
            self;
        [chosen_reward, rejected_reward, ranked_rightly, chosen_loss, chosen_targets]
    }

    /// Adds sums that came from [`Self::to_array`].
    pub(crate) fn plus(self, other: [f64; 5]) -> Self {
        let own = self.to_array();
        let [chosen_reward, rejected_reward, ranked_rightly, chosen_loss, chosen_targets] =
            std::array::from_fn(|at| own[at] + other[at]);
        Self { chosen_reward, rejected_reward, ranked_rightly, chosen_loss, chosen_targets }
    }
}
