//! Kernels that fill and move elements.

use std::ops::Range;

use bytemuck::Pod;

use super::scratch::Scratch;
use super::view::View;
use super::workers::{TASK, Workers};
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
    let len = axes.iter().fold(1, |len, axis| axis.len.saturating_mul(len));
    workers.runs(len, TASK, &|mut range| {
        while !range.is_empty() {
            let (mut row, column) = (range.start / inner.len, range.start % inner.len);
            let mut starts = [column * inner.input_stride, column * inner.out_stride];
            for axis in outer.iter().rev() {
                starts[0] += row % axis.len * axis.input_stride;
                starts[1] += row % axis.len * axis.out_stride;
                row /= axis.len;
            }
            let len = range.len().min(inner.len - column);
            copy([input, out], starts, Axis { len, ..*inner });
            range.start += len;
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
