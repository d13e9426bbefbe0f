//! LoRA adapters, against their formula and across layouts.

use std::collections::{BTreeMap, HashMap};

use paceline::nn::{
    Activation, Attention, AttentionConfig, Block, BlockConfig, Embedding, FeedForward,
    FeedForwardConfig, Head, Init, Layer, Linear, Lora, Mlp, Module, Norm, NormKind, Sequential,
    Storage, SubLayer, Visitor,
};
use paceline::pipeline::{Pipeline, Recompute, Schedule};
use paceline::{
    Context, DType, Device, Layout, Mesh, Optimizer, OptimizerConfig, Parameter, Result, Tensor,
    recompute,
};
use paceline_device::kernel::KernelKind;

use crate::common::{
    assert_refused, backward_at_random, bits, disturb, on_both_devices, weights, with_bytes_held,
};
use crate::parallel::check_split;
use crate::pipeline::assert_close;

on_both_devices!(
    an_adapted_mlp_gives_what_its_formula_does,
    dropout_has_a_mask_for_each_pair_and_call_and_the_same_one_in_backward,
    recomputation_changes_no_bit_of_an_adapted_block,
    frozen_weights_cost_no_product_and_are_quantized_once,
    a_term_far_below_the_residuals_last_place_is_not_lost,
);

fn lora(rank: usize, sections: Option<&[usize]>, dropout: f32) -> Lora {
    let mut lora = Lora::new(rank);
    (lora.scale, lora.dropout, lora.sections) = (1.5, dropout, sections.map(<[usize]>::to_vec));
    lora
}

/// `model` with `merged` on its `qkv` and `up`, and one pair of that kind on each other matrix.
fn adapted<M: Module>(mut model: M, device: &Device, merged: &Lora) -> Result<M> {
    model.add_adapters(&Init::new(device, 1), |path| {
        let is_merged = path.ends_with("qkv") || path.ends_with("up");
        Some(if is_merged { merged.clone() } else { lora(merged.rank, None, merged.dropout) })
    })?;
    Ok(model)
}

/// The output, and the gradients of `x` and of all that trains.
fn results(model: &impl Module, x: &Tensor, y: &Tensor) -> Result<Vec<Vec<f32>>> {
    model.clear_gradients();
    backward_at_random(y)?;
    let trained = model.parameters().into_iter().filter(Parameter::is_trainable);
    let gradients = trained.map(|it| it.gradient()?.unwrap().to_vec());
    [y.to_vec(), x.gradient().unwrap().to_vec()].into_iter().chain(gradients).collect()
}

/// The layer `name` of `model` in plain ops, in `f32`. Its weight has `count` equal sections.
fn by_formula(
    model: &impl Module,
    (name, count): (&str, usize),
    lora: &Lora,
    x: &Tensor,
) -> Result<Tensor> {
    let all: HashMap<_, _> = model.named_parameters().into_iter().collect();
    let get = |end: &str| all[&format!("{name}.{end}")].tensor()?.to_dtype(DType::F32);
    let times = |x: &Tensor, matrix: &Tensor| x.matmul(&matrix.transpose(0, 1)?);
    let mut y = times(x, &get("weight")?)?;
    if all.contains_key(&format!("{name}.bias")) {
        y = y.add(&get("bias")?)?;
    }
    let (count, chosen) = lora.sections.clone().map_or((1, vec![0]), |chosen| (count, chosen));
    let (len, rank) = (y.shape()[1] / count, lora.rank);
    let section = |section: usize| {
        let own = y.narrow(1, section * len..(section + 1) * len)?;
        let Some(pair) = chosen.iter().position(|&it| it == section) else { return Ok(own) };
        let a = get("lora_a")?.narrow(0, pair * rank..(pair + 1) * rank)?;
        let b = get("lora_b")?.narrow(0, pair * len..(pair + 1) * len)?;
        own.add(&times(&times(x, &a)?, &b)?.scale(lora.scale)?)
    };
    let sections = (0..count).map(section).collect::<Result<Vec<_>>>()?;
    Tensor::concatenate(&sections, 1)
}

fn assert_near(found: &[f32], expected: &[f32], share: f32, case: &str) {
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>().sqrt();
    let error = norm(&mut found.iter().zip(expected).map(|(a, b)| a - b));
    let size = norm(&mut expected.iter().copied());
    assert!(found.len() == expected.len() && error < share * size, "{case}: {error} of {size}");
}

/// Holds a SwiGLU MLP of `[tokens, hidden, width]` to its formula, within `share` of each result.
fn check_mlp(
    init: &mut Init,
    device: &Device,
    shape: [usize; 3],
    bias: bool,
    merged: &Lora,
    share: f32,
) -> Result<()> {
    let [tokens, hidden, width] = shape;
    let mut config = FeedForwardConfig::new(hidden, width, Mlp::SwiGlu);
    config.bias = bias;
    let mlp = adapted(FeedForward::new(init, &config)?, device, merged)?;
    disturb(&mlp)?;
    let input = || Tensor::normal(device, &[tokens, hidden], 1).map(|x| x.tracked());

    let x = input()?;
    let wide = by_formula(&mlp, ("up", 2), merged, &x)?;
    let (gate, up) = (wide.narrow(1, 0..width)?, wide.narrow(1, width..2 * width)?);
    let activation = gate.mul(&gate.sigmoid()?)?.mul(&up)?;
    let y = by_formula(&mlp, ("down", 1), &lora(merged.rank, None, 0.0), &activation)?;
    let expected = results(&mlp, &x, &y)?;

    let x = input()?;
    let y = mlp.forward(&x, &mut Context::training(0))?;
    for (at, (found, expected)) in results(&mlp, &x, &y)?.iter().zip(expected).enumerate() {
        assert_near(found, &expected, share, &format!("{merged:?} {} {share} {at}", y.dtype()));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_adapted_mlp_that_fills_the_card_gives_what_its_formula_does() -> Result<()> {
    let device = &Device::cuda(0)?;
    [(false, 3e-2), (device.raw().info().fp8, 0.15)].into_iter().try_for_each(|(fp8, share)| {
        let init = &mut Init::new(device, 0).dtype(DType::BF16).fp8(fp8).storage(Storage::Frozen);
        check_mlp(init, device, [2048, 256, 2048], false, &lora(16, Some(&[0, 1]), 0.0), share)
    })
}

fn an_adapted_mlp_gives_what_its_formula_does(device: &Device) -> Result<()> {
    use DType::{BF16, F16, F32};
    let choices: [(usize, Option<&[usize]>); 5] =
        [(16, Some(&[0, 1])), (1, Some(&[0])), (8, Some(&[1])), (5, None), (72, Some(&[0, 1]))];
    let types = [(F32, false, 1e-5), (F16, false, 4e-3), (BF16, false, 3e-2), (BF16, true, 0.15)];
    for (case, (rank, sections)) in choices.into_iter().enumerate() {
        for (turn, (dtype, fp8, share)) in types.into_iter().enumerate() {
            let storage = if (case + turn) % 3 == 0 { Storage::Trainable } else { Storage::Frozen };
            let init = &mut Init::new(device, 0).dtype(dtype).fp8(fp8).storage(storage);
            check_mlp(init, device, [21, 32, 48], case == 1, &lora(rank, sections, 0.0), share)?;
        }
    }
    Ok(())
}

/// With the base at zero and each `A` and `B` the identity, gate and up are the two pairs' inputs.
fn dropout_has_a_mask_for_each_pair_and_call_and_the_same_one_in_backward(
    device: &Device,
) -> Result<()> {
    const WIDTH: usize = 16;
    let mut config = FeedForwardConfig::new(WIDTH, WIDTH, Mlp::SwiGlu);
    config.bias = false;
    let base = FeedForward::new(&mut Init::new(device, 0).storage(Storage::Frozen), &config)?;
    let mut merged = lora(WIDTH, Some(&[0, 1]), 0.5);
    merged.scale = 0.5;
    let mlp = adapted(base, device, &merged)?;
    for (name, parameter) in mlp.named_parameters() {
        let len = parameter.shape().iter().product();
        let value =
            |at: usize| f32::from(name.contains("lora") && at / WIDTH % WIDTH == at % WIDTH);
        parameter.load(&(0..len).map(value).collect::<Vec<_>>())?;
    }
    let (x, context) = (Tensor::full(device, &[256, WIDTH], 1.0)?, &mut Context::training(0));
    let tracked = x.tracked();
    let y = mlp.forward(&tracked, context)?;
    y.sum()?.backward()?;
    let kept: Vec<bool> = y.to_vec()?.iter().map(|&y| y != 0.0).collect();
    // Three masks of one half each.
    let share = kept.iter().filter(|&&kept| kept).count() as f32 / kept.len() as f32;
    assert!((0.10..0.15).contains(&share), "{share}");
    let reached = tracked.gradient().unwrap().to_vec()?;
    assert!(reached.iter().map(|&gradient| gradient != 0.0).eq(kept));
    // The output is linear in the last `A` and `B`, whose diagonals' gradients thus sum to it.
    for parameter in &mlp.parameters()[4..] {
        let gradient = parameter.gradient()?.unwrap().to_vec()?;
        assert_close(&[gradient.iter().step_by(WIDTH + 1).sum()], &[y.sum()?.item()?], 1e-4);
    }
    assert_ne!(bits(&mlp.forward(&x, context)?)?, bits(&y)?);
    assert!(mlp.forward(&x, &mut Context::evaluation())?.to_vec()?.iter().all(|&y| y != 0.0));

    let whole = mlp.forward(&x, &mut Context::training(0))?.narrow(0, 200..256)?;
    let part = mlp.forward(&x.narrow(0, 0..56)?, &mut Context::training(0).starting_at(200))?;
    assert_eq!(bits(&part)?, bits(&whole)?);
    Ok(())
}

fn gated_block() -> BlockConfig {
    let mut config = BlockConfig::new(32, 4);
    (config.mlp, config.mlp_bias, config.mlp_width) = (Mlp::SwiGlu, false, 48);
    config
}

fn recomputation_changes_no_bit_of_an_adapted_block(device: &Device) -> Result<()> {
    for (fp8, dropout) in [(false, 0.0), (false, 0.2), (true, 0.0), (true, 0.2)] {
        let init = &mut Init::new(device, 0).dtype(DType::BF16).fp8(fp8).storage(Storage::Frozen);
        let block = Block::new(init, &gated_block())?;
        let block = adapted(block, device, &lora(8, Some(&[0, 1]), dropout))?;
        disturb(&block)?;
        let run = |cheap: bool, all: bool| {
            let (mut block, x) = (block.clone(), Tensor::normal(device, &[2, 9, 32], 1)?.tracked());
            (block.recompute.norms, block.recompute.activation) = (cheap, cheap);
            let forward = || block.forward(&x, &mut Context::training(3));
            results(&block, &x, &if all { recompute(forward) } else { forward() }?)
        };
        let expected = run(false, false)?;
        assert!(run(true, false)? == expected && run(false, true)? == expected, "{fp8} {dropout}");
    }
    Ok(())
}

fn frozen_weights_cost_no_product_and_are_quantized_once(device: &Device) -> Result<()> {
    let init = &mut Init::new(device, 0).dtype(DType::BF16).fp8(true).storage(Storage::Frozen);
    let blocks = [Block::new(init, &gated_block())?, Block::new(init, &gated_block())?];
    let last = adapted(blocks[1].clone(), device, &lora(8, Some(&[0, 1]), 0.0))?;
    let model = Sequential::new().then(blocks[0].clone()).then(last);
    let mut optimizer = Optimizer::new(model.parameters(), OptimizerConfig::sgd(0.1))?;
    let x = Tensor::normal(device, &[2, 8, 32], 1)?;
    for step in 0..2 {
        device.raw().start_trace();
        backward_at_random(&model.forward(&x, &mut Context::training(0))?)?;
        let kernels = device.raw().take_trace()?;
        optimizer.step()?;
        let count = |kind| kernels.iter().filter(|kernel| kernel.kind == kind).count();
        // Only three inputs of the first block are quantized apart, and in the first step eight weights.
        assert_eq!(count(KernelKind::Quantize), [3 + 8, 3][step]);
        // Both blocks' forward, and three gradients of inputs: none leads below the last block.
        let in_fp8 = kernels.iter().filter_map(|kernel| kernel.cost.operands?.fp8_limit());
        assert_eq!(in_fp8.count(), 8 + 3);
        assert_eq!([KernelKind::GatedMatmul, KernelKind::GatedMatmulBackward].map(count), [2, 1]);
    }
    Ok(())
}

/// The residual is 1, and the term a sixteenth of that one's last place. It must still tip its share
/// of the roundings.
fn a_term_far_below_the_residuals_last_place_is_not_lost(device: &Device) -> Result<()> {
    const WIDTH: usize = 1024;
    let init = &mut Init::new(device, 0).dtype(DType::BF16).storage(Storage::Frozen);
    let (norm, base) =
        (Norm::new(init, NormKind::Rms, WIDTH, 0.0)?, Linear::new(init, WIDTH, WIDTH)?);
    let mut layer = SubLayer::new(norm, base);
    layer.add_adapters(&Init::new(device, 1), |_| Some(Lora::new(1)))?;
    let [_, weight, bias, a, b] = &layer.parameters()[..] else { unreachable!() };
    weight.load(&vec![0.0; WIDTH * WIDTH])?;
    bias.load(&(0..WIDTH).map(|at| (128 + at % 128) as f32 / 2048.0).collect::<Vec<_>>())?;
    a.load(&[1.0 / WIDTH as f32; WIDTH])?;
    let x = Tensor::full(device, &[1, WIDTH], 1.0)?;
    let mean =
        || layer.forward(&x, &mut Context::evaluation())?.to_dtype(DType::F32)?.mean()?.item();
    let (before, term) = (mean()?, 2f32.powi(-11));
    b.load(&[term; WIDTH])?;
    assert_close(&[mean()? - before], &[term], 1e-3);
    Ok(())
}

#[test]
fn schedules_and_depths_change_no_bit_of_the_adapters_gradients() -> Result<()> {
    const BLOCKS: usize = 4;
    let run = |schedule: Schedule, ranks: usize, chunks: usize, recompute: Recompute| {
        let each_rank = Mesh::on_threads(Layout::default().pipeline(ranks), |mesh| {
            let device = &Device::cpu_with_threads(1)?;
            let pipeline = Pipeline::new(mesh, device, schedule, chunks)?;
            let pipeline = pipeline.micro_batches(4).recompute(recompute);
            let (mut stages, mut blocks, share) = (Vec::new(), Vec::new(), BLOCKS / ranks / chunks);
            for stage in pipeline.stages() {
                let mut layers = Sequential::new();
                for index in stage.0 * share..(stage.0 + 1) * share {
                    let init = Init::new(device, index as u64).dtype(DType::BF16);
                    let block = Block::new(&mut init.storage(Storage::Frozen), &gated_block())?;
                    let block = adapted(block, device, &lora(4, Some(&[0, 1]), 0.0))?;
                    disturb(&block)?;
                    blocks.push((index, block.clone()));
                    layers = layers.then(block);
                }
                stages.push(layers);
            }
            let batch = [Tensor::normal(device, &[8, 5, 32], 1)?];
            pipeline.step(&stages, &batch, &mut Context::training(0), |outputs, _| {
                outputs[0].mul(&outputs[0])?.mean()
            })?;
            let gradients = |(index, block): (usize, Block)| {
                let trained = block.parameters().into_iter().filter(Parameter::is_trainable);
                let each = trained.map(|parameter| bits(&parameter.gradient()?.unwrap()));
                Ok((index, each.collect::<Result<Vec<_>>>()?))
            };
            blocks.into_iter().map(gradients).collect::<Result<Vec<_>>>()
        });
        each_rank.map(|all| all.into_iter().flatten().collect::<BTreeMap<_, _>>())
    };
    let expected = run(Schedule::GPipe, 1, 1, Recompute::Never)?;
    assert!(expected.len() == BLOCKS && expected[&0].len() == 8);
    for &schedule in Schedule::ALL {
        let chunks = if matches!(schedule, Schedule::Interleaved | Schedule::ZbV) { 2 } else { 1 };
        for recompute in [Recompute::Never, Recompute::Always] {
            assert!(run(schedule, 2, chunks, recompute)? == expected, "{schedule:?}");
        }
    }
    Ok(())
}

#[test]
fn split_adapters_train_as_whole_ones() -> Result<()> {
    let check = |mesh: &Mesh| {
        let device = &Device::cpu_with_threads(1)?;
        let x = Tensor::normal(device, &[3, 3, 8], 1)?;
        let choices: [(usize, Option<&[usize]>); 5] = [
            (2, Some(&[0, 1, 2])),
            (2, Some(&[0, 2])),
            (1, Some(&[1])),
            (2, None),
            (4, Some(&[2])),
        ];
        for (kv_heads, sections) in choices {
            let mut config = AttentionConfig::new(8, 4);
            config.kv_heads = kv_heads;
            check_split(mesh, &x, |init| {
                adapted(Attention::new(init, &config)?, device, &lora(3, sections, 0.2))
            })?;
        }
        let mut config = BlockConfig::new(8, 4);
        (config.mlp, config.mlp_bias, config.mlp_width) = (Mlp::SwiGlu, false, 10);
        [0.0, 0.2].into_iter().try_for_each(|dropout| {
            check_split(mesh, &x, |init| {
                let model = Sequential::new().then(Block::new(init, &config)?);
                let model = model.then(Activation::Gelu).then(Linear::new(init, 8, 8)?);
                adapted(model, device, &lora(2, Some(&[0, 1]), dropout))
            })
        })
    };
    Mesh::on_threads(Layout::default().tensor(4), check).map(drop)
}

#[test]
fn a_new_adapter_changes_nothing_and_saves_only_its_low_rank_product() -> Result<()> {
    let device = &Device::cpu_with_threads(1)?;
    let base = Linear::new(&mut Init::new(device, 0).storage(Storage::Frozen), 64, 32)?;
    let layer = adapted(base.clone(), device, &Lora::new(4))?;
    let (x, context) = (Tensor::normal(device, &[16, 64], 1)?, &mut Context::training(0));
    let (y, held) = with_bytes_held(device, || layer.forward(&x, context))?;
    assert_eq!((bits(&y)?, held), (bits(&base.forward(&x, context)?)?, 16 * (32 + 4) * 4));
    layer.forward(&x.narrow(0, 0..0)?, context)?.sum()?.backward()?;

    layer.parameters()[3].load(&[1.0; 32 * 4])?;
    assert_ne!(bits(&layer.forward(&x, context)?)?, bits(&y)?);
    Ok(())
}

#[test]
fn an_adapter_that_cannot_be_is_refused_and_none_is_added() -> Result<()> {
    let device = &Device::cpu_with_threads(1)?;
    let init = &mut Init::new(device, 0);
    let mut block = Block::new(init, &gated_block())?;
    let count = block.parameters().len();
    for (bad, word) in [
        (Lora::new(0), "rank 0"),
        (lora(2, None, 1.0), "dropout 1"),
        (lora(2, Some(&[]), 0.0), "sections []"),
        (lora(2, Some(&[1, 1]), 0.0), "sections [1, 1]"),
        (lora(2, Some(&[2]), 0.0), "sections [2]"),
    ] {
        let choose = |path: &str| Some(if path == "mlp.up" { bad.clone() } else { Lora::new(2) });
        assert_refused(block.add_adapters(init, choose), &["mlp.up", word]);
        assert_eq!(block.parameters().len(), count);
    }
    let twice = adapted(adapted(block, device, &Lora::new(2))?, device, &Lora::new(2));
    assert_refused(twice, &["attention.qkv", "already"]);
    Ok(())
}

#[derive(Clone)]
struct Tied(Embedding, Linear, Head);

impl Module for Tied {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("table", &mut self.0);
        visitor.module("middle", &mut self.1);
        visitor.module("head", &mut self.2);
    }
}

#[test]
fn only_unfrozen_parameters_get_master_weights_and_ties_stay() -> Result<()> {
    let device = &Device::cpu_with_threads(1)?;
    let init = &mut Init::new(device, 0).dtype(DType::BF16).storage(Storage::Frozen);
    let table = Embedding::new(init, 8, 16)?;
    let (middle, head) = (Linear::new(init, 16, 16)?, Head::tied(&table));
    let mut model = Tied(table, middle, head);
    let before = weights(&model.parameters())?;
    let ((), held) = with_bytes_held(device, || model.unfreeze(|name| name == "table.weight"))?;
    let trains: Vec<bool> = model.parameters().iter().map(Parameter::is_trainable).collect();
    assert_eq!((held, trains), (8 * 16 * 4, vec![true, false, false]));
    assert_eq!(weights(&model.parameters())?, before);
    Ok(())
}
