//! The optimizer's state, for checkpoints.

use std::ops::Range;

use paceline_device::Buffer;

use super::{LossScale, Optimizer};
use crate::Result;

/// What one rank updates of one parameter. The buffers are the optimizer's own, and all `f32`.
#[derive(Debug)]
pub struct ShardState {
    /// Its place among the elements that the rank holds.
    pub range: Range<usize>,
    /// The master weights, to be read only: [`Parameter::load`](crate::Parameter::load) sets them
    /// together with the working copy.
    pub master: Buffer,
    /// Adam's two means, or SGD's velocity, or nothing.
    pub moments: Vec<Buffer>,
}

#[doc(hidden)]
impl Optimizer {
    /// The state of each member, in order.
    pub fn shard_states(&self) -> Result<Vec<ShardState>> {
        let states = self.members.iter().zip(&self.states).map(|(member, state)| {
            let (shard, moments) = (member.parameter.shard()?, state.moments.clone());
            Ok(ShardState { range: shard.range, master: shard.master, moments })
        });
        states.collect()
    }

    /// The size of all the gradients' accumulators.
    pub fn gradient_bytes(&self) -> Result<usize> {
        let parameters = self
            .members
            .iter()
            .flat_map(|member| member.twin().into_iter().chain([&member.parameter]));
        parameters.map(|parameter| Ok(parameter.gradient_room()?.bytes())).sum()
    }

    /// The steps that were not skipped, for a model whose parameters all train in every step.
    pub fn updates(&self) -> u64 {
        self.states.iter().map(|state| state.updates).max().unwrap_or(0)
    }

    /// The loss scale with its count of steps, if the loss is scaled.
    pub fn loss_scale_state(&self) -> Option<LossScale> {
        self.loss_scale
    }

    /// Carries on from an earlier optimizer's counters. The scale holds only if both have one.
    pub fn resume(&mut self, updates: u64, loss_scale: Option<LossScale>) {
        self.states.iter_mut().for_each(|state| state.updates = updates);
        self.loss_scale = self.loss_scale.map(|own| loss_scale.unwrap_or(own));
    }
}
