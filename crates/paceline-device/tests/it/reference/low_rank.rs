//! LoRA's thin products.

use paceline_device::kernel::*;

use super::{linear, read, read_or_zeros, round, training};

/// For each element of the factor: its place, and its columns in the wide and in the low matrix.
fn elements(factor: &Factor<'_>) -> Vec<[usize; 3]> {
    let sections = factor.sections.iter().enumerate();
    let columns: Vec<_> =
        sections.flat_map(|(index, all)| all.clone().map(move |column| (index, column))).collect();
    let element = |place: usize| {
        let (row, thin) = match factor.transposed {
            true => (place % columns.len(), place / columns.len()),
            false => (place / factor.rank, place % factor.rank),
        };
        let (section, column) = columns[row];
        [place, column, section * factor.rank + thin]
    };
    (0..factor.buffer.len()).map(element).collect()
}

fn term(term: &LowRankTerm<'_>, [tokens, width]: [usize; 2]) -> Vec<f64> {
    let (low, factor) = (read(term.low), read(term.factor.buffer));
    let mut out = vec![0.0; tokens * width];
    for [place, column, thin] in elements(&term.factor) {
        for token in 0..tokens {
            out[token * width + column] += low[token * low.len() / tokens + thin] * factor[place];
        }
    }
    out
}

pub fn adapted(AdaptedMatmul { product, term: low_rank }: &AdaptedMatmul<'_>) -> Vec<f64> {
    let ([tokens, width, _], dtype) = (product.shape, product.out.dtype());
    let sums = linear::matmul(&Matmul { addend: None, ..*product });
    let (term, residual) =
        (term(low_rank, [tokens, width]), read_or_zeros(product.addend, sums.len()));
    (0..sums.len())
        .map(|at| round(dtype, sums[at] + round(dtype, term[at])) + residual[at])
        .collect()
}

pub fn matmul(kernel: &LowRankMatmul<'_>) -> Vec<Vec<f64>> {
    let LowRankMatmul { shape: [tokens, width], ref factor, low_stride, .. } = *kernel;
    let (input, values) = (read(kernel.input), read(factor.buffer));
    let out = kernel.out.map(|out| {
        let mut out = read(out);
        for token in 0..tokens {
            let row = &mut out[token * low_stride..][..factor.sections.len() * factor.rank];
            row.fill(0.0);
            for [place, column, thin] in elements(factor) {
                row[thin] += input[token * width + column] * values[place];
            }
        }
        out
    });
    let gradient = kernel.gradient.map(|FactorGradient { low, out, accumulate }| {
        let (low, earlier) = (read(low), read(out));
        let sum = |[place, column, thin]: [usize; 3]| {
            let term = |token| input[token * width + column] * low[token * low_stride + thin];
            (0..tokens).map(term).sum::<f64>() + if accumulate { earlier[place] } else { 0.0 }
        };
        elements(factor).into_iter().map(sum).collect()
    });
    out.into_iter()
        .chain(gradient)
        .chain(kernel.quantize.iter().flat_map(training::quantize))
        .collect()
}
