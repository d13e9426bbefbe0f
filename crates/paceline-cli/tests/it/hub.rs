//! Runs that fetch their model from a hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::thread;

use crate::sandbox::Sandbox;
use crate::train::with_run_file;

const COMMIT: &str = "00112233445566778899aabbccddeeff00112233";
const RUN_FILE: &str = r#"
    model = { from = "owner/tiny" }
    data = { train = "words.txt", tokenizer = "owner/tiny", sequence_length = 8 }
    train = { steps = 1, batch_size = 1 }
"#;

/// Serves `folder` as [`COMMIT`]. The first request is turned away. The branch `revision` is at that
/// commit when it is first asked for, and from then on at one that has no files.
fn serve(folder: PathBuf, revision: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for (index, stream) in listener.incoming().enumerate() {
            answer(stream.unwrap(), &folder, index, revision);
        }
    });
    endpoint
}

fn answer(mut stream: TcpStream, folder: &Path, index: usize, revision: &str) {
    let lines = BufReader::new(&stream).lines().map(|line| line.unwrap());
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!() };
    let (place, file) = path.rsplit_once('/').unwrap();
    let is_served = place.ends_with(if index == 1 { revision } else { COMMIT });
    let commit = if is_served { COMMIT.to_owned() } else { "f".repeat(40) };
    let content = fs::read(folder.join(file)).ok().filter(|_| is_served);
    let status = match content {
        _ if index == 0 => "429 Slow\r\nretry-after: 1".to_owned(),
        Some(_) => format!("200 OK\r\netag: \"{}\"", file.replace(['.', '_'], "-")),
        None => "404 Not Found\r\nx-error-code: EntryNotFound".to_owned(),
    };
    let content = content.unwrap_or_default();
    let head = format!(
        "HTTP/1.1 {status}\r\nx-repo-commit: {commit}\r\ncontent-length: {}\r\n\
         connection: close\r\n\r\n",
        content.len()
    );
    let body = if method == "GET" { &content[..] } else { &[] };
    stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
}

/// A sandbox with `hub.toml`, and a model to serve in `runs/tiny/model`.
fn with_model() -> Sandbox {
    let sandbox = with_run_file();
    sandbox.succeeds("train tiny.toml --set train.steps=1");
    fs::write(sandbox.path("hub.toml"), RUN_FILE).unwrap();
    fs::write(sandbox.path("words.txt"), "a branch may move at any time").unwrap();
    sandbox
}

/// Runs a command that must succeed against a new hub, and returns its standard error.
fn online(sandbox: &Sandbox, revision: &'static str, arguments: &str) -> String {
    let endpoint = serve(sandbox.path("runs/tiny/model"), revision);
    let mut command = sandbox.command(arguments);
    let output =
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", endpoint).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    stderr
}

#[test]
fn a_run_takes_config_tokenizer_and_weights_from_one_commit() {
    let sandbox = with_model();
    let train = "train hub.toml --set model.revision=2.0 --set parallel.data=2";
    let stderr = online(&sandbox, "2.0", train);
    assert!(stderr.contains("429 Too Many Requests; trying again in 1.0 s"), "{stderr}");
    sandbox.succeeds(&format!("{train} --set run.dir=offline"));
}

#[test]
fn an_adapter_names_the_commit_of_its_base_and_resumes_from_the_cache() {
    let sandbox = with_model();
    let train = "train hub.toml --set lora.rank=2 --set train.steps=2";
    online(&sandbox, "main", &format!("{train} --stop-after 1"));
    sandbox.succeeds(train);
    let settings = fs::read(sandbox.path("runs/hub/adapter/adapter_config.json")).unwrap();
    let settings: serde_json::Value = serde_json::from_slice(&settings).unwrap();
    assert_eq!(
        [&settings["base_model_name_or_path"], &settings["revision"]],
        ["owner/tiny", COMMIT]
    );
    sandbox.succeeds("generate runs/hub/adapter --prompt a --max-tokens 2");

    fs::remove_file(sandbox.path("runs/hub/adapter/paceline.json")).unwrap();
    let path = sandbox.path("runs/hub/adapter/adapter_config.json");
    fs::write(path, settings.to_string().replace("owner/tiny", "owner/tiny-chat")).unwrap();
    let continuing = "train hub.toml --set run.dir=next --set lora.from=runs/hub/adapter";
    sandbox.refuses(continuing, &["another model", "owner/tiny-chat", "base_model_name_or_path"]);

    fs::remove_dir_all(sandbox.path("home")).unwrap();
    sandbox.refuses("export runs/hub out", &["owner/tiny cannot be read", "--base"]);
}

#[test]
fn an_adapter_on_the_hub_is_a_model_and_can_be_continued() {
    let sandbox = with_model();
    fs::rename(sandbox.path("runs/tiny/model"), sandbox.path("base")).unwrap();
    let train = "train hub.toml --set model.from=base --set data.tokenizer=base";
    sandbox.succeeds(&format!("{train} --set lora.rank=2 --set optimizer.learning_rate=0.1"));
    fs::rename(sandbox.path("runs/hub/adapter"), sandbox.path("runs/tiny/model")).unwrap();
    online(&sandbox, "main", "export owner/adapter merged");
    let weights = |folder: &str| fs::read(sandbox.path(folder).join("model.safetensors")).unwrap();
    assert!(weights("merged") == weights("runs/hub/model") && weights("merged") != weights("base"));
    let log =
        sandbox.succeeds(&format!("{train} --set run.dir=next --set lora.from=owner/adapter"));
    assert!(log.stderr.contains("with rank 2"), "{}", log.stderr);
}

#[test]
fn a_revision_needs_a_model_on_the_hub() {
    let sandbox = with_run_file();
    let refuses = |sets: &str, part: &str| {
        sandbox.refuses(&format!("train tiny.toml {sets}"), &["model.revision: ", part]);
    };
    refuses("--set model.revision=v1 --set model.from=.", ". is a folder");
    refuses("--set model.revision=v1", "model.from");
    refuses("--set model.revision=../main --set model.from=a/b", "no branch, tag or commit");
}
