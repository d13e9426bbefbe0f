//! The norm of the whole model's gradient, which stays on the devices.

use std::slice;

use paceline_device::Buffer;
use paceline_device::kernel::{Fill, SumSquares};
use paceline_device::transport::Reduction;

use super::{Member, Tie};
use crate::{DType, Device, Error, Group, Result, Tensor};

/// The ranks of a pipeline, as the norm sees them. One that trains nothing has no device to take
/// part in the sum with, so the others tell it the result.
pub(super) struct Stages {
    all: Group,
    /// The ranks that train something if this one does, and otherwise those that do not.
    alike: Group,
}

impl Stages {
    /// Every rank of `pipeline` calls it, with the same answers to which of them `trains`.
    pub fn new(pipeline: &Group, trains: impl Fn(usize) -> bool) -> Result<Self> {
        let alike = match (0..pipeline.size()).all(&trains) {
            true => pipeline.clone(),
            false => pipeline.split("optimizer", |rank| usize::from(trains(rank)))?,
        };
        Ok(Self { all: pipeline.clone(), alike })
    }

    /// The ranks that a rank with parameters sums the norm with.
    pub fn training(&self) -> &Group {
        &self.alike
    }

    /// The norm on every rank, given that of those which have computed it.
    pub fn share(&self, own: Option<f32>) -> Result<f32> {
        if let Some(norm) = own.filter(|_| self.alike.size() == self.all.size()) {
            return Ok(norm);
        }
        let norms = self.all.exchange(bytemuck::cast_slice(own.as_slice()))?.concat();
        let first = norms.first_chunk().copied().map(f32::from_ne_bytes);
        first.ok_or_else(|| Error::invalid("optimizer", "has no trainable parameters"))
    }
}

/// The squared norm, once on each device that has parameters.
pub(super) struct SquaredNorm(Vec<Tensor>);

impl SquaredNorm {
    /// Each parameter's sum has a slot of its own, in which all other pipeline ranks and devices put
    /// zero. Adding those is exact, so the total has the same bits however the model is cut.
    pub fn of(
        members: &[&Member],
        devices: &[Device],
        slots: usize,
        scale: f32,
        groups @ [tensor, ..]: [&Group; 3],
    ) -> Result<Self> {
        let mut all: Option<Tensor> = None;
        for device in devices {
            let sums = Tensor::empty(device, DType::F32, &[slots])?;
            device.0.launch(Fill { out: &sums.buffer, value: 0.0 })?;
            for member in members.iter().filter(|member| member.parameter.device() == device) {
                let out = &sums.buffer.slice(member.slot..member.slot + 1)?;
                let (input, share) = counted(member, tensor)?;
                device.0.launch(SumSquares { input: &input, scale: share * scale, out })?;
            }
            all = Some(match all {
                Some(all) => all.add(&sums.to_device(&all.device())?)?,
                None => sums,
            });
        }
        let Some(all) = all else { return Ok(Self(Vec::new())) };
        for group in groups {
            group.all_reduce(slice::from_ref(&all.buffer), Reduction::Sum)?;
        }
        let total = all.sum()?;
        devices.iter().map(|device| total.to_device(device)).collect::<Result<_>>().map(Self)
    }

    pub fn on(&self, device: &Device) -> &Buffer {
        &self.0.iter().find(|total| total.device() == *device).unwrap_or(&self.0[0]).buffer
    }

    /// The norm, on a rank that has parameters. It waits for the device.
    pub fn read(&self) -> Result<Option<f32>> {
        self.0.first().map(|total| Ok(total.item()?.sqrt())).transpose()
    }
}

/// The part of a gradient that this rank counts: what it updates, less what is a copy of weights
/// that another rank counts. It comes with a factor. That is 0 for a copy that this rank has
/// computed by itself, which thus adds nothing unless it is infinite or NaN.
fn counted(member: &Member, tensor: &Group) -> Result<(Buffer, f32)> {
    let (shard, placement) = (member.parameter.shard()?.range, member.parameter.placement());
    let end = match member.tie {
        Tie::Copy => 0,
        // A layer that was made without tensor parallelism is whole on every rank.
        _ if placement.ranks == 1 && tensor.rank() > 0 => 0,
        _ => placement.owned().end,
    };
    let gradient = member.parameter.gradient_room()?;
    if end == 0 && !member.is_incomplete() {
        return Ok((gradient.slice(shard)?, 0.0));
    }
    Ok((gradient.slice(shard.start..end.clamp(shard.start, shard.end))?, 1.0))
}
