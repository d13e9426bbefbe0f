//! The loss is divided by the count of targets that the batch carries.

use paceline_train::data::Batch;
use paceline_train::trainer::Trainer;

use super::{LLAMA, batch, on_ranks, run_file};

/// The loss and the gradient's norm of a first step in which only the first two samples count.
fn two_samples_of(batch_size: usize, data: usize) -> [f64; 2] {
    let sets = [format!("train.batch_size={batch_size}"), format!("parallel.data={data}")];
    let steps = on_ranks(&run_file(LLAMA, &sets), |runner| {
        let (mut batch, length) = (batch(&runner, 1), runner.structure.sequence_length);
        let counted = (2 * length).saturating_sub(runner.share(batch_size).start * length);
        batch.targets.iter_mut().skip(counted).for_each(|target| *target = -1);
        Trainer::new(runner)?.step(1, &Batch { step_targets: 2 * length as u64, ..batch })
    });
    let loss = steps.iter().map(|step| step.loss_sum / step.targets as f64).sum();
    [loss, steps[0].gradient_norm.into()]
}

/// The later micro-batches have no target at all, and neither has the second data rank.
#[test]
fn samples_without_targets_change_neither_the_loss_nor_the_gradient() {
    let expected = two_samples_of(2, 1);
    for found in [two_samples_of(7, 1), two_samples_of(7, 2)] {
        let is_close = |(found, expected): (f64, f64)| (found / expected - 1.0).abs() < 1e-5;
        assert!(found.into_iter().zip(expected).all(is_close), "{found:?} is not {expected:?}");
    }
}
