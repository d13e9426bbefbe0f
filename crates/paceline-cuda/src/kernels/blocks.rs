//! Launches of `blocks.cu`.

use paceline_device::blocks::{BLOCK, BlockFormat, NF4};
use paceline_device::kernel::{DequantizeBlocks, QuantizeBlocks};
use paceline_device::{Address, Buffer, DType};

use super::family::Module;
use super::plan::{Plan, covering, is_whole};
use crate::gpu::{Argument, arguments};

/// The weights that a thread takes at once.
const RUN: usize = 8;

#[derive(Clone, Copy)]
#[repr(C)]
struct Blocks {
    words: Address,
    shape: [usize; 2],
    first_column: usize,
    row_words: usize,
    nf4: [f32; 16],
    bits: u32,
}

fn blocks(words: &Buffer, shape: [usize; 2], first_column: usize, format: BlockFormat) -> Argument {
    let (row_words, bits) = (format.row_words(first_column + shape[1]), format.bits() as u32);
    Argument::of(Blocks { words: words.address(), shape, first_column, row_words, nf4: NF4, bits })
}

pub(super) fn quantize(plan: &mut Plan, kernel: &QuantizeBlocks<'_>) {
    let QuantizeBlocks { input, shape, format, out } = *kernel;
    let geometry = covering(shape[0] * shape[1].next_multiple_of(BLOCK), RUN);
    let arguments = arguments![input, blocks(out, shape, 0, format)];
    plan.run(Module::Blocks(DType::BF16), "quantize", geometry, &arguments);
}

pub(super) fn dequantize(plan: &mut Plan, kernel: &DequantizeBlocks<'_>) {
    let DequantizeBlocks { input, shape, first_column, format, out } = *kernel;
    let is_flat = first_column == 0
        && shape[1].is_multiple_of(BLOCK)
        && is_whole(out.dtype(), &[out.address()], &[]);
    let (function, per_thread) = match is_flat {
        true => (format!("dequantize_flat_{}", format.bits()), 4 * RUN),
        false => ("dequantize".to_owned(), 1),
    };
    let arguments = arguments![blocks(input, shape, first_column, format), out];
    plan.run(Module::Blocks(out.dtype()), &function, covering(out.len(), per_thread), &arguments);
}
