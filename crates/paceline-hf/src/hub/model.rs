//! A model as a user names it, and the one commit that its revision stands for.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use paceline_data::Tokenizer;
use paceline_files::{Error, Result};

use super::revision::{DEFAULT_REVISION, is_revision};
use super::snapshot::Snapshot;
use super::{Download, FileSet, Hub};
use crate::{ADAPTER_CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE};

/// A folder, or a revision of a model on the hub. The revision is resolved when it is first needed,
/// and all files then come from that commit, even if a branch moves meanwhile.
pub struct Model {
    hub: Hub,
    name: String,
    state: Mutex<State>,
}

struct State {
    revision: String,
    /// What the revision was resolved to.
    snapshot: Option<Snapshot>,
}

impl Model {
    /// The folder `name`, or else its main branch on the hub that the environment describes.
    pub fn new(name: &str) -> Self {
        Self::on(Hub::from_environment(), name, DEFAULT_REVISION)
    }

    /// The folder `name`, or else a branch, tag or commit of that model on `hub`.
    pub fn on(hub: Hub, name: &str, revision: &str) -> Self {
        let state = Mutex::new(State { revision: revision.to_owned(), snapshot: None });
        Self { hub, name: name.to_owned(), state }
    }

    /// Whether the name is that of a folder, so that the hub is never asked.
    pub fn is_folder(&self) -> bool {
        Path::new(&self.name).is_dir()
    }

    /// A folder that holds `files`: the model's own, or one in the hub's cache.
    pub fn folder(&self, files: FileSet, progress: &mut dyn FnMut(Download)) -> Result<PathBuf> {
        if self.is_folder() {
            return Ok(PathBuf::from(&self.name));
        }
        self.resolve(&mut self.state(), progress)?.fetch_set(files, progress)
    }

    /// Whether it is a PEFT adapter, with no whole model beside it.
    pub fn is_adapter(&self, progress: &mut dyn FnMut(Download)) -> Result<bool> {
        if self.is_folder() {
            let has = |file| Path::new(&self.name).join(file).exists();
            return Ok(has(ADAPTER_CONFIG_FILE) && !has(INDEX_FILE) && !has(WEIGHTS_FILE));
        }
        self.resolve(&mut self.state(), progress)?.is_adapter(progress)
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self, progress: &mut dyn FnMut(Download)) -> Result<Tokenizer> {
        Tokenizer::open(&self.folder(FileSet::Tokenizer, progress)?)
    }

    /// The commit that all files come from. A folder has none.
    pub fn commit(&self, progress: &mut dyn FnMut(Download)) -> Result<Option<String>> {
        if self.is_folder() {
            return Ok(None);
        }
        Ok(Some(self.resolve(&mut self.state(), progress)?.commit().to_owned()))
    }

    /// Takes all further files from `commit`, whatever the revision stood for until now.
    pub fn pin(&self, commit: &str) {
        let mut state = self.state();
        if state.snapshot.as_ref().is_none_or(|snapshot| snapshot.commit() != commit) {
            *state = State { revision: commit.to_owned(), snapshot: None };
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn resolve<'a>(
        &self,
        State { revision, snapshot }: &'a mut State,
        progress: &mut dyn FnMut(Download),
    ) -> Result<&'a Snapshot> {
        if let Some(snapshot) = snapshot {
            return Ok(snapshot);
        }
        let (name, path) = (&self.name, Path::new(&self.name));
        if path.exists() {
            let cause = "this is a file; name the model's folder, or a model on the hub";
            return Err(Error::reading(path, cause));
        }
        if !is_hub_name(name) {
            let cause = "there is no such folder, and a name on the hub has the form owner/name";
            return Err(Error::input(format!("\"{name}\": {cause}")));
        }
        if !is_revision(revision) {
            return Err(Error::input(format!("{revision:?} is no branch, tag or commit")));
        }
        Ok(snapshot.insert(Snapshot::resolve(&self.hub, name, revision, progress)?))
    }
}

// By hand, so that the hub's token is never printed.
impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("name", &self.name).finish_non_exhaustive()
    }
}

/// Whether it is `name` or `owner/name`, in the characters that the hub allows.
pub fn is_hub_name(name: &str) -> bool {
    let is_word = |word: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        word.chars().all(allowed) && !word.is_empty() && !word.starts_with(['.', '-'])
    };
    name.len() <= 200 && name.split('/').count() <= 2 && name.split('/').all(is_word)
}
