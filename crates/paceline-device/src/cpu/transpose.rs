//! Transposes tiles of `f32`.

use std::ops::Range;

use super::scratch::Scratch;

/// The transpose of `values`, whose rows have `width` elements.
pub(super) fn transposed(values: &[f32], width: usize) -> Scratch {
    let (mut out, rows) = (Scratch::new(values.len()), values.len() / width);
    transpose([rows, width], values, width, &mut out, rows);
    out
}

/// Writes the transpose of `[rows, columns]` of `values` into `out`. The strides are their rows'.
pub(super) fn transpose(
    [rows, columns]: [usize; 2],
    values: &[f32],
    stride: usize,
    out: &mut [f32],
    out_stride: usize,
) {
    let [rows_done, columns_done] = match pulp::Arch::new() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: both instruction sets include AVX.
        pulp::Arch::V3(_) | pulp::Arch::V4(_) => unsafe {
            avx::transpose([rows, columns], values, stride, out, out_stride)
        },
        _ => [0, 0],
    };
    let mut one_by_one = |rows: Range<usize>, columns: Range<usize>| {
        for row in rows {
            for column in columns.clone() {
                out[column * out_stride + row] = values[row * stride + column];
            }
        }
    };
    one_by_one(0..rows_done, columns_done..columns);
    one_by_one(rows_done..rows, 0..columns);
}

#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::{
        __m256, _mm256_permute2f128_ps, _mm256_unpackhi_ps, _mm256_unpacklo_ps,
    };

    /// Transposes the whole squares of 8 by 8, and returns the shape that they cover.
    #[target_feature(enable = "avx")]
    pub fn transpose(
        shape: [usize; 2],
        values: &[f32],
        stride: usize,
        out: &mut [f32],
        out_stride: usize,
    ) -> [usize; 2] {
        let [rows, columns] = shape.map(|len| len / 8 * 8);
        for column in (0..columns).step_by(8) {
            for row in (0..rows).step_by(8) {
                let mut square = [bytemuck::cast([0.0_f32; 8]); 8];
                for (index, vector) in square.iter_mut().enumerate() {
                    let eight = &values[(row + index) * stride + column..][..8];
                    *vector = bytemuck::pod_read_unaligned(bytemuck::cast_slice(eight));
                }
                for (index, vector) in flip(square).into_iter().enumerate() {
                    let eight: [f32; 8] = bytemuck::cast(vector);
                    out[(column + index) * out_stride + row..][..8].copy_from_slice(&eight);
                }
            }
        }
        [rows, columns]
    }

    #[inline]
    #[target_feature(enable = "avx")]
    fn flip(square: [__m256; 8]) -> [__m256; 8] {
        // Two rounds of interleaving transpose the four quarters; then two of those change places.
        let weave = |x, y| [_mm256_unpacklo_ps(x, y), _mm256_unpackhi_ps(x, y)];
        let round = |[a, b, c, d, e, f, g, h]: [__m256; 8]| {
            bytemuck::cast([weave(a, c), weave(b, d), weave(e, g), weave(f, h)])
        };
        let [a, b, c, d, e, f, g, h]: [__m256; 8] = round(round(square));
        let low = |x, y| _mm256_permute2f128_ps::<0x20>(x, y);
        let high = |x, y| _mm256_permute2f128_ps::<0x31>(x, y);
        [low(a, e), low(b, f), low(c, g), low(d, h), high(a, e), high(b, f), high(c, g), high(d, h)]
    }
}
