//! Muon gives the losses that `torch.optim.Muon` gave.

use std::collections::BTreeMap;
use std::sync::Mutex;

use paceline_train::run_file::Run;
use paceline_train::trainer::Event;

use crate::fixtures;
use crate::transformers::assert_close;

/// Both iterate in bf16, and round at other places.
const TOLERANCE: f64 = 3e-3;

fn follows_pytorch_on(device: &str) {
    let expected = std::fs::read(fixtures::path("muon.json")).unwrap();
    for (model, expected) in
        serde_json::from_slice::<BTreeMap<String, Vec<f64>>>(&expected).unwrap()
    {
        let folder = tempfile::tempdir().unwrap();
        let sets = [
            format!("run.device={device}"),
            "train.precision=f32".to_owned(),
            "optimizer.name=muon".to_owned(),
            format!("model.from={}", fixtures::path(&model).display()),
            format!("data.train={}", fixtures::path("tokens.bin").display()),
            format!("run.dir={}", folder.path().display()),
        ];
        let (run, losses) =
            (Run::load(&fixtures::path("run.toml"), &sets).unwrap(), Mutex::new(Vec::new()));
        fixtures::train(&run, &|event| {
            if let Event::Step(metrics) = event {
                losses.lock().unwrap().push(metrics.loss);
            }
        });
        let losses = losses.into_inner().unwrap();
        println!("{model}: {losses:.5?} against {expected:.5?}");
        assert_eq!(losses.len(), expected.len());
        losses
            .iter()
            .zip(expected)
            .for_each(|(&ours, theirs)| assert_close(&model, ours, theirs, TOLERANCE));
    }
}

#[test]
fn it_follows_pytorch() {
    follows_pytorch_on("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn it_follows_pytorch_on_a_gpu() {
    follows_pytorch_on("cuda");
}
