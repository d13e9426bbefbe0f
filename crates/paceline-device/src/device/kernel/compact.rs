//! Gradients in `bf16`, and AdamW on [compact](crate::compact) state. Both round at random.

use super::check::{Check, Checker};
use super::optimizer::Update;
use crate::{Buffer, DType, Result, compact};

/// `out = input`, or `out += input`. Element `i` adds half `i % 2` of word `i / 2` of the
/// [stream](crate::random::block) to its sum's bits, and keeps the upper half of those.
#[derive(Clone, Copy, Debug)]
pub struct AddRounded<'a> {
    /// `f32` or `bf16`.
    pub input: &'a Buffer,
    /// `bf16`, of the same length.
    pub out: &'a Buffer,
    /// Whether to add to what `out` holds.
    pub accumulate: bool,
    /// The stream.
    pub key: u64,
}

impl Check for AddRounded<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        if self.accumulate {
            checker.rewritten(self.out);
        }
        checker.gradient("input", self.input, self.out.len())?;
        checker.exact("out", self.out, DType::BF16, self.input.len())
    }
}

/// [`Adam`](super::Adam) on what [`compact::decode`] gives. Element `i` is then encoded with word
/// `first_index + i` of the [stream](crate::random::block) as its noise.
#[derive(Clone, Copy, Debug)]
pub struct CompactAdam<'a> {
    /// Its `master` is the working weights, and those and the gradient are `bf16`.
    pub update: Update<'a>,
    /// `i32`: the weights' codes.
    pub codes: &'a Buffer,
    /// `1 - beta` for each moment.
    pub rates: [f32; 2],
    /// `1 - beta^step` for each.
    pub corrections: [f32; 2],
    /// Added to the denominator.
    pub epsilon: f32,
    /// The stream.
    pub key: u64,
    /// A multiple of [`compact::GROUP`].
    pub first_index: u64,
}

impl Check for CompactAdam<'_> {
    fn check(&self, checker: &mut Checker<'_>) -> Result<()> {
        let Update { master, working, gradient, sum_squares, .. } = self.update;
        checker.require(working.is_none(), "has no second copy of the weights")?;
        let is_whole = self.first_index.is_multiple_of(compact::GROUP as u64) || master.is_empty();
        checker.require(is_whole, "must start with a whole group")?;
        checker.rewritten(master);
        checker.rewritten(self.codes);
        checker.exact("weights", master, DType::BF16, master.len())?;
        checker.exact("gradient", gradient, DType::BF16, master.len())?;
        checker.exact("codes", self.codes, DType::I32, compact::words(master.len()))?;
        checker.scalar("sum_squares", sum_squares)
    }
}
