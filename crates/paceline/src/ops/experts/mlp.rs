//! The experts' two linear layers, with the SwiGLU between them that also applies the routing weights.
//!
//! As in a dense MLP, the activation carries no gradient: the second layer's backward goes straight
//! to the gates, the ups and the routing weights. Backward needs neither a permuted copy of the
//! input nor the experts' outputs.

use paceline_device::kernel::{
    GateGradients, GatesAndUps, GroupedGated, GroupedGatedBackward, WeightedSwiGlu,
    WeightedSwiGluBackward,
};

use super::routing::{Order, Sizes};
use super::stack::{Input, Stacked, Way};
use crate::context::BlockRecompute;
use crate::tensor::tape::{Backward, Call, Op, Slot, dropping_if, unpack};
use crate::{Error, Result, Tensor};

const NAME: &str = "experts";

/// Each token's weighted sum of the outputs of its experts on this rank, in the shape of `x`.
/// `weights` and `order` are what [`sort`](super::sort) gave.
///
/// Where ranks share the experts out, the gates and ups have room for many more rows than are in use.
/// So they are always made again in backward, and only one layer's exist at a time.
pub(crate) fn through_experts(
    [up, down]: [Stacked; 2],
    x: Tensor,
    (sizes, [weights, order]): (Sizes, [Tensor; 2]),
    recompute: BlockRecompute,
) -> Result<Tensor> {
    let (shape, finds_amax) = (x.shape().to_vec(), down.weight.parameter.is_fp8());
    let activate = Activate { sizes, finds_amax };
    let beside = |tensor: Tensor| vec![tensor, weights.clone().untracked(), order.clone()];
    let call = Call::new(Up(up.clone(), activate)).using(up.parameters());
    let [gate_up, activation] =
        unpack(&activate, call.dropped_if(sizes.place.1 > 1).run(beside(x))?)?;
    let mut activation = activation.untracked();
    if recompute.activation && !activation.is_dropped() {
        let inputs = beside(gate_up.clone().untracked());
        activation = dropping_if(true, || Call::new(activate).adopt(inputs, activation))?;
    }
    let call = Call::new(Down { stack: down.clone(), sizes, shape }).using(down.parameters());
    call.run_one(vec![activation, weights, order, gate_up])
}

/// The places of the ops' inputs after the first.
const WEIGHTS: usize = 1;
const ORDER: usize = 2;
const GATE_UP: usize = 3;

fn gates_and_ups<'a>(
    order: &'a Order,
    gate_up: &'a Tensor,
    weights: &'a Tensor,
) -> GatesAndUps<'a> {
    let (groups, width) = (order.groups(), gate_up.matrix()[1] / 2);
    GatesAndUps { groups, width, gate_up: &gate_up.buffer, weights: &weights.buffer }
}

/// From the gates and ups to the activation. It is recorded only to make that again.
#[derive(Clone, Copy)]
struct Activate {
    sizes: Sizes,
    finds_amax: bool,
}

impl Activate {
    /// Has `launch` make the activation.
    fn by(
        self,
        [gate_up, weights]: [&Tensor; 2],
        order: &Order,
        launch: impl FnOnce(WeightedSwiGlu<'_>) -> Result<()>,
    ) -> Result<Tensor> {
        let inputs = gates_and_ups(order, gate_up, weights);
        let out =
            gate_up.sibling(&[self.sizes.rows(), inputs.width])?.with_amax(self.finds_amax)?;
        launch(WeightedSwiGlu { inputs, out: &out.buffer, amax: out.amax.as_ref() }).map(|()| out)
    }
}

impl Op for Activate {
    fn name(&self) -> &str {
        NAME
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let [gate_up, weights, order] = unpack(self, inputs)?;
        let order = Order::of(self.sizes, &order)?;
        Ok(vec![self.by([&gate_up, &weights], &order, |kernel| gate_up.launch(kernel))?])
    }

    fn backward(&self, _: &mut Backward<'_>) -> Result<()> {
        Err(Error::invalid(NAME, "the activation carries no gradient"))
    }
}

/// From the tokens to the rows' gates and ups, and their activation.
struct Up(Stacked, Activate);

impl Op for Up {
    fn name(&self) -> &str {
        NAME
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let ([x, weights, order], Self(stack, activate)) = (unpack(self, inputs)?, self);
        let (order, product) =
            (&Order::of(activate.sizes, &order)?, (Way::Forward, Input::Tokens(&x)));
        let [outputs, hidden] = stack.weight.shape(Way::Forward, order);
        let gate_up = match stack.is_plain() {
            true => x.sibling(&[order.sizes.rows(), outputs])?,
            false => stack.apply(product, order)?,
        };
        let activation = activate.by([&gate_up, &weights], order, |activation| {
            if !stack.is_plain() {
                return x.launch(activation);
            }
            stack.weight.with_operands(product, order, |input, matrices| {
                x.launch(GroupedGated { hidden, input, matrices, activation })
            })
        })?;
        Ok(vec![gate_up, activation])
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        self.0.trains().then_some(Slot::Input(0)).into_iter().chain([Slot::Input(ORDER)]).collect()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (gradient, order) =
            (pass.take_gradient()?, &Order::of(self.1.sizes, &pass.input(ORDER)?)?);
        if self.0.trains() {
            let x = pass.take(Slot::Input(0))?;
            self.0.defer_training(pass, (&gradient, x), order, |gradient, x| {
                [Input::Rows(gradient), Input::Tokens(x)]
            });
        }
        if !pass.needs(0) {
            return Ok(());
        }
        let rows = self.0.apply((Way::Backward, Input::Rows(&gradient)), order)?;
        pass.give(0, order.sum(&rows, &pass.input_shape(0))?)
    }
}

/// From the rows' activation to the tokens' sums, which have this `shape`.
struct Down {
    stack: Stacked,
    sizes: Sizes,
    shape: Vec<usize>,
}

impl Op for Down {
    fn name(&self) -> &str {
        NAME
    }

    fn forward(&self, mut inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        inputs.truncate(GATE_UP);
        let [activation, _, order] = unpack(self, inputs)?;
        let order = &Order::of(self.sizes, &order)?;
        let rows = self.stack.apply((Way::Forward, Input::Rows(&activation)), order)?;
        drop(activation);
        Ok(vec![order.sum(&rows, &self.shape)?])
    }

    fn saves(&self, needs: &[bool]) -> Vec<Slot> {
        let goes_on = needs.contains(&true);
        let slots =
            [(0, self.stack.trains()), (WEIGHTS, goes_on), (ORDER, true), (GATE_UP, goes_on)];
        slots
            .into_iter()
            .filter_map(|(input, is_saved)| is_saved.then_some(Slot::Input(input)))
            .collect()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (gradient, order) =
            (pass.take_gradient()?, &Order::of(self.sizes, &pass.input(ORDER)?)?);
        if self.stack.trains() {
            let x = pass.take(Slot::Input(0))?;
            self.stack.defer_training(pass, (&gradient, x), order, |gradient, x| {
                [Input::Tokens(gradient), Input::Rows(x)]
            });
        }
        // The weight's job may make the activation again. After it, the gates and ups are free to
        // be overwritten.
        pass.run_jobs_unless_deferred()?;
        if !pass.needs(GATE_UP) && !pass.needs(WEIGHTS) {
            return Ok(());
        }
        let (gate_up, weights) = (pass.take(Slot::Input(GATE_UP))?.read()?, pass.input(WEIGHTS)?);
        let of_gate_up = gate_up.reused()?.with_amax(self.stack.weight.parameter.is_fp8())?;
        let of_weights = weights.sibling(weights.shape())?;
        let (inputs, amax) = (gates_and_ups(order, &gate_up, &weights), of_gate_up.amax.as_ref());
        let out = GateGradients { gate_up: &of_gate_up.buffer, weights: &of_weights.buffer, amax };
        let (product, hidden) = ((Way::Backward, Input::Tokens(&gradient)), gradient.matrix()[1]);
        if self.stack.is_plain() {
            self.stack.weight.with_operands(product, order, |gradient, matrices| {
                gate_up.launch(GroupedGatedBackward { hidden, gradient, matrices, inputs, out })
            })?;
        } else {
            let gradient = &self.stack.apply(product, order)?.buffer;
            gate_up.launch(WeightedSwiGluBackward { inputs, gradient, out })?;
        }
        pass.give(WEIGHTS, of_weights)?;
        pass.give(GATE_UP, of_gate_up)
    }
}
