//! `train` says what it is about to do, and `eval` what it has scored.

use super::*;

#[test]
fn train_lists_the_model_and_each_source_before_its_first_step() {
    let sandbox = project();
    sandbox.write("notes/a.txt", "cold ".repeat(30));
    sandbox.write("notes/b.txt", "by");
    sandbox.write("bare.bin", [4, 0].repeat(81));
    let sets = "data.train=[{path='rows.jsonl',weight=3},{path='notes',weight=1}] train.steps=10 \
                data.validation=bare.bin data.token_bytes=2 parallel.data=2";
    let expected = "Training 2672 parameters (llama, 1 layer) from base, for 10 steps of 2 x 8 tokens.\n  \
        on rows.jsonl: 1 file, 20 documents, 160 tokens, 0.79 epochs\n  \
        on notes: 2 files, 2 documents, 35 tokens, 1.25 epochs\n  \
        validating on bare.bin: 1 file, no index of documents, 81 tokens";
    for flag in ["--stop-after=4", ""] {
        let log = sandbox.run("run", &format!("{sets} {flag}")).stderr;
        assert_says(log.split("\nstep ").next().unwrap(), &[expected]);
    }
}

#[test]
fn eval_says_what_it_scored_and_warns_of_new_weights() {
    let sandbox = project();
    sandbox.rows("other.jsonl", &["cold reeds today"; 9]);
    sandbox.run("run", "");
    let evaluate = |dir: &str, sets: &str| {
        let sources = "data.validation=[{path='rows.jsonl'},{path='other.jsonl'}] --json";
        let streams = sandbox.succeeds(&format!("eval {}", on(dir, &format!("{sources} {sets}"))));
        let json: Value = serde_json::from_str(&streams.stdout).unwrap();
        let [rows, other] =
            ["rows.jsonl", "other.jsonl"].map(|it| json["loss_by_source"][it].as_f64().unwrap());
        assert!((json["loss"].as_f64().unwrap() - (19.0 * rows + 5.0 * other) / 24.0).abs() < 1e-9);
        (json!([json["weights"], json["model"], json["step"]]), streams.stderr)
    };
    let (scored, log) = evaluate("run", "");
    assert_eq!(scored, json!(["checkpoint", "run/checkpoints/step-00000002", 2]));
    assert_says(&log, &["Evaluating run/checkpoints/step-00000002"]);
    let (scored, log) = evaluate("rnu", "");
    assert_eq!(scored, json!(["model", "base", null]));
    assert_says(&log, &["Evaluating base", "rnu holds no checkpoint"]);
    let (scored, log) = evaluate("rnu", "model.fresh=true");
    assert_eq!(scored, json!(["new", null, null]));
    assert_says(&log, &["warning: rnu holds no checkpoint", "new, random weights"]);
}
