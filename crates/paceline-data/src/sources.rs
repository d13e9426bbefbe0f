//! From the sources that a run file names to the files of each, and what they hold.

use std::path::{Path, PathBuf};

use paceline_files::{Error, Result};

use super::files;
use super::kinds::{self, Kind};
use super::strays::{self, Purpose};
use super::{Format, Progress, Rules, Settings, Sources, documents};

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
    let purpose = if key == "data.validation" { Purpose::Validation } else { Purpose::Training };
    let plan_one = |(paths, share): (&[String], f64)| {
        let files = resolve_for(purpose, paths, settings.format, rules, progress);
        let files = files.map_err(|cause| refuse(&cause.to_string()))?;
        Ok(Planned { name: paths.join(", "), share, files })
    };
    shares.into_iter().map(plan_one).collect()
}

/// The files that `patterns` name, in their order, each with what it holds.
pub(super) fn resolve<P: AsRef<Path>>(
    patterns: &[P],
    format: Format,
    rules: Rules,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<(PathBuf, Kind)>> {
    resolve_for(Purpose::Unknown, patterns, format, rules, progress)
}

fn resolve_for<P: AsRef<Path>>(
    purpose: Purpose,
    patterns: &[P],
    format: Format,
    rules: Rules,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<(PathBuf, Kind)>> {
    let mut found = Vec::new();
    for pattern in patterns.iter().map(AsRef::as_ref) {
        let paths = files::find(pattern, rules, progress)?;
        for warning in strays::warnings(pattern, &paths, purpose) {
            progress(Progress::Note(&warning));
        }
        for path in paths {
            let kind = Kind::of(&path, format, rules)?;
            found.push((path, kind));
        }
    }
    Ok(kinds::without_companions(found))
}

/// Refuses a `field` that was chosen with `key` and that none of `files` can have. The user then
/// takes some file for rows that would be read as something else.
pub(super) fn check_field<'a>(
    key: &str,
    field: &str,
    files: impl IntoIterator<Item = &'a (PathBuf, Kind)>,
) -> Result<()> {
    let mut files = files.into_iter().peekable();
    let Some(&(first, kind)) = files.peek().filter(|_| field != "text") else { return Ok(()) };
    let has_rows = |(path, kind): &(PathBuf, Kind)| match *kind {
        Kind::Documents(layout) => documents::may_hold_rows(path, layout, field),
        Kind::Tokens => false,
    };
    if files.any(has_rows) {
        return Ok(());
    }
    let read_as = if *kind == Kind::Tokens { "tokens" } else { "plain text" };
    Err(Error::input(format!(
        "{key} is {field:?}, but no file is read as rows: {} is read as {read_as}. Leave {key} \
         out, or if the files hold rows, set data.format or --format to \"jsonl\" or \"csv\"",
        first.display()
    )))
}
