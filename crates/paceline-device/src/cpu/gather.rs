//! Picks elements along an axis by index, and adds their gradients back.

use super::embedding::row_of;
use super::view::View;
use super::workers::{PIECE, TASK, Workers, cut};
use crate::kernel::{Gather, GatherBackward, GatherShape};

/// The input element that output element `at` is picked from, if its index is within the axis.
fn source(shape: GatherShape, indices: View<'_>, at: usize) -> Option<usize> {
    let GatherShape { len, picks, inner, .. } = shape;
    let index = row_of(indices.get(at), 0, len)?;
    Some((at / (picks * inner) * len + index) * inner + at % inner)
}

pub(super) fn forward(workers: &Workers, kernel: &Gather<'_>) {
    let [input, indices, out] = [kernel.input, kernel.indices, kernel.out].map(View::new);
    workers.runs(kernel.out.len(), TASK, &|range| {
        for at in range {
            match source(kernel.shape, indices, at) {
                Some(from) => out.copy_from(at, input, from, 1),
                None => out.zero(at..at + 1),
            }
        }
    });
}

/// Each `[len, inner]` of the result belongs to one task, which adds its gradients in order.
pub(super) fn backward(workers: &Workers, kernel: &GatherBackward<'_>) {
    let GatherShape { outer, len, picks, inner } = kernel.shape;
    let [gradient, indices, out] = [kernel.gradient, kernel.indices, kernel.out].map(View::new);
    workers.rows(outer, len.max(picks).saturating_mul(inner), &|slabs| {
        out.zero(slabs.start * len * inner..slabs.end * len * inner);
        for piece in cut(slabs.start * picks * inner..slabs.end * picks * inner, PIECE) {
            for (at, value) in piece.clone().zip(gradient.read(piece).iter()) {
                if let Some(to) = source(kernel.shape, indices, at) {
                    out.store_bits(to, &[out.get::<f32>(to) + value]);
                }
            }
        }
    });
}
