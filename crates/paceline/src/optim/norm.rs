//! The norm of the whole model's gradient, which stays on the devices.

use std::slice;

use paceline_device::Buffer;
use paceline_device::kernel::{Fill, Sum, SumSquares};
use paceline_device::transport::Collectives;

use super::{Member, Optimizer};
use crate::{Axis, DType, Device, Error, Group, Mesh, Result, Tensor};

/// The ranks of a pipeline, as the norm sees them. One that trains nothing has no device to take
/// part in the sum with, so the others tell it the result.
pub(super) struct Stages {
    all: Group,
    /// The ranks that train something if this one does, and otherwise those that do not.
    alike: Group,
}

impl Stages {
    /// Every rank of `pipeline` calls it, and says whether it `trains` something.
    pub fn new(pipeline: &Group, trains: bool) -> Result<Self> {
        let answers = pipeline.exchange(&[trains.into()])?.concat();
        let alike = match answers.contains(&0) {
            false => pipeline.clone(),
            true => pipeline.split("optimizer", |rank| answers[rank].into())?,
        };
        Ok(Self { all: pipeline.clone(), alike })
    }

    /// The norm on every rank, given that of those which have computed it.
    pub fn share(&self, own: Option<f32>) -> Result<f32> {
        if let Some(norm) = own.filter(|_| self.alike.size() == self.all.size()) {
            return Ok(norm);
        }
        let norms = self.all.exchange(bytemuck::cast_slice(own.as_slice()))?.concat();
        match norms.first_chunk() {
            Some(&first) => Ok(f32::from_ne_bytes(first)),
            // A dry run hears only its own rank.
            None if self.all.size() > 1 => Ok(0.0),
            None => Err(Error::invalid("optimizer", "has no trainable parameters")),
        }
    }

    /// Whether the losses of the ranks that train nothing are finite. Such a rank passes its
    /// `own`, which it has to look at on the host.
    fn are_finite(&self, own: &[Tensor]) -> Result<bool> {
        if self.alike.size() == self.all.size() {
            return Ok(true);
        }
        let mut is_finite = true;
        for loss in own {
            is_finite &= loss.to_vec()?.iter().all(|value| value.is_finite());
        }
        Ok(!self.all.exchange(&[is_finite.into()])?.concat().contains(&0))
    }
}

/// The squared norm, once on each device that has parameters.
pub(super) struct SquaredNorm(Vec<Tensor>);

impl SquaredNorm {
    /// Each parameter's sum has a slot of its own, in which all other pipeline ranks and devices put
    /// zero. Adding those is exact, so the total has the same bits however the model is cut.
    pub fn of(
        optimizer: &Optimizer,
        members: &[&Member],
        losses: &[Tensor],
        scale: f32,
    ) -> Result<Self> {
        let Optimizer { devices, slots, mesh, stages, .. } = optimizer;
        let is_finite = stages.are_finite(if devices.is_empty() { losses } else { &[] })?;
        let mut all: Option<Tensor> = None;
        for device in devices {
            let sums = Tensor::empty(device, DType::F32, &[*slots])?;
            device.0.launch(Fill { out: &sums.buffer, value: 0.0 })?;
            for member in members.iter().filter(|member| member.parameter.device() == device) {
                let out = &sums.buffer.slice(member.slot..member.slot + 1)?;
                let (input, share) = counted(member, mesh)?;
                device.0.launch(SumSquares { input: &input, scale: share * scale, out })?;
            }
            all = Some(match all {
                Some(all) => all.add(&sums.to_device(&all.device())?)?,
                None => sums,
            });
        }
        let Some(all) = all else { return Ok(Self(Vec::new())) };
        if !is_finite {
            all.launch(Fill { out: &all.buffer, value: f32::NAN })?;
        }
        // Zero times a loss adds nothing, unless the loss is infinite or NaN.
        for loss in losses {
            let (loss, out) = (loss.to_device(&all.device())?, &all.buffer.slice(0..1)?);
            let shape = [1, loss.len(), 1];
            all.launch(Sum { input: &loss.buffer, out, shape, scale: 0.0, accumulate: true })?;
        }
        for axis in Axis::ALL {
            let group = if axis == Axis::Pipeline { &stages.alike } else { mesh.group(axis) };
            group.all_reduce(slice::from_ref(&all.buffer))?;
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

/// The part of a gradient that this rank adds to the norm, and a factor on it.
///
/// A copy that this rank has computed by itself is given whole with a factor of 0. It thus adds
/// nothing, unless it is infinite or NaN, which has to stop the step on all ranks.
fn counted(member: &Member, mesh: &Mesh) -> Result<(Buffer, f32)> {
    let gradient = member.parameter.own_gradient()?;
    if member.is_copy(mesh) && !member.is_incomplete() {
        return Ok((gradient.fetch()?, 0.0));
    }
    Ok((gradient.slice(0..member.owned(mesh)?.len())?.fetch()?, 1.0))
}
