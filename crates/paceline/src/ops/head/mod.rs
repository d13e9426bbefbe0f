//! A language model's head with its loss, a slice of tokens at a time.
//!
//! The logits are the largest tensor of a step, so only a slice of them exists at a time. If the
//! caller knows which gradient backward will bring, both gradients are made during forward, while
//! each slice exists. That is the one op that is not a pure function. Otherwise backward makes the
//! logits again, which is a fourth product with the vocabulary.
//!
//! Where the host knows the targets, only the rows that have one are computed. They are copied to
//! the front of the buffer for the input's gradient, which then replaces them, so that this takes
//! no more memory.

mod row_weights;
mod selection;
mod slices;

use std::ops::Range;

use paceline_device::Buffer;
use paceline_device::kernel::Fill;

use self::row_weights::RowWeights;
use self::selection::Selection;
use self::slices::Slices;
use crate::tensor::tape::{Backward, Call, Mode, Op, Slot, unpack};
use crate::{Error, Group, Parameter, Result, Tensor};

const NAME: &str = "head";
/// How far the gradient may be from the expected one: a few roundings of a product of factors.
const GRADIENT_TOLERANCE: f32 = 1e-6;

/// The sum of the tokens' losses. As an op, it makes its gradients in backward.
pub(crate) struct HeadLoss {
    weight: Parameter,
    /// The ranks that hold the rest of the vocabulary.
    group: Option<Group>,
    trains_weight: bool,
    trains_input: bool,
}

impl HeadLoss {
    /// For the input `x`, which must have the weight's type and width.
    pub fn new(weight: &Parameter, group: Option<Group>, x: &Tensor) -> Self {
        let recording = Mode::current() != Mode::NoGrad;
        let (trains_weight, trains_input) =
            (recording && weight.is_trainable(), recording && x.is_tracked());
        Self { weight: weight.clone(), group, trains_weight, trains_input }
    }

    /// The loss, for any gradient that backward brings.
    pub fn run(self, x: Tensor, targets: Tensor) -> Result<Tensor> {
        let weight = self.weight.clone();
        Call::new(self).using([&weight]).kept().run_one(vec![x, targets])
    }

    /// The loss, to which backward will bring `gradient`.
    pub fn run_expecting(&self, x: Tensor, targets: &Tensor, gradient: f32) -> Result<Tensor> {
        let (losses, x_gradient) = self.of_all_rows(&x, targets, Some(gradient))?;
        self.record(x, losses.sum()?, x_gradient, gradient)
    }

    /// Like [`Self::run_expecting`], from the rows that have a target. `ids` is a copy of `targets`,
    /// which is overwritten.
    pub fn run_selecting(
        &self,
        x: Tensor,
        (ids, targets): (&Buffer, &[i32]),
        gradient: f32,
    ) -> Result<Tensor> {
        let room = x.sibling(x.shape())?;
        let slices = self.slices(&x)?;
        let selection = Selection::new(targets, &slices);
        let input = selection.gather(&x.buffer, &room.buffer, ids, targets)?;
        for rows in &slices.over(selection.rows()) {
            self.run_slice(&slices, rows, [input, ids], Some(gradient), &room.buffer)?;
        }
        if self.trains_input {
            selection.scatter(&room.buffer, ids, &slices.scratch)?;
        }
        let Slices { losses, scratch, .. } = slices;
        drop(scratch);
        if selection.rows() < losses.len() {
            losses.launch(Fill { out: &losses.buffer.skip(selection.rows())?, value: 0.0 })?;
        }
        self.record(x, losses.sum()?, self.trains_input.then_some(room), gradient)
    }

    /// Like [`Self::run_selecting`], for the loss that `criterion` makes of the tokens' losses.
    ///
    /// Each row's gradients are those of the plain sum, times the loss's derivative by that row. So
    /// the input's can be made first and weighted afterwards. The weight's is a sum over rows and
    /// has to wait, and then all slices but the last need their logits again.
    pub fn run_weighted(
        &self,
        x: Tensor,
        (ids, targets): (&Buffer, &[i32]),
        gradient: f32,
        criterion: impl FnOnce(&[f32]) -> (f32, Vec<f32>),
    ) -> Result<Tensor> {
        let room = x.sibling(x.shape())?;
        let slices = self.slices(&x)?;
        let selection = Selection::new(targets, &slices);
        let input = selection.gather(&x.buffer, &room.buffer, ids, targets)?;
        // Made before the slices, so that the peak does not depend on how many of those there are.
        let trains = self.trains_weight || self.trains_input;
        let weights = trains.then(|| RowWeights::new(&x, slices.height)).transpose()?;
        let all = slices.over(selection.rows());
        for rows in &all {
            if self.trains_weight {
                slices.forward(rows, input, ids, (Some(rows) == all.last()).then_some(gradient))?;
            } else {
                self.run_slice(&slices, rows, [input, ids], Some(gradient), &room.buffer)?;
            }
        }

        let losses = slices.losses.buffer.slice(0..selection.rows())?.read()?;
        let (loss, derivatives) = criterion(&selection.spread(&losses, 0.0));
        if derivatives.len() != targets.len() {
            let (given, wanted) = (derivatives.len(), targets.len());
            let reason = format!("the criterion gave {given} derivatives for {wanted} tokens");
            return Err(Error::invalid(NAME, reason));
        }
        if let Some(weights) = weights {
            weights.set(&selection.pick(&derivatives, 0.0))?;
            for rows in all.iter().rev() {
                if self.trains_weight {
                    if Some(rows) != all.last() {
                        slices.forward(rows, input, ids, Some(gradient))?;
                    }
                    let weighted = weights.times(rows, &slices.part(input, rows)?)?;
                    slices.add_weight_gradient(rows, &weighted)?;
                    if self.trains_input {
                        slices.write_input_gradient(rows, &room.buffer)?;
                    }
                }
                if self.trains_input {
                    weights.apply(rows, &slices.part(&room.buffer, rows)?)?;
                }
            }
        }
        if self.trains_input {
            selection.scatter(&room.buffer, ids, &slices.scratch)?;
        }
        drop(slices);
        let loss = Tensor::full(&x.device(), &[], loss)?;
        self.record(x, loss, self.trains_input.then_some(room), gradient)
    }

    fn slices(&self, x: &Tensor) -> Result<Slices<'_>> {
        Slices::new(&self.weight, self.group.as_ref(), x)
    }

    /// Each token's loss. Given the `gradient` of their sum, it also adds to the weight's gradient
    /// and returns that of `x`, where those are needed.
    fn of_all_rows(
        &self,
        x: &Tensor,
        targets: &Tensor,
        gradient: Option<f32>,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let is_wanted = gradient.is_some() && self.trains_input;
        let room = x.sibling(if is_wanted { x.shape() } else { &[0] })?;
        let slices = self.slices(x)?;
        for rows in &slices.over(targets.len()) {
            self.run_slice(&slices, rows, [&x.buffer, &targets.buffer], gradient, &room.buffer)?;
        }
        Ok((slices.losses, is_wanted.then_some(room)))
    }

    /// The losses of `rows`, and with a `gradient` those gradients that are needed. `x_gradient`
    /// may be `x`.
    fn run_slice(
        &self,
        slices: &Slices<'_>,
        rows: &Range<usize>,
        [x, targets]: [&Buffer; 2],
        gradient: Option<f32>,
        x_gradient: &Buffer,
    ) -> Result<()> {
        let gradient = gradient.filter(|_| self.trains_weight || self.trains_input);
        slices.forward(rows, x, targets, gradient)?;
        if gradient.is_some() && self.trains_weight {
            slices.add_weight_gradient(rows, &slices.part(x, rows)?)?;
        }
        if gradient.is_some() && self.trains_input {
            slices.write_input_gradient(rows, x_gradient)?;
        }
        Ok(())
    }

    /// Puts `loss` on the tape, with the gradient that `x` gets if backward brings `expected`.
    fn record(
        &self,
        x: Tensor,
        loss: Tensor,
        x_gradient: Option<Tensor>,
        expected: f32,
    ) -> Result<Tensor> {
        let inputs = [x].into_iter().chain(x_gradient).collect();
        Call::new(Prepared { expected }).using([&self.weight]).kept().adopt(inputs, loss)
    }
}

impl Op for HeadLoss {
    fn name(&self) -> &str {
        NAME
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [x, targets] = unpack(self, inputs)?;
        Ok(vec![self.of_all_rows(&x, &targets, None)?.0.sum()?])
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let gradient = pass.take_gradient()?.known_item()?;
        let (_, x_gradient) = self.of_all_rows(&pass.input(0)?, &pass.input(1)?, Some(gradient))?;
        x_gradient.map_or(Ok(()), |gradient| pass.give(0, gradient))
    }
}

/// A loss whose gradients were made with it. Its second input is the gradient of its first.
struct Prepared {
    /// The gradient that backward has to bring.
    expected: f32,
}

impl Op for Prepared {
    fn name(&self) -> &str {
        NAME
    }

    fn forward(&self, _: Vec<Tensor>) -> Result<Vec<Tensor>> {
        Err(Error::invalid(NAME, "has made its gradients, and cannot run again"))
    }

    fn saves(&self, needs_gradient: &[bool]) -> Vec<Slot> {
        (1..needs_gradient.len()).map(Slot::Input).collect()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (gradient, expected) = (pass.take_gradient()?.known_item()?, self.expected);
        let is_expected = (gradient - expected).abs() <= GRADIENT_TOLERANCE * expected.abs();
        if !is_expected {
            let reason = format!(
                "made its gradients for a loss whose own gradient is {expected}, and backward \
                 brings {gradient}; state that, or use Head::loss"
            );
            return Err(Error::invalid(NAME, reason));
        }
        if !pass.needs(0) {
            return Ok(());
        }
        let x_gradient = pass.take(Slot::Input(1))?.read()?;
        pass.give(0, x_gradient)
    }
}
