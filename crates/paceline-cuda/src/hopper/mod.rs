//! Kernels for Hopper alone (H100, H200), which take the commonest work from the libraries.

pub(crate) mod attention;
pub(crate) mod gated;
pub(crate) mod grouped;
pub(crate) mod low_rank;
mod tensor_map;

use crate::compiler::{Source, Variant, Version, source};
use crate::kernels::COMMON;

/// Hopper's instructions, for these kernels to `#include`.
const HEADER: Source = source!("hopper.cuh", COMMON);

/// The only architecture that these kernels compile for.
pub(crate) const ARCHITECTURE: u32 = 90;

/// All the shared memory that a block can have.
const SHARED_BYTES: usize = 227 << 10;

/// Whether they are used on that architecture with that compiler. Otherwise none is ever compiled,
/// and the libraries do their work, in workspaces that are sized for the libraries anyway.
pub(crate) fn is_used(architecture: u32, nvrtc: Version) -> bool {
    architecture == ARCHITECTURE && nvrtc.builds_hopper_kernels()
}

/// Every way in which one of them is compiled.
pub(crate) fn variants() -> Vec<Variant> {
    let products = gated::variants().chain(low_rank::variants()).chain(grouped::variants());
    attention::variants().into_iter().chain(products).collect()
}
