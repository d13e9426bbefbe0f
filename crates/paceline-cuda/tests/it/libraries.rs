//! What cuBLASLt and cuDNN do only at sizes that would be slow on the CPU: timing algorithms, and
//! cutting attention into parts. The general kernels in `f32`, which the table holds against the
//! CPU, are the reference.

use paceline_device::DType::{self, BF16, F16, F32};
use paceline_device::kernel::*;
use paceline_device::{Buffer, Device, Result};

fn converted(input: &Buffer, dtype: DType) -> Result<Buffer> {
    let out = input.device().allocate(dtype, input.len())?;
    input.device().launch(Convert { input, out: &out }).map(|()| out)
}

fn filled(device: &Device, dtype: DType, len: usize, value: f32) -> Result<Buffer> {
    let out = device.allocate(dtype, len)?;
    device.launch(Fill { out: &out, value }).map(|()| out)
}

fn normal(device: &Device, columns: usize, key: u64) -> Result<Buffer> {
    let (out, distribution) = (&device.allocate(F32, columns)?, Distribution::Normal(1.0));
    device.launch(Random::flat(out, key, distribution))?;
    converted(out, BF16)
}

fn relative_error(got: &Buffer, expected: &Buffer) -> Result<f32> {
    let (device, left, right) = (got.device(), &converted(got, F32)?, &converted(expected, F32)?);
    device.launch(Binary { operator: Operator::Subtract, left, right, out: left })?;
    let norm = |input| -> Result<f32> {
        let out = &device.allocate(F32, 1)?;
        device.launch(SumSquares { input, scale: 1.0, out })?;
        Ok(out.read::<f32>()?[0].sqrt())
    };
    Ok(norm(left)? / norm(right)?)
}

/// The output, the log-sum-exps and the gradient.
fn attend(
    heads: Heads,
    visibility: Visibility<'_>,
    device: &Device,
    dtype: DType,
) -> Result<[Buffer; 3]> {
    let input = |width, key| converted(&normal(device, heads.tokens() * width, key)?, dtype);
    let output = |dtype, width| filled(device, dtype, heads.tokens() * width, f32::NAN);
    let (qkv, gradient) = (&input(heads.qkv_width(), 1)?, &input(heads.out_width(), 2)?);
    let results = [
        output(dtype, heads.out_width())?,
        output(F32, heads.heads)?,
        output(dtype, heads.qkv_width())?,
    ];
    let [out, log_sum_exp, qkv_gradient] = &results;
    let forward = Attention::new(heads, visibility, [qkv, out, log_sum_exp]);
    device.launch(forward)?;
    device.launch(AttentionBackward::new(forward, gradient, qkv_gradient))?;
    Ok(results)
}

/// Documents have the `lengths` in turn; none means no masking. Hopper's own kernels take only
/// `bf16`, so `f16` reaches cuDNN on every card.
fn check_attention(
    deterministic: bool,
    dtype: DType,
    shape: [usize; 5],
    window: Option<usize>,
    lengths: &[i32],
) -> Result<()> {
    let device = &paceline_cuda::open(0, deterministic)?;
    let [batch, sequence, heads, kv_heads, head_dim] = shape;
    let heads = Heads { batch, sequence, heads, kv_heads, head_dim };
    let mut turns = lengths.iter().cycle();
    let one = |_| turns.by_ref().flat_map(|&len| 0..len).take(sequence).collect::<Vec<_>>();
    let values: Vec<i32> = (0..batch).flat_map(one).collect();
    let positions = &device.allocate(DType::I32, values.len())?;
    positions.write(&values)?;
    let lengths = &Documents::lengths_of(&values);
    let count = lengths.len();
    let documents = (count > 0).then_some(Documents { positions, lengths });
    let visibility = Visibility { causal: true, window, documents, bias: None };

    let fast = attend(heads, visibility, device, dtype)?;
    if count == 0 || paceline_cuda::report().cards[0].architecture == 90 {
        assert_eq!(on_general_kernels(device), [""; 0], "{shape:?}");
    }
    let general = attend(heads, visibility, device, F32)?;
    assert!(on_general_kernels(device).concat().contains("use bf16"));
    for ((got, expected), tolerance) in fast.iter().zip(&general).zip([4e-3, 1e-5, 6e-3]) {
        let error = relative_error(got, expected)?;
        assert!(error < tolerance, "{shape:?} with {count} documents: {got:?} is off by {error}");
    }
    if deterministic {
        for (again, first) in attend(heads, visibility, device, dtype)?.iter().zip(&fast) {
            assert_eq!(relative_error(again, first)?, 0.0, "{shape:?} with {count} documents");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_repeatable_backward_is_cut_by_sequences_or_by_heads() -> Result<()> {
    check_attention(true, F16, [4, 2048, 32, 8, 64], None, &[])?;
    check_attention(true, F16, [2, 4096, 28, 4, 64], Some(1500), &[])
}

#[test]
#[ignore = "needs a GPU"]
fn a_repeatable_backward_is_cut_by_documents_or_by_heads() -> Result<()> {
    check_attention(true, F16, [2, 2048, 32, 8, 64], None, &[700, 1, 48, 2048, 300])?;
    check_attention(true, F16, [2, 4096, 28, 4, 64], None, &[3000, 1, 129, 4096])
}

#[test]
#[ignore = "needs a GPU"]
fn any_number_of_documents_is_taken() -> Result<()> {
    for lengths in [&[2048][..], &[500, 3, 129], &[1, 40, 2, 7], &[1, 1, 1, 2]] {
        for dtype in [BF16, F16] {
            check_attention(false, dtype, [3, 2048, 9, 3, 64], None, lengths)?;
        }
    }
    Ok(())
}

/// An example, and then padding that is longer than a sequence's other documents.
#[test]
#[ignore = "needs a GPU"]
fn padding_is_a_run_of_documents_of_one_token() -> Result<()> {
    let lengths = [&[333][..], &[1; 2500], &[90, 700]].concat();
    for (deterministic, dtype) in [(false, BF16), (true, BF16), (false, F16), (true, F16)] {
        check_attention(deterministic, dtype, [4, 1024, 8, 2, 64], None, &lengths)?;
    }
    check_attention(false, F16, [4, 1024, 8, 2, 64], None, &[1])
}

/// On Hopper: more jobs and blocks than the card runs at once, with and without teams that share a
/// key head, and documents that span more tiles than a warp looks through at once.
#[test]
#[ignore = "needs a GPU"]
fn uneven_documents_are_shared_out_and_summed_in_either_order() -> Result<()> {
    let lengths = [397, 32, 1, 2900, 128, 65, 1, 1, 1203, 255, 64, 5000, 17, 640];
    let shapes =
        [[8, 2048, 32, 8, 64], [2, 4096, 32, 8, 128], [1, 8192, 14, 2, 64], [5, 1152, 7, 7, 128]];
    for (shape, deterministic) in shapes.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        check_attention(deterministic, BF16, shape, None, &lengths)?;
    }
    check_attention(false, BF16, [3, 4096, 16, 4, 128], Some(1000), &lengths)?;
    check_attention(true, BF16, [3, 4096, 16, 4, 64], Some(1000), &[])
}

/// On Hopper these take our own backward: grouped heads, uneven waves, and teams of one block and of
/// more blocks than the card runs at once.
#[test]
#[ignore = "needs a GPU"]
fn the_backward_sums_over_blocks_and_heads() -> Result<()> {
    let shapes =
        [[7, 2048, 9, 3, 64], [3, 2176, 20, 5, 128], [100, 128, 16, 2, 64], [1, 17_408, 4, 2, 64]];
    for shape in shapes {
        check_attention(false, BF16, shape, None, &[])?;
        check_attention(true, BF16, shape, None, &[])?;
    }
    Ok(())
}

/// On Hopper these take our own forward: jobs that span two positions or lack a tile, several waves
/// of teams, and an incomplete one.
#[test]
#[ignore = "needs a GPU"]
fn the_forward_deals_every_tile_to_a_block() -> Result<()> {
    let shapes = [[5, 2048, 14, 7, 128], [37, 640, 35, 5, 64]];
    shapes.into_iter().try_for_each(|shape| check_attention(true, BF16, shape, None, &[]))
}

/// The merged buffer, the output, the gradient and the amax of both, with the rotation `joined` or not.
fn attend_rotated(device: &Device, heads: Heads, joined: bool) -> Result<[Buffer; 5]> {
    let table = &converted(&normal(device, heads.sequence * heads.head_dim, 3)?, F32)?;
    let gradient = &normal(device, heads.tokens() * heads.out_width(), 2)?;
    let output = |dtype, len| filled(device, dtype, len, f32::NAN);
    let merged = heads.tokens() * heads.qkv_width();
    let (qkv, out) = (&normal(device, merged, 1)?, &output(BF16, gradient.len())?);
    let (log_sum_exp, result) =
        (&output(F32, heads.tokens() * heads.heads)?, &output(BF16, merged)?);
    let amaxes = [output(F32, 1)?, output(F32, 1)?];

    let causal = Visibility { causal: true, ..Visibility::default() };
    let forward = Attention {
        rotation: Some(Rotation { table, width: heads.head_dim, positions: None }),
        amax: Some(&amaxes[0]),
        ..Attention::new(heads, causal, [qkv, out, log_sum_exp])
    };
    let backward = AttentionBackward {
        amax: Some(&amaxes[1]),
        ..AttentionBackward::new(forward, gradient, result)
    };
    if joined {
        device.launch(forward)?;
        device.launch(backward)?;
    } else {
        forward.in_parts(qkv, |&part, _| device.launch(part))?;
        backward.in_parts(qkv, |&part, _| device.launch(part))?;
    }
    Ok([qkv, out, result, &amaxes[0], &amaxes[1]].map(Buffer::clone))
}

#[test]
#[ignore = "needs a GPU"]
fn a_joined_rotation_gives_the_bits_of_its_parts() -> Result<()> {
    let device = &paceline_cuda::open(0, true)?;
    for (heads, kv_heads, head_dim) in [(9, 3, 64), (16, 4, 128), (5, 5, 64)] {
        let heads = Heads { batch: 24, sequence: 384, heads, kv_heads, head_dim };
        let (joined, apart) =
            (attend_rotated(device, heads, true)?, attend_rotated(device, heads, false)?);
        for (joined, apart) in joined.iter().zip(&apart) {
            assert_eq!(relative_error(joined, apart)?, 0.0, "{heads:?}: {joined:?}");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn timing_the_algorithms_adds_a_product_only_once() -> Result<()> {
    let (shape, device) = ([1024, 2048, 4096], &paceline_cuda::open(0, false)?);
    let [m, n, k] = shape;
    let operands = [normal(device, k * m, 1)?, normal(device, k * n, 2)?];
    let add = |[left, right]: &[Buffer; 2]| {
        let out = filled(device, F32, m * n, 50.0)?;
        let product = Matmul::new(shape, Operand::outer(left, m), Operand::outer(right, n), &out);
        device.launch(Matmul { addend: Some(&out), ..product }).map(|()| out.clone())
    };
    let (timed, repeated) = (add(&operands)?, add(&operands)?);
    assert_eq!(relative_error(&timed, &repeated)?, 0.0);
    let exact = add(&[converted(&operands[0], F32)?, converted(&operands[1], F32)?])?;
    assert!(relative_error(&timed, &exact)? < 2e-5);
    assert_eq!(on_general_kernels(device), [""; 0]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_large_batch_of_products_runs_in_cublaslt() -> Result<()> {
    let (batch, shape, device) = (64, [512, 512, 64], &paceline_cuda::open(0, false)?);
    let (left, right) =
        (&normal(device, batch * 512 * 64, 1)?, &normal(device, batch * 512 * 64, 2)?);
    let out = &device.allocate(BF16, batch * 512 * 512)?;
    device.launch(BatchedMatmul { batch, shape, majors: [Major::Inner; 2], left, right, out })?;
    assert_eq!(on_general_kernels(device), [""; 0]);
    device.synchronize()
}

/// The warnings about work that a library refused, without any about NVRTC's version.
fn on_general_kernels(device: &Device) -> Vec<String> {
    let mut warnings = paceline_cuda::fallbacks(device);
    warnings.retain(|warning| warning.contains("general kernel"));
    warnings
}
