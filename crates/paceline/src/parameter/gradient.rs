//! Where a parameter's gradient collects.

use paceline_device::Buffer;
use paceline_device::kernel::Fill;

use super::storage::convert;
use crate::{DType, Device, Error, Result};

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
