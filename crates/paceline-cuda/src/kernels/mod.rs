//! Our own kernels: the `.cu` files, and for each kernel of the catalogue the launches that make it.
//!
//! A `#[repr(C)]` struct here mirrors the struct of the same name in the file that it is passed to.

mod attention;
mod blocks;
pub(crate) mod cached_attention;
pub(crate) mod convolution;
pub(crate) mod cuts;
pub(crate) mod delta;
mod delta_phase;
mod elementwise;
mod embedding;
mod family;
mod fp8;
mod gather;
pub(crate) mod grouped;
mod layout;
mod loss;
mod matmul;
mod norm;
mod optimizer;
mod plan;
pub(crate) mod routing;
mod softmax;
mod sum;

use paceline_device::kernel::{Kernel, KernelKind, Rope};
use paceline_device::{Buffer, Error, Result};

pub(crate) use self::family::{COMMON, GROUPS, PATCHES, variants};
use self::plan::Plan;
pub(crate) use self::plan::address;
use crate::gpu::Gpu;

/// Enqueues `kernel`, which its device has checked.
pub(crate) fn launch(gpu: &Gpu, kernel: &Kernel<'_>, workspace: &Buffer) -> Result<()> {
    let mut plan = Plan::new(kernel.kind());
    add_steps(&mut plan, kernel, workspace, gpu.shared_bytes_limit)?;
    // SAFETY: each step has its kernel's parameters, and stays within the shapes that the device
    // checked the buffers against and within the workspace that those shapes were given.
    unsafe { plan.enqueue(gpu) }
}

/// Enqueues the part of `rope` that concerns the keys.
///
/// # Safety
/// Its device must have checked it.
pub(crate) unsafe fn rotate_keys(gpu: &Gpu, rope: &Rope<'_>) -> Result<()> {
    let mut plan = Plan::new(KernelKind::Rope);
    attention::rope(&mut plan, rope, rope.heads.heads)?;
    // SAFETY: the step has its kernel's parameters, and turns only heads of the checked buffer.
    unsafe { plan.enqueue(gpu) }
}

fn add_steps(
    plan: &mut Plan,
    kernel: &Kernel<'_>,
    workspace: &Buffer,
    shared_bytes_limit: usize,
) -> Result<()> {
    match kernel {
        Kernel::Fill(kernel) => elementwise::fill(plan, kernel),
        Kernel::Random(kernel) => elementwise::random(plan, kernel),
        Kernel::Convert(kernel) => layout::convert(plan, kernel),
        Kernel::Rearrange(kernel) => layout::rearrange(plan, kernel),
        Kernel::Map(kernel) => elementwise::map(plan, kernel),
        Kernel::MapBackward(kernel) => elementwise::map_backward(plan, kernel),
        Kernel::Binary(kernel) => elementwise::binary(plan, kernel),
        Kernel::ScaleRows(kernel) => elementwise::scale_rows(plan, kernel),
        Kernel::Sum(kernel) => sum::sum(plan, kernel, workspace)?,
        Kernel::Dropout(kernel) => elementwise::dropout(plan, kernel),
        Kernel::SwiGlu(kernel) => elementwise::swiglu(plan, kernel),
        Kernel::SwiGluBackward(kernel) => elementwise::swiglu_backward(plan, kernel),
        Kernel::Softmax(kernel) => softmax::forward(plan, kernel)?,
        Kernel::SoftmaxBackward(kernel) => softmax::backward(plan, kernel)?,
        Kernel::Norm(kernel) => norm::forward(plan, kernel)?,
        Kernel::NormBackward(kernel) => norm::backward(plan, kernel, workspace)?,
        Kernel::NormSums(kernel) => norm::sums(plan, kernel)?,
        Kernel::Matmul(kernel) => matmul::matmul(plan, kernel),
        Kernel::BatchedMatmul(kernel) => matmul::batched(plan, kernel),
        Kernel::GatedMatmul(_)
        | Kernel::GatedMatmulBackward(_)
        | Kernel::GroupedGated(_)
        | Kernel::GroupedGatedBackward(_)
        | Kernel::AdaptedMatmul(_)
        | Kernel::LowRankMatmul(_)
        | Kernel::MatmulCrossEntropy(_) => {
            return Err(Error::Backend(format!("{} must be launched in parts", kernel.kind())));
        }
        Kernel::Rope(kernel) => attention::rope(plan, kernel, 0)?,
        Kernel::Attention(kernel) => attention::forward(plan, kernel)?,
        Kernel::AttentionBackward(kernel) => attention::backward(plan, kernel, workspace)?,
        Kernel::CachedAttention(kernel) => cached_attention::forward(plan, kernel, workspace)?,
        Kernel::Convolution(kernel) => convolution::forward(plan, kernel)?,
        Kernel::ConvolutionBackward(kernel) => convolution::backward(plan, kernel, workspace)?,
        Kernel::DeltaRule(kernel) => delta::forward(plan, kernel, (workspace, shared_bytes_limit))?,
        Kernel::DeltaRuleBackward(kernel) => {
            delta::backward(plan, kernel, (workspace, shared_bytes_limit))?
        }
        Kernel::Route(kernel) => routing::route(plan, kernel)?,
        Kernel::RouteBackward(kernel) => routing::route_backward(plan, kernel)?,
        Kernel::SortChoices(kernel) => routing::sort(plan, kernel, workspace),
        Kernel::SumChoices(kernel) => routing::sum_choices(plan, kernel)?,
        Kernel::GroupedMatmul(kernel) => grouped::product(plan, kernel)?,
        Kernel::GroupedGradient(kernel) => grouped::gradient(plan, kernel)?,
        Kernel::WeightedSwiGlu(kernel) => grouped::swiglu(plan, kernel)?,
        Kernel::WeightedSwiGluBackward(kernel) => grouped::swiglu_backward(plan, kernel)?,
        Kernel::Embedding(kernel) => embedding::forward(plan, kernel),
        Kernel::EmbeddingBackward(kernel) => embedding::backward(plan, kernel, workspace)?,
        Kernel::Gather(kernel) => gather::forward(plan, kernel),
        Kernel::GatherBackward(kernel) => gather::backward(plan, kernel),
        Kernel::LogitSummary(kernel) => loss::logit_summary(plan, kernel)?,
        Kernel::CrossEntropy(kernel) => loss::cross_entropy(plan, kernel, shared_bytes_limit)?,
        Kernel::AbsMax(kernel) => fp8::abs_max(plan, kernel),
        Kernel::Quantize(kernel) => fp8::quantize(plan, kernel),
        Kernel::Dequantize(kernel) => fp8::dequantize(plan, kernel),
        Kernel::QuantizeBlocks(kernel) => blocks::quantize(plan, kernel),
        Kernel::DequantizeBlocks(kernel) => blocks::dequantize(plan, kernel),
        Kernel::AddRounded(kernel) => optimizer::add_rounded(plan, kernel),
        Kernel::CompactAdam(kernel) => optimizer::compact_adam(plan, kernel),
        Kernel::SumSquares(kernel) => optimizer::sum_squares(plan, kernel, workspace)?,
        Kernel::Adam(kernel) => optimizer::adam(plan, kernel),
        Kernel::Sgd(kernel) => optimizer::sgd(plan, kernel),
    }
    Ok(())
}
