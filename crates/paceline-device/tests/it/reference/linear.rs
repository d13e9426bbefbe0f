//! Norms, products and embeddings.

use std::ops::Range;

use paceline_device::Buffer;
use paceline_device::kernel::*;

use super::{abs_max, read, read_or_zeros, round, slope};

fn ranges(rows: Rows) -> impl Iterator<Item = Range<usize>> {
    let starts = (0..rows.tokens).flat_map(move |token| {
        (0..rows.groups).map(move |group| token * rows.stride + group * rows.width)
    });
    starts.map(move |start| start..start + rows.width)
}

fn amax_of(rows: Rows, values: &[f64]) -> Vec<f64> {
    abs_max(&ranges(rows).flatten().map(|index| values[index]).collect::<Vec<_>>())
}

fn normalized(kind: NormKind, epsilon: f32, row: &[f64]) -> impl Iterator<Item = f64> {
    let len = row.len() as f64;
    let mean = if kind == NormKind::Layer { row.iter().sum::<f64>() / len } else { 0.0 };
    let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / len;
    let deviation = (variance + f64::from(epsilon)).sqrt();
    row.iter().map(move |x| (x - mean) / deviation)
}

fn factors(kind: NormKind, weight: &Buffer) -> Vec<f64> {
    let offset = if kind == NormKind::ZeroCenteredRms { 1.0 } else { 0.0 };
    read(weight).iter().map(|weight| weight + offset).collect()
}

pub fn norm_sums(kernel: &NormSums<'_>) -> Vec<f64> {
    let (input, (gradient, weight)) = (read(kernel.input), kernel.backward.unzip());
    let (gradient, weight) =
        (read_or_zeros(gradient, input.len()), read_or_zeros(weight, kernel.rows.width));
    let sums = |row: Range<usize>| {
        let products = row.clone().zip(&weight).map(|(at, w)| input[at] * gradient[at] * w);
        [dot(&input[row.clone()], &input[row]), products.sum()]
    };
    ranges(kernel.rows).flat_map(sums).map(|sum| sum * f64::from(kernel.scale)).collect()
}

pub fn norm(kernel: &Norm<'_>) -> Vec<Vec<f64>> {
    let (mut input, mut out) = (read(kernel.input), read(kernel.out));
    let (weight, bias) =
        (factors(kernel.kind, kernel.weight), read_or_zeros(kernel.bias, kernel.rows.width));
    let mut outputs = Vec::new();
    if let Some((addend, sum)) = kernel.residual {
        let (addend, mut sum) = (read(addend), read(sum));
        for index in ranges(kernel.rows).flatten() {
            input[index] = round(kernel.out.dtype(), input[index] + addend[index]);
            sum[index] = input[index];
        }
        outputs.push(sum);
    }
    for range in ranges(kernel.rows) {
        for (column, x) in
            normalized(kernel.kind, kernel.epsilon, &input[range.clone()]).enumerate()
        {
            out[range.start + column] = x * weight[column] + bias[column];
        }
    }
    let amax = amax_of(kernel.rows, &out);
    outputs.extend([out, amax]);
    outputs
}

pub fn norm_backward(kernel: &NormBackward<'_>) -> Vec<Vec<f64>> {
    let NormBackward { kind, epsilon, rows, .. } = *kernel;
    let ([input, gradient], weight) =
        ([kernel.input, kernel.gradient].map(read), factors(kind, kernel.weight));
    let (addend, mut out) = (read_or_zeros(kernel.addend, input.len()), read(kernel.out));
    let mut weights = read_or_zeros(kernel.weight_gradient, rows.width);
    let mut biases = read_or_zeros(kernel.bias_gradient, rows.width);
    for range in ranges(rows) {
        let (row, gradient) = (&input[range.clone()], &gradient[range.clone()]);
        let mut moved = row.to_vec();
        for (column, x) in normalized(kind, epsilon, row).enumerate() {
            weights[column] += gradient[column] * x;
            biases[column] += gradient[column];
            let own = slope(row[column], |x| {
                moved[column] = x;
                let terms = normalized(kind, epsilon, &moved).zip(&weight).zip(gradient);
                terms.map(|((x, weight), gradient)| x * weight * gradient).sum()
            });
            moved[column] = row[column];
            out[range.start + column] =
                round(kernel.out.dtype(), own) + addend[range.start + column];
        }
    }
    let amax = amax_of(rows, &out);
    let (weights, biases) =
        (kernel.weight_gradient.map(|_| weights), kernel.bias_gradient.map(|_| biases));
    [Some(out), weights, biases, Some(amax)].into_iter().flatten().collect()
}

/// An operand's `outer` rows of `inner` elements.
fn operand_rows(operand: &Operand<'_>, outer: usize, inner: usize) -> Vec<Vec<f64>> {
    let (values, scale) = (read(operand.buffer), operand.scale.map_or(1.0, |scale| read(scale)[0]));
    let at = |row: usize, k: usize| match operand.major {
        Major::Inner => row * operand.stride + k,
        Major::Outer => k * operand.stride + row,
    };
    (0..outer).map(|row| (0..inner).map(|k| values[at(row, k)] * scale).collect()).collect()
}

pub fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

pub fn matmul(kernel: &Matmul<'_>) -> Vec<f64> {
    let ([m, n, k], mut out) = (kernel.shape, read(kernel.out));
    let (bias, addend) = (read_or_zeros(kernel.bias, n), read_or_zeros(kernel.addend, out.len()));
    let rights = operand_rows(&kernel.right, n, k);
    for (row, left) in operand_rows(&kernel.left, m, k).iter().enumerate() {
        for (column, right) in rights.iter().enumerate() {
            let at = row * kernel.out_stride + column;
            out[at] = dot(left, right) + bias[column] + addend[at];
        }
    }
    out
}

pub fn batched_matmul(kernel: &BatchedMatmul<'_>) -> Vec<f64> {
    let ([m, n, k], [left, right]) = (kernel.shape, [kernel.left, kernel.right].map(read));
    let at = |side: usize, [matrix, row, step]: [usize; 3]| match kernel.majors[side] {
        Major::Inner => (matrix * kernel.shape[side] + row) * k + step,
        Major::Outer => (matrix * k + step) * kernel.shape[side] + row,
    };
    let element = |index: usize| -> f64 {
        let (matrix, row, column) = (index / (m * n), index / n % m, index % n);
        (0..k)
            .map(|step| left[at(0, [matrix, row, step])] * right[at(1, [matrix, column, step])])
            .sum()
    };
    (0..kernel.out.len()).map(element).collect()
}

/// For each element of each token whose id is in the table: `(its place, the table's place)`.
fn lookups(
    ids: &[f64],
    [rows, width, first_id]: [usize; 3],
) -> impl Iterator<Item = (usize, usize)> {
    (0..ids.len() * width).filter_map(move |index| {
        let row = ids[index / width] - first_id as f64;
        (0.0..rows as f64).contains(&row).then(|| (index, row as usize * width + index % width))
    })
}

pub fn embedding(kernel: &Embedding<'_>) -> Vec<f64> {
    let (table, mut out) = (read(kernel.table), vec![0.0; kernel.out.len()]);
    for (token, entry) in lookups(&read(kernel.ids), [kernel.rows, kernel.width, kernel.first_id]) {
        out[token] = table[entry];
    }
    out
}

pub fn embedding_backward(kernel: &EmbeddingBackward<'_>) -> Vec<f64> {
    let (gradient, mut out) = (read(kernel.gradient), read(kernel.out));
    for (token, entry) in lookups(&read(kernel.ids), [kernel.rows, kernel.width, kernel.first_id]) {
        out[entry] += gradient[token];
    }
    out
}
