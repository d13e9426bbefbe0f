//! A model that is only evaluated holds no master weights, and gives the same loss.

use paceline::nn::Storage;
use paceline::{Device, Mesh};
use paceline_train::Result;
use paceline_train::trainer::Runner;

use super::{GPT2, batch, run_file};

#[test]
fn frozen_weights_take_two_bytes_each_and_give_the_same_loss() -> Result<()> {
    // With this width every parameter fills its blocks of the arena.
    let run = run_file(GPT2, &["train.precision=bf16", "model.config.n_embd=128"]);
    let structure = run.structure(run.model_config(&mut |_| {})?.architecture())?;
    let evaluate = |storage| -> Result<_> {
        let (device, mesh) = (Device::cpu_with_threads(1)?, Mesh::single());
        let runner = Runner::with_storage(storage, &run, &structure, &device, &mesh)?;
        runner.model.draw(0)?;
        Ok((device.live_bytes(), runner.evaluate(&batch(&runner, 1))?))
    };
    let (bytes, loss) = evaluate(Storage::Trainable)?;
    assert_eq!(bytes, 6 * structure.parameters());
    assert_eq!(evaluate(Storage::Frozen)?, (2 * structure.parameters(), loss));
    Ok(())
}
