//! The walk from a loss back to the parameters.

use std::collections::BTreeMap;
use std::slice;
use std::sync::Arc;

use paceline_device::Buffer;
use paceline_device::kernel::Operator;
use paceline_device::transport::{Collectives, Group, Operation};

use super::node::{Form, Node, Role, Step};
use super::{Edge, Saved, Slot, Stamp, no_grad};
use crate::tensor::combine;
use crate::{Error, Result, Tensor};

/// Work that adds to parameters' gradients, and that no input's gradient waits for. It owns what
/// it reads. Jobs must run in the order in which they were made.
pub(crate) struct WeightJob {
    work: Box<dyn FnOnce() -> Result<()> + Send>,
    /// A second claim on a saved tensor that the work reads, to make that again ahead of it.
    input: Option<Saved>,
}

impl WeightJob {
    pub fn run(self) -> Result<()> {
        drop(self.input);
        no_grad(self.work)
    }
}

/// The nodes that gradients have reached, each with those of its outputs, by number.
#[derive(Default)]
struct Frontier(BTreeMap<u64, (Arc<Node>, Vec<Option<Tensor>>)>);

impl Frontier {
    fn slot(&mut self, edge: &Edge) -> &mut Option<Tensor> {
        let new = || (Arc::clone(&edge.node), vec![None; edge.node.outputs.len()]);
        &mut self.0.entry(edge.node.number).or_insert_with(new).1[edge.output]
    }

    /// Whether the node that comes next waits for other ranks.
    fn communicates_next(&self) -> bool {
        self.0.last_key_value().is_some_and(|(_, (node, _))| {
            matches!(&*node.role.lock(), Role::Op(Some(step)) if step.communicates)
        })
    }

    fn add(&mut self, op: &str, edge: &Edge, gradient: Tensor) -> Result<()> {
        let Form { shape, dtype, device } = edge.form();
        if gradient.shape() != shape
            || !gradient.dtype().is_float()
            || !device.0.can_use(gradient.buffer.device())
        {
            let reason =
                format!("a gradient of {gradient:?} does not fit {dtype} {shape:?} on {device}");
            return Err(Error::invalid(op, reason));
        }
        let gradient = if gradient.dtype() == *dtype {
            gradient.into_detached()
        } else {
            gradient.copied(*dtype)?
        };
        accumulate(self.slot(edge), gradient)
    }
}

fn accumulate(sum: &mut Option<Tensor>, gradient: Tensor) -> Result<()> {
    *sum = Some(match sum.take() {
        Some(earlier) => combine(Operator::Add, earlier, gradient)?,
        None => gradient,
    });
    Ok(())
}

/// Runs backward from each `(tensor, gradient)`. With `deferred`, the weight jobs are added to it
/// instead of being run.
///
/// Nodes are visited from the newest to the oldest. So every use of a node's outputs is done before
/// it, and gradients are summed in the same order whatever was recomputed.
pub(crate) fn backward(
    roots: Vec<(Tensor, Tensor)>,
    mut deferred: Option<&mut Vec<WeightJob>>,
) -> Result<()> {
    let mut frontier = Frontier::default();
    for (root, gradient) in roots {
        let edge = root.edge.as_ref().ok_or_else(|| {
            let reason = "the tensor depends on no trainable parameter and no tracked tensor, or was made under no_grad";
            Error::invalid("backward", reason)
        })?;
        frontier.add("backward", edge, gradient)?;
    }
    let (defers, mut jobs) = (deferred.is_some(), Vec::new());
    while let Some((_, (node, gradients))) = frontier.0.pop_last() {
        no_grad(|| visit(&node, gradients, &mut frontier, (&mut jobs, defers)))?;
        match &mut deferred {
            Some(all) => all.append(&mut jobs),
            None if frontier.communicates_next() => {}
            None => jobs.drain(..).try_for_each(WeightJob::run)?,
        }
    }
    Ok(())
}

fn visit(
    node: &Node,
    gradients: Vec<Option<Tensor>>,
    frontier: &mut Frontier,
    (jobs, defers): (&mut Vec<WeightJob>, bool),
) -> Result<()> {
    let step = match &mut *node.role.lock() {
        Role::Leaf(sum) => {
            return gradients
                .into_iter()
                .flatten()
                .try_for_each(|gradient| accumulate(sum, gradient));
        }
        Role::Op(step) => step.take().ok_or_else(|| {
            let reason = "has already run through this tensor and freed what it needs; \
                          add the losses and call it once, or detach the tensor";
            Error::invalid("backward", reason)
        })?,
    };
    let op = Arc::clone(&step.op);
    Stamp::check_all(&step.stamps, op.name())?;
    let owed = step.edges.iter().map(Option::is_some).collect();
    let mut pass = Backward { step, forms: &node.outputs, gradients, owed, frontier, jobs, defers };
    op.backward(&mut pass)?;
    match pass.owed.iter().position(|&owed| owed) {
        Some(input) => {
            Err(Error::invalid(op.name(), format!("has no gradient for its input {input}")))
        }
        None => Ok(()),
    }
}

/// Recomputes the first dropped values that a backward from `outputs` will read, so that a pipeline
/// stage has work while it waits for their gradients.
///
/// It stops after one region, since recomputing all of them would undo the saving. It does nothing
/// if backward would first free a kept tensor, since a replay beside that tensor would raise the peak.
pub(crate) fn replay_ahead(outputs: &[Tensor]) -> Result<()> {
    let entry = |edge: &Edge| (edge.node.number, Arc::clone(&edge.node));
    let mut nodes: BTreeMap<_, _> =
        outputs.iter().flat_map(|output| &output.edge).map(entry).collect();
    while let Some((_, node)) = nodes.pop_last() {
        let Role::Op(Some(step)) = &*node.role.lock() else { continue };
        let mut absent = step.saved.iter().filter(|(_, saved)| saved.absent().is_some()).peekable();
        if absent.peek().is_some() {
            return absent.try_for_each(|(_, saved)| saved.clone().read().map(drop));
        }
        if step.saved.iter().any(|(_, saved)| matches!(saved, Saved::Kept(_))) {
            break;
        }
        nodes.extend(step.edges.iter().flatten().map(entry));
    }
    Ok(())
}

/// What an [`Op`](super::Op)'s backward reads from, and gives its gradients to.
pub struct Backward<'a> {
    step: Step,
    forms: &'a [Form],
    gradients: Vec<Option<Tensor>>,
    /// Which inputs still wait for a gradient.
    owed: Vec<bool>,
    frontier: &'a mut Frontier,
    jobs: &'a mut Vec<WeightJob>,
    /// Whether the schedule runs the jobs later, and not right after this op.
    defers: bool,
}

impl Backward<'_> {
    /// The gradient of an output; zeros if the loss does not depend on it.
    pub fn gradient(&self, output: usize) -> Result<Tensor> {
        match (self.gradients.get(output), self.forms.get(output)) {
            (Some(Some(gradient)), _) => Ok(gradient.clone()),
            (_, Some(form)) => Tensor::filled(&form.device, form.dtype, &form.shape, 0.0),
            (_, None) => Err(self.error(format!("has no output {output}"))),
        }
    }

    /// An input that the op [saves](super::Op::saves).
    pub fn input(&self, input: usize) -> Result<Tensor> {
        self.step.saved[self.find(Slot::Input(input))?].1.clone().read()
    }

    /// An output that the op [saves](super::Op::saves).
    pub fn output(&self, output: usize) -> Result<Tensor> {
        self.step.saved[self.find(Slot::Output(output))?].1.clone().read()
    }

    /// Whether an input needs a gradient.
    pub fn needs(&self, input: usize) -> bool {
        self.edge(input).is_some()
    }

    /// Adds to an input's gradient. It does nothing for an input that needs none.
    pub fn give(&mut self, input: usize, gradient: Tensor) -> Result<()> {
        let Some(edge) = self.step.edges.get(input) else {
            return Err(self.error(format!("has no input {input}")));
        };
        self.owed[input] = false;
        edge.as_ref().map_or(Ok(()), |edge| self.frontier.add(self.step.op.name(), edge, gradient))
    }

    /// Whether the loss depends on an output.
    pub(crate) fn has_gradient(&self, output: usize) -> bool {
        matches!(self.gradients.get(output), Some(Some(_)))
    }

    /// Leaves an input's gradient absent, because no output that has one depends on it.
    pub(crate) fn withhold(&mut self, input: usize) {
        self.owed[input] = false;
    }

    /// Takes the first output's gradient, so that it can be overwritten if nothing else holds it.
    pub(crate) fn take_gradient(&mut self) -> Result<Tensor> {
        let gradient = self.gradient(0);
        self.gradients.clear();
        gradient
    }

    /// Takes the claim on a saved tensor, which is not made again until it is read.
    pub(crate) fn take(&mut self, slot: Slot) -> Result<Saved> {
        let at = self.find(slot)?;
        Ok(self.step.saved.swap_remove(at).1)
    }

    /// Takes what other uses of an input have given it so far, for a kernel that adds as it goes.
    pub(crate) fn take_sum(&mut self, input: usize) -> Option<Tensor> {
        let edge = self.edge(input)?.clone();
        self.frontier.slot(&edge).take()
    }

    /// The shape of an input that needs a gradient.
    pub(crate) fn input_shape(&self, input: usize) -> Vec<usize> {
        self.edge(input).map(|edge| edge.form().shape.clone()).unwrap_or_default()
    }

    /// Leaves work on the parameters' gradients for after this op, or for later in the schedule.
    pub(crate) fn defer(&mut self, job: impl FnOnce() -> Result<()> + Send + 'static) {
        self.defer_reading(None, job);
    }

    /// The same for a job that reads the saved `input`.
    pub(crate) fn defer_reading(
        &mut self,
        input: Option<Saved>,
        job: impl FnOnce() -> Result<()> + Send + 'static,
    ) {
        self.jobs.push(WeightJob { work: Box::new(job), input });
    }

    /// Runs a collective on `buffer`, beside the weight jobs that have waited for it.
    pub(crate) fn beside_jobs(
        &mut self,
        group: &Group,
        operation: Operation,
        buffer: &Buffer,
    ) -> Result<()> {
        if self.jobs.is_empty() {
            return group.run(operation, slice::from_ref(buffer));
        }
        // To make an input again may take a collective too, which must not queue behind this one.
        let mut inputs = self.jobs.iter_mut().filter_map(|job| job.input.take());
        inputs.try_for_each(|input| input.read().map(drop))?;
        let pending = group.start(operation, slice::from_ref(buffer))?;
        self.jobs.drain(..).try_for_each(WeightJob::run)?;
        pending.wait()
    }

    /// Runs the jobs so far, unless the schedule wants them later, so that they free what they hold.
    pub(crate) fn run_jobs_unless_deferred(&mut self) -> Result<()> {
        if self.defers { Ok(()) } else { self.jobs.drain(..).try_for_each(WeightJob::run) }
    }

    fn edge(&self, input: usize) -> Option<&Edge> {
        self.step.edges.get(input)?.as_ref()
    }

    fn find(&self, slot: Slot) -> Result<usize> {
        let at = self.step.saved.iter().position(|(saved, _)| *saved == slot);
        at.ok_or_else(|| self.error(format!("reads {slot:?} in backward, and does not save it")))
    }

    fn error(&self, reason: String) -> Error {
        Error::invalid(self.step.op.name(), reason)
    }
}
