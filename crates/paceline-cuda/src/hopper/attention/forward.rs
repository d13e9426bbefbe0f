//! Launches the forward. `attention_forward.cu` says how the work is divided.

use paceline_device::kernel::{Attention, Heads};
use paceline_device::{Address, Result};

use super::{KEYS, MASK_HEADER, Mask, Norms, SHARED_BYTES, TILE, WARPS, tensor_map};
use crate::compiler::{Source, source};
use crate::gpu::{Argument, Geometry, Gpu};
use crate::kernels::cuts::THREADS;
use crate::kernels::{self, address};

pub(super) const SOURCE: Source =
    source!("attention_forward.cu", source!("attention_jobs.cuh", MASK_HEADER));

/// Tiles of queries in a job. A block has a warpgroup for each, and one that loads.
const TAKERS: usize = 3;
/// The keys and values of a wave's teams, which stay in the L2 cache while the queries pass.
const WAVE_BYTES: usize = 16 << 20;

/// Mirrors the kernel's.
#[derive(Clone, Copy)]
#[repr(C)]
struct Problem {
    qkv: Address,
    out: Address,
    log_sum_exp: Address,
    angles: Address,
    amax: Address,
    teams: u32,
    sequence: u32,
    heads: u32,
    kv_heads: u32,
    group: u32,
    jobs: u32,
    wave: u32,
    mask: Mask,
    norms: Norms,
}

pub(super) fn defines(head: (Heads, f32), [masked, normed]: [bool; 2]) -> Vec<String> {
    super::defines(head, &[("MASKED", masked), ("NORMED", normed)])
}

/// Enqueues the forward. Its bits depend neither on timing nor on the card's size.
///
/// # Safety
/// The device must have checked `call`, and [`super::takes`] must hold.
pub(crate) unsafe fn launch(gpu: &Gpu, call: &Attention<'_>) -> Result<()> {
    let Attention { heads, norms, rotation, qkv, out, log_sum_exp, amax, .. } = *call;
    let (teams, group) = (heads.batch * heads.kv_heads, heads.heads / heads.kv_heads);
    let jobs = (heads.sequence.div_ceil(TILE) * group).div_ceil(TAKERS);
    let team_bytes = 2 * heads.sequence * heads.head_dim * qkv.dtype().size();
    let problem = Problem {
        qkv: qkv.address(),
        out: out.address(),
        log_sum_exp: log_sum_exp.address(),
        angles: address(rotation.map(|angles| angles.table)),
        amax: address(amax),
        teams: teams as u32,
        sequence: heads.sequence as u32,
        heads: heads.heads as u32,
        kv_heads: heads.kv_heads as u32,
        group: group as u32,
        jobs: jobs as u32,
        wave: (WAVE_BYTES / team_bytes).clamp(1, teams) as u32,
        mask: Mask::of(call),
        norms: Norms::of(call),
    };
    let defines = defines((heads, call.scale), [problem.mask.hides_keys(), norms.is_some()]);
    let map = |buffer, rows| tensor_map(gpu, buffer, heads.qkv_width(), rows);
    let arguments =
        [map(norms.map_or(qkv, |it| it.input), TILE)?, map(qkv, KEYS)?, Argument::of(problem)];
    let function = |name| gpu.function(SOURCE, &defines, name);
    let blocks = Geometry::new((teams * jobs).min(gpu.processors), (TAKERS + 1) * WARPS * 32);
    let geometry = Geometry { shared_bytes: SHARED_BYTES, ..blocks };
    // SAFETY: the amax is one `f32`, the rotation was checked with the call, these are the
    // kernel's parameters, and they store no row past the checked buffers.
    unsafe {
        amax.map_or(Ok(()), |amax| gpu.memset(amax.address(), 0, amax.bytes()))?;
        if norms.is_some() {
            // A thread takes 16 elements of a key.
            let threads = heads.tokens() * heads.kv_heads * heads.head_dim / 16;
            let geometry = Geometry::new(threads.div_ceil(THREADS), THREADS);
            gpu.launch_early(function("prepare_keys")?, geometry, &arguments[2..])?;
        } else if let Some(rope) = call.rope() {
            kernels::rotate_keys(gpu, &rope)?;
        }
        gpu.launch_early(function("forward")?, geometry, &arguments)
    }
}
