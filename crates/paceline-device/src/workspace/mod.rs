//! How much scratch memory each kernel gets from the arena.
//!
//! The rules are ours and depend on shapes alone, never on data, threads or a library's answer, so
//! that the dry back end knows them on any machine. A back end must work within them.

pub mod cpu;
pub mod cuda;
pub mod cuda_kernels;

use crate::kernel::Kernel;
use crate::{Info, Target};

/// The workspace of `kernel` on a device like `info`.
pub fn bytes(kernel: &Kernel<'_>, info: &Info) -> usize {
    match info.target {
        Target::Cpu => cpu::bytes(kernel),
        Target::Cuda => cuda::bytes(kernel, info.deterministic).max(cuda_kernels::bytes(kernel)),
    }
}
