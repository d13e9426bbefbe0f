//! Launches the backward. `attention_backward.cu` says how the work is divided.

use paceline_device::kernel::{Attention, AttentionBackward, Heads};
use paceline_device::{Address, Buffer, Result};

use super::{KEYS, SHARED_BYTES, TILE, TILE_HEADER, WARPS, function, is_aligned, tensor_map};
use crate::compiler::{Source, source};
use crate::gpu::{Argument, Geometry, Gpu};
use crate::kernels::address;
use crate::kernels::cuts::THREADS;

pub(super) const SOURCE: Source =
    source!("attention_backward.cu", source!("attention_block.cuh", TILE_HEADER));

/// Mirrors the kernel's.
#[derive(Clone, Copy)]
#[repr(C)]
struct Problem {
    out: Address,
    gradient: Address,
    log_sum_exp: Address,
    qkv_gradient: Address,
    angles: Address,
    amax: Address,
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
    heads.tokens() / KEYS * heads.kv_heads
}

/// The bytes of the queries' sums, the statistics and the progress, which make up the workspace.
fn workspace_parts(heads: Heads) -> [usize; 3] {
    let rows = heads.tokens() * heads.heads;
    [rows * heads.head_dim, rows * 2, blocks(heads) * WARPS].map(|words| words * size_of::<u32>())
}

/// Whether the kernel is the faster on a card with that many processors. A block takes all query
/// heads of a group in turn, so few blocks leave more of the card idle than cuDNN does.
fn fills_card(heads: Heads, processors: usize) -> bool {
    heads.heads == heads.kv_heads || 2 * blocks(heads) >= 3 * processors
}

/// Whether [`launch`] takes `call`. The queries' gradient is then summed in no fixed order.
pub(crate) fn takes(gpu: &Gpu, call: &AttentionBackward<'_>) -> bool {
    super::takes(gpu, &call.forward)
        && [call.gradient, call.out].into_iter().all(is_aligned)
        && fills_card(call.forward.heads, gpu.processors)
}

fn problem(gpu: &Gpu, call: &AttentionBackward<'_>, workspace: &Buffer) -> Problem {
    let Attention { heads, rotation, out, log_sum_exp, .. } = call.forward;
    let [query_sums, statistics, _] = workspace_parts(heads).map(|bytes| bytes as Address);
    let (teams, members) = (heads.batch * heads.kv_heads, heads.sequence / KEYS);
    // The teams that fill the card. Larger heads need smaller waves, to stay within its cache.
    let filling = gpu.processors / members;
    Problem {
        out: out.address(),
        gradient: call.gradient.address(),
        log_sum_exp: log_sum_exp.address(),
        qkv_gradient: call.out.address(),
        angles: address(rotation.map(|angles| angles.table)),
        amax: address(call.amax),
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
    let function = |name| function(gpu, SOURCE, heads, name);
    let map = |buffer, width| tensor_map(gpu, buffer, width, TILE);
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
    use super::super::is_tiled;
    use super::super::tests::heads;
    use super::*;
    use crate::libraries::attention::{AttentionLayout, Pass};

    const H100: usize = 132;

    #[test]
    fn it_takes_whole_tiles_within_the_workspace_of_cudnn() {
        for shape in [
            [8, 2048, 32, 8, 64],
            [16, 2048, 9, 3, 64],
            [2, 4096, 32, 8, 128],
            [1, 128, 1, 1, 64],
            [4, 1 << 17, 64, 64, 64],
        ] {
            assert!(is_tiled(heads(shape)) && fills_card(heads(shape), H100), "{shape:?}");
            let given = AttentionLayout::of_shape(heads(shape), false, Pass::AtomicBackward).bytes;
            assert!(workspace_parts(heads(shape)).iter().sum::<usize>() <= given, "{shape:?}");
        }
    }

    #[test]
    fn it_leaves_few_grouped_heads_to_cudnn() {
        assert!(!fills_card(heads([1, 2048, 32, 1, 64]), H100));
    }
}
