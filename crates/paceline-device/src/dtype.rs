//! The number types that a buffer can hold.

use std::fmt::{self, Display};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// 16 bits with the range of `f32`.
    BF16,
    /// IEEE half precision. Its narrow range calls for loss scaling.
    F16,
    /// FP8 with four exponent bits and no infinity; its largest value is 448.
    F8E4M3,
    /// FP8 with five exponent bits; its largest value is 57,344.
    F8E5M2,
    /// Token ids, class indices and positions.
    I32,
}

impl DType {
    /// Bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::BF16 | Self::F16 => 2,
            Self::F8E4M3 | Self::F8E5M2 => 1,
        }
    }

    /// Whether ops compute on it directly: `f32`, `bf16` or `f16`.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::BF16 | Self::F16)
    }

    /// The largest finite value of an FP8 type, and `None` for the other types.
    pub const fn fp8_limit(self) -> Option<f32> {
        match self {
            Self::F8E4M3 => Some(448.0),
            Self::F8E5M2 => Some(57344.0),
            _ => None,
        }
    }
}

impl Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
            Self::F8E4M3 => "e4m3",
            Self::F8E5M2 => "e5m2",
            Self::I32 => "i32",
        })
    }
}
