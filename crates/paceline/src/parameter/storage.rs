//! The buffers behind a parameter.

use std::ops::Range;

use paceline_device::Buffer;
use paceline_device::kernel::{Convert, Fill};

use crate::tensor::{Layouts, Quantized, elements};
use crate::{DType, Device, Error, Group, Result, Tensor};

/// Each data-parallel shard starts at a multiple of this many elements, for vector loads.
const SHARD_MULTIPLE: usize = 8;

pub(super) struct Weights {
    len: usize,
    /// Padded with zeros to equal shards.
    working: Buffer,
    /// This rank's shard in `f32`. If the working copy is `f32`, a view of it.
    master: Buffer,
    /// The ranks that hold the other shards.
    data: Option<Group>,
    /// The working copy in FP8, and the version that it was made from.
    fp8: Option<(Quantized, Option<u64>)>,
    /// Counts the changes.
    pub version: u64,
}

/// What one data-parallel rank updates of a parameter.
pub(crate) struct Shard {
    /// Its place among the parameter's elements. The last ranks' may be short or empty.
    pub range: Range<usize>,
    /// The master weights of that range.
    pub master: Buffer,
    /// The whole working copy, with its padding.
    pub working: Buffer,
}

fn convert(input: &Buffer, out: &Buffer) -> Result<()> {
    out.device().launch(Convert { input, out })
}

impl Weights {
    pub fn new(device: &Device, dtype: DType, shape: &[usize], fp8: bool) -> Result<Self> {
        let len = elements(shape);
        let working = device.0.allocate(dtype, len)?;
        let both = Layouts { rows: true, columns: true };
        let fp8 = match shape {
            &[rows, columns] if fp8 => {
                Some((Quantized::empty(device, [rows, columns], DType::F8E4M3, both)?, None))
            }
            _ => None,
        };
        let master = if dtype == DType::F32 {
            working.clone()
        } else {
            device.0.allocate(DType::F32, len)?
        };
        Ok(Self { len, working, master, data: None, fp8, version: 0 })
    }

    pub fn is_fp8(&self) -> bool {
        self.fp8.is_some()
    }

    pub fn padded_len(&self) -> usize {
        self.working.len()
    }

    pub fn working(&self) -> Result<Buffer> {
        self.working.slice(0..self.len)
    }

    pub fn quantized(&mut self, shape: &[usize]) -> Result<Quantized> {
        let working = Tensor::from_buffer(self.working()?, shape);
        let (quantized, source) =
            self.fp8.as_mut().ok_or_else(|| Error::invalid("fp8", "the weights are not FP8"))?;
        if *source != Some(self.version) {
            quantized.refill(&working)?;
            *source = Some(self.version);
        }
        Ok(quantized.clone())
    }

    /// This rank's elements, without padding.
    fn range(&self) -> Range<usize> {
        let start = self.data.as_ref().map_or(0, Group::rank) * self.master.len();
        start.min(self.len)..(start + self.master.len()).min(self.len)
    }

    pub fn shard(&self) -> Result<Shard> {
        let range = self.range();
        Ok(Shard {
            master: self.master.slice(0..range.len())?,
            range,
            working: self.working.clone(),
        })
    }

    /// A copy of all the master weights.
    pub fn gathered(&self) -> Result<Buffer> {
        self.gather(&self.shard()?.master)
    }

    /// All ranks' `shard`s joined, in `f32`.
    pub fn gather(&self, shard: &Buffer) -> Result<Buffer> {
        let all = shard.device().allocate(DType::F32, self.padded_len())?;
        convert(shard, &all.slice(self.range())?)?;
        if let Some(data) = &self.data {
            data.all_gather(std::slice::from_ref(&all))?;
        }
        all.slice(0..self.len)
    }

    /// Overwrites all the weights.
    pub fn assign(&mut self, values: &Buffer) -> Result<()> {
        self.version += 1;
        let Shard { range, master, .. } = self.shard()?;
        convert(&values.slice(range)?, &master)?;
        convert(values, &self.working()?)
    }

    /// Overwrites all the weights with what `write` puts into an `f32` buffer.
    pub fn rewrite(&mut self, write: impl FnOnce(&Buffer) -> Result<()>) -> Result<()> {
        self.version += 1;
        if self.working.dtype() == DType::F32 {
            write(&self.working()?)
        } else if self.data.is_none() {
            write(&self.master)?;
            convert(&self.master, &self.working)
        } else {
            let values = self.master.device().allocate(DType::F32, self.len)?;
            write(&values)?;
            self.assign(&values)
        }
    }

    /// Where the cuts lie depends only on the length and on the number of ranks.
    pub fn shard_over(&mut self, data: &Group) -> Result<()> {
        let place = |group: &Group| (group.rank(), group.size());
        if self.data.as_ref().map_or((0, 1), place) == place(data) {
            return Ok(());
        }
        let values = if self.data.is_some() { self.gathered()? } else { self.master.clone() };
        let (device, dtype) = (values.device(), self.working.dtype());
        let shard_len = self.len.div_ceil(data.size()).next_multiple_of(SHARD_MULTIPLE);
        if shard_len * data.size() != self.padded_len() {
            self.working = device.allocate(dtype, shard_len * data.size())?;
            device.launch(Fill { out: &self.working.skip(self.len)?, value: 0.0 })?;
            convert(&values, &self.working()?)?;
        }
        self.data = Some(data.clone());
        if dtype == DType::F32 {
            self.master =
                self.working.slice(data.rank() * shard_len..(data.rank() + 1) * shard_len)?;
            return Ok(());
        }
        self.master = device.allocate(DType::F32, shard_len)?;
        let Shard { range, master, .. } = self.shard()?;
        convert(&values.slice(range)?, &master)
    }
}

/// An `f32` accumulator. Its memory stays when it is cleared.
#[derive(Default)]
pub(super) struct Gradient {
    buffer: Option<Buffer>,
    present: bool,
    pub sealed: bool,
}

impl Gradient {
    pub fn present(&self) -> Option<Buffer> {
        self.buffer.clone().filter(|_| self.present)
    }

    pub fn clear(&mut self) {
        self.present = false;
    }

    /// Its buffer, with zeros from `len` up to `padded`.
    pub fn room(&mut self, device: &Device, len: usize, padded: usize) -> Result<Buffer> {
        if let Some(buffer) = self.buffer.as_ref().filter(|buffer| buffer.len() == padded) {
            return Ok(buffer.clone());
        }
        let buffer = device.0.allocate(DType::F32, padded)?;
        if padded > len {
            device.0.launch(Fill { out: &buffer.skip(len)?, value: 0.0 })?;
        }
        if let Some(earlier) = self.present() {
            convert(&earlier.slice(0..len)?, &buffer.slice(0..len)?)?;
        }
        Ok(self.buffer.insert(buffer).clone())
    }

    pub fn contribute(&mut self, write: impl FnOnce(bool) -> Result<()>) -> Result<()> {
        if self.sealed {
            let reason = "backward adds to a gradient that is being summed over the data ranks; \
                          call reduce_after only in a step's last micro-batch";
            return Err(Error::invalid("optimizer", reason));
        }
        write(self.present)?;
        self.present = true;
        Ok(())
    }
}
