//! A device's pinned memory on the host, and copies to and from it that run beside the kernels.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::MmapMut;
use rayon::prelude::*;

use crate::{ALIGNMENT, Address, Backend, Buffer, Bytes, DType, Device, Direction, Finish};
use crate::{Error, Result};

/// No system has smaller pages.
const PAGE_BYTES: usize = 4096;

/// Pinning is slow, so a block is kept for the next allocation of its size.
#[derive(Default)]
pub(super) struct HostPool {
    mappings: Vec<MmapMut>,
    /// Of every block, also on a dry device, which maps none.
    sizes: Vec<usize>,
    free: HashMap<usize, Vec<Address>>,
    /// The bytes of all copies so far, by [`Direction`].
    copied: [usize; 2],
}

impl HostPool {
    /// Unpins all blocks. No buffer may be left in any.
    pub fn close(&mut self, backend: &dyn Backend) {
        for mapping in self.mappings.drain(..) {
            // SAFETY: it was pinned when it was added.
            unsafe { backend.unpin(mapping.as_ptr() as Address) };
        }
    }
}

struct HostBlock {
    device: Device,
    address: Address,
    bytes: usize,
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.device.0.host.lock().free.entry(self.bytes).or_default().push(self.address);
        }
    }
}

/// A run of elements in pinned host memory, which no kernel takes. Clones and slices share it.
#[derive(Clone)]
pub struct HostBuffer {
    block: Arc<HostBlock>,
    address: Address,
    pub(super) len: usize,
    pub(super) dtype: DType,
}

/// A copy in flight. Nothing may write either side, or read the target, until it has been waited
/// for. It owns both until then, and dropping it waits too. The default is one that has ended.
#[derive(Default)]
#[must_use = "a copy has to be waited for"]
pub struct Copying(Option<(Finish, Buffer, HostBuffer)>);

impl Copying {
    /// Orders all later work of the device after the copy. On a GPU the host does not wait.
    pub fn wait(&mut self) -> Result<()> {
        self.0.take().map_or(Ok(()), |(finish, _buffer, _host)| finish())
    }
}

impl Drop for Copying {
    fn drop(&mut self) {
        // A failure of the device is sticky, so the next call reports it.
        let _ = self.wait();
    }
}

impl Device {
    /// Pins a block of each of the `sizes` for later allocations, on all cores. `progress` gets the
    /// bytes that are done.
    pub fn pin_ahead(&self, sizes: &[usize], progress: &(dyn Fn(usize) + Sync)) -> Result<()> {
        let done = AtomicUsize::new(0);
        sizes.par_iter().with_max_len(1).try_for_each(|&bytes| {
            drop(self.new_host_block(bytes)?);
            progress(done.fetch_add(bytes, Ordering::Relaxed) + bytes);
            Ok(())
        })
    }

    fn new_host_block(&self, bytes: usize) -> Result<HostBlock> {
        let mapping = (!self.is_dry()).then(|| self.pinned(bytes)).transpose()?;
        let address = mapping.as_ref().map_or(ALIGNMENT as Address, |it| it.as_ptr() as Address);
        let mut pool = self.0.host.lock();
        pool.sizes.push(bytes);
        pool.mappings.extend(mapping);
        Ok(HostBlock { device: self.clone(), address, bytes })
    }

    fn pinned(&self, bytes: usize) -> Result<MmapMut> {
        let mut mapping = MmapMut::map_anon(bytes).map_err(|cause| {
            Error::Backend(format!("cannot take {} of host memory: {cause}", Bytes(bytes)))
        })?;
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        // The driver would fault the pages in too, but for one block at a time.
        mapping.chunks_mut(PAGE_BYTES).for_each(|page| page[0] = 1);
        // SAFETY: the pool keeps the mapping until it has unpinned it.
        unsafe { self.backend().pin(mapping.as_ptr() as Address, bytes) }?;
        Ok(mapping)
    }

    /// The size of each block of host memory that it has pinned.
    pub fn host_blocks(&self) -> Vec<usize> {
        self.0.host.lock().sizes.clone()
    }

    /// The bytes that have been uploaded and downloaded beside the kernels.
    pub fn copied_bytes(&self) -> [usize; 2] {
        self.0.host.lock().copied
    }
}

impl HostBuffer {
    /// One of `len` elements with any contents.
    pub(super) fn new(device: &Device, dtype: DType, len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(dtype.size());
        let free = match bytes {
            0 => Some(ALIGNMENT as Address),
            _ => device.0.host.lock().free.get_mut(&bytes).and_then(Vec::pop),
        };
        let block = match free {
            Some(address) => HostBlock { device: device.clone(), address, bytes },
            None => device.new_host_block(bytes)?,
        };
        Ok(Self { address: block.address, block: Arc::new(block), len, dtype })
    }

    pub(super) fn device(&self) -> &Device {
        &self.block.device
    }

    pub(super) fn slice(&self, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.len {
            return Err(Error::invalid("slice", format!("{range:?} is outside {self:?}")));
        }
        let address = self.address + (range.start * self.dtype.size()) as Address;
        Ok(Self { address, len: range.len(), ..self.clone() })
    }

    /// Starts a copy, which follows the work that the device has been given so far.
    pub(super) fn start_copy(&self, direction: Direction, buffer: &Buffer) -> Result<Copying> {
        let device = self.device();
        if (buffer.device(), buffer.dtype(), buffer.len()) != (device, self.dtype, self.len) {
            return Err(Error::invalid("copy", format!("{buffer:?} does not match {self:?}")));
        }
        if buffer.is_empty() {
            return Ok(Copying::default());
        }
        device.0.host.lock().copied[direction as usize] += buffer.bytes();
        // SAFETY: the sizes are equal, and the result keeps both alive until it has finished.
        let finish = unsafe { device.backend().start_copy(direction, self.address, buffer) }?;
        Ok(Copying(Some((finish, buffer.clone(), self.clone()))))
    }

    /// Its start, once the device is done with it, or none on a dry device. It must have `bytes`.
    fn settled(&self, op: &str, bytes: usize) -> Result<Option<*mut u8>> {
        if bytes != self.len * self.dtype.size() {
            return Err(Error::invalid(op, format!("{bytes} bytes do not match {self:?}")));
        }
        self.device().synchronize()?;
        Ok((!self.device().is_dry()).then_some(self.address as *mut u8))
    }

    pub(super) fn write(&self, bytes: &[u8]) -> Result<()> {
        if let Some(start) = self.settled("write", bytes.len())? {
            // SAFETY: that many bytes are mapped there, and no reference to them exists.
            unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
        Ok(())
    }

    pub(super) fn read_into(&self, bytes: &mut [u8]) -> Result<()> {
        match self.settled("read", bytes.len())? {
            // SAFETY: as in `write`.
            Some(start) => unsafe { start.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) },
            None => bytes.fill(0),
        }
        Ok(())
    }
}

impl std::fmt::Debug for HostBuffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} x {} on the host of {:?}", self.len, self.dtype, self.device())
    }
}
