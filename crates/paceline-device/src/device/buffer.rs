//! Typed views of a device's memory.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use crate::{Address, DType, Device, Error, Result};

/// A block of the arena, which goes back when its last view is dropped.
pub(crate) struct Block {
    pub device: Device,
    pub address: Address,
    pub offset: usize,
    pub bytes: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.device.release(self);
    }
}

/// A run of elements on a device. Clones and slices share the memory, and keep all of it alive.
#[derive(Clone)]
pub struct Buffer {
    block: Arc<Block>,
    address: Address,
    len: usize,
    dtype: DType,
}

impl Buffer {
    pub(crate) fn new(block: Block, dtype: DType, len: usize) -> Self {
        Self { address: block.address, block: Arc::new(block), len, dtype }
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.block.device
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its size in bytes.
    pub fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }

    /// The address of the first element: aligned to 256 bytes, but in a slice only to the element.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Whether nothing else can see its memory, so that it may be overwritten in place.
    pub fn is_unique(&self) -> bool {
        Arc::strong_count(&self.block) == 1
    }

    /// A view of some of its elements.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.len {
            return Err(Error::invalid("slice", format!("{range:?} is outside {self:?}")));
        }
        Ok(Self {
            block: Arc::clone(&self.block),
            address: self.address + (range.start * self.dtype.size()) as Address,
            len: range.len(),
            dtype: self.dtype,
        })
    }

    /// A view of the elements from `start` on.
    pub fn skip(&self, start: usize) -> Result<Self> {
        self.slice(start..self.len)
    }

    /// A view of its bytes as elements of `dtype`, which must be no wider than its own.
    pub(crate) fn viewed_as(&self, dtype: DType) -> Self {
        debug_assert!(dtype.size() <= self.dtype.size());
        Self { dtype, len: self.bytes() / dtype.size(), ..self.clone() }
    }

    /// Overwrites it with the bytes of `values`.
    pub fn write<T: Pod>(&self, values: &[T]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.expect_bytes("write", bytes.len())?;
        if self.is_empty() { Ok(()) } else { self.device().backend().write(self, bytes) }
    }

    /// Copies its bytes into `values`, once the work enqueued so far is done.
    pub fn read_into<T: Pod>(&self, values: &mut [T]) -> Result<()> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
        self.expect_bytes("read", bytes.len())?;
        if !self.is_empty() {
            self.device().backend().read(self, bytes)?;
        }
        self.device().check()
    }

    /// Like [`Self::read_into`], into a new vector.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.bytes() / size_of::<T>()];
        self.read_into(&mut values)?;
        Ok(values)
    }

    fn expect_bytes(&self, op: &str, bytes: usize) -> Result<()> {
        if bytes == self.bytes() {
            return Ok(());
        }
        Err(Error::invalid(op, format!("{bytes} bytes on the host do not match {self:?}")))
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {} on {}", self.len, self.dtype, self.device().info().label)
    }
}
