//! How the products of `gated_tiles.cuh` are cut into tiles.

use paceline_device::DType;

use crate::compiler::{Source, source};
use crate::gpu::Geometry;
use crate::hopper::{HEADER, SHARED_BYTES};

pub(super) const TILES: Source = source!("gated_tiles.cuh", HEADER);

// These follow from the constants in that header.
pub(super) const BLOCKS: usize = 2;
pub(super) const BLOCK_THREADS: usize = 384;
pub(super) const TILE_ROWS: u32 = 128;
pub(super) const TILE_COLUMNS: u32 = 256;
pub(super) const PROMOTING_COLUMNS: u32 = 128;
pub(super) const PANEL_ROWS: u32 = 64;
pub(super) const SLICE_BYTES: u32 = 128;
pub(super) const PATCH_ROWS: u32 = 16;

/// Below this share of useful work, a library's smaller tiles make up for the separate passes.
const LEAST_USE: f64 = 0.85;

/// Weights up to this size stay in the L2 cache, and need no bands.
const CACHED_BYTES: usize = 8 << 20;

/// With this many tiles in a band's height, the tiles that run at one time form about a square.
const BAND_ROWS: u32 = 8;

/// So many `clusters` of blocks with that many `threads`.
pub(super) fn geometry(clusters: usize, threads: usize) -> Geometry {
    Geometry { shared_bytes: SHARED_BYTES, ..Geometry::new(BLOCKS * clusters, threads) }
}

/// Mirrors the kernel's struct.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Tiling {
    rows: u32,
    columns: u32,
    band_rows: u32,
    slices: u32,
}

impl Tiling {
    /// The tiles of `[tokens, width, hidden]` and the clusters that share them, if that suits a
    /// card with these `processors`. The weights have `sections` rows for each of the `width`.
    pub fn new(
        shape: [usize; 3],
        (tile_width, sections): (u32, usize),
        operands: DType,
        processors: usize,
    ) -> Option<(Self, usize)> {
        let [tokens, width, hidden] = shape;
        // The copy engine takes rows of whole 16-byte runs, and the kernel counts in 32 bits.
        if shape.iter().any(|size| !(1..1 << 23).contains(size))
            || width % 8 + hidden * operands.size() % 16 != 0
        {
            return None;
        }
        let tile_height = BLOCKS as u32 * TILE_ROWS;
        let weight_bytes = width * hidden * operands.size() * sections;
        let tiling = Self {
            rows: (tokens as u32).div_ceil(tile_height),
            columns: (width as u32).div_ceil(tile_width),
            band_rows: if weight_bytes <= CACHED_BYTES { 1 } else { BAND_ROWS },
            slices: ((hidden * operands.size()) as u32).div_ceil(SLICE_BYTES),
        };
        let (tiles, most_clusters) = ((tiling.rows * tiling.columns) as usize, processors / BLOCKS);
        let rounds = tiles.div_ceil(most_clusters);
        let room = rounds * most_clusters * (tile_height * tile_width) as usize;
        // More clusters than these would end no sooner, and draw power that the others can use.
        let clusters = tiles.div_ceil(rounds);
        ((tokens * width) as f64 >= LEAST_USE * room as f64).then_some((tiling, clusters))
    }

    /// Its first row of tiles alone, and the clusters for that.
    pub fn first_row(self, processors: usize) -> (Self, usize) {
        (Self { rows: 1, ..self }, (self.columns as usize).min(processors / BLOCKS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_shapes_that_fill_the_card_are_taken() {
        let clusters = |shape, tile| {
            Tiling::new(shape, (tile, 1), DType::BF16, 132).map(|(_, clusters)| clusters)
        };
        assert_eq!(clusters([16_384, 8192, 2048], 128), Some(66));
        assert_eq!(clusters([16_384, 8192, 2048], 256), Some(64));
        assert_eq!(clusters([2040, 2040, 72], 256), Some(64));
        for shape in [[1, 8192, 2048], [2304, 2048, 64], [16_384, 8192, 2044], [16_384, 8192, 0]] {
            assert_eq!(clusters(shape, 256), None, "{shape:?}");
        }
    }
}
