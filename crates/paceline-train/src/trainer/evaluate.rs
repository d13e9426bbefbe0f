//! `paceline eval`: scores a model on the validation data, outside a run.

use std::path::PathBuf;

use paceline::{Device, Mesh};

use paceline::nn::Storage;

use super::memory::Task;
use super::reference::Wanted;
use super::setup::{Inputs, Setup};
use super::validation::{Evaluation, validate};
use super::{Event, Report, Runner};
use crate::checkpoint::{self, Checkpoint, Store};
use crate::data::Position;
use crate::run_file::Run;
use crate::{Error, Result};

/// The weights that an evaluation has scored.
#[derive(Clone, Debug)]
pub enum Scored {
    /// The run's newest checkpoint.
    Checkpoint {
        /// Where it is.
        folder: PathBuf,
        /// The step that it was saved after.
        step: u64,
    },
    /// The model that `model.from` names.
    Base(String),
    /// Random ones.
    New,
}

impl Scored {
    fn of(run: &Run, checkpoint: Option<&Checkpoint>) -> Self {
        match (checkpoint, &run.model.from) {
            (Some(it), _) => Self::Checkpoint { folder: it.folder().to_owned(), step: it.step() },
            (None, Some(name)) if !run.model.fresh => Self::Base(name.clone()),
            (None, _) => Self::New,
        }
    }

    fn announcement(&self, run: &Run) -> String {
        let absent = format!("{} holds no checkpoint", run.run.dir.display());
        match self {
            Self::Checkpoint { folder, .. } => format!("Evaluating {}.", folder.display()),
            Self::Base(name) => format!("Evaluating {name}, since {absent}."),
            Self::New => {
                format!("warning: {absent}, so this scores new, random weights; check run.dir")
            }
        }
    }
}

/// Scores the run's newest checkpoint, or else the model that it starts from, on the run's layout.
pub struct Evaluator<'a>(Setup<'a>);

impl<'a> Evaluator<'a> {
    /// Give a `report` that is silent in every process but the first rank's.
    pub fn new(run: &'a Run, report: Report<'a>) -> Result<Self> {
        if !run.data.has_validation() {
            let cause = "there is nothing to evaluate on; name the held-out data";
            return Err(run.error_at("data.validation", cause));
        }
        Setup::new(run, Task::Evaluate, report).map(Self)
    }

    /// Does the part of one rank of `mesh`. All ranks get the same result.
    pub fn on_rank(&self, device: &Device, mesh: &Mesh) -> Result<(Scored, Evaluation)> {
        let (setup, run, report) = (&self.0, self.0.run, self.0.report_of(mesh));
        let note = &|line: &str| report(Event::Note(line));
        let checkpoint =
            checkpoint::newest(&Store::of(&run.run.dir), mesh.world(), note)?.checkpoint;
        let Inputs { basis, corpus, .. } = setup.open(checkpoint.as_ref(), device, mesh)?;
        let scored = Scored::of(run, checkpoint.as_ref());
        note(&scored.announcement(run));
        let wanted = || Wanted::new(run, &corpus, Position::default(), 0);
        let reference = setup.reference(wanted, &basis, checkpoint.is_some(), device, mesh)?;
        let runner = Runner::with_storage(Storage::Frozen, run, &basis.structure, device, mesh)?;
        let runner = Runner { reference, ..runner };
        setup.load(checkpoint.as_ref(), &basis.config, &runner.model, mesh)?;
        let evaluation = validate(&runner, &corpus, &mut |batch| batch.map(Some))?;
        Ok((scored, evaluation.ok_or_else(|| Error::failure("the evaluation was cut short"))?))
    }
}
