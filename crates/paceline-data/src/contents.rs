//! Sorts a source's files into those of documents and those of examples, by their first rows.

use std::path::PathBuf;

use paceline_files::{Error, Result};

use super::kinds::Kind;
use super::sources::{Planned, plan};
use super::tokenize::Input;
use super::{Holds, Progress, Rows, Rules, Settings, Sources, examples};

/// A source's files, by what they hold.
pub(super) struct Contents {
    pub name: String,
    pub share: f64,
    /// Text, rows of text, and token files.
    pub documents: Vec<(PathBuf, Kind)>,
    /// Rows of examples.
    pub examples: Vec<Input>,
    /// Rows of pairs.
    pub pairs: Vec<Input>,
}

impl Contents {
    pub fn has_only_documents(&self) -> bool {
        self.examples.is_empty() && self.pairs.is_empty()
    }

    /// A warning, if the first documents could be examples too. Data sets of examples often carry a
    /// rendered copy of each in a column of text.
    pub fn doubt(&self, settings: &Settings) -> Option<String> {
        let (path, Kind::Documents(layout)) = self.documents.first()? else { return None };
        let as_examples = Settings { rows: Rows::Examples, ..settings.clone() };
        let holds =
            (settings.rows == Rows::Auto).then(|| examples::peek(path, *layout, &as_examples));
        let holds = holds?.ok().filter(|&holds| holds != Holds::Documents)?;
        Some(format!(
            "warning: the rows of {} have the keys of {}s, but also {:?}, so they are documents and \
             every token is a target. Set data.rows to \"examples\" to train on the answers alone, \
             or to \"documents\" if this is meant",
            path.display(),
            holds.noun(),
            settings.field
        ))
    }
}

/// The files of each of `sources`, which is the value of the run file's `key`.
pub(super) fn find(
    key: &str,
    sources: &Sources,
    settings: &Settings,
    rules: Rules,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<Contents>> {
    let planned = plan(key, sources, settings, rules, progress)?;
    planned.into_iter().map(|source| sort(source, settings, rules, progress)).collect()
}

fn sort(
    Planned { name, share, files }: Planned,
    settings: &Settings,
    rules: Rules,
    progress: &mut dyn FnMut(Progress),
) -> Result<Contents> {
    let (mut documents, mut examples, mut pairs) = (Vec::new(), Vec::new(), Vec::new());
    let size = |path: &PathBuf| path.metadata().ok().filter(|it| it.is_file()).map(|it| it.len());
    for (path, kind) in files {
        match kind {
            // To look into a pipe would use it up.
            Kind::Documents(layout) if rules != Rules::First && size(&path) > Some(0) => {
                match examples::peek(&path, layout, settings)? {
                    Holds::Documents => documents.push((path, kind)),
                    Holds::Examples => examples.push(Input { path, layout }),
                    Holds::Pairs => pairs.push(Input { path, layout }),
                }
            }
            _ => documents.push((path, kind)),
        }
    }
    let has_examples = !examples.is_empty() || !pairs.is_empty();
    if has_examples && documents.iter().all(|(path, _)| size(path) == Some(0)) {
        for (path, _) in documents.drain(..) {
            progress(Progress::Note(&format!("warning: {} is empty", path.display())));
        }
    }
    Ok(Contents { name, share, documents, examples, pairs })
}

/// What `sources` hold together. Pairs go with nothing else, since their loss is another.
pub(super) fn together(sources: &[&Contents]) -> Result<Holds> {
    let example = sources.iter().find_map(|it| Some((&it.examples.first()?.path, "examples")));
    let document = sources.iter().find_map(|it| Some((&it.documents.first()?.0, "documents")));
    match (sources.iter().find_map(|it| it.pairs.first()), example.or(document)) {
        (Some(pairs), Some((other, kind))) => Err(Error::input(format!(
            "{} holds preference pairs, and {} holds {kind}. A DPO run trains and validates on \
             pairs alone, so give the others a run of their own",
            pairs.path.display(),
            other.display()
        ))),
        (Some(_), None) => Ok(Holds::Pairs),
        (None, _) if example.is_some() => Ok(Holds::Examples),
        (None, _) => Ok(Holds::Documents),
    }
}

/// What the training and validation files hold, by their first rows alone. It is unknown if none
/// can be read, or if they do not go together.
pub fn holds(settings: &Settings, rules: Rules) -> Option<Holds> {
    let keys = [("data.train", &settings.train), ("data.validation", &settings.validation)];
    let found = keys.map(|(key, sources)| find(key, sources, settings, rules, &mut |_| {}));
    let sources: Vec<_> = found.iter().flatten().flatten().collect();
    together(&sources).ok().filter(|_| !sources.is_empty())
}
