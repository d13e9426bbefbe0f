//! The back end without storage.

use crate::ALIGNMENT;
use crate::kernel::Kernel;
use crate::{Address, Backend, Buffer, Direction, Finish, Info, Result};

/// A back end's [`Backend::workspace_bytes`], in a form that needs no open device.
pub type WorkspaceRule = fn(&Kernel<'_>, &Info) -> usize;

/// Stands in for another back end: allocates as that one would, computes nothing, and reads as zeros.
#[derive(Debug)]
pub struct Dry {
    /// The device that it stands in for.
    pub info: Info,
    /// The workspace rule of that device's back end.
    pub workspace_rule: WorkspaceRule,
}

impl Backend for Dry {
    fn info(&self) -> &Info {
        &self.info
    }

    fn is_dry(&self) -> bool {
        true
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

    unsafe fn start_copy(&self, _: Direction, _: Address, _: &Buffer) -> Result<Finish> {
        Ok(Box::new(|| Ok(())))
    }

    fn workspace_bytes(&self, kernel: &Kernel<'_>) -> usize {
        (self.workspace_rule)(kernel, &self.info)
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
