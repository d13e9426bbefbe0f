//! What a rank does between loading its state and taking its first step.

use std::path::PathBuf;
use std::time::Instant;

use super::{Lookout, Rank};
use crate::checkpoint::{Identity, Saver, Skips, Store};
use crate::data::{Corpus, Position};
use crate::record::{Course, Recorder};
use crate::run_file::Run;
use crate::trainer::{Options, Report, Runner, Trainer};
use crate::{Note, Result};

/// All that a rank starts from.
pub(in crate::trainer) struct Start<'a> {
    /// With the weights and the optimizer's state after step `done`.
    pub trainer: Trainer<'a>,
    pub corpus: &'a Corpus,
    /// Where the next step's samples start.
    pub position: Position,
    /// The step of the checkpoint that the run resumes from, or 0.
    pub done: u64,
    /// That checkpoint's.
    pub skips: Skips,
    /// The steps of newer checkpoints, which were passed over.
    pub damaged: Vec<u64>,
    /// The folder of the run that this start branches from.
    pub parent_dir: Option<PathBuf>,
    /// When `run.time_limit` began to count.
    pub began: Instant,
    /// What the run's checkpoints will say of it.
    pub identity: Identity,
    /// What they will hold beside the trained tensors: paths from their folder, with the content.
    pub side_files: Vec<(String, Vec<u8>)>,
    pub options: &'a Options,
    pub report: Report<'a>,
    pub note: Note<'a>,
}

impl<'a> Rank<'a> {
    /// Readies `run.dir` for the steps after `start.done`. From here on a signal saves the run.
    pub fn new(start: Start<'a>) -> Result<Self> {
        let Start { trainer, done, skips, note, .. } = start;
        let Runner { run, mesh, .. } = trainer.runner;
        let (stop, is_first) = (
            start.options.listen_for_stop.map(|listen| listen()).transpose()?,
            mesh.world().rank() == 0,
        );
        if is_first {
            tidy(&Store::of(&run.run.dir), &start.damaged, note)?;
        }
        let course = Course {
            settings: settings_text(run),
            steps: run.train.steps,
            branched_at: start.identity.parent.as_ref().map(|parent| parent.step),
            parent_dir: start.parent_dir,
        };
        let saver = || {
            let mut saver = Saver::new(&trainer, start.identity, start.side_files, note)?;
            saver.begin_after(done, skips).map(|()| saver)
        };
        let saver = run.run.save.then(saver).transpose()?;
        let recorder = || Recorder::open(&run.run.dir, done, &course);
        let limit = run.run.time_limit.as_ref().map(|limit| limit.duration);
        Ok(Self {
            recorder: is_first.then(recorder).transpose()?,
            lookout: Lookout::new(mesh.world().clone(), saver, stop).within(limit, start.began),
            trainer,
            corpus: start.corpus,
            position: start.position,
            done,
            inherited: done,
            saved: done,
            skips,
            inherited_skips: skips,
            last_finite_batch: None,
            options: start.options,
            report: start.report,
        })
    }
}

/// Clears the way for the next saves, and finishes what a killed run was removing.
fn tidy(store: &Store, passed_over: &[u64], note: Note<'_>) -> Result<()> {
    for &step in passed_over {
        let folder = store.set_aside(step)?;
        note(&format!("The checkpoint of step {step} is set aside as {}.", folder.display()));
    }
    if let Err(error) = store.sweep() {
        note(&format!("warning: {error}"));
    }
    Ok(())
}

fn settings_text(run: &Run) -> String {
    toml::to_string(run).unwrap_or_else(|_| format!("{:#}", serde_json::json!(run)))
}
