//! `run.start_from`: a new run that carries on from another run's checkpoint.

use std::path::{Path, PathBuf};

use paceline::Group;

use super::identity::Parent;
use super::manifest::{self, Manifest};
use super::{Checkpoint, Reader, Rejected, Search, Store, search};
use crate::run_file::Run;
use crate::{Error, Note, Result};

impl Parent {
    /// Whether `name` stands for it. It may be gone, or have moved.
    fn is_named(&self, name: &Path) -> bool {
        self.name.components().eq(name.components())
            || Manifest::read(name).is_ok_and(|(_, checksum)| checksum == self.checksum)
    }
}

/// What a run carries on from.
pub(crate) struct Origin {
    pub search: Search,
    /// Where it has branched off, now or earlier.
    pub parent: Option<Parent>,
    /// Whether the checkpoint is that parent, since the run has none of its own.
    pub branches: bool,
}

impl Origin {
    /// The run's newest checkpoint, or else that of `run.start_from`. All ranks call this.
    pub fn find(
        run: &Run,
        world: &Group,
        (reader, rejected): (Reader, &mut Rejected),
        note: Note<'_>,
    ) -> Result<Self> {
        let own = search(&Store::of(&run.run.dir), world, (reader, rejected), note)?;
        let parent = own.checkpoint.as_ref().and_then(|it| it.identity().parent.clone());
        let Some(name) = &run.run.start_from else {
            return Ok(Self { search: own, parent, branches: false });
        };
        if own.checkpoint.is_none() {
            let checkpoint = open(name, world, reader, note).map_err(|error| match error {
                Error::Input(cause) => run.error_at("run.start_from", cause),
                failure => failure,
            })?;
            let parent = Parent {
                name: name.clone(),
                step: checkpoint.step(),
                checksum: checkpoint.checksum,
            };
            let search = Search { checkpoint: Some(checkpoint), damaged: Vec::new() };
            return Ok(Self { search, parent: Some(parent), branches: true });
        }
        if parent.as_ref().is_some_and(|it| it.is_named(name)) {
            return Ok(Self { search: own, parent, branches: false });
        }
        let cause = format!(
            "{} holds a run that did not start there. A branch or a rewind is a new run, so choose \
             another run.dir; or remove the key, to resume that run",
            run.run.dir.display()
        );
        Err(run.error_at("run.start_from", cause))
    }
}

/// The checkpoint `name`, or the newest of the run of that name.
fn open(name: &Path, world: &Group, reader: Reader, note: Note<'_>) -> Result<Checkpoint> {
    if name.join(manifest::FILE).exists() {
        return Ok(Checkpoint::open_together(name, world, reader)??);
    }
    let newest = search(&Store::of(name), world, (reader, &mut Rejected::default()), note)?;
    newest.checkpoint.ok_or_else(|| {
        let beside = name.parent().and_then(Path::parent).map(|run_dir| Store::of(run_dir).steps());
        let advice = match beside.and_then(Result::ok).filter(|steps| !steps.is_empty()) {
            Some(steps) => format!("its run has those of the steps {steps:?}"),
            None => "name a folder such as runs/a/checkpoints/step-00000500".to_owned(),
        };
        Error::reading(name, format!("there is no such checkpoint; {advice}"))
    })
}

impl Checkpoint {
    /// Verifies the tensors of a parent, for which no other checkpoint can stand in.
    pub(crate) fn expect_sound(&self, world: &Group) -> Result<()> {
        Ok(self.verify(world)??)
    }

    /// The folder of the run that saved it, if it still lies there.
    pub(crate) fn run_dir(&self) -> Option<PathBuf> {
        let folder = self.folder().canonicalize().ok()?;
        let run_dir = folder.parent()?.parent()?;
        (Store::of(run_dir).folder(self.step()) == folder).then(|| run_dir.to_owned())
    }
}
