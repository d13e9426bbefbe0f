//! With `mask_documents`, a document sees nothing of the one before it.

use paceline::pipeline::Stage;
use paceline::{Context, Device, Mesh, Result};
use paceline_train::model::{Model, Pass, Tokens};
use paceline_train::trainer::Runner;

use super::{GPT2, LLAMA, run_file};
use crate::fixtures::{FAMILIES, family};

/// The logits of the last `count` tokens.
fn last_logits(
    model: &Model,
    inputs: &[i32],
    positions: Option<&[i32]>,
    count: usize,
) -> Result<Vec<f32>> {
    let (tokens, context) =
        (Tokens { shape: [1, inputs.len()], inputs, positions }, Context::evaluation());
    let x = model.run_blocks(
        Stage(0),
        model.embed(tokens, &context)?,
        tokens,
        Pass::default(),
        &context,
    )?;
    model.logits(&x.narrow(1, inputs.len() - count..inputs.len())?)?.to_vec()
}

/// Checks a model on two documents of these lengths. Alone, the second must agree within `tolerance`.
fn check(
    device: &Device,
    model: &str,
    sets: &[impl ToString],
    [first, second]: [i32; 2],
    tolerance: f32,
) -> Result<()> {
    let (run, mesh) = (run_file(model, sets), Mesh::single());
    let config = run.model_config(&mut |_| {}).unwrap();
    let structure =
        run.parallel.structure(config.architecture(), (first + second) as usize).unwrap();
    let model = Runner::new(&run, &structure, device, &mesh).unwrap().model;
    model.draw(0).unwrap();

    let document = |len: i32, step: i32| (1..=len).map(move |index| index * step % 37);
    let positions: Vec<i32> = (0..first).chain(0..second).collect();
    let after = |step: i32, positions| {
        let inputs: Vec<i32> = document(first, step).chain(document(second, 5)).collect();
        last_logits(&model, &inputs, positions, second as usize)
    };
    let masked = after(2, Some(&positions))?;
    assert!(after(3, Some(&positions))? == masked);
    assert!(after(3, None)? != after(2, None)?);
    let alone =
        last_logits(&model, &document(second, 5).collect::<Vec<_>>(), None, second as usize)?;
    assert!(alone.iter().zip(&masked).all(|(a, b)| (a - b).abs() < tolerance));
    Ok(())
}

fn check_every_family(device: &Device) -> Result<()> {
    [LLAMA, GPT2].into_iter().try_for_each(|model| check(device, model, &[""; 0], [3, 4], 1e-5))?;
    // LongRoPE has other angles for the longer document, and the delta rule's chunk ends within it.
    for (turn, lengths) in (0..FAMILIES.len() as u64).flat_map(|it| [(it, [5, 4]), (it, [3, 70])]) {
        check(device, LLAMA, &family(turn), lengths, 1e-5)?;
    }
    Ok(())
}

#[test]
fn on_the_cpu() -> Result<()> {
    check_every_family(&Device::cpu()?)
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu() -> Result<()> {
    let device = Device::cuda(0)?;
    check_every_family(&device)?;
    // This shape takes cuDNN's packed path. The logits are about 0.2, in 8 bits of precision.
    let sets = [
        "train.precision=bf16",
        "model.config.hidden_size=128",
        "model.config.head_dim=64",
        "model.config.initializer_range=0.02",
    ];
    check(&device, LLAMA, &sets, [1280, 768], 0.03)?;
    assert_eq!(paceline_cuda::fallbacks(device.raw()), [""; 0]);
    Ok(())
}
