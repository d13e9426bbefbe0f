//! The product in tiles of [`ROWS`] rows by `VECTORS` vectors, which stay in registers.
//!
//! A row of tiles broadcasts its few rows of the left operand from the first-level cache, while the
//! right operand streams from the second. Each element is one chain of fused multiply-adds along
//! the depth, whatever the tile and the vector width.

use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};

use pulp::Simd;

use super::{Matrix, Product, Sums, Write};
use crate::cpu::scratch::{LINE, Scratch};
use crate::cpu::transpose::transpose;
use crate::cpu::workers::cut;

/// With two vectors it fills AVX2's sixteen registers, and with four most of AVX-512's.
const ROWS: usize = 6;

/// An operand whose steps along the depth are longer than this is packed, because they would crowd
/// into a few cache sets.
const NEAR: usize = 128;

/// An operand, cut along its own axis into strips of a tile's height or width.
#[derive(Clone, Copy)]
struct Strips<'a> {
    /// The first strip.
    matrix: Matrix<'a>,
    /// Elements from one strip to the next.
    stride: usize,
}

impl<'a> Strips<'a> {
    fn in_place(matrix: Matrix<'a>, width: usize) -> Self {
        Self { matrix, stride: width * matrix.outer_stride }
    }

    /// Copies `[len, depth]` of `matrix` into `[strips, depth, WIDTH]`, padded with zeros.
    fn packed<const WIDTH: usize>(
        simd: impl Simd,
        matrix: Matrix<'_>,
        [len, depth]: [usize; 2],
        room: &'a mut Option<Scratch>,
    ) -> Self {
        // The extra line keeps the strips out of each other's cache sets.
        let stride = (WIDTH * depth).next_multiple_of(LINE) + LINE;
        let out = &mut **room.insert(Scratch::new(len.div_ceil(WIDTH) * stride));
        out[len / WIDTH * stride..].fill(0.0);
        if matrix.outer_stride == 1 {
            run_with(
                simd,
                #[inline(always)]
                || copy_strips::<WIDTH>(matrix, [len, depth], out, stride),
            );
        } else {
            for (run, strip) in cut(0..len, WIDTH).zip(out.chunks_exact_mut(stride)) {
                let values = &matrix.values[run.start * matrix.outer_stride..];
                transpose([run.len(), depth], values, matrix.outer_stride, strip, WIDTH);
            }
        }
        Self { matrix: Matrix::outer(out, WIDTH), stride }
    }
}

/// Like `run_best`, for one instruction set.
#[inline(always)]
fn run_with(simd: impl Simd, body: impl FnOnce()) {
    simd.vectorize(body);
}

#[inline(always)]
fn prefetch<const LEVEL: i32>(address: *const f32) {
    // SAFETY: a prefetch never faults, and every x86-64 has it.
    unsafe { _mm_prefetch::<LEVEL>(address.cast()) };
}

/// Packs a matrix whose own axis is contiguous. It reads a few rows side by side, and asks for the
/// next few meanwhile.
#[inline(always)]
fn copy_strips<const WIDTH: usize>(
    matrix: Matrix<'_>,
    [len, depth]: [usize; 2],
    out: &mut [f32],
    stride: usize,
) {
    const TOGETHER: usize = 8;
    for steps in cut(0..depth, TOGETHER) {
        for (run, strip) in cut(0..len, WIDTH).zip(out.chunks_exact_mut(stride)) {
            let rows = &mut strip.as_chunks_mut::<WIDTH>().0[steps.clone()];
            for (step, row) in steps.clone().zip(rows) {
                let values = &matrix.values[step * matrix.inner_stride + run.start..];
                prefetch::<_MM_HINT_T1>(
                    values.as_ptr().wrapping_add(TOGETHER * matrix.inner_stride),
                );
                match values.first_chunk() {
                    Some(values) if run.len() == WIDTH => *row = *values,
                    _ => copy_start(&values[..run.len()], row),
                }
            }
        }
    }
}

/// Apart, or the compiler would merge the copy of a whole row into this library call.
#[inline(never)]
fn copy_start(values: &[f32], out: &mut [f32]) {
    out[..values.len()].copy_from_slice(values);
}

/// `WIDTH` is the floats in `VECTORS` vectors.
pub(super) fn multiply<S: Simd, const VECTORS: usize, const WIDTH: usize>(
    simd: S,
    product: Product<'_>,
) {
    const { assert!(WIDTH == VECTORS * S::F32_LANES) };
    let Product { left, right, depth, out, write } = product;
    let ([rows, columns], mut left_room, mut right_room) = (out.shape, None, None);
    let left = match left.inner_stride {
        ..=NEAR => Strips::in_place(left, ROWS),
        _ => Strips::packed::<ROWS>(simd, left, [rows, depth], &mut left_room),
    };
    let right = match (right.outer_stride, right.inner_stride, columns % WIDTH) {
        (1, ..=NEAR, 0) => Strips::in_place(right, WIDTH),
        _ => Strips::packed::<WIDTH>(simd, right, [columns, depth], &mut right_room),
    };
    run_with(
        simd,
        #[inline(always)]
        move || {
            for (strip, rows) in cut(0..rows, ROWS).enumerate() {
                let start = out.start.wrapping_add(rows.start * out.stride);
                // SAFETY: these rows are part of `out`, which is not used meanwhile.
                let out = unsafe { Sums::strided(start, [rows.len(), columns], out.stride) };
                Stripe::new(left, strip, rows.len(), depth)
                    .multiply::<S, VECTORS>(simd, right, out, write);
            }
        },
    );
}

/// The left operand's share in one row of tiles.
struct Stripe {
    /// The start of each row, which has an element at each of `depth` steps.
    rows: [*const f32; ROWS],
    step: usize,
    depth: usize,
    /// The next stripe, as [`ROWS`] runs of memory that lie `next_stride` apart.
    next: *const f32,
    next_stride: usize,
}

type Tile<S, const VECTORS: usize> = [[<S as Simd>::f32s; VECTORS]; ROWS];

impl Stripe {
    /// One of fewer than [`ROWS`] rows repeats its last row.
    #[inline(always)]
    fn new(Strips { matrix, stride }: Strips<'_>, strip: usize, len: usize, depth: usize) -> Self {
        let matrix = Matrix { values: &matrix.values[strip * stride..], ..matrix };
        assert!(matrix.holds(len, depth));
        let start = matrix.values.as_ptr();
        Self {
            rows: std::array::from_fn(|row| {
                start.wrapping_add(row.min(len - 1) * matrix.outer_stride)
            }),
            step: matrix.inner_stride,
            depth,
            next: start.wrapping_add(stride),
            next_stride: matrix.outer_stride.max(depth),
        }
    }

    #[inline(always)]
    fn multiply<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        right: Strips<'_>,
        out: Sums<'_>,
        write: Write,
    ) {
        let ([rows, columns], width, step) =
            (out.shape, VECTORS * S::F32_LANES, right.matrix.inner_stride);
        for strip in 0..columns.div_ceil(width) {
            let values =
                &right.matrix.values[strip * right.stride..][..(self.depth - 1) * step + width];
            let (column, start) = (strip * width, out.start.wrapping_add(strip * width));
            for row in 0..ROWS {
                for line in 0..width / LINE {
                    prefetch::<_MM_HINT_T0>(start.wrapping_add(row * out.stride + line * LINE));
                    prefetch::<_MM_HINT_T1>(
                        self.next.wrapping_add(row * self.next_stride + column + line * LINE),
                    );
                }
            }
            // SAFETY: the slice was just cut to that length.
            let tile = unsafe { self.tile::<S, VECTORS>(simd, values, step) };
            // SAFETY: these columns are part of `out`, which is not used meanwhile.
            let part =
                unsafe { Sums::strided(start, [rows, width.min(columns - column)], out.stride) };
            store::<S, VECTORS>(simd, tile, part, write);
        }
    }

    /// # Safety
    /// `right` has `VECTORS` vectors at each of the depth's steps, `right_step` apart.
    #[inline(always)]
    unsafe fn tile<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        right: &[f32],
        right_step: usize,
    ) -> Tile<S, VECTORS> {
        let mut tile = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        let (mut right, mut at) = (right.as_ptr(), 0_usize);
        for _ in 0..self.depth {
            // SAFETY: the caller vouches for it, and a vector is any floats.
            let vectors = unsafe { right.cast::<[S::f32s; VECTORS]>().read_unaligned() };
            for (sums, row) in tile.iter_mut().zip(self.rows) {
                // SAFETY: `new` has checked the row, whose operand outlives the stripe.
                let factor = simd.splat_f32s(unsafe { row.wrapping_add(at).read_unaligned() });
                for (sum, vector) in sums.iter_mut().zip(&vectors) {
                    *sum = simd.mul_add_f32s(factor, *vector, *sum);
                }
            }
            (right, at) = (right.wrapping_add(right_step), at.wrapping_add(self.step));
        }
        tile
    }
}

/// Writes as much of `tile` as `out` has room for.
#[inline(always)]
fn store<S: Simd, const VECTORS: usize>(
    simd: S,
    tile: Tile<S, VECTORS>,
    out: Sums<'_>,
    write: Write,
) {
    let [rows, columns] = out.shape;
    if columns < VECTORS * S::F32_LANES {
        let copy = tile;
        return store_edge(bytemuck::cast_slice(copy.as_flattened()), Sums { ..out }, write);
    }
    for (row, sums) in tile.iter().enumerate() {
        if row >= rows {
            break;
        }
        for (index, &sum) in sums.iter().enumerate() {
            let place =
                out.start.wrapping_add(row * out.stride).cast::<S::f32s>().wrapping_add(index);
            // SAFETY: `out` has this row, and a whole tile's width.
            unsafe {
                place.write_unaligned(match write {
                    Write::Replace => sum,
                    Write::Add => simd.add_f32s(place.read_unaligned(), sum),
                });
            }
        }
    }
}

#[inline(never)]
fn store_edge(tile: &[f32], out: Sums<'_>, write: Write) {
    let [rows, columns] = out.shape;
    for (row, sums) in tile.chunks_exact(tile.len() / ROWS).take(rows).enumerate() {
        // SAFETY: it is one of `out`'s rows.
        let places =
            unsafe { std::slice::from_raw_parts_mut(out.start.add(row * out.stride), columns) };
        match write {
            Write::Replace => places.copy_from_slice(&sums[..columns]),
            Write::Add => places.iter_mut().zip(sums).for_each(|(place, sum)| *place += sum),
        }
    }
}
