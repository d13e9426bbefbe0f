//! Input that cannot work is refused before step 1, with its cause, and nothing is written.

use std::fs;

use crate::sandbox::Sandbox;
use crate::train::with_run_file;

#[track_caller]
fn refuses_to_train(sandbox: &Sandbox, sets: &str, parts: &[&str]) {
    let sets: Vec<String> = sets.split_whitespace().map(|set| format!("--set {set}")).collect();
    sandbox.refuses(&format!("train tiny.toml {}", sets.join(" ")), parts);
    for output in ["metrics.jsonl", "model", "checkpoints"] {
        assert!(!sandbox.path("runs/tiny").join(output).exists(), "{output} was written");
    }
}

fn write_bare_tokens(sandbox: &Sandbox, count: usize, bad_index: usize) {
    let ids = (0..count).map(|index| if index == bad_index { 300 } else { index as u16 % 200 });
    fs::write(sandbox.path("ids.bin"), ids.flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
}

#[test]
fn a_bad_run_file_is_refused_with_its_line() {
    let sandbox = with_run_file();
    sandbox.refuses("train absent.toml", &["absent.toml", "No such file"]);
    let text = fs::read_to_string(sandbox.path("tiny.toml")).unwrap();
    fs::write(sandbox.path("tiny.toml"), text.replace("batch_size", "batchsize")).unwrap();
    refuses_to_train(&sandbox, "", &["tiny.toml, line 17", "did you mean `batch_size`?"]);
}

#[test]
fn missing_things_are_named() {
    let sandbox = with_run_file();
    refuses_to_train(&sandbox, "data.train=absent.txt", &["absent.txt", "no such file"]);
    refuses_to_train(&sandbox, "data.validation=absent.txt", &["absent.txt", "no such file"]);
    refuses_to_train(&sandbox, "data.tokenizer=absent.json", &["absent.json"]);
    refuses_to_train(&sandbox, "model.from=./absent", &["./absent", "no such folder"]);
    refuses_to_train(&sandbox, "model.from=owner/name", &["owner/name", "HF_HUB_OFFLINE"]);
    refuses_to_train(&sandbox, "data.sequence_length=2000", &["1151 tokens", "2001"]);
    sandbox.refuses("eval tiny.toml", &["data.validation"]);
    sandbox.refuses("generate . --prompt a", &["no config.json"]);
}

#[test]
fn a_cut_off_model_is_refused() {
    let sandbox = with_run_file();
    sandbox.succeeds("train tiny.toml --set run.dir=first");
    let file = sandbox.path("first/model/model.safetensors");
    let bytes = fs::read(&file).unwrap();
    fs::write(&file, &bytes[..bytes.len() / 2]).unwrap();
    refuses_to_train(&sandbox, "model.from=first/model", &["model.safetensors", "cut off"]);
    refuses_to_train(&sandbox, "model.from=first", &["did you mean first/model?"]);
    sandbox.refuses("generate first/model --prompt a", &["model.safetensors", "cut off"]);
}

#[test]
fn an_unsupported_model_is_refused() {
    let parts = ["\"mamba\" is not supported", "\"llama\""];
    refuses_to_train(&with_run_file(), "model.config.model_type=mamba", &parts);
}

#[test]
fn what_does_not_fit_in_memory_is_refused() {
    let sandbox = with_run_file();
    for sets in [
        "model.config.hidden_size=262144 model.config.intermediate_size=1048576",
        "model.config.vocab_size=2000000000 model.config.hidden_size=4096",
        "train.batch_size=1000000000",
    ] {
        refuses_to_train(&sandbox, sets, &["memory", "micro_batch_size"]);
    }
}

#[test]
fn cuda_without_a_gpu_is_refused() {
    let sandbox = with_run_file();
    refuses_to_train(&sandbox, "run.device=cuda", &["no GPU can be used"]);
    sandbox.refuses("generate . --prompt a --device cuda", &["no GPU can be used"]);
}

#[test]
fn an_id_outside_the_vocabulary_is_named_with_its_file_and_offset() {
    let sandbox = with_run_file();
    let sets = "data.train=ids.bin data.token_bytes=2";
    write_bare_tokens(&sandbox, 1000, 700);
    refuses_to_train(&sandbox, sets, &["ids.bin", "id 300", "1400", "257"]);
    refuses_to_train(&sandbox, "data.train=ids.bin", &["ids.bin", "token_bytes"]);
}

#[test]
fn a_folder_of_the_users_is_not_overwritten() {
    let sandbox = with_run_file();
    fs::create_dir_all(sandbox.path("runs/tiny/model")).unwrap();
    fs::write(sandbox.path("runs/tiny/model/config.json"), "{}").unwrap();
    sandbox.refuses("train tiny.toml", &["runs/tiny/model", "other files"]);
    assert_eq!(fs::read_to_string(sandbox.path("runs/tiny/model/config.json")).unwrap(), "{}");
}

#[test]
fn a_run_that_diverges_fails_and_writes_no_model() {
    let sandbox = with_run_file();
    let streams = sandbox.exits(1, "train tiny.toml --set optimizer.learning_rate=1e30");
    assert!(streams.stderr.contains("step 2 is not finite"), "{}", streams.stderr);
    assert!(!sandbox.path("runs/tiny/model").exists());
}
