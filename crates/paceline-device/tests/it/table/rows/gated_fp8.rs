//! The products beside SwiGLU that quantize their output. Back ends may choose different scales, so
//! each is held to the bits of its own float output, quantized with the bound that it reports.

use paceline_device::DType::{self, BF16, F8E4M3, F8E5M2, F32};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Error, Result};

use super::FLOATS;
use super::gated::{GATINGS, weight_bound};
use crate::table::{Bench, Placement, Table};

/// What the numbers of a product's left operand are multiplied by.
#[derive(Clone, Copy, Debug)]
enum Tokens {
    Alike,
    /// Those of all but the second token, which no sample has.
    OthersTimes(f32),
    /// Those of the second token, after quantizing.
    SecondIsNan,
}

const UNEVEN: [Tokens; 4] = [
    Tokens::OthersTimes(0.6),
    Tokens::OthersTimes(1e-3),
    Tokens::OthersTimes(0.0),
    Tokens::SecondIsNan,
];

pub(super) fn small(table: &mut Table) {
    for dtype in FLOATS {
        for shape in [[0, 16, 16], [7, 32, 48], [150, 80, 32]] {
            add(table, dtype, shape, Tokens::Alike);
        }
        UNEVEN.into_iter().for_each(|tokens| add(table, dtype, [7, 32, 48], tokens));
    }
}

/// Hopper's kernels take these: ragged with one slice, with several tiles for each block, and with
/// no more tokens than the sample has.
pub(super) fn large(table: &mut Table) {
    for shape in [[2001, 2032, 80], [2560, 3072, 1408], [4090, 2048, 16], [250, 8192, 272]] {
        add(table, BF16, shape, Tokens::Alike);
    }
    UNEVEN.into_iter().for_each(|tokens| add(table, BF16, [2001, 2032, 80], tokens));
}

/// The operand, and its scale.
fn left(
    bench: &mut Bench,
    format: DType,
    shape: [usize; 2],
    tokens: Tokens,
) -> Result<[Buffer; 2]> {
    let (second, mut values) = (shape[1]..2 * shape[1], bench.numbers(shape[0] * shape[1], 1.75)?);
    if let Tokens::OthersTimes(factor) = tokens {
        let others = values.iter_mut().enumerate().filter(|(at, _)| !second.contains(at));
        others.for_each(|(_, value)| *value *= factor);
    }
    let (input, amax) = (bench.floats(F32, &values)?, bench.floats(F32, &[1.75])?);
    let [rows, _, scale] = quantize(bench, format, &input, shape, &amax)?;
    let mut bytes = rows.read::<u8>()?;
    if matches!(tokens, Tokens::SecondIsNan) {
        bytes[second].fill(0x7f);
    }
    bytes.truncate(values.len());
    Ok([bench.bytes(format, &bytes)?, scale])
}

/// Room for a matrix in both layouts, and for its scale.
fn room(bench: &mut Bench, format: DType, shape: [usize; 2]) -> Result<[Buffer; 3]> {
    let len = shape.map(Quantize::padded).iter().product();
    Ok([bench.output(format, len)?, bench.output(format, len)?, bench.scalar()?])
}

fn quantize(
    bench: &mut Bench,
    format: DType,
    input: &Buffer,
    shape: [usize; 2],
    amax: &Buffer,
) -> Result<[Buffer; 3]> {
    let all = room(bench, format, shape)?;
    let (out, transposed, scale) = (Some(&all[0]), Some(&all[1]), &all[2]);
    bench.prepare(Quantize { input, shape, amax, out, transposed, scale })?;
    Ok(all)
}

/// Demands that a `bound` suits the true `amax`, and returns whether that is finite.
fn check_bound(format: DType, [bound, amax, scale]: [&Buffer; 3]) -> Result<bool> {
    let [bound, amax, scale] = [bound.read::<f32>()?[0], amax.read()?[0], scale.read()?[0]];
    let most = (amax * QuantizedOutput::headroom(format)).max(Quantize::FLOOR);
    if if amax.is_finite() { (amax..=most).contains(&bound) } else { scale.is_nan() } {
        return Ok(amax.is_finite());
    }
    Err(Error::Backend(format!("an amax of {amax} has the bound {bound} and the scale {scale}")))
}

fn add(table: &mut Table, dtype: DType, shape: [usize; 3], tokens: Tokens) {
    let name = format!("matmul with swiglu, quantizing to F8, of {shape:?} x {dtype}, {tokens:?}");
    table.add(name, move |bench| {
        bench.placement = Placement::Aligned;
        GATINGS.into_iter().try_for_each(|gating| {
            let made = forward(bench, (dtype, gating), shape, tokens)?;
            backward(bench, gating, shape, tokens, &made)
        })
    });
}

/// Returns the gates and ups, the activation's bound, and the activation transposed.
fn forward(
    bench: &mut Bench,
    (dtype, gating): (DType, Gating),
    shape: [usize; 3],
    tokens: Tokens,
) -> Result<[Buffer; 3]> {
    let [rows, width, hidden] = shape;
    let [input, left] = &left(bench, F8E4M3, [rows, hidden], tokens)?;
    let (weight, scale) = &bench.quantized(F8E4M3, [2 * width, hidden], weight_bound(hidden))?;
    let (gate_up, out) =
        (bench.output(dtype, 2 * rows * width)?, &bench.output(dtype, rows * width)?);
    let scaling = Scaling { left, weight: scale, amax: &bench.scalar()?, quantized: None };
    let (term, some) = (None, Some(scaling));
    let in_floats =
        GatedMatmul { gating, shape, input, weight, gate_up: &gate_up, out, scaling: some, term };
    bench.prepare(in_floats)?;

    let (bound, [got, _, scale]) = (bench.scalar()?, &room(bench, F8E4M3, [rows, width])?);
    let quantized =
        Some(QuantizedOutput { out: Some(got), transposed: None, scale, activation: None });
    let again = &bench.output(dtype, gate_up.len())?;
    let scratch = &bench.output(dtype, out.len())?;
    let some = Some(Scaling { amax: &bound, quantized, ..scaling });
    bench.prepare(GatedMatmul { gate_up: again, out: scratch, scaling: some, ..in_floats })?;
    bench.same("quantizing the activation", &gate_up, again)?;
    let [expected, transposed, expected_scale] =
        quantize(bench, F8E4M3, out, [rows, width], &bound)?;
    if check_bound(F8E4M3, [&bound, scaling.amax, scale])? {
        bench.same("fusing the activation's quantizing", got, &expected)?;
        bench.same("fusing the activation's scale", scale, &expected_scale)?;
    }
    Ok([gate_up, bound, transposed])
}

fn backward(
    bench: &mut Bench,
    gating: Gating,
    shape: [usize; 3],
    tokens: Tokens,
    [gate_up, activation_bound, activation]: &[Buffer; 3],
) -> Result<()> {
    let ([rows, width, hidden], dtype) = (shape, gate_up.dtype());
    let [gradient, left] = &left(bench, F8E5M2, [rows, hidden], tokens)?;
    let (weight, scale) = &bench.quantized(F8E4M3, [width, hidden], weight_bound(hidden))?;
    let scaling = Scaling { left, weight: scale, amax: &bench.scalar()?, quantized: None };
    let (out, term, some) = (&bench.output(dtype, gate_up.len())?, None, Some(scaling));
    let in_floats =
        GatedMatmulBackward { gating, shape, gradient, weight, gate_up, out, scaling: some, term };
    bench.prepare(in_floats)?;

    let mut bounds = Vec::new();
    for wanted in [[true; 3], [true, false, false], [false, true, true]] {
        let [got, transposed, scale] = &room(bench, F8E5M2, [rows, 2 * width])?;
        let (bound, remade) = (bench.scalar()?, &bench.output(F8E4M3, activation.len())?);
        let quantized = Some(QuantizedOutput {
            out: wanted[0].then_some(got),
            transposed: wanted[1].then_some(transposed),
            scale,
            activation: wanted[2]
                .then_some(RemadeActivation { amax: activation_bound, transposed: remade }),
        });
        let (scratch, some) =
            (&bench.copy(gate_up)?, Some(Scaling { amax: &bound, quantized, ..scaling }));
        bench.prepare(GatedMatmulBackward {
            gate_up: scratch,
            out: scratch,
            scaling: some,
            ..in_floats
        })?;
        if check_bound(F8E5M2, [&bound, scaling.amax, scale])? {
            let expected = quantize(bench, F8E5M2, out, [rows, 2 * width], &bound)?;
            bench.same("fusing the gradient's scale", scale, &expected[2])?;
            let pairs = [(got, &expected[0]), (transposed, &expected[1]), (remade, activation)];
            for (index, (got, expected)) in
                pairs.into_iter().enumerate().filter(|(at, _)| wanted[*at])
            {
                bench.same(&format!("fusing the quantizing of output {index}"), got, expected)?;
            }
            bounds.push(bound);
        }
    }
    bounds.iter().try_for_each(|bound| bench.same("asking for fewer outputs", bound, &bounds[0]))
}
