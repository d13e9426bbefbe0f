//! The tape: which ops made a tensor, and what they need for backward.
//!
//! It is two graphs. *Nodes* say where gradients go. *Values* say how to make a dropped tensor
//! again. Both are reference-counted, so whatever no later step can use is freed at once.

mod backward;
mod mode;
mod node;
mod stamp;
mod value;

use std::sync::Arc;

pub use backward::Backward;
pub(crate) use backward::{WeightJob, backward, replay_ahead};
pub(crate) use mode::{Mode, dropping_if};
pub use mode::{Outputs, drop_output, no_grad, recompute};
pub(crate) use node::Edge;
use node::Node;
pub(crate) use stamp::{Stamp, Version};
pub(crate) use value::{Saved, Value};

use crate::{Error, Result, Tensor};

/// An operation with its own backward. Run it with [`apply`].
///
/// Both methods work on plain tensors, and nothing that they do is recorded. So a weight that is to
/// train must be one of the inputs, from [`Parameter::tensor`](crate::Parameter::tensor).
///
/// ```
/// use paceline::{Backward, Device, Op, Result, Tensor, apply};
///
/// struct Cube;
///
/// impl Op for Cube {
///     fn name(&self) -> &str {
///         "cube"
///     }
///
///     fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
///         let x = &inputs[0];
///         Ok(vec![x.mul(x)?.mul(x)?])
///     }
///
///     fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
///         let x = pass.input(0)?;
///         let gradient = pass.gradient(0)?.mul(&x.mul(&x)?.scale(3.0)?)?;
///         pass.give(0, gradient)
///     }
/// }
///
/// let x = Tensor::full(&Device::cpu()?, &[], 2.0)?.tracked();
/// apply(Cube, &[&x])?[0].backward()?;
/// assert_eq!(x.gradient().unwrap().item()?, 12.0);
/// # Ok::<(), paceline::Error>(())
/// ```
pub trait Op: Send + Sync + 'static {
    /// Its name in errors.
    fn name(&self) -> &str;

    /// Computes the outputs. It must be a pure function of `self` and `inputs`, because a
    /// recomputed region calls it again.
    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>>;

    /// What backward will read, given which inputs need a gradient. By default, every input.
    fn saves(&self, needs_gradient: &[bool]) -> Vec<Slot> {
        (0..needs_gradient.len()).map(Slot::Input).collect()
    }

    /// Gives a gradient to each input that needs one. Leaving one out is an error.
    fn backward(&self, pass: &mut Backward<'_>) -> Result<()>;
}

/// One of an [`Op`]'s tensors, by position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Slot {
    /// An input.
    Input(usize),
    /// An output.
    Output(usize),
}

/// Runs `op`, and records it so that gradients flow through it.
pub fn apply(op: impl Op, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    Call::new(op).run(inputs.iter().copied().cloned().collect())
}

/// One call of an op, with the options for recording it.
pub(crate) struct Call {
    op: Arc<dyn Op>,
    /// The parameters that the op reads, beside its inputs.
    stamps: Vec<Stamp>,
    mode: Mode,
    communicates: bool,
}

impl Call {
    pub fn new(op: impl Op) -> Self {
        Self { op: Arc::new(op), stamps: Vec::new(), mode: Mode::current(), communicates: false }
    }

    /// Names parameters that the op reads, and whose gradients it adds to.
    pub fn using(mut self, parameters: impl IntoIterator<Item: Into<Stamp>>) -> Self {
        self.stamps.extend(parameters.into_iter().map(Into::into));
        self
    }

    /// Drops the outputs if `condition` holds, even outside a recomputed region.
    pub fn dropped_if(mut self, condition: bool) -> Self {
        if condition && self.mode == Mode::Keep {
            self.mode = Mode::Drop;
        }
        self
    }

    /// Keeps the outputs even inside a recomputed region, so that the op never runs again.
    pub fn kept(mut self) -> Self {
        if self.mode == Mode::Drop {
            self.mode = Mode::Keep;
        }
        self
    }

    /// Has the weight jobs of the op that backward visits just before this one wait for
    /// [`Backward::beside_jobs`].
    pub fn communicating(self) -> Self {
        Self { communicates: true, ..self }
    }

    /// Runs the op. An input that nothing else holds may be overwritten.
    pub fn run(self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let op = Arc::clone(&self.op);
        self.record(inputs, |inputs| no_grad(|| op.forward(inputs)))
    }

    /// Like [`Self::run`], for the first output.
    pub fn run_one(self, inputs: Vec<Tensor>) -> Result<Tensor> {
        let op = Arc::clone(&self.op);
        let first = self.run(inputs)?.into_iter().next();
        first.ok_or_else(|| Error::invalid(op.name(), "has no output"))
    }

    /// Records the op as the maker of `output`, which a fused kernel has computed with the bits
    /// that the op's forward would give.
    pub fn adopt(self, inputs: Vec<Tensor>, output: Tensor) -> Result<Tensor> {
        Ok(self.record(inputs, |_| Ok(vec![output]))?.swap_remove(0))
    }

    fn record(
        self,
        inputs: Vec<Tensor>,
        compute: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let needs: Vec<bool> = inputs.iter().map(Tensor::is_tracked).collect();
        let trains = self.stamps.iter().any(|stamp| stamp.trains);
        let tracked = self.mode != Mode::NoGrad && (trains || needs.contains(&true));
        let slots = if tracked { self.op.saves(&needs) } else { Vec::new() };

        // The inputs are claimed first, so that the op cannot overwrite one that is needed later.
        let mut saved = self.claim(&slots, &inputs, |slot| match slot {
            Slot::Input(index) => Some(index),
            Slot::Output(_) => None,
        })?;
        let sources = (self.mode == Mode::Drop).then(|| inputs.iter().map(Saved::of).collect());
        let edges: Vec<Option<Edge>> = inputs.iter().map(|input| input.edge.clone()).collect();

        let outputs = compute(inputs.into_iter().map(Tensor::into_detached).collect())?;
        let mut outputs: Vec<Tensor> = outputs.into_iter().map(Tensor::into_detached).collect();
        if let Some(sources) = sources {
            value::drop_outputs(&self.op, &self.stamps, sources, &mut outputs);
        }
        if tracked {
            saved.extend(self.claim(&slots, &outputs, |slot| match slot {
                Slot::Input(_) => None,
                Slot::Output(index) => Some(index),
            })?);
            for (index, output) in outputs.iter_mut().enumerate() {
                output.is_saved = slots.contains(&Slot::Output(index));
            }
            Node::attach(
                node::Step {
                    op: self.op,
                    stamps: self.stamps,
                    edges,
                    saved,
                    communicates: self.communicates,
                },
                &mut outputs,
            );
        }
        Ok(outputs)
    }

    /// Saves those of `tensors` that `index` finds among `slots`.
    fn claim(
        &self,
        slots: &[Slot],
        tensors: &[Tensor],
        index: impl Fn(Slot) -> Option<usize>,
    ) -> Result<Vec<(Slot, Saved)>> {
        let claim = |(slot, index): (Slot, usize)| match tensors.get(index) {
            Some(tensor) => Ok((slot, Saved::of(tensor))),
            None => Err(Error::invalid(self.op.name(), format!("saves {slot:?}, and has none"))),
        };
        slots.iter().filter_map(|&slot| Some((slot, index(slot)?))).map(claim).collect()
    }
}

/// The inputs of a built-in op, as an array.
pub(crate) fn unpack<const N: usize>(op: &dyn Op, inputs: Vec<Tensor>) -> Result<[Tensor; N]> {
    inputs.try_into().map_err(|_| Error::invalid(op.name(), format!("takes {N} inputs")))
}

impl Tensor {
    /// The same elements as a starting point of the tape: backward adds to its
    /// [`gradient`](Self::gradient). Ids never carry one, and come back as they are.
    #[must_use]
    pub fn tracked(&self) -> Self {
        let mut leaf = self.detach();
        if leaf.dtype().is_float() {
            leaf.edge = Some(Node::leaf(&leaf));
        }
        leaf
    }

    /// Whether a gradient flows back through it.
    pub fn is_tracked(&self) -> bool {
        self.edge.is_some()
    }

    /// The gradient that a tensor from [`Self::tracked`] has collected. It is absent, which is not
    /// zero, until a backward has reached it.
    pub fn gradient(&self) -> Option<Self> {
        self.edge.as_ref()?.node.collected()
    }

    /// Adds the gradient of this scalar to every parameter and tracked tensor that it came from,
    /// and frees what the tape held for that.
    pub fn backward(&self) -> Result<()> {
        if self.len() != 1 {
            let reason = format!("needs a scalar, not {self:?}; reduce it, or use backward_with");
            return Err(Error::invalid("backward", reason));
        }
        self.expect_float("backward")?;
        self.backward_with(&self.seed(1.0)?)
    }

    /// Like [`Self::backward`], given the gradient of some loss with respect to this tensor.
    pub fn backward_with(&self, gradient: &Self) -> Result<()> {
        backward(vec![(self.clone(), gradient.clone())], None)
    }

    /// The same value, kept or dropped, through which no gradient flows.
    pub(crate) fn untracked(mut self) -> Self {
        self.edge = None;
        self
    }

    /// Whether backward would recompute it, and the tape therefore keeps none of its elements.
    pub(crate) fn is_dropped(&self) -> bool {
        self.value.is_some()
    }
}
