use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::curve::Curve;
use super::*;

fn metrics(step: u64) -> StepMetrics {
    StepMetrics {
        step,
        loss: f64::from(3.0 / step as f32),
        grad_norm: 12.5,
        learning_rate: 0.1 + 0.2,
        tokens_per_second: 71000.0,
        peak_bytes: vec![41234567168, 7],
        time: 1.5,
        tokens_seen: 64,
        epoch: 0.25,
        ..StepMetrics::default()
    }
}

/// Takes the steps after `resumed` up to `last`, with a validation after the even ones.
fn run(run_dir: &Path, resumed: u64, last: u64) {
    let mut recorder = Recorder::open(run_dir, resumed, &Course::default()).unwrap();
    for step in resumed.max(1)..=last {
        if step > resumed {
            recorder.step(&metrics(step)).unwrap();
        }
        if step % 2 == 0 {
            recorder.validation(step, 2.61, &[("only".into(), 2.61)], None).unwrap();
        }
    }
}

fn read(run_dir: &TempDir, name: &str) -> String {
    fs::read_to_string(run_dir.path().join(name)).unwrap()
}

#[test]
fn lines_have_the_documented_form() {
    let dir = TempDir::new().unwrap();
    let mut recorder = Recorder::open(dir.path(), 0, &Course::default()).unwrap();
    recorder.step(&metrics(1)).unwrap();
    recorder.validation(1, 2.61, &[("only".into(), 2.61)], None).unwrap();
    recorder.step(&StepMetrics { grad_norm: f64::INFINITY, skipped: true, ..metrics(2) }).unwrap();
    recorder.validation(2, 2.5, &[("b".into(), 2.0), ("a".into(), f64::NAN)], None).unwrap();
    let rest = r#""learning_rate": 0.30000000000000004, "tokens_per_second": 71000.0, "peak_bytes": [41234567168, 7]"#;
    let end = r#""time": 1.5, "tokens_seen": 64, "epoch": 0.25"#;
    let expected = format!(
        r#"{{"step": 1, "loss": 3.0, "grad_norm": 12.5, {rest}, {end}}}
{{"step": 1, "validation_loss": 2.61}}
{{"step": 2, "loss": 1.5, "grad_norm": null, {rest}, "skipped": true, {end}}}
{{"step": 2, "validation_loss": 2.5, "validation_loss_by_source": {{"b": 2.0, "a": null}}}}
"#
    );
    assert_eq!(read(&dir, "metrics.jsonl"), expected);

    drop(recorder);
    let report = read(&dir, "report.html");
    run(dir.path(), 2, 2);
    assert_eq!(read(&dir, "metrics.jsonl"), expected);
    assert_eq!(read(&dir, "report.html"), report);
}

#[test]
fn rewards_and_the_first_validation_survive_a_resume_and_not_a_new_start() {
    let dir = TempDir::new().unwrap();
    let rewards = Some(Rewards { margin: 0.5, accuracy: 0.75, chosen: 0.25, rejected: f64::NAN });
    let mut recorder = Recorder::open(dir.path(), 0, &Course::default()).unwrap();
    recorder.validation(0, 0.69, &[], rewards).unwrap();
    recorder.step(&StepMetrics { rewards, ..metrics(1) }).unwrap();
    drop(recorder);
    let (text, report) = (read(&dir, "metrics.jsonl"), read(&dir, "report.html"));
    let lines: Vec<Value> = text.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    let first = json!({
        "step": 0, "validation_loss": 0.69, "validation_reward_margin": 0.5,
        "validation_reward_accuracy": 0.75, "validation_reward_chosen": 0.25,
        "validation_reward_rejected": null,
    });
    assert_eq!((&lines[0], &lines[1]["reward_accuracy"]), (&first, &json!(0.75)));
    assert_eq!(report.matches("<dd>75.0%</dd>").count(), 2);
    assert!(metrics::is_own(&text) && metrics::is_own(&text[..20]));

    drop(Recorder::open(dir.path(), 1, &Course::default()).unwrap());
    assert_eq!((read(&dir, "metrics.jsonl"), read(&dir, "report.html")), (text, report));
    drop(Recorder::open(dir.path(), 0, &Course::default()).unwrap());
    assert_eq!(read(&dir, "metrics.jsonl"), "");
}

#[test]
fn a_resume_after_a_kill_anywhere_gives_the_files_of_an_undisturbed_run() {
    let dir = TempDir::new().unwrap();
    run(dir.path(), 0, 5);
    let (whole, report) = (read(&dir, "metrics.jsonl"), read(&dir, "report.html"));
    let fifth: Value = serde_json::from_str(whole.lines().last().unwrap()).unwrap();
    assert_eq!(fifth["loss"], json!(f64::from(3.0f32 / 5.0)));

    let end_of_step_two = whole.match_indices('\n').nth(1).unwrap().0;
    let line_ends = whole.match_indices('\n').flat_map(|(end, _)| [end - 9, end, end + 1]);
    for cut in line_ends.filter(|&cut| cut >= end_of_step_two) {
        for resumed in [0, 2] {
            fs::write(dir.path().join("metrics.jsonl"), &whole[..cut]).unwrap();
            run(dir.path(), resumed, 5);
            assert_eq!(read(&dir, "metrics.jsonl"), whole, "cut at {cut}");
            assert_eq!(read(&dir, "report.html"), report, "cut at {cut}");
        }
    }
}

#[test]
fn each_start_has_an_event_file_that_drops_later_points() {
    let dir = TempDir::new().unwrap();
    run(dir.path(), 0, 1);
    run(dir.path(), 299, 300);
    let events = fs::read(dir.path().join("tensorboard/events.out.tfevents.000002")).unwrap();
    let holds = |part: &[u8]| events.windows(part.len()).any(|window| window == part);
    assert!(holds(b"\x10\xac\x02\x3a\x02\x08\x01"), "START at step 300");
    assert!(holds(&[b"\x0a\x10\x0a\x09grad_norm\x15", &12.5f32.to_le_bytes()[..]].concat()));
}

#[test]
fn records_are_framed_as_tensorboard_frames_them() {
    assert_eq!(
        tensorboard::framed(b"abc"),
        b"\x03\x00\x00\x00\x00\x00\x00\x00\xb0\x99I\x0eabcnW\xf1!"
    );
}

#[test]
fn users_text_stays_text() {
    let dir = TempDir::new().unwrap();
    let (run_dir, markup) = (dir.path().join("<em>"), "</pre><script>&lt;");
    let mut recorder =
        Recorder::open(&run_dir, 0, &Course { settings: markup.to_owned(), ..Course::default() })
            .unwrap();
    recorder.step(&metrics(1)).unwrap();
    recorder.validation(1, 2.0, &[(markup.into(), 1.0), ("b".into(), 3.0)], None).unwrap();
    assert!(read(&dir, "<em>/report.html").contains("refresh"));
    assert!(recorder.finish(State::Finished).is_empty());
    let page = read(&dir, "<em>/report.html");
    assert_eq!(page.matches("&lt;/pre&gt;&lt;script&gt;&amp;lt;").count(), 2);
    assert_eq!(page.matches("<svg").count(), 5);
    for absent in ["<script", "<em>", "refresh", "NaN"] {
        assert!(!page.contains(absent), "{absent}");
    }
}

#[test]
fn a_curve_of_a_million_steps_stays_small_and_keeps_its_spike() {
    let mut curve = Curve::default();
    (1..=1_000_000).for_each(|step| curve.add(step, if step == 700_001 { 9.0 } else { 2.0 }));
    assert!((256..=512).contains(&curve.buckets().len()));
    let spike = curve.buckets().iter().find(|bucket| bucket.high == 9.0).unwrap();
    assert!((spike.step() - 700_001.0).abs() < 1024.0 && spike.mean() < 2.01);
}
