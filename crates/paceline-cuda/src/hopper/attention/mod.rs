//! Causal attention in `bf16`, with packed documents, a window, its norms, its rotation and its amax.

pub(crate) mod backward;
pub(crate) mod forward;

use paceline_device::kernel::{Attention, HeadNorms, Heads, Rotation, Visibility};
use paceline_device::{Address, Buffer, DType, Result};

use super::tensor_map::Matrix;
use super::{ARCHITECTURE, HEADER, SHARED_BYTES, is_used};
use crate::compiler::{Source, Variant, source};
use crate::gpu::{Argument, Gpu};
use crate::kernels::address;
use crate::kernels::cuts::VECTOR_BYTES;

/// What both passes include.
const MASK_HEADER: Source = source!(
    "attention_mask.cuh",
    source!("attention_norm.cuh", source!("attention_tile.cuh", HEADER))
);

const HEAD_DIMS: [usize; 2] = [64, 128];
/// Queries that a warpgroup takes at once.
const TILE: usize = 64;
/// Keys that a block takes at once.
const KEYS: usize = 128;
/// Warps in a warpgroup.
const WARPS: usize = 4;

/// Mirrors the kernels'.
#[derive(Clone, Copy)]
#[repr(C)]
struct Mask {
    offsets: Address,
    reach: u32,
    last_offset: u32,
}

impl Mask {
    fn of(call: &Attention<'_>) -> Self {
        let (Visibility { window, documents, .. }, sequence) =
            (call.visibility, call.heads.sequence);
        Self {
            offsets: address(documents.map(|documents| documents.positions)),
            reach: window.map_or(sequence, |keys| keys.min(sequence)) as u32 - 1,
            last_offset: sequence as u32 - 1,
        }
    }

    /// Whether a query may miss an earlier key of its sequence.
    fn hides_keys(self) -> bool {
        self.offsets != 0 || self.reach < self.last_offset
    }
}

/// Mirrors the kernels'.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Norms {
    input: Address,
    weights: [Address; 2],
    epsilon: f32,
    weight_offset: f32,
}

impl Norms {
    fn of(call: &Attention<'_>) -> Self {
        call.norms.map_or_else(Self::default, |HeadNorms { kind, epsilon, input, weights }| Self {
            input: input.address(),
            weights: weights.map(Buffer::address),
            epsilon,
            weight_offset: kind.weight_offset(),
        })
    }
}

/// The macros for those heads and that scale of the scores, with each of the `switches` as 0 or 1.
fn defines((heads, scale): (Heads, f32), switches: &[(&str, bool)]) -> Vec<String> {
    let sizes = [
        format!("HEAD_DIM={}", heads.head_dim),
        format!("RAGGED={}", u8::from(!heads.sequence.is_multiple_of(KEYS))),
        format!("SCALE={scale:e}f"),
        format!("SHARED_BYTES={SHARED_BYTES}"),
    ];
    let switches = switches.iter().map(|&(name, is_on)| format!("{name}={}", u8::from(is_on)));
    sizes.into_iter().chain(switches).collect()
}

/// Those with the usual scale, since any other differs in that constant alone. Of those for ragged
/// sequences and for norms, a sample.
pub(super) fn variants() -> Vec<Variant> {
    let variant =
        |source, defines, preload| Variant { source, defines, preload, oldest: ARCHITECTURE };
    let mut all = Vec::new();
    for (head_dim, masked) in HEAD_DIMS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let heads = Heads { batch: 1, sequence: KEYS, heads: 1, kv_heads: 1, head_dim };
        let head = (heads, heads.usual_scale());
        for (sharing, in_turn) in [(false, false), (true, false), (false, true), (true, true)] {
            let defines = backward::Form { masked, sharing, in_turn, normed: false }.defines(head);
            all.push(variant(backward::SOURCE, defines, !sharing && !in_turn));
        }
        all.push(variant(forward::SOURCE, forward::defines(head, [masked, false]), true));
        if masked == (head_dim == HEAD_DIMS[0]) {
            let ragged = (Heads { sequence: 1, ..heads }, head.1);
            let form = backward::Form { masked, sharing: masked, in_turn: !masked, normed: true };
            all.push(variant(backward::SOURCE, form.defines(ragged), false));
            all.push(variant(forward::SOURCE, forward::defines(ragged, [masked, true]), false));
        }
    }
    all
}

/// The tiles of queries in all sequences and heads.
fn query_tiles(heads: Heads) -> usize {
    heads.batch * heads.sequence.div_ceil(TILE) * heads.heads
}

/// Whether the heads fit the tiles, and the shape is small enough for the kernels' 32-bit indices:
/// they count all queries, and the elements in one tile's tokens.
fn is_tiled(heads: Heads) -> bool {
    HEAD_DIMS.contains(&heads.head_dim)
        && [query_tiles(heads) * TILE, TILE * heads.qkv_width()]
            .iter()
            .all(|count| (1..=i32::MAX as usize).contains(count))
}

fn is_aligned(buffer: &Buffer) -> bool {
    buffer.address().is_multiple_of(VECTOR_BYTES as Address)
}

/// Whether these kernels take the forward, which is also what their backward needs.
pub(crate) fn takes(gpu: &Gpu, call: &Attention<'_>) -> bool {
    let Attention { heads, visibility, dropout, norms, rotation, qkv, out, .. } = *call;
    let positions = visibility.documents.map(|documents| documents.positions);
    // The kernels rotate whole heads, by the same positions that they mask by.
    let is_joined = |Rotation { table, width, positions: own }| {
        width == heads.head_dim && address(own) == address(positions) && is_aligned(table)
    };
    is_used(gpu.architecture, gpu.nvrtc)
        && qkv.dtype() == DType::BF16
        && visibility.causal
        && visibility.bias.is_none()
        && dropout.is_none()
        && rotation.map_or(norms.is_none(), is_joined)
        && norms.is_none_or(|it| is_aligned(it.input) && it.weights.into_iter().all(is_aligned))
        && [qkv, out].into_iter().chain(positions).all(is_aligned)
        && is_tiled(heads)
}

/// Describes `[tokens, width]`, in tiles of `rows` tokens.
fn tensor_map(gpu: &Gpu, buffer: &Buffer, width: usize, rows: usize) -> Result<Argument> {
    Matrix::dense(buffer, [buffer.len() / width, width]).tensor_map(gpu, rows as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    pub fn heads([batch, sequence, heads, kv_heads, head_dim]: [usize; 5]) -> Heads {
        Heads { batch, sequence, heads, kv_heads, head_dim }
    }

    #[test]
    fn other_heads_and_huge_shapes_are_left_to_cudnn() {
        assert!(is_tiled(heads([1, 128, 1, 1, 64])));
        assert!(is_tiled(heads([8, 1983, 32, 8, 64])));
        for shape in [
            [8, 2048, 32, 8, 96],
            [0, 2048, 8, 8, 64],
            [1 << 10, 1 << 17, 16, 16, 64],
            [1, 128, 1 << 18, 1, 128],
        ] {
            assert!(!is_tiled(heads(shape)), "{shape:?}");
        }
    }
}
