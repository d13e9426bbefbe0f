//! Attention with every kind of visibility, and rotary positions.
//!
//! cuDNN takes about a second to plan each new 16-bit shape whose heads are a multiple of 8, so
//! such rows are few.

use paceline_device::DType::{self, BF16, F16, F32};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Result};

use super::{FLOATS, positions};
use crate::table::{Bench, Table};

#[derive(Clone, Copy, Debug)]
enum Extra {
    Causal,
    Window(usize),
    /// Their lengths, repeated through the batch. Each sequence also starts a new one.
    Packed(&'static [usize]),
    /// A bias for all sequences, or for each; it hides some keys, and all from some queries.
    Bias {
        shared: bool,
    },
    Dropout,
    /// With norms of the queries and keys. Those that are zero-centred leave the keys' weight frozen.
    Normed(NormKind),
    /// By the positions within documents, if there are any.
    Rotated,
    /// Only so many elements of each head.
    PartlyRotated(usize),
    /// With half of the usual scale.
    Scaled,
    /// With the amax of both passes.
    Measured,
}
use Extra::{
    Bias, Causal, Dropout, Measured, Normed, Packed, PartlyRotated, Rotated, Scaled, Window,
};
use NormKind::{Rms, ZeroCenteredRms};

/// From `[batch, sequence, heads, kv_heads, head_dim]`.
fn heads([batch, sequence, heads, kv_heads, head_dim]: [usize; 5]) -> Heads {
    Heads { batch, sequence, heads, kv_heads, head_dim }
}

pub(super) fn small(table: &mut Table) {
    const DOCUMENTS: Extra = Packed(&[1, 70, 3, 30]);
    const UNEVEN: Extra = Packed(&[1, 1, 290, 3, 1, 88, 135, 2, 200, 1, 1, 1, 40]);
    /// Borders on the edges of tiles, and one token to either side.
    const AT_EDGES: Extra = Packed(&[64, 63, 2, 127, 128, 128, 1, 190, 1, 1, 63]);
    let options: [&[Extra]; 14] = [
        &[Causal, Scaled, PartlyRotated(4)],
        &[],
        &[Causal],
        &[Causal, Window(1)],
        &[Causal, Window(37)],
        &[Causal, Window(usize::MAX)],
        &[Causal, DOCUMENTS],
        &[Bias { shared: true }],
        &[Causal, Bias { shared: false }],
        &[Dropout],
        &[Causal, Dropout],
        &[Rotated],
        &[Causal, Measured],
        &[Causal, Window(20), DOCUMENTS, Bias { shared: false }, Dropout, Rotated, Measured],
    ];
    for dtype in FLOATS {
        options.into_iter().for_each(|extras| attention(table, dtype, [2, 139, 4, 2, 6], extras));
        for shape in
            [[0, 5, 2, 1, 6], [2, 0, 2, 1, 6], [3, 1, 2, 2, 3], [1, 9, 3, 1, 1], [1, 33, 1, 1, 260]]
        {
            attention(table, dtype, shape, &[Causal]);
        }
        // The few sums of a smaller head could all happen to be near zero.
        attention(table, dtype, [2, 39, 4, 2, 60], &[Causal, Normed(Rms)]);
        attention(
            table,
            dtype,
            [2, 39, 4, 2, 60],
            &[Causal, DOCUMENTS, Normed(ZeroCenteredRms), Rotated, Measured],
        );
        attention(table, dtype, [1, 128, 2, 2, 64], &[Causal, Dropout]);
        for shape in [[0, 4, 2, 1, 8], [2, 0, 2, 1, 8], [2, 7, 3, 1, 6], [2, 90, 3, 1, 64]] {
            rope(table, dtype, shape);
        }
    }
    attention(table, F32, [1, 300, 2, 1, 16], &[Causal, Window(200)]);
    attention(table, BF16, [2, 203, 2, 1, 64], &[Causal]);
    attention(table, BF16, [2, 128, 2, 1, 64], &[Causal, DOCUMENTS, Rotated]);
    // Whole tiles, which Hopper has its own kernels for.
    for head_dim in [64, 128] {
        for extras in [&[Causal][..], &[Causal, Rotated, Measured], &[Causal, AT_EDGES]] {
            attention(table, BF16, [2, 384, 2, 2, head_dim], extras);
        }
        attention(table, BF16, [2, 384, 2, 1, head_dim], &[Causal, UNEVEN, Rotated, Measured]);
        attention(table, BF16, [2, 256, 1, 1, head_dim], &[Causal, Normed(Rms), Rotated]);
        attention(
            table,
            BF16,
            [3, 131, 2, 1, head_dim],
            &[Causal, UNEVEN, Normed(Rms), Rotated, Measured],
        );
        attention(
            table,
            BF16,
            [2, 250, 2, 2, head_dim],
            &[Causal, Normed(ZeroCenteredRms), Rotated],
        );
    }
    // Sequences that end in the first and in the second tile of a block's keys, or at that tile's edge.
    for (head_dim, sequence) in [(64, 131), (128, 321), (64, 192), (128, 250), (128, 1)] {
        attention(table, BF16, [3, sequence, 2, 1, head_dim], &[Causal, Rotated, Measured]);
        attention(table, BF16, [3, sequence, 1, 1, head_dim], &[Causal, UNEVEN, Rotated, Measured]);
    }
    // Hopper cannot divide eleven query heads among teams, so a block finishes them all.
    attention(table, BF16, [1, 131, 11, 1, 128], &[Causal, Rotated, Measured]);
    attention(table, BF16, [1, 250, 11, 1, 64], &[Causal, UNEVEN, Normed(Rms), Rotated]);
    attention(table, BF16, [2, 301, 1, 1, 64], &[Causal, Window(70), Rotated]);
    attention(table, BF16, [2, 128, 2, 1, 64], &[Causal, Rotated]);
    attention(table, BF16, [1, 256, 3, 1, 64], &[Causal, Packed(&[1]), Rotated]);
    attention(table, BF16, [2, 384, 1, 1, 64], &[Causal, Window(70), UNEVEN, Rotated]);
    attention(table, BF16, [1, 384, 1, 1, 128], &[Causal, Window(129), Rotated]);
    attention(table, BF16, [2, 128, 2, 1, 128], &[Causal, DOCUMENTS, PartlyRotated(96), Scaled]);
    // cuDNN is not given the documents of one token.
    attention(
        table,
        F16,
        [2, 139, 4, 2, 48],
        &[Causal, Scaled, Packed(&[1, 1, 60, 1, 2, 73, 1, 1, 1])],
    );
}

pub(super) fn large(table: &mut Table) {
    const DOCUMENTS: Extra = Packed(&[300, 1, 17, 1024, 128, 2, 513]);
    attention(table, BF16, [2, 1024, 9, 3, 64], &[Causal, Rotated, Measured]);
    attention(table, BF16, [1, 1024, 8, 2, 128], &[Causal, Rotated, Measured]);
    attention(table, BF16, [3, 1000, 8, 2, 128], &[Causal, Rotated, Measured]);
    attention(table, BF16, [3, 899, 4, 2, 64], &[Causal, Window(300), DOCUMENTS, Rotated]);
    attention(
        table,
        BF16,
        [4, 1024, 16, 8, 128],
        &[Causal, DOCUMENTS, Normed(Rms), Rotated, Measured],
    );
    attention(table, BF16, [3, 1000, 8, 2, 64], &[Causal, Normed(Rms), Rotated]);
    // Enough blocks that Hopper's teams take all their query heads, in several waves.
    attention(table, BF16, [5, 899, 21, 7, 128], &[Causal, Normed(Rms), Rotated, Measured]);
    attention(table, BF16, [5, 1024, 28, 7, 64], &[Causal, Rotated]);
    attention(table, BF16, [3, 203, 4, 4, 128], &[]);
    attention(table, F16, [2, 1024, 4, 4, 64], &[Causal]);
    attention(table, BF16, [2, 1024, 4, 1, 64], &[Causal, Window(300)]);
    attention(table, BF16, [3, 1024, 4, 2, 128], &[Causal, DOCUMENTS]);
    attention(table, BF16, [3, 1024, 9, 3, 64], &[Causal, DOCUMENTS, Rotated, Measured]);
    attention(table, BF16, [3, 1024, 2, 2, 128], &[Causal, Window(300), DOCUMENTS, Rotated]);
    attention(table, BF16, [3, 1000, 4, 2, 96], &[Causal, DOCUMENTS, Rotated]);
    attention(table, F16, [3, 203, 4, 4, 64], &[Causal, Window(50), DOCUMENTS]);
    attention(table, BF16, [2, 1024, 3, 3, 64], &[Causal, Dropout]);
    attention(table, F16, [2, 203, 4, 2, 128], &[Bias { shared: false }]);
    attention(table, F32, [1, 1024, 4, 2, 128], &[Causal]);
    attention(table, BF16, [2, 1024, 4, 1, 256], &[Causal, Window(512), Rotated, Scaled]);
    attention(table, BF16, [2, 1024, 8, 2, 256], &[Causal, DOCUMENTS, PartlyRotated(64)]);
    attention(table, BF16, [2, 1024, 4, 1, 256], &[Causal, Window(512), DOCUMENTS]);
    rope(table, BF16, [2, 1024, 9, 3, 64]);
    rope(table, BF16, [1, 203, 32, 8, 128]);
    rope(table, F16, [3, 203, 4, 4, 80]);
}

fn bias(bench: &mut Bench, rows: usize, sequence: usize) -> Result<Buffer> {
    let mut values = bench.numbers(rows * sequence, 2.0)?;
    for (query, row) in values.chunks_mut(sequence).enumerate() {
        row.iter_mut().filter(|value| **value < -1.0).for_each(|value| *value = f32::NEG_INFINITY);
        match query % 7 {
            3 => row.fill(f32::NEG_INFINITY),
            5 => row[..sequence * 2 / 3].fill(f32::NEG_INFINITY),
            _ => {}
        }
    }
    bench.floats(F32, &values)
}

fn attention(table: &mut Table, dtype: DType, shape: [usize; 5], extras: &'static [Extra]) {
    table.add(format!("attention {shape:?} x {dtype} {extras:?}"), move |bench| {
        let heads = heads(shape);
        let (tokens, sequence) = (heads.tokens(), heads.sequence);
        let (mut visibility, mut dropout, mut kind) = (Visibility::default(), None, None);
        let (mut packing, mut biases, mut angles, mut amax) = (None, None, None, None);
        let (mut scale, mut width) = (heads.usual_scale(), heads.head_dim);
        for &extra in extras {
            match extra {
                Causal => visibility.causal = true,
                Window(keys) => visibility.window = Some(keys),
                Packed(lengths) => {
                    let positions = positions([heads.batch, sequence], lengths);
                    let lengths = Documents::lengths_of(&positions);
                    packing = Some((bench.integers(positions)?, lengths));
                }
                Bias { shared } => {
                    biases = Some(bias(bench, if shared { sequence } else { tokens }, sequence)?)
                }
                Dropout => {
                    let mask = Mask { key: 11, first_index: (1 << 34) - 1001, probability: 0.2 };
                    let sample_stride = (2 * heads.heads * sequence * sequence) as u64;
                    dropout = Some(WeightDropout { mask, sample_stride });
                }
                Normed(norms) => kind = Some(norms),
                Rotated => angles = Some(bench.within(F32, sequence * heads.head_dim, 1.0)?),
                PartlyRotated(part) => {
                    (width, angles) = (part, Some(bench.within(F32, sequence * part, 1.0)?));
                }
                Scaled => scale /= 2.0,
                Measured => amax = Some(bench.scalar()?),
            }
        }
        visibility.bias = biases.as_ref();
        visibility.documents =
            packing.as_ref().map(|(positions, lengths)| Documents { positions, lengths });

        let qkv = &bench.input(dtype, tokens * heads.qkv_width())?;
        let out = &bench.output(dtype, tokens * heads.out_width())?;
        let log_sum_exp = &bench.output(F32, tokens * heads.heads)?;
        let positions = visibility.documents.map(|documents| documents.positions);
        let rotation = angles.as_ref().map(|table| Rotation { table, width, positions });
        let amax = amax.as_ref();
        let input = bench.input_if(kind.is_some(), dtype, qkv.len())?;
        let mut of_norm = |is_wanted, dtype| bench.input_if(is_wanted, dtype, heads.head_dim);
        let weights = of_norm(kind.is_some(), dtype)?.zip(of_norm(kind.is_some(), dtype)?);
        let norm_gradients = [of_norm(kind.is_some(), F32)?, of_norm(kind == Some(Rms), F32)?];
        let norms =
            kind.zip(input.as_ref()).zip(weights.as_ref()).map(|((kind, input), weights)| {
                HeadNorms { kind, epsilon: 0.1, input, weights: [&weights.0, &weights.1] }
            });
        let forward = Attention {
            heads,
            scale,
            visibility,
            dropout,
            norms,
            rotation,
            qkv,
            out,
            log_sum_exp,
            amax,
        };
        let unrotated = bench.copy(qkv)?;
        bench.launch(forward)?;
        same_apart(bench, forward, &unrotated)?;
        amax.map_or(Ok(()), |amax| bench.is_amax(amax, out))?;

        let (gradient, out) = (&bench.input(dtype, out.len())?, &bench.output(dtype, qkv.len())?);
        let amax = amax.map(|_| bench.scalar()).transpose()?;
        let norm_gradients = norm_gradients.each_ref().map(Option::as_ref);
        bench.launch(AttentionBackward {
            forward,
            gradient,
            out,
            norm_gradients,
            amax: amax.as_ref(),
        })?;
        amax.map_or(Ok(()), |amax| bench.is_amax(&amax, out))
    });
}

/// Demands the bits that `joined` has left of a rotation and attention on their own. Norms may sum
/// in another order, so after those only attention is taken apart.
fn same_apart(bench: &mut Bench, joined: Attention<'_>, qkv: &Buffer) -> Result<()> {
    let Some(rope) = joined.rope() else { return Ok(()) };
    let out = &bench.output(qkv.dtype(), joined.out.len())?;
    let log_sum_exp = &bench.output(F32, joined.log_sum_exp.len())?;
    let qkv = match joined.norms {
        Some(_) => joined.qkv,
        None => bench.prepare(Rope { qkv, ..rope }).map(|()| qkv)?,
    };
    bench.prepare(Attention { qkv, out, log_sum_exp, ..joined.alone() })?;
    [(qkv, joined.qkv), (out, joined.out), (log_sum_exp, joined.log_sum_exp)]
        .into_iter()
        .try_for_each(|(apart, joined)| bench.same("rotating apart", apart, joined))
}

fn rope(table: &mut Table, dtype: DType, shape: [usize; 5]) {
    table.add(format!("rope {shape:?} x {dtype}"), move |bench| {
        let heads = heads(shape);
        let width = heads.head_dim;
        let table = &bench.within(F32, (heads.sequence + 1) * width, 1.0)?;
        // Some lie outside the table, on either side.
        let position = |token: usize| (token * 5 % (heads.sequence + 6)) as i32 - 2;
        let positions = &bench.integers((0..heads.tokens()).map(position))?;
        for (positions, inverse) in [(None, false), (None, true), (Some(positions), false)] {
            let qkv = &bench.input(dtype, heads.tokens() * heads.qkv_width())?;
            bench.launch(Rope { heads, qkv, table, width, positions, inverse })?;
        }
        Ok(())
    });
}
