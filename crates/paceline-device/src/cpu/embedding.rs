//! Looks up rows of a table, and adds gradients back into them.

use super::math::add;
use super::view::View;
use super::workers::{TASK, Workers};
use crate::kernel::{Embedding, EmbeddingBackward};

/// The row that `id` names, among `rows` that begin with `first_id`.
pub(super) fn row_of(id: i32, first_id: usize, rows: usize) -> Option<usize> {
    usize::try_from(id).ok()?.checked_sub(first_id).filter(|&row| row < rows)
}

pub(super) fn forward(workers: &Workers, kernel: &Embedding<'_>) {
    let Embedding { rows, width, first_id, .. } = *kernel;
    let [table, ids, out] = [kernel.table, kernel.ids, kernel.out].map(View::new);
    workers.rows(kernel.ids.len(), width, &|tokens| {
        for token in tokens {
            match row_of(ids.get(token), first_id, rows) {
                Some(row) => out.copy_from(token * width, table, row * width, width),
                None => out.zero(token * width..(token + 1) * width),
            }
        }
    });
}

/// Each row belongs to one task, which adds its gradients in the tokens' order.
pub(super) fn backward(workers: &Workers, kernel: &EmbeddingBackward<'_>) {
    let EmbeddingBackward { rows, width, first_id, .. } = *kernel;
    let [gradient, ids, out] = [kernel.gradient, kernel.ids, kernel.out].map(View::new);
    let tasks = workers.threads().min(kernel.gradient.len().div_ceil(TASK));
    workers.each(tasks, &|task| {
        for token in 0..kernel.ids.len() {
            let row = row_of(ids.get(token), first_id, rows);
            let Some(row) = row.filter(|row| row % tasks == task) else { continue };
            let mut sums = out.read(row * width..(row + 1) * width);
            add(&mut sums, &gradient.read(token * width..(token + 1) * width));
            out.store(row * width, &sums);
        }
    });
}
