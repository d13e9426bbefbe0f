//! How much scratch memory each kernel gets from the arena on a GPU.

use paceline_device::kernel::{Attention, Kernel, NormKind, Rows};
use paceline_device::{DType, Info};

use crate::hopper::{self, grouped, low_rank};
use crate::kernels::cuts::{NormCut, ScatterCut, SumCut, square_parts};
use crate::kernels::{cached_attention, convolution, delta, routing};
use crate::libraries::attention::{self, Pass};
use crate::libraries::matmul;

/// What a norm's backward needs.
fn norm_floats(kind: NormKind, rows: Rows, dtype: DType) -> usize {
    let cut = NormCut::new(kind, rows, dtype);
    cut.scratch() + 2 * cut.partials()
}

/// The CUDA back end's [workspace rule](paceline_device::WorkspaceRule). It needs no GPU, and is the
/// same on every card: a kernel gets enough for whichever implementation will take it.
pub fn workspace_bytes(kernel: &Kernel<'_>, info: &Info) -> usize {
    let floats = |count: usize| count * size_of::<f32>();
    match kernel {
        Kernel::Matmul(call) => matmul::workspace_bytes(call.shape),
        Kernel::BatchedMatmul(call) => matmul::workspace_bytes(call.shape),
        Kernel::GatedMatmul(call) => matmul::workspace_bytes(call.product().shape),
        Kernel::GatedMatmulBackward(call) => {
            call.product_bytes() + matmul::workspace_bytes(call.shape)
        }
        Kernel::MatmulCrossEntropy(call) => {
            let in_parts = matmul::workspace_bytes(call.product().shape);
            in_parts.max(floats(hopper::gated::Head::workspace_floats(call)))
        }
        Kernel::AdaptedMatmul(call) => matmul::workspace_bytes(call.product.shape),
        Kernel::LowRankMatmul(call) => {
            let [tokens, width] = call.shape;
            let in_parts = matmul::workspace_bytes([tokens.max(width), call.factor.rank, 1]);
            in_parts.max(floats(low_rank::partial_sums(call)))
        }
        Kernel::Attention(call) => attention::workspace_bytes(call, Pass::Forward),
        Kernel::AttentionBackward(call) => {
            let in_cudnn =
                attention::workspace_bytes(&call.forward, Pass::backward(info.deterministic));
            let on_hopper = hopper::attention::backward::workspace_bytes(&call.forward);
            let Attention { heads, norms, qkv, log_sum_exp, .. } = call.forward;
            let for_norms = |kind| heads.head_rows().map(|it| norm_floats(kind, it.0, qkv.dtype()));
            // The general kernel keeps one sum for each softmax.
            let general =
                norms.iter().flat_map(|it| for_norms(it.kind)).fold(log_sum_exp.len(), usize::max);
            in_cudnn.max(on_hopper).max(floats(general))
        }
        Kernel::CachedAttention(call) => floats(cached_attention::workspace_floats(call)),
        Kernel::ConvolutionBackward(call) => floats(convolution::workspace_floats(&call.inputs)),
        Kernel::DeltaRule(call) => delta::forward_workspace_bytes(&call.inputs),
        Kernel::DeltaRuleBackward(call) => delta::backward_workspace_bytes(&call.inputs),
        Kernel::SortChoices(call) => floats(routing::workspace_words(call)),
        Kernel::GroupedGatedBackward(call) => {
            call.product_bytes().max(floats(grouped::shares(call)))
        }
        Kernel::Sum(call) => floats(SumCut::new(call.shape).partials),
        Kernel::SumSquares(call) => match square_parts(call.input.len()) {
            1 => 0,
            parts => floats(parts),
        },
        Kernel::NormBackward(call) => floats(norm_floats(call.kind, call.rows, call.input.dtype())),
        Kernel::EmbeddingBackward(call) => {
            let cut = ScatterCut::new(call.ids.len().min(ScatterCut::MOST_TOKENS));
            floats(2 * cut.key_words() + cut.chunks * call.width)
        }
        Kernel::Fill(_)
        | Kernel::Random(_)
        | Kernel::Convert(_)
        | Kernel::Rearrange(_)
        | Kernel::Map(_)
        | Kernel::MapBackward(_)
        | Kernel::Binary(_)
        | Kernel::ScaleRows(_)
        | Kernel::Dropout(_)
        | Kernel::SwiGlu(_)
        | Kernel::SwiGluBackward(_)
        | Kernel::Softmax(_)
        | Kernel::SoftmaxBackward(_)
        | Kernel::Norm(_)
        | Kernel::NormSums(_)
        | Kernel::Rope(_)
        | Kernel::Convolution(_)
        | Kernel::Route(_)
        | Kernel::RouteBackward(_)
        | Kernel::SumChoices(_)
        | Kernel::GroupedMatmul(_)
        | Kernel::GroupedGradient(_)
        | Kernel::GroupedGated(_)
        | Kernel::WeightedSwiGlu(_)
        | Kernel::WeightedSwiGluBackward(_)
        | Kernel::Embedding(_)
        | Kernel::Gather(_)
        | Kernel::GatherBackward(_)
        | Kernel::LogitSummary(_)
        | Kernel::CrossEntropy(_)
        | Kernel::AbsMax(_)
        | Kernel::Quantize(_)
        | Kernel::Dequantize(_)
        | Kernel::QuantizeBlocks(_)
        | Kernel::DequantizeBlocks(_)
        | Kernel::AddRounded(_)
        | Kernel::CompactAdam(_)
        | Kernel::Adam(_)
        | Kernel::Sgd(_) => 0,
    }
}
