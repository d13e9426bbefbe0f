//! What a run writes about itself: `metrics.jsonl`, `tensorboard/` and `report.html`.
//!
//! `metrics.jsonl` is the record. The other two are views, brought in line with it on a resume.
//! A view that cannot be written is only a warning.

mod chart;
mod curve;
mod lineage;
mod metrics;
mod report;
mod standing;
mod tensorboard;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use metrics::{Line, MetricsFile, ValidationMetrics};
pub use metrics::{Rewards, Routing, StepMetrics};
use report::Report;
pub(crate) use standing::rough_duration;
pub use standing::{Pace, State};
use tensorboard::EventFile;

use crate::{Error, Result};

/// The least time between two rewrites of the report by steps.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);

/// A file in `run_dir` that a [`Recorder`] would overwrite, and that none has written.
pub(crate) fn foreign_file(run_dir: &Path) -> Option<PathBuf> {
    const LOOKED_AT_BYTES: u64 = 1 << 20;
    let foreign = |name: &str, is_own: fn(&str) -> bool| {
        let (path, mut start) = (run_dir.join(name), Vec::new());
        let file = File::open(&path).ok().filter(|_| path.is_file())?;
        file.take(LOOKED_AT_BYTES).read_to_end(&mut start).ok()?;
        (!start.is_empty() && !is_own(&String::from_utf8_lossy(&start))).then_some(path)
    };
    foreign(metrics::FILE, metrics::is_own).or_else(|| foreign(report::FILE, report::is_own))
}

/// What the report says of a run, beside its metrics.
#[derive(Clone, Debug, Default)]
pub struct Course {
    /// It is shown as it is.
    pub settings: String,
    /// Those of the whole run.
    pub steps: u64,
    /// The step of the checkpoint that it has branched from, now or earlier.
    pub branched_at: Option<u64>,
    /// The folder of that checkpoint's run, if it branches now.
    pub parent_dir: Option<PathBuf>,
}

/// Records one run. Only one rank has one.
pub struct Recorder {
    metrics: MetricsFile,
    /// `None` after a failed write, since TensorBoard stops reading at an incomplete record.
    events: Option<EventFile>,
    report: Report,
    /// When the report was last written for a step.
    reported: Option<Instant>,
    has_report_failed: bool,
    warnings: Vec<String>,
    state: State,
}

impl Recorder {
    /// Carries on after `resumed_step`, or starts with 0. What `run_dir` holds about later steps is
    /// dropped, since they will be taken again.
    pub fn open(run_dir: &Path, resumed_step: u64, course: &Course) -> Result<Self> {
        fs::create_dir_all(run_dir).map_err(|cause| Error::writing(run_dir, cause))?;
        let mut report = Report::new(run_dir, course.settings.clone(), course.steps);
        let inherited = course.parent_dir.as_ref().map(|parent| lineage::inherit(run_dir, parent));
        if let Some(step) = course.branched_at {
            report.branch(step, lineage::inherited(run_dir));
        }
        let metrics = MetricsFile::open(run_dir, resumed_step, |line| report.add(line))?;
        let mut recorder = Self {
            metrics,
            events: None,
            report,
            reported: None,
            has_report_failed: false,
            warnings: Vec::from_iter(
                inherited
                    .and_then(Result::err)
                    .map(|it| format!("{it}; the report lacks the parent's curve")),
            ),
            state: State::Running,
        };
        let first_step = if resumed_step == 0 { 0 } else { resumed_step + 1 };
        match EventFile::create(run_dir, first_step) {
            Ok(events) => recorder.events = Some(events),
            Err(error) => recorder.give_up_events(&error),
        }
        recorder.write_report();
        Ok(recorder)
    }

    /// Records a step.
    pub fn step(&mut self, metrics: &StepMetrics) -> Result<()> {
        self.record(Line::Step(metrics.clone()))?;
        if self.reported.is_none_or(|time| time.elapsed() >= REPORT_INTERVAL) {
            self.write_report();
            self.reported = Some(Instant::now());
        }
        Ok(())
    }

    /// Records the validation after `step`, unless that is on record already: the loss over all
    /// validation data, each source's name and loss, and DPO's figures.
    pub fn validation(
        &mut self,
        step: u64,
        loss: f64,
        sources: &[(String, f64)],
        rewards: Option<Rewards>,
    ) -> Result<()> {
        if !self.has_validation(step) {
            self.record(Line::Validation(ValidationMetrics::new(step, loss, sources, rewards)))?;
            self.write_report();
        }
        Ok(())
    }

    /// Whether the latest validation on record is that of `step`. After a run was stopped during
    /// a validation, it is not.
    pub fn has_validation(&self, step: u64) -> bool {
        self.report.validated_step() == Some(step)
    }

    /// How many of the steps on record were skipped, in this start and in earlier ones.
    pub fn skipped_steps(&self) -> u64 {
        self.report.skipped_steps()
    }

    /// Puts the metrics so far on disk for good. Call it before publishing a checkpoint, or a
    /// power cut could lose steps that the resumed run will not take again.
    pub fn sync(&mut self) -> Result<()> {
        if let Some(Err(error)) = self.events.as_ref().map(EventFile::sync) {
            self.give_up_events(&error);
        }
        self.metrics.sync()
    }

    /// The views that have failed since the last call. Each fails at most once.
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// Writes the final report, which does not reload itself, and returns the last warnings.
    pub fn finish(mut self, state: State) -> Vec<String> {
        self.state = state;
        self.write_report();
        self.take_warnings()
    }

    fn record(&mut self, line: Line) -> Result<()> {
        let appended = self.metrics.append(&line);
        if let Some(Err(error)) = self.events.as_mut().map(|events| events.append(&line)) {
            self.give_up_events(&error);
        }
        self.report.add(line);
        appended
    }

    fn give_up_events(&mut self, error: &Error) {
        self.events = None;
        self.warnings.push(format!("{error}; the run goes on without TensorBoard"));
    }

    fn write_report(&mut self) {
        if let Err(error) = self.report.write(self.state)
            && !std::mem::replace(&mut self.has_report_failed, true)
        {
            self.warnings.push(format!("{error}; the run goes on, and the report may fall behind"));
        }
    }
}

impl Drop for Recorder {
    /// A run that fails shows its last steps too.
    fn drop(&mut self) {
        if self.state == State::Running {
            // The error that ended the run is the one to report.
            let _ = self.report.write(State::Failed);
        }
    }
}
