//! The CPU back end: the embedded default, and the reference for the GPU.
//!
//! Kernels copy cache-sized pieces of their buffers into `f32` scratch, compute there and round on
//! the way back. So each is written once for all number types, and an output may be an input
//! without two Rust references ever overlapping. The shapes alone fix the order of every sum,
//! which is why the bits do not depend on the threads.

mod attention;
mod blocks;
mod cached_attention;
mod compact;
mod convolution;
mod delta;
mod elementwise;
mod embedding;
mod fp8;
mod gather;
mod grouped;
mod layout;
mod loss;
mod math;
mod matmul;
mod memory;
mod norm;
#[cfg(target_arch = "x86_64")]
mod one_row;
mod optimizer;
mod product;
mod random;
mod reduce;
mod rope;
mod routing;
mod scratch;
mod softmax;
mod transpose;
mod view;
mod workers;
mod workspace;

use std::alloc::{self, Layout};
use std::time::Instant;

use parking_lot::Mutex;

use self::memory::Reservation;
pub use self::memory::available as available_bytes;
pub use self::product::ignores_cuts;
use self::view::View;
use self::workers::Workers;
pub use self::workspace::workspace_bytes;
use crate::ALIGNMENT;
use crate::kernel::Kernel;
use crate::{Address, Backend, Buffer, Device, Direction, Error, Finish, Info, Result, Target};

const LABEL: &str = "cpu";

/// Opens the host as a new device with an arena of its own.
///
/// Kernels run on the caller's thread and `threads - 1` others; zero means one for each core.
pub fn open(threads: usize) -> Result<Device> {
    let workers = Workers::new(threads)?;
    let reservation = Reservation::new()?;
    let plural = if workers.threads() == 1 { "" } else { "s" };
    let info = Info {
        label: LABEL.into(),
        name: format!("CPU with {} thread{plural}", workers.threads()),
        target: Target::Cpu,
        capacity: reservation.capacity(),
        deterministic: true,
        fp8: true,
    };
    let (opened, timestamps) = (Instant::now(), Mutex::default());
    Ok(Device::new(Cpu { info, workers, reservation, opened, timestamps }))
}

struct Cpu {
    info: Info,
    workers: Workers,
    reservation: Reservation,
    opened: Instant,
    timestamps: Mutex<Vec<f64>>,
}

fn layout_alone(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.max(1), ALIGNMENT).ok()
}

impl Backend for Cpu {
    fn info(&self) -> &Info {
        &self.info
    }

    fn grow(&self, bytes: usize) -> Result<Address> {
        self.reservation.grow(bytes)
    }

    fn allocate_alone(&self, bytes: usize) -> Result<Address> {
        // SAFETY: the layout's size is not zero.
        let start = layout_alone(bytes).map(|layout| unsafe { alloc::alloc(layout) });
        let Some(start) = start.filter(|start| !start.is_null()) else {
            return Err(Error::out_of_memory(LABEL, bytes, memory::available()));
        };
        // SAFETY: the allocation has at least `bytes` bytes.
        unsafe { start.write_bytes(u8::MAX, bytes) };
        Ok(start as Address)
    }

    unsafe fn free_alone(&self, address: Address, bytes: usize) {
        if let Some(layout) = layout_alone(bytes) {
            // SAFETY: `allocate_alone` made it with this layout, as the caller promises.
            unsafe { alloc::dealloc(address as *mut u8, layout) };
        }
    }

    fn write(&self, out: &Buffer, bytes: &[u8]) -> Result<()> {
        View::new(out).store_bits(0, bytes);
        Ok(())
    }

    fn read(&self, buffer: &Buffer, bytes: &mut [u8]) -> Result<()> {
        View::new(buffer).load_bits(0, bytes);
        Ok(())
    }

    /// The bytes move as late as they may, so that a missing wait shows here as it would on a GPU.
    unsafe fn start_copy(
        &self,
        direction: Direction,
        host: Address,
        buffer: &Buffer,
    ) -> Result<Finish> {
        let bytes = buffer.bytes();
        let (from, to) = match direction {
            Direction::Upload => (host, buffer.address()),
            Direction::Download => (buffer.address(), host),
        };
        Ok(Box::new(move || {
            // SAFETY: the caller vouches for both sides, which lie in different mappings.
            unsafe { (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes) };
            Ok(())
        }))
    }

    fn workspace_bytes(&self, kernel: &Kernel<'_>) -> usize {
        workspace_bytes(kernel, &self.info)
    }

    fn launch(&self, kernel: &Kernel<'_>, scratch: &Buffer) -> Result<()> {
        let (workers, workspace) = (&self.workers, View::new(scratch));
        let part = |kernel: &Kernel<'_>, scratch: &Buffer| self.launch(kernel, scratch);
        match kernel {
            Kernel::Fill(kernel) => layout::fill(workers, kernel),
            Kernel::Random(kernel) => random::random(workers, kernel),
            Kernel::Convert(kernel) => layout::convert(workers, kernel),
            Kernel::Rearrange(kernel) => layout::rearrange(workers, kernel),
            Kernel::Map(kernel) => elementwise::map(workers, kernel),
            Kernel::MapBackward(kernel) => elementwise::map_backward(workers, kernel),
            Kernel::Binary(kernel) => elementwise::binary(workers, kernel),
            Kernel::ScaleRows(kernel) => elementwise::scale_rows(workers, kernel),
            Kernel::Sum(kernel) => reduce::sum(workers, kernel),
            Kernel::Dropout(kernel) => random::dropout(workers, kernel),
            Kernel::SwiGlu(kernel) => elementwise::swiglu(workers, kernel),
            Kernel::SwiGluBackward(kernel) => elementwise::swiglu_backward(workers, kernel),
            Kernel::Softmax(kernel) => softmax::forward(workers, kernel),
            Kernel::SoftmaxBackward(kernel) => softmax::backward(workers, kernel),
            Kernel::Norm(kernel) => norm::forward(workers, kernel),
            Kernel::NormBackward(kernel) => norm::backward(workers, kernel, workspace),
            Kernel::NormSums(kernel) => norm::sums(workers, kernel),
            Kernel::Matmul(kernel) => matmul::matmul(workers, kernel),
            Kernel::BatchedMatmul(kernel) => matmul::batched(workers, kernel),
            Kernel::GatedMatmul(kernel) => kernel.in_parts(scratch, part)?,
            Kernel::GatedMatmulBackward(kernel) => kernel.in_parts(scratch, part)?,
            Kernel::AdaptedMatmul(kernel) => kernel.in_parts(scratch, part)?,
            Kernel::LowRankMatmul(kernel) => kernel.in_parts(scratch, part)?,
            Kernel::Rope(kernel) => rope::rope(workers, kernel),
            Kernel::Attention(kernel) if kernel.has_parts() => kernel.in_parts(scratch, part)?,
            Kernel::Attention(kernel) => attention::forward(workers, kernel),
            Kernel::AttentionBackward(kernel) if kernel.has_parts() => {
                kernel.in_parts(scratch, part)?
            }
            Kernel::AttentionBackward(kernel) => attention::backward(workers, kernel, workspace),
            Kernel::CachedAttention(kernel) => cached_attention::forward(workers, kernel),
            Kernel::Convolution(kernel) => convolution::forward(workers, kernel),
            Kernel::ConvolutionBackward(kernel) => {
                convolution::backward(workers, kernel, workspace)
            }
            Kernel::DeltaRule(kernel) => delta::forward(workers, kernel),
            Kernel::DeltaRuleBackward(kernel) => delta::backward(workers, kernel, workspace),
            Kernel::Route(kernel) => routing::route(workers, kernel),
            Kernel::RouteBackward(kernel) => routing::route_backward(workers, kernel),
            Kernel::SortChoices(kernel) => routing::sort(kernel),
            Kernel::SumChoices(kernel) => routing::sum_choices(workers, kernel),
            Kernel::GroupedMatmul(kernel) => grouped::product(workers, kernel, scratch)?,
            Kernel::GroupedGradient(kernel) => grouped::gradient(workers, kernel, scratch)?,
            Kernel::WeightedSwiGlu(kernel) => grouped::swiglu(workers, kernel),
            Kernel::WeightedSwiGluBackward(kernel) => grouped::swiglu_backward(workers, kernel),
            Kernel::GroupedGated(kernel) => kernel.in_parts(scratch, part)?,
            Kernel::GroupedGatedBackward(kernel) => kernel.in_parts(scratch, part)?,
            Kernel::Embedding(kernel) => embedding::forward(workers, kernel),
            Kernel::EmbeddingBackward(kernel) => embedding::backward(workers, kernel),
            Kernel::Gather(kernel) => gather::forward(workers, kernel),
            Kernel::GatherBackward(kernel) => gather::backward(workers, kernel),
            Kernel::LogitSummary(kernel) => loss::logit_summary(workers, kernel),
            Kernel::CrossEntropy(kernel) => loss::cross_entropy(workers, kernel),
            Kernel::MatmulCrossEntropy(kernel) => kernel.in_parts(scratch, part)?,
            Kernel::AbsMax(kernel) => reduce::abs_max(workers, kernel),
            Kernel::Quantize(kernel) => fp8::quantize(workers, kernel),
            Kernel::Dequantize(kernel) => fp8::dequantize(workers, kernel),
            Kernel::QuantizeBlocks(kernel) => blocks::quantize(workers, kernel),
            Kernel::DequantizeBlocks(kernel) => blocks::dequantize(workers, kernel),
            Kernel::AddRounded(kernel) => compact::add_rounded(workers, kernel),
            Kernel::CompactAdam(kernel) => compact::adam(workers, kernel),
            Kernel::SumSquares(kernel) => reduce::sum_squares(workers, kernel),
            Kernel::Adam(kernel) => optimizer::adam(workers, kernel),
            Kernel::Sgd(kernel) => optimizer::sgd(workers, kernel),
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn timestamp(&self) -> Result<()> {
        self.timestamps.lock().push(self.opened.elapsed().as_secs_f64());
        Ok(())
    }

    fn take_timestamps(&self) -> Result<Vec<f64>> {
        Ok(std::mem::take(&mut self.timestamps.lock()))
    }
}
