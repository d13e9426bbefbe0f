//! Rotary positions.

use super::math::vectorized;
use super::view::View;
use super::workers::Workers;
use crate::kernel::{Heads, Rope};

pub(super) fn rope(workers: &Workers, kernel: &Rope<'_>) {
    let Heads { sequence, heads, kv_heads, head_dim, .. } = kernel.heads;
    let (qkv, table) = (View::new(kernel.qkv), View::new(kernel.table));
    let (stride, rotated) = (kernel.heads.qkv_width(), (heads + kv_heads) * head_dim);
    let (width, sign) = (kernel.width, if kernel.inverse { -1.0 } else { 1.0 });
    workers.rows(kernel.heads.tokens(), rotated, &|tokens| {
        for token in tokens {
            let position = kernel.positions.map_or(token % sequence, |positions| {
                (View::new(positions).get::<i32>(token).max(0) as usize).min(kernel.rows() - 1)
            });
            let angles = table.read(position * width..(position + 1) * width);
            let values = &mut *qkv.read(token * stride..token * stride + rotated);
            let (cosines, sines) = angles.split_at(width / 2);
            vectorized!(for head in values.chunks_exact_mut(head_dim) {
                let (xs, ys) = head[..width].split_at_mut(width / 2);
                rotate(xs, ys, cosines, sines, sign);
            });
            qkv.store(token * stride, values);
        }
    });
}

#[inline(always)]
fn rotate(xs: &mut [f32], ys: &mut [f32], cosines: &[f32], sines: &[f32], sign: f32) {
    for ((x, y), (&cos, &sin)) in xs.iter_mut().zip(ys).zip(cosines.iter().zip(sines)) {
        let sin = sin * sign;
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}
