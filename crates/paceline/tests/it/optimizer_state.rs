//! Parameter groups, and an optimizer that is saved and loaded.

use paceline::nn::{Init, Layer, Linear, Module};
use paceline::{
    Context, DType, Device, Layout, Mesh, Optimizer, OptimizerConfig, Result, StateDict, Tensor,
};

use crate::common::{assert_refused, on_both_devices, weights};

on_both_devices!(
    each_group_moves_as_under_an_optimizer_of_its_own,
    a_saved_run_resumes_with_its_bits
);

fn model(device: &Device, seed: u64) -> Result<Vec<Linear>> {
    let init = &mut Init::new(device, seed).dtype(DType::F16);
    Ok(vec![Linear::new(init, 3, 7)?, Linear::new(init, 7, 2)?])
}

fn loss(model: &[Linear], step: u64) -> Result<Tensor> {
    let x = Tensor::normal(model[0].weight().device(), &[5, 3], step)?;
    model.iter().try_fold(x, |x, layer| layer.forward(&x, &mut Context::training(0))?.tanh())?.sum()
}

fn grouped(model: &[Linear]) -> OptimizerConfig {
    OptimizerConfig::adamw(0.01)
        .group(&model[1].parameters(), OptimizerConfig::sgd(0.1).momentum(0.9))
}

fn each_group_moves_as_under_an_optimizer_of_its_own(device: &Device) -> Result<()> {
    let (together, apart) = (model(device, 0)?, model(device, 0)?);
    let mut one = Optimizer::new(together.parameters(), grouped(&together))?;
    let mut two = [
        Optimizer::new(apart[0].parameters(), OptimizerConfig::adamw(0.01))?,
        Optimizer::new(apart[1].parameters(), OptimizerConfig::sgd(0.1).momentum(0.9))?,
    ];
    for step in 1..=3 {
        loss(&together, step)?.backward()?;
        one.step()?;
        loss(&apart, step)?.backward()?;
        let rates = [0.02 / step as f64, 0.3 / step as f64];
        one.set_learning_rates(&rates)?;
        for (optimizer, rate) in two.iter_mut().zip(rates) {
            optimizer.step()?;
            optimizer.set_learning_rate(rate)?;
        }
    }
    assert_eq!(weights(&together.parameters())?, weights(&apart.parameters())?);
    assert_refused(one.set_learning_rate(0.1), &["2 learning rates", "set_learning_rates"]);
    Ok(())
}

#[test]
fn groups_that_make_no_sense_are_refused() -> Result<()> {
    let device = Device::cpu_with_threads(1)?;
    let (own, other, sgd) = (model(&device, 0)?, model(&device, 1)?, OptimizerConfig::sgd(0.1));
    for (parameters, config, words) in [
        (other.parameters(), sgd.clone(), "was not given"),
        (own.parameters(), sgd.clone(), "in two groups"),
        (own[0].parameters(), sgd.clone().clip_norm(1.0), "whole optimizer"),
        (own[0].parameters(), sgd.momentum(2.0), "momentum is 2"),
    ] {
        let config = grouped(&own).group(&parameters, config);
        assert_refused(Optimizer::new(own.parameters(), config), &["optimizer", words]);
    }
    Ok(())
}

/// Takes `steps`, after loading `saved` if there is any, and gives the model's and the optimizer's
/// state. The first steps overflow, so the counts of updates lag and the loss scale moves.
fn run(
    mesh: &Mesh,
    device: &Device,
    saved: Option<&[StateDict; 2]>,
    steps: std::ops::Range<u64>,
) -> Result<[StateDict; 2]> {
    let model = model(device, steps.start)?;
    let config = grouped(&model).loss_scaling(65536.0);
    let mut optimizer = Optimizer::distributed(model.parameters(), config, mesh)?;
    if let Some([weights, state]) = saved {
        model.load_state_dict(weights)?;
        optimizer.load_state_dict(state)?;
    }
    for step in steps {
        // Only the first data rank has samples, so that the data degree changes no sum.
        if mesh.data().rank() == 0 {
            optimizer.scaled(&loss(&model, step)?)?.backward()?;
        }
        optimizer.step()?;
    }
    Ok([model.state_dict()?, optimizer.state_dict()?])
}

fn a_saved_run_resumes_with_its_bits(device: &Device) -> Result<()> {
    let (folder, mesh) = (tempfile::tempdir().unwrap(), Mesh::single());
    let (path, [weights, state]) = (folder.path().join("state"), run(&mesh, device, None, 0..6)?);
    assert!(state.names().take(3).eq(["0.first_moment", "0.second_moment", "0.updates"]));
    assert!((1.0..6.0).contains(&state.get("3.updates", device)?.to_vec()?[0]));
    state.save(&path)?;
    let saved = [weights, StateDict::load(&path)?];
    assert_eq!(run(&mesh, device, Some(&saved), 6..9)?, run(&mesh, device, None, 0..9)?);

    let model = model(device, 0)?;
    let load = |config| Optimizer::new(model.parameters(), config)?.load_state_dict(&saved[1]);
    assert_refused(load(OptimizerConfig::adamw(0.1)), &["has no 2.first_moment"]);
    assert_refused(load(grouped(&model)), &["optimizer has no loss_scale"]);
    Ok(())
}

#[test]
fn it_resumes_under_another_data_degree() -> Result<()> {
    let on = |data, saved, steps: std::ops::Range<u64>| {
        Mesh::on_threads(Layout::default().data(data), |mesh| {
            run(mesh, &Device::cpu_with_threads(1)?, saved, steps.clone())
        })
    };
    let (saved, expected) = (on(2, None, 0..6)?.remove(1), on(1, None, 0..9)?.remove(0));
    assert!(on(3, Some(&saved), 6..9)?.iter().all(|found| *found == expected));
    Ok(())
}
