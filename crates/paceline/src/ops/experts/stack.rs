//! The three products of a stack of matrices, one for each expert, and those of its adapter.

use paceline_device::Buffer;
use paceline_device::kernel::{GroupedGradient, GroupedMatmul, GroupedRows, Operand, Stack};

use super::routing::Order;
use crate::tensor::tape::{Backward, Saved};
use crate::tensor::{Layouts, Quantized};
use crate::{DType, Parameter, Result, Tensor};

/// An operand of a product.
#[derive(Clone, Copy)]
pub(super) enum Input<'a> {
    /// It has a row for each token, which the product gathers.
    Tokens(&'a Tensor),
    /// It has the experts' rows.
    Rows(&'a Tensor),
}

impl<'a> Input<'a> {
    fn tensor(self) -> &'a Tensor {
        let (Self::Tokens(tensor) | Self::Rows(tensor)) = self;
        tensor
    }

    fn operand(self, order: &'a Order) -> GroupedRows<'a> {
        let (tensor, tokens) =
            (self.tensor(), matches!(self, Self::Tokens(_)).then_some(&order.tokens));
        GroupedRows { buffer: &tensor.buffer, stride: tensor.matrix()[1], tokens, scale: None }
    }
}

/// Which way a product goes through the matrices.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Forward,
    Backward,
}

/// A parameter `[experts * outputs, inputs]`, and whether it trained when the op was made.
#[derive(Clone)]
pub(super) struct Matrices {
    pub parameter: Parameter,
    trains: bool,
}

impl Matrices {
    fn new(parameter: &Parameter) -> Self {
        Self { parameter: parameter.clone(), trains: parameter.is_trainable() }
    }

    /// `[n, k]` of a product that goes that way.
    pub fn shape(&self, way: Way, order: &Order) -> [usize; 2] {
        let [outputs, inputs] =
            [self.parameter.shape()[0] / order.sizes.experts, self.parameter.shape()[1]];
        if way == Way::Forward { [outputs, inputs] } else { [inputs, outputs] }
    }

    /// Shows `launch` the operands of a product with `x`, in FP8 if the weights are.
    pub fn with_operands(
        &self,
        (way, x): (Way, Input<'_>),
        order: &Order,
        launch: impl FnOnce(GroupedRows<'_>, Stack<'_>) -> Result<()>,
    ) -> Result<()> {
        let ([outputs, inputs], rows) = (self.shape(Way::Forward, order), x.operand(order));
        if !self.parameter.is_fp8() {
            let weight = self.parameter.hold()?;
            let stored = if way == Way::Forward { Operand::inner } else { Operand::outer };
            return launch(rows, Stack { first: stored(&weight, inputs), step: outputs * inputs });
        }
        let weight = self.parameter.hold_fp8()?;
        let transposed = (way == Way::Backward).then(|| weight.transposed()).transpose()?;
        let (format, first, step) = match &transposed {
            None => (DType::F8E4M3, weight.rows()?, outputs * weight.rows()?.stride),
            Some(weight) => (DType::F8E5M2, weight.columns()?, outputs),
        };
        let quantized = Quantized::new(x.tensor(), format, Layouts { rows: true, columns: false })?;
        let Operand { buffer, stride, scale, .. } = quantized.rows()?;
        launch(GroupedRows { buffer, stride, scale, ..rows }, Stack { first, step })
    }

    /// The product with `x`, added to a `sum` if there is one.
    fn product(
        &self,
        (way, x): (Way, Input<'_>),
        order: &Order,
        sum: Option<Tensor>,
    ) -> Result<Tensor> {
        let (groups, shape, accumulate) = (order.groups(), self.shape(way, order), sum.is_some());
        let out = sum.map_or_else(|| x.tensor().sibling(&[groups.rows, shape[0]]), Ok)?;
        self.with_operands((way, x), order, |left, right| {
            out.launch(GroupedMatmul { groups, shape, left, right, out: &out.buffer, accumulate })
        })?;
        Ok(out)
    }

    /// Adds to their gradient. That sum runs over gathered rows, which FP8 products cannot do.
    fn train(&self, gradient: Input<'_>, x: Input<'_>, order: &Order) -> Result<()> {
        let (groups, shape) = (order.groups(), self.shape(Way::Forward, order));
        let (left, right) = (gradient.operand(order), x.operand(order));
        let add = |out: &Buffer, accumulate| {
            out.device().launch(GroupedGradient { groups, shape, left, right, out, accumulate })
        };
        if self.trains { self.parameter.contribute_product(add) } else { Ok(()) }
    }
}

/// One linear layer of all experts: `x W[e]^T + scale * x A[e]^T B[e]^T`.
#[derive(Clone)]
pub(crate) struct Stacked {
    pub(super) weight: Matrices,
    adapter: Option<([Matrices; 2], f32)>,
}

impl Stacked {
    pub fn new(weight: &Parameter, adapter: Option<([&Parameter; 2], f32)>) -> Self {
        let adapter = adapter.map(|(factors, scale)| (factors.map(Matrices::new), scale));
        Self { weight: Matrices::new(weight), adapter }
    }

    fn all(&self) -> impl Iterator<Item = &Matrices> {
        self.adapter.iter().flat_map(|(factors, _)| factors).chain([&self.weight])
    }

    pub(super) fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.all().map(|matrices| &matrices.parameter)
    }

    pub(super) fn trains(&self) -> bool {
        self.all().any(|matrices| matrices.trains)
    }

    /// Whether the weight's product is all there is, so that SwiGLU can follow within it.
    pub(super) fn is_plain(&self) -> bool {
        self.adapter.is_none()
    }

    /// The output for an input, or the input's gradient for the output's. Either has the experts' rows.
    pub(super) fn apply(&self, (way, x): (Way, Input<'_>), order: &Order) -> Result<Tensor> {
        let out = self.weight.product((way, x), order, None)?;
        let Some(([a, b], scale)) = &self.adapter else { return Ok(out) };
        let [first, second] = if way == Way::Forward { [a, b] } else { [b, a] };
        let low = first.product((way, x), order, None)?.scale(*scale)?;
        second.product((way, Input::Rows(&low)), order, Some(out))
    }

    /// Leaves the parameters' gradients to a weight job. `sides` tells the output's `gradient` and
    /// the input `x`, in that order, which kind of operand each is.
    pub(super) fn defer_training(
        &self,
        pass: &mut Backward<'_>,
        (gradient, x): (&Tensor, Saved),
        order: &Order,
        sides: for<'a> fn(&'a Tensor, &'a Tensor) -> [Input<'a>; 2],
    ) {
        let (Self { weight, adapter }, gradient, order) =
            (self.clone(), gradient.clone(), order.clone());
        pass.defer(move || {
            let x = x.read()?;
            let [gradient, x] = sides(&gradient, &x);
            weight.train(gradient, x, &order)?;
            let Some(([a, b], scale)) = adapter else { return Ok(()) };
            let low = a.product((Way::Forward, x), &order, None)?.scale(scale)?;
            b.train(gradient, Input::Rows(&low), &order)?;
            let low = b.product((Way::Backward, gradient), &order, None)?.scale(scale)?;
            a.train(Input::Rows(&low), x, &order)
        });
    }
}
