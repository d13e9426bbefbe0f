//! `manifest.json`: the counters, what the run was, and the checksums of all files and of itself.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::identity::Identity;
use crate::data::Position;
pub(super) use crate::run_file::MANIFEST_FILE as FILE;
use crate::{Error, Result};

pub(super) const VERSION: u64 = 2;

/// Why a checkpoint cannot be used. The text names the file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Fault {
    /// An older one may do instead.
    Damaged(String),
    /// A later release wrote it, or this user may not read it. Resuming from an older checkpoint
    /// instead would lose its steps.
    Refused(String),
    /// The disk or the system has failed, which says nothing about the checkpoint.
    Unreadable(String),
}

impl Fault {
    pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self::Damaged(format!("{}: {cause}", path.display()))
    }

    /// Classifies an error from reading the file at `path`.
    pub fn reading(path: &Path, cause: &io::Error) -> Self {
        use io::ErrorKind::*;
        let message = format!("cannot read {}: {cause}", path.display());
        match cause.kind() {
            InvalidData | UnexpectedEof | IsADirectory | NotADirectory => {
                Self::damaged(path, cause)
            }
            NotFound if is_unlisted(path) => Self::damaged(path, cause),
            PermissionDenied => Self::Refused(message),
            _ => Self::Unreadable(message),
        }
    }
}

/// Whether `path` is missing from its folder's listing too. "Not found" alone proves nothing: a
/// network file system may lag behind another machine, and a link may lead to an unmounted disk.
fn is_unlisted(path: &Path) -> bool {
    let Some(folder) = path.parent().filter(|it| !it.as_os_str().is_empty()) else { return true };
    let name = |entry: io::Result<fs::DirEntry>| entry.map(|it| it.file_name());
    match fs::read_dir(folder).and_then(|it| it.map(name).collect::<io::Result<Vec<_>>>()) {
        Ok(names) => !names.iter().any(|name| Some(name.as_os_str()) == path.file_name()),
        Err(cause) => cause.kind() == io::ErrorKind::NotFound && is_unlisted(folder),
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Damaged(message) | Fault::Refused(message) => Self::Input(message),
            Fault::Unreadable(message) => Self::Failure(format!(
                "{message}; the checkpoint is left as it is, so try again once it can be read"
            )),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    /// The steps taken, skipped ones included.
    pub step: u64,
    /// The number of optimizer updates, without skipped steps. Adam's bias correction uses it.
    pub updates: u64,
    #[serde(default, skip_serializing_if = "Skips::is_none")]
    pub skips: Skips,
    pub loss_scale: Option<LossScale>,
    #[serde(flatten)]
    pub state: StateNames,
    /// Where the next step's samples start.
    pub position: Position,
    pub run: Identity,
    /// Every other file of the checkpoint, by its path from the folder.
    pub files: BTreeMap<String, Seal>,
}

/// Which of the optimizer's state is stored beside the weights.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct StateNames {
    /// Whether it is [`MOMENTS`]. Release 0.1.0 reads and writes only this key.
    has_moments: bool,
    state: Option<Vec<String>>,
}

const MOMENTS: [&str; 2] = ["first_moment", "second_moment"];

impl StateNames {
    pub fn new(names: &[&str]) -> Self {
        Self {
            has_moments: names == MOMENTS,
            state: Some(names.iter().map(|&name| name.to_owned()).collect()),
        }
    }

    pub fn list(&self) -> Vec<&str> {
        match &self.state {
            Some(names) => names.iter().map(String::as_str).collect(),
            None if self.has_moments => MOMENTS.into(),
            None => Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct LossScale {
    pub scale: f32,
    pub steady_steps: u32,
}

/// The steps that were skipped since the weights last changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Skips {
    pub steps: u64,
    /// Those that count towards `train.most_skipped`: all but the overflows of f16's loss scale
    /// while it can still come down.
    pub not_finite: u64,
}

impl Skips {
    /// The counts after a further step.
    pub fn after(self, is_skipped: bool, is_finite: bool) -> Self {
        match is_finite && !is_skipped {
            true => Self::default(),
            false => {
                Self { steps: self.steps + 1, not_finite: self.not_finite + u64::from(!is_finite) }
            }
        }
    }

    fn is_none(&self) -> bool {
        self.steps == 0
    }
}

/// What a file must hold.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Seal {
    pub bytes: u64,
    pub crc32: u32,
}

impl Seal {
    pub fn of(bytes: &[u8]) -> Self {
        Self { bytes: bytes.len() as u64, crc32: crc32fast::hash(bytes) }
    }
}

/// Whether `name` is a path down from a checkpoint's folder, such as `a.json` or `a/b.jinja`.
pub(super) fn stays_inside(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains('\0'))
}

/// The names inside `folder` that its manifest lists. One that is missing or torn lists none.
pub(super) fn listed_files(folder: &Path) -> io::Result<Vec<String>> {
    let bytes = match fs::read(folder.join(FILE)) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        bytes => bytes?,
    };
    let json: Value = serde_json::from_slice(&bytes).unwrap_or_default();
    let names = json["files"].as_object().into_iter().flat_map(|files| files.keys());
    Ok(names.filter(|name| stays_inside(name)).cloned().collect())
}

/// What follows `body`: a last key, which holds the checksum of all that comes before it.
fn ending(body: &[u8]) -> String {
    format!("  \"crc32\": {}\n}}\n", crc32fast::hash(body))
}

impl Manifest {
    pub fn text(&self) -> String {
        let mut json = json!({ "version": VERSION, "written_by": env!("CARGO_PKG_VERSION") });
        if let (Some(all), Value::Object(own)) = (json.as_object_mut(), json!(self)) {
            all.extend(own);
        }
        let body = format!("{json:#}");
        let body = format!("{},\n", body.strip_suffix("\n}").unwrap_or(&body));
        format!("{body}{}", ending(body.as_bytes()))
    }

    /// The manifest in `folder`, and its checksum, which stands for the whole checkpoint.
    pub fn read(folder: &Path) -> Result<(Self, u64), Fault> {
        let path = &folder.join(FILE);
        let bytes = fs::read(path).map_err(|cause| Fault::reading(path, &cause))?;
        let json: Value =
            serde_json::from_slice(&bytes).map_err(|cause| Fault::damaged(path, cause))?;
        // The version is checked first, since a later one may use another checksum.
        if let Some(version) = json["version"].as_u64().filter(|&version| version > VERSION) {
            return Err(Fault::Refused(format!(
                "{}: the checkpoint's format is version {version}, from Paceline {}, and this \
                 release reads up to version {VERSION}; use a newer release",
                path.display(),
                json["written_by"].as_str().unwrap_or("of an unknown release"),
            )));
        }
        let body_len = bytes.rsplitn(4, |&byte| byte == b'\n').nth(3).map_or(0, |it| it.len() + 1);
        let (body, rest) = bytes.split_at(body_len);
        let Some(checksum) = json["crc32"].as_u64().filter(|_| rest == ending(body).as_bytes())
        else {
            return Err(Fault::damaged(path, "its checksum does not match"));
        };
        Ok((Self::deserialize(&json).map_err(|cause| Fault::damaged(path, cause))?, checksum))
    }
}
