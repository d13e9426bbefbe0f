//! The optimizer's own buffers, for checkpoints that each rank writes a part of.

use std::ops::Range;

use paceline_device::Buffer;

use super::{LossScale, Member, Optimizer, State};
use crate::{DType, Result};

/// What one rank updates of one parameter. The buffers are the optimizer's own, and all `f32`.
#[derive(Debug)]
pub struct ShardState {
    /// Its place among the elements that the rank holds.
    pub range: Range<usize>,
    /// The start of `range` that no earlier rank updates too. Over all ranks, these ranges hold
    /// each weight of the model once.
    pub owned: Range<usize>,
    /// The master weights, to be read only: [`Parameter::load`](crate::Parameter::load) sets them
    /// together with the working copy.
    pub master: Buffer,
    /// What the parameter's update rule keeps, by name.
    pub state: Vec<(&'static str, Buffer)>,
    /// The size of `state`, and of `master` unless that is a view of the working copy.
    pub optimizer_bytes: usize,
    /// The size of the gradient's accumulators.
    pub gradient_bytes: usize,
}

/// What a checkpoint reads from an [`Optimizer`], and gives back to one.
pub trait Shards {
    /// The state of each trainable parameter, in order.
    fn shard_states(&self) -> Result<Vec<ShardState>>;

    /// The steps that were not skipped, for a model whose parameters all train in every step.
    fn updates(&self) -> u64;

    /// The loss scale with its count of steps, if the loss is scaled.
    fn loss_scale_state(&self) -> Option<LossScale>;

    /// Carries on from an earlier optimizer's counters. The scale holds only if both have one.
    fn resume(&mut self, updates: u64, loss_scale: Option<LossScale>);
}

impl Shards for Optimizer {
    fn shard_states(&self) -> Result<Vec<ShardState>> {
        let shard_state = |(member, State { buffers, .. }): (&Member, &State)| {
            let (parameter, shard) = (&member.parameter, member.parameter.shard()?);
            let names = self.rules[member.group].state_names().iter().copied();
            let master = (parameter.dtype() != DType::F32).then_some(&shard.master);
            let accumulators = parameter.handles().map(|it| Ok(it.gradient_room()?.bytes()));
            Ok(ShardState {
                optimizer_bytes: buffers.iter().chain(master).map(Buffer::bytes).sum(),
                gradient_bytes: accumulators.sum::<Result<_>>()?,
                owned: member.owned(&self.mesh)?,
                state: names.zip(buffers.iter().cloned()).collect(),
                range: shard.range,
                master: shard.master,
            })
        };
        self.members.iter().zip(&self.states).map(shard_state).collect()
    }

    fn updates(&self) -> u64 {
        self.states.iter().map(|state| state.updates).max().unwrap_or(0)
    }

    fn loss_scale_state(&self) -> Option<LossScale> {
        self.loss_scale
    }

    fn resume(&mut self, updates: u64, loss_scale: Option<LossScale>) {
        self.states.iter_mut().for_each(|state| state.updates = updates);
        self.loss_scale = self.loss_scale.map(|own| loss_scale.unwrap_or(own));
    }
}
