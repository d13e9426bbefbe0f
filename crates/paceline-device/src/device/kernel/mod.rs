//! The catalogue: every kernel that a back end must have, and what it computes.
//!
//! Unless a kernel says otherwise:
//! - Buffers are dense and row-major, and its float buffers all have one type, `f32`, `bf16` or `f16`.
//! - Arithmetic is in `f32`, and each result is rounded once, to nearest even. A fused kernel rounds
//!   each intermediate to the storage type before it uses it, so it gives the bits of its parts.
//! - Every output element is written, and outputs overlap no other buffer. Sizes may be zero.
//! - The result depends on nothing but the arguments: not on threads, timing, or which optional
//!   outputs are asked for. On a device that is not [deterministic](crate::Info::deterministic),
//!   attention's backward may differ from call to call, and a product from process to process.
//! - An `amax` is one `f32` that receives the output's largest magnitude, as [`AbsMax`] would find
//!   it. The FP8 product that follows takes its scale from that.

mod attention;
mod blocks;
mod cached_attention;
mod check;
mod compact;
mod convolution;
mod delta;
mod elementwise;
mod fp8;
mod gated;
mod gather;
mod grouped;
mod grouped_gated;
mod head_norms;
mod loss;
mod low_rank;
mod matmul;
mod norm;
mod optimizer;
mod routing;
mod softmax;

use std::fmt;

pub use attention::*;
pub use blocks::*;
pub use cached_attention::*;
pub use check::Cost;
use check::{Check, Checker};
pub use compact::*;
pub use convolution::*;
pub use delta::*;
pub use elementwise::*;
pub use fp8::*;
pub use gated::*;
pub use gather::*;
pub use grouped::*;
pub use grouped_gated::*;
pub use head_norms::*;
pub use loss::*;
pub use low_rank::*;
pub use matmul::*;
pub use norm::*;
pub use optimizer::*;
pub use routing::*;
pub use softmax::*;

use crate::{Device, Result};

macro_rules! catalogue {
    ($($kernel:ident => $name:literal,)*) => {
        /// Any kernel, with its arguments.
        #[derive(Clone, Copy, Debug)]
        pub enum Kernel<'a> {
            $(#[doc = concat!("See [`", stringify!($kernel), "`].")] $kernel($kernel<'a>),)*
        }

        $(impl<'a> From<$kernel<'a>> for Kernel<'a> {
            fn from(kernel: $kernel<'a>) -> Self {
                Self::$kernel(kernel)
            }
        })*

        /// Which kernel of the catalogue, without its arguments. It displays as its name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum KernelKind {
            $(#[doc = concat!("See [`", stringify!($kernel), "`].")] $kernel,)*
        }

        impl KernelKind {
            /// The whole catalogue.
            pub const ALL: &[Self] = &[$(Self::$kernel),*];
        }

        impl fmt::Display for KernelKind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$kernel => $name,)*
                })
            }
        }

        impl Kernel<'_> {
            /// Which kernel it is.
            pub fn kind(&self) -> KernelKind {
                match self {
                    $(Self::$kernel(_) => KernelKind::$kernel,)*
                }
            }

            /// Checks that every buffer is on `device` and has the type and length that the shapes
            /// call for, which is what makes the back ends' raw accesses sound.
            pub(crate) fn check(&self, device: &Device) -> Result<Cost> {
                let mut checker = Checker::new(self.kind(), device);
                match self {
                    $(Self::$kernel(kernel) => kernel.check(&mut checker)?,)*
                }
                Ok(checker.cost)
            }
        }
    };
}

catalogue! {
    Fill => "fill",
    Random => "random",
    Convert => "convert",
    Rearrange => "rearrange",
    Map => "map",
    MapBackward => "map_backward",
    Binary => "binary",
    ScaleRows => "scale_rows",
    Sum => "sum",
    Dropout => "dropout",
    SwiGlu => "swiglu",
    SwiGluBackward => "swiglu_backward",
    Softmax => "softmax",
    SoftmaxBackward => "softmax_backward",
    Norm => "norm",
    NormBackward => "norm_backward",
    NormSums => "norm_sums",
    Matmul => "matmul",
    BatchedMatmul => "batched_matmul",
    GatedMatmul => "gated_matmul",
    GatedMatmulBackward => "gated_matmul_backward",
    AdaptedMatmul => "adapted_matmul",
    LowRankMatmul => "low_rank_matmul",
    Rope => "rope",
    Attention => "attention",
    AttentionBackward => "attention_backward",
    CachedAttention => "cached_attention",
    Convolution => "convolution",
    ConvolutionBackward => "convolution_backward",
    DeltaRule => "delta_rule",
    DeltaRuleBackward => "delta_rule_backward",
    Route => "route",
    RouteBackward => "route_backward",
    SortChoices => "sort_choices",
    SumChoices => "sum_choices",
    GroupedMatmul => "grouped_matmul",
    GroupedGradient => "grouped_gradient",
    WeightedSwiGlu => "weighted_swiglu",
    WeightedSwiGluBackward => "weighted_swiglu_backward",
    GroupedGated => "grouped_gated",
    GroupedGatedBackward => "grouped_gated_backward",
    Embedding => "embedding",
    EmbeddingBackward => "embedding_backward",
    Gather => "gather",
    GatherBackward => "gather_backward",
    LogitSummary => "logit_summary",
    CrossEntropy => "cross_entropy",
    MatmulCrossEntropy => "matmul_cross_entropy",
    AbsMax => "abs_max",
    Quantize => "quantize",
    Dequantize => "dequantize",
    QuantizeBlocks => "quantize_blocks",
    DequantizeBlocks => "dequantize_blocks",
    AddRounded => "add_rounded",
    CompactAdam => "compact_adam",
    SumSquares => "sum_squares",
    Adam => "adam",
    Sgd => "sgd",
}
