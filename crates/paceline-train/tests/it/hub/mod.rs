//! The hub client, against a small hub on the loopback interface.

mod damage;
mod mock;
mod retries;
mod revisions;

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Barrier};
use std::thread;

use paceline_train::hub::{Download, FileSet, Hub};
use paceline_train::{Error, Result};
use tempfile::tempdir;

use self::mock::{COMMIT, CONFIG, Mishap, Mock, git_hash, sha256};
use crate::fixtures::assert_refused;

const INDEX: &str = r#"{"weight_map": {"a": "one.safetensors", "b": "two 2.safetensors"}}"#;
const WEIGHTS: (&str, &str) = ("model.safetensors", "sixteen letters.");

/// Asserts that `result` is a failure, and not bad input, whose message has every one of `parts`.
#[track_caller]
fn assert_fails<T>(result: Result<T>, parts: &[&str]) {
    let Err(Error::Failure(message)) = result else {
        panic!("expected a failure with {parts:?}, but got {:?}", result.map(drop));
    };
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks some of {parts:?}");
}

#[test]
fn files_go_into_the_standard_cache_and_weights_only_when_asked() {
    let mock = Mock::new(&[("tokenizer.json", "hello\n"), WEIGHTS]);
    let folder = mock.fetch("a/b", FileSet::Tokenizer).unwrap();
    assert_eq!(folder, mock.cached("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(mock.cached("refs/main")).unwrap(), COMMIT);
    // As `git hash-object` gives it.
    let blob = Path::new("../../blobs/ce013625030ba8dba906f756967f9e9ca394464a");
    assert_eq!(fs::read_link(folder.join("tokenizer.json")).unwrap(), blob);
    assert!(!folder.join(WEIGHTS.0).exists());

    let mut last = None;
    let progress = &mut |download: Download| {
        if let Download::Bytes { done, total, .. } = download {
            last = Some((done, total));
        }
    };
    mock.model("a/b", "main").folder(FileSet::Weights, progress).unwrap();
    assert_eq!(fs::read_to_string(folder.join(WEIGHTS.0)).unwrap(), WEIGHTS.1);
    assert_eq!(last, Some((16, 16)));
    assert!(mock.fetch("old/b", FileSet::Config).unwrap().join("config.json").exists());
}

#[test]
fn every_file_of_the_tokenizer_is_fetched() {
    let names = "tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json \
                 tokenizer.model spiece.model tekken.json vocab.json vocab.txt merges.txt \
                 chat_template.jinja chat_template.json additional_chat_templates/tools.jinja";
    let wanted: Vec<_> = names.split(' ').map(|name| (name, name)).collect();
    let others = [("README.md", "-"), ("additional_chat_templates/notes.txt", "-")];
    let mock = Mock::new(&[&wanted[..], &others].concat());
    let folder = mock.fetch("a/b", FileSet::Tokenizer).unwrap();
    for (name, content) in wanted {
        assert_eq!(fs::read_to_string(folder.join(name)).unwrap(), content);
    }
    assert!(others.iter().all(|(name, _)| !folder.join(name).exists()));
}

#[test]
fn a_mirror_needs_no_listing_and_no_error_codes() {
    for status in ["404 Not Found", "403 Forbidden", "501 Not Implemented", "200 OK"] {
        let mut mock = Mock::new(&[("tokenizer.json", "words")]);
        mock.state().is_mirror = true;
        mock.next(9, "/api/", Mishap::Status(status));
        assert_eq!(mock.read(FileSet::Tokenizer, "tokenizer.json"), "words");
        assert_eq!(mock.has_noted("additional_chat_templates"), status.starts_with('5'));
        assert!(!mock.cached(".no_exist").exists());
        mock.hub.offline = true;
        assert_eq!(mock.read(FileSet::Tokenizer, "tokenizer.json"), "words");
    }
}

#[test]
fn an_adapter_comes_with_the_weights_and_alone_is_named() {
    let adapter = ("adapter_config.json", r#"{"r": 4}"#);
    assert_eq!(Mock::new(&[adapter, WEIGHTS]).read(FileSet::Weights, adapter.0), adapter.1);

    for is_mirror in [false, true] {
        let mock = Mock::new(&[adapter, ("adapter_model.safetensors", "low rank")]);
        mock.state().is_mirror = is_mirror;
        let parts = ["a/b holds only an adapter", "lora.from"];
        assert_refused(mock.fetch("a/b", FileSet::Weights), &parts);
        mock.state().commits.get_mut(COMMIT).unwrap().remove("config.json");
        assert_refused(mock.fetch("a/b", FileSet::Config), &parts);
    }
}

#[test]
fn ranks_that_ask_at_once_download_each_shard_once() {
    let shards = [("one.safetensors", "first"), ("two 2.safetensors", "second")];
    let mock = Mock::new(&[("model.safetensors.index.json", INDEX), shards[0], shards[1]]);
    thread::scope(|scope| {
        for model in [(); 6].map(|()| mock.model("a/b", "main")) {
            scope.spawn(move || {
                let folder = model.folder(FileSet::Weights, &mut |_| {}).unwrap();
                for (name, content) in shards {
                    assert_eq!(fs::read_to_string(folder.join(name)).unwrap(), content);
                }
            });
        }
    });
    assert_eq!(mock.requests("GET /content").len(), 3);
}

#[test]
fn without_locks_downloads_that_overlap_leave_a_sound_cache() {
    let mock = Mock::new(&[WEIGHTS]);
    // No lock file can be made beneath a file.
    fs::write(mock.hub.cache.join(".locks"), "").unwrap();
    for words in ["GET /content config.json", "cdn GET"] {
        mock.next(3, words, Mishap::Pause(Arc::new(Barrier::new(3))));
    }
    thread::scope(|scope| {
        for model in [(); 3].map(|()| mock.model("a/b", "main")) {
            scope.spawn(move || {
                model.folder(FileSet::Config, &mut |_| {}).unwrap();
                let folder = model.folder(FileSet::Weights, &mut |_| {}).unwrap();
                for (name, content) in [("config.json", CONFIG), WEIGHTS] {
                    assert_eq!(fs::read_to_string(folder.join(name)).unwrap(), content);
                }
            });
        }
    });
    let mut expected = [git_hash(CONFIG), sha256(WEIGHTS.1)];
    expected.sort();
    assert_eq!(mock.blobs(), expected);
}

#[test]
fn the_cache_serves_when_the_hub_is_down_or_forbidden() {
    let mut mock = Mock::new(&[WEIGHTS]);
    let folder = mock.fetch("a/b", FileSet::Config).unwrap();
    mock.next(99, "", Mishap::Status("503 Down"));
    assert_eq!(mock.fetch("a/b", FileSet::Config).unwrap(), folder);
    assert!(mock.has_noted(&format!("as it is cached, at commit {COMMIT}")));
    assert_fails(mock.fetch("a/b", FileSet::Weights), &["model.safetensors is not in the", "503"]);

    mock.recover();
    mock.hub.offline = true;
    assert_eq!(mock.fetch("a/b", FileSet::Config).unwrap(), folder);
    assert_refused(mock.fetch("a/b", FileSet::Weights), &["model.safetensors", "HF_HUB_OFFLINE"]);
    assert_refused(mock.fetch("a/c", FileSet::Config), &["a/c is not a folder", "HF_HUB_OFFLINE"]);
    assert!(mock.requests("").is_empty() && mock.notes.borrow().is_empty());
}

#[test]
fn without_a_network_nothing_is_waited_for() {
    let mut mock = Mock::new(&[]);
    // A port of our own that is in use, and on which nothing listens.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let stream = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    mock.hub.endpoint = format!("http://{}", stream.local_addr().unwrap());
    assert_refused(mock.fetch("runs/typo", FileSet::Config), &["is not a folder", "no connection"]);
    assert!(mock.notes.borrow().is_empty());
}

#[test]
fn the_token_stays_with_the_hubs_origin() {
    let mut mock = Mock::new(&[WEIGHTS]);
    mock.hub.token = Some("secret".into());
    mock.fetch("gated/b", FileSet::Config).unwrap();
    mock.fetch("gated/b", FileSet::Weights).unwrap();
    assert_eq!(mock.requests("hub GET /content secret").len(), 1);
    // The CDN differs from the hub by its port alone.
    assert_eq!((mock.requests("cdn").len(), mock.requests("cdn no-key").len()), (1, 1));
}

#[test]
fn refusals_are_explained() {
    let mock = Mock::new(&[("pytorch_model.bin", "a pickle")]);
    assert_refused(mock.fetch("no/such", FileSet::Config), &["no/such", "no model of that name"]);
    assert_refused(mock.fetch("gated/b", FileSet::Config), &["gated/b is gated", "HF_TOKEN"]);
    assert_refused(mock.fetch("a/b", FileSet::Weights), &["safetensors", "pickle"]);
    assert_refused(mock.fetch("./absent", FileSet::Config), &["no such folder"]);
    mock.next(1, "", Mishap::Status("403 No\r\nx-error-message: Not in your region"));
    assert_refused(mock.fetch("a/c", FileSet::Config), &["403", "Not in your region"]);

    let index = r#"{"weight_map": {"a": "../../a.safetensors"}}"#;
    let mock = Mock::new(&[("model.safetensors.index.json", index)]);
    assert_refused(mock.fetch("a/b", FileSet::Weights), &["not inside"]);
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
