//! A back end with its arena, and the one point through which every kernel is dispatched.
//!
//! These types refer to each other, and so form one layer: a [`Buffer`] keeps its [`Device`] alive,
//! a [`Kernel`] borrows buffers, and a device hands kernels to its [`Backend`].

mod arena;
mod backend;
mod buffer;
mod host;
pub mod kernel;
mod patience;
mod stored;

use std::any::Any;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

pub use self::arena::ALIGNMENT;
use self::arena::Arena;
pub use self::backend::{Address, Backend, Direction, Finish, Info, Target};
use self::buffer::Block;
pub use self::buffer::Buffer;
use self::host::HostPool;
pub use self::host::{Copying, HostBuffer};
use self::kernel::{Cost, Kernel, KernelKind};
pub use self::patience::Patience;
pub use self::stored::{Loan, Stored};
use crate::{DType, Error, Result};

/// Set to anything, it gives each buffer an allocation of its own, filled with NaN, so that memory
/// checkers see an overrun and a read of unwritten memory shows in the result.
const CHECK_MEMORY: &str = "PACELINE_CHECK_MEMORY";

/// One kernel of a trace.
#[derive(Clone, Debug)]
pub struct Launch {
    /// Which kernel of the catalogue it is.
    pub kind: KernelKind,
    /// The work that it has to do.
    pub cost: Cost,
    /// Its time on the device.
    pub seconds: f64,
    /// Bytes in live buffers while it runs, its workspace included.
    pub live_bytes: usize,
    /// The size of its workspace.
    pub workspace_bytes: usize,
}

struct Shared {
    backend: Box<dyn Backend>,
    arena: Mutex<Arena>,
    host: Mutex<HostPool>,
    checking: bool,
    failure: OnceLock<Error>,
    trace: Mutex<Option<Vec<Launch>>>,
    patience: Mutex<Patience>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.host.get_mut().close(&*self.backend);
    }
}

/// A handle to a back end and its arena. Clones share both.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

impl Device {
    /// Gives `backend` an empty arena.
    pub fn new(backend: impl Backend) -> Self {
        Self(Arc::new(Shared {
            backend: Box::new(backend),
            arena: Mutex::default(),
            host: Mutex::default(),
            checking: std::env::var_os(CHECK_MEMORY).is_some(),
            failure: OnceLock::new(),
            trace: Mutex::default(),
            patience: Mutex::default(),
        }))
    }

    /// What is fixed about the device.
    pub fn info(&self) -> &Info {
        self.0.backend.info()
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    /// The back end, if it is a `B`.
    pub fn backend_as<B: Backend>(&self) -> Option<&B> {
        (self.backend() as &dyn Any).downcast_ref()
    }

    /// Whether kernels of this device can use buffers of `other`. All CPU devices share the host's
    /// memory; a GPU that was opened twice has two streams, which nothing orders.
    pub fn can_use(&self, other: &Self) -> bool {
        let on_host = |device: &Self| device.info().target == Target::Cpu && !device.is_dry();
        self == other || (on_host(self) && on_host(other))
    }

    /// Whether it only counts memory and work, and holds no data.
    pub fn is_dry(&self) -> bool {
        self.backend().is_dry()
    }

    /// A buffer of `len` elements with any contents.
    pub fn allocate(&self, dtype: DType, len: usize) -> Result<Buffer> {
        let bytes = len.saturating_mul(dtype.size());
        let mut block = (ALIGNMENT as u64, 0);
        if bytes > 0 {
            let size = bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
            let mut arena = self.0.arena.lock();
            let offset = arena.next_offset(size);
            let end = offset.saturating_add(size);
            let Info { label, capacity, .. } = self.info();
            if end > *capacity {
                return Err(Error::out_of_memory(label, end, *capacity));
            }
            let address = if self.0.checking {
                self.backend().allocate_alone(bytes)?
            } else {
                self.backend().grow(end)? + offset as u64
            };
            block = (address, arena.allocate(size));
        }
        let (address, offset) = block;
        Ok(Buffer::new(Block { device: self.clone(), address, offset, bytes }, dtype, len))
    }

    pub(crate) fn release(&self, block: &Block) {
        if block.bytes == 0 {
            return;
        }
        self.0.arena.lock().free(block.offset, block.bytes.next_multiple_of(ALIGNMENT));
        if self.0.checking {
            // SAFETY: `allocate` got the block from `allocate_alone`, and its last view is gone.
            unsafe { self.backend().free_alone(block.address, block.bytes) };
        }
    }

    /// Bytes in live buffers.
    pub fn live_bytes(&self) -> usize {
        self.0.arena.lock().live
    }

    /// The arena's high-water mark, holes included.
    pub fn peak_bytes(&self) -> usize {
        self.0.arena.lock().peak
    }

    /// Runs `work` and leaves it out of the high-water mark. It must free all that it allocates.
    pub fn outside_peak<T>(&self, work: impl FnOnce() -> T) -> T {
        let (peak, result) = (self.peak_bytes(), work());
        self.0.arena.lock().peak = peak;
        result
    }

    /// The scratch memory that a launch of `kernel` takes from the arena.
    pub fn workspace_bytes(&self, kernel: &Kernel<'_>) -> usize {
        self.backend().workspace_bytes(kernel)
    }

    /// Checks a kernel's buffers against its shapes, and enqueues it.
    pub fn launch<'a>(&self, kernel: impl Into<Kernel<'a>>) -> Result<()> {
        self.dispatch(&kernel.into())
    }

    fn dispatch(&self, kernel: &Kernel<'_>) -> Result<()> {
        let cost = kernel.check(self)?;
        let workspace = self.allocate(DType::F32, self.workspace_bytes(kernel).div_ceil(4))?;
        if self.0.patience.lock().has_run_out() {
            return Ok(());
        }
        let mut trace = self.0.trace.lock();
        let Some(launches) = trace.as_mut() else {
            drop(trace);
            return self.backend().launch(kernel, &workspace);
        };
        let (kind, live_bytes) = (kernel.kind(), self.live_bytes());
        let workspace_bytes = workspace.bytes().next_multiple_of(ALIGNMENT);
        launches.push(Launch { kind, cost, seconds: 0.0, live_bytes, workspace_bytes });
        self.backend().timestamp()?;
        let outcome = self.backend().launch(kernel, &workspace);
        self.backend().timestamp().and(outcome)
    }

    /// Runs `work`, and leaves out all its kernels from the moment that `patience` runs out. Its
    /// copies and collectives go on, so other ranks need not know. The flag says whether it came to
    /// that, which makes all results void.
    pub fn with_patience<T>(&self, patience: Patience, work: impl FnOnce() -> T) -> (T, bool) {
        *self.0.patience.lock() = patience;
        let result = work();
        (result, std::mem::take(&mut *self.0.patience.lock()).had_run_out())
    }

    /// Waits for all work enqueued so far.
    pub fn synchronize(&self) -> Result<()> {
        self.backend().synchronize()?;
        self.check()
    }

    /// Marks the contents of every buffer as void, as they are after an aborted transfer. From now
    /// on every read and every wait ends in `error`.
    pub fn fail(&self, error: Error) {
        let _ = self.0.failure.set(error);
    }

    /// The error that the device has [failed](Self::fail) with, if any.
    pub fn check(&self) -> Result<()> {
        self.0.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Records and times every kernel from now until [`Self::take_trace`].
    pub fn start_trace(&self) {
        self.0.trace.lock().get_or_insert_default();
    }

    /// The kernels in the trace so far.
    pub(crate) fn traced(&self) -> usize {
        self.0.trace.lock().as_ref().map_or(0, Vec::len)
    }

    /// Ends the trace, and returns its kernels in order.
    pub fn take_trace(&self) -> Result<Vec<Launch>> {
        let mut launches = self.0.trace.lock().take().unwrap_or_default();
        let timestamps = self.backend().take_timestamps()?;
        for (launch, times) in launches.iter_mut().zip(timestamps.chunks_exact(2)) {
            launch.seconds = times[1] - times[0];
        }
        Ok(launches)
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.info().label)
    }
}
