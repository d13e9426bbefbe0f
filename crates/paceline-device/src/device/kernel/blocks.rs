//! Conversion to and from [blocks](crate::blocks).

use super::check::{Check, Checker, dense};
use crate::blocks::BlockFormat;
use crate::{Buffer, DType, Result};

/// Gives each block the scale of its largest magnitude, and each weight its nearest code.
#[derive(Clone, Copy, Debug)]
pub struct QuantizeBlocks<'a> {
    /// `f32`, `[rows, columns]`.
    pub input: &'a Buffer,
    /// `[rows, columns]`.
    pub shape: [usize; 2],
    /// What the codes are.
    pub format: BlockFormat,
    /// `i32`: the words of each row.
    pub out: &'a Buffer,
}

impl Check for QuantizeBlocks<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let [rows, columns] = self.shape;
        checker.exact("input", self.input, DType::F32, dense(&self.shape))?;
        checker.exact("out", self.out, DType::I32, dense(&[rows, self.format.row_words(columns)]))
    }
}

/// Multiplies each code's value by its block's scale.
#[derive(Clone, Copy, Debug)]
pub struct DequantizeBlocks<'a> {
    /// `i32`: for each row, the words of the blocks that `first_column + columns` weights take.
    pub input: &'a Buffer,
    /// `[rows, columns]`.
    pub shape: [usize; 2],
    /// The weights to pass over in each row.
    pub first_column: usize,
    /// What the codes are.
    pub format: BlockFormat,
    /// Floats, `[rows, columns]`.
    pub out: &'a Buffer,
}

impl DequantizeBlocks<'_> {
    /// The words of a row of the input.
    pub fn row_words(&self) -> usize {
        self.format.row_words(self.first_column.saturating_add(self.shape[1]))
    }
}

impl Check for DequantizeBlocks<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        checker.exact(
            "input",
            self.input,
            DType::I32,
            dense(&[self.shape[0], self.row_words()]),
        )?;
        checker.exact("out", self.out, checker.float(self.out)?, dense(&self.shape))
    }
}
