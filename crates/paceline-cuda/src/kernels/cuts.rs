//! How our kernels split their sums among threads and blocks, and the scratch memory that this takes.
//!
//! The cuts fix the order of each sum, so they follow from shapes alone: not from the card, nor
//! from a buffer's alignment.

use paceline_device::DType;
use paceline_device::kernel::{NormKind, Rows};

/// Threads in a block, unless a kernel says otherwise.
pub(crate) const THREADS: usize = 256;

/// Bytes in a thread's widest access.
pub(crate) const VECTOR_BYTES: usize = 16;

/// The least power of two that reaches `count`, but at most `limit`, itself a power of two.
pub(crate) fn power_of_two(count: usize, limit: usize) -> usize {
    count.min(limit).next_power_of_two()
}

/// How the middle axis of `[outer, summed, inner]` is shared out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SumCut {
    /// Threads of a block that share a sum.
    pub depth: usize,
    /// Blocks that share a sum. A second launch adds their parts.
    pub splits: usize,
    /// Elements in those parts; zero if there is one split.
    pub partials: usize,
}

impl SumCut {
    /// Splits only where there would be too few threads to keep the memory busy.
    pub fn new([outer, summed, inner]: [usize; 3]) -> Self {
        const BUSY_THREADS: usize = 1 << 17;
        const LEAST_ROWS_PER_THREAD: usize = 16;
        let depth = power_of_two(summed.div_ceil(4), THREADS / power_of_two(inner, 8));
        let threads = outer.saturating_mul(inner.div_ceil(8)).saturating_mul(depth);
        let splits = (BUSY_THREADS / threads.max(1)).min(summed / (depth * LEAST_ROWS_PER_THREAD));
        let splits = splits.max(1);
        Self { depth, splits, partials: if splits > 1 { outer * inner * splits } else { 0 } }
    }
}

/// Blocks that share a sum of `len` squares. A small one takes one block, and so a single launch.
pub(crate) fn square_parts(len: usize) -> usize {
    const TILE: usize = 16 * THREADS;
    if len <= 4 * TILE { 1 } else { len.div_ceil(TILE).min(2048) }
}

/// How the rows of a norm are shared out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NormCut {
    /// Threads that share a row.
    pub lanes: usize,
    /// Threads in a block.
    pub threads: usize,
    /// Blocks that it takes to give each row its own threads, as the forward does.
    pub forward_blocks: usize,
    /// Blocks of the backward. Each leaves one part of each parameter's gradient.
    pub backward_blocks: usize,
    /// Whether a thread's share of a row fits its registers.
    pub fits_registers: bool,
    width: usize,
    elements_per_thread: usize,
}

impl NormCut {
    /// Takes as few threads for each row as can hold it.
    pub fn new(kind: NormKind, rows: Rows, dtype: DType) -> Self {
        const MOST_LANES: usize = 512;
        // About what a large card runs at once; more would only leave more parts to add.
        const MOST_BLOCKS: usize = 256;
        const MOST_PARTIALS: usize = 1 << 22;
        let (width, vector) = (rows.width, VECTOR_BYTES / dtype.size());
        let (vectors, held) = (width.div_ceil(vector), if kind == NormKind::Layer { 3 } else { 4 });
        let lanes = power_of_two(vectors.div_ceil(held), MOST_LANES).max(power_of_two(vectors, 8));
        let threads = lanes.max(THREADS);
        let count = if width == 0 { 0 } else { rows.tokens.saturating_mul(rows.groups) };
        let forward_blocks = count.div_ceil(threads / lanes);
        let most_blocks = (MOST_PARTIALS / width.max(1)).clamp(1, MOST_BLOCKS);
        Self {
            lanes,
            threads,
            forward_blocks,
            backward_blocks: forward_blocks.min(most_blocks),
            fits_registers: vectors <= lanes * held,
            width,
            elements_per_thread: vectors.div_ceil(lanes) * vector,
        }
    }

    /// `f32`s for the threads' sums of both parameters, where those are not in registers.
    pub fn scratch(&self) -> usize {
        2 * self.backward_blocks * self.threads * self.elements_per_thread
    }

    /// `f32`s in the parts of one parameter's gradient.
    pub fn partials(&self) -> usize {
        self.backward_blocks * self.width
    }
}

/// How the embedding's backward cuts one batch of tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScatterCut {
    /// Tiles that are sorted apart, and then merged.
    pub tiles: usize,
    /// Runs of sorted tokens, each of which may leave a row of partial sums.
    pub chunks: usize,
}

impl ScatterCut {
    /// Tokens in a tile.
    pub const TILE: usize = 1024;

    /// Tokens in a batch. The merge's work grows with their square.
    pub const MOST_TOKENS: usize = 1 << 16;

    /// The cut of a batch of `tokens`.
    pub fn new(tokens: usize) -> Self {
        Self { tiles: tokens.div_ceil(Self::TILE), chunks: tokens.div_ceil(32) }
    }

    /// 32-bit words in one list of sorting keys.
    pub fn key_words(&self) -> usize {
        2 * self.tiles * Self::TILE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_sum_with_few_outputs_is_split() {
        let bias_gradient = SumCut { depth: 32, splits: 42, partials: 42 * 768 };
        assert_eq!(SumCut::new([1, 32768, 768]), bias_gradient);
        for shape in [[1 << 20, 4096, 1], [1, 100, 768], [3, 0, 5], [0, 0, 0]] {
            assert_eq!(SumCut::new(shape).partials, 0, "{shape:?}");
        }
    }

    #[test]
    fn the_rows_of_real_models_fit_registers() {
        let cut = |kind, width| NormCut::new(kind, Rows::dense(4096, width), DType::BF16);
        for (width, lanes) in [(128, 8), (576, 32), (2048, 64), (4096, 128), (16384, 512)] {
            let cut = cut(NormKind::Rms, width);
            assert_eq!((cut.lanes, cut.fits_registers), (lanes, true), "{width}");
        }
        assert!(cut(NormKind::Layer, 12288).fits_registers);
        assert!(!cut(NormKind::Rms, 16392).fits_registers);
    }
}
