//! Tensor, sequence and data parallelism give what one rank does.

use std::ops::Range;

use paceline::nn::{
    Activation, Attention, AttentionConfig, Block, BlockConfig, Embedding, Head, Init, Layer,
    Linear, Mlp, Module, Norm, NormKind, Rotary, Sequential, Start,
};
use paceline::pipeline::Schedule;
use paceline::{
    Context, DType, Device, Group, Layout, Mesh, Optimizer, OptimizerConfig, Parameter, Reduce,
    Result, StateDict, Tensor, recompute,
};

use crate::common::{
    assert_refused, backward_at_random, bits, disturb, gradient_bits, scattered_ids, weights,
    with_bytes_held,
};
use crate::pipeline::{assert_close, gradients};

/// Makes the tests `cpu::$body` and `gpu::$body`, on threads for `[tensor, data, pipeline]` ranks.
macro_rules! on_ranks {
    ($($body:ident: $degrees:expr,)*) => {
        mod cpu {
            $(#[test]
            fn $body() {
                crate::ranks::on_threads(super::layout($degrees), || paceline::Device::cpu_with_threads(1), super::$body);
            })*
        }
        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $body() {
                crate::ranks::on_threads(super::layout($degrees), || paceline::Device::cuda_deterministic(0), super::$body);
            })*
        }
    };
}

on_ranks!(
    column_and_row_layers_of_any_width_act_as_whole_ones: [3, 1, 1],
    key_and_value_heads_are_repeated_where_ranks_outnumber_them: [4, 1, 1],
    padding_rows_of_split_tokens_reach_no_gradient: [4, 1, 1],
    no_padding_of_an_uneven_vocabulary_takes_probability: [3, 1, 1],
    a_whole_layer_on_every_rank_counts_once_in_the_norm: [2, 1, 1],
    an_fp8_shard_a_thousand_times_larger_spoils_no_other: [2, 1, 1],
    data_ranks_quantize_the_weights_that_one_rank_does: [1, 2, 1],
    recomputation_changes_no_bit_of_split_blocks: [2, 1, 1],
    a_rank_without_samples_keeps_replicas_identical: [1, 3, 1],
    stages_clip_by_the_norm_of_the_whole_model: [1, 2, 2],
    tied_copies_on_two_stages_stay_identical: [2, 2, 2],
    a_nan_on_one_rank_stops_the_step_on_all: [2, 2, 2],
    an_infinite_loss_with_a_finite_gradient_stops_the_step_on_all: [1, 2, 2],
    weights_state_and_activations_shrink_with_the_layout: [2, 2, 1],
    layouts_that_would_train_wrongly_are_refused: [2, 1, 1],
    collectives_have_their_values_and_gradients: [1, 3, 1],
    an_early_reduction_changes_no_bit_and_cannot_come_too_early: [1, 2, 1],
);

fn layout([tensor, data, pipeline]: [usize; 3]) -> Layout {
    Layout::default().tensor(tensor).data(data).pipeline(pipeline)
}

/// This data-parallel rank's rows of a batch.
pub fn rows_of_rank(mesh: &Mesh, batch: usize) -> Range<usize> {
    let (rank, ranks) = (mesh.data().rank(), mesh.data().size());
    batch * rank / ranks..batch * (rank + 1) / ranks
}

/// Of something that each parameter of `whole` has, the parts that `split` holds, in a row.
pub fn own_parts<M: Module>(
    whole: &M,
    split: &M,
    read: impl Fn(&Parameter) -> Result<Tensor>,
) -> Result<Vec<f32>> {
    let (mut state, parts) = (StateDict::default(), split.deep_copy()?);
    for (name, parameter) in whole.named_parameters() {
        state.insert(&name, &read(&parameter)?)?;
    }
    parts.load_state_dict(&state)?;
    weights(&parts.parameters())
}

#[track_caller]
fn assert_identical(group: &Group, values: &[f32]) {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    assert!(
        group.exchange(&bytes).unwrap().iter().all(|other| *other == bytes),
        "{group:?} differs"
    );
}

/// One forward and backward of `model` on `[batch, sequence, width]`, with the tokens split over
/// `tokens`. It gives the output and the input's gradient.
fn pass(model: &impl Layer, x: &Tensor, tokens: &Group) -> Result<[Vec<f32>; 2]> {
    let (x, shape) = (x.tracked(), x.shape());
    let context = &mut Context::training(3).sequence_parallel(tokens, shape[0], shape[1]);
    let y = model.forward(&x.split_tokens(context)?, context)?.join_tokens(context)?;
    backward_at_random(&y)?;
    Ok([y.to_vec()?, x.gradient().unwrap().to_vec()?])
}

/// The `Init` of a model that is split over the tensor ranks, and the group that its tokens are split over.
fn split_init(mesh: &Mesh, device: &Device, sequence: bool) -> (Init, Group) {
    match sequence {
        true => (Init::new(device, 0).sequence_parallel(mesh.tensor()), mesh.tensor().clone()),
        false => (Init::new(device, 0).tensor_parallel(mesh.tensor()), Group::single()),
    }
}

/// Checks two clipped steps of a model against the whole one's, with and without sequence parallelism.
pub fn check_split<L: Layer>(
    mesh: &Mesh,
    x: &Tensor,
    build: impl Fn(&mut Init) -> Result<L>,
) -> Result<()> {
    for sequence in [false, true] {
        let (mut init, tokens) = split_init(mesh, &x.device(), sequence);
        let (whole, split) = (build(&mut Init::new(&x.device(), 0))?, build(&mut init)?);
        assert_eq!(weights(&split.parameters())?, own_parts(&whole, &split, Parameter::weights)?);
        disturb(&whole)?;
        split.load_state_dict(&whole.state_dict()?)?;

        let config = OptimizerConfig::sgd(0.5).clip_norm(1.0);
        let mut whole_optimizer = Optimizer::new(whole.parameters(), config.clone())?;
        let mut optimizer = Optimizer::distributed(split.parameters(), config, mesh)?;
        for _ in 0..2 {
            for (found, expected) in
                pass(&split, x, &tokens)?.iter().zip(pass(&whole, x, &Group::single())?)
            {
                assert_close(found, &expected, 2e-5);
                assert_identical(mesh.tensor(), found);
            }
            assert_close(
                &[optimizer.step()?.gradient_norm],
                &[whole_optimizer.step()?.gradient_norm],
                2e-5,
            );
            assert_close(
                &weights(&split.parameters())?,
                &own_parts(&whole, &split, Parameter::weights)?,
                1e-5,
            );
        }
        for (own, all) in split.parameters().iter().zip(whole.parameters()) {
            if own.shape() == all.shape() {
                assert_identical(mesh.tensor(), &own.weights()?.to_vec()?);
            }
        }
    }
    Ok(())
}

fn column_and_row_layers_of_any_width_act_as_whole_ones(
    mesh: &Mesh,
    device: &Device,
) -> Result<()> {
    [9, 7].into_iter().try_for_each(|width| {
        check_split(mesh, &Tensor::normal(device, &[2, 3, 5], 1)?, |init| {
            let model = Sequential::new()
                .then(Linear::new(init, 5, 4)?)
                .then(Linear::column(init, 4, width)?);
            Ok(model.then(Activation::Gelu).then(Linear::row(init, width, 5)?))
        })
    })
}

fn key_and_value_heads_are_repeated_where_ranks_outnumber_them(
    mesh: &Mesh,
    device: &Device,
) -> Result<()> {
    [(4, 1), (8, 2), (8, 4), (8, 8)].into_iter().try_for_each(|(heads, kv_heads)| {
        let mut config = AttentionConfig::new(6, heads);
        (config.kv_heads, config.head_dim, config.dropout, config.head_norm) =
            (kv_heads, 4, 0.2, Some(1e-3));
        config.rotary = Some(Rotary::new(device, &[1.0, 0.1], 6)?);
        check_split(mesh, &Tensor::normal(device, &[2, 6, 6], 1)?, |init| {
            Attention::new(init, &config)
        })
    })
}

/// The norms' biases make the padding rows of their outputs differ from zero. One token leaves
/// three ranks with nothing else.
fn padding_rows_of_split_tokens_reach_no_gradient(mesh: &Mesh, device: &Device) -> Result<()> {
    let mut config = BlockConfig::new(8, 4);
    (config.dropout, config.mlp, config.mlp_width) = (0.2, Mlp::SwiGlu, 10);
    [[3, 3, 8], [2, 3, 8], [1, 1, 8]].into_iter().try_for_each(|shape| {
        check_split(mesh, &Tensor::normal(device, &shape, 1)?, |init| {
            Ok(Sequential::new().then(Block::new(init, &config)?).then(Norm::new(
                init,
                NormKind::Layer,
                8,
                1e-5,
            )?))
        })
    })
}

fn no_padding_of_an_uneven_vocabulary_takes_probability(
    mesh: &Mesh,
    device: &Device,
) -> Result<()> {
    for (vocabulary, sequence) in [(3, false), (11, false), (11, true), (200, true)] {
        let (mut init, tokens) = split_init(mesh, device, sequence);
        let table = |init: &mut Init| {
            Embedding::new(init, vocabulary, 4).map(|table| table.with_padding_row(vocabulary - 1))
        };
        let (whole, split) = (table(&mut Init::new(device, 0))?, table(&mut init)?);
        let ids = [scattered_ids(20, vocabulary), vec![vocabulary as i32 - 1, -1]].concat();
        let (inputs, targets) = (
            Tensor::from_ids(device, &[2, 10], &ids[1..21])?,
            Tensor::from_ids(device, &[2, 10], &ids[2..])?,
        );

        let context = &mut Context::training(0);
        let logits = whole.tied_linear().forward(&whole.forward(&inputs, context)?, context)?;
        let expected = logits.cross_entropy(&targets, Reduce::Sum)?;
        expected.backward()?;

        let (head, context) = (Head::tied(&split), &mut context.sequence_parallel(&tokens, 2, 10));
        let loss = head.loss(split.forward(&inputs, context)?, &targets, context)?;
        loss.backward()?;
        assert_close(&[loss.item()?], &[expected.item()?], 1e-5);
        assert_close(
            &gradients(&split)?,
            &own_parts(&whole, &split, |table| Ok(table.gradient()?.unwrap()))?,
            2e-5,
        );
    }
    Ok(())
}

fn a_whole_layer_on_every_rank_counts_once_in_the_norm(mesh: &Mesh, device: &Device) -> Result<()> {
    let (plain, split) =
        (Init::new(device, 0), Init::new(device, 0).tensor_parallel(mesh.tensor()));
    for mut init in [plain, split] {
        let weight = init.parameter(&[9], Start::Constant(1.0))?;
        let mut optimizer =
            Optimizer::distributed(vec![weight.clone()], OptimizerConfig::sgd(0.5), mesh)?;
        weight.tensor()?.sum()?.backward()?;
        assert_eq!(
            (optimizer.step()?.gradient_norm, weight.weights()?.to_vec()?),
            (3.0, vec![0.5; 9])
        );
    }
    Ok(())
}

/// One rank has no working copy beside its FP8 one. Data ranks gather theirs.
fn data_ranks_quantize_the_weights_that_one_rank_does(mesh: &Mesh, device: &Device) -> Result<()> {
    let x = Tensor::normal(device, &[16, 32], 1)?;
    let run = |mesh: &Mesh| {
        let init = &mut Init::new(device, 0).dtype(DType::BF16).fp8(true);
        let layer = Linear::new(init, 32, 16)?.without_bias();
        let config = OptimizerConfig::sgd(0.25 / mesh.data().size() as f64);
        let mut optimizer = Optimizer::distributed(layer.parameters(), config, mesh)?;
        for _ in 0..2 {
            backward_at_random(&layer.forward(&x, &mut Context::training(0))?)?;
            optimizer.step()?;
        }
        bits(&layer.forward(&x, &mut Context::training(0))?)
    };
    assert_eq!(run(mesh)?, run(&Mesh::single())?);
    Ok(())
}

fn an_fp8_shard_a_thousand_times_larger_spoils_no_other(
    mesh: &Mesh,
    device: &Device,
) -> Result<()> {
    let x = Tensor::normal(device, &[2, 12, 32], 1)?;
    // The first rank's hidden units are 1,000 times the second's, and count for as much in the end.
    let run = |fp8: bool, factor: f32| -> Result<_> {
        let init = &mut Init::new(device, 0).fp8(fp8).tensor_parallel(mesh.tensor());
        let (up, down) = (
            Linear::column(init, 32, 64)?.without_bias(),
            Linear::row(init, 64, 32)?.without_bias(),
        );
        let factor = if mesh.tensor().rank() == 0 { factor } else { 1.0 };
        up.weight().set(&up.weight().weights()?.scale(factor)?)?;
        down.weight().set(&down.weight().weights()?.scale(factor.recip())?)?;
        let [y, x_gradient] =
            pass(&Sequential::new().then(up.clone()).then(down.clone()), &x, &Group::single())?;
        Ok([y, x_gradient, gradients(&up)?, gradients(&down)?])
    };
    for (found, exact) in run(true, 1000.0)?.iter().zip(run(false, 1000.0)?) {
        assert_close(found, &exact, 0.15);
    }
    // With a power of two, only the scales change.
    assert_eq!(run(true, 1024.0)?[..2], run(true, 1.0)?[..2]);
    Ok(())
}

fn recomputation_changes_no_bit_of_split_blocks(mesh: &Mesh, device: &Device) -> Result<()> {
    let mut config = BlockConfig::new(32, 2);
    (config.dropout, config.attention.dropout, config.mlp) = (0.1, 0.1, Mlp::SwiGlu);
    for (sequence, fp8) in [(false, false), (false, true), (true, false), (true, true)] {
        let run = |cheap: bool, whole: bool| -> Result<_> {
            let (init, tokens) = split_init(mesh, device, sequence);
            let mut block = Block::new(&mut init.dtype(DType::BF16).fp8(fp8), &config)?;
            (block.recompute.norms, block.recompute.activation) = (cheap, cheap);
            let context = &mut Context::training(0).sequence_parallel(&tokens, 3, 5);
            let x = Tensor::normal(device, &[3, 5, 32], 1)?.split_tokens(context)?.tracked();
            let mut region = || block.forward(&x, context);
            let y = if whole { recompute(region) } else { region() }?;
            backward_at_random(&y)?;
            Ok((bits(&y)?, bits(&x.gradient().unwrap())?, gradient_bits(&block)?))
        };
        let plain = run(false, false)?;
        assert!(
            run(true, false)? == plain && run(false, true)? == plain,
            "sequence {sequence}, FP8 {fp8}"
        );
    }
    Ok(())
}

/// The ranks get 0, 1 and 1 rows and then 1, 2 and 2, so a mean of their means would show.
fn a_rank_without_samples_keeps_replicas_identical(mesh: &Mesh, device: &Device) -> Result<()> {
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::BF16, 2e-2)] {
        let init = &mut Init::new(device, 0).dtype(dtype);
        let whole = Sequential::new()
            .then(Linear::new(init, 5, 7)?)
            .then(Activation::Silu)
            .then(Linear::new(init, 7, 1)?);
        let (replica, config) = (whole.deep_copy()?, OptimizerConfig::adamw(0.02).clip_norm(0.5));
        let mut whole_optimizer = Optimizer::new(whole.parameters(), config.clone())?;
        let mut optimizer = Optimizer::distributed(replica.parameters(), config, mesh)?;
        for batch in [2, 5, 2] {
            let x = Tensor::normal(device, &[batch, 5], batch as u64)?;
            let backward = |model: &Sequential, rows: Range<usize>| {
                let y = model.forward(&x.narrow(0, rows)?, &mut Context::training(0))?;
                y.exp()?.sum()?.scale(1.0 / batch as f32)?.backward()
            };
            backward(&whole, 0..batch)?;
            // A rank may run an empty batch, or none.
            if !rows_of_rank(mesh, batch).is_empty() || dtype == DType::F32 {
                backward(&replica, rows_of_rank(mesh, batch))?;
            }
            assert_close(
                &[optimizer.step()?.gradient_norm],
                &[whole_optimizer.step()?.gradient_norm],
                tolerance,
            );
            assert_close(
                &weights(&replica.parameters())?,
                &weights(&whole.parameters())?,
                tolerance,
            );
            for parameter in replica.parameters() {
                let working = parameter.tensor()?.to_vec()?;
                assert_eq!(working, parameter.weights()?.to_dtype(dtype)?.to_vec()?);
                assert_identical(mesh.data(), &working);
            }
        }
        // The sharded weights can be set and saved as any others.
        replica.load_state_dict(&whole.state_dict()?)?;
        assert_eq!(replica.state_dict()?, whole.state_dict()?);
    }
    Ok(())
}

fn stages_clip_by_the_norm_of_the_whole_model(mesh: &Mesh, device: &Device) -> Result<()> {
    // The stages' gradients are 9 and 16 ones, which makes norms of 3 and 4, and 5 together.
    let len = [9, 16][mesh.pipeline().rank()];
    let weight = Init::new(device, 0).parameter(&[len], Start::Constant(0.0))?;
    let config = OptimizerConfig::sgd(1.0).clip_norm(1.0).loss_scaling(4.0);
    let mut optimizer = Optimizer::distributed(vec![weight.clone()], config, mesh)?;
    // As in a pipeline, only the last stage sees the loss, and the first is sent a scaled gradient.
    let half = weight.tensor()?.sum()?.scale(0.5)?;
    if mesh.pipeline().rank() == 1 { optimizer.scaled(&half) } else { half.scale(4.0) }?
        .backward()?;
    assert_eq!(optimizer.step()?.gradient_norm, 5.0);
    assert_close(&weight.weights()?.to_vec()?, &vec![-0.2; len], 1e-5);
    Ok(())
}

fn tied_copies_on_two_stages_stay_identical(mesh: &Mesh, device: &Device) -> Result<()> {
    let (init, config) = (Init::new(device, 0), OptimizerConfig::adamw(0.1).clip_norm(1.0));
    let whole = Embedding::new(&mut init.clone(), 11, 3)?;
    let stages = Schedule::GPipe.stage_map(2, 1).unwrap();
    let init = &mut init.tensor_parallel(mesh.tensor()).tied_across(stages);
    let split = Embedding::new(&mut init.clone(), 11, 3)?;
    let unlike = Embedding::new(&mut init.scope(&mesh.pipeline().rank().to_string()), 11, 3)?;
    let made = Optimizer::distributed(unlike.parameters(), config.clone(), mesh);
    assert_refused(made, &["tied across stages", "Init::scope"]);
    assert_refused(Optimizer::new(split.parameters(), config.clone()), &["tied across stages"]);
    let mut optimizer = Optimizer::distributed(split.parameters(), config.clone(), mesh)?;
    let mut whole_optimizer = Optimizer::new(whole.parameters(), config)?;
    for _ in 0..3 {
        // Each stage and each data rank uses the table in a way of its own.
        let backward = |table: &Embedding, user: usize| {
            let ids = Tensor::from_ids(device, &[5], &scattered_ids(20, 11)[5 * user..][..5])?;
            backward_at_random(&table.forward(&ids, &mut Context::training(0))?.tanh()?)
        };
        (0..4).try_for_each(|user| backward(&whole, user))?;
        backward(&split, 2 * mesh.pipeline().rank() + mesh.data().rank())?;
        assert_close(
            &[optimizer.step()?.gradient_norm],
            &[whole_optimizer.step()?.gradient_norm],
            1e-5,
        );
        let own = weights(&split.parameters())?;
        assert_close(&own, &own_parts(&whole, &split, Parameter::weights)?, 1e-4);
        assert_identical(mesh.pipeline(), &own);
    }
    Ok(())
}

fn a_nan_on_one_rank_stops_the_step_on_all(mesh: &Mesh, device: &Device) -> Result<()> {
    // A share of a split layer, and a layer of which each tensor rank has a copy.
    for column in [true, false] {
        let init = &mut Init::new(device, 0).tensor_parallel(mesh.tensor());
        let layer = if column { Linear::column(init, 3, 4) } else { Linear::new(init, 3, 4) }?;
        let config = OptimizerConfig::adam(0.1).skip_non_finite(true);
        let (start, mut optimizer) =
            (layer.state_dict()?, Optimizer::distributed(layer.parameters(), config, mesh)?);
        for culprit in 0..=mesh.world().size() {
            assert_eq!(layer.state_dict()?, start);
            let slope = if mesh.world().rank() == culprit { f32::NAN } else { 1.0 };
            layer.weight().tensor()?.narrow(1, 0..1)?.scale(slope)?.sum()?.backward()?;
            assert_eq!(optimizer.step()?.skipped, culprit < mesh.world().size(), "rank {culprit}");
        }
        assert_ne!(layer.state_dict()?, start);
    }
    Ok(())
}

fn an_infinite_loss_with_a_finite_gradient_stops_the_step_on_all(
    mesh: &Mesh,
    device: &Device,
) -> Result<()> {
    let weight = Init::new(device, 0).parameter(&[2], Start::Constant(1.0))?;
    let config = OptimizerConfig::adam(0.5).skip_non_finite(true);
    let mut optimizer = Optimizer::distributed(vec![weight.clone()], config, mesh)?;
    for (shift, skipped, expected) in
        [(f32::INFINITY, true, 1.0), (f32::NAN, true, 1.0), (1e30, false, 0.5)]
    {
        let loss =
            weight.tensor()?.sum()?.shift(if mesh.world().rank() == 3 { shift } else { 0.0 })?;
        loss.backward()?;
        let step = optimizer.step_if_finite(&[Tensor::full(device, &[], 1.0)?, loss])?;
        assert_eq!((step.skipped, step.gradient_norm == 4.0), (skipped, !skipped));
        // Adam's first real step is its learning rate, so the skipped ones have left no trace.
        assert_close(&weight.weights()?.to_vec()?, &[expected; 2], 1e-6);
    }
    Ok(())
}

fn weights_state_and_activations_shrink_with_the_layout(
    mesh: &Mesh,
    device: &Device,
) -> Result<()> {
    const LEN: usize = 64 * 64;
    let init = &mut Init::new(device, 0).dtype(DType::BF16).tensor_parallel(mesh.tensor());
    let (_, state_bytes) = with_bytes_held(device, || {
        let layer = Linear::column(init, 64, 64)?.without_bias();
        Optimizer::distributed(layer.parameters(), OptimizerConfig::adamw(0.1), mesh)
    })?;
    // Working weights and gradients are split over tensor ranks, and the rest over data ranks too.
    assert_eq!(state_bytes, LEN / 2 * (2 + 4) + LEN / 4 * (4 + 8));

    let held = |(mut init, tokens): (Init, Group)| -> Result<usize> {
        let block = Block::new(&mut init, &BlockConfig::new(32, 4))?;
        let context = &mut Context::training(0).sequence_parallel(&tokens, 2, 32);
        let x = Tensor::normal(device, &[2, 32, 32], 1)?.split_tokens(context)?;
        Ok(with_bytes_held(device, || block.forward(&x, context))?.1)
    };
    let whole = held(split_init(&Mesh::single(), device, false))?;
    // Two norms' outputs and two residual sums are whole unless the tokens are split.
    let between = 4 * 2 * 32 * 32 * 4;
    assert_eq!(held(split_init(mesh, device, false))?, between + (whole - between) / 2);
    assert_eq!(held(split_init(mesh, device, true))?, whole / 2);
    Ok(())
}

fn layouts_that_would_train_wrongly_are_refused(mesh: &Mesh, device: &Device) -> Result<()> {
    let ((mut split, _), (mut by_token, tokens)) =
        (split_init(mesh, device, false), split_init(mesh, device, true));
    assert_refused(
        Attention::new(&mut split, &AttentionConfig::new(18, 9)),
        &["9 heads", "tensor = 2", "1, 3, 9"],
    );
    assert_refused(Linear::column(&mut split, 4, 1), &["1 outputs", "tensor = 2"]);
    let column = Linear::column(&mut split, 4, 4)?;
    assert_refused(
        Optimizer::new(column.parameters(), OptimizerConfig::sgd(0.1)),
        &["2 tensor ranks", "Optimizer::distributed"],
    );

    let (x, plain) = (Tensor::normal(device, &[2, 3, 4], 1)?, &mut Context::training(0));
    let context = &mut plain.sequence_parallel(&tokens, 2, 3);
    let share = x.split_tokens(context)?;
    assert_refused(column.forward(&share, context), &["Init::sequence_parallel"]);
    assert_refused(
        Linear::column(&mut by_token, 4, 4)?.forward(&x, plain),
        &["Context::sequence_parallel"],
    );
    assert_refused(x.narrow(1, 0..2)?.split_tokens(context), &["[2, 3]", "[2, 2, 4]"]);

    // Their gradients would be summed over ranks that each have all of it, or not be summed.
    let layers = |init: &mut Init| -> Result<[Box<dyn Layer>; 2]> {
        Ok([Box::new(Norm::new(init, NormKind::Rms, 4, 1e-5)?), Box::new(Linear::new(init, 4, 4)?)])
    };
    for (for_shares, for_all) in layers(&mut by_token)?.iter().zip(layers(&mut split)?) {
        assert_refused(for_shares.forward(&x, context), &["share of the tokens", "[2, 3, 4]"]);
        assert_refused(for_shares.forward(&x, plain), &["share of the tokens", "[2, 3, 4]"]);
        assert_refused(
            for_all.forward(&share, context),
            &["share of the tokens", "Init::sequence_parallel"],
        );
        for_shares.forward(&share, context)?;
        for_all.forward(&x, context)?;
    }
    Ok(())
}

fn collectives_have_their_values_and_gradients(mesh: &Mesh, device: &Device) -> Result<()> {
    let (group, own) = (mesh.data(), (mesh.data().rank() + 1) as f32);
    // Ranks hold 1, 2 and 3 times a vector, and weigh their results by 1, 2 and 3 as well.
    let run = |collective: fn(&Tensor, &Group) -> Result<Tensor>| -> Result<_> {
        let x = Tensor::new(device, &[3], &[own, 10.0 * own, 100.0 * own])?.tracked();
        let y = collective(&x, group)?;
        y.sum()?.scale(own)?.backward()?;
        Ok((y.shape().to_vec(), y.to_vec()?, x.gradient().unwrap().to_vec()?))
    };
    let (sum, all) = ([6.0, 60.0, 600.0], [1.0, 10.0, 100.0, 2.0, 20.0, 200.0, 3.0, 30.0, 300.0]);
    assert_eq!(run(Tensor::all_reduce)?, (vec![3], sum.into(), vec![6.0; 3]));
    assert_eq!(run(Tensor::all_gather)?, (vec![3, 3], all.into(), vec![6.0; 3]));
    assert_eq!(
        run(Tensor::reduce_scatter)?,
        (vec![], vec![sum[group.rank()]], vec![1.0, 2.0, 3.0])
    );
    let uneven = Tensor::full(device, &[2, 3], 0.0)?.reduce_scatter(group);
    assert_refused(uneven, &["reduce_scatter", "first axis of 3", "[2, 3]"]);
    Ok(())
}

fn an_early_reduction_changes_no_bit_and_cannot_come_too_early(
    mesh: &Mesh,
    device: &Device,
) -> Result<()> {
    let x = Tensor::normal(device, &[4, 3], mesh.data().rank() as u64)?.tracked();
    let step = |early: [bool; 2]| {
        let layer = Linear::new(&mut Init::new(device, 0), 3, 5)?;
        let mut optimizer =
            Optimizer::distributed(layer.parameters(), OptimizerConfig::adam(0.1), mesh)?;
        // Two steps of two micro-batches.
        for _ in 0..2 {
            for early in early {
                let x =
                    if early { optimizer.reduce_after(&x, layer.parameters())? } else { x.clone() };
                if let Err(error) =
                    backward_at_random(&layer.forward(&x, &mut Context::training(0))?)
                {
                    return optimizer.step().and(Err(error));
                }
            }
            optimizer.step()?;
        }
        weights(&layer.parameters())
    };
    assert_eq!(step([false, true])?, step([false, false])?);
    assert_refused(step([true, true]), &["reduce_after", "last micro-batch"]);
    Ok(())
}
