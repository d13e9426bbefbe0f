//! Every policy gives the plain run's bits, and saves the bytes that it promises.

use paceline::nn::{Block, BlockConfig, Init, Layer, Mlp, NormKind, Rotary};
use paceline::{Context, DType, Device, Result, Tensor, recompute};

use crate::common::{
    GRAIN, backward_at_random, bits, disturb, gradient_bits, on_both_devices, with_bytes_held,
};

on_both_devices!(
    each_policy_in_f32_gives_the_plain_bits_and_saves_its_bytes,
    each_policy_in_bf16_gives_the_plain_bits_and_saves_its_bytes,
    each_policy_in_fp8_gives_the_plain_bits_and_saves_its_bytes,
    recomputed_blocks_lower_the_peak,
);

const SHAPE: [usize; 3] = [2, 16, WIDTH];
const TOKENS: usize = 32;
const WIDTH: usize = 64;
const MLP_WIDTH: usize = 96;
const HEADS: usize = 2;

#[derive(Clone, Copy, Debug, Default)]
struct Policy {
    norms: bool,
    activation: bool,
    block: bool,
}

fn forward(blocks: &[Block], x: &Tensor, policy: Policy) -> Result<Tensor> {
    let context = &mut Context::training(5);
    blocks.iter().try_fold(x.clone(), |x, block| {
        let mut block = block.clone();
        (block.recompute.norms, block.recompute.activation) = (policy.norms, policy.activation);
        let mut region = || block.forward(&x, context);
        if policy.block { recompute(region) } else { region() }
    })
}

/// The bytes that each of two blocks holds after forward, and the bits of all results.
fn run(
    init: &Init,
    config: &BlockConfig,
    x: &Tensor,
    policy: Policy,
) -> Result<(usize, Vec<Vec<u32>>)> {
    let blocks =
        vec![Block::new(&mut init.scope("a"), config)?, Block::new(&mut init.scope("b"), config)?];
    disturb(&blocks)?;
    let x = x.tracked();
    let (y, held) = with_bytes_held(&x.device(), || forward(&blocks, &x, policy))?;
    backward_at_random(&y)?;
    Ok((
        held / 2,
        [vec![bits(&y)?, bits(&x.gradient().unwrap())?], gradient_bits(&blocks)?].concat(),
    ))
}

/// Blocks like GPT-2's and like Qwen 3's, with and without dropout.
fn configs(device: &Device) -> Result<Vec<BlockConfig>> {
    let mut gpt = BlockConfig::new(WIDTH, HEADS);
    gpt.mlp_width = MLP_WIDTH;
    let mut qwen = gpt.clone();
    (qwen.norm, qwen.mlp, qwen.attention.head_norm) = (NormKind::Rms, Mlp::SwiGlu, Some(1e-6));
    qwen.attention.rotary = Some(Rotary::new(device, &[0.3; WIDTH / HEADS / 2], SHAPE[1])?);
    let mut all = vec![gpt.clone(), qwen.clone(), gpt, qwen];
    all[2..].iter_mut().for_each(|config| (config.dropout, config.attention.dropout) = (0.1, 0.1));
    Ok(all)
}

fn check_policies(device: &Device, dtype: DType, fp8: bool) -> Result<()> {
    let init = Init::new(device, 0).dtype(dtype).fp8(fp8);
    let x = Tensor::normal(device, &SHAPE, 1)?.to_dtype(dtype)?;
    let floats = |width: usize| TOKENS * width * dtype.size();
    // What a linear layer saves of its input. In FP8 that is a byte an element, and a scale.
    let saved = |width: usize| if fp8 { TOKENS * width + GRAIN } else { floats(width) };
    for config in configs(device)? {
        let (plain_bytes, plain_bits) = run(&init, &config, &x, Policy::default())?;
        // Head norms keep their input too, and SwiGLU's input has two halves.
        let doubled = if config.mlp == Mlp::SwiGlu { 2 } else { 1 };
        let attention = doubled * floats(3 * WIDTH) + floats(WIDTH) + TOKENS * HEADS * 4;
        // In FP8, attention's output also has its maximum, and no copy in FP8.
        let attention = attention + if fp8 { GRAIN } else { 0 };
        let mlp = doubled * floats(MLP_WIDTH) + saved(MLP_WIDTH);
        assert_eq!(
            plain_bytes,
            2 * saved(WIDTH) + attention + mlp + 2 * floats(WIDTH),
            "{config:?}"
        );

        for choice in 1..8 {
            let policy = Policy {
                norms: choice & 1 != 0,
                activation: choice & 2 != 0,
                block: choice & 4 != 0,
            };
            let (bytes, bits) = run(&init, &config, &x, policy)?;
            assert!(bits == plain_bits, "{policy:?} changes the bits of {config:?}");
            let saving = usize::from(policy.norms) * 2 * saved(WIDTH)
                + usize::from(policy.activation) * saved(MLP_WIDTH);
            let expected = if policy.block { floats(WIDTH) } else { plain_bytes - saving };
            assert_eq!(bytes, expected, "{policy:?} in {config:?}");
        }
    }
    Ok(())
}

fn each_policy_in_f32_gives_the_plain_bits_and_saves_its_bytes(device: &Device) -> Result<()> {
    check_policies(device, DType::F32, false)
}

fn each_policy_in_bf16_gives_the_plain_bits_and_saves_its_bytes(device: &Device) -> Result<()> {
    check_policies(device, DType::BF16, false)
}

fn each_policy_in_fp8_gives_the_plain_bits_and_saves_its_bytes(device: &Device) -> Result<()> {
    check_policies(device, DType::BF16, true)
}

/// Backward brings back one block at a time, and not all of them.
fn recomputed_blocks_lower_the_peak(device: &Device) -> Result<()> {
    let blocks = vec![Block::new(&mut Init::new(device, 0), &BlockConfig::new(16, 2))?; 16];
    let x = Tensor::normal(device, &[64, 16, 16], 1)?;
    let peak_after =
        |policy| forward(&blocks, &x, policy)?.sum()?.backward().map(|()| device.peak_bytes());
    let lower = peak_after(Policy { block: true, ..Policy::default() })?;
    // A plain block holds 16 tensors like its input, and a recomputed one only that.
    assert!(peak_after(Policy::default())? - lower > 16 * 10 * x.len() * 4);
    Ok(())
}

/// A block like Llama's and its input, large enough for the kernels that serve only real sizes.
fn large(device: &Device, dtype: DType) -> Result<(BlockConfig, Tensor)> {
    let mut config = BlockConfig::new(512, 8);
    (config.norm, config.mlp, config.mlp_bias) = (NormKind::Rms, Mlp::SwiGlu, false);
    (config.attention.qkv_bias, config.attention.out_bias) = (false, false);
    config.attention.rotary = Some(Rotary::new(device, &[0.3; 32], 1024)?);
    Ok((config, Tensor::normal(device, &[8, 1024, 512], 1)?.to_dtype(dtype)?))
}

#[test]
#[ignore = "needs a GPU"]
fn at_real_sizes_each_policy_gives_the_plain_bits() -> Result<()> {
    let device = Device::cuda_deterministic(0)?;
    let (config, x) = large(&device, DType::BF16)?;
    for fp8 in [false, true] {
        let init = Init::new(&device, 0).dtype(DType::BF16).fp8(fp8);
        let (_, plain) = run(&init, &config, &x, Policy::default())?;
        let cheap = Policy { norms: true, activation: true, block: false };
        for policy in [cheap, Policy { block: true, ..Policy::default() }] {
            assert!(run(&init, &config, &x, policy)?.1 == plain, "{policy:?} with FP8 {fp8}");
        }
    }
    Ok(())
}

/// `f32` takes none of the fused Hopper kernels, so it is their reference.
#[test]
#[ignore = "needs a GPU"]
fn at_real_sizes_the_fastest_kernels_give_the_gradients_of_f32() -> Result<()> {
    let device = Device::cuda(0)?;
    let results = |dtype| {
        let (config, x) = large(&device, dtype)?;
        let (block, x) =
            (Block::new(&mut Init::new(&device, 0).dtype(dtype), &config)?, x.tracked());
        backward_at_random(&block.forward(&x, &mut Context::training(0))?)?;
        Result::<_>::Ok([vec![bits(&x.gradient().unwrap())?], gradient_bits(&block)?].concat())
    };
    let value = |bits: &u32| f64::from(f32::from_bits(*bits));
    for (index, (found, exact)) in
        results(DType::BF16)?.iter().zip(results(DType::F32)?).enumerate()
    {
        let squares = |term: &dyn Fn(f64, f64) -> f64| {
            found.iter().zip(&exact).map(|(a, b)| term(value(a), value(b)).powi(2)).sum::<f64>()
        };
        let error = (squares(&|a, b| a - b) / squares(&|_, b| b)).sqrt();
        assert!(error < 3e-2, "gradient {index} is off by {error}");
    }
    Ok(())
}
