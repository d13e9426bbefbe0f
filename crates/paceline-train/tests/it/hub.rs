//! The hub client, against a small hub on the loopback interface.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use paceline_train::hub::{Hub, Part};
use paceline_train::{Error, Result};
use tempfile::{TempDir, tempdir};

use crate::fixtures::assert_refused;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const INDEX: &str = r#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#;

#[derive(Default)]
struct State {
    files: HashMap<&'static str, &'static str>,
    /// The method, path and range of each request.
    log: Vec<String>,
    /// How many of the next downloads break off half way.
    breaks: usize,
    damages: bool,
    down: bool,
}

struct Mock {
    hub: Hub,
    state: Arc<Mutex<State>>,
    _cache: TempDir,
}

impl Mock {
    fn new(files: &[(&'static str, &'static str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let files = files.iter().copied().chain([("config.json", "{}")]).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let shared = Arc::clone(&state);
        thread::spawn(move || listener.incoming().for_each(|s| serve(s.unwrap(), &shared)));
        let cache = tempdir().unwrap();
        let hub = Hub {
            endpoint,
            cache: cache.path().into(),
            token: None,
            offline: false,
            timeout: Duration::from_secs(30),
        };
        Self { hub, state, _cache: cache }
    }

    fn fetch(&self, name: &str, part: Part) -> Result<PathBuf> {
        self.hub.folder(name, part, &mut |_| {})
    }

    fn requests(&self, prefix: &str) -> Vec<String> {
        self.state.lock().unwrap().log.iter().filter(|l| l.starts_with(prefix)).cloned().collect()
    }
}

fn sha256(text: &str) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Answers as the real hub does: a file's description is a redirect to its content.
fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map(|line| line.unwrap());
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!() };
    let start: usize =
        header("range: bytes=").map_or(0, |r| r.trim_end_matches('-').parse().unwrap());
    let mut state = state.lock().unwrap();
    state.log.push(format!("{method} {path} {start}"));
    let file = path.rsplit('/').next().unwrap();
    let mut body = String::new();
    let head = match state.files.get(file).copied() {
        _ if state.down => "503 Down\r\ncontent-length: 0".to_owned(),
        _ if path.starts_with("/no/") => "401 No\r\nx-error-code: RepoNotFound".to_owned(),
        _ if path.starts_with("/gated/") && header("authorization: ") != Some("Bearer key") => {
            "401 No\r\nx-error-code: GatedRepo".to_owned()
        }
        _ if path.starts_with("/old/") => {
            format!("307 Moved\r\nlocation: {}", path.replace("old", "a"))
        }
        None => format!("404 No\r\nx-error-code: EntryNotFound\r\nx-repo-commit: {COMMIT}"),
        Some(content) if path.starts_with("/content/") => {
            body = if state.damages { content.to_uppercase() } else { content[start..].to_owned() };
            let head = format!(
                "{} Ok\r\ncontent-length: {}",
                if start > 0 { 206 } else { 200 },
                body.len()
            );
            if state.breaks > 0 {
                state.breaks -= 1;
                body.truncate(body.len() / 2);
            }
            head
        }
        Some(content) => format!(
            "302 Found\r\nlocation: /content/{file}\r\ncontent-length: 0\r\nx-repo-commit: {COMMIT}\r\n\
             x-linked-etag: \"{}\"\r\nx-linked-size: {}",
            sha256(content),
            content.len()
        ),
    };
    stream
        .write_all(format!("HTTP/1.1 {head}\r\nconnection: close\r\n\r\n{body}").as_bytes())
        .unwrap();
}

#[test]
fn files_go_into_the_standard_cache_and_weights_only_when_asked() {
    let mock = Mock::new(&[("tokenizer.json", "words"), ("model.safetensors", "weights")]);
    let root = mock.hub.cache.join("models--a--b");
    let folder = mock.fetch("a/b", Part::Tokenizer).unwrap();
    assert_eq!(folder, root.join("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), COMMIT);
    let blob = Path::new("../../blobs").join(sha256("words"));
    assert_eq!(fs::read_link(folder.join("tokenizer.json")).unwrap(), blob);
    assert!(!folder.join("model.safetensors").exists());

    let mut reports = Vec::new();
    mock.hub.folder("a/b", Part::Weights, &mut |d| reports.push((d.done, d.total))).unwrap();
    assert_eq!(fs::read_to_string(folder.join("model.safetensors")).unwrap(), "weights");
    assert_eq!(reports.last(), Some(&(7, 7)));
    assert!(mock.fetch("old/b", Part::Config).unwrap().join("config.json").exists());
}

#[test]
fn ranks_that_ask_at_once_download_each_shard_once() {
    let shards = [("one.safetensors", "first"), ("two.safetensors", "second")];
    let mock = Mock::new(&[("model.safetensors.index.json", INDEX), shards[0], shards[1]]);
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                let folder = mock.fetch("a/b", Part::Weights).unwrap();
                for (name, content) in shards {
                    assert_eq!(fs::read_to_string(folder.join(name)).unwrap(), content);
                }
            });
        }
    });
    assert_eq!(mock.requests("GET /content").len(), 3);
}

#[test]
fn a_broken_download_goes_on_and_a_damaged_one_is_discarded() {
    let mock = Mock::new(&[("model.safetensors", "sixteen letters.")]);
    mock.state.lock().unwrap().damages = true;
    let result = mock.fetch("a/b", Part::Weights);
    assert!(matches!(result, Err(Error::Failure(message)) if message.contains("SHA-256")));

    let files = mock.state.lock().unwrap().files.clone();
    *mock.state.lock().unwrap() = State { files, breaks: 2, ..State::default() };
    let folder = mock.fetch("a/b", Part::Weights).unwrap();
    assert_eq!(fs::read_to_string(folder.join("model.safetensors")).unwrap(), "sixteen letters.");
    let expected = [0, 8, 12].map(|start| format!("GET /content/model.safetensors {start}"));
    assert_eq!(mock.requests("GET /content"), expected);
}

#[test]
fn the_cache_serves_when_the_hub_is_down_or_forbidden() {
    let mut mock = Mock::new(&[("model.safetensors", "weights")]);
    let folder = mock.fetch("a/b", Part::Config).unwrap();
    mock.state.lock().unwrap().down = true;
    assert_eq!(mock.fetch("a/b", Part::Config).unwrap(), folder);
    assert_refused(mock.fetch("a/c", Part::Config), &["a/c is not a folder", "503"]);

    let asked = mock.requests("").len();
    mock.hub.offline = true;
    assert_eq!(mock.fetch("a/b", Part::Config).unwrap(), folder);
    assert_refused(mock.fetch("a/b", Part::Weights), &["model.safetensors", "HF_HUB_OFFLINE"]);
    assert_refused(mock.fetch("a/c", Part::Config), &["a/c", "HF_HUB_OFFLINE"]);
    assert_eq!(mock.requests("").len(), asked);
}

#[test]
fn refusals_are_explained() {
    let mut mock = Mock::new(&[("pytorch_model.bin", "a pickle")]);
    assert_refused(mock.fetch("no/such", Part::Config), &["no/such", "no model of that name"]);
    assert_refused(mock.fetch("gated/b", Part::Config), &["gated/b is gated", "HF_TOKEN"]);
    assert_refused(mock.fetch("a/b", Part::Weights), &["safetensors", "pickle"]);
    assert_refused(mock.fetch("./absent", Part::Config), &["no such folder"]);
    mock.hub.token = Some("key".into());
    assert!(mock.fetch("gated/b", Part::Config).unwrap().join("config.json").exists());

    let index = r#"{"weight_map": {"a": "../../a.safetensors"}}"#;
    let mock = Mock::new(&[("model.safetensors.index.json", index)]);
    assert_refused(mock.fetch("a/b", Part::Weights), &["not inside"]);
}

#[test]
fn the_environment_chooses_cache_token_and_endpoint() {
    let home = tempdir().unwrap();
    fs::write(home.path().join("token"), "saved\n").unwrap();
    let hub = |variables: &[(&str, &str)]| {
        Hub::from_variables(|name| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned()))
    };
    let hf_home = ("HF_HOME", home.path().to_str().unwrap());
    let plain = hub(&[hf_home, ("HF_HUB_OFFLINE", "0")]);
    assert_eq!((plain.cache, plain.offline), (home.path().join("hub"), false));
    assert_eq!(plain.token.as_deref(), Some("saved"));

    let user = ("HOME", hf_home.1);
    assert_eq!(hub(&[user]).cache, home.path().join(".cache/huggingface/hub"));
    let stated = hub(&[
        hf_home,
        user,
        ("HF_HUB_CACHE", "~/models"),
        ("HF_TOKEN", "given"),
        ("HF_HUB_OFFLINE", "TRUE"),
        ("HF_ENDPOINT", "http://127.0.0.1:1/"),
    ]);
    assert_eq!((stated.cache, stated.offline), (home.path().join("models"), true));
    assert_eq!((stated.token.as_deref(), &*stated.endpoint), (Some("given"), "http://127.0.0.1:1"));
}
