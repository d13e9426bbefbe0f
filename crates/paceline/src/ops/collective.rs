//! Collectives on tensors, and those of tensor and sequence parallelism. Each one's backward is
//! another collective.

use std::slice;

use paceline_device::Buffer;
use paceline_device::kernel::{Convert, Fill};
use paceline_device::transport::{Collectives, Operation};

use crate::context::TokenSplit;
use crate::tensor::tape::{Backward, Call, Op, Slot};
use crate::{Context, Error, Group, Parameter, Result, Tensor};

impl TokenSplit {
    fn expect(&self, x: &Tensor, leading: &[usize]) -> Result<usize> {
        match x.shape().split_last() {
            Some((&width, rest)) if rest == leading && x.dtype().is_float() => Ok(width),
            _ => Err(Error::invalid(
                "sequence parallelism",
                format!("needs floats of {leading:?} by a width, not {x:?}"),
            )),
        }
    }

    /// Every rank's `[rows, width]` as `[batch, sequence, width]`. All must then make the same of it.
    pub fn join(&self, x: Tensor) -> Result<Tensor> {
        Call::new(Pair(Step::Gather(self.clone()), Step::Scatter(self.clone()))).run_one(vec![x])
    }

    /// Undoes that, with zeros for padding.
    pub fn share(&self, x: Tensor) -> Result<Tensor> {
        Call::new(Pair(Step::Scatter(self.clone()), Step::Gather(self.clone()))).run_one(vec![x])
    }

    /// This rank's rows of the ids `[tokens, width]`, with -1 for padding.
    pub fn share_ids(&self, ids: &Tensor) -> Result<Tensor> {
        let (shape @ [rows, width], device) = ([self.rows(), ids.matrix()[1]], ids.device());
        let own = match rows * self.group.size() == self.tokens() {
            true => ids.sibling(&shape)?,
            false => Tensor::from_ids(&device, &shape, &vec![-1; rows * width])?,
        };
        let input = &ids.buffer.slice(self.held(width))?;
        ids.launch(Convert { input, out: &own.buffer.slice(0..input.len())? }).map(|()| own)
    }

    /// `[rows, width]` of each rank to `[batch, sequence, width]`, without the padding.
    fn gather(&self, x: Tensor) -> Result<Tensor> {
        let width = self.expect(&x, &[self.rows()])?;
        let all = x.sibling(&[self.group.size(), self.rows(), width])?.buffer;
        x.launch(Convert { input: &x.buffer, out: &all.slice(self.own(width))? })?;
        self.group.all_gather(slice::from_ref(&all))?;
        Ok(Tensor::from_buffer(
            all.slice(0..self.tokens() * width)?,
            &[self.batch, self.sequence, width],
        ))
    }

    /// `[batch, sequence, width]`, or its sum over the ranks, to this rank's rows. Padding rows are
    /// zeros, so in backward they add nothing to any parameter's gradient.
    fn scatter(&self, x: Tensor, sum: Option<Summing<'_>>) -> Result<Tensor> {
        let width = self.expect(&x, &[self.batch, self.sequence])?;
        let padded = self.group.size() * self.rows() * width;
        let all = if padded == x.len() {
            if sum.is_some() { x.into_unique()? } else { x }
        } else {
            let all = x.sibling(&[padded])?;
            x.launch(Convert { input: &x.buffer, out: &all.buffer.slice(0..x.len())? })?;
            x.launch(Fill { out: &all.buffer.skip(x.len())?, value: 0.0 })?;
            all
        };
        if let Some(sum) = sum {
            sum(&self.group, Operation::ReduceScatter, &all.buffer)?;
        }
        // A copy, since a view would keep all the ranks' rows alive.
        Tensor::from_buffer(all.buffer.slice(self.own(width))?, &[self.rows(), width])
            .copied(all.dtype())
    }
}

/// Checks that a `weight` which each rank has all of sees a share of the tokens exactly if its
/// gradient will be summed over the ranks. Otherwise that would be too large, or only a part.
pub(crate) fn expect_tokens_of(
    op: &str,
    weight: &Parameter,
    x: &Tensor,
    context: &Context,
) -> Result<()> {
    let is_share = context.split.as_ref().is_some_and(|split| split.is_share(x));
    let reason = match (weight.placement().partial.is_some(), is_share) {
        (true, false) => format!(
            "was made with Init::sequence_parallel for a share of the tokens, which {:?} is not; \
             use Context::sequence_parallel and split_tokens, or make it with another Init",
            x.shape()
        ),
        (false, true) => format!(
            "got this rank's share of the tokens, {:?}; make it with Init::sequence_parallel",
            x.shape()
        ),
        _ => return Ok(()),
    };
    Err(Error::invalid(op, reason))
}

/// The ranks that a layer's weights are split over.
#[derive(Clone, Debug)]
pub(crate) struct TensorSplit {
    pub group: Group,
    /// Whether the tokens are split over them between such layers.
    pub sequence: bool,
}

impl TensorSplit {
    /// Gives every rank all of `x`, and sums their gradients of it.
    pub fn enter(&self, x: Tensor, context: &Context) -> Result<Tensor> {
        match self.tokens(context)? {
            // Gathered again in backward, or each rank would keep all the tokens after all.
            Some(split) => Call::new(Pair(Step::Gather(split.clone()), Step::SumScatter(split)))
                .dropped_if(true),
            None => Call::new(Pair(Step::Same, Step::Sum(self.group.clone())))
                .dropped_if(x.is_dropped()),
        }
        .communicating()
        .run_one(vec![x])
    }

    /// Sums the ranks' parts of `x`.
    pub fn leave(&self, x: Tensor, context: &Context) -> Result<Tensor> {
        let pair = match self.tokens(context)? {
            Some(split) => Pair(Step::SumScatter(split.clone()), Step::Gather(split)),
            None => Pair(Step::Sum(self.group.clone()), Step::Same),
        };
        Call::new(pair).run_one(vec![x])
    }

    fn tokens(&self, context: &Context) -> Result<Option<TokenSplit>> {
        if self.sequence == context.split.is_some() {
            return Ok(context.split.clone());
        }
        let reason =
            "needs both Init::sequence_parallel and Context::sequence_parallel, or neither";
        Err(Error::invalid("sequence parallelism", reason))
    }
}

/// Collectives. Every rank of the group makes the same call, on tensors of one shape and type. Each
/// rank's result counts as a value of its own, so backward sums the ranks' gradients and is
/// collective too.
impl Tensor {
    /// The elementwise sum over the ranks of `group`.
    pub fn all_reduce(&self, group: &Group) -> Result<Self> {
        Call::new(Pair(Step::Sum(group.clone()), Step::Sum(group.clone())))
            .run_one(vec![self.clone()])
    }

    /// Every rank's tensor, in rank order along a new first axis.
    pub fn all_gather(&self, group: &Group) -> Result<Self> {
        Call::new(Pair(Step::Stack(group.clone()), Step::SumUnstack(group.clone())))
            .run_one(vec![self.clone()])
    }

    /// This rank's entry of the sum over `group`, where the first axis has an entry for each rank.
    pub fn reduce_scatter(&self, group: &Group) -> Result<Self> {
        if self.shape().first() != Some(&group.size()) {
            let reason =
                format!("needs a first axis of {}, and got {:?}", group.size(), self.shape());
            return Err(Error::invalid("reduce_scatter", reason));
        }
        Call::new(Pair(Step::SumUnstack(group.clone()), Step::Stack(group.clone())))
            .run_one(vec![self.clone()])
    }
}

impl Tensor {
    /// This rank's `[rows, width]` of a `[batch, sequence, width]` that all tensor ranks hold. Where
    /// the tokens do not divide, the last rows are padding. Without
    /// [`Context::sequence_parallel`] it changes nothing.
    pub fn split_tokens(&self, context: &Context) -> Result<Self> {
        context.split.as_ref().map_or_else(|| Ok(self.clone()), |split| split.share(self.clone()))
    }

    /// Undoes [`Self::split_tokens`]. Every tensor rank must then compute the same loss from it.
    pub fn join_tokens(&self, context: &Context) -> Result<Self> {
        context.split.as_ref().map_or_else(|| Ok(self.clone()), |split| split.join(self.clone()))
    }
}

enum Step {
    Same,
    Sum(Group),
    Stack(Group),
    SumUnstack(Group),
    Gather(TokenSplit),
    Scatter(TokenSplit),
    SumScatter(TokenSplit),
}

/// Runs a collective that sums a buffer.
type Summing<'a> = &'a mut dyn FnMut(&Group, Operation, &Buffer) -> Result<()>;

impl Step {
    fn apply(&self, x: Tensor, summing: Summing<'_>) -> Result<Tensor> {
        match self {
            Self::Same => Ok(x),
            Self::Sum(group) => {
                let sum = x.into_unique()?;
                summing(group, Operation::AllReduce, &sum.buffer)?;
                Ok(sum)
            }
            Self::Stack(group) => {
                let all = x.sibling(&[&[group.size()], x.shape()].concat())?;
                x.launch(Convert { input: &x.buffer, out: &group.own_part(&all.buffer)? })?;
                group.all_gather(slice::from_ref(&all.buffer))?;
                Ok(all)
            }
            Self::SumUnstack(group) => {
                let all = x.into_unique()?;
                summing(group, Operation::ReduceScatter, &all.buffer)?;
                Tensor::from_buffer(group.own_part(&all.buffer)?, &all.shape()[1..])
                    .copied(all.dtype())
            }
            Self::Gather(split) => split.gather(x),
            Self::Scatter(split) => split.scatter(x, None),
            Self::SumScatter(split) => split.scatter(x, Some(summing)),
        }
    }
}

/// A forward step and its backward.
struct Pair(Step, Step);

impl Op for Pair {
    fn name(&self) -> &str {
        "collective"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let in_line = &mut |group: &Group, operation, buffer: &Buffer| {
            group.run(operation, slice::from_ref(buffer))
        };
        inputs.into_iter().map(|x| self.0.apply(x, in_line)).collect()
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        Vec::new()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = self.1.apply(pass.take_gradient()?, &mut |group, operation, buffer| {
            pass.beside_jobs(group, operation, buffer)
        })?;
        pass.give(0, gradient)
    }
}
