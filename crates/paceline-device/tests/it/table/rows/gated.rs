//! The products that are joined with SwiGLU.

use std::ops::Range;

use paceline_device::DType::{self, BF16, F8E4M3, F8E5M2};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Result};

use super::FLOATS;
use crate::table::{Bench, Placement, Table};

pub(super) const GATINGS: [Gating; 2] = [Gating::GeluTanh, Gating::Silu];

/// A term's rank, and its sections in units of the activation's width. Backward has just one.
#[derive(Clone, Copy)]
struct Adapter {
    rank: usize,
    halves: &'static [[usize; 2]],
}

/// A pair each for the gates and the ups, one for both, and one for either alone.
const ADAPTERS: [Adapter; 5] = [
    Adapter { rank: 16, halves: &[[0, 1], [1, 2]] },
    Adapter { rank: 72, halves: &[[0, 1], [1, 2]] },
    Adapter { rank: 8, halves: &[[0, 2]] },
    Adapter { rank: 24, halves: &[[0, 1]] },
    Adapter { rank: 64, halves: &[[1, 2]] },
];

fn described(adapter: Option<Adapter>) -> String {
    adapter.map_or(String::new(), |it| format!(", low rank {} on {:?}", it.rank, it.halves))
}

/// What a [`LowRankTerm`] refers to.
struct Term {
    low: Buffer,
    factor: Buffer,
    rank: usize,
    sections: Vec<Range<usize>>,
}

impl Term {
    fn new(
        bench: &mut Bench,
        dtype: DType,
        tokens: usize,
        rank: usize,
        sections: Vec<Range<usize>>,
    ) -> Result<Self> {
        let covered: usize = sections.iter().map(Range::len).sum();
        let low = bench.input(dtype, tokens * sections.len() * rank)?;
        let factor = bench.within(dtype, covered * rank, weight_bound(rank) / 2.0)?;
        Ok(Self { low, factor, rank, sections })
    }

    fn stored(&self, transposed: bool) -> LowRankTerm<'_> {
        let Self { ref low, factor: ref buffer, rank, ref sections } = *self;
        LowRankTerm { low, factor: Factor { buffer, transposed, rank, sections } }
    }
}

pub(super) fn small(table: &mut Table) {
    for dtype in FLOATS {
        for shape in [[0, 8, 8], [8, 0, 8], [8, 8, 0], [13, 21, 7], [32, 48, 64], [270, 70, 33]] {
            add(table, dtype, shape, None);
        }
        for shape in [[0, 8, 16], [7, 24, 48]] {
            add_fp8(table, dtype, shape, None);
        }
        for shape in [[0, 16, 16], [7, 32, 48]] {
            add_fp8_backward(table, dtype, shape, None);
        }
        add(table, dtype, [0, 8, 8], Some(ADAPTERS[0]));
        for adapter in ADAPTERS.map(Some) {
            add(table, dtype, [13, 21, 7], adapter);
            add_fp8(table, dtype, [7, 24, 48], adapter);
            add_fp8_backward(table, dtype, [7, 32, 48], adapter);
        }
    }
}

/// These fill an H100 or an H200, so that its own kernels take them: ragged on every axis with
/// fewer slices than the epilogue has steps, and two tiles for each block in an incomplete band.
pub(super) fn large(table: &mut Table) {
    for shape in [[2001, 2040, 72], [2560, 3072, 1408]] {
        add(table, BF16, shape, None);
    }
    for shape in [[2001, 2040, 80], [2560, 3072, 1408]] {
        add_fp8(table, BF16, shape, None);
    }
    for shape in [[2001, 2032, 80], [2560, 3072, 1408]] {
        add_fp8_backward(table, BF16, shape, None);
    }
    for (index, adapter) in ADAPTERS.map(Some).into_iter().enumerate() {
        let shape = if index < 2 { [2560, 3072, 400] } else { [2001, 2032, 80] };
        add(table, BF16, shape, adapter);
        add_fp8(table, BF16, shape, adapter);
        add_fp8_backward(table, BF16, shape, adapter);
    }
}

fn add_fp8(table: &mut Table, dtype: DType, shape: [usize; 3], adapter: Option<Adapter>) {
    let term = described(adapter);
    let [tokens, width, hidden] = shape;
    table.add(
        format!("matmul with swiglu of {shape:?} x F8E4M3 into {dtype}{term}"),
        move |bench| {
            bench.placement = Placement::Aligned;
            let (input, input_scale) = &bench.quantized(F8E4M3, [tokens, hidden], 1.75)?;
            let (weight, weight_scale) =
                &bench.quantized(F8E4M3, [2 * width, hidden], weight_bound(hidden))?;
            let amax = &bench.scalar()?;
            let scaling =
                Scaling { left: input_scale, weight: weight_scale, amax, quantized: None };
            let out = forward(bench, dtype, shape, [input, weight], Some(scaling), adapter)?;
            bench.is_amax(amax, &out)
        },
    );
}

fn add_fp8_backward(table: &mut Table, dtype: DType, shape: [usize; 3], adapter: Option<Adapter>) {
    let term = described(adapter);
    let [tokens, width, hidden] = shape;
    let name = format!("matmul with swiglu's backward of {shape:?} x F8E5M2 into {dtype}{term}");
    table.add(name, move |bench| {
        bench.placement = Placement::Aligned;
        let (gradient, left) = &bench.quantized(F8E5M2, [tokens, hidden], 1.75)?;
        let (weights, weight) = &bench.quantized(F8E4M3, [width, hidden], weight_bound(hidden))?;
        let scaling = Scaling { left, weight, amax: &bench.scalar()?, quantized: None };
        let out = backward(bench, dtype, shape, [gradient, weights], Some(scaling), adapter)?;
        bench.is_amax(scaling.amax, &out)
    });
}

/// Keeps the sums near one, where SwiGLU bends.
pub(super) fn weight_bound(hidden: usize) -> f32 {
    3.0 / (hidden.max(1) as f32).sqrt()
}

fn forward(
    bench: &mut Bench,
    dtype: DType,
    shape: [usize; 3],
    [input, weight]: [&Buffer; 2],
    scaling: Option<Scaling<'_>>,
    adapter: Option<Adapter>,
) -> Result<Buffer> {
    let [rows, width, _] = shape;
    let sections = adapter.iter().flat_map(|it| it.halves);
    let sections = sections.map(|&[start, end]| start * width..end * width).collect();
    let term = adapter.map(|it| Term::new(bench, dtype, rows, it.rank, sections)).transpose()?;
    let term = term.as_ref().map(|term| term.stored(false));
    let gate_up = &bench.output(dtype, 2 * rows * width)?;
    let (out, apart) = (bench.output(dtype, rows * width)?, &bench.output(dtype, rows * width)?);
    for gating in GATINGS {
        bench.launch(GatedMatmul {
            gating,
            shape,
            input,
            weight,
            gate_up,
            out: &out,
            scaling,
            term,
        })?;
        bench.prepare(SwiGlu { gating, input: gate_up, out: apart, rows, width, amax: None })?;
        bench.same("running swiglu apart", &out, apart)?;
    }
    Ok(out)
}

fn backward(
    bench: &mut Bench,
    dtype: DType,
    shape: [usize; 3],
    [gradient, weight]: [&Buffer; 2],
    scaling: Option<Scaling<'_>>,
    adapter: Option<Adapter>,
) -> Result<Buffer> {
    let whole = std::iter::once(0..shape[1]).collect();
    let term = adapter.map(|it| Term::new(bench, dtype, shape[0], it.rank, whole)).transpose()?;
    let term = term.as_ref().map(|term| term.stored(true));
    let out = &bench.output(dtype, 2 * shape[0] * shape[1])?;
    for gating in GATINGS {
        let gate_up = &bench.within(dtype, out.len(), 5.0)?;
        let backward =
            GatedMatmulBackward { gating, shape, gradient, weight, gate_up, out, scaling, term };
        bench.launch(backward)?;
        bench.prepare(GatedMatmulBackward { out: gate_up, ..backward })?;
        bench.same("working in place", out, gate_up)?;
    }
    Ok(out.clone())
}

fn add(table: &mut Table, dtype: DType, shape: [usize; 3], adapter: Option<Adapter>) {
    let term = described(adapter);
    let [rows, width, hidden] = shape;
    let bound = weight_bound(hidden);
    table.add(format!("matmul with swiglu of {shape:?} x {dtype}{term}"), move |bench| {
        let input = &bench.input(dtype, rows * hidden)?;
        let weight = &bench.within(dtype, 2 * width * hidden, bound)?;
        forward(bench, dtype, shape, [input, weight], None, adapter).map(drop)
    });
    table.add(
        format!("matmul with swiglu's backward of {shape:?} x {dtype}{term}"),
        move |bench| {
            let gradient = &bench.input(dtype, rows * hidden)?;
            let weight = &bench.within(dtype, hidden * width, bound)?;
            backward(bench, dtype, shape, [gradient, weight], None, adapter).map(drop)
        },
    );
}
