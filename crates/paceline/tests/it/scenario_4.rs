//! Eight linear layers under interleaved 1F1B, layer `i` on rank `i` mod the ranks.

use paceline::nn::{Init, Layer, Linear, Module, Sequential};
use paceline::pipeline::{Pipeline, Schedule, Stage};
use paceline::{Context, Device, Layout, Mesh, Optimizer, OptimizerConfig, Result, Tensor};

use crate::pipeline::{assert_close, gradients};
use crate::ranks::on_every_transport;

on_every_transport!(
    scenario_4_four_ranks_with_two_stages_each,
    Layout::default().pipeline(4),
    check
);
on_every_transport!(
    scenario_4_two_ranks_with_four_stages_each,
    Layout::default().pipeline(2),
    check
);

fn layer(device: &Device, index: usize) -> Result<Linear> {
    Linear::new(&mut Init::new(device, index as u64), 4, 4)
}

fn mean_of_squares(output: &Tensor) -> Result<Tensor> {
    output.mul(output)?.mean()
}

fn check(mesh: &Mesh, device: &Device) -> Result<()> {
    // Beside 4 and 12: fewer than the ranks, no multiple of them, and more than the rows.
    [4, 12, 1, 3, 5, 7, 20]
        .into_iter()
        .try_for_each(|micro_batches| check_step(mesh, device, micro_batches))
}

fn check_step(mesh: &Mesh, device: &Device, micro_batches: usize) -> Result<()> {
    let (rank, ranks) = (mesh.pipeline().rank(), mesh.pipeline().size());
    let pipeline =
        Pipeline::new(mesh, device, Schedule::Interleaved, 8 / ranks)?.micro_batches(micro_batches);
    assert!(pipeline.stages().eq((rank..8).step_by(ranks).map(Stage)));
    let holds = |stage| pipeline.stages().any(|own| own == stage);
    let (is_first, is_last) =
        (holds(pipeline.stage_map().first()), holds(pipeline.stage_map().last()));
    assert_eq!((is_first, is_last), (rank == 0, rank == ranks - 1));

    let all: Vec<Linear> = (0..8).map(|index| layer(device, index)).collect::<Result<_>>()?;
    let plain = all.iter().cloned().fold(Sequential::new(), Sequential::then);
    let own: Vec<Linear> =
        pipeline.stages().map(|stage| layer(device, stage.0)).collect::<Result<_>>()?;
    let (batch, context) = ([Tensor::normal(device, &[12, 4], 9)?], &mut Context::training(0));
    let check_loss = |loss: Option<Tensor>, expected: Tensor| {
        assert_eq!(loss.is_some(), is_last);
        loss.inspect(|loss| {
            assert_close(&loss.to_vec().unwrap(), &expected.to_vec().unwrap(), 1e-5)
        });
    };

    let plain_loss = mean_of_squares(&plain.forward(&batch[0], context)?)?;
    plain_loss.backward()?;
    check_loss(
        pipeline.step(&own, &batch, context, |outputs, _| mean_of_squares(&outputs[0]))?,
        plain_loss,
    );
    for (stage, layer) in pipeline.stages().zip(&own) {
        assert_close(&gradients(layer)?, &gradients(&all[stage.0])?, 1e-5);
    }

    for parameters in [plain.parameters(), own.parameters()] {
        Optimizer::new(parameters, OptimizerConfig::sgd(1.0))?.step()?;
    }
    for (stage, stepped) in pipeline.stages().zip(&own) {
        let weights = |layer: &Linear| layer.weight().weights()?.to_vec();
        assert_close(&weights(stepped)?, &weights(&all[stage.0])?, 1e-6);
        assert_ne!(weights(stepped)?, weights(&layer(device, stage.0)?)?);
    }

    let loss =
        pipeline.evaluate(&own, &batch, context, |outputs, _| mean_of_squares(&outputs[0]))?;
    check_loss(loss, mean_of_squares(&plain.forward(&batch[0], context)?)?);
    assert!(own.parameters().iter().all(|parameter| parameter.gradient().unwrap().is_none()));
    Ok(())
}
