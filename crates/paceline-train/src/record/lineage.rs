//! The metrics of the run that a branch comes from. The branch keeps a copy, so it outlives them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use super::metrics::{self, Line};
use crate::{Error, Result};

const FILE: &str = "parent-metrics.jsonl";

/// Each valid line of the file at `path`, with its text.
fn lines(path: &Path) -> impl Iterator<Item = (Line, String)> + use<> {
    let texts = File::open(path)
        .into_iter()
        .flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    texts.filter_map(|text| Some((serde_json::from_str(&text).ok()?, text)))
}

/// Copies all that the parent has recorded, after what its own parent had before that.
pub(super) fn inherit(run_dir: &Path, parent_dir: &Path) -> Result<()> {
    let mut own = lines(&parent_dir.join(metrics::FILE)).peekable();
    let first = own.peek().map_or(u64::MAX, |(line, _)| line.step());
    let earlier = lines(&parent_dir.join(FILE)).filter(|(line, _)| line.step() < first);
    let (path, text) = (run_dir.join(FILE), earlier.chain(own).map(|(_, text)| text + "\n"));
    fs::write(&path, text.collect::<String>()).map_err(|cause| Error::writing(&path, cause))
}

/// The lines of that copy.
pub(super) fn inherited(run_dir: &Path) -> impl Iterator<Item = Line> + use<> {
    lines(&run_dir.join(FILE)).map(|(line, _)| line)
}
