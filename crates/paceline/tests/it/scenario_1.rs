//! A region of a model of one's own, recomputed or not.

use paceline::nn::{Dropout, Init, Layer, Linear, Module, Recomputed, Sequential, Visitor};
use paceline::pipeline::{Pipe, Recompute};
use paceline::{Context, DType, Device, Result, Tensor, recompute};

use crate::common::{
    GRAIN, backward_at_random, bits, gradient_bits, on_both_devices, with_bytes_held,
};
use crate::pipeline::Counted;

on_both_devices!(
    scenario_1_a_region_is_replayed_once_to_the_same_bits,
    scenario_1_regions_nest,
    scenario_1_only_the_parameters_need_gradients,
    scenario_1_a_region_has_several_inputs_and_outputs,
    scenario_1_a_region_works_inside_a_pipeline_stage,
);

/// The 10 x 10 tensors in `f16` each take one grain of the arena.
const ACTIVATION: usize = GRAIN;

#[derive(Clone)]
struct Model {
    first: Linear,
    region: Recomputed<Sequential>,
    last: Linear,
    counted: Counted,
}

impl Model {
    fn new(device: &Device, seed: u64) -> Result<Self> {
        let (init, counted) = (&mut Init::new(device, seed).dtype(DType::F16), Counted::default());
        let mut linear = || Linear::new(init, 10, 10);
        let region = Sequential::new()
            .then(linear()?)
            .then(counted.clone())
            .then(linear()?)
            .then(Dropout::new(0.1));
        Ok(Self { first: linear()?, region: Recomputed::new(region), last: linear()?, counted })
    }

    /// A model that recomputes, and one with the same weights that does not.
    fn pair(device: &Device) -> Result<[Self; 2]> {
        let (recomputed, mut plain) = (Self::new(device, 0)?, Self::new(device, 1)?);
        plain.load_state_dict(&recomputed.state_dict()?)?;
        plain.region.enabled = false;
        Ok([recomputed, plain])
    }
}

impl Module for Model {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("first", &mut self.first);
        visitor.module("region", &mut self.region);
        visitor.module("last", &mut self.last);
    }
}

impl Layer for Model {
    fn forward(&self, x: &Tensor, context: &mut Context) -> Result<Tensor> {
        let inner = self.region.forward(&self.first.forward(x, context)?, context)?;
        assert!(inner.is_tracked());
        self.last.forward(&inner, context)
    }
}

fn input(device: &Device, seed: u64) -> Result<Tensor> {
    Tensor::normal(device, &[10, 10], seed)?.to_dtype(DType::F16)
}

fn scenario_1_a_region_is_replayed_once_to_the_same_bits(device: &Device) -> Result<()> {
    let ([recomputed, plain], x) = (Model::pair(device)?, input(device, 1)?);
    let context = Context::training(7);
    let (y, held) = with_bytes_held(device, || recomputed.forward(&x, &mut context.clone()))?;
    let (plain_y, plain_held) =
        with_bytes_held(device, || plain.forward(&x, &mut context.clone()))?;
    assert_eq!(bits(&y)?, bits(&plain_y)?);
    // The region's input, its result and the output; and without recomputation one more from within.
    assert_eq!((held, plain_held), (3 * ACTIVATION, 4 * ACTIVATION));
    assert_eq!((recomputed.counted.take(), plain.counted.take()), (1, 1));

    backward_at_random(&y)?;
    assert!(plain.parameters().iter().all(|parameter| parameter.gradient().unwrap().is_none()));
    backward_at_random(&plain_y)?;
    assert_eq!((recomputed.counted.take(), plain.counted.take()), (1, 0));
    assert_eq!(gradient_bits(&recomputed)?, gradient_bits(&plain)?);

    // Another stream drops other elements, so the masks did count.
    plain.clear_gradients();
    backward_at_random(&plain.forward(&x, &mut Context::training(8))?)?;
    assert_ne!(gradient_bits(&recomputed)?, gradient_bits(&plain)?);
    Ok(())
}

fn scenario_1_regions_nest(device: &Device) -> Result<()> {
    let ([inner, plain], x) = (Model::pair(device)?, input(device, 1)?);
    let outer = Recomputed::new(inner);
    let (y, held) = with_bytes_held(device, || outer.forward(&x, &mut Context::training(7)))?;
    backward_at_random(&y)?;
    backward_at_random(&plain.forward(&x, &mut Context::training(7))?)?;
    assert_eq!((held, outer.layer.counted.take()), (ACTIVATION, 2));
    assert_eq!(gradient_bits(&outer)?, gradient_bits(&plain)?);
    Ok(())
}

fn scenario_1_only_the_parameters_need_gradients(device: &Device) -> Result<()> {
    let (models, x) = (Model::pair(device)?, input(device, 1)?);
    for model in &models {
        backward_at_random(&model.region.forward(&x, &mut Context::training(7))?)?;
    }
    assert_eq!(gradient_bits(&models[0].region)?, gradient_bits(&models[1].region)?);
    assert_eq!(models.map(|model| model.counted.take()), [2, 1]);
    Ok(())
}

fn scenario_1_a_region_has_several_inputs_and_outputs(device: &Device) -> Result<()> {
    let run = |recomputed: bool| -> Result<_> {
        let (layers, context) = (Model::new(device, 0)?.region.layer, &mut Context::training(7));
        let (x, y, constant) =
            (input(device, 1)?.tracked(), input(device, 2)?.tracked(), input(device, 3)?);
        // Among the results are an input as it came, and one that the loss does not use.
        let mut region = || {
            let mixed = layers.forward(&x.mul(&y)?.add(&constant)?, context)?.tanh()?;
            Ok((mixed.mul(&y)?, [mixed.exp()?, x.clone(), mixed.scale(2.0)?]))
        };
        let ((first, [second, third, _]), held) =
            with_bytes_held(device, || if recomputed { recompute(region) } else { region() })?;
        let output = first.mul(&second)?.mul(&third)?;
        backward_at_random(&output)?;
        let results =
            [output, x.gradient().unwrap(), y.gradient().unwrap()].map(|each| bits(&each).unwrap());
        Ok((held, results, gradient_bits(&layers)?))
    };
    let (recomputed, plain) = (run(true)?, run(false)?);
    assert_eq!((recomputed.0, plain.0), (3 * ACTIVATION, 7 * ACTIVATION));
    assert_eq!((recomputed.1, recomputed.2), (plain.1, plain.2));
    Ok(())
}

fn scenario_1_a_region_works_inside_a_pipeline_stage(device: &Device) -> Result<()> {
    let run = |model: Model, policy| -> Result<_> {
        let layers = Sequential::new().then(model.first).then(model.region).then(model.last);
        let pipe =
            Pipe::new(layers, &[1, 2], &[device.clone(), device.clone()], 2)?.recompute(policy);
        let y = pipe.forward(&input(device, 1)?, &mut Context::training(7))?;
        backward_at_random(&y)?;
        Ok((model.counted.take(), (bits(&y)?, gradient_bits(&pipe)?)))
    };
    for (policy, plain_runs) in [(Recompute::Never, 2), (Recompute::Always, 4)] {
        let [recomputed, plain] = Model::pair(device)?;
        let (recomputed, plain) = (run(recomputed, policy)?, run(plain, policy)?);
        assert_eq!((recomputed.0, plain.0), (4, plain_runs));
        assert_eq!(recomputed.1, plain.1);
    }
    Ok(())
}
