//! Times both passes of a layer of experts, kernel by kernel, with even and with skewed routing.
//!
//! `cargo run --release -p paceline-cuda --example expert_speed`

use paceline_device::DType::{BF16, F32, I32};
use paceline_device::kernel::*;
use paceline_device::{Buffer, DType, Device, Launch, Result};

const TOKENS: usize = 16384;
const HIDDEN: usize = 2048;
const TOP_K: usize = 8;
const ROWS: usize = TOKENS * TOP_K;
/// Enough for the card to reach its power limit.
const PASSES: usize = 40;

fn random(device: &Device, dtype: DType, len: usize, deviation: f32) -> Result<Buffer> {
    let (drawn, out) = (device.allocate(F32, len)?, device.allocate(dtype, len)?);
    device.launch(Random::flat(&drawn, len as u64, Distribution::Normal(deviation)))?;
    device.launch(Convert { input: &drawn, out: &out }).map(|()| out)
}

/// Random logits, less `skew` times the logarithm of each expert's number.
fn logits(device: &Device, experts: usize, skew: f32) -> Result<Buffer> {
    let (input, out) =
        (&random(device, F32, TOKENS * experts, 1.0)?, device.allocate(BF16, TOKENS * experts)?);
    let biased = |(logit, at): (f32, usize)| logit - skew * ((1 + at % experts) as f32).ln();
    input.write(&input.read()?.into_iter().zip(0..).map(biased).collect::<Vec<_>>())?;
    device.launch(Convert { input, out: &out }).map(|()| out)
}

fn time(device: &Device, [experts, width]: [usize; 2], skew: f32) -> Result<()> {
    let empty = |dtype, len| device.allocate(dtype, len);
    let (logits, x) =
        (&logits(device, experts, skew)?, &random(device, BF16, TOKENS * HIDDEN, 1.0)?);
    let (choices, rows, tokens) = (&empty(I32, ROWS)?, &empty(I32, ROWS)?, &empty(I32, ROWS)?);
    let (weights, row_weights, of_weights) =
        (&empty(F32, ROWS)?, &empty(F32, ROWS)?, &empty(F32, ROWS)?);
    let (offsets, loads, balance) =
        (&empty(I32, experts + 1)?, &empty(F32, 4 * experts)?, &empty(F32, TOKENS)?);
    let (gate_up, made) = (&empty(BF16, ROWS * 2 * width)?, &empty(BF16, ROWS * width)?);
    let (wide, y) = (&empty(BF16, ROWS * HIDDEN)?, &empty(BF16, x.len())?);
    let (size, of_logits) = (HIDDEN * width, &empty(BF16, logits.len())?);
    let (up, down) = (
        &random(device, BF16, experts * 2 * size, 0.02)?,
        &random(device, BF16, experts * size, 0.02)?,
    );
    let (of_up, of_down) =
        (&random(device, F32, up.len(), 1.0)?, &random(device, F32, down.len(), 1.0)?);

    let router = Router {
        shape: [4, TOKENS / 4, experts],
        top_k: TOP_K,
        renormalizes: true,
        logits,
        lengths: None,
    };
    let groups = Groups { offsets, rows: ROWS, expected_rows: ROWS };
    let plain = |buffer, stride| GroupedRows { buffer, stride, tokens: None, scale: None };
    let gathered = |buffer| GroupedRows { tokens: Some(tokens), ..plain(buffer, HIDDEN) };
    let to_wide = |left, k, first, step| GroupedMatmul {
        groups,
        shape: [HIDDEN, k],
        left,
        right: Stack { first, step },
        out: wide,
        accumulate: false,
    };
    let sum = SumChoices {
        shape: [TOKENS, TOP_K, HIDDEN],
        input: wide,
        expected_rows: ROWS,
        rows,
        out: y,
    };
    let inputs = GatesAndUps { groups, width, gate_up, weights: row_weights };
    let gradient = |shape, left, right, out| GroupedGradient {
        groups,
        shape,
        left,
        right,
        out,
        accumulate: true,
    };
    let kernels: [Kernel<'_>; 11] = [
        Route { router, choices, weights, loads, balance }.into(),
        SortChoices {
            shape: [TOKENS, TOP_K],
            first_expert: 0,
            choices,
            weights,
            offsets,
            rows,
            tokens,
            row_weights,
        }
        .into(),
        GroupedGated {
            hidden: HIDDEN,
            input: gathered(x),
            matrices: Stack { first: Operand::inner(up, HIDDEN), step: 2 * size },
            activation: WeightedSwiGlu { inputs, out: made, amax: None },
        }
        .into(),
        to_wide(plain(made, width), width, Operand::inner(down, width), size).into(),
        sum.into(),
        gradient([HIDDEN, width], gathered(y), plain(made, width), of_down).into(),
        GroupedGatedBackward {
            hidden: HIDDEN,
            gradient: gathered(y),
            matrices: Stack { first: Operand::outer(down, width), step: size },
            inputs,
            out: GateGradients { gate_up, weights: of_weights, amax: None },
        }
        .into(),
        to_wide(plain(gate_up, 2 * width), 2 * width, Operand::outer(up, HIDDEN), 2 * size).into(),
        sum.into(),
        gradient([2 * width, HIDDEN], plain(gate_up, 2 * width), gathered(x), of_up).into(),
        RouteBackward {
            router,
            choices,
            loads,
            gradient: weights,
            balance_gradient: 1.0,
            out: of_logits,
        }
        .into(),
    ];
    device.start_trace();
    (0..PASSES).try_for_each(|_| kernels.iter().try_for_each(|&kernel| device.launch(kernel)))?;
    let (trace, offsets) = (device.take_trace()?, offsets.read::<i32>()?);
    let busiest = offsets.windows(2).map(|it| it[1] - it[0]).fold(0, i32::max) as f64;
    println!(
        "{experts} experts of width {width}; the busiest has {:.1} times its share",
        busiest * experts as f64 / ROWS as f64
    );
    report(&trace[trace.len() / 2..], kernels.len());
    Ok(())
}

/// The mean of each of the `count` launches of a pass, and of the whole pass.
fn report(trace: &[Launch], count: usize) {
    let passes = (trace.len() / count) as f64;
    let line = |name: &dyn std::fmt::Display, launches: &mut dyn Iterator<Item = &Launch>| {
        let (seconds, flops) =
            launches.fold((0.0, 0.0), |sums, it| (sums.0 + it.seconds, sums.1 + it.cost.flops));
        println!(
            "  {name:<24} {:7.0} us {:5.0} TFLOP/s",
            1e6 * seconds / passes,
            flops / seconds / 1e12
        );
    };
    (0..count)
        .for_each(|turn| line(&trace[turn].kind, &mut trace.iter().skip(turn).step_by(count)));
    line(&"both passes", &mut trace.iter());
}

fn main() -> Result<()> {
    let device = paceline_cuda::open(0, false)?;
    let mut cases =
        [[64, 1024], [128, 768]].into_iter().flat_map(|shape| [(shape, 0.0), (shape, 1.0)]);
    cases.try_for_each(|(shape, skew)| time(&device, shape, skew))
}
