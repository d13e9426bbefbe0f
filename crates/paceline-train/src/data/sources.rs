//! From the sources that a run file names to the files of each, and what they hold.

use std::path::{Path, PathBuf};

use super::files::{self, Kind};
use super::{Format, Progress, Rules, Settings, Sources};
use crate::{Error, Result};

/// A source whose files are found, and not yet opened.
pub(super) struct Planned {
    pub name: String,
    pub share: f64,
    pub files: Vec<(PathBuf, Kind)>,
}

/// The files of each of `sources`, which is the value of the run file's `key`.
pub(super) fn plan(
    key: &str,
    sources: &Sources,
    settings: &Settings,
    rules: Rules,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<Planned>> {
    let refuse = |cause: &str| Error::input(format!("{key}: {cause}"));
    let shares = sources.shares().map_err(|cause| refuse(&cause))?;
    let plan_one = |(paths, share): (&[String], f64)| {
        let files = resolve(paths, settings.format, rules, progress);
        let files = files.map_err(|cause| refuse(&cause.to_string()))?;
        Ok(Planned { name: paths.join(", "), share, files })
    };
    shares.into_iter().map(plan_one).collect()
}

/// The files that `patterns` name, each with what it holds.
pub(super) fn resolve<P: AsRef<Path>>(
    patterns: &[P],
    format: Format,
    _rules: Rules,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<(PathBuf, Kind)>> {
    let with_kind = |path: PathBuf| Kind::of(&path, format).map(|kind| (path, kind));
    files::find(patterns, progress)?.into_iter().map(with_kind).collect()
}
