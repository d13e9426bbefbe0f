//! Workspaces of the CPU's kernels.

use crate::kernel::{Kernel, Rows};

/// Rows whose share of a norm's weight gradient one task sums.
pub(crate) const NORM_ROWS: usize = 64;

/// The tasks of a norm's backward.
pub(crate) fn norm_parts(rows: Rows) -> usize {
    rows.tokens.saturating_mul(rows.groups).div_ceil(NORM_ROWS)
}

pub(super) fn bytes(kernel: &Kernel<'_>) -> usize {
    let floats = match kernel {
        // Each task's share of the weight's and the bias's gradient.
        Kernel::NormBackward(kernel) => 2 * kernel.rows.width * norm_parts(kernel.rows),
        // Each query head's share of its keys' and values' gradients.
        Kernel::AttentionBackward(kernel) => 2 * kernel.gradient.len(),
        // The result of its product.
        Kernel::GatedMatmulBackward(kernel) => kernel.product_bytes() / size_of::<f32>(),
        _ => 0,
    };
    floats * size_of::<f32>()
}
