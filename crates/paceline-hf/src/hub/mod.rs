//! Turns a model's name on the Hugging Face hub into a local folder.
//!
//! Files go into the cache that Python's `huggingface_hub` keeps, so each tool finds what the other
//! fetched. Any number of processes can ask at once, even where file locks do not work.

mod blob;
mod cache;
mod fault;
mod http;
mod model;
mod remote;
mod retry;
mod revision;
mod snapshot;

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use paceline_data::Tokenizer;
use paceline_files::Result;

pub use self::model::{Model, is_hub_name};
pub use self::revision::{DEFAULT_REVISION, is_revision};

const TOKENIZER_FILE: &str = "tokenizer.json";

/// The files of a model that a caller needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileSet {
    /// `config.json` and the generation config.
    Config,
    /// The tokenizer's files and chat templates, as far as the model has them, and `config.json`.
    Tokenizer,
    /// The safetensors files, and the config of an adapter that lies beside them.
    Weights,
    /// A PEFT adapter's config and weights.
    Adapter,
}

/// What the user is told while files are fetched.
#[derive(Clone, Copy, Debug)]
pub enum Download<'a> {
    /// How far one file is.
    Bytes {
        /// The model's name on the hub.
        model: &'a str,
        /// The file's name.
        file: &'a str,
        /// Bytes so far. The last report of a file has `done == total`.
        done: u64,
        /// The file's size.
        total: u64,
    },
    /// A line of its own, such as the reason for a wait.
    Note(&'a str),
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
    /// The wait before a request's first retry. It doubles with each further one.
    pub first_wait: Duration,
}

/// The tokenizer that a user names: `bytes`, a `tokenizer.json`, a folder or a model on the hub.
pub fn tokenizer(name: &str, progress: &mut dyn FnMut(Download)) -> Result<Tokenizer> {
    let path = Path::new(name);
    if name == "bytes" {
        Ok(Tokenizer::bytes())
    } else if path.is_file() || path.extension().is_some_and(|ending| ending == "json") {
        Tokenizer::open(path)
    } else {
        Model::new(name).tokenizer(progress)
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
            first_wait: Duration::from_millis(500),
            endpoint: endpoint.trim().trim_end_matches('/').to_owned(),
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: text("HF_HUB_OFFLINE").is_some_and(is_true),
        }
    }
}
