//! What the trainer does with a parameter whose [`Residence`] it chooses.

use std::sync::atomic::Ordering;

use paceline_device::blocks::BlockFormat;
use paceline_device::random;

use super::{Parameter, Placement, Residence};
use crate::{DType, Mesh, Result};

/// The methods of a [`Parameter`] that are no part of the public interface.
pub trait Managed {
    /// What [`Parameter::load`] takes: the placement, and for quantized weights the rest of its blocks.
    fn source_placement(&self) -> Placement;

    /// Gives its memory to a parameter of a [deferred](crate::internal::deferred) `Init`. `mesh` is
    /// that of its optimizer.
    fn settle(&self, residence: Residence, mesh: &Mesh) -> Result<()>;

    /// About what the weights, the gradient and the optimizer's state would take on the device, over
    /// the data ranks of `mesh`. The update rule keeps `state_values` floats for each weight.
    fn device_bytes(&self, residence: Residence, mesh: &Mesh, state_values: usize) -> [usize; 3];

    /// Sets the stream from which a compact parameter's roundings in the next step are drawn. A tied
    /// head on a stage of its own [is the copy](Parameter::replicated_over) of the embedding, and
    /// rounds its gradient as it would beside that.
    fn round_with(&self, key: u64, is_copy: bool);
}

impl Managed for Parameter {
    fn source_placement(&self) -> Placement {
        self.shared.weights.lock().source(self.placement())
    }

    fn settle(&self, residence: Residence, mesh: &Mesh) -> Result<()> {
        let data = self.placement().replicas(mesh);
        self.shared.weights.lock().settle(self.placement(), residence, data)
    }

    fn device_bytes(&self, residence: Residence, mesh: &Mesh, state_values: usize) -> [usize; 3] {
        let (shape, dtype, len) = (self.shape(), self.dtype(), self.len());
        let ranks = self.placement().replicas(mesh).size();
        let sharers = if residence.is_sharded { ranks } else { 1 };
        let in_blocks = |format: BlockFormat| 4 * shape[0] * format.row_words(shape[1]);
        let has_copy =
            self.is_fp8() && Residence { weights_on_host: false, ..residence }.keeps_fp8_copy();
        let weights =
            residence.format.map_or(len * dtype.size(), in_blocks) + len * usize::from(has_copy);
        let (gradient, state) = match residence.is_compact {
            true => (2, 3),
            false => (4, 4 * (state_values + usize::from(dtype != DType::F32))),
        };
        [weights / sharers, self.handles().count() * gradient * len / sharers, state * len / ranks]
    }

    fn round_with(&self, key: u64, is_copy: bool) {
        self.shared.rounding_key.store(key, Ordering::Relaxed);
        for handle in self.handles() {
            let stream = 1 + u64::from(handle.is_twin || is_copy);
            handle.accumulator().rounding = (random::derive(key, stream), 0);
        }
    }
}
