//! Times start-up, copies, and the products and attention of the benchmark's workloads.
//!
//! Run it with and without `PACELINE_TUNE_MATMUL=0` to see what timing the algorithms gains. With
//! the argument `products` it times only those, and with `attention` only plain causal attention.

use std::time::Instant;

use paceline_device::DType::{self, BF16, F8E4M3, F8E5M2, F32};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Device, Result};

/// A name, `[batch, sequence, heads, kv_heads, head_dim]`, and the MLP's and vocabulary's sizes.
const WORKLOADS: [(&str, [usize; 5], usize, usize); 3] = [
    ("llama-1b", [8, 2048, 32, 8, 64], 8192, 128_256),
    ("llama-8b-stage", [2, 4096, 32, 8, 128], 14_336, 32_000),
    ("smol-135m", [16, 2048, 9, 3, 64], 1536, 49_152),
];
/// Tokens in one slice of the head.
const SLICE: usize = 4096;
const REPEATS: usize = 10;

/// Normal numbers, since zeros draw less power and so run faster.
fn normal(device: &Device, dtype: DType, columns: usize) -> Result<Buffer> {
    let (input, out) = (&device.allocate(F32, columns)?, device.allocate(dtype, columns)?);
    device.launch(Random::flat(input, 1, Distribution::Normal(1.0)))?;
    if dtype.is_float() {
        return device.launch(Convert { input, out: &out }).map(|()| out);
    }
    let (amax, scale, shape) =
        (&device.allocate(F32, 1)?, &device.allocate(F32, 1)?, [16, columns / 16]);
    device.launch(AbsMax { input, out: amax })?;
    device.launch(Quantize { input, shape, amax, out: Some(&out), transposed: None, scale })?;
    Ok(out)
}

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    work().map(|()| began.elapsed().as_secs_f64())
}

/// Prints a kernel's first call, its cost on the host and its median, which it returns.
fn time<'a>(device: &Device, label: &str, kernel: impl Into<Kernel<'a>>) -> Result<f64> {
    let kernel = kernel.into();
    let repeat = || (0..REPEATS).try_for_each(|_| device.launch(kernel));
    device.synchronize()?;
    let first = seconds(|| device.launch(kernel).and_then(|()| device.synchronize()))?;
    let host = seconds(repeat)? / REPEATS as f64;
    device.start_trace();
    repeat()?;
    let mut launches = device.take_trace()?;
    launches.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let median = &launches[REPEATS / 2];
    println!(
        "{label:<52} {:7.3} ms {:5.0} TFLOP/s  host {:4.0} us  first {:5.0} ms",
        median.seconds * 1e3,
        median.cost.flops / median.seconds / 1e12,
        host * 1e6,
        first * 1e3
    );
    paceline_cuda::fallbacks(device).iter().for_each(|warning| println!("warning: {warning}"));
    Ok(median.seconds)
}

/// The seconds of a linear layer's three products.
fn linear(
    device: &Device,
    name: &str,
    [tokens, outputs, inputs]: [usize; 3],
    fp8: bool,
) -> Result<f64> {
    let (value, gradient, across) =
        if fp8 { (F8E4M3, F8E5M2, Major::Inner) } else { (BF16, BF16, Major::Outer) };
    let products = [
        ("forward", [tokens, outputs, inputs], value, [Major::Inner; 2], BF16),
        ("input", [tokens, inputs, outputs], gradient, [Major::Inner, across], BF16),
        ("weight", [outputs, inputs, tokens], gradient, [across; 2], F32),
    ];
    let scale = device.allocate(F32, 1)?;
    scale.write(&[1e-2_f32])?;
    let mut total = 0.0;
    for (pass, shape @ [m, n, k], left, majors, out) in products {
        let buffers = [normal(device, left, m * k)?, normal(device, value, n * k)?];
        let [left, right] = [0, 1].map(|side| {
            let stride = if majors[side] == Major::Inner { k } else { shape[side] };
            Operand {
                buffer: &buffers[side],
                major: majors[side],
                stride,
                scale: fp8.then_some(&scale),
            }
        });
        let out = &normal(device, out, m * n)?;
        let (addend, fast_accumulation) =
            ((pass == "weight").then_some(out), fp8 && pass == "forward");
        let product = Matmul { addend, fast_accumulation, ..Matmul::new(shape, left, right, out) };
        total += time(device, &format!("  {value} {name} {pass} {shape:?}"), product)?;
    }
    Ok(total)
}

fn products(device: &Device, heads: Heads, mlp: usize, vocabulary: usize) -> Result<()> {
    let hidden = heads.out_width();
    let layers = [
        ("qkv", heads.qkv_width(), hidden),
        ("out", hidden, hidden),
        ("gate_up", 2 * mlp, hidden),
        ("down", hidden, mlp),
    ];
    for fp8 in [false, true].into_iter().filter(|&fp8| !fp8 || device.info().fp8) {
        let each = layers.map(|(name, outputs, inputs)| {
            linear(device, name, [heads.tokens(), outputs, inputs], fp8)
        });
        println!("  a block's products: {:.3} ms", each.into_iter().sum::<Result<f64>>()? * 1e3);
    }
    linear(device, "head", [SLICE, vocabulary, hidden], false).map(drop)
}

/// Plain causal attention, and if `masked` also with a window and with documents.
fn attention(device: &Device, heads: Heads, masked: bool) -> Result<()> {
    let (tokens, mode) =
        (heads.tokens(), if device.info().deterministic { "repeatable" } else { "fastest" });
    let (qkv, gradient) = (
        &normal(device, BF16, tokens * heads.qkv_width())?,
        &normal(device, BF16, tokens * heads.out_width())?,
    );
    let (out, qkv_gradient) =
        (&device.allocate(BF16, gradient.len())?, &device.allocate(BF16, qkv.len())?);
    let (log_sum_exp, positions) =
        (&device.allocate(F32, tokens * heads.heads)?, &device.allocate(DType::I32, tokens)?);
    let values: Vec<i32> = (0..tokens).map(|token| (token % heads.sequence % 700) as i32).collect();
    positions.write(&values)?;
    let packed = Documents { positions, lengths: &Documents::lengths_of(&values) };
    let kinds = [
        ("causal", None, None),
        ("window of 512", Some(512), None),
        ("documents of 700", None, Some(packed)),
    ];
    for &(name, window, documents) in if masked { &kinds[..] } else { &kinds[..1] } {
        let visibility = Visibility { causal: true, window, documents, bias: None };
        let forward = Attention::new(heads, visibility, [qkv, out, log_sum_exp]);
        time(device, &format!("  attention, {name}"), forward)?;
        time(
            device,
            &format!("  its {mode} backward"),
            AttentionBackward::new(forward, gradient, qkv_gradient),
        )?;
    }
    Ok(())
}

fn copies(device: &Device) -> Result<()> {
    let mut host = vec![0_i32; 1 << 29];
    let began = Instant::now();
    let buffer = device.allocate(DType::I32, host.len())?;
    println!("mapping 2 GiB: {:.1?}", began.elapsed());
    let rate = |seconds: f64| buffer.bytes() as f64 / seconds / 1e9;
    for pages in ["fresh", "used"] {
        println!(
            "reading into {pages} pages: {:.1} GB/s",
            rate(seconds(|| buffer.read_into(&mut host))?)
        );
    }
    println!(
        "writing: {:.1} GB/s",
        rate(seconds(|| buffer.write(&host).and_then(|()| device.synchronize()))?)
    );
    Ok(())
}

fn main() -> Result<()> {
    let (began, only) = (Instant::now(), std::env::args().nth(1));
    let (everything, wants) = (only.is_none(), |part| only.as_ref().is_none_or(|it| it == part));
    let device = &paceline_cuda::open(0, false)?;
    println!("opening {}: {:.2?}", device.info().name, began.elapsed());
    normal(device, BF16, 1)?.read::<u16>()?;
    println!("until the first kernels were done: {:.2?}", began.elapsed());
    println!("{}", paceline_cuda::report());
    let repeatable = &paceline_cuda::open(0, true)?;
    for (name, [batch, sequence, heads, kv_heads, head_dim], mlp, vocabulary) in WORKLOADS {
        println!("{name}");
        let heads = Heads { batch, sequence, heads, kv_heads, head_dim };
        if wants("products") {
            products(device, heads, mlp, vocabulary)?;
        }
        if wants("attention") {
            attention(device, heads, everything)?;
        }
        if everything {
            attention(repeatable, heads, true)?;
        }
    }
    let free = paceline_cuda::open(0, false)?.info().capacity;
    let outside =
        device.info().capacity.saturating_sub(free + device.peak_bytes() + repeatable.peak_bytes());
    println!("taken outside the arenas since opening: about {} MiB", outside >> 20);
    if everything { copies(&paceline_cuda::open(0, false)?) } else { Ok(()) }
}
