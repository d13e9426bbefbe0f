//! Conversion to and from blocks.

use paceline_device::DType::{self, BF16, F32, I32};
use paceline_device::blocks::BlockFormat::{self, Fp8, Nf4};
use paceline_device::kernel::{DequantizeBlocks, QuantizeBlocks};

use super::FLOATS;
use crate::table::Table;

pub(super) fn small(table: &mut Table) {
    for format in [Nf4, Fp8] {
        for dtype in FLOATS {
            add(table, format, dtype, [135, 256], 0);
        }
        for (shape, first_column) in [([0, 64], 0), ([3, 5], 0), ([7, 200], 0), ([9, 128], 37)] {
            add(table, format, BF16, shape, first_column);
        }
    }
}

pub(super) fn large(table: &mut Table) {
    [Nf4, Fp8].into_iter().for_each(|format| add(table, format, BF16, [1031, 4096], 0));
}

fn add(
    table: &mut Table,
    format: BlockFormat,
    dtype: DType,
    shape: [usize; 2],
    first_column: usize,
) {
    let name = format!("blocks of {format:?}, {shape:?} to {dtype} from {first_column}");
    table.add(name, move |bench| {
        let [rows, columns] = shape;
        let mut values = bench.numbers(rows * columns, 0.1)?;
        if rows > 3 {
            values[..64].fill(0.0);
            (values[columns + 3], values[2 * columns + 70]) = (f32::NAN, f32::INFINITY);
            values[3 * columns + 9] = -40.0;
        }
        let input = &bench.floats(F32, &values)?;
        let words = &bench.output(I32, rows * format.row_words(columns))?;
        bench.launch(QuantizeBlocks { input, shape, format, out: words })?;
        let shape = [rows, columns - first_column];
        let out = &bench.output(dtype, rows * shape[1])?;
        bench.launch(DequantizeBlocks { input: words, shape, first_column, format, out })
    });
}
