//! The CUDA driver: cards, contexts, streams, events and memory.
//!
//! Streams and events are used on a thread that has [bound](Context::bind) their context.

mod card;
mod memory;
mod staging;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::{self as Attribute, *};
use cudarc::driver::sys::{
    CUcontext, CUevent, CUfunction, CUlaunchConfig, CUmemAccessDesc, CUmemAllocationProp, CUmodule,
    CUstream,
};
use paceline_device::{Address, Error, Result};

pub use self::card::Card;
pub(crate) use self::memory::{GRANULE, Range};
pub(crate) use self::staging::Staging;
use crate::loader::{DRIVER, api};

/// What a driver function returns.
#[must_use]
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status(c_int);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const OUT_OF_MEMORY: Self = Self(2);
    const NO_DEVICE: Self = Self(100);
    const NOT_READY: Self = Self(600);

    /// An error unless it is success; `action` completes "CUDA failed to".
    pub fn check(self, action: &str) -> Result<()> {
        if self == Self::SUCCESS {
            Ok(())
        } else {
            Err(Error::Backend(format!("CUDA failed to {action}: {self}")))
        }
    }
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut text = null();
        if let Ok(driver) = Driver::get() {
            // SAFETY: the pointer is valid.
            let _ = unsafe { driver.cuGetErrorString(*self, &mut text) };
        }
        // SAFETY: the driver's strings are static, and end with a NUL.
        let text = if text.is_null() { c"unknown error" } else { unsafe { CStr::from_ptr(text) } };
        write!(f, "{} (error {})", text.to_string_lossy(), self.0)
    }
}

api! {
    /// The driver's functions, all as old as CUDA 12.0 or older.
    Driver: DRIVER;
    fn cuInit(flags: c_uint) -> Status;
    fn cuDriverGetVersion(version: *mut c_int) -> Status;
    fn cuGetErrorString(status: Status, text: *mut *const c_char) -> Status;
    fn cuDeviceGetCount(count: *mut c_int) -> Status;
    fn cuDeviceGet(device: *mut c_int, ordinal: c_int) -> Status;
    fn cuDeviceGetName(name: *mut u8, room: c_int, device: c_int) -> Status;
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: Attribute, device: c_int) -> Status;
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int) -> Status;
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: c_int) -> Status;
    fn cuCtxSetCurrent(context: CUcontext) -> Status;
    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int) -> Status;
    fn cuStreamDestroy_v2(stream: CUstream) -> Status;
    fn cuStreamSynchronize(stream: CUstream) -> Status;
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) -> Status;
    fn cuEventCreate(event: *mut CUevent, flags: c_uint) -> Status;
    fn cuEventDestroy_v2(event: CUevent) -> Status;
    fn cuEventRecord(event: CUevent, stream: CUstream) -> Status;
    fn cuEventQuery(event: CUevent) -> Status;
    fn cuEventSynchronize(event: CUevent) -> Status;
    fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent) -> Status;
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> Status;
    fn cuMemAlloc_v2(address: *mut Address, bytes: usize) -> Status;
    fn cuMemFree_v2(address: Address) -> Status;
    fn cuMemAllocAsync(address: *mut Address, bytes: usize, stream: CUstream) -> Status;
    fn cuMemFreeAsync(address: Address, stream: CUstream) -> Status;
    fn cuMemHostAlloc(pointer: *mut *mut u8, bytes: usize, flags: c_uint) -> Status;
    fn cuMemHostRegister_v2(pointer: *mut u8, bytes: usize, flags: c_uint) -> Status;
    fn cuMemHostUnregister(pointer: *mut u8) -> Status;
    fn cuMemFreeHost(pointer: *mut u8) -> Status;
    fn cuMemAddressReserve(start: *mut Address, bytes: usize, alignment: usize, at: Address, flags: u64) -> Status;
    fn cuMemAddressFree(start: Address, bytes: usize) -> Status;
    fn cuMemCreate(handle: *mut u64, bytes: usize, properties: *const CUmemAllocationProp, flags: u64) -> Status;
    fn cuMemRelease(handle: u64) -> Status;
    fn cuMemMap(start: Address, bytes: usize, offset: usize, handle: u64, flags: u64) -> Status;
    fn cuMemUnmap(start: Address, bytes: usize) -> Status;
    fn cuMemSetAccess(start: Address, bytes: usize, access: *const CUmemAccessDesc, count: usize) -> Status;
    fn cuMemsetD8Async(start: Address, value: u8, bytes: usize, stream: CUstream) -> Status;
    fn cuMemsetD32Async(start: Address, value: u32, count: usize, stream: CUstream) -> Status;
    fn cuMemcpyHtoDAsync_v2(to: Address, from: *const u8, bytes: usize, stream: CUstream) -> Status;
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: Address, bytes: usize, stream: CUstream) -> Status;
    fn cuModuleLoadData(module: *mut CUmodule, image: *const u8) -> Status;
    fn cuModuleUnload(module: CUmodule) -> Status;
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) -> Status;
    fn cuFuncGetAttribute(value: *mut c_int, attribute: c_uint, function: CUfunction) -> Status;
    fn cuFuncSetAttribute(function: CUfunction, attribute: c_uint, value: c_int) -> Status;
    fn cuTensorMapEncodeTiled(
        map: *mut u64,
        element: c_uint,
        axes: c_uint,
        start: Address,
        sizes: *const u64,
        strides: *const u64,
        tile: *const u32,
        steps: *const u32,
        interleave: c_uint,
        swizzle: c_uint,
        promotion: c_uint,
        fill: c_uint,
    ) -> Status;
    fn cuLaunchKernelEx(
        launch: *const CUlaunchConfig,
        function: CUfunction,
        arguments: *const *const c_void,
        extra: *const *const c_void,
    ) -> Status;
}

/// The newest CUDA that the driver supports, such as 12040 for 12.4.
pub(crate) fn version() -> Result<u32> {
    let mut version = 0;
    // SAFETY: the pointer is valid.
    unsafe { Driver::get()?.cuDriverGetVersion(&mut version) }
        .check("give its version")
        .map_err(|error| DRIVER.unusable(error))?;
    Ok(version.unsigned_abs())
}

/// Starts the driver, and counts the cards that it shows.
pub(crate) fn start() -> Result<usize> {
    let (driver, version) = (Driver::get()?, version()?);
    if version < 12000 {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(DRIVER.unusable(format!("it supports CUDA {major}.{minor}, and 12 is needed")));
    }
    // SAFETY: it may be called any number of times.
    match unsafe { driver.cuInit(0) } {
        Status::NO_DEVICE => return Ok(0),
        status => status.check("start").map_err(|error| DRIVER.unusable(error))?,
    }
    let mut count = 0;
    // SAFETY: the pointer is valid.
    unsafe { driver.cuDeviceGetCount(&mut count) }.check("count GPUs")?;
    Ok(count as usize)
}

/// A card that the driver shows.
#[derive(Clone, Copy)]
pub(crate) struct Hardware {
    driver: &'static Driver,
    pub raw: c_int,
}

impl Hardware {
    pub fn new(ordinal: usize) -> Result<Self> {
        let (count, driver) = (start()?, Driver::get()?);
        if ordinal >= count {
            let visible = std::env::var("CUDA_VISIBLE_DEVICES")
                .map_or("check `nvidia-smi`".into(), |list| {
                    format!("CUDA_VISIBLE_DEVICES is {list:?}")
                });
            return Err(Error::Unavailable(format!(
                "there is no cuda:{ordinal}, since the driver shows {count} GPU(s); {visible}"
            )));
        }
        let mut raw = 0;
        // SAFETY: the pointer is valid.
        unsafe { driver.cuDeviceGet(&mut raw, ordinal as c_int) }.check("find the GPU")?;
        Ok(Self { driver, raw })
    }

    pub fn attribute(self, attribute: Attribute) -> Result<usize> {
        let mut value = 0;
        // SAFETY: the pointer is valid.
        unsafe { self.driver.cuDeviceGetAttribute(&mut value, attribute, self.raw) }
            .check("describe the GPU")?;
        Ok(value as usize)
    }

    pub fn card(self) -> Result<Card> {
        let (mut name, mut memory_bytes) = ([0_u8; 256], 0);
        // SAFETY: `name` has room for 255 bytes and a NUL, and the other pointer is valid.
        unsafe {
            self.driver.cuDeviceGetName(name.as_mut_ptr(), 255, self.raw).check("name the GPU")?;
            self.driver.cuDeviceTotalMem_v2(&mut memory_bytes, self.raw).check("size the GPU")?;
        }
        let major = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Card {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            memory_bytes,
            architecture: (10 * major + minor) as u32,
        })
    }
}

/// A card's primary context, which the libraries share. It lasts as long as the process, since
/// making it again would take most of a second.
pub(crate) struct Context {
    pub driver: &'static Driver,
    pub hardware: Hardware,
    raw: CUcontext,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: the driver locks for itself.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(hardware: Hardware) -> Result<Arc<Self>> {
        let (driver, mut raw) = (hardware.driver, null_mut());
        // SAFETY: the pointer is valid.
        unsafe { driver.cuDevicePrimaryCtxRetain(&mut raw, hardware.raw) }.check("open the GPU")?;
        let context = Self { driver, hardware, raw };
        context.bind()?;
        Ok(Arc::new(context))
    }

    /// Makes it the calling thread's context.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { self.driver.cuCtxSetCurrent(self.raw) }.check("select the GPU")
    }

    /// Bytes of the card that no process has taken.
    pub fn free_bytes(&self) -> Result<usize> {
        self.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are valid.
        unsafe { self.driver.cuMemGetInfo_v2(&mut free, &mut total) }
            .check("measure free memory")?;
        Ok(free)
    }
}

/// A queue of work, which only events order against others.
pub(crate) struct Stream {
    context: Arc<Context>,
    raw: CUstream,
}

// SAFETY: as for `Context`.
unsafe impl Send for Stream {}
// SAFETY: as for `Context`.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Self::with_priority(context, 0)
    }

    /// One whose kernels get the next free multiprocessors before those of other streams.
    pub fn urgent(context: &Arc<Context>) -> Result<Self> {
        Self::with_priority(context, -1)
    }

    fn with_priority(context: &Arc<Context>, priority: c_int) -> Result<Self> {
        const NON_BLOCKING: c_uint = 1;
        context.bind()?;
        let mut raw = null_mut();
        // SAFETY: the pointer is valid.
        unsafe { context.driver.cuStreamCreateWithPriority(&mut raw, NON_BLOCKING, priority) }
            .check("make a stream")?;
        Ok(Self { context: Arc::clone(context), raw })
    }

    pub fn raw(&self) -> CUstream {
        self.raw
    }

    /// Makes `event` stand for the work enqueued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { self.context.driver.cuEventRecord(event.raw, self.raw) }.check("record an event")
    }

    /// Holds later work back until what `event` now stands for is done.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { self.context.driver.cuStreamWaitEvent(self.raw, event.raw, 0) }
            .check("order streams")
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { self.context.driver.cuStreamSynchronize(self.raw) }.check("finish its work")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: the stream is ours; the driver lets its work finish.
        let _ = unsafe { self.context.driver.cuStreamDestroy_v2(self.raw) };
    }
}

/// A point in a stream. Until it is recorded it counts as done.
pub(crate) struct Event {
    context: Arc<Context>,
    raw: CUevent,
}

// SAFETY: as for `Context`.
unsafe impl Send for Event {}
// SAFETY: as for `Context`.
unsafe impl Sync for Event {}

impl Event {
    /// An event that only orders work, which is cheaper than one that is [timed](Self::timed).
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        const DISABLE_TIMING: c_uint = 2;
        Self::with_flags(context, DISABLE_TIMING)
    }

    pub fn timed(context: &Arc<Context>) -> Result<Self> {
        Self::with_flags(context, 0)
    }

    fn with_flags(context: &Arc<Context>, flags: c_uint) -> Result<Self> {
        context.bind()?;
        let mut raw = null_mut();
        // SAFETY: the pointer is valid.
        unsafe { context.driver.cuEventCreate(&mut raw, flags) }.check("make an event")?;
        Ok(Self { context: Arc::clone(context), raw })
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        match unsafe { self.context.driver.cuEventQuery(self.raw) } {
            Status::NOT_READY => Ok(false),
            status => status.check("finish its work").map(|()| true),
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { self.context.driver.cuEventSynchronize(self.raw) }.check("finish its work")
    }

    /// The device's time between two timed events that are done.
    pub fn seconds_since(&self, start: &Self) -> Result<f64> {
        let mut milliseconds = 0.0;
        // SAFETY: both handles are live.
        unsafe { self.context.driver.cuEventElapsedTime(&mut milliseconds, start.raw, self.raw) }
            .check("time its work")?;
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _ = self.context.bind();
        // SAFETY: the event is ours; the driver keeps it while work refers to it.
        let _ = unsafe { self.context.driver.cuEventDestroy_v2(self.raw) };
    }
}
