//! What the tape keeps, frees, replays and refuses.

use paceline::nn::{Activation, Dropout, Init, Layer, Linear, Module, Norm, NormKind, Sequential};
use paceline::{
    Backward, Context, Device, Op, Optimizer, OptimizerConfig, Result, Slot, Tensor, apply,
    no_grad, recompute,
};

use crate::common::{GRAIN, assert_refused, bits, on_both_devices, with_bytes_held};
use crate::pipeline::Counted;

on_both_devices!(
    a_tensor_that_someone_holds_never_changes,
    an_op_can_have_several_inputs_and_outputs,
    an_op_that_breaks_the_rules_is_an_error,
    backward_runs_once_through_a_tensor,
    weights_must_not_change_before_backward,
    a_replay_stops_once_backward_has_what_it_needs,
    no_grad_records_nothing,
    gradients_cross_devices,
    steps_leave_nothing_behind,
);

fn model(device: &Device) -> Result<Sequential> {
    let init = &mut Init::new(device, 0);
    Ok(Sequential::new()
        .then(Linear::new(init, 8, 8)?)
        .then(Norm::new(init, NormKind::Layer, 8, 1e-5)?)
        .then(Dropout::new(0.5))
        .then(Activation::Silu)
        .then(Linear::new(init, 8, 8)?))
}

fn a_tensor_that_someone_holds_never_changes(device: &Device) -> Result<()> {
    let (model, context) = (model(device)?, &mut Context::training(0));
    let mut optimizer = Optimizer::new(model.parameters(), OptimizerConfig::sgd(0.1))?;
    let (x, incoming) =
        (Tensor::normal(device, &[8, 8], 1)?.tracked(), Tensor::normal(device, &[8, 8], 2)?);
    let mut held = Vec::new();
    let mut hold = |tensor: Tensor| -> Result<Tensor> {
        held.push((bits(&tensor)?, tensor.reshape(&[64])?.detach()));
        Ok(tensor)
    };
    hold(x.clone())?;
    hold(incoming.clone())?;
    for recomputed in [false, true, false] {
        let weight = &model.parameters()[0];
        let mut region = || {
            let y = model
                .layers()
                .iter()
                .try_fold(x.clone(), |y, layer| hold(layer.forward(&y, context)?))?;
            let read = hold(weight.tensor()?)?;
            hold(y.add(&read)?.add(&x)?)
        };
        let y = if recomputed { recompute(region) } else { region() }?;
        Dropout::new(0.5).forward(&y, context)?.backward_with(&incoming)?;
        for tensor in [x.gradient().unwrap(), weight.gradient()?.unwrap(), weight.weights()?] {
            hold(tensor)?;
        }
        optimizer.step()?;
    }
    for (at, (before, tensor)) in held.iter().enumerate() {
        assert_eq!(&bits(tensor)?, before, "tensor {at}");
    }
    Ok(())
}

/// `exp(x) * y`, `x + y` and some ids. Its backward reads its first output.
struct Several;

impl Op for Several {
    fn name(&self) -> &str {
        "several"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (x, y) = (&inputs[0], &inputs[1]);
        Ok(vec![x.exp()?.mul(y)?, x.add(y)?, Tensor::from_ids(&x.device(), &[1], &[7])?])
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        vec![Slot::Input(0), Slot::Output(0)]
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        let (first, second) = (pass.gradient(0)?, pass.gradient(1)?);
        pass.give(0, first.mul(&pass.output(0)?)?)?;
        pass.give(0, second.clone())?;
        pass.give(1, first.mul(&pass.input(0)?.exp()?)?.add(&second)?)
    }
}

fn an_op_can_have_several_inputs_and_outputs(device: &Device) -> Result<()> {
    for (used, expected) in [(0..1, [3.0, 1.0]), (1..2, [1.0, 1.0]), (0..2, [4.0, 2.0])] {
        let (x, y) = (
            Tensor::full(device, &[1], 0.0)?.tracked(),
            Tensor::full(device, &[1], 3.0)?.tracked(),
        );
        let loss = recompute(|| {
            let outputs = apply(Several, &[&x, &y])?;
            assert!(outputs[1].is_tracked() && !outputs[2].is_tracked());
            Tensor::concatenate(&outputs[used], 0)?.sum()
        })?;
        loss.backward()?;
        assert_eq!([x.gradient().unwrap().item()?, y.gradient().unwrap().item()?], expected);
    }
    Ok(())
}

/// The identity, with what it saves and its backward given from outside.
struct Careless(Vec<Slot>, fn(&mut Backward<'_>) -> Result<()>);

impl Op for Careless {
    fn name(&self) -> &str {
        "careless"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        Ok(inputs)
    }

    fn saves(&self, _: &[bool]) -> Vec<Slot> {
        self.0.clone()
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        self.1(pass)
    }
}

/// Gives one more element each time that it runs.
struct Impure(Counted);

impl Op for Impure {
    fn name(&self) -> &str {
        "impure"
    }

    fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        Ok(vec![inputs[0].narrow(0, 0..self.0.take() + 1)?])
    }

    fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
        pass.give(0, pass.input(0)?)
    }
}

fn an_op_that_breaks_the_rules_is_an_error(device: &Device) -> Result<()> {
    let x = Tensor::normal(device, &[3], 1)?.tracked();
    let refused = |op: Careless, words: &str| {
        assert_refused(apply(op, &[&x]).and_then(|y| y[0].sum()?.backward()), &["careless", words]);
    };
    refused(Careless(vec![], |_| Ok(())), "no gradient for its input 0");
    refused(
        Careless(vec![], |pass| pass.give(0, pass.gradient(0)?.sum()?)),
        "does not fit f32 [3]",
    );
    refused(Careless(vec![], |pass| pass.give(1, pass.gradient(0)?)), "no input 1");
    refused(Careless(vec![], |pass| pass.give(0, pass.gradient(2)?)), "no output 2");
    refused(Careless(vec![], |pass| pass.give(0, pass.input(0)?)), "does not save it");
    refused(Careless(vec![Slot::Output(4)], |_| Ok(())), "saves Output(4)");

    let counted = Counted::default();
    let loss = recompute(|| {
        let y = &apply(Impure(counted.clone()), &[&x])?[0];
        y.reshape(&[])?.mul(&x)?.sum()
    })?;
    apply(counted, &[&x])?;
    assert_refused(loss.backward(), &["impure", "[1]", "[2]", "recomputed"]);
    assert!(x.gradient().is_none());
    Ok(())
}

fn backward_runs_once_through_a_tensor(device: &Device) -> Result<()> {
    let x = Tensor::full(device, &[], 3.0)?.tracked();
    let square = x.mul(&x)?;
    square.backward()?;
    assert_refused(square.backward(), &["backward", "already run"]);
    assert_refused(square.scale(2.0)?.backward(), &["backward", "already run"]);
    square.detach().mul(&x)?.backward()?;
    assert_eq!(x.gradient().unwrap().item()?, 6.0 + 9.0);
    Ok(())
}

fn weights_must_not_change_before_backward(device: &Device) -> Result<()> {
    let (model, x) = (model(device)?, Tensor::normal(device, &[2, 8], 1)?);
    let loss = || model.forward(&x, &mut Context::training(0))?.sum();
    let mut optimizer = Optimizer::new(model.parameters(), OptimizerConfig::sgd(0.1))?;
    let stale = loss()?;
    loss()?.backward()?;
    optimizer.step()?;
    assert_refused(stale.backward(), &["linear", "weights changed"]);

    // A frozen layer has no backward of its own, and is only replayed.
    let parameters = model.parameters();
    parameters[..2].iter().for_each(|parameter| parameter.set_trainable(false));
    let stale = recompute(loss)?;
    parameters[0].set(&Tensor::full(device, &[8, 8], 1.0)?)?;
    assert_refused(stale.backward(), &["linear", "weights changed"]);
    Ok(())
}

fn a_replay_stops_once_backward_has_what_it_needs(device: &Device) -> Result<()> {
    /// Counts, and saves nothing.
    struct Probe(Counted);

    impl Op for Probe {
        fn name(&self) -> &str {
            "probe"
        }

        fn forward(&self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
            Op::forward(&self.0, inputs)
        }

        fn saves(&self, _: &[bool]) -> Vec<Slot> {
            Vec::new()
        }

        fn backward(&self, pass: &mut Backward<'_>) -> Result<()> {
            self.0.backward(pass)
        }
    }

    let counters: [Counted; 3] = Default::default();
    let probe =
        |at: usize, x: &Tensor| apply(Probe(counters[at].clone()), &[x]).map(|mut y| y.remove(0));
    let x = Tensor::normal(device, &[4], 1)?.tracked();
    let y = recompute(|| {
        let (needed, aside) = (probe(0, &x)?, probe(1, &x)?);
        probe(2, &needed.tanh()?.add(&needed.exp()?)?.add(&aside)?)?.scale(2.0)
    })?;
    y.sum()?.backward()?;
    assert_eq!(counters.map(|counter| counter.take()), [2, 1, 1]);
    Ok(())
}

fn no_grad_records_nothing(device: &Device) -> Result<()> {
    let (model, x) = (model(device)?, Tensor::normal(device, &[8, 8], 1)?.tracked());
    let forward = || model.forward(&x, &mut Context::training(0));
    let (y, held) = with_bytes_held(device, || no_grad(|| recompute(forward)))?;
    assert_eq!((y.is_tracked(), held), (false, GRAIN));
    assert_refused(y.sum()?.backward(), &["backward", "no_grad"]);
    assert!(!recompute(|| no_grad(forward))?.is_tracked());

    // An error within a scope does not leave its mode behind.
    assert!(no_grad(|| x.reshape(&[3])).is_err() && recompute(|| x.reshape(&[3])).is_err());
    let (tracked, held) = with_bytes_held(device, forward)?;
    assert_eq!((tracked.is_tracked(), held, bits(&tracked)?), (true, 4 * GRAIN, bits(&y)?));
    Ok(())
}

fn gradients_cross_devices(device: &Device) -> Result<()> {
    let (other, x) =
        (Device::cpu_with_threads(1)?, Tensor::new(device, &[2], &[1.0, -2.0])?.tracked());
    let loss = recompute(|| {
        let there = x.scale(3.0)?.to_device(&other)?;
        there.mul(&there)?.sum()
    })?;
    loss.backward()?;
    let gradient = x.gradient().unwrap();
    assert_eq!((loss.device(), gradient.device()), (other, device.clone()));
    assert_eq!(gradient.to_vec()?, [18.0, -36.0]);
    Ok(())
}

fn steps_leave_nothing_behind(device: &Device) -> Result<()> {
    {
        let (model, context) = (model(device)?, &mut Context::training(0));
        let mut optimizer = Optimizer::new(model.parameters(), OptimizerConfig::adam(0.1))?;
        let (x, at_rest) = (Tensor::normal(device, &[8, 8], 1)?, device.live_bytes());
        let abandoned = recompute(|| model.forward(&x, context))?.exp()?;
        drop(abandoned);
        // A loss that is kept for a log holds only itself.
        let loss = recompute(|| model.forward(&x, context))?.sum()?;
        loss.backward()?;
        optimizer.step()?;
        assert_eq!(device.live_bytes(), at_rest + GRAIN);
    }
    assert_eq!(device.live_bytes(), 0);
    Ok(())
}

#[test]
fn a_chain_of_100_000_ops_neither_overflows_the_stack_nor_leaks() -> Result<()> {
    let device = Device::cpu_with_threads(1)?;
    for (recomputed, runs_backward) in [(false, false), (false, true), (true, false), (true, true)]
    {
        let x = Tensor::full(&device, &[], 2.0)?.tracked();
        let chain = || {
            let y = (0..100_000).try_fold(x.clone(), |y, _| y.shift(1.0))?;
            y.mul(&y)
        };
        let y = if recomputed { recompute(chain) } else { chain() }?;
        if runs_backward {
            y.backward()?;
            assert_eq!(x.gradient().unwrap().item()?, 200_004.0);
        }
        drop((x, y));
        assert_eq!(device.live_bytes(), 0);
    }
    Ok(())
}
