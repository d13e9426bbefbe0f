//! A card's compute stream, and the launcher of our own kernels.

use std::collections::HashMap;
use std::ffi::{CString, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr::{from_ref, null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{
    CUfunction, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchAttributeValue, CUlaunchConfig,
    CUmodule,
};
use paceline_device::{Address, Buffer, Error, Result};
use parking_lot::Mutex;

use crate::compiler::{self, Nvrtc, Source, Version};
use crate::driver::{Context, Stream};

/// A kernel that is ready to launch, for as long as its [`Gpu`] lives.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function(CUfunction);

/// How many threads run a kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    /// Blocks along x, y and z. Only x may exceed 65,535.
    pub grid: [usize; 3],
    /// Threads of a block.
    pub block: [usize; 3],
    /// Dynamic shared memory of a block.
    pub shared_bytes: usize,
}

impl Geometry {
    /// One axis, and no dynamic shared memory.
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { grid: [blocks, 1, 1], block: [threads, 1, 1], shared_bytes: 0 }
    }
}

/// The bytes of a kernel's parameter, followed by zeros.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub(crate) struct Argument([MaybeUninit<u8>; 192]);

impl Argument {
    /// A number, or a `#[repr(C)]` struct that mirrors the kernel's.
    pub fn of<T: Copy>(value: T) -> Self {
        const { assert!(size_of::<T>() <= size_of::<Self>() && align_of::<T>() <= align_of::<Self>()) };
        let mut argument = Self([MaybeUninit::new(0); 192]);
        // SAFETY: the assertion gives the size and the alignment.
        unsafe { argument.0.as_mut_ptr().cast::<T>().write(value) };
        argument
    }
}

macro_rules! plain_arguments {
    ($($kind:ty),*) => {
        $(impl From<$kind> for Argument {
            fn from(value: $kind) -> Self {
                Self::of(value)
            }
        })*
    };
}
plain_arguments!(bool, f32, i32, u32, i64, u64, usize);

impl From<&Buffer> for Argument {
    fn from(buffer: &Buffer) -> Self {
        Self::of(buffer.address())
    }
}

impl From<Option<&Buffer>> for Argument {
    fn from(buffer: Option<&Buffer>) -> Self {
        Self::of(buffer.map_or(0, Buffer::address))
    }
}

/// An array of [`Argument`]s.
macro_rules! arguments {
    ($($value:expr),* $(,)?) => { [$($crate::gpu::Argument::from($value)),*] };
}
pub(crate) use arguments;

/// Modules by source and macros, and functions by those and their name.
#[derive(Default)]
struct Loaded {
    modules: HashMap<String, CUmodule>,
    functions: HashMap<String, Function>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Loaded {}

fn key(source: Source, defines: &[impl AsRef<str>], function: &str) -> String {
    let mut key = String::with_capacity(128);
    for part in [function, source.name].into_iter().chain(defines.iter().map(AsRef::as_ref)) {
        key.extend([part, "\n"]);
    }
    key
}

/// An open card. Its methods expect the calling thread to have bound `context`.
pub(crate) struct Gpu {
    pub context: Arc<Context>,
    /// Where all kernels run.
    pub stream: Stream,
    /// The compute capability, such as 90 for 9.0.
    pub architecture: u32,
    /// The version of the compiler that builds its kernels.
    pub nvrtc: Version,
    /// Its multiprocessors.
    pub processors: usize,
    /// The most shared memory that a block can have.
    pub shared_bytes_limit: usize,
    loaded: Mutex<Loaded>,
}

impl Gpu {
    pub fn new(context: Arc<Context>, architecture: u32) -> Result<Self> {
        let hardware = context.hardware;
        Ok(Self {
            stream: Stream::new(&context)?,
            context,
            architecture,
            nvrtc: Nvrtc::usable()?.version(),
            processors: hardware.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes_limit: hardware
                .attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            loaded: Mutex::default(),
        })
    }

    /// The `extern "C"` kernel `name` of `source`, compiled with the macros `defines`.
    pub fn function(
        &self,
        source: Source,
        defines: &[impl AsRef<str>],
        name: &str,
    ) -> Result<Function> {
        let key = key(source, defines, name);
        if let Some(&function) = self.loaded.lock().functions.get(&key) {
            return Ok(function);
        }
        let (module, mut raw) = (self.module(source, defines)?, null_mut());
        let symbol = CString::new(name).unwrap_or_default();
        // SAFETY: the module is loaded, and the name ends with a NUL.
        unsafe { self.context.driver.cuModuleGetFunction(&mut raw, module, symbol.as_ptr()) }
            .check(&format!("find {name} in {}", source.name))?;
        self.allow_all_shared_memory(raw)?;
        self.loaded.lock().functions.insert(key, Function(raw));
        Ok(Function(raw))
    }

    /// The files whose kernels have been asked for, in alphabetical order.
    #[cfg(test)]
    pub fn loaded_sources(&self) -> Vec<String> {
        let loaded = self.loaded.lock();
        let names = loaded.modules.keys().filter_map(|key| key.lines().nth(1));
        names.map(String::from).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// Lifts the default limit of 48 KiB.
    fn allow_all_shared_memory(&self, function: CUfunction) -> Result<()> {
        const STATIC_BYTES: c_uint = 1;
        const MOST_DYNAMIC_BYTES: c_uint = 8;
        let (driver, mut fixed) = (self.context.driver, 0);
        // SAFETY: the function is loaded, and the pointer is valid.
        unsafe {
            driver
                .cuFuncGetAttribute(&mut fixed, STATIC_BYTES, function)
                .check("describe a kernel")?;
            let dynamic = self.shared_bytes_limit as c_int - fixed;
            driver
                .cuFuncSetAttribute(function, MOST_DYNAMIC_BYTES, dynamic)
                .check("set up a kernel")
        }
    }

    fn module(&self, source: Source, defines: &[impl AsRef<str>]) -> Result<CUmodule> {
        let cubin = compiler::cubin(source, defines, self.architecture)?;
        let (key, mut loaded) = (key(source, defines, ""), self.loaded.lock());
        if let Some(&module) = loaded.modules.get(&key) {
            return Ok(module);
        }
        let mut module = null_mut();
        // SAFETY: the image is NVRTC's, and the process keeps it.
        unsafe { self.context.driver.cuModuleLoadData(&mut module, cubin.as_ptr()) }
            .check(&format!("load {}", source.name))?;
        loaded.modules.insert(key, module);
        Ok(module)
    }

    /// Enqueues a kernel, or nothing if the grid is empty.
    ///
    /// # Safety
    /// `arguments` must match the kernel's parameters, and it must stay within their memory.
    pub unsafe fn launch(
        &self,
        function: Function,
        geometry: Geometry,
        arguments: &[Argument],
    ) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        unsafe { self.enqueue(function, geometry, arguments, false) }
    }

    /// Like [`Self::launch`], and where the card can, lets the kernel start while the one before it
    /// is ending. That hides the gap between them.
    ///
    /// # Safety
    /// As for [`Self::launch`], and the kernel must begin with `follow_previous_kernel()`.
    pub unsafe fn launch_early(
        &self,
        function: Function,
        geometry: Geometry,
        arguments: &[Argument],
    ) -> Result<()> {
        // SAFETY: the caller vouches for the arguments, and for the kernel's wait.
        unsafe { self.enqueue(function, geometry, arguments, self.architecture >= 90) }
    }

    unsafe fn enqueue(
        &self,
        function: Function,
        geometry: Geometry,
        arguments: &[Argument],
        early: bool,
    ) -> Result<()> {
        let Geometry { grid, block, shared_bytes } = geometry;
        if grid.contains(&0) {
            return Ok(());
        }
        // The driver refuses the largest value.
        let narrow = |size: usize| c_uint::try_from(size).unwrap_or(c_uint::MAX);
        let (grid, block) = (grid.map(narrow), block.map(narrow));
        let pointers: Vec<*const c_void> =
            arguments.iter().map(|one| from_ref(one).cast()).collect();
        let mut overlap = CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let launch = CUlaunchConfig {
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: grid[2],
            blockDimX: block[0],
            blockDimY: block[1],
            blockDimZ: block[2],
            sharedMemBytes: narrow(shared_bytes),
            hStream: self.stream.raw(),
            attrs: &mut overlap,
            numAttrs: early.into(),
        };
        // SAFETY: the caller vouches for the arguments, which the driver copies.
        let status = unsafe {
            self.context.driver.cuLaunchKernelEx(&launch, function.0, pointers.as_ptr(), null())
        };
        status
            .check("launch a kernel")
            .map_err(|error| Error::Backend(format!("{error}, with {geometry:?}")))
    }

    /// Enqueues setting `bytes` bytes to `value`.
    ///
    /// # Safety
    /// They must lie within one live buffer.
    pub unsafe fn memset(&self, start: Address, value: u8, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the range.
        unsafe { self.context.driver.cuMemsetD8Async(start, value, bytes, self.stream.raw()) }
            .check("fill memory")
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _ = self.context.bind().and_then(|()| self.stream.synchronize());
        for &module in self.loaded.get_mut().modules.values() {
            // SAFETY: the module is ours, and its kernels have finished.
            let _ = unsafe { self.context.driver.cuModuleUnload(module) };
        }
    }
}
