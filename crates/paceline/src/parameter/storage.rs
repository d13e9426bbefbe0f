//! The buffers behind a parameter's weights.

use std::marker::PhantomData;
use std::ops::{Deref, Range};

use half::{bf16, f16};
use paceline_device::Buffer;
use paceline_device::kernel::{Convert, Fill};
use paceline_device::transport::Collectives;

use crate::tensor::tape::Version;
use crate::tensor::{Layouts, Quantized, elements};
use crate::{DType, Device, Error, Group, Result, Tensor};

/// Each data-parallel shard starts at a multiple of this many elements, for vector loads.
const SHARD_MULTIPLE: usize = 8;

/// What a parameter keeps in memory. It is fixed when the parameter is made; see
/// [`Init::storage`](crate::nn::Init::storage).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// Master weights in `f32` beside the working copy that layers compute with. An optimizer adds
    /// an `f32` gradient and its state.
    #[default]
    Trainable,
    /// The working copy alone, for weights that are only evaluated or stay frozen for good.
    /// Gradients still flow through their layers.
    Frozen,
}

/// Weights that an op holds while it launches the kernels that read them. Ops reach weights in no
/// other way, and keep nothing of them past this guard: it marks when they must be on the device.
pub(crate) struct Hold<'a, T>(T, PhantomData<&'a T>);

impl<T> Hold<'_, T> {
    pub(super) fn new(weights: T) -> Self {
        Self(weights, PhantomData)
    }
}

impl<T> Deref for Hold<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

pub(super) struct Weights {
    len: usize,
    /// Padded with zeros to equal shards.
    working: Buffer,
    /// This rank's shard in `f32`, unless the weights are frozen. If the working copy is `f32`, it
    /// is a view of that.
    master: Option<Buffer>,
    /// The ranks that hold the other shards.
    data: Option<Group>,
    /// The working copy in FP8, and the version that it was made from.
    fp8: Option<(Quantized, Option<u64>)>,
    pub version: Version,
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

pub(super) fn convert(input: &Buffer, out: &Buffer) -> Result<()> {
    out.device().launch(Convert { input, out })
}

fn place(group: &Group) -> (usize, usize) {
    (group.rank(), group.size())
}

impl Weights {
    pub fn new(
        device: &Device,
        dtype: DType,
        shape: &[usize],
        storage: Storage,
        fp8: bool,
    ) -> Result<Self> {
        let len = elements(shape);
        let working = device.0.allocate(dtype, len)?;
        let both = Layouts { rows: true, columns: true };
        let fp8 = match shape {
            &[rows, columns] if fp8 => {
                Some((Quantized::empty(device, [rows, columns], DType::F8E4M3, both)?, None))
            }
            _ => None,
        };
        let master = match storage {
            Storage::Trainable if dtype == DType::F32 => Some(working.clone()),
            Storage::Trainable => Some(device.0.allocate(DType::F32, len)?),
            Storage::Frozen => None,
        };
        Ok(Self { len, working, master, data: None, fp8, version: Version::default() })
    }

    pub fn is_fp8(&self) -> bool {
        self.fp8.is_some()
    }

    pub fn storage(&self) -> Storage {
        if self.master.is_some() { Storage::Trainable } else { Storage::Frozen }
    }

    pub fn master(&self) -> Result<&Buffer> {
        let reason =
            "one that was made with Storage::Frozen cannot train; make it trainable from the start";
        self.master.as_ref().ok_or_else(|| Error::invalid("parameter", reason))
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
        if *source != Some(self.version.get()) {
            quantized.refill(&working)?;
            *source = Some(self.version.get());
        }
        Ok(quantized.clone())
    }

    /// This rank's elements, without padding.
    fn range(&self) -> Range<usize> {
        let (rank, ranks) = self.data.as_ref().map_or((0, 1), place);
        let shard_len = self.padded_len() / ranks;
        (rank * shard_len).min(self.len)..((rank + 1) * shard_len).min(self.len)
    }

    pub fn shard(&self) -> Result<Shard> {
        let range = self.range();
        Ok(Shard {
            master: self.master()?.slice(0..range.len())?,
            range,
            working: self.working.clone(),
        })
    }

    /// A copy of all the master weights, or else of the working copy.
    pub fn gathered(&self) -> Result<Buffer> {
        match self.storage() {
            Storage::Trainable => self.gather(&self.shard()?.master),
            Storage::Frozen => self.gather(&self.working),
        }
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
        self.version.advance();
        if self.storage() == Storage::Trainable {
            let Shard { range, master, .. } = self.shard()?;
            convert(&values.slice(range)?, &master)?;
        }
        convert(values, &self.working()?)
    }

    /// Overwrites all the weights from the host. Frozen ones are rounded there, so that the device
    /// never holds them in `f32`.
    pub fn load(&mut self, values: &[f32]) -> Result<()> {
        let round: fn(&f32) -> u16 = match (self.storage(), self.working.dtype()) {
            (Storage::Frozen, DType::BF16) => |&value| bf16::from_f32(value).to_bits(),
            (Storage::Frozen, DType::F16) => |&value| f16::from_f32(value).to_bits(),
            _ => return self.rewrite(|master| master.write(values)),
        };
        self.version.advance();
        self.working.write(&values.iter().map(round).collect::<Vec<_>>())
    }

    /// Overwrites all the weights with what `write` puts into an `f32` buffer.
    pub fn rewrite(&mut self, write: impl FnOnce(&Buffer) -> Result<()>) -> Result<()> {
        self.version.advance();
        if self.working.dtype() == DType::F32 {
            write(&self.working()?)
        } else if let (Some(master), None) = (&self.master, &self.data) {
            write(master)?;
            convert(master, &self.working)
        } else {
            let values = self.working.device().allocate(DType::F32, self.len)?;
            write(&values)?;
            self.assign(&values)
        }
    }

    /// Where the cuts lie depends only on the length and on the number of ranks.
    pub fn shard_over(&mut self, data: &Group) -> Result<()> {
        if self.data.as_ref().map_or((0, 1), place) == place(data) {
            return Ok(());
        }
        let values = if self.data.is_some() { self.gathered()? } else { self.master()?.clone() };
        let (device, dtype) = (values.device(), self.working.dtype());
        let shard_len = self.len.div_ceil(data.size()).next_multiple_of(SHARD_MULTIPLE);
        if shard_len * data.size() != self.padded_len() {
            self.working = device.allocate(dtype, shard_len * data.size())?;
            device.launch(Fill { out: &self.working.skip(self.len)?, value: 0.0 })?;
            convert(&values, &self.working()?)?;
        }
        self.data = Some(data.clone());
        if dtype == DType::F32 {
            self.master = Some(data.own_part(&self.working)?);
            return Ok(());
        }
        self.master = Some(device.allocate(DType::F32, shard_len)?);
        let Shard { range, master, .. } = self.shard()?;
        convert(&values.slice(range)?, &master)
    }
}
