//! A training run, from its first step to its model folder.

use std::time::Instant;

use paceline::{Device, Mesh};

use super::basis::Basis;
use super::rank::{Rank, Start};
use super::reference::Wanted;
use super::setup::{Inputs, Setup};
use super::{Ending, Event, Options, Outcome, Report, Runner, Trainer, summary};
use crate::Result;
use crate::checkpoint::{
    CARRIED_FILE, Checkpoint, Contents, Identity, Origin, Reader, Rejected, RunDir, Search,
};
use crate::data::{Position, Tokenizer};
use crate::model::Arithmetic;
use crate::plan::Task;
use crate::ranks::on_any_rank;
use crate::run_file::Run;

/// A run that starts or resumes, as far as the ranks of one process share it. Whoever starts the
/// ranks calls [`Self::on_rank`] on each, while one process holds the [`RunDir`].
pub struct Training<'a> {
    run: &'a Run,
    options: &'a Options,
    report: Report<'a>,
    setup: Setup<'a>,
    /// When `run.time_limit` began to count.
    began: Instant,
}

impl<'a> Training<'a> {
    /// Refuses a new run whose model cannot work. Give a `report` that is silent in every process
    /// but the first rank's.
    pub fn new(run: &'a Run, options: &'a Options, report: Report<'a>) -> Result<Self> {
        let began = Instant::now();
        RunDir::check_adapter(run)?;
        Ok(Self { run, options, report, began, setup: Setup::new(run, Task::Train, report)? })
    }

    /// Writes the model of a run that has finished, given the first rank's `outcome`. No other rank
    /// has to wait for this, and the devices can be free by then.
    pub fn finish(self, mut outcome: Outcome) -> Result<Outcome> {
        if outcome.ending == Ending::Finished && self.run.run.save {
            let note = &|line: &str| (self.report)(Event::Note(line));
            outcome.model = Some(RunDir::write_model(self.run, outcome.step, note)?);
        }
        Ok(outcome)
    }

    /// Takes the run's remaining steps as one rank of `mesh`.
    pub fn on_rank(&self, device: &Device, mesh: &Mesh) -> Result<Outcome> {
        let rejected = &mut Rejected::default();
        loop {
            if let Some(outcome) = self.attempt(rejected, device, mesh)? {
                return Ok(outcome);
            }
            self.setup.forget(mesh.world())?;
        }
    }

    /// The same from the newest checkpoint that is not `rejected`. Its tensors are verified as they
    /// are loaded, and there is no outcome if it joins the others then.
    fn attempt(
        &self,
        rejected: &mut Rejected,
        device: &Device,
        mesh: &Mesh,
    ) -> Result<Option<Outcome>> {
        let Self { run, options, setup, .. } = self;
        let report = setup.report_of(mesh);
        let note = &|line: &str| report(Event::Note(line));
        let Origin { search: Search { checkpoint, damaged }, parent, branches } =
            Origin::find(run, mesh.world(), (Reader::Owner, rejected), note)?;
        let Inputs { basis, corpus, commit, room } =
            setup.open(checkpoint.as_ref(), device, mesh)?;
        let run = &run.with_steps(&corpus)?.with_room(room);
        let Basis { config, structure, tokenizer, rules, .. } = &*basis;
        let contents = Contents {
            config,
            tokenizer: tokenizer.as_ref(),
            corpus: &corpus,
            rules: *rules,
            commit: commit.as_deref(),
        };
        let mut identity = Identity::of(run, contents, device)?;
        identity.parent = parent;
        let mut news = Vec::new();
        if let Some(checkpoint) = &checkpoint {
            news = self.news(run, &identity, checkpoint, branches)?;
            if let Some(outcome) = self.without_work(run, checkpoint, mesh)? {
                return Ok(rejected.accepts(checkpoint, mesh.world())?.then_some(outcome));
            }
        }

        let done = checkpoint.as_ref().map_or(0, Checkpoint::step);
        let skips = checkpoint.as_ref().map(Checkpoint::skips).unwrap_or_default();
        let start = checkpoint.as_ref().map(Checkpoint::position).cloned().unwrap_or_default();
        let wanted = || Wanted::new(run, &corpus, start, done + 1..run.train.steps + 1);
        let reference = || {
            setup.reference(wanted, (&basis, room), checkpoint.is_some() && !branches, device, mesh)
        };
        let reference = device.raw().outside_peak(reference)?;
        let runner = Runner { reference, ..Runner::new(run, structure, device, mesh)? };
        // A fresh start and a resume allocate in the same order, so they have the same `peak_bytes`.
        identity.base = setup.load(checkpoint.as_ref(), config, &runner.model, mesh)?;
        let mut trainer =
            if checkpoint.is_some() { Trainer::blank(runner)? } else { Trainer::new(runner)? };
        let holds_tower = run.run.save && identity.base.is_none() && mesh.world().rank() == 0;
        let carried =
            holds_tower.then(|| setup.carried(checkpoint.as_ref(), config)).transpose()?;
        let mut position = Position::default();
        let parent_dir = checkpoint.as_ref().filter(|_| branches).and_then(Checkpoint::run_dir);
        if let Some(checkpoint) = checkpoint {
            position = checkpoint.restore(&mut trainer)?;
            if branches {
                checkpoint.expect_sound(mesh.world())?;
            } else if !rejected.accepts(&checkpoint, mesh.world())? {
                return Ok(None);
            }
            news.iter().for_each(|line| note(line));
        }
        let summary = summary::lines(run, config, &corpus, &position, done);
        let mut side_files = tokenizer.as_ref().map(Tokenizer::files).unwrap_or_default();
        side_files.extend(carried.flatten().map(|bytes| (CARRIED_FILE.to_owned(), bytes)));
        let rank = Rank::new(Start {
            trainer,
            corpus: &corpus,
            position,
            done,
            skips,
            damaged,
            parent_dir,
            began: self.began,
            identity,
            side_files,
            options,
            report,
            note,
        })?;
        summary.iter().chain(&basis.warnings(run, &corpus)).for_each(|line| note(line));
        report(started(run, device, mesh, done)?);
        rank.run().map(Some)
    }

    /// Checks that the run may follow `checkpoint`, and returns the lines that say so. What `branches`
    /// is meant to differ.
    fn news(
        &self,
        run: &Run,
        identity: &Identity,
        checkpoint: &Checkpoint,
        branches: bool,
    ) -> Result<Vec<String>> {
        let (step, folder) = (checkpoint.step(), checkpoint.folder().display());
        if branches && run.train.steps <= step {
            let cause = format!(
                "{folder} is at step {step}, and a branch counts on from there; raise train.steps or train.epochs"
            );
            return Err(run.error_at("run.start_from", cause));
        }
        let changes = identity.may_follow(checkpoint, self.options.accept_changes || branches)?;
        let [doing, taking] =
            if branches { ["Branching", "Changed"] } else { ["Resuming", "Accepted"] };
        let changes = changes.into_iter().map(|change| format!("{taking}: {change}"));
        let first = format!("{doing} from {folder}.");
        Ok([first].into_iter().chain(changes).chain(identity.rate_jump(checkpoint)).collect())
    }

    /// The outcome, if the run is as far already as it was asked to go.
    fn without_work(
        &self,
        run: &Run,
        checkpoint: &Checkpoint,
        mesh: &Mesh,
    ) -> Result<Option<Outcome>> {
        let step = checkpoint.step();
        if step < run.train.steps {
            let is_past = self.options.stop_after.is_some_and(|last| last <= step);
            return Ok(is_past.then_some(Outcome {
                step,
                skipped: 0,
                ending: Ending::Stopped,
                model: None,
                has_chats: false,
            }));
        }
        // The model is written last of all, so with it the last validation is on record too.
        let model = RunDir::model_of(&run.run.dir, checkpoint);
        let is_finished = on_any_rank(mesh.world(), model.is_some())?;
        Ok(is_finished.then_some(Outcome {
            step,
            skipped: 0,
            ending: Ending::AlreadyFinished,
            model,
            has_chats: false,
        }))
    }
}

fn started(run: &Run, device: &Device, mesh: &Mesh, steps_done: u64) -> Result<Event<'static>> {
    let Arithmetic { dtype, fp8, .. } = run.train.precision.arithmetic(device)?;
    let peak = paceline_cuda::peak_flops(
        &device.raw().info().name,
        if fp8 { paceline::DType::F8E4M3 } else { dtype },
    );
    Ok(Event::Started {
        steps_done,
        steps: run.train.steps,
        peak_flops: peak.map(|card| card * mesh.world().size() as f64),
    })
}
