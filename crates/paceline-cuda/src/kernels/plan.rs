//! The launches that make one kernel of the catalogue, and what choosing them takes.

use paceline_device::kernel::KernelKind;
use paceline_device::{Address, Buffer, DType, Error, Result};

use super::cuts::{THREADS, VECTOR_BYTES};
use super::family::Module;
use crate::gpu::{Argument, Geometry, Gpu};

enum Step {
    Zero { start: Address, bytes: usize },
    Run { module: Module, function: String, geometry: Geometry, arguments: Vec<Argument> },
}

/// Work for the card's stream, in order.
pub(super) struct Plan {
    kernel: KernelKind,
    steps: Vec<Step>,
}

impl Plan {
    pub fn new(kernel: KernelKind) -> Self {
        Self { kernel, steps: Vec::new() }
    }

    /// Clears `buffer`, if there is one.
    pub fn zero<'a>(&mut self, buffer: impl Into<Option<&'a Buffer>>) {
        if let Some(buffer) = buffer.into() {
            self.steps.push(Step::Zero { start: buffer.address(), bytes: buffer.bytes() });
        }
    }

    /// Launches `function`, unless the grid is empty: then nothing is compiled either.
    pub fn run(
        &mut self,
        module: Module,
        function: &str,
        geometry: Geometry,
        arguments: &[Argument],
    ) {
        if !geometry.grid.contains(&0) {
            let (function, arguments) = (function.to_owned(), arguments.to_vec());
            self.steps.push(Step::Run { module, function, geometry, arguments });
        }
    }

    /// The length of one axis, which kernels count in 32 bits with room for sums. Offsets into
    /// whole buffers always have 64.
    pub fn axis(&self, name: &str, len: usize) -> Result<i32> {
        const LONGEST: usize = 1 << 29;
        if len > LONGEST {
            let reason = format!("{name} is {len}, and a GPU takes at most {LONGEST}");
            return Err(Error::invalid(self.kernel, reason));
        }
        Ok(len as i32)
    }

    /// # Safety
    /// Each step's arguments must match its function's parameters and keep it within live buffers.
    pub unsafe fn enqueue(self, gpu: &Gpu) -> Result<()> {
        self.steps.into_iter().try_for_each(|step| match step {
            // SAFETY: the range is a buffer's, which the caller keeps alive.
            Step::Zero { start, bytes } => unsafe { gpu.memset(start, 0, bytes) },
            Step::Run { module, function, geometry, arguments } => {
                let function = gpu.function(module.source(), &module.defines(), &function)?;
                // SAFETY: the caller vouches for the arguments, and a test for the first statement.
                unsafe { gpu.launch_early(function, geometry, &arguments) }
            }
        })
    }
}

/// Enough ordinary blocks for `len` elements, if each thread takes `per_thread` of them.
pub(super) fn covering(len: usize, per_thread: usize) -> Geometry {
    Geometry::new(len.div_ceil(THREADS * per_thread), THREADS)
}

/// Elements in a thread's widest access.
pub(super) fn vector(dtype: DType) -> usize {
    VECTOR_BYTES / dtype.size()
}

/// Elements in a run of a kernel that takes either whole vectors or single elements.
pub(super) fn run_len(dtype: DType, whole: bool) -> usize {
    if whole { vector(dtype) } else { 1 }
}

/// The buffer's address, or null.
pub(crate) fn address<'a>(buffer: impl Into<Option<&'a Buffer>>) -> Address {
    buffer.into().map_or(0, Buffer::address)
}

/// Whether every address is aligned for the widest access, and every size a whole number of those.
pub(super) fn is_whole(dtype: DType, addresses: &[Address], sizes: &[usize]) -> bool {
    addresses.iter().all(|address| address % VECTOR_BYTES as Address == 0)
        && sizes.iter().all(|size| size % vector(dtype) == 0)
}

/// The kernels' `Type` of a buffer of floats or FP8.
pub(super) fn type_of(buffer: &Buffer) -> u32 {
    match buffer.dtype() {
        DType::F32 => 0,
        DType::BF16 => 1,
        DType::F16 => 2,
        DType::F8E4M3 => 3,
        _ => 4,
    }
}
