//! The buffers behind a parameter's weights.

use std::marker::PhantomData;
use std::ops::{Deref, Range};

use paceline_device::blocks::BLOCK;
use paceline_device::kernel::{Convert, DequantizeBlocks};
use paceline_device::transport::Collectives;
use paceline_device::{Buffer, Copying, Stored, compact};

use super::arrival::Arrival;
use super::{Placement, Residence};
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
    /// The type that layers compute in.
    pub dtype: DType,
    /// The elements of the whole working copy. Quantized weights count in words.
    pub len: usize,
    /// The same with the zeros that make the shards equal.
    pub padded_len: usize,
    /// The working copy with that padding, or only this rank's shard if the weights are sharded.
    /// Where FP8 products read no more than their own copy, it is `f32` and so the master weights.
    pub working: Stored,
    /// Unless the weights are frozen: this rank's shard in `f32`, or its compact codes. If the
    /// working copy is `f32`, it is a view of that.
    master: Option<Stored>,
    /// The ranks that hold the other shards.
    pub data: Option<Group>,
    /// The gathering of their parts of the working copy.
    pub arrival: Arrival,
    pub is_fp8: bool,
    /// The working copy in FP8, and the version that it was made from.
    fp8: Option<(Quantized, Option<u64>)>,
    pub residence: Residence,
    pub phase: Phase,
    pub version: Version,
}

/// When weights get their memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// As they are made, with the default residence.
    Immediate,
    /// Later, by [`Weights::settle`].
    Deferred,
    /// That has happened.
    Settled,
}

/// What one data-parallel rank updates of a parameter.
pub(crate) struct Shard {
    /// Its place among the parameter's elements. The last ranks' may be short or empty.
    pub range: Range<usize>,
    /// The master weights of that range, or their compact codes.
    pub master: Stored,
    /// The working copy of that range.
    pub working: Stored,
}

pub(super) fn convert(input: &Buffer, out: &Buffer) -> Result<()> {
    out.device().launch(Convert { input, out })
}

fn place(group: &Group) -> (usize, usize) {
    (group.rank(), group.size())
}

/// Where the cuts lie depends only on the length and on the number of ranks.
fn shard_len(len: usize, ranks: usize) -> usize {
    if ranks == 1 { len } else { len.div_ceil(ranks).next_multiple_of(SHARD_MULTIPLE) }
}

/// Room for a matrix in FP8. Backward transposes it as it needs it.
pub(super) fn fp8_room(device: &Device, shape: &[usize]) -> Result<Quantized> {
    let shape = [shape[0], elements(&shape[1..])];
    Quantized::empty(device, shape, DType::F8E4M3, Layouts { rows: true, columns: false })
}

impl Weights {
    /// Deferred weights have buffers of no elements.
    pub fn new(
        device: &Device,
        dtype: DType,
        shape: &[usize],
        (storage, phase): (Storage, Phase),
        fp8: bool,
    ) -> Result<Self> {
        let (len, is_fp8) = (elements(shape), fp8 && shape.len() == 2);
        let is_immediate = phase == Phase::Immediate;
        let room = |dtype| Stored::new(&device.0, false, dtype, if is_immediate { len } else { 0 });
        let spares_working = is_fp8 && is_immediate && storage == Storage::Trainable;
        let working = room(if spares_working { DType::F32 } else { dtype })?;
        let fp8 = (is_fp8 && is_immediate).then(|| fp8_room(device, shape)).transpose()?;
        let master = match storage {
            Storage::Trainable if working.dtype() == DType::F32 => Some(working.clone()),
            Storage::Trainable => Some(room(DType::F32)?),
            Storage::Frozen => None,
        };
        Ok(Self {
            dtype,
            len,
            padded_len: len,
            working,
            master,
            data: None,
            arrival: Arrival::default(),
            is_fp8,
            fp8: fp8.map(|room| (room, None)),
            residence: Residence::default(),
            phase,
            version: Version::default(),
        })
    }

    /// Gives deferred weights their memory, with any contents, already shared out over `data`.
    pub fn settle(
        &mut self,
        placement: &Placement,
        residence: Residence,
        data: &Group,
    ) -> Result<()> {
        let (device, trains) = (Device(self.working.device().clone()), self.master.is_some());
        let is_sound = self.phase == Phase::Deferred
            && (!residence.is_compact || trains && self.dtype == DType::BF16)
            && (residence.format.is_none() || !trains && placement.shape.len() == 2);
        if !is_sound {
            return Err(Error::invalid("parameter", format!("cannot be kept as {residence:?}")));
        }
        self.data = (data.size() > 1 && (trains || residence.is_sharded)).then(|| data.clone());
        self.residence =
            Residence { is_sharded: residence.is_sharded && self.data.is_some(), ..residence };
        self.phase = Phase::Settled;
        let (mut dtype, shape) = (self.dtype, placement.local_shape());
        if let Some(format) = residence.format {
            let row_words = format.row_words(self.source(placement).columns.len());
            (dtype, self.len) = (DType::I32, shape[0].saturating_mul(row_words));
        }
        let has_fp8_copy = self.is_fp8 && self.residence.keeps_fp8_copy();
        if has_fp8_copy && trains && self.data.is_none() && !residence.optimizer_on_host {
            dtype = DType::F32;
        }
        let ranks = self.data.as_ref().map_or(1, Group::size);
        let shard_len = shard_len(self.len, ranks);
        self.padded_len = shard_len.saturating_mul(ranks);

        let kept = if self.residence.is_sharded { shard_len } else { self.padded_len };
        self.working = Stored::new(&device.0, residence.weights_on_host, dtype, kept)?;
        self.working.slice(self.held().len()..kept)?.clear()?;
        if has_fp8_copy {
            self.fp8 = Some((fp8_room(&device, &shape)?, None));
        }
        if trains {
            let own = self.range().len();
            let room = |dtype, len| Stored::new(&device.0, residence.optimizer_on_host, dtype, len);
            self.master = Some(match dtype {
                DType::F32 => self.own_working()?,
                _ if residence.is_compact => room(DType::I32, compact::words(own))?,
                _ => room(DType::F32, own)?,
            });
        }
        Ok(())
    }

    /// What the weights are made from: the `placement`, with any further columns of its blocks.
    pub fn source(&self, placement: &Placement) -> Placement {
        let Range { start, end } = placement.columns;
        let columns = match self.residence.format {
            Some(_) => start / BLOCK * BLOCK..end.next_multiple_of(BLOCK).min(placement.row_len()),
            None => start..end,
        };
        Placement { columns, ..placement.clone() }
    }

    pub fn storage(&self) -> Storage {
        if self.master.is_some() { Storage::Trainable } else { Storage::Frozen }
    }

    pub fn master(&self) -> Result<&Stored> {
        let reason =
            "one that was made with Storage::Frozen cannot train; make it trainable from the start";
        self.master.as_ref().ok_or_else(|| Error::invalid("parameter", reason))
    }

    /// Whether ops need more than [`Self::resident`] and [`Self::quantized`] give.
    pub fn needs_loading(&self) -> bool {
        let residence = self.residence;
        residence.moves_weights() || residence.format.is_some() || self.is_fp8 && self.fp8.is_none()
    }

    /// Whether the working copy is the master weights, or else `f32` anyway.
    pub fn works_in_f32(&self) -> bool {
        self.working.dtype() == DType::F32
    }

    /// The weights that kernels take, where they are kept ready for use.
    pub fn resident(&self) -> Result<Buffer> {
        self.in_own_type(self.resident_room()?)
    }

    /// A `working` copy in the type that layers compute in.
    fn in_own_type(&self, working: Buffer) -> Result<Buffer> {
        let len = working.len();
        Ok(Tensor::from_buffer(working, &[len]).converted(self.dtype)?.buffer)
    }

    /// The memory behind [`Self::resident`].
    pub fn resident_room(&self) -> Result<Buffer> {
        self.arrival.wait()?;
        let is_ready = !self.residence.is_sharded && self.residence.format.is_none();
        let working = self.working.on_device().filter(|_| is_ready);
        let absent = || Error::invalid("parameter", "its weights are elsewhere, and need a loader");
        working.ok_or_else(absent)?.slice(0..self.len)
    }

    pub fn quantized(&mut self, shape: &[usize]) -> Result<Quantized> {
        let (quantized, source) =
            self.fp8.clone().ok_or_else(|| Error::invalid("fp8", "the weights are not FP8"))?;
        if source != Some(self.version.get()) {
            quantized.refill(&Tensor::from_buffer(self.resident()?, shape))?;
            self.fp8 = Some((quantized.clone(), Some(self.version.get())));
        }
        Ok(quantized)
    }

    /// A buffer on the device for the whole working copy, into which this rank's part is coming.
    pub fn start_loading(&self) -> Result<(Buffer, Copying)> {
        self.arrival.wait()?;
        if let Some(whole) = self.working.on_device().filter(|_| !self.residence.is_sharded) {
            return Ok((whole.clone(), Copying::default()));
        }
        let whole = self.working.device().allocate(self.working.dtype(), self.padded_len)?;
        let own = self.sharers().map_or(Ok(whole.clone()), |data| data.own_part(&whole))?;
        Ok((whole, self.working.start_loading(&own)?))
    }

    /// The ranks that hold the rest of the working copy.
    pub fn sharers(&self) -> Option<&Group> {
        self.data.as_ref().filter(|_| self.residence.is_sharded)
    }

    /// The weights that kernels take, from the `whole` working copy on the device.
    pub fn decode(&self, whole: &Buffer, placement: &Placement) -> Result<Buffer> {
        let input = &whole.slice(0..self.len)?;
        let Some(format) = self.residence.format else { return self.in_own_type(input.clone()) };
        let shape = [placement.local_shape()[0], placement.columns.len()];
        let (out, first_column) = (
            whole.device().allocate(self.dtype, elements(&shape))?,
            placement.columns.start % BLOCK,
        );
        whole.device().launch(DequantizeBlocks {
            input,
            shape,
            first_column,
            format,
            out: &out,
        })?;
        Ok(out)
    }

    /// The same in line with the device's other work, wherever they are kept.
    pub fn fetch(&self, placement: &Placement) -> Result<Buffer> {
        let (whole, mut copying) = self.start_loading()?;
        copying.wait()?;
        self.sharers().map_or(Ok(()), |data| data.all_gather(std::slice::from_ref(&whole)))?;
        self.decode(&whole, placement)
    }

    /// This rank's elements, without padding.
    pub fn range(&self) -> Range<usize> {
        let (rank, ranks) = self.data.as_ref().map_or((0, 1), place);
        let shard_len = self.padded_len / ranks;
        (rank * shard_len).min(self.len)..((rank + 1) * shard_len).min(self.len)
    }

    /// The elements that this rank keeps of the working copy and of the gradient.
    pub fn held(&self) -> Range<usize> {
        if self.residence.is_sharded { self.range() } else { 0..self.len }
    }

    /// The [`Self::range`] of something of which this rank keeps the [`Self::held`] elements.
    pub fn own_part(&self, held: &Stored) -> Result<Stored> {
        let (range, first) = (self.range(), self.held().start);
        held.slice(range.start - first..range.end - first)
    }

    fn own_working(&self) -> Result<Stored> {
        self.own_part(&self.working)
    }

    pub fn shard(&self) -> Result<Shard> {
        self.arrival.wait()?;
        let range = self.range();
        let len = if self.residence.is_compact { compact::words(range.len()) } else { range.len() };
        Ok(Shard { master: self.master()?.slice(0..len)?, range, working: self.own_working()? })
    }

    /// A copy in `f32` of all the master weights, or else of the working copy.
    pub fn gathered(&self, placement: &Placement) -> Result<Buffer> {
        let floats = |len| self.working.device().allocate(DType::F32, len);
        if self.storage() == Storage::Frozen {
            let (input, all) =
                (self.fetch(placement)?, floats(elements(&placement.local_shape()))?);
            return convert(&input, &all).map(|()| all);
        }
        let Shard { range, master, working } = self.shard()?;
        if !self.residence.is_compact {
            return self.gather(&master.fetch()?);
        }
        let own = floats(range.len())?;
        own.write(&compact::unpack(&working.read()?, &master.read()?, 0))?;
        self.gather(&own)
    }

    /// All ranks' `shard`s joined, in `f32`.
    pub fn gather(&self, shard: &Buffer) -> Result<Buffer> {
        let all = shard.device().allocate(DType::F32, self.padded_len)?;
        convert(shard, &all.slice(self.range())?)?;
        if let Some(data) = &self.data {
            data.all_gather(std::slice::from_ref(&all))?;
        }
        all.slice(0..self.len)
    }

    /// Keeps only this rank's share of the master weights.
    pub fn shard_over(&mut self, placement: &Placement, data: &Group) -> Result<()> {
        if self.data.as_ref().map_or((0, 1), place) == place(data) {
            return Ok(());
        }
        if self.phase != Phase::Immediate {
            return Err(Error::invalid("parameter", "has been settled for other data ranks"));
        }
        let values =
            if self.data.is_some() { self.gathered(placement)? } else { self.master()?.fetch()? };
        let device = values.device();
        let shard_len = self.len.div_ceil(data.size()).next_multiple_of(SHARD_MULTIPLE);
        if shard_len * data.size() != self.padded_len || self.working.dtype() != self.dtype {
            self.padded_len = shard_len * data.size();
            self.working = Stored::new(device, false, self.dtype, self.padded_len)?;
            self.working.slice(self.len..self.padded_len)?.clear()?;
            convert(&values, &self.resident_room()?)?;
        }
        self.data = Some(data.clone());
        if self.dtype == DType::F32 {
            self.master = Some(self.own_working()?);
            return Ok(());
        }
        self.master = Some(Stored::new(device, false, DType::F32, shard_len)?);
        let Shard { range, master, .. } = self.shard()?;
        master.start_storing(&values.slice(range)?)?.wait()
    }
}
