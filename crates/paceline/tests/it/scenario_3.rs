//! A sequential model, cut over the devices of one process, behaves as it did.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use paceline::nn::{
    Activation, Dropout, Embedding, Init, Layer, Linear, Module, Sequential, Visitor,
};
use paceline::pipeline::{Pipe, Recompute, balance_by_size, balance_by_time};
use paceline::{
    Context, DType, Device, Error, Optimizer, OptimizerConfig, Reduce, Result, Tensor, no_grad,
};

use crate::pipeline::{Counted, assert_close, gradients};

const POLICIES: [Recompute; 3] = [Recompute::Always, Recompute::ExceptLast, Recompute::Never];

/// Runs each test body on two CPU devices, and on two openings of a GPU.
macro_rules! on_two_devices {
    ($($body:ident),* $(,)?) => {
        mod cpu {
            $(#[test]
            fn $body() {
                super::$body(&[(); 2].map(|()| paceline::Device::cpu_with_threads(1).unwrap())).unwrap();
            })*
        }
        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $body() {
                super::$body(&[(); 2].map(|()| paceline::Device::cuda_deterministic(0).unwrap())).unwrap();
            })*
        }
    };
}

on_two_devices!(
    scenario_3_one_step_gives_the_parameters_of_the_plain_model,
    scenario_3_any_batch_and_any_devices_give_the_plain_results_with_dropout,
    scenario_3_several_tensors_cross_a_boundary,
    scenario_3_recomputation_changes_memory_and_work_but_no_bit,
    scenario_3_partitions_work_at_the_same_time,
    scenario_3_a_balance_can_be_found,
    scenario_3_a_wrong_balance_is_a_clear_error,
    scenario_3_an_error_in_a_partition_reaches_the_caller,
);

/// A layer made of a function, without parameters.
#[derive(Clone)]
struct Function<F>(F);

impl<F: Clone + Send + Sync> Module for Function<F> {
    fn visit(&mut self, _: &mut Visitor<'_>) {}
}

impl<F: Fn(Vec<Tensor>) -> Result<Vec<Tensor>> + Clone + Send + Sync> Layer for Function<F> {
    fn forward(&self, input: &Tensor, _: &mut Context) -> Result<Tensor> {
        Ok(self.0(vec![input.clone()])?.remove(0))
    }

    fn forward_many(&self, inputs: Vec<Tensor>, _: &mut Context) -> Result<Vec<Tensor>> {
        self.0(inputs)
    }
}

fn linears(device: &Device, widths: &[usize]) -> Result<Sequential> {
    let init = &mut Init::new(device, 3);
    widths.windows(2).try_fold(Sequential::new(), |model, pair| {
        Ok(model.then(Linear::new(init, pair[0], pair[1])?))
    })
}

/// The summed squared error on `rows` samples that all differ, after its backward, and the input's gradient.
fn backward(model: &impl Layer, device: &Device, rows: usize) -> Result<(f32, Vec<f32>)> {
    let x = Tensor::normal(device, &[rows, 2], 1)?.tracked();
    let y = model.forward(&x, &mut Context::training(5))?.to_dtype(DType::F32)?;
    let loss = y.squared_error(&Tensor::normal(&y.device(), &[rows, 2], 2)?, Reduce::Sum)?;
    loss.backward()?;
    Ok((loss.item()?, x.gradient().unwrap().to_vec()?))
}

fn weights(model: &impl Module) -> Result<Vec<f32>> {
    Ok(model
        .parameters()
        .iter()
        .map(|parameter| parameter.weights()?.to_vec())
        .collect::<Result<Vec<_>>>()?
        .concat())
}

fn scenario_3_one_step_gives_the_parameters_of_the_plain_model(
    devices: &[Device; 2],
) -> Result<()> {
    fn step(model: &impl Layer, device: &Device) -> Result<(f32, Vec<f32>)> {
        let (mut optimizer, before) =
            (Optimizer::new(model.parameters(), OptimizerConfig::sgd(0.001))?, weights(model)?);
        let (loss, _) = backward(model, device, 32)?;
        optimizer.step()?;
        // The change, since the weights themselves would look equal after any small step.
        Ok((
            loss,
            weights(model)?.iter().zip(before).map(|(after, before)| after - before).collect(),
        ))
    }
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 2e-3)] {
        let model = linears(&devices[0], &[2, 20, 20, 20, 2])?.to_dtype(dtype)?;
        let (plain_loss, plain_change) = step(&model.deep_copy()?, &devices[0])?;
        for (policy, chunks) in POLICIES.into_iter().flat_map(|policy| [(policy, 1), (policy, 4)]) {
            let pipe = Pipe::new(model.deep_copy()?, &[2, 2], devices, chunks)?.recompute(policy);
            assert!(pipe.parameters().last().unwrap().device() == &devices[1]);
            let (loss, change) = step(&pipe, &devices[0])?;
            let tolerance = if chunks == 1 { 0.0 } else { tolerance };
            assert_close(&[loss], &[plain_loss], tolerance);
            assert_close(&change, &plain_change, tolerance);
        }
    }
    Ok(())
}

fn scenario_3_any_batch_and_any_devices_give_the_plain_results_with_dropout(
    devices: &[Device; 2],
) -> Result<()> {
    let ([first, second], init) = (devices, &mut Init::new(&devices[0], 4));
    let model = linears(first, &[2, 20])?
        .then(Dropout::new(0.3))
        .then(Activation::Gelu)
        .then(Dropout::new(0.3));
    let model = model.then(Linear::new(init, 20, 2)?);
    for rows in [7, 2, 1] {
        let plain = model.deep_copy()?;
        let (plain_loss, plain_input) = backward(&plain, first, rows)?;
        for devices in [[first, second, first], [second, second, second]] {
            let pipe = Pipe::new(model.deep_copy()?, &[2, 2, 1], &devices.map(Device::clone), 4)?;
            let (loss, input) = backward(&pipe, first, rows)?;
            assert_close(&[loss], &[plain_loss], 1e-5);
            assert_close(&input, &plain_input, 1e-5);
            assert_close(&gradients(&pipe)?, &gradients(&plain)?, 1e-5);
            plain.load_state_dict(&pipe.state_dict()?)?;
        }
    }
    Ok(())
}

fn scenario_3_several_tensors_cross_a_boundary(devices: &[Device; 2]) -> Result<()> {
    /// Takes a tensor, one that skipped the partition before, and ids that nothing has read yet.
    #[derive(Clone)]
    struct Join(Embedding);
    impl Module for Join {
        fn visit(&mut self, visitor: &mut Visitor<'_>) {
            visitor.module("embedding", &mut self.0);
        }
    }
    impl Layer for Join {
        fn forward(&self, ids: &Tensor, context: &mut Context) -> Result<Tensor> {
            self.0.forward(ids, context)
        }
        fn forward_many(&self, inputs: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
            let [x, ids, _unused, skip] = &inputs[..] else { panic!("{inputs:?}") };
            Ok(vec![x.mul(skip)?.add(&self.forward(ids, context)?)?, ids.clone()])
        }
    }

    let init = &mut Init::new(&devices[0], 5);
    let fork = Function(|inputs: Vec<Tensor>| Ok([&inputs[..], &[inputs[0].tanh()?]].concat()));
    let model = linears(&devices[0], &[2, 6])?
        .then(fork)
        .then(Linear::new(init, 6, 6)?)
        .then(Join(Embedding::new(init, 9, 6)?));
    let pipe =
        Pipe::new(model.deep_copy()?, &[2, 1, 1], &[&devices[..], &devices[..1]].concat(), 3)?;

    let ids = [8, 0, 3, 3, 5, 1, 8];
    let run = |model: &dyn Layer| {
        let [x, unused] =
            [1, 2].map(|seed| Tensor::normal(&devices[0], &[7, 2], seed).unwrap().tracked());
        let inputs = vec![x.clone(), Tensor::from_ids(&devices[0], &[7], &ids)?, unused.clone()];
        let outputs = model.forward_many(inputs, &mut Context::training(0))?;
        outputs[0].mul(&outputs[0])?.sum()?.backward()?;
        assert_eq!(outputs[1].to_ids()?, ids);
        assert!(unused.gradient().is_none(), "an absent gradient stays absent");
        Ok::<_, Error>([outputs[0].to_vec()?, x.gradient().unwrap().to_vec()?, gradients(model)?])
    };
    for (found, expected) in run(&pipe)?.iter().zip(run(&model)?) {
        assert_close(found, &expected, 1e-5);
    }
    Ok(())
}

fn scenario_3_recomputation_changes_memory_and_work_but_no_bit(
    devices: &[Device; 2],
) -> Result<()> {
    let (counted, init) = (Counted::default(), &mut Init::new(&devices[0], 6));
    let model = linears(&devices[0], &[2, 64, 64])?
        .then(counted.clone())
        .then(Linear::new(init, 64, 2)?)
        .then(Linear::new(init, 2, 2)?);
    let x = Tensor::normal(&devices[0], &[32, 2], 1)?;
    let mut outcomes = Vec::new();
    for (policy, runs) in POLICIES.into_iter().zip([8, 7, 4]) {
        let pipe = Pipe::new(model.deep_copy()?, &[4, 1], devices, 4)?.recompute(policy);
        let before = devices[0].live_bytes();
        drop(no_grad(|| pipe.forward(&x, &mut Context::evaluation()))?);
        assert_eq!((devices[0].live_bytes(), counted.take()), (before, 4));

        let loss = pipe.forward(&x, &mut Context::training(0))?.sum()?;
        let held = devices[0].live_bytes() - before;
        loss.backward()?;
        assert_eq!(counted.take(), runs, "{policy:?}");
        outcomes.push((held, gradients(&pipe)?));
    }
    assert!(outcomes.windows(2).all(|pair| pair[0].0 < pair[1].0 && pair[0].1 == pair[1].1));
    Ok(())
}

fn scenario_3_partitions_work_at_the_same_time(devices: &[Device; 2]) -> Result<()> {
    // The first partition's second chunk and the second's first each wait until the other has begun.
    let begun = Arc::new((Mutex::new(0), Condvar::new()));
    let meet_at = |chunk: usize| {
        let (begun, calls) = (Arc::clone(&begun), Arc::new(AtomicUsize::new(0)));
        Function(move |inputs| {
            if calls.fetch_add(1, Ordering::Relaxed) == chunk {
                let mut count = begun.0.lock().unwrap();
                *count += 1;
                begun.1.notify_all();
                let wait =
                    begun.1.wait_timeout_while(count, Duration::from_secs(30), |count| *count < 2);
                assert!(!wait.unwrap().1.timed_out());
            }
            Ok(inputs)
        })
    };
    let pipe = Pipe::new(Sequential::new().then(meet_at(1)).then(meet_at(0)), &[1, 1], devices, 4)?;
    let x = Tensor::normal(&devices[0], &[8, 2], 1)?;
    assert_eq!(pipe.forward(&x, &mut Context::training(0))?.to_vec()?, x.to_vec()?);
    Ok(())
}

fn scenario_3_a_balance_can_be_found(devices: &[Device; 2]) -> Result<()> {
    let sample = [Tensor::normal(&devices[0], &[8, 2], 1)?];
    let model = linears(&devices[0], &[2, 4, 4, 4, 300, 300])?;
    assert_eq!(balance_by_size(&model, &sample, 2)?, [4, 1]);

    let slow = Function(|inputs| {
        std::thread::sleep(Duration::from_millis(100));
        Ok(inputs)
    });
    let init = &mut Init::new(&devices[0], 0);
    let model = (0..3).try_fold(Sequential::new().then(slow), |model, _| {
        Linear::new(init, 2, 2).map(|layer| model.then(layer))
    })?;
    assert_eq!(balance_by_time(&model, &sample, 2)?, [1, 3]);
    assert!(model.parameters()[0].gradient()?.is_none());
    assert!(
        balance_by_size(&model, &sample, 5)
            .unwrap_err()
            .to_string()
            .contains("5 stages are more than the 4 parts")
    );
    Ok(())
}

fn scenario_3_a_wrong_balance_is_a_clear_error(devices: &[Device; 2]) -> Result<()> {
    let model = linears(&devices[0], &[2, 2, 2, 2])?;
    let cases: [(&[usize], usize, &str); 5] = [
        (&[2, 2], 4, "the balance [2, 2] adds up to 4 layers, but the model has 3"),
        (&[3, 0], 4, "each with at least one layer"),
        (&[], 4, "one or more partitions"),
        (&[1, 1, 1], 4, "3 partitions need a device each, but got 2"),
        (&[2, 1], 0, "at least one chunk"),
    ];
    for (balance, chunks, expected) in cases {
        let message = Pipe::new(model.clone(), balance, devices, chunks).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let tied = model.clone().then(model.layers()[0].clone());
    assert!(
        Pipe::new(tied, &[2, 2], devices, 4)
            .unwrap_err()
            .to_string()
            .contains("partitions 0 and 1 share")
    );

    let uneven = [3, 4].map(|rows| Tensor::full(&devices[0], &[rows, 2], 1.0).unwrap());
    let error = Pipe::new(model, &[2, 1], devices, 4)?
        .forward_many(uneven.to_vec(), &mut Context::training(0));
    assert!(error.unwrap_err().to_string().contains("the same number of rows"));
    Ok(())
}

fn scenario_3_an_error_in_a_partition_reaches_the_caller(devices: &[Device; 2]) -> Result<()> {
    let calls = Arc::new(AtomicUsize::new(0));
    let fails_once = Function(move |inputs| match calls.fetch_add(1, Ordering::Relaxed) {
        2 => Err(Error::invalid("middle", "on purpose")),
        _ => Ok(inputs),
    });
    let model =
        linears(&devices[0], &[2, 2])?.then(fails_once).then(linears(&devices[0], &[2, 2])?);
    let pipe = Pipe::new(model, &[1, 1, 1], &[&devices[..], &devices[..1]].concat(), 4)?;
    let before = devices.each_ref().map(Device::live_bytes);
    assert_eq!(backward(&pipe, &devices[0], 8).unwrap_err().to_string(), "middle: on purpose");
    assert_eq!(devices.each_ref().map(Device::live_bytes), before);
    backward(&pipe, &devices[0], 8).map(drop)
}
