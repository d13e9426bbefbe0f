//! Multiplies each row of a matrix by a factor of its own.

use std::ops::Range;

use paceline_device::Buffer;
use paceline_device::kernel::{Axis, Binary, Convert, Operator, Rearrange};

use crate::{DType, Result, Tensor};

/// A factor for each row of `[tokens, width]`, which is used a slice of rows at a time.
pub(super) struct RowWeights {
    /// `[tokens]` in `f32`, as they come from the host.
    uploaded: Tensor,
    /// The same in the matrix's type.
    weights: Tensor,
    /// `[rows of a slice, width]`.
    room: Tensor,
}

impl RowWeights {
    /// For matrices like `x`, in slices of up to `height` rows.
    pub fn new(x: &Tensor, height: usize) -> Result<Self> {
        let [tokens, width] = x.matrix();
        Ok(Self {
            uploaded: Tensor::empty(&x.device(), DType::F32, &[tokens])?,
            weights: x.sibling(&[tokens])?,
            room: x.sibling(&[height, width])?,
        })
    }

    /// Gives the first rows their factors.
    pub fn set(&self, factors: &[f32]) -> Result<()> {
        let input = &self.uploaded.buffer.slice(0..factors.len())?;
        input.write(factors)?;
        self.room.launch(Convert { input, out: &self.weights.buffer.slice(0..factors.len())? })
    }

    /// Weights `part`, which holds these `rows`, in place.
    pub fn apply(&self, rows: &Range<usize>, part: &Buffer) -> Result<()> {
        multiply(part, &self.repeated(rows)?)
    }

    /// A weighted copy of `part`, which lasts until the next call.
    pub fn times(&self, rows: &Range<usize>, part: &Buffer) -> Result<Buffer> {
        let out = self.repeated(rows)?;
        multiply(&out, part).map(|()| out)
    }

    /// The factors of `rows`, each repeated along its row.
    fn repeated(&self, rows: &Range<usize>) -> Result<Buffer> {
        let [_, width] = self.room.matrix();
        let axes = &[
            Axis { len: rows.len(), input_stride: 1, out_stride: width },
            Axis { len: width, input_stride: 0, out_stride: 1 },
        ];
        let input = &self.weights.buffer.slice(rows.clone())?;
        let out = self.room.buffer.slice(0..rows.len() * width)?;
        self.room.launch(Rearrange { input, out: &out, axes }).map(|()| out)
    }
}

fn multiply(out: &Buffer, factor: &Buffer) -> Result<()> {
    out.device().launch(Binary { operator: Operator::Multiply, left: out, right: factor, out })
}
