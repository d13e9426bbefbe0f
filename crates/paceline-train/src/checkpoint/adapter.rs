//! What ties a PEFT adapter to its base model: Paceline's record, or else the base's name.

use std::path::Path;

use paceline::Group;
use paceline_files::json::read_object;
use serde::{Deserialize, Serialize};

use super::base::{Base, BaseWeights, Source, difference};
use crate::hf::{Adapter, Json, ModelConfig, RECORD_FILE, Weights};
use crate::{Error, Note, Result};

/// The content of an adapter's [`RECORD_FILE`].
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    /// The `config.json` that the adapter was trained with.
    pub config: Json,
    pub base: Base,
}

impl Record {
    /// That of `adapter`, if Paceline wrote it.
    pub fn of(adapter: &Adapter) -> Result<Option<Self>> {
        let path = adapter.folder().join(RECORD_FILE);
        if !path.exists() {
            return Ok(None);
        }
        let parse = |json: Json| {
            serde_json::from_value(json.into()).map_err(|it| Error::reading(&path, it))
        };
        let advice = "Without this file the adapter is used as one that PEFT saved.";
        read_object(&path).and_then(parse).map(Some).map_err(|error| error.followed_by(advice))
    }
}

/// Refuses an `adapter` that was trained on another model than `weights`, which come from `source`.
/// Where that cannot be told, a name that differs gets a warning. All ranks of `world` call this.
pub(crate) fn check_base(
    adapter: &Adapter,
    config: &ModelConfig,
    (source, weights): (&Source, &BaseWeights),
    world: &Group,
    note: Note<'_>,
) -> Result<()> {
    let folder = adapter.folder();
    let refusal = |own: &dyn std::fmt::Display, how: &str, way_out: &str| {
        Err(Error::input(format!(
            "{}: the adapter is for another model: it was trained on {own}, and not on \
             {source}{how}. Use that model, or to apply the adapter all the same, {way_out}",
            folder.display()
        )))
    };
    let compare = |own: &dyn std::fmt::Display, recorded, way_out| match difference(
        &recorded,
        &weights.fingerprint(config, world)?,
    ) {
        Some(how) => refusal(own, &format!(" as it is now ({how})"), way_out),
        None => Ok(()),
    };
    const RENAME: &str = "change base_model_name_or_path in its adapter_config.json";
    if let Some(Record { base, .. }) = Record::of(adapter)? {
        let way_out = format!("remove its {RECORD_FILE} and {RENAME}");
        return compare(&base.source, base.fingerprint, &way_out);
    }
    let Some(name) = adapter.base().name else { return Ok(()) };
    let given = source.name().name.unwrap_or_default();
    let canonical = |path| Path::new(path).canonicalize().ok();
    if canonical(name).is_some() && canonical(name) == canonical(given) {
        return Ok(());
    }
    if let Ok(named) = Weights::open(Path::new(name), config) {
        return compare(&name, BaseWeights::Files(named).fingerprint(config, world)?, RENAME);
    }
    // A copy of a model usually keeps the last part of its name.
    let last = |path| Path::new(path).file_name().map(|it| it.to_ascii_lowercase());
    match (Source::named(name, None), source) {
        _ if last(name) == last(given) => {}
        (Source::Hub { .. }, Source::Hub { .. }) if name.contains('/') => {
            return refusal(&name, "", RENAME);
        }
        _ => note(&format!(
            "warning: the adapter in {} was trained on {name}. It fits only if {source} has the \
             same weights.",
            folder.display()
        )),
    }
    Ok(())
}
