//! The head on the rows that have a target, and under a loss that weights them.

use paceline::nn::{Embedding, Head, Init, Layer, Module};
use paceline::{Context, DType, Device, Reduce, Result, Tensor};

use crate::common::{assert_refused, on_both_devices, scattered_ids};
use crate::pipeline::{assert_close, gradients};

on_both_devices!(
    any_mask_gives_the_loss_and_the_gradients_of_all_rows,
    a_criterion_weights_each_row,
    a_wide_head_in_bf16_follows_the_general_ops
);

const VOCABULARY: usize = 67;
/// The last is more than a slice holds on either device.
const TOKENS: [usize; 4] = [1, 7, 700, 17_001];

/// All targets, none, the last, a run, and a scattered few and many.
fn masked_ids(tokens: usize) -> [Vec<i32>; 6] {
    let masks: [&dyn Fn(usize) -> bool; 6] = [
        &|_| true,
        &|_| false,
        &|at| at + 1 == tokens,
        &|at| (tokens / 3..tokens / 2).contains(&at),
        &|at| at % 11 == 3,
        &|at| at % 5 != 0,
    ];
    let ids = scattered_ids(tokens, VOCABULARY);
    masks.map(|counts| (0..tokens).map(|at| if counts(at) { ids[at] } else { -1 }).collect())
}

/// The loss, and the gradients of the input and of the table if it is trained.
fn outcome(
    table: &Embedding,
    tokens: usize,
    loss_of: impl FnOnce(Tensor) -> Result<Tensor>,
) -> Result<[Vec<f32>; 3]> {
    table.clear_gradients();
    let x = Tensor::normal(table.weight().device(), &[tokens, 5], 1)?.tracked();
    let loss = loss_of(x.clone())?;
    loss.scale(0.25)?.backward()?;
    let of_table = if table.weight().is_trainable() { gradients(table)? } else { Vec::new() };
    Ok([loss.to_vec()?, x.gradient().unwrap().to_vec()?, of_table])
}

/// The summed cross-entropy of `ids` by the general ops.
fn plain_loss(table: &Embedding, x: &Tensor, ids: &[i32]) -> Result<Tensor> {
    let targets = Tensor::from_ids(&x.device(), &[ids.len()], ids)?;
    let logits = table.tied_linear().forward(x, &mut Context::training(0))?;
    logits.cross_entropy(&targets, Reduce::Sum)
}

/// Calls `check` with a trained and a frozen table, and every mask of every size.
fn in_all_cases(device: &Device, check: impl Fn(&Embedding, &[i32]) -> Result<()>) -> Result<()> {
    let table = Embedding::new(&mut Init::new(device, 0), VOCABULARY, 5)?;
    for is_trained in [true, false] {
        table.weight().set_trainable(is_trained);
        TOKENS.into_iter().flat_map(masked_ids).try_for_each(|ids| check(&table, &ids))?;
    }
    Ok(())
}

fn assert_alike(found: [Vec<f32>; 3], expected: [Vec<f32>; 3]) {
    for ((found, expected), tolerance) in found.iter().zip(&expected).zip([1e-5, 1e-4, 1e-4]) {
        match expected.iter().all(|&value| value == 0.0) {
            true => assert_eq!(found, expected),
            false => assert_close(found, expected, tolerance),
        }
    }
}

fn any_mask_gives_the_loss_and_the_gradients_of_all_rows(device: &Device) -> Result<()> {
    in_all_cases(device, |table, ids| {
        let (head, context) = (Head::tied(table), Context::training(0));
        let found = outcome(table, ids.len(), |x| head.loss_of_targets(x, ids, 0.25, &context))?;
        assert_alike(found, outcome(table, ids.len(), |x| plain_loss(table, &x, ids))?);
        Ok(())
    })
}

fn a_criterion_weights_each_row(device: &Device) -> Result<()> {
    const WEIGHTS: [f32; 3] = [0.5, -0.125, 2.0];
    let context = &Context::training(0);
    let weighted_sum = |losses: &[f32]| {
        let weights: Vec<f32> = (0..losses.len()).map(|at| WEIGHTS[at % 3]).collect();
        let sum: f64 = losses.iter().zip(&weights).map(|(a, b)| f64::from(a * b)).sum();
        (sum as f32, weights)
    };
    in_all_cases(device, |table, ids| {
        let head = Head::tied(table);
        let found =
            outcome(table, ids.len(), |x| head.loss_by(x, ids, 0.25, context, weighted_sum))?;
        let expected = outcome(table, ids.len(), |x| {
            let part = |third: usize| {
                let own = (0..).zip(ids).map(|(at, &id)| if at % 3 == third { id } else { -1 });
                plain_loss(table, &x, &own.collect::<Vec<_>>())?.scale(WEIGHTS[third])
            };
            part(0)?.add(&part(1)?)?.add(&part(2)?)
        })?;
        assert_alike(found, expected);
        Ok(())
    })?;

    let head = Head::new(&mut Init::new(device, 0), VOCABULARY, 5)?;
    let x = Tensor::normal(device, &[2, 5], 1)?;
    let too_few = head.loss_by(x, &[1, 2], 1.0, context, |_| (0.0, vec![1.0]));
    assert_refused(too_few, &["1 derivatives for 2 tokens"]);
    Ok(())
}

/// It is large enough for the kernel that joins the cross-entropy to the product.
fn a_wide_head_in_bf16_follows_the_general_ops(device: &Device) -> Result<()> {
    let (tokens, classes, width) = (2048, 2035, 16);
    let table = Embedding::new(&mut Init::new(device, 0).dtype(DType::BF16), classes, width)?;
    table.weight().set(&Tensor::normal(device, &[classes, width], 2)?)?;
    let mut ids = scattered_ids(tokens, classes);
    ids.iter_mut().step_by(7).for_each(|id| *id = -1);
    let targets = Tensor::from_ids(device, &[tokens], &ids)?;
    // The second gives losses of over 100.
    for steepness in [1.0, 8.0] {
        let outcome = |loss_of: &dyn Fn(&Tensor) -> Result<Tensor>| -> Result<[Vec<f32>; 3]> {
            table.clear_gradients();
            let x = Tensor::normal(device, &[tokens, width], 1)?.scale(steepness)?.tracked();
            let loss = loss_of(&x)?;
            loss.backward()?;
            Ok([loss.to_vec()?, x.gradient().unwrap().to_vec()?, gradients(&table)?])
        };
        let expected = outcome(&|x| plain_loss(&table, x, &ids))?;
        let got =
            outcome(&|x| Head::tied(&table).loss(x.clone(), &targets, &Context::training(0)))?;
        let norm =
            |values: &mut dyn Iterator<Item = f32>| values.map(|it| it * it).sum::<f32>().sqrt();
        for ((got, expected), tolerance) in got.iter().zip(&expected).zip([1e-4, 8e-3, 8e-3]) {
            let error = norm(&mut got.iter().zip(expected).map(|(got, expected)| got - expected));
            assert!(
                error <= tolerance * norm(&mut expected.iter().copied()),
                "{steepness}: {error}"
            );
        }
    }
    Ok(())
}
