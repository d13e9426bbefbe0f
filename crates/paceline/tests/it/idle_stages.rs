//! Pipeline ranks that have nothing to train.

use paceline::nn::{Activation, Init, Layer, Linear, Module, Sequential};
use paceline::pipeline::{Pipeline, Schedule};
use paceline::{Context, Device, Error, Layout, Mesh, Optimizer, OptimizerConfig, Result, Tensor};

use crate::common::{assert_refused, weights};
use crate::ranks::on_every_transport;

on_every_transport!(they_step_in_time_with_the_others, Layout::default().pipeline(5), train);

/// Five stages, of which the first and the last have no parameters, and the third frozen ones.
fn stages(device: &Device) -> Result<[Box<dyn Layer>; 5]> {
    let init = &mut Init::new(device, 0);
    let frozen = Linear::new(init, 4, 4)?;
    frozen.parameters().iter().for_each(|parameter| parameter.set_trainable(false));
    Ok([
        Box::new(Activation::Gelu),
        Box::new(Linear::new(init, 3, 4)?),
        Box::new(frozen),
        Box::new(Linear::new(init, 4, 2)?),
        Box::new(Activation::Silu),
    ])
}

fn train(mesh: &Mesh, device: &Device) -> Result<()> {
    let rank = mesh.pipeline().rank();
    let whole = stages(device)?.into_iter().fold(Sequential::new(), Sequential::then);
    let own = &stages(device)?[rank..=rank];
    let config = OptimizerConfig::adamw(0.1).clip_norm(0.01).loss_scaling(8.0);
    let mut whole_optimizer = Optimizer::new(whole.parameters(), config.clone())?;
    let mut optimizer = Optimizer::distributed(own[0].parameters(), config, mesh)?;
    let pipeline = Pipeline::new(mesh, device, Schedule::OneFOneB, 1)?.micro_batches(1);
    let (x, context) = ([Tensor::normal(device, &[6, 3], 1)?], &mut Context::training(0));

    // The second step overflows, so every rank has to skip it and halve its scale.
    for slope in [1.0, f32::INFINITY, 2.0] {
        let loss = |y: &Tensor| y.mean()?.scale(slope);
        whole_optimizer.scaled(&loss(&whole.forward(&x[0], context)?)?)?.backward()?;
        pipeline.step(own, &x, context, |y, _| optimizer.scaled(&loss(&y[0])?))?;
        let (found, expected) = (optimizer.step()?, whole_optimizer.step()?);
        assert_eq!(found.skipped, slope.is_infinite());
        assert!(found.skipped || found == expected, "{found:?} is not {expected:?}");
        assert_eq!(optimizer.loss_scale(), whole_optimizer.loss_scale());
    }
    let expected = weights(&whole.layers()[rank].parameters())?;
    assert_eq!(weights(&own[0].parameters())?, expected);
    Ok(())
}

#[test]
fn a_pipeline_without_any_parameter_is_refused_on_every_rank() -> Result<()> {
    Mesh::on_threads(Layout::default().pipeline(2), |mesh| {
        let made = Optimizer::distributed(Vec::new(), OptimizerConfig::sgd(0.1), mesh);
        assert_refused(made, &["optimizer", "no parameters"]);
        Ok::<_, Error>(())
    })
    .map(drop)
}
