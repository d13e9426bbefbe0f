//! A tensor in FP8, and five FP8 linear layers that train under Adam.
//!
//! With the argument `cuda` it runs on the first GPU.

use paceline::nn::{Activation, Init, Layer, Linear, Module, Sequential};
use paceline::{
    Context, DType, Device, Fp8Tensor, Optimizer, OptimizerConfig, Reduce, Result, Tensor,
};

pub(crate) fn main() -> Result<()> {
    let on_gpu = std::env::args().any(|argument| argument == "cuda");
    let device = if on_gpu { Device::cuda(0) } else { Device::cpu() }?;
    let x = Tensor::normal(&device, &[50, 128], 1)?;
    let small = Fp8Tensor::new(&x, DType::F8E4M3)?;
    let error = small.to_tensor()?.squared_error(&x, Reduce::Mean)?.sqrt()?;
    println!(
        "maximum {:.3}, scale {:.5}, rounding error {:.4}",
        small.maximum()?,
        small.scale()?,
        error.item()?
    );

    let init = &mut Init::new(&device, 0).fp8(true);
    let mut model = Sequential::new().then(Linear::new(init, 128, 128)?);
    for _ in 1..5 {
        model = model.then(Activation::Relu).then(Linear::new(init, 128, 128)?);
    }
    let mut optimizer = Optimizer::new(model.parameters(), OptimizerConfig::adam(0.002))?;
    let mut context = Context::training(0);
    for step in 1..=100 {
        let loss = model.forward(&x, &mut context)?.squared_error(&x, Reduce::Mean)?;
        loss.backward()?;
        optimizer.step()?;
        if step % 10 == 0 {
            println!("step {step}: loss {:.4}", loss.item()?);
        }
    }
    Ok(())
}
