//! An MLP whose products take SwiGLU along gives the results of one whose kernels run apart.

use paceline::nn::{Block, BlockConfig, FeedForward, FeedForwardConfig, Init, Layer, Mlp, Module};
use paceline::{Context, DType, Device, Result, Tensor};

use crate::common::{GRAIN, backward_at_random, with_bytes_held};

/// The output and all gradients but those of the MLP's biases. With `apart` it has those, which
/// keeps SwiGLU out of the products, but they are zero.
fn results(init: &Init, mlp_width: usize, frozen: &str, apart: bool) -> Result<Vec<Vec<f32>>> {
    let mut config = BlockConfig::new(32, 2);
    (config.mlp, config.mlp_width, config.mlp_bias) = (Mlp::SwiGlu, mlp_width, apart);
    let block = Block::new(&mut init.clone(), &config)?;
    let mut trained = Vec::new();
    for (name, parameter) in block.named_parameters() {
        let is_mlp_bias = name.starts_with("mlp.") && name.ends_with(".bias");
        let values = Tensor::normal(parameter.device(), parameter.shape(), name.len() as u64)?;
        parameter.set(&values.scale(if is_mlp_bias { 0.0 } else { 0.2 })?)?;
        parameter.set_trainable(name != frozen);
        trained.extend((name != frozen && !is_mlp_bias).then_some(parameter));
    }
    let x = Tensor::normal(trained[0].device(), &[3, 7, 32], 1)?.tracked();
    let y = block.forward(&x, &mut Context::training(0))?;
    backward_at_random(&y)?;
    let gradients = trained.iter().map(|parameter| parameter.gradient()?.unwrap().to_vec());
    [y.to_vec(), x.gradient().unwrap().to_vec()].into_iter().chain(gradients).collect()
}

/// FP8 products pad a width that is no multiple of 16, and are then never joined.
#[test]
fn joining_swiglu_with_its_products_changes_no_result() -> Result<()> {
    let device = Device::cpu_with_threads(1)?;
    for (dtype, fp8) in [(DType::F32, false), (DType::BF16, false), (DType::BF16, true)] {
        let init = Init::new(&device, 0).dtype(dtype).fp8(fp8);
        for width in [48, 40, 21] {
            for frozen in ["", "mlp.up.weight", "mlp.down.weight"] {
                let [joined, apart] =
                    [false, true].map(|apart| results(&init, width, frozen, apart));
                assert!(joined? == apart?, "{dtype}, FP8 {fp8}, width {width}, frozen {frozen:?}");
            }
        }
    }
    Ok(())
}

/// An MLP with the same weights whatever its `bias`, which is zero and frozen.
fn mlp(init: &Init, [width, inner_width]: [usize; 2], bias: bool) -> Result<FeedForward> {
    let mut config = FeedForwardConfig::new(width, inner_width, Mlp::SwiGlu);
    config.bias = bias;
    let mlp = FeedForward::new(&mut init.clone(), &config)?;
    for (name, parameter) in mlp.named_parameters() {
        let values = Tensor::normal(parameter.device(), parameter.shape(), name.len() as u64)?;
        let is_weight = name.ends_with("weight");
        parameter.set(&values.scale(if is_weight { 0.1 } else { 0.0 })?)?;
        parameter.set_trainable(is_weight);
    }
    Ok(mlp)
}

/// The output, and the gradients that there are of the input and the weights.
fn mlp_results(mlp: &FeedForward, x: &Tensor) -> Result<Vec<Vec<f32>>> {
    let y = mlp.forward(x, &mut Context::training(0))?;
    backward_at_random(&y)?;
    let of_weights = mlp.parameters().iter().map(|it| it.gradient()).collect::<Result<Vec<_>>>()?;
    [Some(y), x.gradient()].iter().chain(&of_weights).flatten().map(Tensor::to_vec).collect()
}

#[test]
fn an_fp8_mlp_gives_just_the_gradients_that_are_needed() -> Result<()> {
    let device = Device::cpu_with_threads(1)?;
    let init = Init::new(&device, 0).dtype(DType::BF16).fp8(true);
    for wanted in 1..8_u32 {
        let run = |apart| {
            let (mlp, x) = (mlp(&init, [32, 48], apart)?, Tensor::normal(&device, &[21, 32], 1)?);
            let weights = mlp.parameters().into_iter().filter(|it| it.is_trainable());
            weights.zip([2, 4]).for_each(|(weight, bit)| weight.set_trainable(wanted & bit != 0));
            mlp_results(&mlp, &if wanted & 1 != 0 { x.tracked() } else { x })
        };
        let joined = run(false)?;
        assert!(joined == run(true)? && joined.len() as u32 == 1 + wanted.count_ones(), "{wanted}");
    }
    Ok(())
}

#[test]
fn an_fp8_mlp_saves_no_activation() -> Result<()> {
    let (device, [tokens, width, inner]) = (Device::cpu_with_threads(1)?, [64, 32, 256]);
    let mlp = mlp(&Init::new(&device, 0).dtype(DType::BF16).fp8(true), [width, inner], false)?;
    let x = Tensor::normal(&device, &[tokens, width], 1)?;
    let (_, bytes) = with_bytes_held(&device, || mlp.forward(&x, &mut Context::training(0)))?;
    // The input in FP8, the gates and ups, the output, and three scalars.
    assert_eq!(bytes, tokens * (width + 4 * inner + 2 * width) + 3 * GRAIN);
    Ok(())
}

/// Hopper's products then take their scales from a sample of the tokens, which lacks the second.
#[test]
#[ignore = "needs a GPU"]
fn joined_fp8_products_of_a_large_mlp_are_as_close_to_f32_as_separate_ones() -> Result<()> {
    let (device, [tokens, width, inner]) = (Device::cuda_deterministic(0)?, [2001, 128, 2048]);
    let exact = Init::new(&device, 0);
    let fp8 = exact.clone().dtype(DType::BF16).fp8(true);
    for outlier in [1.0, 30.0] {
        let mut values = Tensor::normal(&device, &[tokens, width], 1)?.to_vec()?;
        values[width..2 * width].iter_mut().for_each(|value| *value *= outlier);
        let x = Tensor::new(&device, &[tokens, width], &values)?;
        let run = |init, apart| mlp_results(&mlp(init, [width, inner], apart)?, &x.tracked());
        let (expected, joined, apart) = (run(&exact, true)?, run(&fp8, false)?, run(&fp8, true)?);
        for (index, expected) in expected.iter().enumerate() {
            let [joined, apart] = [&joined, &apart].map(|all| {
                let squares = all[index].iter().zip(expected).map(|(got, it)| (got - it).powi(2));
                squares.sum::<f32>().sqrt()
            });
            assert!(joined <= 1.1 * apart, "{outlier}, result {index}: {joined} against {apart}");
        }
    }
    Ok(())
}
