//! Kernels that fill and move elements.

use std::ops::Range;

use bytemuck::Pod;

use super::scratch::Scratch;
use super::view::View;
use super::workers::{TASK, Workers, run};
use crate::kernel::{Axis, Convert, Fill, Rearrange};

pub(super) fn fill(workers: &Workers, &Fill { out, value }: &Fill<'_>) {
    let (len, out) = (out.len(), View::new(out));
    if value.to_bits() == 0 {
        workers.runs(len, 4 * TASK, &|range| out.zero(range));
    } else {
        workers.pieces(len, &|range| out.store(range.start, &Scratch::filled(range.len(), value)));
    }
}

pub(super) fn convert(workers: &Workers, &Convert { input, out }: &Convert<'_>) {
    let (len, input, out) = (out.len(), View::new(input), View::new(out));
    if input.dtype == out.dtype {
        let copy =
            |range: Range<usize>| out.copy_from(range.start, input, range.start, range.len());
        workers.runs(len, 4 * TASK, &copy);
    } else {
        workers.pieces(len, &|range| out.store(range.start, &input.read(range)));
    }
}

pub(super) fn rearrange(workers: &Workers, &Rearrange { input, out, axes }: &Rearrange<'_>) {
    let Some((inner, outer)) = axes.split_last() else { return };
    let (input, out) = (View::new(input), View::new(out));
    let copy = match out.dtype.size() {
        1 => copy_axis::<u8>,
        2 => copy_axis::<u16>,
        _ => copy_axis::<u32>,
    };
    // A strided axis goes in short runs, row after row, so that the rows share their cache lines.
    let size = if inner.input_stride.max(inner.out_stride) > 1 { 32 } else { TASK };
    let rows = outer.iter().fold(1, |rows, axis| axis.len.saturating_mul(rows));
    workers.rows(rows * inner.len.div_ceil(size), size.min(inner.len), &|tasks| {
        for task in tasks {
            let (mut row, columns) = (task % rows, run(task / rows, size, inner.len));
            let mut starts =
                [inner.input_stride, inner.out_stride].map(|stride| columns.start * stride);
            for axis in outer.iter().rev() {
                starts[0] += row % axis.len * axis.input_stride;
                starts[1] += row % axis.len * axis.out_stride;
                row /= axis.len;
            }
            copy([input, out], starts, Axis { len: columns.len(), ..*inner });
        }
    });
}

fn copy_axis<T: Pod>([input, out]: [View<'_>; 2], [from, to]: [usize; 2], axis: Axis) {
    if (axis.input_stride, axis.out_stride) == (1, 1) {
        return out.copy_from(to, input, from, axis.len);
    }
    for index in 0..axis.len {
        let value: T = input.get(from + index * axis.input_stride);
        out.store_bits(to + index * axis.out_stride, &[value]);
    }
}
