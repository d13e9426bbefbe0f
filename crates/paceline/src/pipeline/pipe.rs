//! A sequential model over the devices of one process: GPipe, with its forward and its backward as
//! the two halves of one op on the caller's tape.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use paceline_device::transport::{Collectives, threads};
use paceline_schedule::{Instruction, MicroBatch, Program, Rank, Schedule, Stage, Work};
use parking_lot::Mutex;

use super::batch::Batch;
use super::executor::Executor;
use super::{Recompute, refused};
use crate::mesh::{guarded, on_own_threads};
use crate::nn::{Layer, Module, Sequential, Visitor};
use crate::tensor::tape::{Call, Mode};
use crate::{Backward, Context, Device, Error, Group, Op, Result, Slot, Tensor};

/// A [`Sequential`] cut into partitions on several devices, which work at the same time on
/// successive chunks of a batch.
///
/// It is a [`Layer`] that behaves as the model did, with the same parameter names and dropout masks.
/// Its inputs and outputs have the samples along their first axis, and the outputs are on the last device.
///
/// ```
/// use paceline::nn::{Activation, Init, Layer, Linear, Module, Sequential};
/// use paceline::pipeline::Pipe;
/// use paceline::{Context, Device, Tensor};
///
/// let devices = [Device::cpu_with_threads(1)?, Device::cpu_with_threads(1)?];
/// let init = &mut Init::new(&devices[0], 0);
/// let model = Sequential::new()
///     .then(Linear::new(init, 2, 20)?)
///     .then(Activation::Relu)
///     .then(Linear::new(init, 20, 2)?);
/// let pipe = Pipe::new(model, &[2, 1], &devices, 4)?;
///
/// let x = Tensor::normal(&devices[0], &[32, 2], 1)?;
/// pipe.forward(&x, &mut Context::training(0))?.sum()?.backward()?;
/// assert!(pipe.parameters()[0].gradient()?.is_some());
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pipe {
    model: Sequential,
    partitions: Vec<Partition>,
    chunks: usize,
    recompute: Recompute,
}

#[derive(Clone, Debug)]
struct Partition {
    layers: Range<usize>,
    /// An empty tensor that stands for the device, and follows when the module is moved.
    anchor: Tensor,
}

impl Pipe {
    /// Gives the first `balance[0]` layers of `model` to `devices[0]`, and so on, and cuts each batch
    /// into `chunks`. A device may be named twice, and spare ones are left unused.
    ///
    /// A partition that is not on its device yet is copied there, so give the optimizer the pipe's
    /// parameters. It starts with [`Recompute::ExceptLast`].
    pub fn new(
        model: Sequential,
        balance: &[usize],
        devices: &[Device],
        chunks: usize,
    ) -> Result<Self> {
        check_cut(model.layers.len(), balance, devices.len(), chunks)
            .map_err(|reason| Error::invalid("pipe", reason))?;
        let mut rest = model.layers.into_iter();
        let parts: Vec<_> = balance
            .iter()
            .map(|&count| Sequential { layers: rest.by_ref().take(count).collect() })
            .collect();
        check_nothing_is_shared(&parts)?;

        let (mut model, mut partitions) = (Sequential::new(), Vec::new());
        for (part, device) in parts.into_iter().zip(devices) {
            let parameters = part.parameters();
            let is_there = !parameters.is_empty()
                && parameters.iter().all(|parameter| parameter.device() == device);
            let part = if is_there { part } else { part.to_device(device)? };
            let first = model.layers.len();
            model.layers.extend(part.layers);
            partitions.push(Partition {
                layers: first..model.layers.len(),
                anchor: Tensor::full(device, &[0], 0.0)?,
            });
        }
        Ok(Self { model, partitions, chunks, recompute: Recompute::ExceptLast })
    }

    /// Makes each partition a recomputed region for these chunks.
    #[must_use]
    pub fn recompute(self, recompute: Recompute) -> Self {
        Self { recompute, ..self }
    }

    /// One partition's forward on one chunk.
    fn run_layers(
        &self,
        partition: &Partition,
        inputs: Vec<Tensor>,
        pass: &Context,
    ) -> Result<Vec<Tensor>> {
        let run = |tensors, index: usize| {
            self.model.layers[index].forward_many(tensors, &mut pass.fork(index as u64))
        };
        partition.layers.clone().try_fold(inputs, run)
    }
}

fn check_cut(
    layers: usize,
    balance: &[usize],
    devices: usize,
    chunks: usize,
) -> Result<(), String> {
    let sum = balance.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
    if balance.is_empty() || balance.contains(&0) {
        Err(format!(
            "the balance {balance:?} needs one or more partitions, each with at least one layer"
        ))
    } else if sum != layers {
        Err(format!("the balance {balance:?} adds up to {sum} layers, but the model has {layers}"))
    } else if devices < balance.len() {
        Err(format!(
            "{} partitions need a device each, but got {devices}; one may be named twice",
            balance.len()
        ))
    } else if chunks == 0 {
        Err("needs at least one chunk".to_owned())
    } else {
        Ok(())
    }
}

/// Two partitions would add to a shared gradient in whatever order their threads happen to run.
fn check_nothing_is_shared(parts: &[Sequential]) -> Result<()> {
    let mut owners = HashMap::new();
    for (index, part) in parts.iter().enumerate() {
        for parameter in part.parameters() {
            if let Some(other) = owners.insert(parameter.identity(), index) {
                let reason = format!(
                    "partitions {other} and {index} share a {parameter:?}; keep tied layers in one partition"
                );
                return Err(Error::invalid("pipe", reason));
            }
        }
    }
    Ok(())
}

impl Module for Pipe {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.model.visit(visitor);
        self.partitions.iter_mut().for_each(|partition| visitor.constant(&mut partition.anchor));
    }
}

impl Layer for Pipe {
    fn forward(&self, input: &Tensor, context: &mut Context) -> Result<Tensor> {
        let outputs = self.forward_many(vec![input.clone()], context)?;
        let many = |outputs: Vec<Tensor>| {
            Error::invalid("pipe", format!("gave {} tensors; call forward_many", outputs.len()))
        };
        <[Tensor; 1]>::try_from(outputs).map(|[output]| output).map_err(many)
    }

    fn forward_many(&self, inputs: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
        // The op sees its inputs off the tape, so the batch remembers which of them were on it.
        let batch = Batch::new("pipe", &inputs, self.chunks)?;
        let map = Schedule::GPipe.stage_map(self.partitions.len(), 1).map_err(refused)?;
        let (mut pipe, mode) = (self.clone(), Mode::current());
        let program = match mode {
            Mode::NoGrad => Program::forward_only(map, batch.micro_batches()),
            Mode::Keep | Mode::Drop => Program::new(Schedule::GPipe, map, batch.micro_batches()),
        };
        if mode == Mode::Drop {
            pipe.recompute = Recompute::Always;
        }
        let program = program.map_err(refused)?;
        let op = Pass {
            pipe,
            program,
            context: context.advance(),
            state: Mutex::new(State::Ready(batch)),
        };
        Call::new(op).using(&self.parameters()).kept().run(inputs)
    }
}

/// One batch's way through a pipe and back.
struct Pass {
    pipe: Pipe,
    program: Program,
    context: Context,
    state: Mutex<State>,
}

#[derive(Default)]
enum State {
    Ready(Batch),
    /// Between forward and backward.
    Halfway(Halfway),
    #[default]
    Spent,
}

struct Halfway {
    executors: Vec<Executor>,
    /// As the first partition has fed it.
    batch: Batch,
    /// For each output, the rows that each chunk gave; none if it holds no floats.
    rows: Vec<Option<Vec<usize>>>,
}

impl Pass {
    /// A partition's instructions for forward, and those for backward.
    fn halves(&self, group: &Group) -> (&[Instruction], &[Instruction]) {
        let all = self.program.instructions(Rank(group.rank()));
        let is_backward = |instruction: &Instruction| match instruction {
            Instruction::Compute(action) => action.work != Work::Forward,
            Instruction::StartReceive(transfer) => transfer.is_gradient(),
            Instruction::StartSend(_) | Instruction::FinishSend(_) => false,
        };
        all.split_at(all.iter().position(is_backward).unwrap_or(all.len()))
    }

    fn forward_partition(&self, group: &Group, mut batch: Batch) -> Result<(Executor, Batch)> {
        let partition = &self.pipe.partitions[group.rank()];
        let device = partition.anchor.device();
        let mut executor = Executor::new(&self.program, group, &device)?;
        executor.run(
            self.halves(group).0,
            &mut |stage: Stage, chunk: MicroBatch, inputs: Vec<Tensor>| {
                let inputs = if stage == Stage(0) { batch.feed(chunk, &device)? } else { inputs };
                let pass = self.context.for_rows(batch.rows(chunk), &device)?;
                self.pipe.recompute.run(chunk, batch.micro_batches(), || {
                    self.pipe.run_layers(partition, inputs, &pass)
                })
            },
        )?;
        Ok((executor, batch))
    }

    fn spent(&self) -> Error {
        Error::invalid(self.name(), "has already run this batch")
    }
}

/// Each output over all chunks, from each chunk's outputs.
fn by_output(chunks: Vec<Vec<Tensor>>) -> Result<Vec<Vec<Tensor>>> {
    let mut outputs = vec![Vec::new(); chunks.first().map_or(0, Vec::len)];
    for chunk in chunks {
        if chunk.len() != outputs.len() || chunk.iter().any(|part| part.shape().is_empty()) {
            let reason = format!(
                "every chunk must give as many outputs, with rows to join, and one gave {chunk:?}"
            );
            return Err(Error::invalid("pipe", reason));
        }
        outputs.iter_mut().zip(chunk).for_each(|(parts, part)| parts.push(part));
    }
    Ok(outputs)
}

impl Op for Pass {
    fn name(&self) -> &str {
        "pipe"
    }

    fn forward(&self, _: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let State::Ready(batch) = std::mem::take(&mut *self.state.lock()) else {
            return Err(self.spent());
        };
        // Within one process no partition can go missing, so there is no limit to a wait.
        let groups = threads::world(self.pipe.partitions.len(), Duration::MAX);
        let alarm = groups[0].alarm().clone();
        let forward =
            |group: Group| guarded(&group, || self.forward_partition(&group, batch.clone()));
        let (mut executors, mut batches): (Vec<_>, Vec<_>) =
            on_own_threads(groups, &alarm, forward)?.into_iter().unzip();

        let outputs =
            by_output(executors.last_mut().map(Executor::take_results).unwrap_or_default())?;
        let rows = |parts: &Vec<Tensor>| {
            parts.iter().map(|part| part.dtype().is_float().then(|| part.shape()[0])).collect()
        };
        let halfway = Halfway {
            executors,
            batch: batches.swap_remove(0),
            rows: outputs.iter().map(rows).collect(),
        };
        *self.state.lock() = State::Halfway(halfway);
        outputs.iter().map(|parts| Tensor::concatenate(parts, 0)).collect()
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        Vec::new()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let State::Halfway(Halfway { mut executors, batch, rows }) =
            std::mem::take(&mut *self.state.lock())
        else {
            return Err(self.spent());
        };
        let last = executors.len() - 1;
        for chunk in 0..batch.micro_batches() {
            let seed = |(output, rows): (usize, &Option<Vec<usize>>)| {
                let Some(rows) = rows.as_ref().filter(|_| pass.has_gradient(output)) else {
                    return Ok(None);
                };
                let start: usize = rows[..chunk].iter().sum();
                pass.gradient(output)?.narrow(0, start..start + rows[chunk]).map(Some)
            };
            executors[last]
                .seed(MicroBatch(chunk), rows.iter().enumerate().map(seed).collect::<Result<_>>()?);
        }
        let alarm = executors[last].group().alarm().clone();
        on_own_threads(executors, &alarm, |mut executor| {
            let group = executor.group().clone();
            guarded(&group, || {
                executor.run(self.halves(&group).1, &mut |_, _, _| Err(self.spent()))
            })
        })?;
        for (input, gradient) in batch.gradients()?.into_iter().enumerate() {
            match gradient {
                Some(gradient) => pass.give(input, gradient)?,
                None => pass.withhold(input),
            }
        }
        Ok(())
    }
}
