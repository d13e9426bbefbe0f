//! Blocks of a user's own, made of sub-layers.

use paceline::nn::{
    Activation, Attention, Block, BlockConfig, BlockRecompute, Branch, Dropout, FeedForward,
    FeedForwardConfig, Init, Layer, Linear, Mlp, Module, Norm, NormKind, Residual, Sequential,
    SubLayer, Visitor,
};
use paceline::{Context, DType, Device, Layout, Mesh, Result, Tensor};
use paceline_device::kernel::KernelKind;

use crate::common::{
    assert_refused, backward_at_random, bits, disturb, gradient_bits, on_both_devices,
};
use crate::pipeline::{assert_close, gradients};

on_both_devices!(a_mixer_of_ones_own_gives_what_its_formula_does);

const WIDTH: usize = 32;

/// What a user would write in place of [`Block`].
#[derive(Clone)]
struct Own {
    attention: SubLayer<Attention>,
    mlp: SubLayer<Box<dyn Layer>>,
}

impl Own {
    fn new(init: &mut Init, config: &BlockConfig) -> Result<Self> {
        let norm = |init: &mut Init| Norm::new(init, config.norm, WIDTH, config.epsilon);
        let attention = SubLayer::new(norm(init)?, Attention::new(init, &config.attention)?);
        let mlp_norm = norm(init)?;
        let mlp: Box<dyn Layer> = if config.mlp == Mlp::SwiGlu {
            let mut mlp = FeedForwardConfig::new(WIDTH, config.mlp_width, config.mlp);
            mlp.bias = config.mlp_bias;
            Box::new(FeedForward::new(init, &mlp)?)
        } else {
            Box::new(OwnMlp::new(init, config.mlp_width)?)
        };
        Ok(Self {
            attention: attention.dropout(config.dropout),
            mlp: SubLayer::new(mlp_norm, mlp).dropout(config.dropout),
        })
    }
}

impl Module for Own {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.attention.visit_as("attention", visitor);
        self.mlp.visit_as("mlp", visitor);
    }
}

impl Layer for Own {
    fn forward(&self, x: &Tensor, context: &mut Context) -> Result<Tensor> {
        let context = &mut context.advance();
        let h = self.attention.add_to(Residual::new(x), context)?;
        self.mlp.add_to(h, context)?.into_tensor()
    }
}

#[derive(Clone)]
struct OwnMlp {
    up: Linear,
    down: Linear,
}

impl OwnMlp {
    fn new(init: &mut Init, inner: usize) -> Result<Self> {
        Ok(Self { up: Linear::column(init, WIDTH, inner)?, down: Linear::row(init, inner, WIDTH)? })
    }
}

impl Module for OwnMlp {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("up", &mut self.up);
        visitor.module("down", &mut self.down);
    }
}

impl Layer for OwnMlp {
    fn forward(&self, x: &Tensor, context: &mut Context) -> Result<Tensor> {
        self.branch(x.clone(), context)?.into_tensor(context)
    }

    fn branch(&self, x: Tensor, context: &mut Context) -> Result<Branch> {
        let wide = self.up.branch(x, context)?.into_tensor(context)?;
        self.down.branch(Activation::Gelu.forward(&wide, context)?, context)
    }
}

/// All that one forward and backward shows of a block, on a device of its own.
#[derive(Debug, PartialEq)]
struct Observed {
    names: Vec<String>,
    /// Each kernel, with the bytes that are alive while it runs.
    kernels: Vec<(KernelKind, usize)>,
    peak_bytes: usize,
    bits: Vec<Vec<u32>>,
}

fn observe<L: Layer>(
    context: &Context,
    build: impl FnOnce(&Device) -> Result<L>,
) -> Result<Observed> {
    let device = Device::cpu_with_threads(1)?;
    let block = build(&device)?;
    let x = Tensor::normal(&device, &[2, 8, WIDTH], 1)?.to_dtype(DType::BF16)?;
    let x = x.split_tokens(context)?.tracked();
    device.raw().start_trace();
    let y = block.forward(&x, &mut context.clone())?;
    backward_at_random(&y)?;
    let kernels = device.raw().take_trace()?;
    Ok(Observed {
        names: block.named_parameters().into_iter().map(|(name, _)| name).collect(),
        kernels: kernels.iter().map(|launch| (launch.kind, launch.live_bytes)).collect(),
        peak_bytes: device.peak_bytes(),
        bits: [vec![bits(&y)?, bits(&x.gradient().unwrap())?], gradient_bits(&block)?].concat(),
    })
}

/// Each of the six bits of `case` switches one option on.
fn compare_with_the_built_in_block(mesh: &Mesh, case: u32) -> Result<()> {
    let [gated, drops, fp8, sequence, norms, activation] =
        [0, 1, 2, 3, 4, 5].map(|bit| case >> bit & 1 == 1);
    let (mut config, mut policy) = (BlockConfig::new(WIDTH, 2), BlockRecompute::default());
    if gated {
        (config.mlp, config.mlp_bias, config.norm) = (Mlp::SwiGlu, false, NormKind::Rms);
    }
    config.dropout = if drops { 0.1 } else { 0.0 };
    (policy.norms, policy.activation) = (norms, activation);
    let init = |device: &Device| {
        let init = Init::new(device, 0).dtype(DType::BF16).fp8(fp8);
        if sequence {
            init.sequence_parallel(mesh.tensor())
        } else {
            init.tensor_parallel(mesh.tensor())
        }
    };
    let mut context = Context::training(3);
    if sequence {
        context = context.sequence_parallel(mesh.tensor(), 2, 8);
    }
    let built_in = observe(&context, |device| {
        let mut block = Block::new(&mut init(device), &config)?;
        block.recompute = policy;
        Ok(block)
    })?;
    let own = observe(&context.recomputing(policy), |device| Own::new(&mut init(device), &config))?;
    assert!(own == built_in, "case {case:06b} on {}", mesh.layout());
    // Only the block's last add may need a kernel, and none does if a product can take it.
    let before_backward = own.kernels.iter().take_while(|(kind, _)| *kind != KernelKind::Random);
    let adds = before_backward.filter(|(kind, _)| *kind == KernelKind::Binary).count();
    assert_eq!(adds, usize::from(drops || mesh.tensor().size() > 1), "case {case:06b}");
    Ok(())
}

#[test]
fn a_block_of_sub_layers_has_the_kernels_the_peak_and_the_bits_of_the_built_in_one() -> Result<()> {
    for tensor in [1, 2] {
        Mesh::on_threads(Layout::default().tensor(tensor), |mesh| {
            (0..64).try_for_each(|case| compare_with_the_built_in_block(mesh, case))
        })?;
    }
    Ok(())
}

/// One mixer ends in a norm and so in no product, and the other in a product.
fn a_mixer_of_ones_own_gives_what_its_formula_does(device: &Device) -> Result<()> {
    let init = &mut Init::new(device, 0);
    let norm = |init: &mut Init| Norm::new(init, NormKind::Layer, WIDTH, 1e-5);
    let norms = [norm(init)?, norm(init)?];
    let mixers: [Box<dyn Layer>; 2] = [
        Box::new(Sequential::new().then(OwnMlp::new(init, 7)?).then(norm(init)?)),
        Box::new(OwnMlp::new(init, 9)?),
    ];
    let sub_layers: Vec<_> = norms
        .iter()
        .zip(&mixers)
        .map(|(norm, mixer)| SubLayer::new(norm.clone(), mixer.clone()))
        .collect();
    disturb(&sub_layers)?;
    let (x, context) = (Tensor::normal(device, &[2, 3, WIDTH], 1)?, &mut Context::training(0));
    let results = |y: Tensor| -> Result<_> {
        sub_layers.clear_gradients();
        backward_at_random(&y)?;
        Ok([y.to_vec()?, gradients(&sub_layers)?])
    };

    let expected =
        results(norms.iter().zip(&mixers).try_fold(x.clone(), |x, (norm, mixer)| {
            x.add(&mixer.forward(&norm.forward(&x, context)?, context)?)
        })?)?;
    let stream =
        sub_layers.iter().try_fold(Residual::new(&x), |h, each| each.add_to(h, context))?;
    for (found, expected) in results(stream.into_tensor()?)?.iter().zip(expected) {
        assert_close(found, &expected, 1e-5);
    }
    Ok(())
}

#[test]
fn a_later_dropout_mask_does_not_depend_on_where_the_residual_was_added() -> Result<()> {
    let run = |mesh: &Mesh| -> Result<Vec<u32>> {
        let device = Device::cpu_with_threads(1)?;
        let init = &mut Init::new(&device, 0).tensor_parallel(mesh.tensor());
        let norm = Norm::new(init, NormKind::Rms, WIDTH, 1e-5)?;
        let (x, context) = (Tensor::normal(&device, &[4, WIDTH], 1)?, &mut Context::training(0));
        SubLayer::new(norm, OwnMlp::new(init, 8)?).forward(&x, context)?;
        bits(&Dropout::new(0.5).forward(&x, context)?)
    };
    assert_eq!(Mesh::on_threads(Layout::default().tensor(2), run)?[0], run(&Mesh::single())?);
    Ok(())
}

#[test]
fn a_mixer_that_changes_the_shape_is_refused() -> Result<()> {
    let device = Device::cpu_with_threads(1)?;
    let init = &mut Init::new(&device, 0);
    let narrowing =
        SubLayer::new(Norm::new(init, NormKind::Rms, 4, 1e-5)?, Linear::new(init, 4, 1)?);
    let y = narrowing.forward(&Tensor::normal(&device, &[3, 4], 1)?, &mut Context::training(0));
    assert_refused(y, &["sub-layer", "[3, 1]", "[3, 4]"]);
    Ok(())
}
