//! The number types that weights are exported in.

use half::{bf16, f16};

/// The number type of exported weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatType {
    /// The master weights as they are.
    F32,
    /// Rounded to bfloat16.
    Bf16,
    /// Rounded to float16, which ends at 65,504.
    F16,
}

impl FloatType {
    pub(crate) fn torch_name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::Bf16 => "bfloat16",
            Self::F16 => "float16",
        }
    }

    pub(crate) fn dtype(self) -> safetensors::Dtype {
        match self {
            Self::F32 => safetensors::Dtype::F32,
            Self::Bf16 => safetensors::Dtype::BF16,
            Self::F16 => safetensors::Dtype::F16,
        }
    }

    pub(crate) fn bytes(self, elements: usize) -> usize {
        elements * (self.dtype().bitsize() / 8)
    }

    pub(crate) fn encode(self, values: &[f32]) -> Vec<u8> {
        let values = values.iter().copied();
        match self {
            Self::F32 => values.flat_map(f32::to_le_bytes).collect(),
            Self::Bf16 => values.map(bf16::from_f32).flat_map(bf16::to_le_bytes).collect(),
            Self::F16 => values.map(f16::from_f32).flat_map(f16::to_le_bytes).collect(),
        }
    }
}

/// Whether no value is infinite or NaN. Without an early exit the loop is vectorized, which the
/// trainer's crate is not optimized enough for.
#[inline(never)]
pub fn are_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}
