//! A hub and its CDN on the loopback interface, with faults to order.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Barrier, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use paceline_train::Result;
use paceline_train::hub::{Download, FileSet, Hub, Model};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use tempfile::{TempDir, tempdir};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const CONFIG: &str = r#"{"rope_theta": 10000}"#;

/// What happens to a request in place of its answer.
#[derive(Clone)]
pub enum Mishap {
    /// This status, with any headers after it.
    Status(&'static str),
    /// The connection is closed without a word.
    HangUp,
    /// The content breaks off half way.
    Cut,
    /// The whole content, whatever part was asked for.
    IgnoreRange,
    /// Other content of the same size.
    Damage,
    /// A page of another size.
    LoginPage,
    /// Half the content, and the rest once the barrier opens.
    Pause(Arc<Barrier>),
}

#[derive(Default)]
pub struct State {
    /// The files of each commit.
    pub commits: HashMap<&'static str, HashMap<&'static str, &'static str>>,
    /// The commit of each branch and tag, as a URL spells them.
    pub refs: HashMap<&'static str, &'static str>,
    /// A mirror's 404 has no error code.
    pub is_mirror: bool,
    pub has_no_listing: bool,
    /// Each befalls the first request that has all its words.
    mishaps: Vec<(&'static str, Mishap)>,
    /// Such as `cdn GET /content/COMMIT/model.safetensors from-8 no-key`.
    log: Vec<String>,
}

pub struct Mock {
    pub hub: Hub,
    /// The lines that the user was shown.
    pub notes: RefCell<Vec<String>>,
    state: Arc<Mutex<State>>,
    _cache: TempDir,
}

impl Mock {
    /// Every model on it has `files`, and `config.json`.
    pub fn new(files: &[(&'static str, &'static str)]) -> Self {
        let files = [("config.json", CONFIG)].into_iter().chain(files.iter().copied()).collect();
        let (commits, refs) = ([(COMMIT, files)].into(), [("main", COMMIT)].into());
        let state = Arc::new(Mutex::new(State { commits, refs, ..State::default() }));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, cdn] =
            listeners.each_ref().map(|it| format!("http://{}", it.local_addr().unwrap()));
        for (listener, server) in listeners.into_iter().zip(["hub", "cdn"]) {
            let (state, cdn) = (Arc::clone(&state), cdn.clone());
            thread::spawn(move || {
                for stream in listener.incoming() {
                    let (state, cdn) = (Arc::clone(&state), cdn.clone());
                    thread::spawn(move || serve(stream.unwrap(), server, &cdn, &state));
                }
            });
        }
        let cache = tempdir().unwrap();
        let hub = Hub {
            endpoint,
            cache: cache.path().into(),
            token: None,
            offline: false,
            timeout: Duration::from_secs(120),
            first_wait: Duration::from_millis(1),
        };
        Self { hub, notes: RefCell::default(), state, _cache: cache }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Lets `mishap` befall the next `count` requests that have all of `words`.
    pub fn next(&self, count: usize, words: &'static str, mishap: Mishap) {
        self.state().mishaps.extend(std::iter::repeat_n((words, mishap), count));
    }

    /// Forgets the mishaps, requests and notes so far.
    pub fn recover(&self) {
        let mut state = self.state();
        (state.mishaps, state.log) = Default::default();
        self.notes.take();
    }

    pub fn model(&self, name: &str, revision: &str) -> Model {
        Model::on(self.hub.clone(), name, revision)
    }

    /// `files` of the main branch, as a new process would fetch it.
    pub fn fetch(&self, name: &str, files: FileSet) -> Result<PathBuf> {
        self.model(name, "main").folder(files, &mut |download| {
            if let Download::Note(line) = download {
                self.notes.borrow_mut().push(line.to_owned());
            }
        })
    }

    /// The content of `file`, once `files` of the model a/b is fetched.
    #[track_caller]
    pub fn read(&self, files: FileSet, file: &str) -> String {
        fs::read_to_string(self.fetch("a/b", files).unwrap().join(file)).unwrap()
    }

    /// A path in the cache of the model a/b.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.hub.cache.join("models--a--b").join(path)
    }

    /// The names in `blobs/`, in order.
    pub fn blobs(&self) -> Vec<String> {
        let entries = fs::read_dir(self.cached("blobs")).unwrap();
        let mut names: Vec<String> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The requests that had all of `words`.
    pub fn requests(&self, words: &str) -> Vec<String> {
        self.state().log.iter().filter(|line| has_all(line, words)).cloned().collect()
    }

    pub fn has_noted(&self, part: &str) -> bool {
        self.notes.borrow().iter().any(|line| line.contains(part))
    }
}

fn has_all(line: &str, words: &str) -> bool {
    words.split_whitespace().all(|word| line.contains(word))
}

fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn sha256(text: &str) -> String {
    hex(digest(&SHA256, text.as_bytes()))
}

pub fn git_hash(text: &str) -> String {
    hex(digest(&SHA1_FOR_LEGACY_USE_ONLY, format!("blob {}\0{text}", text.len()).as_bytes()))
}

fn serve(mut stream: TcpStream, server: &str, cdn: &str, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map(|line| line.unwrap());
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!() };
    let start: usize =
        header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let key = header("authorization: Bearer ").unwrap_or("no-key");

    let mut state = state.lock().unwrap();
    let line = format!("{server} {method} {path} from-{start} {key}");
    let due = state.mishaps.iter().position(|(words, _)| has_all(&line, words));
    let mishap = due.map(|index| state.mishaps.remove(index).1);
    state.log.push(line);
    let start = if matches!(mishap, Some(Mishap::IgnoreRange)) { 0 } else { start };
    let (mut head, mut body) = state.answer(path, start, key, cdn);
    drop(state);

    match mishap {
        Some(Mishap::HangUp) => return,
        Some(Mishap::Status(status)) => (head, body) = (status.to_owned(), String::new()),
        Some(Mishap::Damage) => body = body.replace(['e', '1'], "9"),
        Some(Mishap::LoginPage) => (head, body) = ("200 OK".into(), "<p>Log in</p>".repeat(9)),
        _ => {}
    }
    let head = format!("HTTP/1.1 {head}\r\ncontent-length: {}\r\nconnection: close", body.len());
    let (first, rest) = if method == "HEAD" { ("", "") } else { body.split_at(body.len() / 2) };
    // The client may have hung up.
    let _ = stream.write_all(format!("{head}\r\n\r\n{first}").as_bytes());
    match mishap {
        Some(Mishap::Cut) => return,
        Some(Mishap::Pause(barrier)) => drop(barrier.wait()),
        _ => {}
    }
    let _ = stream.write_all(rest.as_bytes());
}

impl State {
    /// Answers as the real hub does: a small file is a redirect within it, and a large one to a CDN.
    fn answer(&self, path: &str, start: usize, key: &str, cdn: &str) -> (String, String) {
        let bare = |head: String| (head, String::new());
        let not_found = |headers: String| match self.is_mirror {
            true => bare("404 Not Found".into()),
            false => bare(format!("404 Not Found\r\nx-error-code: {headers}")),
        };
        match path.split('/').skip(1).collect::<Vec<_>>()[..] {
            ["no", ..] => bare("401 No\r\nx-error-code: RepoNotFound".into()),
            ["gated", ..] if key != "secret" => bare("401 No\r\nx-error-code: GatedRepo".into()),
            ["old", ..] => bare(format!("307 Moved\r\nlocation: {}", path.replacen("old", "a", 1))),
            ["content", commit, ref file @ ..] => {
                let content = self.commits[commit][&*file.join("/").replace("%20", " ")];
                let range = format!("bytes {start}-{}/{}", content.len() - 1, content.len());
                let partial = format!("206 Part\r\ncontent-range: {range}");
                (if start > 0 { partial } else { "200 OK".into() }, content[start..].to_owned())
            }
            ["api", ..] if self.has_no_listing => bare("404 Not Found".into()),
            ["api", "models", _, _, "tree", commit, ref folder @ ..] => {
                let is_inside = |file: &&&str| {
                    file.rsplit_once('/').map_or("", |(parent, _)| parent) == folder.join("/")
                };
                let files = self.commits[commit].keys().filter(is_inside);
                let items: Vec<_> = files.map(|it| json!({"type": "file", "path": it})).collect();
                match items.is_empty() {
                    true => not_found("EntryNotFound".into()),
                    false => ("200 OK".into(), json!(items).to_string()),
                }
            }
            [_, _, "resolve", revision, ref file @ ..] => {
                let commit = self.refs.get(revision).copied().unwrap_or(revision);
                let Some(files) = self.commits.get(commit) else {
                    return not_found("RevisionNotFound".into());
                };
                let (file, stamp) = (file.join("/"), format!("x-repo-commit: {commit}"));
                let place = format!("/content/{commit}/{file}");
                match files.get(&*file.replace("%20", " ")) {
                    None => not_found(format!("EntryNotFound\r\n{stamp}")),
                    Some(content) if file.ends_with(".safetensors") => bare(format!(
                        "302 Found\r\nlocation: {cdn}{place}\r\n{stamp}\r\n\
                         x-linked-etag: \"{}\"\r\nx-linked-size: {}",
                        sha256(content),
                        content.len()
                    )),
                    Some(content) => bare(format!(
                        "307 Moved\r\nlocation: {place}\r\n{stamp}\r\nx-linked-etag: \"{}\"",
                        git_hash(content)
                    )),
                }
            }
            _ => panic!("{path} is no address of a hub"),
        }
    }
}
