//! `manifest.json`: the counters, what the run was, and the checksums of all files and of itself.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::changes::Identity;
use crate::data::Position;
use crate::{Error, Result};

pub(super) const FILE: &str = "manifest.json";
pub(super) const VERSION: u64 = 1;

/// Why a checkpoint cannot be used. The text names the file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Fault {
    /// An older one may do instead.
    Damaged(String),
    /// A later release wrote it, and to pass it over would throw its steps away.
    Newer(String),
}

impl Fault {
    pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self::Damaged(format!("{}: {cause}", path.display()))
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let (Fault::Damaged(message) | Fault::Newer(message)) = fault;
        Self::Input(message)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    /// The steps taken, skipped ones included.
    pub step: u64,
    /// The steps that changed the weights, for AdamW's bias correction.
    pub updates: u64,
    pub loss_scale: Option<LossScale>,
    /// Whether AdamW's moments are stored beside the weights.
    pub has_moments: bool,
    /// Where the next step's samples start.
    pub position: Position,
    pub run: Identity,
    /// Every other file of the checkpoint, by its path from the folder.
    pub files: BTreeMap<String, Seal>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct LossScale {
    pub scale: f32,
    pub steady_steps: u32,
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
        let bytes = fs::read(path).map_err(|cause| Fault::damaged(path, cause))?;
        let json: Value =
            serde_json::from_slice(&bytes).map_err(|cause| Fault::damaged(path, cause))?;
        // This goes first, since a later version may be sealed in another way.
        if let Some(version) = json["version"].as_u64().filter(|&version| version > VERSION) {
            return Err(Fault::Newer(format!(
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
