//! Checkpoints whose files have been hurt, or come from another release.

use std::fs;
use std::path::Path;

use paceline_train::checkpoint::{Checkpoint, Kind};

use super::{copy, files, project, train};
use crate::sandbox::Sandbox;

fn flip(path: &Path, index: usize, bit: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[index] ^= 1 << bit;
    fs::write(path, bytes).unwrap();
}

fn hurt(path: &Path, how: &str) {
    let bytes = fs::read(path).unwrap();
    match how {
        "flipped-early" => flip(path, 5, 0),
        "flipped-late" => flip(path, bytes.len() - 20, 0),
        "cut" => fs::write(path, &bytes[..bytes.len() - 1]).unwrap(),
        "emptied" => fs::write(path, "").unwrap(),
        _ => fs::remove_file(path).unwrap(),
    }
}

#[test]
fn a_hurt_file_is_named_and_the_run_goes_on_from_the_checkpoint_before() {
    let sandbox = project();
    let sets = "parallel.data=2 train.steps=4 checkpoint.every=1";
    sandbox.succeeds(&train("whole", sets));
    sandbox.succeeds(&train("stopped", &format!("{sets} --stop-after=3")));
    let names = files(&sandbox.checkpoint("stopped", 3)).into_keys().collect::<Vec<_>>();
    assert_eq!(names.len(), 5);
    for name in names.iter().map(|name| name.to_str().unwrap()) {
        for how in ["flipped-early", "flipped-late", "cut", "emptied", "deleted"] {
            let dir = &format!("{how}-{name}");
            copy(&sandbox.path("stopped"), &sandbox.path(dir));
            hurt(&sandbox.checkpoint(dir, 3).join(name), how);
            let log = sandbox.succeeds(&train(dir, &format!("{sets} checkpoint.keep=1"))).stderr;
            let named = format!("does not verify: {dir}/checkpoints/step-00000003/{name}");
            assert!(log.contains(&named) && log.contains("step-00000002.\n"), "{log}");
            sandbox.assert_same_run(dir, "whole");
            assert!(sandbox.path(dir).join("checkpoints/damaged-step-00000003").is_dir());
        }
    }
}

#[test]
fn a_hurt_checkpoint_does_not_count_among_those_to_keep() {
    let sandbox = project();
    sandbox.succeeds(&train("run", "checkpoint.every=3 --stop-after=6"));
    hurt(&sandbox.checkpoint("run", 6).join("rank-00000.safetensors"), "cut");
    sandbox.succeeds(&train("run", "checkpoint.keep=1 --stop-after=4"));
    assert_eq!(sandbox.saved_steps("run"), [4]);
}

#[test]
fn a_run_never_starts_over_on_top_of_checkpoints_that_do_not_verify() {
    let sandbox = project();
    sandbox.succeeds(&train("run", "checkpoint.every=1 --stop-after=2"));
    hurt(&sandbox.checkpoint("run", 1).join("manifest.json"), "deleted");
    hurt(&sandbox.checkpoint("run", 2).join("rank-00000.safetensors"), "flipped-late");
    let before = files(&sandbox.path("run"));
    let named = ["00001/manifest.json", "00002/rank-00000.safetensors: its checksum"];
    let others = ["export run out".into(), "eval run.toml --set run.dir=run".into()];
    for command in [train("run", "parallel.data=3 --accept-changes")].iter().chain(&others) {
        sandbox.refuses(command, &named);
    }
    assert!(files(&sandbox.path("run")) == before && !sandbox.path("out").exists());
}

#[test]
fn a_large_file_is_verified_from_end_to_end() {
    let sandbox = project();
    sandbox
        .succeeds(&train("run", "model.config.vocab_size=50000 train.batch_size=1 --stop-after=1"));
    let folder = sandbox.checkpoint("run", 1);
    Checkpoint::open(&folder).unwrap();
    for index in [3_000_000, 6_000_000, 9_000_000] {
        flip(&folder.join("rank-00000.safetensors"), index, 0);
        assert!(Checkpoint::open(&folder).err().unwrap().to_string().contains("checksum"));
        flip(&folder.join("rank-00000.safetensors"), index, 0);
    }
}

#[test]
fn no_bit_of_a_manifest_can_flip_unnoticed() {
    let sandbox = project();
    sandbox.succeeds(&train("run", "--stop-after=1"));
    let folder = sandbox.checkpoint("run", 1);
    let path = folder.join("manifest.json");
    for index in 0..fs::read(&path).unwrap().len() {
        flip(&path, index, index % 8);
        let error = Checkpoint::open(&folder).err().unwrap().to_string();
        assert!(error.contains("manifest.json"), "{error}");
        flip(&path, index, index % 8);
    }
    Checkpoint::open(&folder).unwrap();
}

#[test]
fn a_newer_version_is_refused_and_not_passed_over() {
    let sandbox = project();
    sandbox.succeeds(&train("run", "checkpoint.every=1 --stop-after=2"));
    let manifest = r#"{"version": 3, "written_by": "7.0.0"}"#;
    fs::write(sandbox.checkpoint("run", 2).join("manifest.json"), manifest).unwrap();
    for command in [&train("run", "parallel.data=2"), "export run out"] {
        sandbox.refuses(command, &["00002/manifest.json", "version 3", "7.0.0", "version 2"]);
    }
    assert_eq!(sandbox.saved_steps("run"), [1, 2]);
}

/// Release 0.1.0 wrote these files: `run/` on tensor 2 x data 2 with `--stop-after 3`, and the
/// metrics in `whole/` on one rank without a stop. Never write them again.
#[test]
fn a_checkpoint_of_version_1_still_resumes() {
    let sandbox = Sandbox::new();
    copy(Path::new("tests/fixtures/version-1"), &sandbox.path(""));
    let checkpoint = Checkpoint::open(&sandbox.checkpoint("run", 3)).unwrap();
    let kinds = [Kind::Weights, Kind::State("first_moment"), Kind::State("second_moment")];
    assert!(checkpoint.kinds().eq(kinds));
    let first = kinds.map(|kind| checkpoint.whole(kind, "blocks.0.mlp.down.weight").unwrap());
    assert_eq!(first.map(|values| values[29].to_bits()), [0x3dd6_0b12, 0x3939_f331, 0x361a_dfa2]);
    sandbox.succeeds("export run out");
    sandbox.succeeds("generate out --prompt a --max-tokens 1");
    sandbox.succeeds(&train("run", ""));
    sandbox.assert_close_run("run", "whole");
}
