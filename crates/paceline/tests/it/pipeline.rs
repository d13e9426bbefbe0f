//! The executor under every schedule.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use paceline::internal::{Boundary, Stages, execute};
use paceline::nn::{
    Activation, Dropout, Init, Layer, Linear, Module, Recomputed, Sequential, Visitor,
};
use paceline::pipeline::{Pipeline, Recompute, Schedule, Stage};
use paceline::{Backward, Context, DType, Device, Error, Layout, Mesh, Op, Result, Tensor, apply};
use paceline_device::transport::Collectives;
use paceline_schedule::{Action, MicroBatch, Program, Work};

use crate::common::dry_mesh;
use crate::ranks::on_every_transport;

const WIDTH: usize = 6;

/// The largest difference is at most `tolerance` times the largest expected value.
#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32) {
    let scale = expected.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
    assert!(scale > 0.0 && found.len() == expected.len(), "{found:?} against {expected:?}");
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= tolerance * scale,
            "{found} is not {expected}, at {at}"
        );
    }
}

/// All gradients of `model` in a row. Every parameter must have one.
pub fn gradients(model: &(impl Module + ?Sized)) -> Result<Vec<f32>> {
    let each =
        model.parameters().into_iter().map(|parameter| parameter.gradient()?.unwrap().to_vec());
    Ok(each.collect::<Result<Vec<_>>>()?.concat())
}

/// Passes its input on, and counts how often it has run, replays included.
#[derive(Clone, Default)]
pub struct Counted(Arc<AtomicUsize>);

impl Counted {
    pub fn take(&self) -> usize {
        self.0.swap(0, Ordering::Relaxed)
    }
}

impl Op for Counted {
    fn name(&self) -> &str {
        "counted"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(inputs)
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        pass.give(0, pass.gradient(0)?)
    }
}

impl Module for Counted {
    fn visit(&mut self, _: &mut Visitor<'_>) {}
}

impl Layer for Counted {
    fn forward(&self, input: &Tensor, _: &mut Context) -> Result<Tensor> {
        Ok(apply(self.clone(), &[input])?.remove(0))
    }
}

/// A stage with dropout, inside a recomputed region of its own.
fn stage(device: &Device, index: usize) -> Result<Sequential> {
    let init = &mut Init::new(device, index as u64);
    let region = Sequential::new()
        .then(Activation::Gelu)
        .then(Dropout::new(0.2))
        .then(Linear::new(init, 16, WIDTH)?);
    Ok(Sequential::new().then(Linear::new(init, WIDTH, 16)?).then(Recomputed::new(region)))
}

fn mean_of_squares(outputs: &[Tensor], _: std::ops::Range<usize>) -> Result<Tensor> {
    outputs[0].mul(&outputs[0])?.mean()
}

on_every_transport!(
    every_schedule_gives_the_bits_of_one_device,
    Layout::default().pipeline(3),
    |mesh, device| {
        let policies = [Recompute::Never, Recompute::Always, Recompute::ExceptLast];
        Schedule::ALL.iter().try_for_each(|&schedule| {
            policies
                .into_iter()
                .zip([7, 2, 4])
                .try_for_each(|(policy, count)| check_bits(mesh, device, schedule, policy, count))
        })
    }
);

/// Against the plain model, which takes the same micro-batches one after the other.
fn check_bits(
    mesh: &Mesh,
    device: &Device,
    schedule: Schedule,
    policy: Recompute,
    count: usize,
) -> Result<()> {
    let pipeline = Pipeline::new(mesh, device, schedule, schedule.default_stages_per_rank())?;
    let pipeline = pipeline.micro_batches(count).recompute(policy);
    let own: Vec<Sequential> =
        pipeline.stages().map(|own| stage(device, own.0)).collect::<Result<_>>()?;
    let rows = 2 * count - 1;
    let [x, plain_x] =
        [(); 2].map(|()| Tensor::normal(device, &[rows, WIDTH], 1).unwrap().tracked());
    let loss = pipeline.step(&own, &[x.scale(2.0)?], &mut Context::training(3), mean_of_squares)?;

    let plain = (0..pipeline.stage_map().stages())
        .try_fold(Sequential::new(), |all, index| stage(device, index).map(|it| all.then(it)))?;
    let mut plain_loss = 0.0;
    for part in (0..count).map(|index| 2 * index..rows.min(2 * index + 2)) {
        let output = plain.forward(
            &plain_x.narrow(0, part.clone())?.scale(2.0)?,
            &mut Context::training(3).starting_at(part.start),
        )?;
        let share =
            mean_of_squares(&[output], 0..0)?.scale((part.len() as f64 / rows as f64) as f32)?;
        share.backward()?;
        plain_loss += share.item()?;
    }
    let holds = |stage| pipeline.stages().any(|own| own == stage);
    assert_eq!(
        loss.map(|loss| loss.item()).transpose()?,
        holds(pipeline.stage_map().last()).then_some(plain_loss)
    );
    let gradient = |x: Tensor| x.gradient().map(|gradient| gradient.to_vec().unwrap());
    assert_eq!(gradient(x), gradient(plain_x).filter(|_| holds(Stage(0))), "{schedule}");
    for (stage, layer) in pipeline.stages().zip(&own) {
        assert_eq!(
            gradients(layer)?,
            gradients(&plain.layers()[stage.0])?,
            "{schedule}, {policy:?}, stage {stage}"
        );
    }
    Ok(())
}

/// Stages that state their boundary, as the trainer's do, and note what they are told.
struct Stated {
    layers: Vec<Sequential>,
    x: Tensor,
    width: usize,
    events: Vec<Action>,
}

impl Stated {
    fn new(device: &Device, stages: usize, width: usize) -> Result<Self> {
        let layers = (0..stages).map(|index| stage(device, index)).collect::<Result<_>>()?;
        Ok(Self { layers, x: Tensor::normal(device, &[64, WIDTH], 0)?, width, events: Vec::new() })
    }
}

impl Stages for Stated {
    fn forward(&mut self, stage: Stage, _: MicroBatch, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let output = self.layers[stage.0]
            .forward(inputs.first().unwrap_or(&self.x), &mut Context::training(0))?;
        Ok(vec![if stage.0 + 1 == self.layers.len() { output.sum()? } else { output }])
    }

    fn boundary(&self, _: Stage, _: MicroBatch) -> Option<Vec<Boundary>> {
        Some(vec![Boundary { shape: vec![64, self.width], dtype: DType::F32, tracked: true }])
    }

    fn finished(&mut self, action: Action) -> Result<()> {
        self.events.push(action);
        Ok(())
    }
}

fn program(schedule: Schedule, ranks: usize, micro_batches: usize) -> Program {
    let map = schedule.stage_map(ranks, schedule.default_stages_per_rank()).unwrap();
    Program::new(schedule, map, micro_batches).unwrap()
}

/// The arena's peak over one step on this rank.
fn peak(mesh: &Mesh, program: &Program) -> Result<usize> {
    let device = Device::cpu_with_threads(1)?;
    let mut stages = Stated::new(&device, program.stage_map().stages(), WIDTH)?;
    execute(program, mesh.pipeline(), &device, &mut stages)?;
    for stage in program.stage_map().stages_of(paceline::pipeline::Rank(mesh.pipeline().rank())) {
        let is_last =
            |action: &&Action| matches!(action.work, Work::Backward | Work::BackwardWeight);
        let own = stages.events.iter().filter(|action| action.stage == stage);
        let done: Vec<_> = own.filter(is_last).map(|action| action.micro_batch.0).collect();
        assert_eq!(done, (0..program.micro_batches()).collect::<Vec<_>>());
    }
    let peak = device.peak_bytes();
    drop(stages);
    assert_eq!(device.live_bytes(), 0);
    Ok(peak)
}

#[test]
fn a_rank_alone_on_a_dry_mesh_has_the_peak_of_the_real_run() -> Result<()> {
    let layout = Layout::default().pipeline(3);
    for &schedule in Schedule::ALL {
        let program = program(schedule, 3, 7);
        let dry = (0..3)
            .map(|rank| peak(&dry_mesh(layout, rank)?.0, &program))
            .collect::<Result<Vec<_>>>()?;
        assert_eq!(Mesh::on_threads(layout, |mesh| peak(mesh, &program))?, dry, "{schedule}");
    }
    Ok(())
}

#[test]
fn only_gpipe_needs_more_memory_for_more_micro_batches() -> Result<()> {
    let (mesh, _) = dry_mesh(Layout::default().pipeline(3), 1)?;
    for &schedule in Schedule::ALL {
        let [few, many] = [12, 48].map(|count| peak(&mesh, &program(schedule, 3, count)).unwrap());
        assert_eq!(many > few + few / 10, schedule == Schedule::GPipe, "{schedule}: {few}, {many}");
    }
    Ok(())
}

#[test]
fn a_stage_that_breaks_its_stated_boundary_is_an_error() {
    let error = Mesh::on_threads(Layout::default().pipeline(2), |mesh| {
        let device = Device::cpu_with_threads(1)?;
        execute(
            &program(Schedule::OneFOneB, 2, 2),
            mesh.pipeline(),
            &device,
            &mut Stated::new(&device, 2, 5)?,
        )
    });
    assert!(error.unwrap_err().to_string().starts_with("pipeline: stage 0 was to give"));
}

#[test]
fn a_replay_starts_before_its_gradient_has_arrived() -> Result<()> {
    let counted = Counted::default();
    Mesh::on_threads(Layout::default().pipeline(2), |mesh| {
        let device = Device::cpu_with_threads(1)?;
        let pipeline = Pipeline::new(mesh, &device, Schedule::OneFOneB, 1)?
            .micro_batches(1)
            .recompute(Recompute::Always);
        let first = if mesh.pipeline().rank() == 0 { counted.clone() } else { Counted::default() };
        let layers =
            [Sequential::new().then(first).then(Linear::new(&mut Init::new(&device, 0), 2, 2)?)];
        pipeline.step(
            &layers,
            &[Tensor::full(&device, &[1, 2], 1.0)?],
            &mut Context::training(0),
            |outputs, rows| {
                let began = Instant::now();
                while counted.0.load(Ordering::Relaxed) < 2 {
                    assert!(
                        began.elapsed() < Duration::from_secs(30),
                        "the first stage waits for its gradient"
                    );
                    std::thread::sleep(Duration::from_millis(1));
                }
                mean_of_squares(outputs, rows)
            },
        )
    })?;
    assert_eq!(counted.take(), 2);
    Ok(())
}

#[test]
fn a_rank_that_freezes_is_named_with_the_transfer_that_was_waited_for() {
    let error =
        Mesh::on_threads_within(Layout::default().pipeline(2), Duration::from_secs(1), |mesh| {
            let device = Device::cpu_with_threads(1)?;
            let pipeline = Pipeline::new(mesh, &device, Schedule::GPipe, 1)?.micro_batches(1);
            pipeline.step(
                &[stage(&device, 0)?],
                &[Tensor::full(&device, &[1, WIDTH], 1.0)?],
                &mut Context::training(0),
                |_, _| {
                    while mesh.world().alarm().reason().is_none() {
                        std::thread::sleep(Duration::from_millis(10));
                    }
                    Err(Error::invalid("test", "thawed"))
                },
            )
        });
    let expected = "rank 0 was waiting for rank 1 (to send the gradients of micro-batch 0 from stage 1 to stage 0): \
                    no answer within the timeout of 1 s";
    assert_eq!(error.unwrap_err().to_string(), expected);
}

#[test]
fn a_step_that_cannot_work_says_why() -> Result<()> {
    let device = Device::cpu_with_threads(1)?;
    let pipeline = Pipeline::new(&Mesh::single(), &device, Schedule::ZbH1, 1)?;
    let (layers, x, context) = (
        [stage(&device, 0)?],
        [Tensor::full(&device, &[4, WIDTH], 1.0)?],
        &mut Context::training(0),
    );
    let errors = [
        (
            pipeline.step(&layers[..0], &x, context, mean_of_squares),
            "has 1 stages, and was given 0",
        ),
        (pipeline.step(&layers, &[], context, mean_of_squares), "at least one"),
        (
            pipeline.clone().micro_batches(0).step(&layers, &x, context, mean_of_squares),
            "at least one micro-batch",
        ),
        (
            pipeline.step(&layers, &x, context, |outputs, _| Ok(outputs[0].clone())),
            "must give a scalar",
        ),
        (
            pipeline.step(&layers, &x, context, |outputs, _| outputs[0].detach().sum()),
            "depends on no trainable",
        ),
    ];
    for (outcome, expected) in errors {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    Ok(())
}
