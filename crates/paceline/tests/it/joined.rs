//! An MLP whose products take SwiGLU along gives the results of one whose kernels run apart.

use paceline::nn::{Block, BlockConfig, Init, Layer, Mlp, Module};
use paceline::{Context, DType, Device, Result, Tensor};

use crate::common::backward_at_random;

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
