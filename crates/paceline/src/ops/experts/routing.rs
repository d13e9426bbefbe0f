//! The router's choices, and their order by expert.

use paceline_device::Buffer;
use paceline_device::kernel::{
    self, Gather, GatherShape, Groups, RouteBackward, Router, SortChoices, SumChoices,
};

use crate::tensor::elements;
use crate::tensor::tape::{Backward, Call, Op, Slot, unpack};
use crate::{DType, Result, Tensor};

/// From logits `[.., sequence, experts]` to the outputs of the kernel: weights, choices, loads, and
/// the terms of the balancing loss.
pub(crate) struct Route {
    pub top_k: usize,
    pub renormalizes: bool,
    /// Each sequence's tokens before its padding.
    pub lengths: Option<Tensor>,
    /// The gradient of each sequence's balancing loss, which backward adds by itself.
    pub balance_gradient: f32,
}

const CHOICES: usize = 1;
const LOADS: usize = 2;

impl Route {
    pub fn run(self, logits: Tensor) -> Result<[Tensor; 4]> {
        let outputs = Call::new(self).run(vec![logits])?;
        Ok(std::array::from_fn(|index| outputs[index].clone()))
    }

    fn router<'a>(&'a self, logits: &'a Tensor) -> Router<'a> {
        let leading = &logits.shape()[..logits.shape().len() - 1];
        let (&sequence, batch) = leading.split_last().unwrap_or((&1, &[]));
        Router {
            shape: [elements(batch), sequence, logits.matrix()[1]],
            top_k: self.top_k,
            renormalizes: self.renormalizes,
            logits: &logits.buffer,
            lengths: self.lengths.as_ref().map(Tensor::buffer),
        }
    }
}

impl Op for Route {
    fn name(&self) -> &str {
        "route"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [logits] = unpack(self, inputs)?;
        let router @ Router { shape: [batch, _, experts], top_k, .. } = self.router(&logits);
        let empty = |dtype, shape: &[usize]| Tensor::empty(&logits.device(), dtype, shape);
        let outputs = [
            empty(DType::F32, &[router.tokens(), top_k])?,
            empty(DType::I32, &[router.tokens(), top_k])?,
            empty(DType::F32, &[batch, experts])?,
            empty(DType::F32, &[router.tokens()])?,
        ];
        let [weights, choices, loads, balance] = outputs.each_ref().map(Tensor::buffer);
        logits.launch(kernel::Route { router, choices, weights, loads, balance })?;
        Ok(outputs.into())
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        vec![Slot::Input(0), Slot::Output(CHOICES), Slot::Output(LOADS)]
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (gradient, logits) = (pass.take_gradient()?, pass.input(0)?);
        let out = logits.sibling(logits.shape())?;
        logits.launch(RouteBackward {
            router: self.router(&logits),
            choices: &pass.output(CHOICES)?.buffer,
            loads: &pass.output(LOADS)?.buffer,
            gradient: &gradient.buffer,
            balance_gradient: self.balance_gradient,
            out: &out.buffer,
        })?;
        pass.give(0, out)
    }
}

/// The tokens that come to a rank, and its share of the experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub tokens: usize,
    pub top_k: usize,
    /// The experts on each rank.
    pub experts: usize,
    /// `(rank, ranks)` of those that share the experts out.
    pub place: (usize, usize),
}

impl Sizes {
    /// Enough for all tokens to choose this rank's experts.
    pub(super) fn rows(self) -> usize {
        self.tokens.saturating_mul(self.top_k.min(self.experts))
    }

    fn choices(self) -> usize {
        self.tokens.saturating_mul(self.top_k)
    }
}

/// Where the rows of each expert and of each token are. It is views of the tensor that [`sort`] gives.
#[derive(Clone)]
pub(super) struct Order {
    pub sizes: Sizes,
    offsets: Buffer,
    /// Each row's token.
    pub tokens: Buffer,
    /// Each choice's row.
    rows: Buffer,
}

impl Order {
    pub fn of(sizes: Sizes, all: &Tensor) -> Result<Self> {
        let (all, cut) = (&all.buffer, sizes.rows() + sizes.choices());
        let (tokens, rows) = (all.slice(0..sizes.rows())?, all.slice(sizes.rows()..cut)?);
        Ok(Self { sizes, offsets: all.skip(cut)?, tokens, rows })
    }

    pub fn groups(&self) -> Groups<'_> {
        let (rows, even_share) =
            (self.sizes.rows(), self.sizes.choices().div_ceil(self.sizes.place.1));
        Groups { offsets: &self.offsets, rows, expected_rows: even_share.min(rows) }
    }

    /// Each token's sum of its `rows`, in `shape`.
    pub fn sum(&self, rows: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let out = rows.sibling(shape)?;
        rows.launch(SumChoices {
            shape: [self.sizes.tokens, self.sizes.top_k, rows.matrix()[1]],
            input: &rows.buffer,
            expected_rows: self.groups().expected_rows,
            rows: &self.rows,
            out: &out.buffer,
        })?;
        Ok(out)
    }
}

/// Each row's routing weight, and the tensor of an [`Order`].
pub(crate) fn sort(sizes: Sizes, weights: Tensor, choices: Tensor) -> Result<[Tensor; 2]> {
    unpack(&Sort(sizes), Call::new(Sort(sizes)).run(vec![weights, choices])?)
}

struct Sort(Sizes);

impl Op for Sort {
    fn name(&self) -> &str {
        "sort choices"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let ([weights, choices], sizes) = (unpack(self, inputs)?, self.0);
        let row_weights = weights.sibling(&[sizes.rows()])?;
        let all = choices.sibling(&[sizes.rows() + sizes.choices() + sizes.experts + 1])?;
        let Order { offsets, tokens, rows, .. } = &Order::of(sizes, &all)?;
        weights.launch(SortChoices {
            shape: [sizes.tokens, sizes.top_k],
            first_expert: sizes.place.0 * sizes.experts,
            choices: &choices.buffer,
            weights: &weights.buffer,
            offsets,
            rows,
            tokens,
            row_weights: &row_weights.buffer,
        })?;
        Ok(vec![row_weights, all])
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        vec![Slot::Output(1)]
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (gradient, order) = (pass.take_gradient()?, Order::of(self.0, &pass.output(1)?)?);
        let out = gradient.sibling(&pass.input_shape(0))?;
        let shape = GatherShape { outer: 1, len: gradient.len(), picks: out.len(), inner: 1 };
        out.launch(Gather {
            shape,
            input: &gradient.buffer,
            indices: &order.rows,
            out: &out.buffer,
        })?;
        pass.give(0, out)
    }
}
