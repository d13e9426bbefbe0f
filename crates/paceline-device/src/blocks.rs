//! Frozen weights in blocks of 64 along each row, with one scale for each block.
//!
//! A block is its scale as an `f32`, and then its codes, the first in the low bits of a word. A row's
//! last block is padded with zeros.

use crate::fp8::E4M3;

/// Weights in a block.
pub const BLOCK: usize = 64;

/// The values of QLoRA's 4-bit NormalFloat, which are quantiles of a normal distribution.
pub const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// What a block's codes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockFormat {
    /// Indices into [`NF4`].
    Nf4,
    /// E4M3.
    Fp8,
}

impl BlockFormat {
    /// Bits in a code.
    pub fn bits(self) -> usize {
        if self == Self::Nf4 { 4 } else { 8 }
    }

    /// The words of a row of so many `columns`.
    pub fn row_words(self, columns: usize) -> usize {
        columns.div_ceil(BLOCK).saturating_mul(1 + BLOCK * self.bits() / 32)
    }

    /// The scale that maps `amax` to the largest code. It is NaN unless that is finite.
    pub fn scale(self, amax: f32) -> f32 {
        let largest = if self == Self::Nf4 { 1.0 } else { 448.0 };
        if amax.is_finite() { amax / largest } else { f32::NAN }
    }

    /// The code that is nearest to `weight`.
    #[inline(always)]
    pub fn encode(self, weight: f32, scale: f32) -> u32 {
        let ratio = if scale > 0.0 { weight / scale } else { 0.0 };
        match self {
            Self::Nf4 => NF4.windows(2).map(|it| u32::from(ratio > (it[0] + it[1]) / 2.0)).sum(),
            Self::Fp8 => E4M3.encode(ratio).into(),
        }
    }

    /// Weight number `index` of the row whose words are `row`.
    #[inline(always)]
    pub fn decode(self, row: &[u32], index: usize) -> f32 {
        let (block, bit) = (&row[index / BLOCK * self.row_words(1)..], index % BLOCK * self.bits());
        let code = block[1 + bit / 32] >> (bit % 32);
        let value = match self {
            Self::Nf4 => NF4[code as usize & 15],
            Self::Fp8 => E4M3.decode(code as u8),
        };
        value * f32::from_bits(block[0])
    }
}
