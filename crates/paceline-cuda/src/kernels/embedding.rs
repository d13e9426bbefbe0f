//! Launches of the table look-up and of `embedding.cu`, its gradient.

use paceline_device::kernel::{Embedding, EmbeddingBackward};
use paceline_device::{Address, Buffer, DType, Result};

use super::cuts::ScatterCut;
use super::family::Module;
use super::plan::{Plan, address, covering, is_whole, run_len};
use crate::gpu::{Argument, Geometry, arguments};

/// Threads that search for each key's rank.
const SEARCHERS: usize = 8;

pub(super) fn forward(plan: &mut Plan, kernel: &Embedding<'_>) {
    let Embedding { table, ids, out, rows, width, first_id } = *kernel;
    let dtype = out.dtype();
    let unit = run_len(dtype, is_whole(dtype, &[table, out].map(address), &[width]));
    let (function, len) = (format!("embedding_{}", unit * dtype.size()), out.len() / unit);
    let arguments = arguments![table, ids, out, len, rows, width / unit, first_id];
    plan.run(Module::Copy, &function, covering(len, 4), &arguments);
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Scatter {
    gradient: Address,
    sorted: Address,
    carries: Address,
    out: Address,
    width: usize,
    chunks: u32,
}

pub(super) fn backward(
    plan: &mut Plan,
    kernel: &EmbeddingBackward<'_>,
    workspace: &Buffer,
) -> Result<()> {
    let tokens = kernel.ids.len();
    for first in (0..tokens).step_by(ScatterCut::MOST_TOKENS) {
        let ids = &kernel.ids.slice(first..tokens.min(first + ScatterCut::MOST_TOKENS))?;
        let gradient = &kernel.gradient.skip(first * kernel.width)?;
        add_batch(plan, &EmbeddingBackward { ids, gradient, ..*kernel }, workspace)?;
    }
    Ok(())
}

fn add_batch(plan: &mut Plan, kernel: &EmbeddingBackward<'_>, workspace: &Buffer) -> Result<()> {
    let EmbeddingBackward { gradient, ids, out, rows, width, first_id } = *kernel;
    let whole = is_whole(DType::F32, &[gradient, out].map(address), &[width]);
    let (module, cut) = (Module::Embedding(gradient.dtype(), whole), ScatterCut::new(ids.len()));
    let (tiles, sorted) = (workspace, &workspace.skip(cut.key_words())?);
    let keys = cut.tiles * ScatterCut::TILE;

    let arguments = arguments![ids, tiles, ids.len() as u32, rows, first_id];
    plan.run(module, "sort_tiles", Geometry::new(cut.tiles, ScatterCut::TILE), &arguments);
    let arguments = arguments![tiles, sorted, keys as u32];
    plan.run(module, "merge_tiles", covering(keys * SEARCHERS, 1), &arguments);

    let scatter = Argument::of(Scatter {
        gradient: gradient.address(),
        sorted: sorted.address(),
        carries: sorted.skip(cut.key_words())?.address(),
        out: out.address(),
        width,
        chunks: cut.chunks as u32,
    });
    let geometry = covering(cut.chunks * width, run_len(DType::F32, whole));
    plan.run(module, "add_chunks", geometry, &[scatter]);
    plan.run(module, "add_carries", geometry, &[scatter]);
    Ok(())
}
