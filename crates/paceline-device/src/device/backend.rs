//! What a back end provides: memory, copies to and from the host, and every kernel.

use std::any::Any;

use crate::kernel::Kernel;
use crate::{Buffer, Error, Result};

/// An address in a back end's memory.
pub type Address = u64;

/// The kind of processor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The host's cores.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
}

/// Which way a copy between the host's memory and a device's goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the device.
    Upload,
    /// To the host.
    Download,
}

/// Orders all later work of a device after a copy that has been started.
pub type Finish = Box<dyn FnOnce() -> Result<()> + Send>;

/// What is fixed about a device once it is open.
#[derive(Clone, Debug)]
pub struct Info {
    /// `cpu` or `cuda:0`.
    pub label: String,
    /// The product's name, such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    /// The kind of processor.
    pub target: Target,
    /// Bytes that were free when the device was opened. The arena never spans more.
    pub capacity: usize,
    /// Whether every kernel must give the same bits on every run.
    pub deterministic: bool,
    /// Whether FP8 products are available.
    pub fp8: bool,
}

impl Info {
    /// Checks that FP8 products are available.
    pub fn expect_fp8(&self) -> Result<()> {
        if self.fp8 {
            return Ok(());
        }
        Err(Error::Unavailable(format!(
            "{} has no FP8 tensor cores, which need compute capability 8.9 or later; use bf16",
            self.name
        )))
    }
}

/// A processor with its memory.
///
/// Work takes effect in the order of the calls, but may still be running when a call returns.
/// [`Device`](crate::Device) has checked every buffer's owner, type and length beforehand.
pub trait Backend: Any + Send + Sync {
    /// What is fixed about the device.
    fn info(&self) -> &Info;

    /// Whether it only counts memory and work, and holds no data.
    fn is_dry(&self) -> bool {
        false
    }

    /// Makes the first `bytes` of the arena's address range usable, and returns its start, which
    /// never moves and is aligned to 256 bytes.
    fn grow(&self, bytes: usize) -> Result<Address>;

    /// Allocates exactly `bytes` outside the arena, with every bit set so that they read as NaN.
    /// Only the checking mode uses it.
    fn allocate_alone(&self, bytes: usize) -> Result<Address>;

    /// Frees what [`Self::allocate_alone`] returned, after the work enqueued so far.
    ///
    /// # Safety
    /// `address` and `bytes` must be those of a live allocation, which nothing uses afterwards.
    unsafe fn free_alone(&self, address: Address, bytes: usize);

    /// Copies `bytes` into `out`, without waiting for earlier work.
    fn write(&self, out: &Buffer, bytes: &[u8]) -> Result<()>;

    /// Copies `buffer` into `bytes`, which waits for earlier work.
    fn read(&self, buffer: &Buffer, bytes: &mut [u8]) -> Result<()>;

    /// Makes `bytes` of the host's memory from `start` on fit for [`Self::start_copy`].
    ///
    /// # Safety
    /// They must stay mapped until they are unpinned.
    unsafe fn pin(&self, _start: Address, _bytes: usize) -> Result<()> {
        Ok(())
    }

    /// Undoes [`Self::pin`], after the work enqueued so far.
    ///
    /// # Safety
    /// `start` must be that of pinned memory, which no copy uses afterwards.
    unsafe fn unpin(&self, _start: Address) {}

    /// Starts a copy between `buffer` and `host`, after the work enqueued so far and beside what
    /// follows.
    ///
    /// # Safety
    /// As many bytes must be pinned at `host`, and both sides must live until the result is called.
    unsafe fn start_copy(
        &self,
        direction: Direction,
        host: Address,
        buffer: &Buffer,
    ) -> Result<Finish>;

    /// The scratch memory that `kernel` needs. It must follow from shapes and [`Self::info`] alone,
    /// never from data, threads or a library's answer, so that a dry run knows it on any machine.
    fn workspace_bytes(&self, kernel: &Kernel<'_>) -> usize;

    /// Runs a kernel. `workspace` has [`Self::workspace_bytes`] bytes, with any contents.
    fn launch(&self, kernel: &Kernel<'_>, workspace: &Buffer) -> Result<()>;

    /// Waits for all work enqueued so far.
    fn synchronize(&self) -> Result<()>;

    /// Notes the time at which the device gets to this point.
    fn timestamp(&self) -> Result<()>;

    /// Waits, then returns and forgets the timestamps, in seconds from any fixed moment.
    fn take_timestamps(&self) -> Result<Vec<f64>>;
}
