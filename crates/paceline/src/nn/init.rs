//! Making parameters.

use std::ops::Range;

use paceline_device::random;
use paceline_schedule::StageMap;

use crate::ops::TensorSplit;
use crate::parameter::{Phase, Placement, Start, Storage};
use crate::{Axis, DType, Device, Error, Group, Parameter, Result};

/// Where and how layers make their parameters. They draw them as PyTorch's layers do.
///
/// A weight is a function of the seed, the [scope](Self::scope), the parameter's turn within the
/// scope and the weight's index in the whole parameter. It does not depend on how a model is split.
#[derive(Clone, Debug)]
pub struct Init {
    device: Device,
    dtype: DType,
    storage: Storage,
    phase: Phase,
    pub(super) fp8: bool,
    pub(super) split: Option<TensorSplit>,
    /// The ranks that share out the experts.
    pub(super) experts: Group,
    tied_across_stages: bool,
    draws: bool,
    pub(super) key: u64,
    turn: u64,
}

impl Init {
    /// For layers that compute in `f32` on `device`.
    pub fn new(device: &Device, seed: u64) -> Self {
        let key = random::derive_named(seed, "weights");
        Self {
            device: device.clone(),
            dtype: DType::F32,
            storage: Storage::default(),
            phase: Phase::Immediate,
            fp8: false,
            split: None,
            experts: Group::single(),
            tied_across_stages: false,
            draws: true,
            key,
            turn: 0,
        }
    }

    /// What the parameters keep in memory. By default they can train.
    #[must_use]
    pub fn storage(self, storage: Storage) -> Self {
        Self { storage, ..self }
    }

    /// Layers compute in `dtype`. By default their master weights are `f32`.
    #[must_use]
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// Linear layers run all three of their products in FP8: inputs and weights in E4M3, gradients
    /// in E5M2. What goes in and comes out keeps the type of [`Self::dtype`]. On a GPU without FP8,
    /// making such a layer is an error.
    #[must_use]
    pub fn fp8(self, fp8: bool) -> Self {
        Self { fp8, ..self }
    }

    /// Splits embeddings, attention, blocks, and column and row linear layers over the ranks of
    /// `tensor`. Every rank must then make the same calls with the same inputs.
    #[must_use]
    pub fn tensor_parallel(self, tensor: &Group) -> Self {
        self.split_over(tensor, false)
    }

    /// Like [`Self::tensor_parallel`], and between the split layers each rank works on its own
    /// share of the tokens; see [`Context::sequence_parallel`](crate::Context::sequence_parallel).
    ///
    /// The gradient of every parameter that is not split is then summed over the ranks. So make a
    /// layer that sees all tokens on every rank with another `Init`. Norms and linear layers refuse
    /// tokens of the other kind.
    #[must_use]
    pub fn sequence_parallel(self, tensor: &Group) -> Self {
        self.split_over(tensor, true)
    }

    /// Shares out the [`Experts`](super::Experts) of a layer over the ranks of `experts`, which is
    /// [`Mesh::experts`](crate::Mesh::experts). They must make the same calls, on inputs of one shape.
    #[must_use]
    pub fn expert_parallel(self, experts: &Group) -> Self {
        Self { experts: experts.clone(), ..self }
    }

    /// For parameters that both the first and the last of `stages` use, such as an embedding with
    /// a [tied head](super::Head::tied). The ranks of those two stages each make them, with the same
    /// [scope](Self::scope), and a [distributed](crate::Optimizer::distributed) optimizer sums
    /// their gradients. It changes nothing if one rank has both stages.
    #[must_use]
    pub fn tied_across(self, stages: StageMap) -> Self {
        let tied_across_stages = stages.rank_of(stages.first()) != stages.rank_of(stages.last());
        Self { tied_across_stages, ..self }
    }

    /// An `Init` whose weights depend on `name` and not on what was made before, so that a
    /// pipeline rank can make its own layers alone.
    #[must_use]
    pub fn scope(&self, name: &str) -> Self {
        Self { key: random::derive_named(self.key, name), turn: 0, ..self.clone() }
    }

    /// A parameter for a layer of your own.
    pub fn parameter(&mut self, shape: &[usize], start: Start) -> Result<Parameter> {
        self.make(self.whole(shape), start, false)
    }

    /// Draws no weights, and leaves any values in them, for a caller that is going to set them all.
    #[must_use]
    pub fn uninitialized(self) -> Self {
        Self { draws: false, ..self }
    }

    fn split_over(self, group: &Group, sequence: bool) -> Self {
        Self {
            split: (group.size() > 1).then(|| TensorSplit { group: group.clone(), sequence }),
            ..self
        }
    }

    pub(super) fn make(
        &mut self,
        placement: Placement,
        start: Start,
        fp8: bool,
    ) -> Result<Parameter> {
        self.make_for(self.place().1, placement, start, fp8)
    }

    /// A parameter on the device, in the type and for the ranks of `other`.
    pub(super) fn make_beside(
        &mut self,
        other: &Parameter,
        placement: Placement,
        start: Start,
    ) -> Result<Parameter> {
        (self.device, self.dtype) = (other.device().clone(), other.dtype());
        self.tied_across_stages = other.replicated_over().contains(&Axis::Pipeline);
        self.make_for(other.placement().ranks, placement, start, false)
    }

    fn make_for(
        &mut self,
        ranks: usize,
        placement: Placement,
        start: Start,
        fp8: bool,
    ) -> Result<Parameter> {
        let is_replicated = |&axis: &Axis| match axis {
            Axis::Tensor => placement.is_whole_over_tensor_ranks(),
            Axis::Data => true,
            // `Data` stands for it.
            Axis::Context => false,
            Axis::Pipeline => self.tied_across_stages,
        };
        let replicated_over = Axis::ALL.into_iter().filter(is_replicated).collect();
        let placement = Placement { ranks, replicated_over, ..placement };
        let storage = (self.storage, self.phase);
        let parameter = Parameter::empty(&self.device, self.dtype, placement, storage, fp8)?;
        if self.draws {
            parameter.draw(random::derive(self.key, self.turn), start, None)?;
        }
        self.turn += 1;
        Ok(parameter)
    }

    /// Makes layers that multiply in the type of their activations, whatever the others do.
    pub(super) fn without_fp8<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> T {
        let fp8 = std::mem::take(&mut self.fp8);
        let made = make(self);
        self.fp8 = fp8;
        made
    }

    /// `(rank, ranks)` of tensor parallelism.
    pub(super) fn place(&self) -> (usize, usize) {
        self.split.as_ref().map_or((0, 1), |split| (split.group.rank(), split.group.size()))
    }

    /// A parameter that each rank has all of, and applies to the tokens between the split layers.
    pub(super) fn whole(&self, shape: &[usize]) -> Placement {
        self.replicated(shape, self.split.as_ref().is_some_and(|split| split.sequence))
    }

    /// A parameter that each rank has all of. If `partial`, each sees only a part of its uses.
    pub(super) fn replicated(&self, shape: &[usize], partial: bool) -> Placement {
        let whole = Placement::whole(shape);
        Placement {
            partial: (partial && self.split.is_some()).then_some(0..whole.owned_rows),
            ..whole
        }
    }

    /// This rank's share of `count` things. The shares differ by at most one.
    pub(super) fn share(&self, op: &str, count: usize, things: &str) -> Result<Range<usize>> {
        let (rank, ranks) = self.place();
        if ranks > count.max(1) {
            return Err(Error::invalid(
                op,
                format!("{count} {things} are too few for tensor = {ranks}"),
            ));
        }
        let cut = |rank: usize| (count as u128 * rank as u128 / ranks as u128) as usize;
        Ok(cut(rank)..cut(rank + 1))
    }
}

/// An `init` that gives parameters no memory and no weights. Each must be
/// [settled](crate::internal::Managed::settle) before its first use.
pub fn deferred(init: Init) -> Init {
    Init { phase: Phase::Deferred, ..init.uninitialized() }
}
