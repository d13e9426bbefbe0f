//! Workspaces of the CPU's kernels.

use crate::kernel::Kernel;

pub(super) fn bytes(_kernel: &Kernel<'_>) -> usize {
    0
}
