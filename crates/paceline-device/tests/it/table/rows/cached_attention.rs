//! Attention to a cache: single tokens and runs of them, after short and long pasts.

use paceline_device::DType::{self, BF16, F16, F32};
use paceline_device::kernel::{CachedAttention, Heads};

use super::FLOATS;
use crate::table::Table;

pub(super) fn small(table: &mut Table) {
    for dtype in FLOATS {
        for tokens in [[0, 0], [5, 0], [0, 1], [0, 139], [70, 61], [300, 1], [521, 3]] {
            add(table, dtype, tokens, [6, 2, 6], None);
        }
        for window in [1, 37, 270, usize::MAX] {
            add(table, dtype, [300, 40], [3, 1, 8], Some(window));
        }
        for heads in [[2, 2, 3], [3, 1, 1], [2, 1, 64], [2, 1, 128], [1, 1, 260]] {
            add(table, dtype, [263, 2], heads, None);
            add(table, dtype, [9, 3], heads, None);
        }
    }
    // Many queries, of which the first see nothing of the later splits of the keys.
    add(table, F32, [0, 270], [1, 1, 8], None);
    add(table, F32, [3, 1], [100, 1, 4], None);
}

pub(super) fn large(table: &mut Table) {
    add(table, BF16, [20_000, 1], [32, 8, 128], None);
    add(table, BF16, [1000, 1], [9, 3, 64], None);
    add(table, BF16, [1024, 1024], [32, 8, 64], None);
    add(table, F16, [3001, 203], [4, 4, 80], Some(1024));
    add(table, BF16, [5000, 1], [4, 1, 256], Some(512));
    add(table, F32, [777, 130], [4, 2, 128], None);
}

fn add(
    table: &mut Table,
    dtype: DType,
    [past, sequence]: [usize; 2],
    shape @ [heads, kv_heads, head_dim]: [usize; 3],
    window: Option<usize>,
) {
    let heads = Heads { batch: 1, sequence, heads, kv_heads, head_dim };
    let name = format!("cached attention {past} + {sequence} of {shape:?} x {dtype} {window:?}");
    let scale = 0.75 * heads.usual_scale();
    table.add(name, move |bench| {
        let qkv = &bench.input(dtype, sequence * heads.qkv_width())?;
        let cache = &bench.input(dtype, (past + sequence) * 2 * kv_heads * head_dim)?;
        let out = &bench.output(dtype, sequence * heads.out_width())?;
        bench.launch(CachedAttention { heads, scale, past, window, qkv, cache, out })
    });
}
