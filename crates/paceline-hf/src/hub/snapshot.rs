//! One commit of one model: which files each [`FileSet`] needs, from the cache or from the hub.

use std::cell::OnceCell;
use std::path::PathBuf;

use paceline_files::{Error, Result};

use super::cache::{Cache, Entry};
use super::fault::Fault;
use super::remote::{Description, Remote};
use super::retry::{Patience, Retries};
use super::revision::is_commit;
use super::{Download, FileSet, Hub, TOKENIZER_FILE};
use crate::config::LONE_ADAPTER;
use crate::weights::shard_names;
use crate::{
    ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, CONFIG_FILE, GENERATION_FILE, INDEX_FILE,
    RECORD_FILE, WEIGHTS_FILE,
};

/// What may lie beside `tokenizer.json`.
const TOKENIZER_COMPANIONS: [&str; 15] = [
    CONFIG_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "spiece.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
];
const TEMPLATE_FOLDER: &str = "additional_chat_templates";
/// How often a file is downloaded before a wrong hash is final.
const DOWNLOADS: usize = 3;

type Progress<'a> = &'a mut dyn FnMut(Download);

pub(super) struct Snapshot {
    hub: Hub,
    name: String,
    revision: String,
    commit: String,
    cache: Cache,
    /// The way to the hub, or why there is none.
    remote: Result<Remote, Fault>,
    /// The files at the top of the repository, if the hub was asked for them and lists files.
    listing: OnceCell<Option<Vec<String>>>,
}

impl Snapshot {
    /// Resolves `revision` to a commit by asking the hub, or else from the cache.
    pub fn resolve(hub: &Hub, name: &str, revision: &str, progress: Progress) -> Result<Self> {
        let (cache, remote) = (Cache::new(&hub.cache, name), Remote::new(hub, name));
        let revision = if is_commit(revision) { revision.to_lowercase() } else { revision.into() };
        let cached = cache.commit(&revision);
        let patience = if cached.is_some() { Patience::WITH_A_COPY } else { Patience::FULL };
        let newest = match hub.offline {
            true => Err(Fault::Offline),
            false => {
                Retries::new(hub, name, patience).run(progress, || remote.commit_of(&revision))
            }
        };
        let (commit, remote) = match (newest, cached) {
            (Ok(commit), _) => (commit, Ok(remote)),
            (Err(Fault::Offline), Some(commit)) => (commit, Err(Fault::Offline)),
            (Err(fault), Some(commit)) => {
                let line = format!("Using {name} as it is cached, at commit {commit}: {fault}.");
                progress(Download::Note(&line));
                (commit, Err(fault))
            }
            (Err(fault), None) => return Err(fault.explain_unresolved(hub, name, &revision)),
        };
        let (hub, name, listing) = (hub.clone(), name.to_owned(), OnceCell::new());
        Ok(Self { hub, name, revision, commit, cache, remote, listing })
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    /// Brings `files` into the cache, and returns the commit's folder there.
    ///
    /// Optional files are fetched first, so that an interrupted fetch never looks complete offline.
    pub fn fetch_set(&self, files: FileSet, progress: Progress) -> Result<PathBuf> {
        let folder = self.cache.snapshot(&self.commit);
        match files {
            FileSet::Config => {
                self.fetch(GENERATION_FILE, progress)?;
                self.require(CONFIG_FILE, progress)?;
            }
            FileSet::Tokenizer => {
                for template in self.templates(progress) {
                    self.require(&template, progress)?;
                }
                for file in TOKENIZER_COMPANIONS.into_iter().chain([TOKENIZER_FILE]) {
                    self.fetch(file, progress)?;
                }
            }
            FileSet::Adapter => {
                self.require(ADAPTER_CONFIG_FILE, progress)?;
                self.fetch(RECORD_FILE, progress)?;
                self.fetch(GENERATION_FILE, progress)?;
                self.require(ADAPTER_WEIGHTS_FILE, progress)?;
            }
            FileSet::Weights => {
                self.fetch(ADAPTER_CONFIG_FILE, progress)?;
                if !self.fetch(WEIGHTS_FILE, progress)? {
                    if !self.fetch(INDEX_FILE, progress)? {
                        return Err(self.absence(WEIGHTS_FILE, progress));
                    }
                    for shard in shard_names(&folder.join(INDEX_FILE))? {
                        self.require(&shard, progress)?;
                    }
                }
            }
        }
        if self.remote.is_ok() {
            self.cache.set_commit(&self.revision, &self.commit);
        }
        Ok(folder)
    }

    /// Whether it holds an adapter, and no whole model.
    pub fn is_adapter(&self, progress: Progress) -> Result<bool> {
        let mut has = |file| self.fetch(file, progress);
        Ok(has(ADAPTER_CONFIG_FILE)? && !has(INDEX_FILE)? && !has(WEIGHTS_FILE)?)
    }

    fn require(&self, file: &str, progress: Progress) -> Result<()> {
        if self.fetch(file, progress)? { Ok(()) } else { Err(self.absence(file, progress)) }
    }

    /// The refusal of a model that has no `file`.
    fn absence(&self, file: &str, progress: Progress) -> Error {
        let Self { name, hub: Hub { endpoint, .. }, .. } = self;
        if let (Err(fault), Entry::Unknown) = (&self.remote, self.cache.entry(&self.commit, file)) {
            return self.explain_need(&format!("{file} is not in the cache"), fault);
        }
        let is_essential = [CONFIG_FILE, WEIGHTS_FILE].contains(&file);
        Error::input(
            if is_essential && matches!(self.fetch(ADAPTER_CONFIG_FILE, progress), Ok(true)) {
                format!("{name} holds {LONE_ADAPTER}")
            } else if file == WEIGHTS_FILE {
                format!(
                    "{endpoint} shows no weights of {name} as safetensors. If they are a pickle, which \
                 Paceline never loads, convert it with transformers' save_pretrained, and name \
                 that folder"
                )
            } else {
                format!("{name} has no {file} on {endpoint}")
            },
        )
    }

    /// The named chat templates. A mirror that lists no files gives none.
    fn templates(&self, progress: Progress) -> Vec<String> {
        let Ok(remote) = &self.remote else { return Vec::new() };
        let retries = Retries::new(&self.hub, &self.name, Patience::FOR_A_LISTING);
        let files = match retries.run(progress, || remote.list(&self.commit, TEMPLATE_FOLDER)) {
            Ok(files) => files.unwrap_or_default(),
            Err(fault) => {
                let name = &self.name;
                progress(Download::Note(&format!(
                    "warning: if {name} has {TEMPLATE_FOLDER}, they are left out: {fault}"
                )));
                Vec::new()
            }
        };
        let is_template = |file: &String| {
            file.split_once('/').is_some_and(|(folder, name)| {
                folder == TEMPLATE_FOLDER && name.ends_with(".jinja") && !name.contains('/')
            })
        };
        files.into_iter().filter(is_template).collect()
    }

    /// Brings `file` into the cache, and tells whether it is there now.
    fn fetch(&self, file: &str, progress: Progress) -> Result<bool> {
        let (name, entry) = (&self.name, self.cache.entry(&self.commit, file));
        let remote = match (entry, &self.remote) {
            (Entry::Sound, _) => return Ok(true),
            (Entry::Damaged, Err(fault)) => {
                let cause = format!("the cached {file} does not match its hash");
                return Err(self.explain_need(&cause, fault));
            }
            (Entry::Absent, _) | (_, Err(_)) => return Ok(false),
            (_, Ok(remote)) => remote,
        };
        if entry == Entry::Damaged {
            let line =
                format!("The cached {name}/{file} does not match its hash; fetching it again.");
            progress(Download::Note(&line));
        }
        let is_there =
            self.download(remote, file, progress).map_err(|fault| self.explain(&fault))?;
        if !is_there && entry == Entry::Damaged {
            return Err(Error::failure(format!(
                "{} does not have {name}/{file}",
                self.hub.endpoint
            )));
        }
        Ok(is_there)
    }

    fn download(&self, remote: &Remote, file: &str, progress: Progress) -> Result<bool, Fault> {
        let (cache, commit, subject) = (&self.cache, &self.commit, format!("{}/{file}", self.name));
        let retries = || Retries::new(&self.hub, &subject, Patience::FULL);
        let blob = match retries().run(progress, || self.describe(remote, file))? {
            Description::Found(blob) => blob,
            Description::Absent => {
                cache.note_absence(commit, file);
                return Ok(false);
            }
            Description::NotFound => return Ok(false),
        };
        let _lock = cache.lock(&blob, || {
            progress(Download::Note(&format!("Waiting for another process to fetch {subject}.")));
        });
        let mut downloads = 0;
        while !cache.holds(file, &blob) {
            let mut partial = cache.partial(&blob, downloads == 0)?;
            let result = remote.download(commit, file, &blob, partial.file(), retries(), progress);
            downloads += 1;
            match result.and_then(|()| Ok(partial.finish(file)?)) {
                Ok(true) => break,
                // Without working locks, a process that finishes first removes the others' files.
                Err(_) if cache.holds(file, &blob) => break,
                Err(fault) => return Err(fault),
                Ok(false) => {
                    let cause = format!("{file} arrived with a wrong {}", blob.hash_name());
                    if downloads == DOWNLOADS {
                        return Err(Fault::passing(format!("{cause}, {DOWNLOADS} times")));
                    }
                    progress(Download::Note(&format!("{}: {cause}; trying again.", self.name)));
                }
            }
        }
        cache.link(commit, file, &blob)?;
        Ok(true)
    }

    /// A 404 without the hub's error code may come from a mirror, or be a proxy's transient fault.
    /// The file listing then decides whether the file exists, or without a listing a second
    /// request.
    fn describe(&self, remote: &Remote, file: &str) -> Result<Description, Fault> {
        let description = remote.describe(&self.commit, file)?;
        if !matches!(description, Description::NotFound) {
            return Ok(description);
        }
        let passing =
            || Fault::passing(format!("the server lists {file}, and answered with status 404"));
        match self.listing.get_or_init(|| remote.list(&self.commit, "").ok().flatten()) {
            Some(files) if files.iter().any(|listed| listed == file) => Err(passing()),
            Some(_) if !file.contains('/') => Ok(description),
            _ => remote.describe(&self.commit, file),
        }
    }

    fn explain(&self, fault: &Fault) -> Error {
        fault.explain(&self.hub, &self.name, &self.revision)
    }

    /// The error for a file that the cache cannot provide, when the hub cannot be asked.
    fn explain_need(&self, need: &str, fault: &Fault) -> Error {
        match self.explain(fault) {
            Error::Input(cause) => Error::input(format!("{need}, and {cause}")),
            cause => Error::failure(format!("{need}, and {cause}")),
        }
    }
}
