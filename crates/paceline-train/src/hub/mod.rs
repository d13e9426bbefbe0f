//! Turns a model's name on the Hugging Face hub into a local folder.
//!
//! Files go into the cache that Python's `huggingface_hub` keeps, under the same locks, so each
//! tool finds what the other fetched and any number of ranks can ask at once.

mod cache;
mod remote;

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use self::cache::Cache;
use self::remote::{Fault, Remote};
use crate::data::Tokenizer;
use crate::hf::{CONFIG_FILE, GENERATION_FILE, INDEX_FILE, WEIGHTS_FILE, shard_names};
use crate::{Error, Result};

const TOKENIZER_FILE: &str = "tokenizer.json";

/// The files of a model that a caller needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// `config.json` and the generation config.
    Config,
    /// The tokenizer's files, as far as the model has them, and `config.json`.
    Tokenizer,
    /// The safetensors files.
    Weights,
}

/// How far a download is.
#[derive(Clone, Copy, Debug)]
pub struct Download<'a> {
    /// The model's name on the hub.
    pub model: &'a str,
    /// The file's name.
    pub file: &'a str,
    /// Bytes so far. The last report of a file has `done == total`.
    pub done: u64,
    /// The file's size.
    pub total: u64,
}

/// A hub, and the cache for its files.
#[derive(Clone)]
pub struct Hub {
    /// The hub's address, without a final slash.
    pub endpoint: String,
    /// The folder that holds a `models--owner--name` for each model.
    pub cache: PathBuf,
    /// The access token for gated and private models.
    pub token: Option<String>,
    /// Whether to use the cache alone.
    pub offline: bool,
    /// How long the hub may stay silent in the middle of an answer.
    pub timeout: Duration,
}

/// The folder that holds `part` of the model `name`: `name` itself if that is a folder, and
/// otherwise one in the cache of the hub that the environment describes.
pub fn folder(name: &str, part: Part, progress: &mut dyn FnMut(Download)) -> Result<PathBuf> {
    Hub::from_environment().folder(name, part, progress)
}

/// The tokenizer that a user names: `bytes`, a `tokenizer.json`, a folder or a model on the hub.
pub fn tokenizer(name: &str, progress: &mut dyn FnMut(Download)) -> Result<Tokenizer> {
    let path = Path::new(name);
    if name == "bytes" {
        Ok(Tokenizer::bytes())
    } else if path.is_file() || path.extension().is_some_and(|ending| ending == "json") {
        Tokenizer::open(path)
    } else {
        Tokenizer::open(&folder(name, Part::Tokenizer, progress)?)
    }
}

impl Hub {
    /// The hub that `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN` and `HF_HUB_OFFLINE`
    /// describe, with the token that `hf auth login` saved.
    pub fn from_environment() -> Self {
        Self::from_variables(|variable| env::var(variable).ok())
    }

    /// As [`Self::from_environment`], with the variables that `lookup` gives.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let text = |name: &str| lookup(name).filter(|value| !value.trim().is_empty());
        let user = text("HOME").map(PathBuf::from).or_else(env::home_dir).unwrap_or_default();
        let path = |name: &str| {
            let path = PathBuf::from(text(name)?);
            Some(path.strip_prefix("~").map_or(path.clone(), |rest| user.join(rest)))
        };
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| user.join(".cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = text("HF_TOKEN").or_else(|| std::fs::read_to_string(token_file).ok());
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let is_true = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok());
        Self {
            timeout: Duration::from_secs(seconds.unwrap_or(30).max(1).into()),
            endpoint: endpoint.trim().trim_end_matches('/').to_owned(),
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: text("HF_HUB_OFFLINE").is_some_and(is_true),
        }
    }

    /// As [`folder`], on this hub.
    pub fn folder(
        &self,
        name: &str,
        part: Part,
        progress: &mut dyn FnMut(Download),
    ) -> Result<PathBuf> {
        let path = Path::new(name);
        if path.is_dir() {
            return Ok(path.to_owned());
        }
        if path.exists() {
            let cause = "this is a file; name the model's folder, or a model on the hub";
            return Err(Error::reading(path, cause));
        }
        if !is_hub_name(name) {
            let cause = "there is no such folder, and a name on the hub has the form owner/name";
            return Err(Error::input(format!("\"{name}\": {cause}")));
        }
        let mut snapshot = self.snapshot(name, progress)?;
        snapshot.fetch_part(part)?;
        Ok(snapshot.cache.snapshot(&snapshot.commit))
    }

    /// The newest revision, or the cached one where the hub cannot be asked.
    fn snapshot<'a>(
        &'a self,
        name: &'a str,
        progress: &'a mut dyn FnMut(Download),
    ) -> Result<Snapshot<'a>> {
        let cache = Cache::new(&self.cache, name);
        let remote = Remote::new(self, name);
        let newest = if self.offline { Err(Fault::Offline) } else { remote.newest_commit() };
        let (commit, remote) = match (newest, cache.commit()) {
            (Ok(commit), _) => (commit, Ok(remote)),
            (Err(fault), Some(commit)) => (commit, Err(fault)),
            // Even where the network is at fault: the name may as well be a mistyped folder.
            (Err(fault), None) => return Err(Error::input(fault.explain(self, name))),
        };
        Ok(Snapshot { hub: self, name, cache, remote, commit, progress })
    }
}

/// One revision of one model.
struct Snapshot<'a> {
    hub: &'a Hub,
    name: &'a str,
    cache: Cache,
    /// The way to the hub, or why there is none.
    remote: Result<Remote<'a>, Fault>,
    commit: String,
    progress: &'a mut dyn FnMut(Download),
}

impl Snapshot<'_> {
    fn fetch_part(&mut self, part: Part) -> Result<()> {
        match part {
            Part::Config => {
                self.require(CONFIG_FILE)?;
                self.fetch(GENERATION_FILE)?;
            }
            Part::Tokenizer => {
                let companions =
                    ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];
                for file in [TOKENIZER_FILE, CONFIG_FILE].into_iter().chain(companions) {
                    self.fetch(file)?;
                }
            }
            Part::Weights if self.fetch(WEIGHTS_FILE)? => {}
            Part::Weights if self.fetch(INDEX_FILE)? => {
                for shard in shard_names(&self.cache.snapshot(&self.commit).join(INDEX_FILE))? {
                    self.require(&shard)?;
                }
            }
            Part::Weights => self.require(WEIGHTS_FILE)?,
        }
        self.cache.set_commit(&self.commit)
    }

    fn require(&mut self, file: &str) -> Result<()> {
        if self.fetch(file)? {
            return Ok(());
        }
        let Self { hub, name, .. } = *self;
        Err(match &self.remote {
            Err(fault) if !self.cache.lacks(&self.commit, file) => {
                Error::input(format!("{file} is not in the cache. {}", fault.explain(hub, name)))
            }
            _ if file == WEIGHTS_FILE => Error::input(format!(
                "{name} has no weights as safetensors on the hub, and Paceline never loads a \
                 pickle; convert it with transformers' save_pretrained, and name that folder"
            )),
            _ => Error::input(format!("{name} has no {file} on the hub")),
        })
    }

    /// Brings `file` into the cache, and tells whether it is there now.
    fn fetch(&mut self, file: &str) -> Result<bool> {
        let Self { hub, name, cache, remote, commit, progress } = self;
        if cache.snapshot(commit).join(file).is_file() {
            return Ok(true);
        }
        let (Ok(remote), false) = (remote, cache.lacks(commit, file)) else { return Ok(false) };
        let explain = |fault: Fault| fault.explain(hub, name);
        let Some(blob) = remote.describe(commit, file).map_err(explain)? else {
            cache.note_lack(commit, file);
            return Ok(false);
        };
        cache.store(&blob, |partial| {
            let mut report =
                |done| progress(Download { model: name, file, done, total: blob.bytes });
            remote.download(&blob, partial, &mut report).map_err(explain)
        })?;
        cache.link(commit, file, &blob)?;
        Ok(true)
    }
}

/// `name` or `owner/name`, in the characters that the hub allows.
fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        word.chars().all(allowed) && !word.is_empty() && !word.starts_with(['.', '-'])
    };
    name.len() <= 200 && name.split('/').count() <= 2 && name.split('/').all(is_word)
}
