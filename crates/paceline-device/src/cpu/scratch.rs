//! Cache-sized `f32` scratch, which each thread keeps for reuse.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};

/// Floats in a cache line.
pub(super) const LINE: usize = 16;

/// A cache line, so that no vector load straddles two.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([f32; LINE]);

// SAFETY: it is sixteen floats without padding.
unsafe impl Zeroable for Line {}
// SAFETY: likewise, and every bit pattern is a float.
unsafe impl Pod for Line {}

thread_local! {
    /// Small and large ones apart, or in time each would grow to the largest size.
    static SPARE: RefCell<[Vec<Vec<Line>>; 2]> = const { RefCell::new([Vec::new(), Vec::new()]) };
}

fn size_class(len: usize) -> usize {
    usize::from(len > 1 << 14)
}

/// A slice of floats that goes back to its thread when dropped.
pub(super) struct Scratch {
    lines: Vec<Line>,
    len: usize,
}

impl Scratch {
    /// `len` floats with any contents.
    pub fn new(len: usize) -> Self {
        let spare = SPARE.try_with(|spare| spare.borrow_mut()[size_class(len)].pop());
        let mut lines = spare.ok().flatten().unwrap_or_default();
        if lines.len() < len.div_ceil(LINE) {
            lines.resize(len.div_ceil(LINE), Line::zeroed());
        }
        Self { lines, len }
    }

    /// `len` copies of `value`.
    pub fn filled(len: usize, value: f32) -> Self {
        let mut scratch = Self::new(len);
        scratch.fill(value);
        scratch
    }
}

impl Deref for Scratch {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Scratch {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let lines = std::mem::take(&mut self.lines);
        // A thread that is ending has nowhere to keep it.
        let _ = SPARE.try_with(|spare| spare.borrow_mut()[size_class(self.len)].push(lines));
    }
}
