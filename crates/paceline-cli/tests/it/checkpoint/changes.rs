//! What a resume may change, and what ends a run that has gone wrong.

use std::fs;

use paceline_train::checkpoint::Checkpoint;

use super::{files, project, train};

#[test]
fn each_difference_is_listed_and_nothing_is_touched() {
    let sandbox = project();
    sandbox.succeeds(&train("run", "--stop-after=2"));
    let before = files(&sandbox.path("run"));
    fs::write(sandbox.path("other.txt"), "something else ".repeat(9)).unwrap();
    let changes = [
        ("run.seed=1", "run.seed: was 0, is 1"),
        ("model.config.resid_pdrop=0", "model.config.resid_pdrop: was 0.1, is 0"),
        ("data.train=other.txt", "training data: was text.txt"),
        ("data.sequence_length=8", "data.sequence_length: was 16, is 8"),
        ("data.shuffle=false", "data.shuffle: was true, is false"),
        ("data.mask_documents=true", "data.mask_documents: was false, is true"),
        ("train.batch_size=6", "train.batch_size: was 4, is 6"),
        ("train.precision=f16", r#"train.precision: was "auto", is "f16""#),
        ("train.steps=14", "train.steps: was 15, is 14"),
        ("optimizer.learning_rate=0.5", "optimizer.learning_rate: was 0.01, is 0.5"),
        ("optimizer.decay_steps=2", "optimizer.decay_steps: was not set, is 2"),
    ];
    let (sets, mut lines): (Vec<_>, Vec<_>) = changes.into_iter().unzip();
    lines.push("--accept-changes");
    sandbox.refuses(&train("run", &sets.join(" ")), &lines);
    for shape in ["n_layer=3", "n_head=4", "vocab_size=300", "tie_word_embeddings=false"] {
        let arguments = train("run", &format!("model.config.{shape} --accept-changes"));
        sandbox.refuses(&arguments, &["another shape", shape.split('=').next().unwrap()]);
    }
    sandbox.refuses(&train("run", "train.steps=1 --accept-changes"), &["step 2, past train.steps"]);
    assert!(files(&sandbox.path("run")) == before);

    let changed = |flag| train("run", &format!("{} {flag}", sets.join(" ")));
    sandbox.succeeds(&changed("--accept-changes --stop-after=3"));
    assert!(sandbox.succeeds(&changed("")).stdout.contains("step 14"), "they are accepted once");
}

#[test]
fn files_may_move_but_not_change() {
    let sandbox = project();
    sandbox.succeeds(&train("whole", ""));
    sandbox.succeeds(&train("run", "--stop-after=2"));
    fs::copy(sandbox.path("text.txt"), sandbox.path("moved.txt")).unwrap();
    sandbox.succeeds(&train("run", "data.train=moved.txt train.precision=f32 checkpoint.keep=1"));
    assert_eq!(sandbox.record("run"), sandbox.record("whole"));

    let text = fs::read_to_string(sandbox.path("text.txt")).unwrap();
    fs::write(sandbox.path("text.txt"), text.replacen('7', "8", 1)).unwrap();
    sandbox.refuses(&train("whole", "train.steps=16"), &["training data"]);
}

#[test]
fn new_weights_of_a_mixture_carry_on_from_each_sources_position() {
    let sandbox = project();
    fs::write(sandbox.path("other.txt"), "something else ".repeat(9)).unwrap();
    let mixture = |weight: u32, flags: &str| {
        let sources =
            format!("[{{path='text.txt',weight=1}},{{path='other.txt',weight={weight}}}]");
        train("run", &format!("data.train={sources} {flags}"))
    };
    sandbox.succeeds(&mixture(1, "--stop-after=5"));
    sandbox.refuses(&mixture(3, ""), &["data.train", "[0.5,0.5]", "[0.25,0.75]"]);
    sandbox.succeeds(&mixture(3, "--accept-changes"));
    let sources = &sandbox.manifest("run", 15)["position"]["sources"];
    assert_eq!([&sources[0]["taken"], &sources[1]["taken"]], [10 + 10, 10 + 30]);
}

#[test]
fn a_finished_run_says_so_and_more_steps_carry_it_on() {
    let sandbox = project();
    sandbox.succeeds(&train("whole", "optimizer.decay=constant"));
    let short = train("run", "optimizer.decay=constant train.steps=10");
    sandbox.succeeds(&short);
    let before = files(&sandbox.path("run"));
    assert!(sandbox.succeeds(&short).stdout.contains("already finished"));
    let past = sandbox.succeeds(&train("run", "optimizer.decay=constant --stop-after=4"));
    assert!(past.stdout.contains("after step 10"), "{}", past.stdout);
    assert!(files(&sandbox.path("run")) == before);
    sandbox.succeeds(&train("run", "optimizer.decay=constant --stop-after=99"));
    sandbox.assert_same_run("run", "whole");
}

#[test]
fn adamw_starts_afresh_after_sgd() {
    let sandbox = project();
    sandbox.succeeds(&train("run", "--stop-after=2"));
    sandbox.succeeds(&train("run", "optimizer.name=sgd --accept-changes --stop-after=4"));
    sandbox.succeeds(&train("run", "--accept-changes --stop-after=5"));
    assert_eq!(sandbox.manifest("run", 4)["has_moments"], false);
    assert_eq!(sandbox.manifest("run", 5)["updates"], 1);
}

#[test]
fn all_ranks_stop_or_all_skip_a_step_that_is_not_finite() {
    let sandbox = project();
    let sets =
        "parallel.pipeline=2 parallel.data=2 checkpoint.every=1 optimizer.learning_rate=1e30";
    let error = sandbox.exits(1, &train("run", sets)).stderr;
    assert!(error.contains("step 2 is not finite"), "{error}");
    assert_eq!(sandbox.saved_steps("run"), [1]);
    let state = |step| {
        let checkpoint = Checkpoint::open(&sandbox.checkpoint("run", step)).unwrap();
        let tensors = checkpoint.config().tensors();
        let values = |kind| tensors.iter().map(move |it| (kind, &it.name));
        let all = checkpoint.kinds().flat_map(values);
        all.map(|(kind, name)| checkpoint.whole(kind, name).unwrap()).collect::<Vec<_>>()
    };
    let first = state(1);
    sandbox.succeeds(&train("run", &format!("{sets} train.on_non_finite=skip --stop-after=4")));
    assert!(sandbox.record("run")[1..].iter().all(|line| line["skipped"] == true));
    assert!(state(4) == first);
}

#[test]
fn weights_that_a_finite_gradient_has_ruined_are_not_saved() {
    let sandbox = project();
    sandbox.succeeds(&train("run", "--stop-after=2"));
    let ruin = "optimizer.learning_rate=1e30 optimizer.weight_decay=1e30 train.on_non_finite=skip";
    let sets = format!("{ruin} checkpoint.every=1 checkpoint.keep=1 --accept-changes");
    let error = sandbox.exits(1, &train("run", &sets)).stderr;
    assert!(
        error.contains("step 3 was not saved") && error.contains("no longer finite"),
        "{error}"
    );
    assert_eq!(fs::read_dir(sandbox.path("run/checkpoints")).unwrap().count(), 1);
    assert_eq!(sandbox.saved_steps("run"), [2]);
}
