//! Places buffers in one address range that grows at its end.
//!
//! A placement depends only on the sizes allocated and freed before it, so a dry run sees the very
//! offsets, and therefore the very peak, of a real one.

use std::collections::{BTreeMap, BTreeSet};

/// Every block starts at a multiple of this, which suits vector loads and NVIDIA's libraries.
pub const ALIGNMENT: usize = 256;

/// A best-fit allocator of offsets.
#[derive(Debug, Default)]
pub(crate) struct Arena {
    /// The size of each hole below `end`, by offset. No two touch, and none touches `end`.
    holes: BTreeMap<usize, usize>,
    /// The same holes as `(size, offset)`.
    by_size: BTreeSet<(usize, usize)>,
    /// The end of the last live block.
    end: usize,
    /// Bytes in live blocks.
    pub live: usize,
    /// The largest `end` so far.
    pub peak: usize,
}

impl Arena {
    /// The offset that [`Self::allocate`] would return.
    pub fn next_offset(&self, size: usize) -> usize {
        self.by_size.range((size, 0)..).next().map_or(self.end, |&(_, offset)| offset)
    }

    /// Takes the smallest hole that fits, or else extends the range.
    pub fn allocate(&mut self, size: usize) -> usize {
        let offset = self.next_offset(size);
        match self.remove_hole(offset) {
            Some(hole) if hole > size => self.insert_hole(offset + size, hole - size),
            Some(_) => {}
            None => self.end += size,
        }
        self.live += size;
        self.peak = self.peak.max(self.end);
        offset
    }

    pub fn free(&mut self, offset: usize, size: usize) {
        self.live -= size;
        let end = offset + size + self.remove_hole(offset + size).unwrap_or(0);
        let start = match self.holes.range(..offset).next_back() {
            Some((&before, &hole)) if before + hole == offset => before,
            _ => offset,
        };
        self.remove_hole(start);
        if end == self.end {
            self.end = start;
        } else {
            self.insert_hole(start, end - start);
        }
    }

    fn insert_hole(&mut self, offset: usize, size: usize) {
        self.holes.insert(offset, size);
        self.by_size.insert((size, offset));
    }

    fn remove_hole(&mut self, offset: usize) -> Option<usize> {
        let size = self.holes.remove(&offset)?;
        self.by_size.remove(&(size, offset));
        Some(size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random;

    #[test]
    fn the_smallest_hole_that_fits_is_reused() {
        let mut arena = Arena::default();
        let offsets = [30, 1, 10, 1].map(|size| arena.allocate(size));
        arena.free(offsets[0], 30);
        arena.free(offsets[2], 10);
        assert_eq!(arena.allocate(8), 31);
        assert_eq!(arena.allocate(8), 0);
        assert_eq!(arena.allocate(23), 42);
        assert_eq!((arena.live, arena.peak), (41, 65));
    }

    #[test]
    fn blocks_never_overlap_and_all_space_comes_back() {
        let mut arena = Arena::default();
        let mut blocks: Vec<(usize, usize)> = Vec::new();
        for turn in 0..5000 {
            let [choice, size, victim, _] = random::block(7, turn).map(|word| word as usize);
            if choice % 2 == 0 || blocks.is_empty() {
                let size = size % 50 + 1;
                let offset = arena.allocate(size);
                assert!(blocks.iter().all(|&(at, len)| at + len <= offset || offset + size <= at));
                blocks.push((offset, size));
            } else {
                let (offset, size) = blocks.swap_remove(victim % blocks.len());
                arena.free(offset, size);
            }
        }
        for (offset, size) in blocks {
            arena.free(offset, size);
        }
        assert_eq!((arena.live, arena.end, arena.holes.len(), arena.by_size.len()), (0, 0, 0, 0));
    }
}
