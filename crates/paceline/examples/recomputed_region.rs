//! A region of a model, run with and without recomputation: less memory, and the same gradients.
//!
//! With the argument `cuda` it runs on the first GPU.

use paceline::nn::{Dropout, Init, Layer, Linear, Module, Recomputed, Sequential};
use paceline::{Context, DType, Device, Result, Tensor};

pub(crate) fn main() -> Result<()> {
    let on_gpu = std::env::args().any(|argument| argument == "cuda");
    let device = if on_gpu { Device::cuda_deterministic(0) } else { Device::cpu() }?;
    let (recomputed, plain) = (model(&device, 0, true)?, model(&device, 1, false)?);
    plain.load_state_dict(&recomputed.state_dict()?)?;

    let x = Tensor::normal(&device, &[10, 10], 2)?.to_dtype(DType::F16)?;
    let mut gradients = Vec::new();
    for (name, model) in [("recomputed", recomputed), ("plain", plain)] {
        let before = device.live_bytes();
        let y = model.forward(&x, &mut Context::training(3))?;
        println!("{name}: {} bytes held after forward", device.live_bytes() - before);
        y.sum()?.backward()?;
        gradients.push(model.parameters()[0].gradient()?.map(|first| first.to_vec()).transpose()?);
    }
    assert_eq!(gradients[0], gradients[1]);
    println!("the first layer's gradients are equal");
    Ok(())
}

fn model(device: &Device, seed: u64, recompute: bool) -> Result<Sequential> {
    let init = &mut Init::new(device, seed).dtype(DType::F16);
    let mut linear = || Linear::new(init, 10, 10);
    let mut region =
        Recomputed::new(Sequential::new().then(linear()?).then(linear()?).then(Dropout::new(0.1)));
    region.enabled = recompute;
    Ok(Sequential::new().then(linear()?).then(region).then(linear()?))
}
