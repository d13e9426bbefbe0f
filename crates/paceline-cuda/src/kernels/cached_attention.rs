//! Launches of `cached_attention.cu`.

use paceline_device::kernel::{CachedAttention, Heads};
use paceline_device::{Address, Buffer, Result};

use super::cuts::VECTOR_BYTES;
use super::family::{Module, slices};
use super::plan::{Plan, address, covering, is_whole};
use crate::gpu::{Argument, Geometry};

/// Queries or keys in a tile, and threads in a block.
const TILE: usize = 64;
const TILE_THREADS: usize = 128;

#[derive(Clone, Copy)]
#[repr(C)]
struct Problem {
    qkv: Address,
    cache: Address,
    out: Address,
    partials: Address,
    log_sum_exp: Address,
    past: i32,
    sequence: i32,
    heads: i32,
    kv_heads: i32,
    head_dim: i32,
    window: i32,
    splits: i32,
    scale: f32,
    whole: bool,
}

/// Tiles of queries, each of which belongs to one key head.
fn tiles(Heads { sequence, heads, kv_heads, .. }: Heads) -> usize {
    (sequence * heads / kv_heads).div_ceil(TILE) * kv_heads
}

/// Blocks that share each query's keys. It fixes the order of the sums, so only shapes decide it.
fn splits(kernel: &CachedAttention<'_>) -> usize {
    // About what a large card runs at once.
    const BUSY_BLOCKS: usize = 256;
    const MOST_SPLITS: usize = 64;
    const LEAST_KEYS: usize = 2 * TILE;
    let wanted = BUSY_BLOCKS / tiles(kernel.heads).max(1);
    wanted.min(kernel.reach() / LEAST_KEYS).clamp(1, MOST_SPLITS)
}

/// `f32`s for each split's results and log-sum-exps; none if there is one split.
pub(crate) fn workspace_floats(kernel: &CachedAttention<'_>) -> usize {
    match splits(kernel) {
        1 => 0,
        splits => splits * (kernel.out.len() + kernel.heads.sequence * kernel.heads.heads),
    }
}

pub(super) fn forward(
    plan: &mut Plan,
    kernel: &CachedAttention<'_>,
    workspace: &Buffer,
) -> Result<()> {
    let Heads { sequence, heads, kv_heads, head_dim, .. } = kernel.heads;
    let (dtype, splits) = (kernel.qkv.dtype(), splits(kernel));
    let buffers @ [qkv, cache, out] = [kernel.qkv, kernel.cache, kernel.out].map(address);
    plan.axis("a token's width", kernel.heads.qkv_width())?;
    plan.axis("the cache's length", kernel.keys())?;
    plan.axis("the number of queries", sequence * heads)?;
    let partial_bytes = splits * kernel.out.len() * size_of::<f32>();
    let problem = [Argument::of(Problem {
        qkv,
        cache,
        out,
        partials: workspace.address(),
        log_sum_exp: workspace.address() + partial_bytes as Address,
        past: kernel.past as i32,
        sequence: sequence as i32,
        heads: heads as i32,
        kv_heads: kv_heads as i32,
        head_dim: head_dim as i32,
        window: kernel.reach() as i32,
        splits: splits as i32,
        scale: kernel.scale,
        whole: is_whole(dtype, &buffers, &[head_dim]),
    })];
    // The smallest that takes the whole head, or else the largest.
    let slice =
        slices(dtype).iter().fold(0, |best, &next| if best < head_dim { next } else { best });
    let module = Module::CachedAttention(dtype, slice);
    let geometry = Geometry {
        grid: [tiles(kernel.heads), head_dim.div_ceil(slice), splits],
        block: [TILE_THREADS, 1, 1],
        shared_bytes: 3 * TILE * (slice * dtype.size() + VECTOR_BYTES),
    };
    plan.run(module, "cached_attention", geometry, &problem);
    if splits > 1 {
        plan.run(module, "join_splits", covering(kernel.out.len(), 1), &problem);
    }
    Ok(())
}
