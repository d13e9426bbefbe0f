//! Where tensors live and kernels run.

use std::fmt;

use crate::Result;

/// A CPU thread pool or a GPU, with the arena that all its tensors come from.
///
/// Clones are the same device. Open a GPU once and clone it: tensors of two openings do not mix.
#[derive(Clone, PartialEq, Eq)]
pub struct Device(pub(crate) paceline_device::Device);

impl Device {
    /// The CPU, on all cores. Results do not depend on the number of threads.
    pub fn cpu() -> Result<Self> {
        Self::cpu_with_threads(0)
    }

    /// The CPU, on `threads` threads; 0 means all cores.
    pub fn cpu_with_threads(threads: usize) -> Result<Self> {
        paceline_device::cpu::open(threads).map(Self)
    }

    /// An NVIDIA GPU. The error names any driver or library that is missing, and how to get it.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        paceline_cuda::open(ordinal, false).map(Self)
    }

    /// Like [`Self::cuda`], with the same bits on every run, at some cost in speed and memory.
    pub fn cuda_deterministic(ordinal: usize) -> Result<Self> {
        paceline_cuda::open(ordinal, true).map(Self)
    }

    /// Bytes in the tensors, parameters and saved values that are alive now.
    pub fn live_bytes(&self) -> usize {
        self.0.live_bytes()
    }

    /// The most memory that the arena has spanned, workspaces and fragmentation included.
    pub fn peak_bytes(&self) -> usize {
        self.0.peak_bytes()
    }

    /// Waits until the device has done all that it was given. Only timing needs it.
    pub fn synchronize(&self) -> Result<()> {
        self.0.synchronize()
    }

    /// A device on any back end, such as the dry one.
    #[doc(hidden)]
    pub fn from_raw(device: paceline_device::Device) -> Self {
        Self(device)
    }

    /// Its back end and arena.
    #[doc(hidden)]
    pub fn raw(&self) -> &paceline_device::Device {
        &self.0
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
