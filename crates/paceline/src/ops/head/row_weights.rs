//! Multiplies each row of a matrix by a factor of its own.

use std::ops::Range;

use paceline_device::Buffer;
use paceline_device::kernel::ScaleRows;

use crate::{DType, Result, Tensor};

/// A factor for each row of `[tokens, width]`, which is used a slice of rows at a time.
pub(super) struct RowWeights {
    /// `[tokens]` in `f32`.
    weights: Buffer,
    /// `[rows of a slice, width]`.
    room: Tensor,
}

impl RowWeights {
    /// For matrices like `x`, in slices of up to `height` rows.
    pub fn new(x: &Tensor, height: usize) -> Result<Self> {
        let [tokens, width] = x.matrix();
        let weights = x.buffer.device().allocate(DType::F32, tokens)?;
        Ok(Self { weights, room: x.sibling(&[height, width])? })
    }

    /// Gives the first rows their factors.
    pub fn set(&self, factors: &[f32]) -> Result<()> {
        self.weights.slice(0..factors.len())?.write(factors)
    }

    /// Weights `part`, which holds these `rows`, in place.
    pub fn apply(&self, rows: &Range<usize>, part: &Buffer) -> Result<()> {
        self.scale(rows, part, part)
    }

    /// A weighted copy of `part`, which lasts until the next call.
    pub fn times(&self, rows: &Range<usize>, part: &Buffer) -> Result<Buffer> {
        let out = self.room.buffer.slice(0..part.len())?;
        self.scale(rows, part, &out).map(|()| out)
    }

    fn scale(&self, rows: &Range<usize>, input: &Buffer, out: &Buffer) -> Result<()> {
        let (factors, [_, width]) = (&self.weights.slice(rows.clone())?, self.room.matrix());
        self.room.launch(ScaleRows { input, factors, width, out })
    }
}
