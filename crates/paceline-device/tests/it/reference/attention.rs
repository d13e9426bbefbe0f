//! Attention a whole row of weights at a time, and rotary positions.

use paceline_device::kernel::*;

use super::linear::dot;
use super::{kept, read, round, with_amax};

pub fn rope(kernel: &Rope<'_>) -> Vec<f64> {
    rotated(kernel, read(kernel.qkv))
}

fn rotated(kernel: &Rope<'_>, mut qkv: Vec<f64>) -> Vec<f64> {
    let Heads { sequence, heads, kv_heads, head_dim, .. } = kernel.heads;
    let (table, positions) = (read(kernel.table), kernel.positions.map(read));
    let half = kernel.width / 2;
    for (token, row) in qkv.chunks_mut(kernel.heads.qkv_width()).enumerate() {
        let position = positions.as_ref().map_or(token % sequence, |all| all[token] as usize);
        let angles = &table[position.min(table.len() / (2 * half) - 1) * 2 * half..];
        for head in row.chunks_mut(head_dim).take(heads + kv_heads) {
            for pair in 0..half {
                let (cos, sin) =
                    (angles[pair], angles[half + pair] * if kernel.inverse { -1.0 } else { 1.0 });
                let (x, y) = (head[pair], head[half + pair]);
                (head[pair], head[half + pair]) = (x * cos - y * sin, y * cos + x * sin);
            }
        }
    }
    qkv
}

/// A key that a query sees.
struct Seen {
    /// Where the key and its value start in `qkv`.
    key: usize,
    value: usize,
    /// Before dropout.
    weight: f64,
    dropout: f64,
}

/// Calls `visit` with the start of each query in `qkv` and in `out`, and with the keys that it sees.
fn each_query(kernel: &Attention<'_>, qkv: &[f64], mut visit: impl FnMut(usize, usize, &[Seen])) {
    let Heads { sequence, heads, kv_heads, head_dim, .. } = kernel.heads;
    let Visibility { causal, window, documents, bias } = kernel.visibility;
    let (positions, bias) = (documents.map(|documents| read(documents.positions)), bias.map(read));
    let start = |token: usize, slot: usize| token * kernel.heads.qkv_width() + slot * head_dim;
    for index in 0..kernel.heads.tokens() * heads {
        let (token, head) = (index / heads, index % heads);
        let (sample, q, query) = (token / sequence, token % sequence, start(token, head));
        let mut seen = Vec::new();
        for k in 0..if causal { q + 1 } else { sequence } {
            let bias = bias.as_ref().map_or(0.0, |bias| bias[(token * sequence + k) % bias.len()]);
            if bias == f64::NEG_INFINITY
                || window.is_some_and(|window| q - k >= window)
                || positions.as_ref().is_some_and(|positions| (q - k) as f64 > positions[token])
            {
                continue;
            }
            let key = start(sample * sequence + k, heads + head * kv_heads / heads);
            let score = dot(&qkv[query..][..head_dim], &qkv[key..]) * f64::from(kernel.scale);
            let dropout = kernel.dropout.map_or(1.0, |WeightDropout { mask, sample_stride }| {
                kept(
                    mask,
                    sample as u64 * sample_stride + ((head * sequence + q) * sequence + k) as u64,
                )
            });
            seen.push(Seen {
                key,
                value: key + kv_heads * head_dim,
                weight: (score + bias).exp(),
                dropout,
            });
        }
        let total: f64 = seen.iter().map(|seen| seen.weight).sum();
        seen.iter_mut().for_each(|seen| seen.weight /= total);
        visit(query, index * head_dim, &seen);
    }
}

/// Calls `visit` with 0 for a query or 1 for a key, the start of each such head, and its root mean square.
fn each_head(heads: Heads, norms: HeadNorms<'_>, mut visit: impl FnMut(usize, usize, f64)) {
    let (input, slots) = (read(norms.input), heads.heads + 2 * heads.kv_heads);
    for (index, x) in input.chunks(heads.head_dim).enumerate() {
        if index % slots < heads.heads + heads.kv_heads {
            let deviation = (dot(x, x) / x.len() as f64 + f64::from(norms.epsilon)).sqrt();
            visit(usize::from(index % slots >= heads.heads), index * x.len(), deviation);
        }
    }
}

fn factors(norms: HeadNorms<'_>) -> [Vec<f64>; 2] {
    let offset = f64::from(norms.kind.weight_offset());
    norms.weights.map(|weight| read(weight).iter().map(|it| it + offset).collect())
}

fn normalized(heads: Heads, norms: HeadNorms<'_>) -> Vec<f64> {
    let (mut qkv, factors) = (read(norms.input), factors(norms));
    each_head(heads, norms, |part, start, deviation| {
        qkv[start..]
            .iter_mut()
            .zip(&factors[part])
            .for_each(|(x, factor)| *x *= factor / deviation);
    });
    qkv
}

/// Takes the gradient `out` back through the norms by their Jacobians, and returns their weights'.
fn through_norms(kernel: &AttentionBackward<'_>, out: &mut [f64]) -> Vec<Vec<f64>> {
    let (Some(norms), heads) = (kernel.forward.norms, kernel.forward.heads) else {
        return Vec::new();
    };
    let (input, factors, width) = (read(norms.input), factors(norms), heads.head_dim);
    let mut sums = kernel.norm_gradients.map(|it| it.map(read));
    each_head(heads, norms, |part, start, deviation| {
        let (x, gradient) = (&input[start..][..width], &mut out[start..][..width]);
        let along: f64 = (0..width).map(|i| gradient[i] * factors[part][i] * x[i]).sum();
        for i in 0..width {
            sums[part].iter_mut().for_each(|sums| sums[i] += gradient[i] * x[i] / deviation);
            gradient[i] = gradient[i] * factors[part][i] / deviation
                - along * x[i] / (width as f64 * deviation.powi(3));
        }
    });
    sums.into_iter().flatten().collect()
}

pub fn forward(kernel: &Attention<'_>) -> Vec<Vec<f64>> {
    let rounded = |all: Vec<f64>| all.into_iter().map(|x| round(kernel.qkv.dtype(), x)).collect();
    let mut qkv =
        kernel.norms.map_or_else(|| read(kernel.qkv), |it| rounded(normalized(kernel.heads, it)));
    if let Some(turn) = kernel.rope() {
        qkv = rounded(rotated(&turn, qkv));
    }
    let mut out = vec![0.0; kernel.out.len()];
    each_query(kernel, &qkv, |_, at, seen| {
        for seen in seen {
            for element in 0..kernel.heads.head_dim {
                out[at + element] += seen.weight * seen.dropout * qkv[seen.value + element];
            }
        }
    });
    let is_written = kernel.norms.is_some() || kernel.rotation.is_some();
    let before = is_written.then_some(qkv).into_iter().chain([read(kernel.log_sum_exp)]);
    before.chain(with_amax(out)).collect()
}

/// By the softmax's Jacobian, without the forward's outputs.
pub fn backward(kernel: &AttentionBackward<'_>) -> Vec<Vec<f64>> {
    let (qkv, gradient) = (read(kernel.forward.qkv), read(kernel.gradient));
    let (head_dim, mut out) = (kernel.forward.heads.head_dim, vec![0.0; qkv.len()]);
    each_query(&kernel.forward, &qkv, |query, at, seen| {
        let gradient = &gradient[at..][..head_dim];
        let of_weight = |seen: &Seen| seen.dropout * dot(gradient, &qkv[seen.value..]);
        let mean: f64 = seen.iter().map(|seen| seen.weight * of_weight(seen)).sum();
        for seen in seen {
            let of_product =
                seen.weight * (of_weight(seen) - mean) * f64::from(kernel.forward.scale);
            for element in 0..head_dim {
                out[query + element] += of_product * qkv[seen.key + element];
                out[seen.key + element] += of_product * qkv[query + element];
                out[seen.value + element] += seen.weight * seen.dropout * gradient[element];
            }
        }
    });
    if let Some(turn) = kernel.forward.rope() {
        out = rotated(&Rope { inverse: true, ..turn }, out);
    }
    [through_norms(kernel, &mut out), with_amax(out)].concat()
}
