//! Which implementation takes a kernel. The results would be right on any, only slower, so no other
//! test notices if the Hopper kernels are passed over. A file is loaded only when it is launched.

use paceline_device::DType::{self, BF16, F8E4M3, F8E5M2, F32};
use paceline_device::kernel::*;

use super::*;

const HOPPER_FILES: [&str; 5] = [
    "attention_backward.cu",
    "attention_forward.cu",
    "gated_backward.cu",
    "gated_forward.cu",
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
fn attend(device: &Device, heads: Heads, window: Option<usize>) -> Result<()> {
    let per_token = |dtype, width| zeros(device, dtype, heads.tokens() * width);
    let (qkv, out) = (&per_token(BF16, heads.qkv_width())?, &per_token(BF16, heads.out_width())?);
    let (sums, table) =
        (&per_token(F32, heads.heads)?, &zeros(device, F32, heads.sequence * heads.head_dim)?);
    let visibility = Visibility { causal: true, window, ..Visibility::default() };
    let rotation = Some(Rotation { table, positions: None });
    let forward = Attention { rotation, ..Attention::new(heads, visibility, [qkv, out, sums]) };
    device.launch(forward)?;
    let (gradient, out) =
        (&per_token(BF16, heads.out_width())?, &per_token(BF16, heads.qkv_width())?);
    device.launch(AttentionBackward { forward, gradient, out, amax: None })
}

/// Both products beside SwiGLU, with adapters of rank 16 and one's backward pass if it is `adapted`.
fn gate(device: &Device, shape: [usize; 3], fp8: bool, adapted: bool) -> Result<()> {
    let ([tokens, width, hidden], zeros) = (shape, |dtype, len| zeros(device, dtype, len));
    let [operands, gradients] = if fp8 { [F8E4M3, F8E5M2] } else { [BF16; 2] };
    let (scale, amax) = (&zeros(F32, 1)?, &zeros(F32, 1)?);
    let scaling = fp8.then_some(Scaling { left: scale, weight: scale, amax });
    let (input, weight) =
        (&zeros(operands, tokens * hidden)?, &zeros(operands, 2 * width * hidden)?);
    let (gate_up, out) = (&zeros(BF16, 2 * tokens * width)?, &zeros(BF16, tokens * width)?);
    let (sections, low) = (&[0..width, width..2 * width], &zeros(BF16, tokens * 32)?);
    let factor =
        Factor { buffer: &zeros(BF16, width * 32)?, transposed: false, rank: 16, sections };
    let term = adapted.then_some(LowRankTerm { low, factor });
    device.launch(GatedMatmul { shape, input, weight, gate_up, out, scaling, term })?;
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
        shape,
        gradient,
        weight,
        gate_up,
        out: gate_up,
        scaling,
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
        check(false, &HOPPER_FILES[..2], |device| attend(device, heads, None))?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_attention_leaves_windows_and_a_deterministic_backward_to_cudnn() -> Result<()> {
    let (heads, _) = WORKLOADS[0];
    check(true, &["attention_forward.cu"], |device| attend(device, heads, None))?;
    check(false, &[], |device| attend(device, heads, Some(512)))
}

#[test]
#[ignore = "needs a GPU"]
fn hopper_gated_products_take_the_benchmarks_shapes_and_not_small_ones() -> Result<()> {
    for (heads, width) in WORKLOADS {
        let shape = [heads.tokens(), width, heads.out_width()];
        for (adapted, files) in [(false, &HOPPER_FILES[2..4]), (true, &HOPPER_FILES[2..])] {
            check(false, files, |device| gate(device, shape, false, adapted))?;
            check(false, files, |device| gate(device, shape, device.info().fp8, adapted))?;
        }
    }
    check(false, &[], |device| gate(device, [64, 256, 128], false, false))
}
