//! The optimizers, against PyTorch's.

use paceline::nn::{Init, Layer, Linear, Module, Start};
use paceline::{Context, DType, Device, Optimizer, OptimizerConfig, Parameter, Result, Tensor};

use crate::common::{assert_refused, on_both_devices, weights};
use crate::pipeline::assert_close;

on_both_devices!(
    five_steps_end_where_pytorch_does,
    parameters_can_be_on_several_devices,
    absent_and_frozen_gradients_change_nothing,
    master_weights_add_up_steps_that_bf16_cannot_hold,
    an_overflow_skips_its_step_and_halves_the_scale,
    loss_scaling_saves_gradients_that_f16_would_lose,
    a_backward_without_the_loss_scale_is_refused,
    a_gradient_that_is_not_finite_changes_no_weight,
);

fn parameter(device: &Device, shape: &[usize], values: &[f32]) -> Result<Parameter> {
    let parameter = Init::new(device, 0).parameter(shape, Start::Constant(0.0))?;
    parameter.set(&Tensor::new(device, shape, values)?).map(|()| parameter)
}

/// The weights after five steps on `step * sum(m^2) + sum(tanh(m * v))`, and the last gradient norm.
fn five_steps(devices: [&Device; 2], config: OptimizerConfig) -> Result<(Vec<f32>, f32)> {
    let parameters = vec![
        parameter(devices[0], &[2, 2], &[0.5, -1.0, 2.0, 0.25])?,
        parameter(devices[1], &[2], &[1.5, -0.75])?,
    ];
    // One that is named twice is updated once.
    let mut optimizer = Optimizer::new([&parameters[..], &parameters[..1]].concat(), config)?;
    let mut norm = 0.0;
    for step in 1..=5_u8 {
        let (matrix, vector) =
            (parameters[0].tensor()?, parameters[1].tensor()?.to_device(devices[0])?);
        let loss =
            matrix.mul(&matrix)?.scale(step.into())?.add(&matrix.mul(&vector)?.tanh()?)?.sum()?;
        optimizer.scaled(&loss)?.backward()?;
        norm = optimizer.step()?.gradient_norm;
    }
    Ok((weights(&parameters)?, norm))
}

/// Each with what `torch.optim` and `clip_grad_norm_` of PyTorch 2.11 give in `f64`.
fn cases() -> [(OptimizerConfig, [f32; 6], f32); 7] {
    let (sgd, adam, adamw) =
        (OptimizerConfig::sgd(0.05), OptimizerConfig::adam(0.05), OptimizerConfig::adamw(0.05));
    [
        (sgd.clone(), [-0.0687566, -0.0841737, 0.255762, 0.112923, 1.42053, -0.686029], 7.50085),
        (
            sgd.clone().momentum(0.9).weight_decay(0.1),
            [-0.534461, 0.68648, -1.24748, -0.00516866, 1.26266, -0.576737],
            7.75232,
        ),
        (sgd.clip_norm(3.0), [0.280913, -0.657645, 1.37417, 0.216317, 1.4755, -0.723407], 17.6223),
        (adam.clone(), [0.250628, -0.75396, 1.75649, 0.157412, 1.24978, -0.499245], 20.473),
        (
            adam.betas(0.8, 0.95).epsilon(1e-2).weight_decay(0.5),
            [0.24844, -0.749319, 1.75035, 0.12683, 1.25312, -0.503176],
            20.407,
        ),
        (adamw.clone(), [0.24962, -0.751692, 1.75173, 0.156784, 1.24627, -0.497617], 20.4295),
        (
            adamw.weight_decay(0.5).decay_vectors(false).clip_norm(1.0),
            [0.208544, -0.644274, 1.52383, 0.155494, 1.27123, -0.52149],
            18.3718,
        ),
    ]
}

fn five_steps_end_where_pytorch_does(device: &Device) -> Result<()> {
    for (config, expected, expected_norm) in cases() {
        let (found, norm) = five_steps([device; 2], config.clone())?;
        assert_close(&found, &expected, 1e-5);
        assert_close(&[norm], &[expected_norm], 1e-5);
        // A power of two changes no bit in `f32`, of the clipping or the decay either.
        assert_eq!(five_steps([device; 2], config.loss_scaling(1024.0))?, (found, norm));
    }
    Ok(())
}

fn parameters_can_be_on_several_devices(device: &Device) -> Result<()> {
    let (other, [.., (config, expected, _)]) = (Device::cpu_with_threads(1)?, cases());
    for devices in [[device, &other], [&other, device]] {
        assert_close(&five_steps(devices, config.clone())?.0, &expected, 1e-5);
    }
    Ok(())
}

fn absent_and_frozen_gradients_change_nothing(device: &Device) -> Result<()> {
    let all = [(); 4].map(|()| parameter(device, &[1], &[1.0]).unwrap());
    let [used, late, frozen, frozen_later] = &all;
    frozen.set_trainable(false);
    let mut optimizer =
        Optimizer::new(all.to_vec(), OptimizerConfig::adamw(0.125).weight_decay(1.0))?;
    frozen_later.set_trainable(false);
    used.tensor()?.mul(&frozen.tensor()?)?.mul(&frozen_later.tensor()?)?.backward()?;
    assert!(all[1..].iter().all(|parameter| parameter.gradient().unwrap().is_none()));
    assert_eq!(optimizer.step()?.gradient_norm, 1.0);
    assert_close(&weights(&all)?, &[0.75, 1.0, 1.0, 1.0], 1e-6);
    assert!(used.gradient()?.is_none());

    // Adam counts each parameter's own steps, so this one's first is like the other's.
    late.tensor()?.backward()?;
    optimizer.step()?;
    assert_close(&weights(&all)?, &[0.75, 0.75, 1.0, 1.0], 1e-6);

    frozen.set_trainable(true);
    frozen.tensor()?.backward()?;
    assert_refused(optimizer.step(), &["optimizer", "was frozen", "new optimizer"]);
    Ok(())
}

fn master_weights_add_up_steps_that_bf16_cannot_hold(device: &Device) -> Result<()> {
    let weight = Init::new(device, 0).dtype(DType::BF16).parameter(&[], Start::Constant(1.0))?;
    let mut optimizer = Optimizer::new(vec![weight.clone()], OptimizerConfig::sgd(1.0))?;
    optimizer.set_learning_rate(1.0 / 4096.0)?;
    for step in 1..=16_u8 {
        weight.tensor()?.backward()?;
        optimizer.step()?;
        assert_eq!(weight.weights()?.item()?, 1.0 - f32::from(step) / 4096.0);
        assert_eq!(weight.tensor()?.item()?, if step <= 8 { 1.0 } else { 1.0 - 1.0 / 256.0 });
    }
    Ok(())
}

/// A layer in `f16`, and a loss that gives its output a gradient of `slope`.
fn f16_layer(device: &Device, slope: f32) -> Result<(Linear, impl Fn() -> Result<Tensor>)> {
    let layer = Linear::new(&mut Init::new(device, 0).dtype(DType::F16), 1, 1)?.without_bias();
    let (same, x) = (layer.clone(), Tensor::full(device, &[1], 1.0)?);
    Ok((layer, move || same.forward(&x, &mut Context::training(0))?.sum()?.scale(slope)))
}

fn an_overflow_skips_its_step_and_halves_the_scale(device: &Device) -> Result<()> {
    let (layer, loss) = f16_layer(device, 2.0)?;
    let start = weights(&layer.parameters())?[0];
    let mut optimizer =
        Optimizer::new(layer.parameters(), OptimizerConfig::adam(0.25).loss_scaling(65536.0))?;
    for (skipped, scale, moved) in
        [(true, 32768.0, 0.0), (true, 16384.0, 0.0), (false, 16384.0, 0.25)]
    {
        optimizer.scaled(&loss()?)?.backward()?;
        let step = optimizer.step()?;
        assert_eq!(
            (step.skipped, step.gradient_norm == 2.0, optimizer.loss_scale()),
            (skipped, !skipped, scale)
        );
        // Adam's first real step is its learning rate, so the skipped ones have left no trace.
        assert_close(&weights(&layer.parameters())?, &[start - moved], 1e-5);
    }
    Ok(())
}

fn loss_scaling_saves_gradients_that_f16_would_lose(device: &Device) -> Result<()> {
    let tiny = 2_f32.powi(-30);
    let (layer, loss) = f16_layer(device, tiny)?;
    for (scale, expected) in [(1.0, 0.0), (65536.0, tiny)] {
        let mut optimizer =
            Optimizer::new(layer.parameters(), OptimizerConfig::sgd(0.1).loss_scaling(scale))?;
        optimizer.scaled(&loss()?)?.backward()?;
        assert_eq!(optimizer.gradients()?[0].item()?, expected);
        assert_eq!(optimizer.step()?.gradient_norm, expected);
    }
    Ok(())
}

fn a_backward_without_the_loss_scale_is_refused(device: &Device) -> Result<()> {
    let (layer, loss) = f16_layer(device, 1.0)?;
    let mut optimizer =
        Optimizer::new(layer.parameters(), OptimizerConfig::sgd(0.1).loss_scaling(8.0))?;
    assert_eq!(optimizer.step()?.gradient_norm, 0.0);
    for _ in 0..2 {
        let (start, plain) = (layer.state_dict()?, loss()?);
        optimizer.scaled(&plain)?;
        plain.backward()?;
        assert_refused(optimizer.step(), &["optimizer", "scaled(&loss)"]);
        assert_eq!(layer.state_dict()?, start);
        optimizer.scaled(&loss()?)?.backward()?;
        assert_eq!(optimizer.step()?.gradient_norm, 1.0);
    }
    Ok(())
}

fn a_gradient_that_is_not_finite_changes_no_weight(device: &Device) -> Result<()> {
    let all = [parameter(device, &[1], &[1.0])?, parameter(device, &[1], &[2.0])?];
    let config = OptimizerConfig::adamw(0.1).clip_norm(1.0);
    for bad in [f32::NAN, f32::INFINITY] {
        let step = |config| {
            all[0].tensor()?.add(&all[1].tensor()?.scale(bad)?)?.backward()?;
            Optimizer::new(all.to_vec(), config)?.step()
        };
        assert_refused(step(config.clone()), &["optimizer", "no weight was changed"]);
        assert_refused(
            step(config.clone().loss_scaling(1.0)),
            &["optimizer", "no weight was changed"],
        );
        assert!(step(config.clone().skip_non_finite(true))?.skipped);
        assert_eq!(weights(&all)?, [1.0, 2.0]);
    }
    Ok(())
}
