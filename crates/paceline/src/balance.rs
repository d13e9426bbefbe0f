//! What a layer of experts reports of its routing.

use paceline_device::Buffer;
use paceline_device::kernel::{Fill, Sum};

use crate::{DType, Device, Error, Result, Tensor};

/// Adds up the balancing loss of a layer of [`Experts`](crate::nn::Experts), and each expert's
/// tokens, over the passes whose context is [balancing](crate::Context::balancing) with it. It does
/// so on the device, so no pass waits. Clones share the sums.
///
/// A sequence's loss is `experts * sum over e of f[e] * p[e]`, where `f[e]` is the share of its tokens
/// that chose expert `e`, and `p[e]` the router's mean probability of it. Even routing gives `top_k`.
#[derive(Clone, Debug)]
pub struct Balance {
    /// The loss, and then each expert's tokens.
    sums: Buffer,
}

impl Balance {
    /// Sums of zero, for a layer of so many `experts` on `device`.
    pub fn new(device: &Device, experts: usize) -> Result<Self> {
        Ok(Self {
            sums: Tensor::filled(device, DType::F32, &[experts.saturating_add(1)], 0.0)?.buffer,
        })
    }

    /// The summed loss of this rank's sequences, and each expert's count of their tokens, since the
    /// last call. It waits for the device.
    pub fn take(&self) -> Result<(f32, Vec<u64>)> {
        let sums: Vec<f32> = self.sums.read()?;
        self.sums.device().launch(Fill { out: &self.sums, value: 0.0 })?;
        Ok((sums[0], sums[1..].iter().map(|&count| count as u64).collect()))
    }

    /// Adds each token's term of the loss, and the `[batch, experts]` of `loads`.
    pub(crate) fn add(&self, terms: &Tensor, loads: &Tensor) -> Result<()> {
        let ([batch, experts], own) = (loads.matrix(), self.sums.len() - 1);
        if experts != own {
            let reason = format!("has {experts} experts, and its Balance is for {own}");
            return Err(Error::invalid("experts", reason));
        }
        let add = |input: &Tensor, out: &Buffer, summed| {
            let shape = [1, summed, out.len()];
            input.launch(Sum { input: &input.buffer, out, shape, scale: 1.0, accumulate: true })
        };
        add(terms, &self.sums.slice(0..1)?, terms.len())?;
        add(loads, &self.sums.skip(1)?, batch)
    }
}
