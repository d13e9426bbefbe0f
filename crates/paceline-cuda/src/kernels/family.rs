//! The `.cu` files, and the macros that each is compiled with.

use paceline_device::DType;
use paceline_device::kernel::{ConvolutionInputs, Gating, NormKind, Router};

use super::delta_phase::{FACTORS_BYTES, Phase};
use crate::compiler::{Source, Variant, source};

/// The header that every kernel of ours builds on.
pub(crate) const COMMON: Source = source!("common.cuh", source!("ptx.cuh"));
/// Rows that are grouped by expert.
pub(crate) const GROUPS: Source = source!("groups.cuh", COMMON);
/// Transposition of bytes in registers, which Hopper's kernels use too.
pub(crate) const PATCHES: Source = source!("patches.cuh", COMMON);
const PHILOX: Source = source!("philox.cuh", COMMON);
const FRAGMENT: Source = source!("fragment.cuh", COMMON);
const TILES: Source = source!("tiles.cuh", FRAGMENT);
const DELTA: Source = source!("delta.cuh", source!("matrices.cuh", FRAGMENT));

/// The choices that a warp sorts.
pub(super) const CHUNK: usize = 256;

/// The numbers of taps that the convolution is compiled for.
pub(super) const WINDOWS: [usize; 2] = [4, ConvolutionInputs::MOST_TAPS];

/// One file with its macros. A `DType` is the element type `T`, and a `bool` is `WHOLE`: whether
/// all rows are whole numbers of aligned 16-byte runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Module {
    Compact,
    Copy,
    Matmul,
    Optimizer,
    Blocks(DType),
    Elementwise(DType),
    Fp8(DType),
    Gather(DType),
    Grouped(DType),
    Routing(DType),
    Map(DType),
    Random(DType),
    Softmax(DType),
    Embedding(DType, bool),
    Loss(DType, bool),
    Quantize(DType, bool),
    Rope(DType, bool),
    Sum(DType, bool),
    SwiGlu(DType, bool, Gating),
    Norm(DType, bool, NormKind),
    /// With the elements of a head that a block takes at once: one of [`slices`].
    Attention(DType, usize),
    /// Likewise.
    CachedAttention(DType, usize),
    /// With one of [`WINDOWS`].
    Convolution(DType, usize),
    Delta(DType, Phase),
}

/// The sizes that attention is compiled for. A block's tiles must fit 99 KiB on every card.
pub(super) fn slices(dtype: DType) -> &'static [usize] {
    if dtype == DType::F32 { &[64] } else { &[64, 128] }
}

impl Module {
    fn all() -> Vec<Self> {
        let mut all = vec![Self::Compact, Self::Copy, Self::Matmul, Self::Optimizer];
        for dtype in [DType::BF16, DType::F32, DType::F16] {
            all.extend(
                [
                    Self::Blocks,
                    Self::Elementwise,
                    Self::Fp8,
                    Self::Gather,
                    Self::Grouped,
                    Self::Routing,
                    Self::Map,
                    Self::Random,
                    Self::Softmax,
                ]
                .map(|of| of(dtype)),
            );
            for whole in [true, false] {
                all.extend(
                    [NormKind::Rms, NormKind::Layer].map(|kind| Self::Norm(dtype, whole, kind)),
                );
                let files = [Self::Embedding, Self::Loss, Self::Quantize, Self::Rope, Self::Sum];
                all.extend(
                    [Gating::Silu, Gating::GeluTanh].map(|it| Self::SwiGlu(dtype, whole, it)),
                );
                all.extend(files.map(|of| of(dtype, whole)));
            }
            all.extend(WINDOWS.map(|taps| Self::Convolution(dtype, taps)));
            all.extend(Phase::ALL.map(|phase| Self::Delta(dtype, phase)));
            for &slice in slices(dtype) {
                all.extend([Self::Attention(dtype, slice), Self::CachedAttention(dtype, slice)]);
            }
        }
        all
    }

    /// Whether training a Llama in `bf16` or FP8 needs it.
    fn is_common(self) -> bool {
        use DType::{BF16, F32};
        matches!(
            self,
            Self::Copy
                | Self::Optimizer
                | Self::Elementwise(BF16 | F32)
                | Self::Fp8(BF16)
                | Self::Random(F32)
                | Self::Embedding(BF16, true)
                | Self::Loss(BF16, true)
                | Self::Quantize(BF16, true)
                | Self::Rope(BF16, true)
                | Self::Sum(F32, _)
                | Self::SwiGlu(BF16, true, Gating::Silu)
                | Self::Norm(BF16, true, NormKind::Rms)
        )
    }

    pub fn source(self) -> Source {
        match self {
            Self::Compact => source!("compact.cu", PHILOX),
            Self::Blocks(_) => source!("blocks.cu", COMMON),
            Self::Copy => source!("copy.cu", COMMON),
            Self::Matmul => source!("matmul.cu", COMMON),
            Self::Optimizer => source!("optimizer.cu", COMMON),
            Self::Elementwise(_) => source!("elementwise.cu", COMMON),
            Self::Fp8(_) => source!("fp8.cu", COMMON),
            Self::Gather(_) => source!("gather.cu", COMMON),
            Self::Grouped(_) => source!("grouped.cu", FRAGMENT, GROUPS),
            Self::Routing(_) => source!("routing.cu", COMMON),
            Self::Map(_) => source!("map.cu", COMMON),
            Self::Random(_) => source!("random.cu", PHILOX),
            Self::Softmax(_) => source!("softmax.cu", COMMON),
            Self::Embedding(..) => source!("embedding.cu", COMMON),
            Self::Loss(..) => source!("loss.cu", COMMON),
            Self::Quantize(..) => source!("quantize.cu", PATCHES),
            Self::Rope(..) => source!("rope.cu", COMMON),
            Self::Sum(..) => source!("sum.cu", COMMON),
            Self::SwiGlu(..) => source!("swiglu.cu", COMMON),
            Self::Norm(..) => source!("norm.cu", COMMON),
            Self::Attention(..) => source!("attention.cu", PHILOX, TILES),
            Self::CachedAttention(..) => source!("cached_attention.cu", TILES),
            Self::Convolution(..) => source!("convolution.cu", COMMON),
            Self::Delta(_, Phase::Prepare) => source!("delta_prepare.cu", DELTA),
            Self::Delta(_, Phase::Scan) => source!("delta_scan.cu", DELTA),
            Self::Delta(_, Phase::Gradients) => source!("delta_gradients.cu", DELTA),
        }
    }

    pub fn defines(self) -> Vec<String> {
        let element = |dtype: DType| format!("T={dtype}");
        let flag = |name: &str, on: bool| format!("{name}={on}");
        match self {
            Self::Compact | Self::Copy | Self::Matmul | Self::Optimizer => Vec::new(),
            Self::Blocks(dtype)
            | Self::Elementwise(dtype)
            | Self::Fp8(dtype)
            | Self::Gather(dtype)
            | Self::Grouped(dtype)
            | Self::Map(dtype)
            | Self::Random(dtype)
            | Self::Softmax(dtype) => {
                vec![element(dtype)]
            }
            Self::Embedding(dtype, whole)
            | Self::Loss(dtype, whole)
            | Self::Quantize(dtype, whole)
            | Self::Rope(dtype, whole)
            | Self::Sum(dtype, whole) => vec![element(dtype), flag("WHOLE", whole)],
            Self::SwiGlu(dtype, whole, gating) => {
                vec![
                    element(dtype),
                    flag("WHOLE", whole),
                    flag("GEGLU", gating == Gating::GeluTanh),
                ]
            }
            Self::Norm(dtype, whole, kind) => {
                vec![element(dtype), flag("WHOLE", whole), flag("LAYER", kind == NormKind::Layer)]
            }
            Self::Attention(dtype, slice) | Self::CachedAttention(dtype, slice) => {
                vec![element(dtype), format!("SLICE={slice}")]
            }
            Self::Routing(dtype) => vec![
                element(dtype),
                format!("MOST_EXPERTS={}", Router::MOST_EXPERTS),
                format!("CHUNK={CHUNK}"),
            ],
            Self::Convolution(dtype, taps) => vec![element(dtype), format!("TAPS={taps}")],
            Self::Delta(dtype, phase) => vec![
                element(dtype),
                format!("MEMORY_BYTES={}", phase.memory_bytes(dtype)),
                format!("FACTORS_BYTES={FACTORS_BYTES}"),
            ],
        }
    }
}

/// Every way in which a source is compiled.
pub(crate) fn variants() -> Vec<Variant> {
    let variant = |module: Module| Variant {
        source: module.source(),
        defines: module.defines(),
        preload: module.is_common(),
        oldest: 80,
    };
    Module::all().into_iter().map(variant).collect()
}

#[cfg(test)]
mod tests {
    use super::Module;

    /// A kernel that did not wait would race with the one before it.
    #[test]
    fn every_kernel_begins_by_following_the_previous_one() {
        for source in Module::all().into_iter().map(Module::source) {
            assert!(source.text.contains("KERNEL(") && !source.text.contains("__global__"));
            for kernel in source.text.split("KERNEL(").skip(1) {
                let body = kernel.split_once('{').unwrap().1.trim_start_matches([' ', '\\', '\n']);
                assert!(body.starts_with("follow_previous_kernel();"), "in {}", source.name);
            }
        }
    }
}
