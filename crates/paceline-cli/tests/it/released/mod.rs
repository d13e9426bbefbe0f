//! What a release promised: its commands, flags, run-file keys and stored runs.
//!
//! These tests pass on the binary of release 0.1.0 (name it in `PACELINE_BINARY`), which also wrote
//! every expected value and all of `fixtures/0.1.0`. If one fails, mend the product, not the test.

mod commands;
mod run_file;
mod stored_runs;

use std::fs;
use std::path::Path;

use serde_json::{Map, Value};

use crate::sandbox::Sandbox;

/// A sandbox with the files of one folder of `fixtures/0.1.0`.
fn fixture(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    copy(&Path::new("tests/fixtures/0.1.0").join(name), &sandbox.path(""));
    sandbox
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy(&entry.path(), &target);
        } else {
            fs::copy(entry.path(), target).unwrap();
        }
    }
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"))
}

fn read(sandbox: &Sandbox, file: &str) -> String {
    fs::read_to_string(sandbox.path(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
}

/// The lines of `metrics.jsonl` in the folder `dir`.
fn metrics(sandbox: &Sandbox, dir: &str) -> Vec<Value> {
    read(sandbox, &format!("{dir}/metrics.jsonl")).lines().map(parse).collect()
}

/// Each tensor's type, shape and bytes in the `model.safetensors` of the folder `dir`.
fn tensors(sandbox: &Sandbox, dir: &str) -> Map<String, Value> {
    let file = fs::read(sandbox.path(dir).join("model.safetensors")).unwrap();
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let mut tensors: Map<String, Value> = serde_json::from_slice(header).unwrap();
    tensors.remove("__metadata__");
    for tensor in tensors.values_mut() {
        let offsets = tensor["data_offsets"].take();
        let [start, end]: [usize; 2] = serde_json::from_value(offsets).unwrap();
        tensor["bytes"] = data[start..end].into();
    }
    tensors
}
