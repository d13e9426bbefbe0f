//! A step that one rank gives up.

use std::time::Instant;

use paceline_device::Patience;
use paceline_train::trainer::Trainer;

use super::{LLAMA, batch, on_ranks, run_file, words};

#[test]
fn it_changes_no_weight_on_any_rank() {
    let experts =
        "model.config.model_type=mixtral model.config.num_local_experts=4 parallel.expert=2";
    for sets in [
        "parallel.tensor=2 parallel.pipeline=2 parallel.sequence=true",
        "parallel.data=2 parallel.context=2 parallel.shard=weights",
        &format!("parallel.data=2 {experts}"),
    ] {
        let run = run_file(LLAMA, &words(sets));
        let norms = |abandons: bool| {
            on_ranks(&run, |runner| {
                let (batch, is_second) = (batch(&runner, 1), runner.mesh.world().rank() == 1);
                let mut trainer = Trainer::new(runner)?;
                trainer.step(1, &batch)?;
                if abandons {
                    let patience = Patience::until(is_second.then(Instant::now));
                    let result = trainer.step_watched(2, &batch, patience, &mut |_| Ok(()))?;
                    assert_eq!((result.skipped, result.abandoned), (true, is_second));
                }
                Ok([trainer.step(2, &batch)?, trainer.step(3, &batch)?].map(|it| it.gradient_norm))
            })
        };
        assert_eq!(norms(true), norms(false), "{sets}");
    }
}
