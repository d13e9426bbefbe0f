//! Opens a card, and sends each kernel to a library or to a kernel of ours.

mod background;
#[cfg(test)]
mod tests;
mod variants;
mod workspace;

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
use paceline_device::kernel::Kernel;
use paceline_device::{
    Address, Backend, Buffer, Device, Direction, Error, Finish, Info, Result, Target,
};
use parking_lot::Mutex;

use self::background::{Compiling, Starting};
pub use self::workspace::workspace_bytes;
use crate::compiler::Nvrtc;
use crate::driver::{
    self, Card, Context, Event, GRANULE, Hardware, Range, Staging, Status, Stream,
};
use crate::gpu::Gpu;
use crate::hopper::attention::{backward, forward};
use crate::hopper::{self, gated, grouped, low_rank};
use crate::kernels;
use crate::libraries::attention::{self, FusedAttention, Operands};
use crate::libraries::matmul::Products;
use crate::libraries::{CublasLt, Cudnn, Warnings};

/// Free memory that the arena leaves alone, for what the driver allocates later: the libraries'
/// kernels, threads' stacks, and the spare output of a product that is being timed.
pub const RESERVE_BYTES: usize = 1536 << 20;

/// The CUDA back end.
pub(crate) struct Cuda {
    products: Starting<Products>,
    attention: Starting<FusedAttention>,
    pub gpu: Gpu,
    info: Info,
    range: Mutex<Range>,
    staging: Mutex<Staging>,
    /// For copies beside the kernels, by [`Direction`].
    copy_streams: [Stream; 2],
    timestamps: Mutex<Vec<Event>>,
    warnings: Mutex<Warnings>,
    _compiling: Compiling,
}

/// Opens GPU `ordinal`. If `deterministic`, every kernel gives the same bits on every run.
pub fn open(ordinal: usize, deterministic: bool) -> Result<Device> {
    driver::version()?;
    background::spawn(|| _ = load_libraries());
    let hardware = Hardware::new(ordinal)?;
    let card = supported_card(hardware)?;
    let nvrtc = Nvrtc::usable().or_else(|error| load_libraries().and(Err(error)))?;
    nvrtc.check_architecture(card.architecture)?;
    let mut variants = variants::variants(card.architecture, nvrtc.version());
    variants.retain(|variant| variant.preload);
    let compiling = background::compile(variants, card.architecture);

    let context = Context::new(hardware)?;
    load_libraries()?;
    let capacity = context.free_bytes()?.saturating_sub(RESERVE_BYTES) / GRANULE * GRANULE;
    let (label, fp8) = (format!("cuda:{ordinal}"), card.has_fp8());
    let [for_products, for_attention] = [&context; 2].map(Arc::clone);
    let mut warnings = Warnings::default();
    if card.architecture == hopper::ARCHITECTURE {
        warnings.unread.extend(nvrtc.version().hopper_note());
    }
    Ok(Device::new(Cuda {
        products: Starting::new(move || Products::new(&for_products, deterministic)),
        attention: Starting::new(move || FusedAttention::new(&for_attention, deterministic)),
        info: Info { label, name: card.name, target: Target::Cuda, capacity, deterministic, fp8 },
        range: Mutex::new(Range::reserve(&context, capacity)?),
        staging: Mutex::new(Staging::new(&context)?),
        copy_streams: [Stream::new(&context)?, Stream::new(&context)?],
        gpu: Gpu::new(context, card.architecture)?,
        timestamps: Mutex::default(),
        warnings: Mutex::new(warnings),
        _compiling: compiling,
    }))
}

/// NVRTC comes first, since cuDNN then finds the same copy if both are for the same CUDA. The error
/// names all that are missing.
fn load_libraries() -> Result<()> {
    let errors = [Nvrtc::usable().err(), CublasLt::get().err(), Cudnn::usable().err()];
    let lines: Vec<String> = errors.iter().flatten().map(Error::to_string).collect();
    if lines.is_empty() { Ok(()) } else { Err(Error::Unavailable(lines.join("\n"))) }
}

fn supported_card(hardware: Hardware) -> Result<Card> {
    let card = hardware.card()?;
    if !card.is_supported() {
        return Err(Error::Unavailable(format!("cannot use {card}; use a newer GPU, or the CPU")));
    }
    if hardware.attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)? == 0 {
        return Err(Error::Unavailable(format!(
            "the driver offers no virtual memory management on {}; on a virtual GPU, enable unified memory",
            card.name
        )));
    }
    Ok(card)
}

/// A sentence for each kind of large product or attention that `device` has run on a slow general
/// kernel since the last call, with the reason, and one if NVRTC's version rules out our Hopper
/// kernels. Each is given once.
pub fn fallbacks(device: &Device) -> Vec<String> {
    device
        .backend_as::<Cuda>()
        .map(|cuda| std::mem::take(&mut cuda.warnings.lock().unread))
        .unwrap_or_default()
}

/// What has been taken of the arena's room since `device` was opened, by NCCL above all.
pub fn taken_bytes(device: &Device) -> Result<usize> {
    let Some(cuda) = device.backend_as::<Cuda>() else { return Ok(0) };
    let room = cuda.bound()?.context.free_bytes()? + cuda.range.lock().mapped();
    Ok((cuda.info.capacity + RESERVE_BYTES).saturating_sub(room))
}

impl Cuda {
    /// The card, bound to the calling thread.
    fn bound(&self) -> Result<&Gpu> {
        self.gpu.context.bind().map(|()| &self.gpu)
    }
}

impl Backend for Cuda {
    fn info(&self) -> &Info {
        &self.info
    }

    fn grow(&self, bytes: usize) -> Result<Address> {
        self.range.lock().grow(bytes, &self.info.label)
    }

    fn allocate_alone(&self, bytes: usize) -> Result<Address> {
        let (gpu, mut address) = (self.bound()?, 0);
        // SAFETY: the pointer is valid.
        let status = unsafe { gpu.context.driver.cuMemAlloc_v2(&mut address, bytes) };
        if status == Status::OUT_OF_MEMORY {
            return Err(Error::out_of_memory(&self.info.label, bytes, gpu.context.free_bytes()?));
        }
        status.check("allocate memory")?;
        // SAFETY: that much was just allocated.
        unsafe { gpu.memset(address, 0xff, bytes) }?;
        Ok(address)
    }

    unsafe fn free_alone(&self, address: Address, _: usize) {
        // A failure of earlier work is sticky, so the next call reports it.
        let _ = self.synchronize();
        // SAFETY: the caller vouches for the allocation, and its work is done.
        let _ = unsafe { self.gpu.context.driver.cuMemFree_v2(address) };
    }

    fn write(&self, out: &Buffer, bytes: &[u8]) -> Result<()> {
        // SAFETY: `Buffer::write` has checked that the sizes are equal.
        unsafe { self.staging.lock().write(&self.bound()?.stream, out.address(), bytes) }
    }

    fn read(&self, buffer: &Buffer, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: `Buffer::read_into` has checked that the sizes are equal.
        unsafe { self.staging.lock().read(&self.bound()?.stream, buffer.address(), bytes) }
    }

    unsafe fn pin(&self, start: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller keeps the memory mapped.
        unsafe { self.bound()?.context.driver.cuMemHostRegister_v2(start as *mut u8, bytes, 0) }
            .check("lock host memory")
    }

    unsafe fn unpin(&self, start: Address) {
        let _ = self.synchronize();
        // SAFETY: the caller vouches for the memory, and every copy has joined the kernels' stream.
        let _ = unsafe { self.gpu.context.driver.cuMemHostUnregister(start as *mut u8) };
    }

    unsafe fn start_copy(
        &self,
        direction: Direction,
        host: Address,
        buffer: &Buffer,
    ) -> Result<Finish> {
        let (gpu, stream) = (self.bound()?, &self.copy_streams[direction as usize]);
        let (ready, done) = (Event::new(&gpu.context)?, Event::new(&gpu.context)?);
        // An upload waits too: earlier kernels may still use the memory under its buffer.
        gpu.stream.record(&ready)?;
        stream.wait(&ready)?;
        let (driver, host, card, bytes) =
            (gpu.context.driver, host as *mut u8, buffer.address(), buffer.bytes());
        // SAFETY: the caller vouches for both sides.
        unsafe {
            match direction {
                Direction::Upload => driver.cuMemcpyHtoDAsync_v2(card, host, bytes, stream.raw()),
                Direction::Download => driver.cuMemcpyDtoHAsync_v2(host, card, bytes, stream.raw()),
            }
        }
        .check("copy offloaded state")?;
        stream.record(&done)?;
        let device = buffer.device().clone();
        Ok(Box::new(move || {
            device.backend_as::<Self>().map_or(Ok(()), |cuda| cuda.bound()?.stream.wait(&done))
        }))
    }

    fn workspace_bytes(&self, kernel: &Kernel<'_>) -> usize {
        workspace_bytes(kernel, &self.info)
    }

    fn launch(&self, kernel: &Kernel<'_>, workspace: &Buffer) -> Result<()> {
        let gpu = self.bound()?;
        let attend = |operands| self.attention.lock()?.launch(gpu, operands, workspace);
        let part = |kernel: &Kernel<'_>, workspace: &Buffer| self.launch(kernel, workspace);
        // SAFETY: the device has checked the call that the product is made from, and sized the
        // workspace for it.
        let fused = |product: gated::Product<'_>| unsafe { product.launch(gpu, workspace) };
        // SAFETY: likewise.
        let by_groups = |product: grouped::Rows| unsafe { product.launch(gpu) };
        let general = || kernels::launch(gpu, kernel, workspace);
        let offer = match kernel {
            Kernel::GroupedMatmul(call) => {
                return grouped::Rows::plain(gpu, call).map_or_else(general, by_groups);
            }
            Kernel::GroupedGated(call) => {
                let product = grouped::Rows::gated(gpu, call);
                return product.map_or_else(|| call.in_parts(workspace, part), by_groups);
            }
            Kernel::GroupedGatedBackward(call) => {
                let product = grouped::Rows::gated_backward(gpu, call, workspace);
                return product.map_or_else(|| call.in_parts(workspace, part), by_groups);
            }
            Kernel::GroupedGradient(call) => {
                // SAFETY: the device has checked the call.
                let launch = |product: grouped::Gradient| unsafe { product.launch(gpu) };
                return grouped::Gradient::new(gpu, call).map_or_else(general, launch);
            }
            Kernel::GatedMatmul(call) => {
                let product = gated::Product::forward(gpu, call);
                return product.map_or_else(|| call.in_parts(workspace, part), fused);
            }
            Kernel::GatedMatmulBackward(call) => {
                let product = gated::Product::backward(gpu, call);
                return product.map_or_else(|| call.in_parts(workspace, part), fused);
            }
            Kernel::AdaptedMatmul(call) => {
                let Some(product) = gated::Adapted::new(gpu, call) else {
                    return call.in_parts(workspace, part);
                };
                // SAFETY: the device has checked the call.
                return unsafe { product.launch(gpu) };
            }
            Kernel::MatmulCrossEntropy(call) => {
                let Some(head) = gated::Head::new(gpu, call) else {
                    return call.in_parts(workspace, part);
                };
                // SAFETY: the device has checked the call, and sized the workspace for it.
                return unsafe { head.launch(gpu, workspace) };
            }
            Kernel::LowRankMatmul(call) => {
                let Some(pass) = low_rank::Pass::new(gpu, call) else {
                    return call.in_parts(workspace, part);
                };
                // SAFETY: the device has checked the call, and sized the workspace for it.
                return unsafe { pass.launch(gpu, workspace) };
            }
            Kernel::Matmul(product) => self.products.lock()?.launch(gpu, product, workspace)?,
            Kernel::BatchedMatmul(call) => {
                self.products.lock()?.launch_batch(gpu, call, workspace)?
            }
            Kernel::Attention(call) if hopper::attention::takes(gpu, call) => {
                // SAFETY: the device has checked the call.
                return unsafe { forward::launch(gpu, call) };
            }
            Kernel::Attention(call) if call.has_parts() => return call.in_parts(workspace, part),
            Kernel::Attention(call) if !attention::is_generation_step(call) => {
                attend(Operands::forward(call))?
            }
            Kernel::AttentionBackward(call) if backward::takes(gpu, call) => {
                // SAFETY: the device has checked the call, and sized the workspace for it.
                return unsafe { backward::launch(gpu, call, workspace, self.info.deterministic) };
            }
            Kernel::AttentionBackward(call) if call.has_parts() => {
                return call.in_parts(workspace, part);
            }
            Kernel::AttentionBackward(call) => attend(Operands::backward(call))?,
            _ => return general(),
        };
        offer.or_else(|refusal| {
            self.warnings.lock().note(kernel, refusal);
            general()
        })
    }

    fn synchronize(&self) -> Result<()> {
        self.bound()?.stream.synchronize()
    }

    fn timestamp(&self) -> Result<()> {
        let event = Event::timed(&self.gpu.context)?;
        self.gpu.stream.record(&event)?;
        self.timestamps.lock().push(event);
        Ok(())
    }

    fn take_timestamps(&self) -> Result<Vec<f64>> {
        let events = std::mem::take(&mut *self.timestamps.lock());
        self.synchronize()?;
        // The driver answers in `f32`, so each is measured from the one before.
        let earlier = events.first().into_iter().chain(&events);
        let mut now = 0.0;
        let advance = |(event, earlier): (&Event, &Event)| {
            now += event.seconds_since(earlier)?;
            Ok(now)
        };
        events.iter().zip(earlier).map(advance).collect()
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let _ = self.synchronize();
    }
}
