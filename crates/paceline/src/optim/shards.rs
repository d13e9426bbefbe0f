//! The optimizer's own buffers, for checkpoints that each rank writes a part of.

use std::ops::Range;

use paceline_device::Stored;

use super::{LossScale, Member, Optimizer, State};
use crate::parameter::Shard;
use crate::{DType, Result};

/// What one rank updates of one parameter.
#[derive(Debug)]
pub struct ShardState {
    /// Its place among the elements that the rank holds.
    pub range: Range<usize>,
    /// The start of `range` that no earlier rank updates too. Over all ranks, these ranges hold
    /// each weight of the model once.
    pub owned: Range<usize>,
    /// What the parameter's update rule keeps.
    pub state_names: &'static [&'static str],
    /// The optimizer's own memory, and no copy.
    pub values: ShardValues,
    /// What the state takes of the arena, with the master weights unless they are the working copy.
    pub optimizer_bytes: usize,
    /// What the gradient's accumulators take of the arena.
    pub gradient_bytes: usize,
}

/// A shard's master weights and state, to be read. [`Shards::load_shard`] sets them.
#[derive(Debug)]
pub enum ShardValues {
    /// In `f32`.
    Floats {
        /// The master weights.
        master: Stored,
        /// The values for each of the state's names.
        state: Vec<Stored>,
    },
    /// In [compact](paceline_device::compact) form.
    Compact {
        /// The working weights.
        working: Stored,
        /// The words of their codes.
        codes: Stored,
    },
}

/// What a checkpoint reads from an [`Optimizer`], and gives back to one.
pub trait Shards {
    /// The state of each trainable parameter, in order.
    fn shard_states(&self) -> Result<Vec<ShardState>>;

    /// Overwrites this rank's shard of trainable parameter number `index`: its `weights`, and each of
    /// its `state`'s values, unless that is empty.
    fn load_shard(&self, index: usize, weights: &[f32], state: &[Vec<f32>]) -> Result<()>;

    /// Gives every data rank the weights that the others have loaded. All of them call it.
    fn share_weights(&self) -> Result<()>;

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
            let parameter = &member.parameter;
            let Shard { range, master, working } = parameter.shard()?;
            let apart = (parameter.dtype() != DType::F32).then_some(&master);
            let accumulators = parameter.handles().map(|it| Ok(it.gradient_room()?.device_bytes()));
            Ok(ShardState {
                optimizer_bytes: buffers.iter().chain(apart).map(Stored::device_bytes).sum(),
                gradient_bytes: accumulators.sum::<Result<_>>()?,
                owned: member.owned(&self.mesh)?,
                state_names: self.rules[member.group].state_names(),
                values: match parameter.residence().is_compact {
                    true => ShardValues::Compact { working, codes: master },
                    false => ShardValues::Floats { master, state: buffers.clone() },
                },
                range,
            })
        };
        self.members.iter().zip(&self.states).map(shard_state).collect()
    }

    fn load_shard(&self, index: usize, weights: &[f32], state: &[Vec<f32>]) -> Result<()> {
        let moments = state.first_chunk().map(|[first, second]| [&first[..], second]);
        self.members[index].parameter.load_shard(weights, moments)?;
        let mut pairs = self.states[index].buffers.iter().zip(state);
        pairs.try_for_each(|(buffer, values)| buffer.write(values))
    }

    fn share_weights(&self) -> Result<()> {
        self.reducer.gather_weights()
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
