//! Elements that are kept either on a device or in its host memory.

use std::ops::Range;

use bytemuck::Pod;

use super::host::{Copying, HostBuffer};
use crate::kernel::{Convert, Fill};
use crate::{Buffer, DType, Device, Direction, Result};

/// Host memory is cleared from zeros of this many elements on the device.
const ZEROS: usize = 1 << 22;

/// Where elements are at home. Kernels reach those on the host by way of a [`Loan`].
#[derive(Clone, Debug)]
pub enum Stored {
    /// In the arena.
    Device(Buffer),
    /// In pinned host memory.
    Host(HostBuffer),
}

/// [`Stored`] elements on the device: themselves, or a copy that may still be on its way.
pub struct Loan {
    home: Stored,
    buffer: Buffer,
    arriving: Copying,
}

impl Loan {
    /// The elements, for kernels that are launched from now on.
    pub fn buffer(&mut self) -> Result<Buffer> {
        self.arriving.wait().map(|()| self.buffer.clone())
    }

    /// Starts to bring home what kernels have written to them.
    pub fn give_back(mut self) -> Result<Copying> {
        match self.home {
            Stored::Device(_) => Ok(Copying::default()),
            Stored::Host(_) => {
                let buffer = self.buffer()?;
                self.home.start_storing(&buffer)
            }
        }
    }
}

impl Stored {
    /// `len` elements with any contents.
    pub fn new(device: &Device, on_host: bool, dtype: DType, len: usize) -> Result<Self> {
        match on_host {
            true => HostBuffer::new(device, dtype, len).map(Self::Host),
            false => device.allocate(dtype, len).map(Self::Device),
        }
    }

    /// The device that computes on them.
    pub fn device(&self) -> &Device {
        match self {
            Self::Device(buffer) => buffer.device(),
            Self::Host(host) => host.device(),
        }
    }

    /// Their type.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Device(buffer) => buffer.dtype(),
            Self::Host(host) => host.dtype,
        }
    }

    /// Their number.
    pub fn len(&self) -> usize {
        match self {
            Self::Device(buffer) => buffer.len(),
            Self::Host(host) => host.len,
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Their buffer, unless they are on the host.
    pub fn on_device(&self) -> Option<&Buffer> {
        match self {
            Self::Device(buffer) => Some(buffer),
            Self::Host(_) => None,
        }
    }

    /// What they take of the arena.
    pub fn device_bytes(&self) -> usize {
        self.on_device().map_or(0, Buffer::bytes)
    }

    /// A view of some of them.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        match self {
            Self::Device(buffer) => buffer.slice(range).map(Self::Device),
            Self::Host(host) => host.slice(range).map(Self::Host),
        }
    }

    /// Overwrites them with the bytes of `values`.
    pub fn write<T: Pod>(&self, values: &[T]) -> Result<()> {
        match self {
            Self::Device(buffer) => buffer.write(values),
            Self::Host(host) => host.write(bytemuck::cast_slice(values)),
        }
    }

    /// Copies their bytes into `values`, once the work enqueued so far is done.
    pub fn read_into<T: Pod>(&self, values: &mut [T]) -> Result<()> {
        match self {
            Self::Device(buffer) => buffer.read_into(values),
            Self::Host(host) => host.read_into(bytemuck::cast_slice_mut(values)),
        }
    }

    /// Like [`Self::read_into`], into a new vector.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.len() * self.dtype().size() / size_of::<T>()];
        self.read_into(&mut values).map(|()| values)
    }

    /// Starts to copy them into `out`, which has their type and number.
    pub fn start_loading(&self, out: &Buffer) -> Result<Copying> {
        match self {
            Self::Device(input) => copy(input, out),
            Self::Host(host) => host.start_copy(Direction::Upload, out),
        }
    }

    /// Starts to overwrite them with `input`, which has their type and number.
    pub fn start_storing(&self, input: &Buffer) -> Result<Copying> {
        match self {
            Self::Device(out) => copy(input, out),
            Self::Host(host) => host.start_copy(Direction::Download, input),
        }
    }

    /// Starts to bring them to the device, unless they are there.
    pub fn lend(&self) -> Result<Loan> {
        let (buffer, arriving) = match self {
            Self::Device(buffer) => (buffer.clone(), Copying::default()),
            Self::Host(_) => {
                let buffer = self.device().allocate(self.dtype(), self.len())?;
                (buffer.clone(), self.start_loading(&buffer)?)
            }
        };
        Ok(Loan { home: self.clone(), buffer, arriving })
    }

    /// Brings them to the device, in line with its kernels, to be read there.
    pub fn fetch(&self) -> Result<Buffer> {
        self.lend()?.buffer()
    }

    /// Lets `work` change them on the device, in line with its kernels.
    pub fn edit(&self, work: impl FnOnce(&Buffer) -> Result<()>) -> Result<()> {
        let mut loan = self.lend()?;
        work(&loan.buffer()?)?;
        loan.give_back()?.wait()
    }

    /// Sets all their bits to zero.
    pub fn clear(&self) -> Result<()> {
        let (device, len) = (self.device(), self.len());
        if let Self::Device(out) = self {
            return device.launch(Fill { out, value: 0.0 });
        }
        device.outside_peak(|| {
            let zeros = device.allocate(self.dtype(), len.min(ZEROS))?;
            device.launch(Fill { out: &zeros, value: 0.0 })?;
            (0..len).step_by(ZEROS).try_for_each(|start| {
                let part = self.slice(start..len.min(start + ZEROS))?;
                part.start_storing(&zeros.slice(0..part.len())?)?.wait()
            })
        })
    }
}

fn copy(input: &Buffer, out: &Buffer) -> Result<Copying> {
    out.device().launch(Convert { input, out }).map(|()| Copying::default())
}
