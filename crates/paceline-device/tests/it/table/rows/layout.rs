//! Filling, drawing, converting, rearranging and looking up.

use paceline_device::DType::{self, BF16, F8E4M3, F8E5M2, F16, F32, I32};
use paceline_device::kernel::*;
use paceline_device::random::block;
use paceline_device::{Buffer, Result};

use super::{FLOATS, LENGTHS, LONG, SPECIAL};
use crate::table::{Bench, Table};

const ALL: [DType; 6] = [F32, BF16, F16, F8E4M3, F8E5M2, I32];

pub(super) fn small(table: &mut Table) {
    for len in LENGTHS {
        ALL.into_iter().for_each(|dtype| fill(table, dtype, len, 0.0));
        FLOATS.into_iter().for_each(|dtype| fill(table, dtype, len, -1.2345));
        ALL.into_iter().for_each(|dtype| convert(table, dtype, dtype, len));
    }
    for (from, to) in [(F32, BF16), (F32, F16), (BF16, F32), (BF16, F16), (F16, F32), (F16, BF16)] {
        LENGTHS.into_iter().for_each(|len| convert(table, from, to, len));
        convert_edges(table, from, to);
    }
    for shape in [[0, 4], [4, 0], [1, 1], [7, 5], [33, 1201]] {
        random(table, shape, 0);
        random(table, shape, (1 << 34) - 5);
    }
    for dtype in [F32, BF16, F8E4M3, I32] {
        rearrange(table, dtype, &[[0, 1, 1], [4, 1, 1]]);
        rearrange(table, dtype, &[[5, 2, 3]]);
        rearrange(table, dtype, &[[2, 40_000, 40_003], [40_000, 1, 1]]);
        rearrange(table, dtype, &[[301, 1, 131], [131, 301, 1]]);
        rearrange(table, dtype, &[[272, 1, 144], [144, 272, 1]]);
        rearrange(table, dtype, &[[9, 0, 16], [16, 1, 1]]);
        rearrange(table, dtype, &[[9, 1, 7], [7, 0, 1]]);
        rearrange(table, dtype, &[[300, 160, 136], [128, 1, 1]]);
        rearrange(
            table,
            dtype,
            &[[2, 1, 72], [3, 2, 24], [2, 6, 12], [2, 0, 6], [3, 12, 2], [2, 36, 1]],
        );
    }
    for dtype in FLOATS {
        for shape in [[0, 5, 8], [4, 0, 8], [4, 5, 0], [13, 7, 5], [600, 11, 128]] {
            embedding(table, dtype, shape, 0);
        }
        embedding(table, dtype, [50, 9, 24], 4);
    }
}

pub(super) fn large(table: &mut Table) {
    fill(table, BF16, LONG, 0.5);
    convert(table, F32, BF16, LONG);
    random(table, [1001, 1027], 3);
    rearrange(table, BF16, &[[1027, 1, 2050], [2050, 1027, 1]]);
    rearrange(table, BF16, &[[70_001, 24, 16], [16, 1, 1]]);
    embedding(table, BF16, [8192, 3001, 576], 0);
    embedding(table, BF16, [4099, 3, 2048], 0);
    embedding(table, F16, [70_001, 50_257, 16], 1000);
}

fn fill(table: &mut Table, dtype: DType, len: usize, value: f32) {
    table.add(format!("fill {len} x {dtype} with {value}"), move |bench| {
        let out = &bench.output(dtype, len)?;
        bench.launch(Fill { out, value })
    });
}

/// Elements of any type, none of them NaN.
fn any(bench: &mut Bench, dtype: DType, len: usize) -> Result<Buffer> {
    if dtype.is_float() {
        return bench.input(dtype, len);
    }
    let byte = |index| block(1, index as u64)[0] as u8 & 0xbf;
    bench.bytes(dtype, &(0..len * dtype.size()).map(byte).collect::<Vec<_>>())
}

fn convert(table: &mut Table, from: DType, to: DType, len: usize) {
    table.add(format!("convert {len} x {from} to {to}"), move |bench| {
        let (input, out) = (&any(bench, from, len)?, &bench.output(to, len)?);
        bench.launch(Convert { input, out })
    });
}

/// Every 16-bit number; or ties, overflows and subnormal results.
fn convert_edges(table: &mut Table, from: DType, to: DType) {
    table.add(format!("convert the edges of {from} to {to}"), move |bench| {
        let input = &if from == F32 {
            let ties = (0..4096).map(|step| 1.0 + step as f32 / 4096.0);
            bench.floats(F32, &ties.chain(SPECIAL).collect::<Vec<_>>())?
        } else {
            bench.bytes(from, &(0..=u16::MAX).flat_map(u16::to_ne_bytes).collect::<Vec<_>>())?
        };
        let out = &bench.output(to, input.len())?;
        bench.launch(Convert { input, out })
    });
}

fn random(table: &mut Table, [rows, columns]: [usize; 2], first_index: u64) {
    for distribution in [Distribution::Normal(0.02), Distribution::Uniform(0.3)] {
        let name = format!("random {rows} x {columns} from {first_index}, {distribution:?}");
        table.add(name, move |bench| {
            let (out, key) = (&bench.output(F32, rows * columns)?, 0x0123_4567_89ab_cdef);
            let index_stride = columns as u64 + first_index % 7;
            bench.launch(Random {
                out,
                rows,
                columns,
                key,
                first_index,
                index_stride,
                distribution,
            })
        });
    }
}

/// Each axis is `[len, input stride, output stride]`.
fn rearrange(table: &mut Table, dtype: DType, axes: &'static [[usize; 3]]) {
    table.add(format!("rearrange {dtype} by {axes:?}"), move |bench| {
        let span = |side: usize| {
            1 + axes.iter().map(|axis| axis[0].saturating_sub(1) * axis[side]).sum::<usize>()
        };
        let (input, out) = (&any(bench, dtype, span(1))?, &bench.output(dtype, span(2))?);
        let axis =
            |&[len, input_stride, out_stride]: &[usize; 3]| Axis { len, input_stride, out_stride };
        bench.launch(Rearrange { input, out, axes: &axes.iter().map(axis).collect::<Vec<_>>() })
    });
}

/// A third of the ids are the same one, and some lie outside the table on either side.
fn embedding(table: &mut Table, dtype: DType, [tokens, rows, width]: [usize; 3], first_id: usize) {
    let name = format!("embedding of {tokens} in {rows} x {width} x {dtype} from {first_id}");
    table.add(name, move |bench| {
        let id = |token| match block(2, token as u64) {
            [choice, ..] if choice % 3 == 0 => first_id as i32 + 1,
            [_, id, ..] => (id as usize % (first_id + rows + 2)) as i32 - 1,
        };
        let ids = &bench.integers((0..tokens).map(id))?;
        let (table, out) =
            (&bench.input(dtype, rows * width)?, &bench.output(dtype, tokens * width)?);
        bench.launch(Embedding { table, ids, out, rows, width, first_id })?;
        let (gradient, out) =
            (&bench.input(dtype, tokens * width)?, &bench.input(F32, rows * width)?);
        bench.launch(EmbeddingBackward { gradient, ids, out, rows, width, first_id })
    });
}
