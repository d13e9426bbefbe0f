//! Workspaces of the CUDA kernels and libraries.

use crate::kernel::Kernel;

pub(super) fn bytes(_kernel: &Kernel<'_>, _deterministic: bool) -> usize {
    0
}
