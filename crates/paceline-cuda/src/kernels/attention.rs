//! Launches of `rope.cu` and of `attention.cu`, the general attention.

use paceline_device::kernel::{Attention, AttentionBackward, Heads, Rope, Visibility};
use paceline_device::{Address, Buffer, Result};

use super::cuts::VECTOR_BYTES;
use super::elementwise::Mask;
use super::family::{Module, slices};
use super::plan::{Plan, address, covering, is_whole, run_len};
use crate::gpu::{Argument, Geometry, arguments};

/// Heads that a thread of `rope.cu` rotates.
const HEADS_PER_THREAD: usize = 4;

/// Tokens in a tile of `attention.cu`, and threads in a block.
const TILE: usize = 64;
const TILE_THREADS: usize = 128;

#[derive(Clone, Copy)]
#[repr(C)]
struct Shape {
    tokens: usize,
    sequence: usize,
    token_width: usize,
    table_rows: usize,
    heads: u32,
    head_dim: u32,
    half: u32,
}

/// Rotates each token's heads from number `first` on.
pub(super) fn rope(plan: &mut Plan, kernel: &Rope<'_>, first: usize) -> Result<()> {
    let Rope { heads, qkv, table, width, positions, inverse } = *kernel;
    let (tokens, token_width) = (heads.tokens(), heads.qkv_width());
    plan.axis("a token's width", token_width)?;
    let (rotated, half) = (heads.heads + heads.kv_heads - first, width / 2);
    let shape = Shape {
        tokens,
        sequence: heads.sequence,
        token_width,
        table_rows: kernel.rows(),
        heads: rotated as u32,
        head_dim: heads.head_dim as u32,
        half: half as u32,
    };
    let whole = is_whole(qkv.dtype(), &[qkv, table].map(address), &[half, heads.head_dim]);
    let geometry =
        covering(tokens * rotated.div_ceil(HEADS_PER_THREAD) * half, run_len(qkv.dtype(), whole));
    let direction: f32 = if inverse { -1.0 } else { 1.0 };
    let start = qkv.address() + (first * heads.head_dim * qkv.dtype().size()) as Address;
    let arguments = arguments![start, table, positions, Argument::of(shape), direction];
    plan.run(Module::Rope(qkv.dtype(), whole), "rope", geometry, &arguments);
    Ok(())
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Problem {
    qkv: Address,
    out: Address,
    log_sum_exp: Address,
    positions: Address,
    bias: Address,
    bias_stride: usize,
    sample_stride: u64,
    mask: Mask,
    sequence: i32,
    heads: i32,
    kv_heads: i32,
    head_dim: i32,
    window: i32,
    scale: f32,
    causal: bool,
    whole: bool,
}

/// `gradients` are the backward's further buffers, which must be aligned too.
fn problem(plan: &Plan, kernel: &Attention<'_>, gradients: &[Address]) -> Result<Argument> {
    let Heads { sequence, heads, kv_heads, head_dim, .. } = kernel.heads;
    let Visibility { causal, window, documents, bias } = kernel.visibility;
    let (qkv, out) = (kernel.qkv.address(), kernel.out.address());
    let square = sequence.saturating_mul(sequence);
    plan.axis("a token's width", kernel.heads.qkv_width())?;
    Ok(Argument::of(Problem {
        qkv,
        out,
        log_sum_exp: kernel.log_sum_exp.address(),
        positions: address(documents.map(|documents| documents.positions)),
        bias: address(bias),
        bias_stride: if bias.is_some_and(|bias| bias.len() > square) { square } else { 0 },
        sample_stride: kernel.dropout.map_or(0, |dropout| dropout.sample_stride),
        mask: kernel.dropout.map_or(Mask::KEEP_ALL, |dropout| Mask::new(dropout.mask)),
        sequence: plan.axis("the sequence length", sequence)?,
        heads: heads as i32,
        kv_heads: kv_heads as i32,
        head_dim: head_dim as i32,
        window: window.unwrap_or(sequence).min(sequence) as i32,
        scale: kernel.scale,
        causal,
        whole: is_whole(kernel.qkv.dtype(), &[&[qkv, out], gradients].concat(), &[head_dim]),
    }))
}

/// A block for each tile of each of `owned_heads`, with `tiles` of them in shared memory.
fn blocks(kernel: &Attention<'_>, owned_heads: usize, tiles: usize) -> (Module, Geometry) {
    let (Heads { batch, sequence, head_dim, .. }, dtype) = (kernel.heads, kernel.qkv.dtype());
    // The smallest that takes the whole head, or else the largest.
    let slice =
        slices(dtype).iter().fold(0, |best, &next| if best < head_dim { next } else { best });
    let geometry = Geometry {
        grid: [sequence.div_ceil(TILE) * batch * owned_heads, head_dim.div_ceil(slice), 1],
        block: [TILE_THREADS, 1, 1],
        shared_bytes: tiles * TILE * (slice * dtype.size() + VECTOR_BYTES),
    };
    (Module::Attention(dtype, slice), geometry)
}

pub(super) fn forward(plan: &mut Plan, kernel: &Attention<'_>) -> Result<()> {
    let (module, geometry) = blocks(kernel, kernel.heads.heads, 3);
    plan.run(module, "attention", geometry, &[problem(plan, kernel, &[])?]);
    Ok(())
}

pub(super) fn backward(
    plan: &mut Plan,
    kernel: &AttentionBackward<'_>,
    workspace: &Buffer,
) -> Result<()> {
    let forward = &kernel.forward;
    // The fields of `Gradients`.
    let gradients = [kernel.gradient, kernel.out, workspace].map(address);
    let arguments = [problem(plan, forward, &gradients[..2])?, Argument::of(gradients)];
    for (function, owned_heads) in [
        ("attention_backward_queries", forward.heads.heads),
        ("attention_backward_keys", forward.heads.kv_heads),
    ] {
        let (module, geometry) = blocks(forward, owned_heads, 4);
        plan.run(module, function, geometry, &arguments);
    }
    Ok(())
}
