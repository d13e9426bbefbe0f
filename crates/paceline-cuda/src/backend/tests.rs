//! Which implementation takes a kernel. The results would be right on any, only slower, so no other
//! test notices if the Hopper kernels are passed over. A file is loaded only when it is launched.

use paceline_device::DType::{self, BF16, F8E4M3, F8E5M2, F16, F32, I32};
use paceline_device::kernel::*;

use super::*;

const HOPPER_FILES: [&str; 8] = [
    "adapted.cu",
    "attention_backward.cu",
    "attention_forward.cu",
    "gated_backward.cu",
    "gated_forward.cu",
    "gated_quantizing.cu",
    "head.cu",
    "low_rank.cu",
];

/// The micro-batches of the three benchmarks, each with its MLP's width.
const WORKLOADS: [(Heads, usize); 3] = [
    (Heads { batch: 16, sequence: 2048, heads: 9, kv_heads: 3, head_dim: 64 }, 1536),
    (Heads { batch: 8, sequence: 2048, heads: 32, kv_heads: 8, head_dim: 64 }, 8192),
    (Heads { batch: 2, sequence: 4096, heads: 32, kv_heads: 8, head_dim: 128 }, 14_336),
];

fn zeros(device: &Device, dtype: DType, len: usize) -> Result<Buffer> {
    let out = device.allocate(dtype, len)?;
    device.launch(Fill { out: &out, value: 0.0 }).map(|()| out)
}

/// Both passes of causal attention with rotary positions.
fn attend(device: &Device, heads: Heads, window: Option<usize>, packed: bool) -> Result<()> {
    let per_token = |dtype, width| zeros(device, dtype, heads.tokens() * width);
    let (qkv, out) = (&per_token(BF16, heads.qkv_width())?, &per_token(BF16, heads.out_width())?);
    let (sums, table) =
        (&per_token(F32, heads.heads)?, &zeros(device, F32, heads.sequence * heads.head_dim)?);
    let (positions, lengths) = (&device.allocate(I32, heads.tokens())?, &vec![1; heads.tokens()]);
    positions.write(&vec![0_i32; heads.tokens()])?;
    let documents = packed.then_some(Documents { positions, lengths });
    let visibility = Visibility { causal: true, window, documents, bias: None };
    let rotation =
        Some(Rotation { table, width: heads.head_dim, positions: packed.then_some(positions) });
    let forward = Attention { rotation, ..Attention::new(heads, visibility, [qkv, out, sums]) };
    device.launch(forward)?;
    let (gradient, out) =
        (&per_token(BF16, heads.out_width())?, &per_token(BF16, heads.qkv_width())?);
    device.launch(AttentionBackward::new(forward, gradient, out))
}

/// Both products beside SwiGLU, with adapters of rank 16 and one's backward pass if it is `adapted`.
fn gate(device: &Device, shape: [usize; 3], fp8: bool, adapted: bool) -> Result<()> {
    let ([tokens, width, hidden], zeros) = (shape, |dtype, len| zeros(device, dtype, len));
    let [operands, gradients] = if fp8 { [F8E4M3, F8E5M2] } else { [BF16; 2] };
    let (scale, amax) = (&zeros(F32, 1)?, &zeros(F32, 1)?);
    let scaling = fp8.then_some(Scaling { left: scale, weight: scale, amax, quantized: None });
    let quantizing = |out| {
        let output = QuantizedOutput { out: Some(out), transposed: None, scale, activation: None };
        scaling.map(|all| Scaling { quantized: (!adapted).then_some(output), ..all })
    };
    let wide = [zeros(F8E4M3, tokens * width)?, zeros(F8E5M2, 2 * tokens * width)?];
    let (input, weight) =
        (&zeros(operands, tokens * hidden)?, &zeros(operands, 2 * width * hidden)?);
    let (gate_up, out) = (&zeros(BF16, 2 * tokens * width)?, &zeros(BF16, tokens * width)?);
    let (sections, low) = (&[0..width, width..2 * width], &zeros(BF16, tokens * 32)?);
    let factor =
        Factor { buffer: &zeros(BF16, width * 32)?, transposed: false, rank: 16, sections };
    let term = adapted.then_some(LowRankTerm { low, factor });
    device.launch(GatedMatmul {
        gating: Gating::Silu,
        shape,
        input,
        weight,
        gate_up,
        out,
        scaling: quantizing(&wide[0]),
        term,
    })?;
    if adapted {
        let gradient = FactorGradient { low, out: &zeros(F32, width * 32)?, accumulate: true };
        device.launch(LowRankMatmul {
            shape: [tokens, 2 * width],
            input: gate_up,
            factor,
            low_stride: 32,
            out: Some(&zeros(BF16, tokens * 32)?),
            gradient: Some(gradient),
            quantize: None,
        })?;
    }
    let factor = Factor { transposed: true, rank: 32, sections: &sections[..1], ..factor };
    let term = adapted.then_some(LowRankTerm { low, factor });
    let (gradient, weight) =
        (&zeros(gradients, tokens * hidden)?, &zeros(operands, width * hidden)?);
    device.launch(GatedMatmulBackward {
        gating: Gating::Silu,
        shape,
        gradient,
        weight,
        gate_up,
        out: gate_up,
        scaling: quantizing(&wide[1]),
        term,
    })
}

/// Runs `work` on a newly opened card. Of the Hopper files it must launch just the `expected` ones,
/// and none on another card or with another compiler than NVRTC 13.
fn check(
    deterministic: bool,
    expected: &[&str],
    work: impl Fn(&Device) -> Result<()>,
) -> Result<()> {
    let device = open(0, deterministic)?;
    work(&device)?;
    device.synchronize()?;
    let gpu = &device.backend_as::<Cuda>().unwrap().gpu;
    let mut launched = gpu.loaded_sources();
    launched.retain(|file| HOPPER_FILES.contains(&file.as_str()));
    let has_them = gpu.architecture == 90 && gpu.nvrtc.builds_hopper_kernels();
    eprintln!("sm_{} with NVRTC {} launched {launched:?}", gpu.architecture, gpu.nvrtc);
    assert_eq!(launched, if has_them { expected } else { &[] });
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_attention_takes_the_benchmarks_shapes() -> Result<()> {
    for (heads, _) in WORKLOADS {
        for packed in [false, true] {
            check(false, &HOPPER_FILES[1..3], |device| attend(device, heads, None, packed))?;
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_attention_takes_windows_deterministic_runs_and_any_length() -> Result<()> {
    let (heads, _) = WORKLOADS[0];
    check(true, &HOPPER_FILES[1..3], |device| attend(device, heads, None, false))?;
    check(false, &HOPPER_FILES[1..3], |device| attend(device, heads, Some(512), false))?;
    check(false, &HOPPER_FILES[1..3], |device| {
        attend(device, Heads { sequence: 2000, ..heads }, None, false)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_takes_the_adapted_products_of_the_lora_benchmark() -> Result<()> {
    let (tokens, hidden, merged) = (8192, 4096, [0..4096, 4096..5120, 5120..6144]);
    for (transposed, sections) in [(false, &merged[..]), (true, &merged[..1])] {
        check(false, &HOPPER_FILES[..1], |device| {
            let (zeros, width) = (|len| zeros(device, BF16, len), sections[sections.len() - 1].end);
            let (input, weight) = (&zeros(tokens * hidden)?, &zeros(width * hidden)?);
            let (low, out) = (&zeros(tokens * 16 * sections.len())?, &zeros(tokens * width)?);
            let right = if transposed {
                Operand::outer(weight, width)
            } else {
                Operand::inner(weight, hidden)
            };
            let factor = Factor { buffer: &zeros(width * 16)?, transposed, rank: 16, sections };
            let product =
                Matmul::new([tokens, width, hidden], Operand::inner(input, hidden), right, out);
            device.launch(AdaptedMatmul { product, term: LowRankTerm { low, factor } })
        })?;
    }
    Ok(())
}

/// The output, the log-sum-exps and the gradient, for the same random input in any `dtype`.
fn results(
    device: &Device,
    heads: Heads,
    seen: Visibility<'_>,
    dtype: DType,
) -> Result<[Vec<f32>; 3]> {
    let converted = |input: &Buffer, dtype| {
        let out = device.allocate(dtype, input.len())?;
        device.launch(Convert { input, out: &out }).map(|()| out)
    };
    let random = |dtype, width: usize, key| {
        let out = &device.allocate(F32, heads.tokens() * width)?;
        device.launch(Random::flat(out, key, Distribution::Normal(1.0)))?;
        converted(&converted(out, F16)?, dtype)
    };
    let (merged, mixed) = (heads.qkv_width(), heads.out_width());
    let (qkv, out, sums) =
        (&random(dtype, merged, 1)?, &random(dtype, mixed, 2)?, &random(F32, heads.heads, 3)?);
    let (gradient, result) = (&random(dtype, mixed, 4)?, &random(dtype, merged, 5)?);
    let forward = Attention::new(heads, seen, [qkv, out, sums]);
    device.launch(forward)?;
    device.launch(AttentionBackward::new(forward, gradient, result))?;
    let read = |buffer| converted(buffer, F32)?.read::<f32>();
    Ok([read(out)?, read(sums)?, read(result)?])
}

/// Any card runs the graphs that Ampere and Ada need. The general kernel in `f32` is the reference.
#[test]
#[ignore = "needs a GPU"]
fn cudnn_masks_documents_in_the_form_for_older_cards() -> Result<()> {
    if Cudnn::usable()?.version() < 91801 {
        eprintln!("note: this cuDNN has no such form");
        return Ok(());
    }
    let cases: [(usize, Option<usize>, &[i32]); 3] = [
        (2, None, &[1, 900, 3, 1, 1, 129, 40]),
        (2, None, &[200, 1, 2, 77]),
        (6, Some(50), &[300, 1, 31]),
    ];
    for (kv_heads, window, lengths) in cases {
        let device = &open(0, false)?;
        device.backend_as::<Cuda>().unwrap().attention.lock()?.posing_as = Some(80);
        let heads = Heads { batch: 3, sequence: 1000, heads: 6, kv_heads, head_dim: 64 };
        let mut turns = lengths.iter().cycle();
        let one =
            |_| turns.by_ref().flat_map(|&len| 0..len).take(heads.sequence).collect::<Vec<_>>();
        let values: Vec<i32> = (0..heads.batch).flat_map(one).collect();
        let (positions, lengths) =
            (&device.allocate(I32, values.len())?, &Documents::lengths_of(&values));
        positions.write(&values)?;
        let documents = Some(Documents { positions, lengths });
        let seen = Visibility { causal: true, window, documents, bias: None };

        let fast = results(device, heads, seen, F16)?;
        let warnings = fallbacks(device).concat();
        assert!(!warnings.contains("general kernel"), "{warnings}");
        let general = results(device, heads, seen, F32)?;
        for ((got, expected), tolerance) in fast.iter().zip(&general).zip([1e-3, 1e-5, 2e-3]) {
            let norm = |values: &mut dyn Iterator<Item = f32>| {
                values.map(|it| f64::from(it).powi(2)).sum::<f64>().sqrt()
            };
            let error = norm(&mut got.iter().zip(expected).map(|(got, expected)| got - expected));
            let error = error / norm(&mut expected.iter().copied());
            assert!(error < tolerance, "{heads:?} is off by {error}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_gated_products_take_the_benchmarks_shapes_and_not_small_ones() -> Result<()> {
    for (heads, width) in WORKLOADS {
        let shape = [heads.tokens(), width, heads.out_width()];
        let [.., backward, forward, quantizing, _, low_rank] = HOPPER_FILES;
        let in_fp8 = |device: &Device, adapted| gate(device, shape, device.info().fp8, adapted);
        check(false, &[backward, forward], |device| gate(device, shape, false, false))?;
        check(false, &[forward, quantizing], |device| in_fp8(device, false))?;
        check(false, &[backward, forward, low_rank], |device| gate(device, shape, false, true))?;
        check(false, &[backward, forward, low_rank], |device| in_fp8(device, true))?;
    }
    check(false, &[], |device| gate(device, [64, 256, 128], false, false))
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_joins_the_cross_entropy_to_a_large_head() -> Result<()> {
    for [rows, classes, width] in
        [[2048, 2035_usize, 16], [8192, 128_256, 2048], [5632, 50_257, 768]]
    {
        check(false, &["head.cu"], |device| {
            let (zeros, stride) =
                (|dtype, len| zeros(device, dtype, len), classes.next_multiple_of(64));
            let (input, weight) = (&zeros(BF16, rows * width)?, &zeros(BF16, classes * width)?);
            let (buffer, targets) = (&zeros(BF16, rows * stride)?, &zeros(I32, rows)?);
            let logits = Logits { buffer, targets, classes, stride, first_class: 0 };
            let (losses, factors, gradient_scale) =
                (&zeros(F32, rows)?, &zeros(F32, rows)?, Some(1.0));
            device.launch(MatmulCrossEntropy {
                input,
                weight,
                width,
                logits,
                losses,
                gradient_scale,
                factors,
            })
        })?;
    }
    Ok(())
}
