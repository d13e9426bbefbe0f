//! The delta rule's three kernels, and what a block of each takes.

use paceline_device::DType;

use super::cuts::VECTOR_BYTES;

/// Tokens in a chunk, and the elements that keys are padded to.
pub(super) const CHUNK: usize = 64;
pub(super) const KEY: usize = 128;
/// The size of the kernels' `Factors`.
pub(super) const FACTORS_BYTES: usize = 9 * CHUNK * size_of::<f32>() + VECTOR_BYTES;

/// One of the `delta_*.cu` files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Prepare,
    Scan,
    Gradients,
}

impl Phase {
    pub const ALL: [Self; 3] = [Self::Prepare, Self::Scan, Self::Gradients];

    pub fn threads(self) -> usize {
        if self == Self::Prepare { 2 * CHUNK } else { 4 * CHUNK }
    }

    /// Room for the file's `Memory`, which it asserts.
    pub fn memory_bytes(self, dtype: DType) -> usize {
        let matrix = |columns: usize| CHUNK * (columns * dtype.size() + VECTOR_BYTES);
        let (directions, floats) = (2 * matrix(KEY), CHUNK * size_of::<f32>());
        match self {
            Self::Prepare => directions + (CHUNK + 4) * floats + FACTORS_BYTES,
            Self::Scan if dtype == DType::F32 => directions + 3 * matrix(CHUNK) + FACTORS_BYTES,
            Self::Scan => 2 * (directions + 3 * matrix(CHUNK) + FACTORS_BYTES),
            Self::Gradients => 2 * (directions + matrix(CHUNK) + FACTORS_BYTES) + 14 * floats,
        }
    }
}
