//! Launches of `routing.cu`.

use paceline_device::kernel::{self, Route, RouteBackward, SortChoices, SumChoices};
use paceline_device::{Address, Buffer, DType, Result};

use super::family::{CHUNK, Module};
use super::plan::{Plan, address, covering, is_whole, vector};
use crate::gpu::{Argument, Geometry, arguments};

const WARP: usize = 32;

#[derive(Clone, Copy)]
#[repr(C)]
struct Router {
    logits: Address,
    lengths: Address,
    tokens: usize,
    sequence: i32,
    experts: u32,
    top_k: u32,
    renormalizes: bool,
}

/// With a warp for each token.
fn launch(plan: &Plan, router: &kernel::Router<'_>) -> Result<(Module, Geometry, Argument)> {
    let argument = Argument::of(Router {
        logits: router.logits.address(),
        lengths: address(router.lengths),
        tokens: router.tokens(),
        sequence: plan.axis("the sequence length", router.shape[1])?,
        experts: router.shape[2] as u32,
        top_k: router.top_k as u32,
        renormalizes: router.renormalizes,
    });
    Ok((Module::Routing(router.logits.dtype()), covering(router.tokens() * WARP, 1), argument))
}

/// Blocks with a thread for each expert.
fn by_expert(blocks: usize) -> Geometry {
    Geometry::new(blocks, kernel::Router::MOST_EXPERTS)
}

pub(super) fn route(plan: &mut Plan, kernel: &Route<'_>) -> Result<()> {
    let Route { choices, weights, loads, balance, .. } = *kernel;
    let (module, geometry, router) = launch(plan, &kernel.router)?;
    plan.run(module, "choose", geometry, &arguments![router, choices, weights]);
    let sequences = by_expert(kernel.router.shape[0]);
    plan.run(module, "count_loads", sequences, &arguments![router, choices, loads]);
    plan.run(module, "balance", geometry, &arguments![router, loads, balance]);
    Ok(())
}

pub(super) fn route_backward(plan: &mut Plan, kernel: &RouteBackward<'_>) -> Result<()> {
    let RouteBackward { choices, loads, gradient, balance_gradient, out, .. } = *kernel;
    let (module, geometry, router) = launch(plan, &kernel.router)?;
    let arguments = arguments![router, choices, loads, gradient, balance_gradient, out];
    plan.run(module, "route_backward", geometry, &arguments);
    Ok(())
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Sort {
    buffers: [Address; 7],
    /// The choices, those of a token, the first expert, the experts, and the rows.
    sizes: [u32; 5],
}

/// Each chunk's count for each expert.
pub(crate) fn workspace_words(kernel: &SortChoices<'_>) -> usize {
    kernel.choices.len().div_ceil(CHUNK) * kernel.experts()
}

pub(super) fn sort(plan: &mut Plan, kernel: &SortChoices<'_>, workspace: &Buffer) {
    let SortChoices { shape, first_expert, choices, weights, offsets, rows, tokens, row_weights } =
        *kernel;
    let sizes = [choices.len(), shape[1], first_expert, kernel.experts(), tokens.len()];
    let sort = [Argument::of(Sort {
        buffers: [choices, weights, offsets, rows, tokens, row_weights, workspace].map(address),
        sizes: sizes.map(|size| size as u32),
    })];
    let chunks = covering(choices.len().div_ceil(CHUNK).max(1) * WARP, 1);
    let module = Module::Routing(DType::BF16);
    plan.run(module, "count_chunks", chunks, &sort);
    plan.run(module, "find_offsets", by_expert(1), &sort);
    plan.run(module, "place_choices", chunks, &sort);
}

pub(super) fn sum_choices(plan: &mut Plan, kernel: &SumChoices<'_>) -> Result<()> {
    let SumChoices { shape: [tokens, top_k, width], input, rows, out, .. } = *kernel;
    let (dtype, height) = (input.dtype(), input.len().checked_div(width).unwrap_or(0));
    let whole = is_whole(dtype, &[input, out].map(address), &[width]);
    let geometry = covering(tokens * width.div_ceil(vector(dtype)), 1);
    let (top_k, width) = (plan.axis("top_k", top_k)?, plan.axis("the width", width)?);
    let arguments = arguments![input, rows, out, tokens, top_k, width, height, whole];
    plan.run(Module::Routing(dtype), "sum_choices", geometry, &arguments);
    Ok(())
}
