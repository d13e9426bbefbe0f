//! `paceline eval`: scores a model on the validation data, outside a run.

use std::path::PathBuf;

use paceline::{Device, Mesh};

use paceline::nn::Storage;

use super::basis::Basis;
use super::reference::Wanted;
use super::setup::{Inputs, Setup};
use super::validation::{Evaluation, validate};
use super::{Event, Report, Runner};
use crate::checkpoint::{Checkpoint, Origin, Reader, Rejected, SavedModel, Search};
use crate::data::{Corpus, Holds, Position};
use crate::pairs::Reference;
use crate::plan::Task;
use crate::run_file::Run;
use crate::{Error, Result};

/// The weights that an evaluation has scored.
#[derive(Clone, Debug)]
pub enum Scored {
    /// A checkpoint.
    Checkpoint {
        /// Where it is.
        folder: PathBuf,
        /// The step that it was saved after.
        step: u64,
    },
    /// A model or an adapter, by its name.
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
            Self::Base(name) => {
                let adapter = run.lora.iter().flat_map(|lora| &lora.from);
                let adapter: String = adapter.map(|it| format!(" with the adapter {it}")).collect();
                format!("Evaluating {name}{adapter}, since {absent}.")
            }
            Self::New => {
                format!("warning: {absent}, so this scores new, random weights; check run.dir")
            }
        }
    }
}

/// Scores a model on the run's validation data and layout: the one that is named, or else the
/// run's newest checkpoint, or else the model that the run starts from.
pub struct Evaluator<'a> {
    setup: Setup<'a>,
    named: Option<Named<'a>>,
}

/// A model that is scored in the place of the run's.
struct Named<'a> {
    name: &'a str,
    saved: SavedModel,
    basis: Basis,
}

impl<'a> Evaluator<'a> {
    /// `model` is anything that [`SavedModel::open`] takes. Give a `report` that is silent in every
    /// process but the first rank's.
    pub fn new(run: &'a Run, model: Option<&'a str>, report: Report<'a>) -> Result<Self> {
        if !run.data.has_validation() {
            let cause = "there is nothing to evaluate on; name the held-out data";
            return Err(run.error_at("data.validation", cause));
        }
        let Some(name) = model else {
            return Ok(Self { setup: Setup::new(run, Task::Evaluate, report)?, named: None });
        };
        let saved = SavedModel::open(name, &mut |download| report(Event::Download(download)))?;
        let named = Named { name, basis: Basis::of_saved(run, &saved, report)?, saved };
        Ok(Self { setup: Setup::unchecked(run, Task::Evaluate, report), named: Some(named) })
    }

    /// Does the part of one rank of `mesh`. All ranks get the same result.
    pub fn on_rank(&self, device: &Device, mesh: &Mesh) -> Result<(Scored, Evaluation)> {
        match &self.named {
            Some(named) => self.score_named(named, device, mesh),
            None => self.score_run(device, mesh),
        }
    }

    fn score_run(&self, device: &Device, mesh: &Mesh) -> Result<(Scored, Evaluation)> {
        let (setup, run, report) = (&self.setup, self.setup.run, self.setup.report_of(mesh));
        let note = &|line: &str| report(Event::Note(line));
        let Origin { search: Search { checkpoint, .. }, branches, .. } =
            Origin::find(run, mesh.world(), (Reader::Outsider, &mut Rejected::default()), note)?;
        let Inputs { basis, corpus, room, .. } = setup.open(checkpoint.as_ref(), device, mesh)?;
        let run = &run.with_room(room);
        let scored = Scored::of(run, checkpoint.as_ref());
        note(&scored.announcement(run));
        let wanted = || Wanted::new(run, &corpus, Position::default(), 0..0);
        let reference = setup.reference(
            wanted,
            (&basis, room),
            checkpoint.is_some() && !branches,
            device,
            mesh,
        )?;
        let runner = Runner::with_storage(Storage::Frozen, run, &basis.structure, device, mesh)?;
        setup.load(checkpoint.as_ref(), &basis.config, &runner.model, mesh)?;
        if let Some(checkpoint) = &checkpoint {
            runner.model.load_some(checkpoint, &|tensor| tensor.trained)?;
        }
        Ok((scored, score(&Runner { reference, ..runner }, &corpus)?))
    }

    fn score_named(
        &self,
        Named { name, saved, basis }: &Named<'_>,
        device: &Device,
        mesh: &Mesh,
    ) -> Result<(Scored, Evaluation)> {
        let (setup, run, report) = (&self.setup, self.setup.run, self.setup.report_of(mesh));
        let (corpus, room) = setup.open_for(basis, device, mesh)?;
        let run = &run.with_room(room);
        let (scored, shown) = match saved.checkpoint() {
            Some(checkpoint) => {
                (Scored::of(run, Some(checkpoint)), checkpoint.folder().display().to_string())
            }
            None => (Scored::Base(name.to_string()), name.to_string()),
        };
        report(Event::Note(&format!("Evaluating {shown}.")));
        let weights = saved.weights(&mut |download| report(Event::Download(download)))?;
        let mut reference = Reference::new();
        if run.holds() == Holds::Pairs {
            let wanted = || Wanted::new(run, &corpus, Position::default(), 0..0);
            reference = setup.reference(
                wanted,
                (&Basis::new(run, None, report)?, room),
                false,
                device,
                mesh,
            )?;
        }
        let runner = Runner::with_storage(Storage::Frozen, run, &basis.structure, device, mesh)?;
        runner.model.load(&weights)?;
        Ok((scored, score(&Runner { reference, ..runner }, &corpus)?))
    }
}

fn score(runner: &Runner<'_>, corpus: &Corpus) -> Result<Evaluation> {
    let evaluation = validate(runner, corpus, &mut |batch| batch.map(Some))?;
    evaluation.ok_or_else(|| Error::failure("the evaluation was cut short"))
}
