//! Every kernel in plain `f64`, straight from the catalogue's words. Gradients come from finite
//! differences, or from formulas other than the back ends'.

mod attention;
mod blocks;
mod cached_attention;
mod compact;
mod delta;
mod elementwise;
mod gated;
mod gather;
mod grouped;
mod linear;
mod low_rank;
mod routing;
mod softmax;
mod training;

use paceline_device::kernel::{Kernel, Mask};
use paceline_device::{Buffer, DType, random};

use crate::table::number::{decode, spacing};

/// A kernel's outputs, in the table's order, before they are rounded.
pub fn compute(kernel: &Kernel<'_>) -> Vec<Vec<f64>> {
    match kernel {
        Kernel::Fill(kernel) => vec![vec![kernel.value.into(); kernel.out.len()]],
        Kernel::Random(kernel) => vec![elementwise::random(kernel)],
        Kernel::Convert(kernel) => vec![read(kernel.input)],
        Kernel::Rearrange(kernel) => vec![elementwise::rearrange(kernel)],
        Kernel::Map(kernel) => vec![elementwise::map(kernel)],
        Kernel::MapBackward(kernel) => vec![elementwise::map_backward(kernel)],
        Kernel::Binary(kernel) => vec![elementwise::binary(kernel)],
        Kernel::ScaleRows(kernel) => {
            let (input, factors) = (read(kernel.input).into_iter(), read(kernel.factors));
            vec![input.enumerate().map(|(at, value)| value * factors[at / kernel.width]).collect()]
        }
        Kernel::Sum(kernel) => vec![elementwise::sum(kernel)],
        Kernel::Dropout(kernel) => vec![elementwise::dropout(kernel)],
        Kernel::SwiGlu(kernel) => {
            with_amax(gated::swiglu(kernel.gating, &read(kernel.input), kernel.width))
        }
        Kernel::SwiGluBackward(kernel) => with_amax(gated::swiglu_backward(
            kernel.gating,
            &read(kernel.input),
            &read(kernel.gradient),
            kernel.width,
        )),
        Kernel::Softmax(kernel) => vec![softmax::forward(kernel)],
        Kernel::SoftmaxBackward(kernel) => vec![softmax::backward(kernel)],
        Kernel::Norm(kernel) => linear::norm(kernel),
        Kernel::NormBackward(kernel) => linear::norm_backward(kernel),
        Kernel::NormSums(kernel) => vec![linear::norm_sums(kernel)],
        Kernel::Matmul(kernel) => vec![linear::matmul(kernel)],
        Kernel::BatchedMatmul(kernel) => vec![linear::batched_matmul(kernel)],
        Kernel::GatedMatmul(kernel) => gated::matmul(kernel),
        Kernel::GatedMatmulBackward(kernel) => with_amax(gated::matmul_backward(kernel)),
        Kernel::AdaptedMatmul(kernel) => vec![low_rank::adapted(kernel)],
        Kernel::LowRankMatmul(kernel) => low_rank::matmul(kernel),
        Kernel::Rope(kernel) => vec![attention::rope(kernel)],
        Kernel::Attention(kernel) => attention::forward(kernel),
        Kernel::AttentionBackward(kernel) => attention::backward(kernel),
        Kernel::CachedAttention(kernel) => vec![cached_attention::forward(kernel)],
        Kernel::Convolution(kernel) => vec![delta::convolution(kernel)],
        Kernel::ConvolutionBackward(kernel) => delta::convolution_backward(kernel),
        Kernel::DeltaRule(kernel) => delta::delta_rule(kernel),
        Kernel::DeltaRuleBackward(kernel) => delta::delta_rule_backward(kernel),
        Kernel::Route(kernel) => routing::route(kernel),
        Kernel::RouteBackward(kernel) => vec![routing::route_backward(kernel)],
        Kernel::SortChoices(kernel) => routing::sort(kernel),
        Kernel::SumChoices(kernel) => vec![routing::sum_choices(kernel)],
        Kernel::GroupedMatmul(kernel) => vec![grouped::product(kernel)],
        Kernel::GroupedGradient(kernel) => vec![grouped::gradient(kernel)],
        Kernel::WeightedSwiGlu(kernel) => grouped::swiglu(kernel, &read(kernel.inputs.gate_up)),
        Kernel::WeightedSwiGluBackward(kernel) => {
            grouped::swiglu_backward(kernel.inputs, &read(kernel.gradient), kernel.out)
        }
        Kernel::GroupedGated(kernel) => grouped::gated(kernel),
        Kernel::GroupedGatedBackward(kernel) => grouped::gated_backward(kernel),
        Kernel::Embedding(kernel) => vec![linear::embedding(kernel)],
        Kernel::EmbeddingBackward(kernel) => vec![linear::embedding_backward(kernel)],
        Kernel::Gather(kernel) => vec![gather::forward(kernel)],
        Kernel::GatherBackward(kernel) => vec![gather::backward(kernel)],
        Kernel::LogitSummary(kernel) => vec![training::summaries(&kernel.logits)],
        Kernel::CrossEntropy(kernel) => training::cross_entropy(kernel),
        Kernel::MatmulCrossEntropy(kernel) => {
            let private = [kernel.logits.buffer, kernel.factors].map(|it| vec![0.0; it.len()]);
            [training::head_losses(kernel)].into_iter().chain(private).collect()
        }
        Kernel::AbsMax(kernel) => vec![abs_max(&read(kernel.input))],
        Kernel::Quantize(kernel) => training::quantize(kernel),
        Kernel::Dequantize(kernel) => {
            let scale = read(kernel.scale)[0];
            vec![read(kernel.input).iter().map(|value| value * scale).collect()]
        }
        Kernel::QuantizeBlocks(kernel) => vec![blocks::quantize(kernel)],
        Kernel::DequantizeBlocks(kernel) => vec![blocks::dequantize(kernel)],
        Kernel::AddRounded(kernel) => vec![compact::add_rounded(kernel)],
        Kernel::CompactAdam(kernel) => compact::adam(kernel),
        Kernel::SumSquares(kernel) => {
            let square = |value: &f64| (value * f64::from(kernel.scale)).powi(2);
            vec![vec![read(kernel.input).iter().map(square).sum()]]
        }
        Kernel::Adam(kernel) => training::adam(kernel),
        Kernel::Sgd(kernel) => training::sgd(kernel),
    }
}

/// Rounds as a kernel does: to `f32`, and then to nearest even in `dtype`. FP8 saturates.
pub fn round(dtype: DType, value: f64) -> f64 {
    if dtype == DType::I32 || value.is_nan() {
        return value;
    }
    let single = f64::from(value as f32);
    let step = if single.is_finite() { spacing(dtype, single) } else { 1.0 };
    let rounded = (single / step).round_ties_even() * step;
    match dtype.fp8_limit().map(f64::from) {
        Some(limit) => rounded.clamp(-limit, limit),
        None if dtype == DType::F16 && rounded.abs() > 65_504.0 => rounded * f64::INFINITY,
        None => f64::from(rounded as f32),
    }
}

fn read(buffer: &Buffer) -> Vec<f64> {
    let bytes = buffer.read().unwrap();
    (0..buffer.len()).map(|index| decode(buffer.dtype(), &bytes, index)).collect()
}

fn read_or_zeros(buffer: Option<&Buffer>, len: usize) -> Vec<f64> {
    buffer.map_or_else(|| vec![0.0; len], read)
}

fn abs_max(values: &[f64]) -> Vec<f64> {
    let larger =
        |max: f64, value: &f64| if value.is_nan() || value.abs() > max { value.abs() } else { max };
    vec![values.iter().fold(0.0, larger)]
}

fn with_amax(out: Vec<f64>) -> Vec<Vec<f64>> {
    let amax = abs_max(&out);
    vec![out, amax]
}

/// The slope of `function` at `x`, by a central difference.
fn slope(x: f64, mut function: impl FnMut(f64) -> f64) -> f64 {
    let step = 1e-6 * x.abs().max(1.0);
    (function(x + step) - function(x - step)) / (2.0 * step)
}

fn word(key: u64, index: u64) -> u32 {
    random::block(key, index / 4)[index as usize % 4]
}

/// What dropout multiplies element `index` by.
fn kept(mask: Mask, index: u64) -> f64 {
    if word(mask.key, mask.first_index + index) >= mask.threshold() {
        mask.scale().into()
    } else {
        0.0
    }
}
