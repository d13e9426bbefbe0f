//! Norm recomputation on eight ranks: tensor 2 x pipeline 2 x data 2.

use std::ops::Range;

use paceline::nn::{Block, BlockConfig, Init, Layer, Module, Norm, NormKind, Visitor};
use paceline::pipeline::{Pipeline, Schedule};
use paceline::{Context, Device, Group, Layout, Mesh, Optimizer, OptimizerConfig, Result, Tensor};

use crate::common::{weights, with_bytes_held};
use crate::parallel::{own_parts, rows_of_rank};
use crate::pipeline::assert_close;
use crate::ranks::on_every_transport;

on_every_transport!(
    scenario_5_recomputed_norms_save_two_activations_and_change_nothing,
    Layout::default().tensor(2).pipeline(2).data(2),
    check
);

const WIDTH: usize = 12;
const SEQUENCE: usize = 32;

#[derive(Clone, Copy, Debug)]
struct Case {
    batch: usize,
    dropout: f32,
    sequence_parallel: bool,
}

/// Two of the four layers, with the final norm after the last.
#[derive(Clone)]
struct Stage {
    blocks: Vec<Block>,
    norm: Option<Norm>,
    mask: Tensor,
    /// The ranks that the tokens are split over.
    tokens: Group,
}

impl Stage {
    /// Stage `index`, whose first `recomputed` layers drop their norms' outputs.
    fn new(
        device: &Device,
        tensor: &Group,
        case: Case,
        index: usize,
        recomputed: usize,
    ) -> Result<Self> {
        let init = Init::new(device, 0).scope(&index.to_string());
        let (init, tokens) = match case.sequence_parallel {
            true => (&mut init.sequence_parallel(tensor), tensor.clone()),
            false => (&mut init.tensor_parallel(tensor), Group::single()),
        };
        let mut config = BlockConfig::new(WIDTH, 4);
        (config.attention.causal, config.attention.dropout, config.dropout) =
            (false, case.dropout, case.dropout);
        let mut blocks = vec![Block::new(init, &config)?, Block::new(init, &config)?];
        blocks[..recomputed].iter_mut().for_each(|block| block.recompute.norms = true);
        let norm =
            (index == 1).then(|| Norm::new(init, NormKind::Layer, WIDTH, 1e-5)).transpose()?;
        Ok(Self { blocks, norm, mask: Tensor::full(device, &[SEQUENCE, SEQUENCE], 0.0)?, tokens })
    }
}

impl Module for Stage {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("blocks", &mut self.blocks);
        visitor.module("norm", &mut self.norm);
        visitor.constant(&mut self.mask);
    }
}

impl Layer for Stage {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        let context =
            &mut context.advance().sequence_parallel(&self.tokens, input.shape()[0], SEQUENCE);
        let mut x = input.split_tokens(context)?;
        for block in &self.blocks {
            x = block.forward_masked(&x, &self.mask, context)?;
        }
        if let Some(norm) = &self.norm {
            x = norm.forward(&x, context)?;
        }
        x.join_tokens(context)
    }
}

/// What one rank sees of a step. Only the last stage has outputs, and the first input gradients.
#[derive(Debug, Default, PartialEq)]
struct Outcome {
    outputs: Vec<f32>,
    input_gradient: Vec<f32>,
    gradients: Vec<f32>,
    gradient_norm: f32,
    weights: Vec<f32>,
}

fn optimizer_config() -> OptimizerConfig {
    OptimizerConfig::sgd(1.0).clip_norm(1.0)
}

/// The input and the output's gradient.
fn batch(device: &Device, case: Case) -> Result<[Tensor; 2]> {
    let normal = |seed| Tensor::normal(device, &[case.batch, SEQUENCE, WIDTH], seed);
    Ok([normal(1)?, normal(2)?])
}

fn flat(tensors: &[Tensor]) -> Result<Vec<f32>> {
    Ok(tensors.iter().map(Tensor::to_vec).collect::<Result<Vec<_>>>()?.concat())
}

fn on_eight_ranks(mesh: &Mesh, device: &Device, case: Case, stage: Stage) -> Result<Outcome> {
    let (rows, [x, incoming]) = (rows_of_rank(mesh, case.batch), batch(device, case)?);
    let (x, incoming) = (x.narrow(0, rows.clone())?.tracked(), incoming.narrow(0, rows.clone())?);
    let parameters = stage.parameters();
    let mut optimizer = Optimizer::distributed(parameters.clone(), optimizer_config(), mesh)?;
    let pipeline = Pipeline::new(mesh, device, Schedule::OneFOneB, 1)?.micro_batches(2);

    let (context, mut outputs) = (&mut Context::training(7).starting_at(rows.start), Vec::new());
    // The pipeline weighs each micro-batch by its share of the rows, which this undoes.
    let criterion = |y: &[Tensor], part: Range<usize>| {
        outputs.push(y[0].detach());
        y[0].mul(&incoming.narrow(0, part.clone())?)?
            .sum()?
            .scale(rows.len() as f32 / part.len() as f32)
    };
    pipeline.step(&[stage], std::slice::from_ref(&x), context, criterion)?;
    Ok(Outcome {
        outputs: flat(&outputs)?,
        input_gradient: flat(x.gradient().as_slice())?,
        gradients: flat(&optimizer.gradients()?)?,
        gradient_norm: optimizer.step()?.gradient_norm,
        weights: weights(&parameters)?,
    })
}

/// The parts of a step on one rank, without recomputation, that this rank of `mesh` should see.
fn on_one_rank(mesh: &Mesh, device: &Device, case: Case, split: &Stage) -> Result<Outcome> {
    let stage = |index| Stage::new(device, &Group::single(), case, index, 0);
    let (stages, [x, incoming]) = (vec![stage(0)?, stage(1)?], batch(device, case)?);
    let (x, pass) = (x.tracked(), Context::training(7).advance());
    let y = stages[1].forward(&stages[0].forward(&x, &mut pass.fork(0))?, &mut pass.fork(1))?;
    y.backward_with(&incoming)?;

    let (rank, rows) = (mesh.pipeline().rank(), rows_of_rank(mesh, case.batch));
    let seen_by = |stage: usize, whole: &Tensor| {
        if rank == stage { whole.narrow(0, rows.clone())?.to_vec() } else { Ok(Vec::new()) }
    };
    Ok(Outcome {
        outputs: seen_by(1, &y)?,
        input_gradient: seen_by(0, &x.gradient().unwrap())?,
        gradients: own_parts(&stages[rank], split, |parameter| Ok(parameter.gradient()?.unwrap()))?,
        gradient_norm: Optimizer::new(stages.parameters(), optimizer_config())?
            .step()?
            .gradient_norm,
        weights: own_parts(&stages[rank], split, |parameter| parameter.weights())?,
    })
}

fn check(mesh: &Mesh, device: &Device) -> Result<()> {
    // Five rows give the data ranks two and three, in micro-batches of one and two.
    for (batch, dropout, sequence_parallel) in [(2, 0.0, false), (5, 0.1, false), (5, 0.1, true)] {
        let case = Case { batch, dropout, sequence_parallel };
        let stage = |recomputed| {
            Stage::new(device, mesh.tensor(), case, mesh.pipeline().rank(), recomputed)
        };
        let plain = on_eight_ranks(mesh, device, case, stage(0)?)?;

        let expected = on_one_rank(mesh, device, case, &stage(0)?)?;
        let ends = |outcome: &Outcome| [&outcome.outputs[..], &outcome.input_gradient].concat();
        assert_close(&ends(&plain), &ends(&expected), 1e-5);
        assert_close(&plain.gradients, &expected.gradients, 1e-5);
        assert_close(&[plain.gradient_norm], &[expected.gradient_norm], 1e-5);
        assert_close(&plain.weights, &expected.weights, 1e-5);

        let x = Tensor::normal(device, &[2, SEQUENCE, WIDTH], 1)?.tracked();
        let held = |stage: Stage| {
            Ok(with_bytes_held(device, || stage.forward(&x, &mut Context::training(0)))?.1)
        };
        let (plain_bytes, activation) =
            (held(stage(0)?)?, x.len() * 4 / if sequence_parallel { 2 } else { 1 });
        for recomputed in [1, 2] {
            assert!(
                on_eight_ranks(mesh, device, case, stage(recomputed)?)? == plain,
                "{recomputed} in {case:?}"
            );
            let bytes: Result<usize> = held(stage(recomputed)?);
            assert_eq!(plain_bytes - bytes?, recomputed * 2 * activation, "{case:?}");
        }
    }
    Ok(())
}
