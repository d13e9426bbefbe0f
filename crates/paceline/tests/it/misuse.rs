//! Misuse is an error that names the op and the numbers.

use paceline::nn::{
    Activation, Attention, AttentionConfig, Block, BlockConfig, Dropout, Embedding, Init, Layer,
    Linear, Mlp, Module, Norm, NormKind, Rotary, Start,
};
use paceline::{
    Context, DType, Device, Fp8Tensor, Optimizer, OptimizerConfig, Reduce, Result, Tensor,
};
use paceline_device::{Dry, Info, Target};

use crate::common::assert_refused;

fn cpu() -> Device {
    Device::cpu_with_threads(1).unwrap()
}

/// A GPU without FP8 that computes nothing.
fn older_gpu() -> Device {
    let (label, name) = ("cuda:0".to_owned(), "NVIDIA A100".to_owned());
    let info = Info {
        label,
        name,
        target: Target::Cuda,
        capacity: 1 << 30,
        deterministic: false,
        fp8: false,
    };
    Device::from_raw(paceline_device::Device::new(Dry {
        info,
        workspace_rule: paceline_cuda::workspace_bytes,
    }))
}

fn floats(shape: &[usize]) -> Tensor {
    Tensor::normal(&cpu(), shape, 1).unwrap()
}

fn ids(values: &[i32]) -> Tensor {
    Tensor::from_ids(&cpu(), &[values.len()], values).unwrap()
}

fn init() -> Init {
    Init::new(&cpu(), 0)
}

fn run(layer: Result<impl Layer>, x: &Tensor) -> Result<Tensor> {
    layer?.forward(x, &mut Context::training(0))
}

#[test]
fn shapes_that_do_not_fit() {
    let x = floats(&[2, 3]);
    assert_refused(Tensor::new(&cpu(), &[2, 3], &[0.0; 5]), &["tensor", "5 values", "[2, 3]"]);
    assert_refused(x.add(&floats(&[2])), &["add", "[2, 3]", "[2]"]);
    assert_refused(x.matmul(&x), &["matmul", "[2, 3]"]);
    assert_refused(floats(&[]).matmul(&x), &["matmul", "[]"]);
    assert_refused(x.reshape(&[4]), &["reshape", "[2, 3]", "[4]"]);
    assert_refused(x.transpose(0, 2), &["transpose", "no axis 2"]);
    assert_refused(x.narrow(1, 2..4), &["narrow", "2..4", "[2, 3]"]);
    assert_refused(x.sum_along(usize::MAX), &["sum", "no axis"]);
    assert_refused(x.mean_along(2), &["mean", "no axis 2"]);
    assert_refused(Tensor::concatenate(&[], 0), &["concatenate"]);
    assert_refused(
        Tensor::concatenate(&[x.clone(), floats(&[3, 2])], 0),
        &["concatenate", "[3, 2]"],
    );
    assert_refused(
        x.squared_error(&floats(&[3]), Reduce::Sum),
        &["squared_error", "[2, 3]", "[3]"],
    );
    assert_refused(x.cross_entropy(&ids(&[0]), Reduce::Sum), &["cross_entropy", "[2, 3]", "[1]"]);
    assert_refused(x.item(), &["item", "[2, 3]"]);
    assert_refused(x.tracked().backward(), &["backward", "scalar", "[2, 3]"]);
    assert_refused(x.tracked().backward_with(&floats(&[3])), &["backward", "[3]", "[2, 3]"]);
    assert_refused(run(Linear::new(&mut init(), 4, 2), &x), &["linear", "4", "[2, 3]"]);
    assert_refused(
        run(Norm::new(&mut init(), NormKind::Rms, 4, 1e-5), &x),
        &["norm", "4", "[2, 3]"],
    );
    assert_refused(
        run(Block::new(&mut init(), &BlockConfig::new(4, 2)), &x),
        &["block", "4", "[2, 3]"],
    );
    assert_refused(Linear::new(&mut init(), 2, 3).unwrap().weight().set(&x), &["[3, 2]", "[2, 3]"]);
}

#[test]
fn types_and_ids_that_do_not_fit() {
    let (x, table) = (floats(&[2, 3]), Embedding::new(&mut init(), 3, 2));
    assert_refused(x.mul(&ids(&[1])), &["mul", "i32"]);
    assert_refused(run(Ok(Activation::Gelu), &ids(&[1])), &["gelu", "i32"]);
    assert_refused(ids(&[1]).to_vec(), &["to_vec", "i32"]);
    assert_refused(x.to_ids(), &["to_ids", "f32"]);
    assert_refused(x.to_dtype(DType::F8E4M3), &["to_dtype", "e4m3"]);
    assert_refused(Fp8Tensor::new(&x, DType::F16), &["fp8", "f16"]);
    assert_refused(Linear::new(&mut init().dtype(DType::F8E4M3), 2, 2), &["e4m3", "Init::fp8"]);
    assert_refused(run(table.clone(), &x), &["embedding", "i32"]);
    assert_refused(
        run(table.clone(), &ids(&[0, 3])),
        &["embedding", "id 3", "element 1", "0 to 2"],
    );
    let joined = Tensor::concatenate(&[ids(&[1]), ids(&[-1])], 0).unwrap();
    assert_refused(run(table.clone(), &joined), &["embedding", "id -1"]);
    assert_refused(
        run(table.map(|table| table.with_padding_row(3)), &ids(&[0])),
        &["embedding", "padding row 3"],
    );
    assert_refused(x.cross_entropy(&ids(&[0, 3]), Reduce::Sum), &["cross_entropy", "id 3"]);
}

#[test]
fn attention_that_cannot_work() -> Result<()> {
    let with = |change: &dyn Fn(&mut AttentionConfig)| {
        let mut config = AttentionConfig::new(8, 2);
        change(&mut config);
        Attention::new(&mut init(), &config)
    };
    let rotary = |frequencies: &[f32]| Rotary::new(&cpu(), frequencies, 2).ok();
    assert_refused(with(&|config| config.kv_heads = 3), &["attention", "2 heads", "3 key"]);
    assert_refused(with(&|config| config.kv_heads = 0), &["attention", "0 key"]);
    assert_refused(
        Attention::new(&mut init(), &AttentionConfig::new(8, 0)),
        &["attention", "0 heads"],
    );
    assert_refused(with(&|config| config.window = Some(0)), &["attention", "window"]);
    assert_refused(
        with(&|config| (config.window, config.causal) = (Some(2), false)),
        &["attention", "causal"],
    );
    assert_refused(
        with(&|config| config.rotary = rotary(&[1.0])),
        &["attention", "1 rotary", "size 4"],
    );
    assert_refused(with(&|config| config.dropout = 1.0), &["dropout", "1"]);

    let x = floats(&[1, 3, 8]);
    assert_refused(
        run(with(&|config| config.rotary = rotary(&[1.0; 2])), &x),
        &["attention", "3 tokens", "2 rotary"],
    );
    assert_refused(run(with(&|_| {}), &floats(&[3, 8])), &["attention", "[3, 8]"]);
    let layer = with(&|_| {})?;
    let masked = |mask: &Tensor| layer.forward_masked(&x, mask, &mut Context::evaluation());
    assert_refused(masked(&floats(&[3, 4])), &["attention", "[3, 3]", "[3, 4]"]);
    assert_refused(masked(&floats(&[3, 3]).tracked()), &["attention", "no gradient for its mask"]);
    Ok(())
}

#[test]
fn settings_out_of_range() -> Result<()> {
    for bad in [-0.5, f32::NAN, f32::INFINITY] {
        assert_refused(run(Ok(Dropout::new(bad)), &floats(&[2])), &["dropout", &bad.to_string()]);
        assert_refused(
            Norm::new(&mut init(), NormKind::Layer, 2, bad),
            &["norm", "epsilon", &bad.to_string()],
        );
    }
    let parameters = Linear::new(&mut init(), 2, 2)?.parameters();
    let (sgd, adam) = (OptimizerConfig::sgd(0.1), OptimizerConfig::adam(0.1));
    for (config, words) in [
        (OptimizerConfig::sgd(f64::NAN), "learning rate is NaN"),
        (sgd.clone().momentum(1.0), "momentum is 1"),
        (adam.clone().momentum(0.5), "betas instead"),
        (adam.clone().betas(0.9, 1.0), "second beta is 1"),
        (adam.clone().epsilon(0.0), "epsilon is 0"),
        (adam.weight_decay(-1.0), "weight decay is -1"),
        (sgd.clone().clip_norm(0.0), "clipping norm is 0"),
        (sgd.clone().loss_scaling(0.5), "loss scale is 0.5"),
    ] {
        assert_refused(Optimizer::new(parameters.clone(), config), &["optimizer", words]);
    }
    assert_refused(
        Optimizer::new(parameters.clone(), sgd.clone())?.set_learning_rate(-1.0),
        &["rate is -1"],
    );
    assert_refused(Optimizer::new(Vec::new(), sgd.clone()), &["no parameters"]);
    parameters.iter().for_each(|parameter| parameter.set_trainable(false));
    assert_refused(Optimizer::new(parameters, sgd), &["no trainable parameters"]);
    Ok(())
}

#[test]
fn sizes_beyond_any_memory() {
    const HUGE: usize = usize::MAX;
    for shape in [[HUGE, 2, 1], [1 << 50, 1, 1], [HUGE, HUGE, 0]] {
        assert_refused(Tensor::full(&cpu(), &shape, 0.0), &["out of memory"]);
        assert_refused(init().parameter(&shape, Start::Normal(1.0)), &["out of memory"]);
        assert_refused(floats(&[0]).reshape(&shape), &["reshape"]);
    }
    assert_refused(Linear::new(&mut init().fp8(true), HUGE, 0), &["out of memory"]);
    assert_refused(Rotary::new(&cpu(), &[1.0], HUGE), &["out of memory"]);
    let mut config = BlockConfig::new(8, 2);
    (config.mlp, config.mlp_width) = (Mlp::SwiGlu, HUGE);
    assert_refused(Block::new(&mut init(), &config), &["out of memory"]);
    config.attention.head_dim = HUGE;
    assert_refused(Block::new(&mut init(), &config), &["attention", "too large"]);
}

#[test]
fn tensors_on_another_device() -> Result<()> {
    let (here, there) = (floats(&[1, 2, 2]), Tensor::full(&older_gpu(), &[2, 2], 1.0)?);
    let words = ["cpu", "cuda:0", "to_device"];
    assert_refused(here.add(&there), &[&["add"], &words[..]].concat());
    assert_refused(here.matmul(&there), &[&["matmul"], &words[..]].concat());
    assert_refused(
        run(Linear::new(&mut init(), 2, 2), &there),
        &[&["linear"], &words[..]].concat(),
    );
    assert_refused(
        run(Norm::new(&mut init(), NormKind::Rms, 2, 1e-5), &there),
        &[&["norm"], &words[..]].concat(),
    );
    assert_refused(
        Tensor::concatenate(&[here.reshape(&[2, 2])?, there], 0),
        &[&["concatenate"], &words[..]].concat(),
    );
    Ok(())
}

#[test]
fn a_gpu_without_fp8_says_so_before_any_work() -> Result<()> {
    let words = ["NVIDIA A100", "no FP8", "bf16"];
    assert_refused(Linear::new(&mut Init::new(&older_gpu(), 0).fp8(true), 16, 16), &words);
    assert_refused(Linear::new(&mut init().fp8(true), 16, 16)?.to_device(&older_gpu()), &words);
    Ok(())
}
