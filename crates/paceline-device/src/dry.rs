//! The back end without storage.

use crate::arena::ALIGNMENT;
use crate::kernel::Kernel;
use crate::{Address, Backend, Buffer, Info, Result};

/// Stands in for the device that its [`Info`] describes: allocates as that device would, computes
/// nothing, and reads as zeros.
#[derive(Debug)]
pub struct Dry(pub Info);

impl Backend for Dry {
    fn info(&self) -> &Info {
        &self.0
    }

    fn grow(&self, _: usize) -> Result<Address> {
        Ok(ALIGNMENT as Address)
    }

    fn allocate_alone(&self, _: usize) -> Result<Address> {
        Ok(ALIGNMENT as Address)
    }

    unsafe fn free_alone(&self, _: Address, _: usize) {}

    fn write(&self, _: &Buffer, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read(&self, _: &Buffer, bytes: &mut [u8]) -> Result<()> {
        bytes.fill(0);
        Ok(())
    }

    fn launch(&self, _: &Kernel<'_>, _: &Buffer) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn timestamp(&self) -> Result<()> {
        Ok(())
    }

    fn take_timestamps(&self) -> Result<Vec<f64>> {
        Ok(Vec::new())
    }
}
