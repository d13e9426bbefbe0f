//! Our own kernels.

use paceline_device::kernel::Kernel;
use paceline_device::{Buffer, Error, Result};

use crate::compiler::{Source, Variant};
use crate::gpu::Gpu;

/// What any source may `#include`.
pub(crate) const HEADERS: &[Source] = &[];

/// Every way in which a source is compiled.
pub(crate) fn variants() -> Vec<Variant> {
    Vec::new()
}

/// Enqueues `kernel`.
pub(crate) fn launch(_: &Gpu, kernel: &Kernel<'_>, _: &Buffer) -> Result<()> {
    Err(Error::Unavailable(format!("{} has no CUDA kernel", kernel.name())))
}
