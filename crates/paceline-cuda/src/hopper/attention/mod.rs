//! Causal attention in `bf16`, with packed documents, a window, its rotation and its amax.

pub(crate) mod backward;
pub(crate) mod forward;

use paceline_device::kernel::{Attention, Heads, Rotation, Visibility};
use paceline_device::{Address, Buffer, DType, Result};

use super::tensor_map::Matrix;
use super::{ARCHITECTURE, HEADER, SHARED_BYTES, is_used};
use crate::compiler::{Source, Variant, source};
use crate::gpu::{Argument, Gpu};
use crate::kernels::address;
use crate::kernels::cuts::VECTOR_BYTES;

/// What both passes include.
const MASK_HEADER: Source = source!("attention_mask.cuh", source!("attention_tile.cuh", HEADER));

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

/// The macros for heads of that size and that scale of the scores, with each of the `switches` as
/// 0 or 1.
fn defines((head_dim, scale): (usize, f32), switches: &[(&str, bool)]) -> Vec<String> {
    let sizes = [
        format!("HEAD_DIM={head_dim}"),
        format!("SCALE={scale:e}f"),
        format!("SHARED_BYTES={SHARED_BYTES}"),
    ];
    let switches = switches.iter().map(|&(name, is_on)| format!("{name}={}", u8::from(is_on)));
    sizes.into_iter().chain(switches).collect()
}

/// Those with the usual scale. Any other differs in that constant alone.
pub(super) fn variants() -> Vec<Variant> {
    let variant =
        |source, defines, preload| Variant { source, defines, preload, oldest: ARCHITECTURE };
    let mut all = Vec::new();
    for (head_dim, masked) in HEAD_DIMS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let heads = Heads { batch: 1, sequence: KEYS, heads: 1, kv_heads: 1, head_dim };
        let head = (head_dim, heads.usual_scale());
        for (sharing, in_turn) in [(false, false), (true, false), (false, true), (true, true)] {
            let defines = backward::Form { masked, sharing, in_turn }.defines(head);
            all.push(variant(backward::SOURCE, defines, !sharing && !in_turn));
        }
        all.push(variant(forward::SOURCE, forward::defines(head, masked), true));
    }
    all
}

/// Whether the shape is whole tiles, and small enough for the kernels' 32-bit indices: they count
/// all queries, and the elements in one tile's tokens.
fn is_tiled(heads: Heads) -> bool {
    HEAD_DIMS.contains(&heads.head_dim)
        && heads.sequence.is_multiple_of(KEYS)
        && [heads.tokens() * heads.heads, TILE * heads.qkv_width()]
            .iter()
            .all(|count| (1..=i32::MAX as usize).contains(count))
}

fn is_aligned(buffer: &Buffer) -> bool {
    buffer.address().is_multiple_of(VECTOR_BYTES as Address)
}

/// Whether these kernels take the forward, which is also what their backward needs.
pub(crate) fn takes(gpu: &Gpu, call: &Attention<'_>) -> bool {
    let Attention { heads, visibility, dropout, rotation, qkv, out, .. } = *call;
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
        && rotation.is_none_or(is_joined)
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
    fn other_shapes_than_whole_tiles_are_left_to_cudnn() {
        assert!(is_tiled(heads([1, 128, 1, 1, 64])));
        for shape in [
            [8, 1984, 32, 8, 64],
            [8, 2048, 32, 8, 96],
            [0, 2048, 8, 8, 64],
            [1 << 10, 1 << 17, 16, 16, 64],
            [1, 128, 1 << 18, 1, 128],
        ] {
            assert!(!is_tiled(heads(shape)), "{shape:?}");
        }
    }
}
