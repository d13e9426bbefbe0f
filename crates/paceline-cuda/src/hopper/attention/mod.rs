//! Plain causal attention in `bf16`, with its rotation and its amax.

pub(crate) mod backward;
pub(crate) mod forward;

use paceline_device::kernel::{Attention, Heads, Visibility};
use paceline_device::{Address, Buffer, DType, Result};

use super::tensor_map::Matrix;
use super::{ARCHITECTURE, HEADER, SHARED_BYTES, is_used};
use crate::compiler::{Source, Variant, source};
use crate::gpu::{Argument, Function, Gpu};
use crate::kernels::cuts::VECTOR_BYTES;

/// What both passes include.
const TILE_HEADER: Source = source!("attention_tile.cuh", HEADER);

const HEAD_DIMS: [usize; 2] = [64, 128];
/// Queries that a warpgroup takes at once.
const TILE: usize = 64;
/// Keys that a block takes at once.
const KEYS: usize = 128;
/// Warps in a warpgroup.
const WARPS: usize = 4;

fn defines(head_dim: usize) -> [String; 2] {
    [format!("HEAD_DIM={head_dim}"), format!("SHARED_BYTES={SHARED_BYTES}")]
}

pub(super) fn variants() -> impl Iterator<Item = Variant> {
    [backward::SOURCE, forward::SOURCE].into_iter().flat_map(|source| {
        HEAD_DIMS.map(|head_dim| Variant {
            source,
            defines: defines(head_dim).into(),
            preload: true,
            oldest: ARCHITECTURE,
        })
    })
}

fn function(gpu: &Gpu, source: Source, heads: Heads, name: &str) -> Result<Function> {
    gpu.function(source, &defines(heads.head_dim), name)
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
    let Visibility { causal, window, documents, bias } = visibility;
    let sees_all_earlier = causal
        && window.is_none_or(|keys| keys >= heads.sequence)
        && documents.is_none()
        && bias.is_none();
    is_used(gpu.architecture, gpu.nvrtc)
        && qkv.dtype() == DType::BF16
        && sees_all_earlier
        && dropout.is_none()
        && rotation.is_none_or(|angles| angles.positions.is_none() && is_aligned(angles.table))
        && [qkv, out].into_iter().all(is_aligned)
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
