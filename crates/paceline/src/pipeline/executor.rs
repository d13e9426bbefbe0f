//! Runs one rank's part of a program. Every schedule, evaluation and [`Pipe`](super::Pipe) come here.

use std::collections::{BTreeMap, HashMap};

use paceline_schedule::{Action, Instruction, MicroBatch, Program, Rank, Stage, Transfer, Work};

use super::boundary::Boundary;
use super::links::{Forms, Links, Payload};
use crate::tensor::tape::{WeightJob, backward, replay_ahead};
use crate::{Device, Error, Group, Result, Tensor, no_grad};

/// The model, as the executor sees it.
pub trait Stages {
    /// The outputs of `stage`. The first stage gets no inputs, and the last returns its scalar loss.
    fn forward(
        &mut self,
        stage: Stage,
        micro_batch: MicroBatch,
        inputs: Vec<Tensor>,
    ) -> Result<Vec<Tensor>>;

    /// The outputs that stage `from` will have, on whichever rank it is. Every rank has to answer
    /// alike. Without an answer each transfer follows a header, for which the host has to wait.
    fn boundary(&self, _from: Stage, _micro_batch: MicroBatch) -> Option<Vec<Boundary>> {
        None
    }

    /// The gradient that backward starts from at each micro-batch's loss.
    fn loss_gradient(&self) -> f32 {
        1.0
    }

    /// Called after each action, once what it has made for another rank is on its way.
    fn finished(&mut self, _action: Action) -> Result<()> {
        Ok(())
    }
}

impl<F: FnMut(Stage, MicroBatch, Vec<Tensor>) -> Result<Vec<Tensor>>> Stages for F {
    fn forward(
        &mut self,
        stage: Stage,
        micro_batch: MicroBatch,
        inputs: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        self(stage, micro_batch, inputs)
    }
}

/// Runs this rank's part of `program`, with `group` as the pipeline's ranks.
///
/// On the rank of the last stage it returns each micro-batch's loss, off the tape and still on the
/// device, and on the others nothing. An error stops the other ranks too.
pub fn execute(
    program: &Program,
    group: &Group,
    device: &Device,
    stages: &mut dyn Stages,
) -> Result<Vec<Tensor>> {
    let mut executor = Executor::new(program, group, device)?;
    executor.run(program.instructions(Rank(group.rank())), stages)?;
    Ok(executor.take_results().into_iter().flatten().collect())
}

/// Handles to the inputs and outputs of one stage's forward on one micro-batch.
struct Tape {
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

/// An empty tensor that stands for `tensor` on the tape, so that its elements can be freed.
pub(super) fn handle(tensor: &Tensor) -> Result<Tensor> {
    let mut handle = Tensor::empty(&tensor.device(), tensor.dtype(), &[0])?;
    handle.edge.clone_from(&tensor.edge);
    Ok(handle)
}

/// One rank's state in the middle of a program.
pub(super) struct Executor {
    group: Group,
    links: Links,
    stage_count: usize,
    is_training: bool,
    tapes: HashMap<(Stage, MicroBatch), Tape>,
    jobs: HashMap<(Stage, MicroBatch), Vec<WeightJob>>,
    /// What the last stage has returned.
    results: BTreeMap<MicroBatch, Vec<Tensor>>,
    /// The gradients of those results, if they are not losses.
    seeds: HashMap<MicroBatch, Payload>,
}

impl Executor {
    pub fn new(program: &Program, group: &Group, device: &Device) -> Result<Self> {
        let map = program.stage_map();
        if map.ranks() != group.size() {
            let reason =
                format!("a schedule for {} ranks cannot run on {}", map.ranks(), group.size());
            return Err(Error::invalid("pipeline", reason));
        }
        Ok(Self {
            group: group.clone(),
            links: Links::new(map, group, device),
            stage_count: map.stages(),
            is_training: program.is_training(),
            tapes: HashMap::new(),
            jobs: HashMap::new(),
            results: BTreeMap::new(),
            seeds: HashMap::new(),
        })
    }

    pub fn group(&self) -> &Group {
        &self.group
    }

    /// What the last stage has returned for each micro-batch, if it is on this rank.
    pub fn take_results(&mut self) -> Vec<Vec<Tensor>> {
        std::mem::take(&mut self.results).into_values().collect()
    }

    /// Gives the gradients of the last stage's outputs, which are otherwise taken to be a loss.
    pub fn seed(&mut self, micro_batch: MicroBatch, gradients: Payload) {
        self.seeds.insert(micro_batch, gradients);
    }

    /// Runs the next instructions of this rank's program.
    pub fn run(&mut self, instructions: &[Instruction], stages: &mut dyn Stages) -> Result<()> {
        let mut instructions = instructions.iter().copied().peekable();
        let mut run_all = || {
            while let Some(instruction) = instructions.next() {
                self.follow(instruction, stages)?;
                if let Instruction::Compute(action) = instruction {
                    let send =
                        instructions.next_if(|next| matches!(next, Instruction::StartSend(_)));
                    send.map_or(Ok(()), |send| self.follow(send, stages))?;
                    stages.finished(action)?;
                }
            }
            Ok(())
        };
        // The others are left in the middle of the step, from where they cannot go on.
        run_all().inspect_err(|error| {
            if self.group.size() > 1 {
                self.group.abort(error);
            }
        })
    }

    fn follow(&mut self, instruction: Instruction, stages: &mut dyn Stages) -> Result<()> {
        match instruction {
            Instruction::Compute(action) => self.compute(action, stages),
            Instruction::StartSend(transfer) => {
                self.links.start_send(transfer, self.stated(transfer, stages))
            }
            Instruction::StartReceive(transfer) => {
                self.links.start_receive(transfer, self.stated(transfer, stages))
            }
            Instruction::FinishSend(transfer) => self.links.finish_send(transfer),
        }
    }

    /// What the caller says that `transfer` will carry.
    fn stated(&self, transfer: Transfer, stages: &dyn Stages) -> Option<Forms> {
        let activations = stages.boundary(transfer.from.min(transfer.to), transfer.micro_batch)?;
        let form = |form: Boundary| match transfer.is_gradient() {
            true => form.tracked.then_some(Boundary { tracked: false, ..form }),
            false => Some(Boundary { tracked: form.tracked && self.is_training, ..form }),
        };
        Some(activations.into_iter().map(form).collect())
    }

    fn compute(&mut self, action: Action, stages: &mut dyn Stages) -> Result<()> {
        let key = (action.stage, action.micro_batch);
        match action.work {
            Work::Forward if self.is_training => self.forward(action, stages),
            Work::Forward => no_grad(|| self.forward(action, stages)),
            Work::Backward => self.backward(action, stages, None),
            Work::BackwardInput => {
                let mut jobs = Vec::new();
                self.backward(action, stages, Some(&mut jobs))?;
                self.jobs.insert(key, jobs);
                Ok(())
            }
            Work::BackwardWeight => {
                self.jobs.remove(&key).into_iter().flatten().try_for_each(WeightJob::run)
            }
        }
    }

    fn forward(&mut self, action: Action, stages: &mut dyn Stages) -> Result<()> {
        let Action { stage, micro_batch, .. } = action;
        let arrived =
            action.input(self.stage_count).map(|transfer| self.links.take(transfer)).transpose()?;
        let inputs: Vec<Tensor> = arrived.into_iter().flatten().flatten().collect();
        let input_handles = inputs.iter().map(handle).collect::<Result<_>>()?;
        let outputs = stages.forward(stage, micro_batch, inputs)?;
        if self.is_training {
            let tape = Tape {
                inputs: input_handles,
                outputs: outputs.iter().map(handle).collect::<Result<_>>()?,
            };
            self.tapes.insert((stage, micro_batch), tape);
        }
        let Some(transfer) = action.output(self.stage_count) else {
            self.results
                .insert(micro_batch, outputs.into_iter().map(Tensor::into_detached).collect());
            return Ok(());
        };
        if let Some(stated) = stages.boundary(stage, micro_batch) {
            check_boundary(stage, &stated, &outputs)?;
        }
        // The next stage's tape starts here, on this rank as on another.
        let restart = |output: Tensor| {
            Some(if output.is_tracked() { output.tracked() } else { output.into_detached() })
        };
        self.links.put(transfer, outputs.into_iter().map(restart).collect());
        Ok(())
    }

    fn backward(
        &mut self,
        action: Action,
        stages: &dyn Stages,
        jobs: Option<&mut Vec<WeightJob>>,
    ) -> Result<()> {
        let early = || Error::invalid("pipeline", format!("{action} comes before its forward"));
        let Tape { inputs, outputs } =
            self.tapes.remove(&(action.stage, action.micro_batch)).ok_or_else(early)?;
        let gradients = match action.input(self.stage_count) {
            Some(transfer) => {
                if self.links.is_remote(transfer.from) {
                    replay_ahead(&outputs)?;
                }
                self.links.take(transfer)?
            }
            None => self
                .seeds
                .remove(&action.micro_batch)
                .map_or_else(|| self.seed_loss(action, &outputs, stages.loss_gradient()), Ok)?,
        };
        let tracked = outputs.into_iter().zip(gradients).filter(|(output, _)| output.is_tracked());
        backward(
            tracked.filter_map(|(output, gradient)| Some((output, gradient?))).collect(),
            jobs,
        )?;
        if let Some(transfer) = action.output(self.stage_count) {
            self.links.put(transfer, inputs.iter().map(Tensor::gradient).collect());
        }
        Ok(())
    }

    /// `gradient` as the gradient of the last stage's output, which must be a loss.
    fn seed_loss(&self, action: Action, handles: &[Tensor], gradient: f32) -> Result<Payload> {
        let reason = match self.results.get(&action.micro_batch).map_or(&[][..], Vec::as_slice) {
            [loss] if loss.len() == 1 && handles.iter().all(Tensor::is_tracked) => {
                return Ok(vec![Some(loss.seed(gradient)?)]);
            }
            [loss] if loss.len() == 1 => {
                "the loss depends on no trainable parameter, or was made under no_grad".to_owned()
            }
            others => format!("the last stage must end in one scalar loss, not in {others:?}"),
        };
        Err(Error::invalid("pipeline", reason))
    }
}

/// A transfer has no header in which a mismatch could be noticed, so the sender checks.
fn check_boundary(stage: Stage, stated: &[Boundary], outputs: &[Tensor]) -> Result<()> {
    if stated.len() == outputs.len()
        && stated.iter().zip(outputs).all(|(form, output)| form.admits(output))
    {
        return Ok(());
    }
    let found: Vec<Boundary> = outputs.iter().map(Boundary::of).collect();
    Err(Error::invalid(
        "pipeline",
        format!("stage {stage} was to give {stated:?}, and gave {found:?}"),
    ))
}
