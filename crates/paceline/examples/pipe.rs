//! A sequential model, cut over two devices of one process and trained as if it were whole.
//!
//! With the argument `cuda` both partitions are on the first GPU.

use paceline::nn::{Activation, Init, Layer, Linear, Module, Sequential};
use paceline::pipeline::{Pipe, balance_by_size};
use paceline::{Context, Device, Optimizer, OptimizerConfig, Reduce, Result, Tensor};

pub(crate) fn main() -> Result<()> {
    let on_gpu = std::env::args().any(|argument| argument == "cuda");
    // With two GPUs, the second would be Device::cuda(1)?.
    let open = || if on_gpu { Device::cuda(0) } else { Device::cpu_with_threads(1) };
    let devices = [open()?, open()?];
    let init = &mut Init::new(&devices[0], 0);
    let model = Sequential::new()
        .then(Linear::new(init, 2, 20)?)
        .then(Activation::Relu)
        .then(Linear::new(init, 20, 20)?)
        .then(Activation::Relu)
        .then(Linear::new(init, 20, 2)?);
    let x = Tensor::normal(&devices[0], &[32, 2], 1)?;
    let target = x.tanh()?.to_device(&devices[1])?;

    let balance = balance_by_size(&model, &[x.narrow(0, 0..8)?], devices.len())?;
    let pipe = Pipe::new(model, &balance, &devices, 4)?;
    let mut optimizer = Optimizer::new(pipe.parameters(), OptimizerConfig::sgd(0.001))?;
    let mut context = Context::training(0);
    for step in 1..=10 {
        let loss = pipe.forward(&x, &mut context)?.squared_error(&target, Reduce::Sum)?;
        loss.backward()?;
        optimizer.step()?;
        println!("step {step}: loss {:.3}", loss.item()?);
    }
    Ok(())
}
