//! The convolution and the delta rule, with and without documents.

use paceline_device::DType::{self, BF16, F16, F32};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Result};

use super::{FLOATS, positions};
use crate::table::{Bench, Table};

type Lengths = Option<&'static [usize]>;

/// Borders on the edges of chunks and to either side, and documents that span several.
const DOCUMENTS: Lengths = Some(&[1, 2, 61, 63, 3, 140, 1, 1, 30]);

pub(super) fn small(table: &mut Table) {
    for dtype in FLOATS {
        for documents in [None, DOCUMENTS] {
            convolution(table, dtype, [2, 150, 24], 4, documents);
            delta_rule(table, dtype, [2, 203, 2, 4, 6, 5], documents, 0.05);
        }
        for (shape, taps) in
            [([0, 5, 8], 4), ([2, 0, 8], 4), ([3, 1, 7], 2), ([1, 67, 3], 1), ([2, 66, 9], 7)]
        {
            convolution(table, dtype, shape, taps, None);
        }
        for shape in
            [[0, 5, 1, 1, 4, 4], [2, 0, 1, 1, 4, 4], [3, 1, 1, 3, 8, 8], [1, 70, 1, 1, 16, 72]]
        {
            delta_rule(table, dtype, shape, None, 1.0);
        }
        delta_rule(table, dtype, [1, 130, 1, 2, 128, 8], None, 16.0);
    }
}

pub(super) fn large(table: &mut Table) {
    convolution(table, BF16, [2, 1000, 8192], 4, DOCUMENTS);
    delta_rule(table, BF16, [1, 2048, 4, 8, 128, 128], None, 0.01);
    delta_rule(table, BF16, [2, 1000, 4, 4, 128, 128], DOCUMENTS, 1.0);
    delta_rule(table, F16, [2, 515, 2, 6, 64, 256], None, 0.05);
    // More jobs than `f32` has blocks.
    delta_rule(table, F32, [3, 777, 8, 16, 128, 128], DOCUMENTS, 0.05);
}

fn upload(bench: &mut Bench, shape: [usize; 2], documents: Lengths) -> Result<Option<Buffer>> {
    documents.map(|lengths| bench.integers(positions(shape, lengths))).transpose()
}

fn convolution(
    table: &mut Table,
    dtype: DType,
    shape: [usize; 3],
    taps: usize,
    documents: Lengths,
) {
    table.add(
        format!("delta's convolution of {shape:?} x {dtype}, {taps} taps, {documents:?}"),
        move |bench| {
            let ([batch, sequence, channels], len) = (shape, shape.iter().product());
            let positions = upload(bench, [batch, sequence], documents)?;
            let (input, weight) =
                (&bench.input(dtype, len)?, &bench.input(dtype, channels * taps)?);
            let inputs =
                ConvolutionInputs { shape, taps, positions: positions.as_ref(), input, weight };
            let out = &bench.output(dtype, len)?;
            bench.launch(Convolution { inputs, out })?;
            let (gradient, out) = (&bench.input(dtype, len)?, &bench.output(dtype, len)?);
            let weight_gradient = Some(&bench.input(F32, weight.len())?);
            bench.launch(ConvolutionBackward { inputs, gradient, out, weight_gradient })
        },
    );
}

/// The shape is in the order of [`DeltaHeads`]. A token's decay is about `exp(-rate)`.
fn delta_rule(table: &mut Table, dtype: DType, shape: [usize; 6], documents: Lengths, rate: f32) {
    table.add(
        format!("delta rule {shape:?} x {dtype} at rate {rate}, {documents:?}"),
        move |bench| {
            let [batch, sequence, key_heads, value_heads, key_dim, value_dim] = shape;
            let heads = DeltaHeads { batch, sequence, key_heads, value_heads, key_dim, value_dim };
            let (tokens, positions) =
                (heads.tokens(), upload(bench, [batch, sequence], documents)?);
            // As after SiLU, keys point in similar directions, so that tokens overwrite each other.
            let mut values = bench.numbers(tokens * heads.qkv_width(), 1.5)?;
            values.iter_mut().for_each(|value| *value += 0.5);
            let (qkv, gates) = (
                &bench.floats(dtype, &values)?,
                &bench.within(dtype, tokens * 2 * value_heads, 3.0)?,
            );
            let rates: Vec<f32> =
                (0..value_heads).map(|head| rate.ln() - head as f32 / 4.0).collect();
            let (a_log, dt_bias) =
                (&bench.floats(dtype, &rates)?, &bench.input(dtype, value_heads)?);
            let inputs =
                DeltaInputs { heads, positions: positions.as_ref(), qkv, gates, a_log, dt_bias };
            let state = &bench.input(F32, batch * heads.out_width() * key_dim)?;
            let out = &bench.output(dtype, tokens * heads.out_width())?;
            for state in [None, Some(state)] {
                bench.launch(DeltaRule { inputs, state, out })?;
            }
            let kernel = DeltaRuleBackward {
                inputs,
                gradient: &bench.input(dtype, out.len())?,
                qkv_gradient: &bench.output(dtype, qkv.len())?,
                gates_gradient: &bench.output(dtype, gates.len())?,
                a_log_gradient: Some(&bench.input(F32, value_heads)?),
                dt_bias_gradient: Some(&bench.input(F32, value_heads)?),
            };
            bench.launch(kernel)
        },
    );
}
