//! The backward of plain causal attention. `attention_backward.cu` says how the work is divided.

use paceline_device::kernel::{Attention, AttentionBackward, Heads, Visibility};
use paceline_device::workspace::cuda_kernels::{THREADS, VECTOR_BYTES};
use paceline_device::{Address, Buffer, DType, Result};

use super::ARCHITECTURE;
use super::tensor_map::Matrix;
use crate::compiler::{Source, Variant, source};
use crate::gpu::{Argument, Geometry, Gpu};

const SOURCE: Source = source!("attention_backward.cu");
/// What it includes.
pub(crate) const HEADER: Source = source!("attention_block.cuh");
const HEAD_DIMS: [usize; 2] = [64, 128];
/// Queries in a step.
const TILE: usize = 64;
/// Keys in a block.
const BLOCK_KEYS: usize = 128;
/// Warps in a warpgroup, of which a block has three.
const WARPS: usize = 4;
/// All that a block can have on Hopper.
const SHARED_BYTES: usize = 227 << 10;

fn defines(head_dim: usize) -> [String; 2] {
    [format!("HEAD_DIM={head_dim}"), format!("SHARED_BYTES={SHARED_BYTES}")]
}

pub(super) fn variants() -> Vec<Variant> {
    let variant = |head_dim| Variant {
        source: SOURCE,
        defines: defines(head_dim).into(),
        preload: true,
        oldest: ARCHITECTURE,
    };
    HEAD_DIMS.map(variant).into()
}

/// Mirrors the kernel's.
#[derive(Clone, Copy)]
#[repr(C)]
struct Problem {
    out: Address,
    gradient: Address,
    log_sums: Address,
    qkv_gradient: Address,
    statistics: Address,
    query_sums: Address,
    progress: Address,
    teams: u32,
    sequence: u32,
    heads: u32,
    kv_heads: u32,
    group: u32,
    wave: u32,
    last_wave: u32,
}

fn blocks(heads: Heads) -> usize {
    heads.tokens() / BLOCK_KEYS * heads.kv_heads
}

/// The bytes of the queries' sums, the statistics and the progress, which make up the workspace.
fn workspace_parts(heads: Heads) -> [usize; 3] {
    let rows = heads.tokens() * heads.heads;
    [rows * heads.head_dim, rows * 2, blocks(heads) * WARPS].map(|words| words * size_of::<u32>())
}

/// Whether the kernel takes this shape, and is the faster on a card with that many processors.
fn suits(heads: Heads, processors: usize) -> bool {
    // A block takes all query heads of a group in turn, so few blocks leave more of the card idle
    // than cuDNN does.
    let is_busy = heads.heads == heads.kv_heads || 2 * blocks(heads) >= 3 * processors;
    let fits_indices = (1..=i32::MAX as usize).contains(&(heads.tokens() * heads.heads));
    HEAD_DIMS.contains(&heads.head_dim)
        && heads.sequence.is_multiple_of(BLOCK_KEYS)
        && fits_indices
        && is_busy
}

/// Whether [`launch`] takes `call`. The queries' gradient is then summed in no fixed order.
pub(crate) fn takes(gpu: &Gpu, call: &AttentionBackward<'_>) -> bool {
    let Attention { heads, visibility, dropout, qkv, out, .. } = call.forward;
    let Visibility { causal, window, documents, bias } = visibility;
    let sees_all_earlier = causal
        && window.is_none_or(|keys| keys >= heads.sequence)
        && documents.is_none()
        && bias.is_none();
    let is_aligned = |buffer: &&Buffer| buffer.address().is_multiple_of(VECTOR_BYTES as Address);
    gpu.architecture == ARCHITECTURE
        && qkv.dtype() == DType::BF16
        && sees_all_earlier
        && dropout.is_none()
        && [qkv, out, call.gradient, call.out].iter().all(is_aligned)
        && suits(heads, gpu.processors)
}

fn problem(gpu: &Gpu, call: &AttentionBackward<'_>, workspace: &Buffer) -> Problem {
    let Attention { heads, out, log_sums, .. } = call.forward;
    let [query_sums, statistics, _] = workspace_parts(heads).map(|bytes| bytes as Address);
    let (teams, members) = (heads.batch * heads.kv_heads, heads.sequence / BLOCK_KEYS);
    // The teams that fill the card. Larger heads need smaller waves, to stay within its cache.
    let filling = gpu.processors / members;
    Problem {
        out: out.address(),
        gradient: call.gradient.address(),
        log_sums: log_sums.address(),
        qkv_gradient: call.out.address(),
        query_sums: workspace.address(),
        statistics: workspace.address() + query_sums,
        progress: workspace.address() + query_sums + statistics,
        teams: teams as u32,
        sequence: heads.sequence as u32,
        heads: heads.heads as u32,
        kv_heads: heads.kv_heads as u32,
        group: (heads.heads / heads.kv_heads) as u32,
        wave: (filling * 64 / heads.head_dim).max(1) as u32,
        last_wave: filling.clamp(1, teams) as u32,
    }
}

/// Enqueues the backward.
///
/// # Safety
/// The device must have checked `call` and sized `workspace` for it, and [`takes`] must hold.
pub(crate) unsafe fn launch(
    gpu: &Gpu,
    call: &AttentionBackward<'_>,
    workspace: &Buffer,
) -> Result<()> {
    let heads = call.forward.heads;
    let defines = defines(heads.head_dim);
    let function = |name| gpu.function(SOURCE, &defines.each_ref().map(String::as_str), name);
    let map = |buffer: &Buffer, width| {
        let (start, shape) = (buffer.address(), [heads.tokens(), width]);
        Matrix { start, dtype: DType::BF16, shape, stride: width }.tensor_map(gpu, TILE as u32)
    };
    let problem = Argument::of(problem(gpu, call, workspace));
    let arguments = [
        map(call.forward.qkv, heads.qkv_width())?,
        map(call.gradient, heads.out_width())?,
        problem,
    ];
    let steps = Geometry::new(heads.tokens() / TILE * heads.heads, THREADS);
    let blocks =
        Geometry { shared_bytes: SHARED_BYTES, ..Geometry::new(blocks(heads), 3 * WARPS * 32) };
    // SAFETY: these are the kernels' parameters, the shape is whole tiles of the checked buffers,
    // and the workspace's parts fit in what cuDNN would get.
    unsafe {
        gpu.launch_early(function("prepare")?, steps, &[problem])?;
        gpu.launch_early(function("backward")?, blocks, &arguments)
    }
}

#[cfg(test)]
mod tests {
    use paceline_device::workspace::cuda::{AttentionLayout, Pass};

    use super::*;

    const H100: usize = 132;

    fn heads([batch, sequence, heads, kv_heads, head_dim]: [usize; 5]) -> Heads {
        Heads { batch, sequence, heads, kv_heads, head_dim }
    }

    #[test]
    fn it_takes_whole_tiles_within_the_workspace_of_cudnn() {
        for shape in [
            [8, 2048, 32, 8, 64],
            [16, 2048, 9, 3, 64],
            [2, 4096, 32, 8, 128],
            [1, 128, 1, 1, 64],
            [4, 1 << 17, 64, 64, 64],
        ] {
            assert!(suits(heads(shape), H100), "{shape:?}");
            let given = AttentionLayout::of_shape(heads(shape), false, Pass::AtomicBackward).bytes;
            assert!(workspace_parts(heads(shape)).iter().sum::<usize>() <= given, "{shape:?}");
        }
    }

    #[test]
    fn it_leaves_other_shapes_to_cudnn() {
        for shape in [
            [8, 1984, 32, 8, 64],
            [8, 2048, 32, 8, 96],
            [1, 2048, 32, 1, 64],
            [0, 2048, 8, 8, 64],
            [1 << 10, 1 << 17, 16, 16, 64],
        ] {
            assert!(!suits(heads(shape), H100), "{shape:?}");
        }
    }
}
