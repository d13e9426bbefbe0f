//! Launches the backward. `attention_backward.cu` says how the work is divided.

use paceline_device::kernel::{Attention, AttentionBackward, Heads, Sum};
use paceline_device::{ALIGNMENT, Address, Buffer, DType, Result};

use super::{
    KEYS, MASK_HEADER, Mask, Norms, SHARED_BYTES, TILE, WARPS, is_aligned, is_tiled, query_tiles,
    tensor_map,
};
use crate::compiler::{Source, source};
use crate::gpu::{Argument, Geometry, Gpu};
use crate::kernels::cuts::{SumCut, THREADS};
use crate::kernels::{self, address};

const BLOCK_HEADER: Source = source!("attention_block.cuh", MASK_HEADER);
pub(super) const SOURCE: Source = source!(
    "attention_backward.cu",
    source!("attention_prepare.cuh", BLOCK_HEADER),
    source!("attention_queries.cuh", source!("attention_sums.cuh", BLOCK_HEADER))
);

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
    key_sums: Address,
    key_sums_ready: Address,
    norm_sums: [Address; 2],
    teams: u32,
    sequence: u32,
    heads: u32,
    kv_heads: u32,
    group: u32,
    wave: u32,
    last_wave: u32,
    sharers: u32,
    mask: Mask,
    norms: Norms,
}

/// The most teams that share a key head, which bounds the workspace.
const MOST_SHARERS: usize = 8;
/// The blocks that keep an H100's 132 multiprocessors busy to the end: about two each, since the longest
/// has twice the mean's work. It is fixed, since the workspace and the order of the sums follow from it.
const ENOUGH_BLOCKS: usize = 248;

/// What the kernel is compiled to do beyond plain causal attention. Each costs a little speed.
#[derive(Clone, Copy)]
pub(super) struct Form {
    /// Documents or a window hide some earlier keys.
    pub masked: bool,
    /// Several teams share a key head.
    pub sharing: bool,
    /// Blocks add to the queries' gradient in a fixed order.
    pub in_turn: bool,
    /// The gradient goes on through the norms of the queries and keys.
    pub normed: bool,
}

impl Form {
    pub fn defines(self, head: (Heads, f32)) -> Vec<String> {
        let Self { masked, sharing, in_turn, normed } = self;
        super::defines(
            head,
            &[("MASKED", masked), ("SHARING", sharing), ("IN_TURN", in_turn), ("NORMED", normed)],
        )
    }
}

/// How the work is divided among blocks.
#[derive(Clone, Copy)]
struct Teams {
    heads: Heads,
    /// The teams that share a key head, each with a part of its query heads.
    sharers: usize,
}

impl Teams {
    /// A block takes all query heads of its team in turn, so few large teams would leave much of
    /// the card idle.
    fn filling(heads: Heads) -> Self {
        let group = heads.heads / heads.kv_heads;
        let mut teams = Self { heads, sharers: 1 };
        for sharers in (2..=MOST_SHARERS).filter(|&sharers| group.is_multiple_of(sharers)) {
            if teams.blocks() < ENOUGH_BLOCKS {
                teams.sharers = sharers;
            }
        }
        teams
    }

    fn count(self) -> usize {
        self.heads.batch * self.heads.kv_heads * self.sharers
    }

    fn members(self) -> usize {
        self.heads.sequence.div_ceil(KEYS)
    }

    fn blocks(self) -> usize {
        self.count() * self.members()
    }

    /// The shapes in which the warps leave their shares of the gradients of the two norms' weights.
    fn norm_sums(self) -> [[usize; 3]; 2] {
        [self.blocks(), self.blocks() / self.sharers]
            .map(|blocks| [1, blocks * KEYS / TILE * WARPS, self.heads.head_dim])
    }

    /// The bytes of the workspace's parts, in the order of [`Problem`]'s fields. The last is for
    /// adding up the two before it.
    fn workspace_parts(self, has_norms: bool) -> [usize; 8] {
        let (rows, head_dim) = (query_tiles(self.heads) * TILE, self.heads.head_dim);
        let handing_blocks = self.blocks() / self.sharers * (self.sharers - 1);
        let statistics = if head_dim == 64 { 3 * rows } else { 5 * rows };
        let query_sums = rows * head_dim;
        let progress = self.blocks() * WARPS;
        let key_sums = handing_blocks * KEYS * 2 * head_dim;
        let key_sums_ready = handing_blocks * KEYS / TILE * WARPS;
        let shapes = if has_norms { self.norm_sums() } else { [[0; 3]; 2] };
        let [of_queries, of_keys] = shapes.map(|shape| shape.iter().product());
        let adding = shapes.iter().map(|&shape| SumCut::new(shape).partials).fold(0, usize::max);
        [statistics, query_sums, progress, key_sums, key_sums_ready, of_queries, of_keys, adding]
            .map(|words| (words * size_of::<u32>()).next_multiple_of(ALIGNMENT))
    }
}

/// What [`launch`] needs for the backward of `call`; nothing if it takes that on no card.
pub(crate) fn workspace_bytes(call: &Attention<'_>) -> usize {
    let may_take = call.qkv.dtype() == DType::BF16 && is_tiled(call.heads);
    let parts = || Teams::filling(call.heads).workspace_parts(call.norms.is_some());
    if may_take { parts().iter().sum() } else { 0 }
}

/// Whether [`launch`] takes `call`.
pub(crate) fn takes(gpu: &Gpu, call: &AttentionBackward<'_>) -> bool {
    super::takes(gpu, &call.forward) && [call.gradient, call.out].into_iter().all(is_aligned)
}

fn problem(
    gpu: &Gpu,
    call: &AttentionBackward<'_>,
    teams: Teams,
    parts: &[Buffer],
    form: Form,
) -> Problem {
    let Attention { heads, rotation, out, log_sum_exp, .. } = call.forward;
    let [statistics, query_sums, progress, key_sums, key_sums_ready, norm_sums @ ..]: [_; 7] =
        std::array::from_fn(|index| parts[index].address());
    // The teams that fill the card. Larger heads need smaller waves, to stay within its cache.
    let filling = gpu.processors / teams.members();
    // Where members would wait for each other, larger waves give the earlier ones a head start.
    let (wave, last_wave) = match form.masked || form.in_turn {
        true => (2 * filling.max(1), 4 * filling.max(1)),
        false => (filling * 64 / heads.head_dim, 2 * filling),
    };
    Problem {
        out: out.address(),
        gradient: call.gradient.address(),
        log_sum_exp: log_sum_exp.address(),
        qkv_gradient: call.out.address(),
        angles: address(rotation.map(|angles| angles.table)),
        amax: address(call.amax),
        statistics,
        query_sums,
        progress,
        key_sums,
        key_sums_ready,
        norm_sums,
        teams: teams.count() as u32,
        sequence: heads.sequence as u32,
        heads: heads.heads as u32,
        kv_heads: heads.kv_heads as u32,
        group: (heads.heads / heads.kv_heads / teams.sharers) as u32,
        wave: wave.max(1) as u32,
        last_wave: last_wave.clamp(1, teams.count()) as u32,
        sharers: teams.sharers as u32,
        mask: Mask::of(&call.forward),
        norms: Norms::of(&call.forward),
    }
}

/// Enqueues the backward. Unless `repeatable`, the queries' gradient is summed in no fixed order.
///
/// # Safety
/// The device must have checked `call` and sized `workspace` for it, and [`takes`] must hold.
pub(crate) unsafe fn launch(
    gpu: &Gpu,
    call: &AttentionBackward<'_>,
    workspace: &Buffer,
    repeatable: bool,
) -> Result<()> {
    let heads = call.forward.heads;
    let teams = Teams::filling(heads);
    let masked = Mask::of(&call.forward).hides_keys();
    let normed = call.forward.norms.is_some();
    let form = Form { masked, sharing: teams.sharers > 1, in_turn: repeatable, normed };
    let (mut parts, mut rest) = (Vec::new(), workspace.clone());
    for words in teams.workspace_parts(normed).map(|bytes| bytes / size_of::<f32>()) {
        parts.push(rest.slice(0..words)?);
        rest = rest.skip(words)?;
    }
    let (problem, defines) =
        (problem(gpu, call, teams, &parts, form), form.defines((heads, call.forward.scale)));
    let function = |name| gpu.function(SOURCE, &defines, name);
    let map = |buffer, width| tensor_map(gpu, buffer, width, TILE);
    let problem = Argument::of(problem);
    let arguments = [
        map(call.forward.qkv, heads.qkv_width())?,
        map(call.gradient, heads.out_width())?,
        problem,
    ];
    let steps = Geometry::new(query_tiles(heads), THREADS);
    let blocks =
        Geometry { shared_bytes: SHARED_BYTES, ..Geometry::new(teams.blocks(), 3 * WARPS * 32) };
    // SAFETY: these are the kernels' parameters, they store no row past the checked buffers,
    // and the workspace has room for its parts.
    unsafe {
        gpu.launch_early(function("prepare")?, steps, &[problem])?;
        gpu.launch_early(function("backward")?, blocks, &arguments)?;
    }
    let shares = parts[5..].iter().zip(teams.norm_sums());
    for ((input, shape), out) in shares.zip(call.norm_gradients) {
        if let Some(out) = out {
            let sum = Sum { input, out, shape, scale: 1.0, accumulate: true };
            kernels::launch(gpu, &sum.into(), &parts[7])?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::tests::heads;
    use super::*;

    #[test]
    fn grouped_heads_are_divided_until_they_fill_the_card() {
        let sharers = |shape| Teams::filling(heads(shape)).sharers;
        assert_eq!(sharers([2, 4096, 32, 8, 128]), 1);
        assert_eq!(sharers([1, 2048, 32, 8, 128]), 2);
        assert_eq!(sharers([2, 3200, 12, 2, 128]), 3);
        assert_eq!(sharers([1, 4096, 28, 4, 128]), 7);
        assert_eq!(sharers([1, 2048, 32, 1, 64]), 8);
        assert_eq!(sharers([1, 128, 4, 4, 64]), 1);
    }
}
