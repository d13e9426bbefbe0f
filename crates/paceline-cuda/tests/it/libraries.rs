//! What cuBLASLt and cuDNN do only at sizes that would be slow on the CPU: timing algorithms, and
//! cutting attention into parts. The general kernels in `f32`, which the table holds against the
//! CPU, are the reference.

use paceline_device::DType::{self, BF16, F32};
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
    device.launch(Random {
        out,
        rows: 1,
        columns,
        key,
        first_index: 0,
        index_stride: 0,
        distribution,
    })?;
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

/// The output, the logarithmic sums and the gradient.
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
    let [out, log_sums, qkv_gradient] = &results;
    let forward = Attention { heads, visibility, dropout: None, qkv, out, log_sums };
    device.launch(forward)?;
    device.launch(AttentionBackward { forward, gradient, out: qkv_gradient })?;
    Ok(results)
}

/// Documents have the `lengths` in turn; none means no masking.
fn check_attention(
    deterministic: bool,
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
    let count = values.iter().filter(|&&position| position == 0).count();
    let documents = (count > 0).then_some(Documents { positions, count });
    let visibility = Visibility { causal: true, window, documents, bias: None };

    let fast = attend(heads, visibility, device, BF16)?;
    if count == 0 || paceline_cuda::report().cards[0].architecture == 90 {
        assert_eq!(paceline_cuda::fallbacks(device), [""; 0], "{shape:?}");
    }
    let general = attend(heads, visibility, device, F32)?;
    assert!(paceline_cuda::fallbacks(device).concat().contains("use bf16"));
    for ((got, expected), tolerance) in fast.iter().zip(&general).zip([4e-3, 1e-5, 6e-3]) {
        let error = relative_error(got, expected)?;
        assert!(error < tolerance, "{shape:?} with {count} documents: {got:?} is off by {error}");
    }
    if deterministic {
        for (again, first) in attend(heads, visibility, device, BF16)?.iter().zip(&fast) {
            assert_eq!(relative_error(again, first)?, 0.0, "{shape:?} with {count} documents");
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_repeatable_backward_is_cut_by_sequences_or_by_heads() -> Result<()> {
    check_attention(true, [4, 2048, 32, 8, 64], None, &[])?;
    check_attention(true, [2, 4096, 28, 4, 64], Some(1500), &[])
}

#[test]
#[ignore = "needs a GPU"]
fn a_repeatable_backward_is_cut_by_documents_or_by_heads() -> Result<()> {
    check_attention(true, [2, 2048, 32, 8, 64], None, &[700, 1, 48, 2048, 300])?;
    check_attention(true, [2, 4096, 28, 4, 64], None, &[3000, 1, 129, 4096])
}

#[test]
#[ignore = "needs a GPU"]
fn any_number_of_documents_is_taken() -> Result<()> {
    for lengths in [&[2048][..], &[500, 3, 129], &[1, 40, 2, 7], &[1, 1, 1, 2]] {
        check_attention(false, [3, 2048, 9, 3, 64], None, lengths)?;
    }
    Ok(())
}

/// On Hopper these take our own backward: grouped heads, uneven waves, and teams of one block and of
/// more blocks than the card runs at once.
#[test]
#[ignore = "needs a GPU"]
fn the_fastest_backward_sums_over_blocks_and_heads() -> Result<()> {
    let shapes =
        [[7, 2048, 9, 3, 64], [3, 2176, 20, 5, 128], [100, 128, 16, 2, 64], [1, 17_408, 4, 2, 64]];
    shapes.into_iter().try_for_each(|shape| check_attention(false, shape, None, &[]))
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
    assert_eq!(paceline_cuda::fallbacks(device), [""; 0]);
    Ok(())
}
