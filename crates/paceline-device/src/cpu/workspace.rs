//! Workspaces of the CPU's kernels.

use super::grouped::gathered_bytes;
use crate::Info;
use crate::kernel::{Kernel, Rows};

/// Rows whose share of a norm's weight gradient one task sums.
pub(super) const NORM_ROWS: usize = 64;

/// Tokens whose share of a convolution's weight gradient one task sums.
pub(super) const CONVOLUTION_TOKENS: usize = 64;

/// The tasks of a norm's backward.
pub(super) fn norm_parts(rows: Rows) -> usize {
    rows.tokens.saturating_mul(rows.groups).div_ceil(NORM_ROWS)
}

/// The CPU's [workspace rule](crate::WorkspaceRule).
pub fn workspace_bytes(kernel: &Kernel<'_>, _: &Info) -> usize {
    let floats = match kernel {
        // Each task's share of the weight's and the bias's gradient.
        Kernel::NormBackward(kernel) => 2 * kernel.rows.width * norm_parts(kernel.rows),
        // Each query head's share of its keys' and values' gradients. Its norms need less.
        Kernel::AttentionBackward(kernel) => 2 * kernel.gradient.len(),
        // The result of its product.
        Kernel::GatedMatmulBackward(kernel) => kernel.product_bytes() / size_of::<f32>(),
        Kernel::ConvolutionBackward(kernel) => {
            let [batch, sequence, _] = kernel.inputs.shape;
            batch.saturating_mul(sequence).div_ceil(CONVOLUTION_TOKENS) * kernel.inputs.weight.len()
        }
        // Each sequence's share of the two parameters' gradients.
        Kernel::DeltaRuleBackward(kernel) => {
            2 * kernel.inputs.heads.batch * kernel.inputs.a_log.len()
        }
        // The rows of the operands that are gathered.
        Kernel::GroupedMatmul(kernel) => return gathered_bytes(kernel.groups, kernel.left),
        Kernel::GroupedGated(kernel) => {
            return gathered_bytes(kernel.activation.inputs.groups, kernel.input);
        }
        Kernel::GroupedGatedBackward(kernel) => {
            return kernel.product_bytes() + gathered_bytes(kernel.inputs.groups, kernel.gradient);
        }
        Kernel::GroupedGradient(kernel) => {
            return [kernel.left, kernel.right]
                .map(|it| gathered_bytes(kernel.groups, it))
                .iter()
                .sum();
        }
        Kernel::Fill(_)
        | Kernel::Random(_)
        | Kernel::Convert(_)
        | Kernel::Rearrange(_)
        | Kernel::Map(_)
        | Kernel::MapBackward(_)
        | Kernel::Binary(_)
        | Kernel::ScaleRows(_)
        | Kernel::Sum(_)
        | Kernel::Dropout(_)
        | Kernel::SwiGlu(_)
        | Kernel::SwiGluBackward(_)
        | Kernel::Softmax(_)
        | Kernel::SoftmaxBackward(_)
        | Kernel::Norm(_)
        | Kernel::NormSums(_)
        | Kernel::Matmul(_)
        | Kernel::BatchedMatmul(_)
        | Kernel::GatedMatmul(_)
        | Kernel::AdaptedMatmul(_)
        | Kernel::LowRankMatmul(_)
        | Kernel::Rope(_)
        | Kernel::Attention(_)
        | Kernel::CachedAttention(_)
        | Kernel::Convolution(_)
        | Kernel::DeltaRule(_)
        | Kernel::Route(_)
        | Kernel::RouteBackward(_)
        | Kernel::SortChoices(_)
        | Kernel::SumChoices(_)
        | Kernel::WeightedSwiGlu(_)
        | Kernel::WeightedSwiGluBackward(_)
        | Kernel::Embedding(_)
        | Kernel::EmbeddingBackward(_)
        | Kernel::Gather(_)
        | Kernel::GatherBackward(_)
        | Kernel::LogitSummary(_)
        | Kernel::CrossEntropy(_)
        | Kernel::MatmulCrossEntropy(_)
        | Kernel::AbsMax(_)
        | Kernel::Quantize(_)
        | Kernel::Dequantize(_)
        | Kernel::QuantizeBlocks(_)
        | Kernel::DequantizeBlocks(_)
        | Kernel::AddRounded(_)
        | Kernel::CompactAdam(_)
        | Kernel::SumSquares(_)
        | Kernel::Adam(_)
        | Kernel::Sgd(_) => 0,
    };
    floats * size_of::<f32>()
}
