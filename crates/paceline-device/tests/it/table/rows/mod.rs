//! The rows, by kind of kernel. Small ones cover every option, odd shapes and empty ones, and reach
//! past one task of the CPU. Large ones have the widths of real models, and their neighbours.

mod attention;
mod blocks;
mod cached_attention;
mod compact;
mod delta;
mod elementwise;
mod fp8;
mod gated;
mod gated_fp8;
mod gather;
mod grouped;
mod head;
mod layout;
mod loss;
mod low_rank;
mod matmul;
mod norm;
mod one_row;
mod optimizer;
mod routing;
mod softmax;

use paceline_device::DType::{self, BF16, F16, F32};

use super::Table;

const FLOATS: [DType; 3] = [F32, BF16, F16];

/// Numbers at which arithmetic changes its ways.
const SPECIAL: [f32; 9] =
    [0.0, -0.0, f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e-40, 3e-6, 65_520.0, -3.4e38];

/// Empty, below a vector, whole vectors, and several tasks with an odd end.
const LENGTHS: [usize; 4] = [0, 3, 2048, 70_001];

/// More than one wave of a GPU's blocks, with an odd end.
const LONG: usize = 3_000_003;

pub(super) fn small(table: &mut Table) {
    layout::small(table);
    elementwise::small(table);
    softmax::small(table);
    gather::small(table);
    norm::small(table);
    matmul::small(table);
    one_row::small(table);
    gated::small(table);
    gated_fp8::small(table);
    low_rank::small(table);
    attention::small(table);
    cached_attention::small(table);
    delta::small(table);
    routing::small(table);
    grouped::small(table);
    loss::small(table);
    head::small(table);
    fp8::small(table);
    optimizer::small(table);
    blocks::small(table);
    compact::small(table);
}

pub(super) fn large(table: &mut Table) {
    layout::large(table);
    elementwise::large(table);
    softmax::large(table);
    gather::large(table);
    norm::large(table);
    matmul::large(table);
    gated::large(table);
    gated_fp8::large(table);
    low_rank::large(table);
    attention::large(table);
    cached_attention::large(table);
    delta::large(table);
    routing::large(table);
    grouped::large(table);
    loss::large(table);
    head::large(table);
    fp8::large(table);
    optimizer::large(table);
    blocks::large(table);
    compact::large(table);
}

/// Those of documents of these `lengths`, repeated. Each sequence also starts a new one.
fn positions([batch, sequence]: [usize; 2], lengths: &[usize]) -> Vec<i32> {
    let mut lengths = lengths.iter().cycle();
    let mut one =
        || lengths.by_ref().flat_map(|&len| 0..len as i32).take(sequence).collect::<Vec<_>>();
    (0..batch).flat_map(|_| one()).collect()
}
