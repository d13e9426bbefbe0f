//! Muon, whose matrices travel between the ranks.

use super::{LLAMA, Trained, run_file, train, words};

const EXPERTS: &str = "model.config.model_type=mixtral model.config.num_local_experts=4";

fn trained(sets: &str) -> Trained {
    train(&run_file(LLAMA, &words(&format!("optimizer.name=muon {sets}"))))
}

#[test]
fn every_layout_moves_the_weights_as_one_rank_does() {
    let dense = [
        "parallel.tensor=4 parallel.sequence=true",
        "parallel.data=3 parallel.tensor=2",
        "parallel.data=2 parallel.context=2 parallel.shard=weights parallel.pipeline=2",
    ];
    let experts = [
        "parallel.data=4 parallel.expert=2",
        "parallel.data=2 parallel.expert=2 parallel.tensor=2",
    ];
    for (model, layouts) in [("", &dense[..]), (EXPERTS, &experts)] {
        let one = |sets: &str| trained(&format!("{model} train.steps=1 {sets}")).weights;
        let (start, whole) = (one("optimizer.learning_rate=0"), one(""));
        for layout in layouts {
            // The iteration is in bf16, so a gradient's last bit can show in a few digits of a step.
            let (mut squares, split) =
                (std::collections::BTreeMap::<_, [f32; 2]>::new(), one(layout));
            for (place, weight) in &whole {
                let [error, step] = squares.entry(&place.0).or_default();
                *error += (split[place] - weight).powi(2);
                *step += (start[place] - weight).powi(2);
            }
            for (name, [error, step]) in squares {
                assert!(
                    error.sqrt() <= 0.05 * step.sqrt(),
                    "{name} with {layout}: {error} of {step}"
                );
            }
        }
    }
}

#[test]
fn depth_and_offloading_change_no_bit() {
    for common in ["parallel.data=2 parallel.tensor=2 train.precision=bf16", EXPERTS] {
        let plain = trained(common);
        for other in [
            "parallel.pipeline=2 parallel.schedule=zb-v",
            "parallel.pipeline=3 memory.offload=['optimizer','gradients','weights']",
        ] {
            assert!(trained(&format!("{common} {other}")) == plain, "{common} {other}");
        }
    }
}
