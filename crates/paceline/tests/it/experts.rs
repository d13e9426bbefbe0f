//! A layer of experts against the same mathematics from plain ops.

use paceline::nn::{Balance, Experts, ExpertsConfig, Init, Layer, Lora, Module};
use paceline::{Context, DType, Device, Layout, Mesh, Optimizer, OptimizerConfig, Result, Tensor};

use crate::common::{assert_refused, backward_at_random, disturb, on_both_devices};

on_both_devices!(it_computes_what_plain_ops_do, its_memory_does_not_depend_on_the_choices);

const WIDTH: usize = 64;
const INNER: usize = 80;
const EXPERTS: usize = 5;
const TOKENS: usize = 150;

fn layer(init: &mut Init) -> Result<Experts> {
    Experts::new(init, &ExpertsConfig::new(WIDTH, INNER, EXPERTS, 2))
}

/// Positive inputs, and with `skewed` a router that gives all tokens to the first two experts.
fn inputs(layer: &Experts, device: &Device, skewed: bool) -> Result<Tensor> {
    let step = if skewed { 0.02 } else { 0.0 };
    let router = &layer.parameters()[0];
    let slope: Vec<f32> = (0..EXPERTS * WIDTH).map(|at| -step * (at / WIDTH) as f32).collect();
    let noise = Tensor::normal(device, router.shape(), 3)?.scale(if skewed { 0.0 } else { 0.3 })?;
    router.set(&noise.add(&Tensor::new(device, router.shape(), &slope)?)?)?;
    Ok(Tensor::normal(device, &[1, TOKENS, WIDTH], 1)?.sigmoid()?.tracked())
}

/// Every expert on every token, with zeros as the weights of those that are not chosen.
fn plainly(layer: &Experts, x: &Tensor) -> Result<Tensor> {
    let weights = layer.parameters().iter().map(|it| it.tensor()).collect::<Result<Vec<_>>>()?;
    let x = x.reshape(&[TOKENS, WIDTH])?;
    let times = |x: &Tensor, matrix: usize, rows| {
        x.matmul(&weights[matrix].narrow(0, rows)?.transpose(0, 1)?)
    };
    let logits = times(&x, 0, 0..EXPERTS)?;
    let is_chosen =
        |row: &[f32], own: f32| f32::from(row.iter().filter(|&&it| it > own).count() < 2);
    let mask: Vec<f32> = logits
        .to_vec()?
        .chunks(EXPERTS)
        .flat_map(|row| row.iter().map(|&own| is_chosen(row, own)))
        .collect();
    let chosen = logits.exp()?.mul(&Tensor::new(&x.device(), logits.shape(), &mask)?)?;
    let total = chosen.matmul(&Tensor::full(&x.device(), &[EXPERTS, 1], 1.0)?)?;
    let mut out = x.scale(0.0)?;
    for expert in 0..EXPERTS {
        let part = |half: usize| {
            times(&x, 1, (2 * expert + half) * INNER..(2 * expert + half + 1) * INNER)
        };
        let activation = part(0)?.sigmoid()?.mul(&part(0)?)?.mul(&part(1)?)?;
        let made = times(&activation, 2, expert * WIDTH..(expert + 1) * WIDTH)?;
        out = out.add(&made.mul(&chosen.narrow(1, expert..expert + 1)?.div(&total)?)?)?;
    }
    out.reshape(&[1, TOKENS, WIDTH])
}

/// The output, and the gradients of the input and of each parameter.
fn results(layer: &Experts, x: &Tensor, out: Tensor) -> Result<Vec<Vec<f32>>> {
    backward_at_random(&out)?;
    let gradients = layer.parameters().into_iter().map(|it| it.gradient()?.unwrap().to_vec());
    let all = [out.to_vec(), x.gradient().unwrap().to_vec()].into_iter().chain(gradients).collect();
    layer.clear_gradients();
    all
}

fn it_computes_what_plain_ops_do(device: &Device) -> Result<()> {
    // In fewer bits only the skewed router is sure to make the same choices.
    let forms = [(DType::F32, false, 1e-5), (DType::BF16, false, 0.03), (DType::BF16, true, 0.2)];
    for ((dtype, fp8, tolerance), skewed) in
        forms.map(|it| (it, true)).into_iter().chain([(forms[0], false)])
    {
        let exact = layer(&mut Init::new(device, 0))?;
        let x = inputs(&exact, device, skewed)?;
        let expected = results(&exact, &x, plainly(&exact, &x)?)?;
        let layer = layer(&mut Init::new(device, 0).dtype(dtype).fp8(fp8))?;
        let (x, balance) = (inputs(&layer, device, skewed)?, Balance::new(device, EXPERTS)?);
        let out = layer.forward(&x, &mut Context::training(0).balancing(&balance, 0.0))?;
        assert_eq!(balance.take()?.1 == [150, 150, 0, 0, 0], skewed);
        for (found, expected) in results(&layer, &x, out)?.iter().zip(&expected) {
            let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            let relative = (error / expected.iter().map(|it| it * it).sum::<f32>()).sqrt();
            assert!(relative < tolerance, "{relative} in {dtype}, {fp8}, {skewed}");
        }
    }
    Ok(())
}

fn its_memory_does_not_depend_on_the_choices(device: &Device) -> Result<()> {
    let layer = layer(&mut Init::new(device, 0))?;
    disturb(&layer)?;
    let mut peaks = Vec::new();
    for skewed in [false, false, true] {
        backward_at_random(
            &layer.forward(&inputs(&layer, device, skewed)?, &mut Context::training(0))?,
        )?;
        peaks.push(device.peak_bytes());
    }
    assert_eq!(peaks[1], peaks[2]);
    Ok(())
}

#[test]
fn misuse_is_refused() -> Result<()> {
    let device = &Device::cpu()?;
    let init = &mut Init::new(device, 0);
    assert_refused(Experts::new(init, &ExpertsConfig::new(4, 4, 3, 4)), &["top_k is 4"]);
    assert_refused(Experts::new(init, &ExpertsConfig::new(4, 4, 0, 0)), &["their number is 0"]);
    let (mut whole, mut lora) = (layer(init)?, Lora::new(2));
    lora.dropout = 0.1;
    assert_refused(whole.add_adapters(init, |_| Some(lora.clone())), &["experts.up", "dropout"]);
    let (x, context) = (inputs(&whole, device, false)?, Context::training(0));
    assert_refused(whole.forward(&x, &mut context.with_lengths(&[1, 2])), &["lengths"]);
    assert_refused(
        whole.forward(&x, &mut context.balancing(&Balance::new(device, 4)?, 1.0)),
        &["is for 4"],
    );
    assert_refused(
        Mesh::on_threads(Layout::default().data(3).expert(2), |_| Ok(())),
        &["does not divide"],
    );
    Mesh::on_threads(Layout::default().data(2).expert(2), |mesh| {
        let init = &mut Init::new(&Device::cpu()?, 0).expert_parallel(mesh.experts());
        assert_refused(layer(init), &["2 ranks cannot share out 5", "[1, 5]"]);
        let shared_out = Experts::new(init, &ExpertsConfig::new(4, 4, 4, 1))?;
        assert_refused(
            Optimizer::new(shared_out.parameters(), OptimizerConfig::adam(0.1)),
            &["Mesh::experts"],
        );
        Ok(())
    })
    .map(drop)
}
