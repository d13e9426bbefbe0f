//! What a run writes about itself: `metrics.jsonl`, `tensorboard/` and `report.html`.
//!
//! `metrics.jsonl` is the record. The other two are views, brought in line with it on a resume.

mod chart;
mod curve;
mod metrics;
mod report;
mod tensorboard;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use metrics::StepMetrics;
use metrics::{Line, MetricsFile, ValidationMetrics};
use report::Report;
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

/// Records one run. Only one rank has one.
pub struct Recorder {
    metrics: MetricsFile,
    events: EventFile,
    report: Report,
    /// When the report was last written for a step.
    reported: Option<Instant>,
    finished: bool,
}

impl Recorder {
    /// Carries on after `resumed_step`, or starts with 0. What `run_dir` holds about later steps is
    /// dropped, since they will be taken again. The report shows `settings` as it is.
    pub fn open(run_dir: &Path, resumed_step: u64, settings: &str) -> Result<Self> {
        fs::create_dir_all(run_dir).map_err(|cause| Error::writing(run_dir, cause))?;
        let mut report = Report::new(run_dir, settings);
        let metrics = MetricsFile::open(run_dir, resumed_step, |line| report.add(line))?;
        let events = EventFile::create(run_dir, resumed_step + 1)?;
        report.write(true)?;
        Ok(Self { metrics, events, report, reported: None, finished: false })
    }

    /// Records a step.
    pub fn step(&mut self, metrics: &StepMetrics) -> Result<()> {
        self.record(Line::Step(metrics.clone()))?;
        if self.reported.is_none_or(|time| time.elapsed() >= REPORT_INTERVAL) {
            self.report.write(true)?;
            self.reported = Some(Instant::now());
        }
        Ok(())
    }

    /// Records the validation after `step`, unless that is on record already: the loss over all
    /// validation tokens, and each source's name and loss.
    pub fn validation(&mut self, step: u64, loss: f64, sources: &[(String, f64)]) -> Result<()> {
        if self.has_validation(step) {
            return Ok(());
        }
        self.record(Line::Validation(ValidationMetrics::new(step, loss, sources)))?;
        self.report.write(true)
    }

    /// Whether the latest validation on record is that of `step`. After a run was stopped during
    /// a validation, it is not.
    pub fn has_validation(&self, step: u64) -> bool {
        self.report.validated_step() == Some(step)
    }

    /// Puts the metrics so far on disk for good. Call it before publishing a checkpoint, or a
    /// power cut could lose steps that the resumed run will not take again.
    pub fn sync(&self) -> Result<()> {
        self.metrics.sync()?;
        self.events.sync()
    }

    /// Writes the final report, which no longer reloads itself.
    pub fn finish(mut self) -> Result<()> {
        self.finished = true;
        self.sync()?;
        self.report.write(false)
    }

    fn record(&mut self, line: Line) -> Result<()> {
        self.metrics.append(&line)?;
        self.events.append(&line)?;
        self.report.add(line);
        Ok(())
    }
}

impl Drop for Recorder {
    /// A run that fails shows its last steps too.
    fn drop(&mut self) {
        if !self.finished {
            // The error that ended the run is the one to report.
            let _ = self.report.write(false);
        }
    }
}
