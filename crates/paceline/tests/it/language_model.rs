//! The head with its loss, tied weights, and packed documents.

use paceline::nn::{
    Attention, AttentionConfig, Embedding, Head, Init, Layer, Module, Rotary, Sequential, Visitor,
};
use paceline::pipeline::{Pipe, Pipeline, Schedule};
use paceline::{
    Context, Device, Mesh, Optimizer, OptimizerConfig, Reduce, Result, Tensor, no_grad,
};

use crate::common::{assert_refused, on_both_devices, scattered_ids, weights};
use crate::pipeline::{assert_close, gradients};

on_both_devices!(
    the_head_is_a_linear_layer_with_cross_entropy,
    a_tied_head_and_its_deep_copy_train_both_uses_of_the_table,
    a_packed_document_is_as_if_alone_in_any_micro_batch,
);

fn the_head_is_a_linear_layer_with_cross_entropy(device: &Device) -> Result<()> {
    // More tokens than a slice holds on either device.
    for tokens in [1, 7, 17_001] {
        let table = Embedding::new(&mut Init::new(device, 0), 67, 5)?;
        let (head, linear) = (Head::tied(&table), table.tied_linear());
        let mut ids = scattered_ids(tokens, 67);
        ids.iter_mut().skip(1).step_by(4).for_each(|id| *id = -1);
        let (targets, context) = (Tensor::from_ids(device, &[tokens], &ids)?, Context::training(0));
        let x = Tensor::normal(device, &[tokens, 5], 1)?;

        // The loss is scaled, added to another one, and then multiplied by a tensor.
        let check = |loss_of: &dyn Fn(Tensor) -> Result<Tensor>| -> Result<_> {
            table.clear_gradients();
            let x = x.tracked();
            let loss = loss_of(x.clone())?;
            let sum = loss.scale(0.5)?.add(&x.tanh()?.sum()?)?;
            sum.mul(&Tensor::full(device, &[], 0.5)?)?.backward()?;
            Ok([loss.to_vec()?, x.gradient().unwrap().to_vec()?, gradients(&table)?])
        };
        let expected = check(&|x| {
            linear.forward(&x, &mut context.clone())?.cross_entropy(&targets, Reduce::Sum)
        })?;
        let general = check(&|x| head.loss(x, &targets, &context))?;
        assert_eq!(check(&|x| head.loss_expecting(x, &targets, 0.25, &context))?, general);
        for ((found, expected), tolerance) in general.iter().zip(&expected).zip([1e-5, 1e-4, 1e-4])
        {
            assert_close(found, expected, tolerance);
        }
        let unexpected = check(&|x| head.loss_expecting(x, &targets, 0.5, &context));
        assert_refused(unexpected, &["head", "is 0.5", "brings 0.25"]);

        table.clear_gradients();
        let evaluated = no_grad(|| head.loss_expecting(x.tracked(), &targets, 0.25, &context))?;
        assert!(evaluated.to_vec()? == general[0] && head.weight().gradient()?.is_none());
    }
    Ok(())
}

/// The head comes first, so that the parameter list has its handle and not the embedding's.
#[derive(Clone)]
struct Tied {
    head: Head,
    embedding: Embedding,
}

impl Module for Tied {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        visitor.module("head", &mut self.head);
        visitor.module("embedding", &mut self.embedding);
    }
}

fn a_tied_head_and_its_deep_copy_train_both_uses_of_the_table(device: &Device) -> Result<()> {
    let embedding = Embedding::new(&mut Init::new(device, 0), 11, 3)?;
    let plain = embedding.deep_copy()?;
    let tied = Tied { head: Head::tied(&embedding), embedding };
    let (ids, context) = (scattered_ids(9, 11), &mut Context::training(0));
    let (inputs, targets) =
        (Tensor::from_ids(device, &[8], &ids[..8])?, Tensor::from_ids(device, &[8], &ids[1..])?);

    let mut optimizer = Optimizer::new(plain.parameters(), OptimizerConfig::sgd(0.1))?;
    for _ in 0..2 {
        let logits = plain.tied_linear().forward(&plain.forward(&inputs, context)?, context)?;
        logits.cross_entropy(&targets, Reduce::Sum)?.backward()?;
        optimizer.step()?;
    }
    for model in [tied.deep_copy()?, tied] {
        let mut optimizer = Optimizer::new(model.parameters(), OptimizerConfig::sgd(0.1))?;
        for _ in 0..2 {
            model
                .head
                .loss(model.embedding.forward(&inputs, context)?, &targets, context)?
                .backward()?;
            assert_eq!(optimizer.gradients()?[0].to_vec()?, gradients(&model)?);
            optimizer.step()?;
        }
        assert_close(&weights(&model.parameters())?, &weights(&plain.parameters())?, 1e-5);
    }
    Ok(())
}

fn a_packed_document_is_as_if_alone_in_any_micro_batch(device: &Device) -> Result<()> {
    let mut config = AttentionConfig::new(8, 2);
    config.rotary = Some(Rotary::new(device, &[1.0, 0.1], 5)?);
    let attention = Attention::new(&mut Init::new(device, 0), &config)?;
    let (x, plain) = (Tensor::normal(device, &[2, 5, 8], 1)?, Context::evaluation());
    let mut expected = Vec::new();
    for (row, tokens) in [(0, 0..2), (0, 2..5), (1, 0..4), (1, 4..5)] {
        let document = x.narrow(0, row..row + 1)?.narrow(1, tokens)?;
        expected.extend(attention.forward(&document, &mut plain.clone())?.to_vec()?);
    }

    let packed = &mut plain.with_documents(device, [2, 5], &[0, 1, 0, 1, 2, 0, 1, 2, 3, 0])?;
    assert_close(&attention.forward(&x, packed)?.to_vec()?, &expected, 1e-5);
    let pipe = Pipe::new(
        Sequential::new().then(attention.clone()),
        &[1],
        std::slice::from_ref(device),
        2,
    )?;
    assert_close(&pipe.forward(&x, packed)?.to_vec()?, &expected, 1e-5);
    let pipeline = Pipeline::new(&Mesh::single(), device, Schedule::GPipe, 1)?.micro_batches(2);
    let mut found = Vec::new();
    pipeline.evaluate(
        std::slice::from_ref(&attention),
        std::slice::from_ref(&x),
        packed,
        |y, _| {
            found.extend(y[0].to_vec()?);
            y[0].mean()
        },
    )?;
    assert_close(&found, &expected, 1e-5);

    assert_refused(
        attention.forward(&x.narrow(0, 0..1)?, packed),
        &["documents of [2, 5]", "[1, 5]"],
    );
    for (positions, words) in
        [([0, 1, 2, 3], "token 0 of sequence 1"), ([0, 7, 0, 1], "position 7")]
    {
        assert_refused(plain.with_documents(device, [2, 2], &positions), &["documents", words]);
    }
    Ok(())
}
