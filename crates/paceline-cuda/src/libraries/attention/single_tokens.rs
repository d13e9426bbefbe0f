//! Attention within documents of one token. Padding is a run of those, and would cost cuDNN many calls.

use paceline_device::kernel::{Attention, Documents, Heads};
use paceline_device::{Buffer, DType, Result};

use crate::compiler::{Source, source};
use crate::gpu::{Argument, Geometry, Gpu, arguments};
use crate::kernels::COMMON;
use crate::kernels::cuts::THREADS;

pub(super) const SOURCE: Source = source!("single_tokens.cu", COMMON);
const DEFINES: [&str; 0] = [];

/// Enqueues the pass for those of the `documents` that have one token. Backward has the `gradients`
/// of the output and of the merged buffer.
///
/// # Safety
/// The device must have checked the operands, and their elements must have 16 bits.
pub(super) unsafe fn launch(
    gpu: &Gpu,
    forward: &Attention<'_>,
    gradients: Option<[&Buffer; 2]>,
    Documents { positions, lengths }: Documents<'_>,
) -> Result<()> {
    if !lengths.contains(&1) {
        return Ok(());
    }
    let Attention { heads: whole, scale, qkv, out, log_sum_exp, .. } = *forward;
    let Heads { sequence, heads, kv_heads, head_dim, .. } = whole;
    let is_bf16 = usize::from(qkv.dtype() == DType::BF16);
    let shape = [whole.tokens(), sequence, heads, kv_heads, head_dim, is_bf16];
    let shape = Argument::of(shape.map(|size| size as u32));
    let (name, arguments): (_, &[Argument]) = match gradients {
        None => ("forward", &arguments![positions, shape, qkv, out, log_sum_exp, scale]),
        Some([gradient, out]) => ("backward", &arguments![positions, shape, gradient, out]),
    };
    let warps = Geometry::new((whole.tokens() * kv_heads * 32).div_ceil(THREADS), THREADS);
    // SAFETY: these are the kernel's parameters, and the caller vouches for the buffers' shapes.
    unsafe { gpu.launch(gpu.function(SOURCE, &DEFINES, name)?, warps, arguments) }
}
