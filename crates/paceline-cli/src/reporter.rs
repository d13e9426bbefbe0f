//! Puts the trainer's events into words.

use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use indicatif::FormattedDuration;
use paceline_train::Result;
use paceline_train::record::{Rewards, StepMetrics};
use paceline_train::trainer::Event;

use crate::progress::Progress;
use crate::{launch, output};

/// The weight of the newest step in the running mean of step times.
const SMOOTHING: f64 = 0.1;

/// Shows the events of one command, from whichever thread they come.
#[derive(Default)]
pub struct Reporter(Mutex<State>);

#[derive(Default)]
struct State {
    progress: Progress,
    pace: Pace,
}

/// How fast a run goes.
#[derive(Default)]
struct Pace {
    steps: u64,
    /// The operations that the cards can do in a second.
    peak_flops: Option<f64>,
    steps_seen: u64,
    /// Running means.
    step_seconds: f64,
    step_tokens: f64,
    step_flops: f64,
}

impl Reporter {
    /// Prints the `line` of the answer that makes `done` of `total`.
    pub fn answered(&self, line: impl Display, done: u64, total: u64) -> Result<()> {
        let progress = &mut self.state().progress;
        progress.aside(|| output::line(line))?;
        progress.advance("answering:", done, total, format_args!("{done} of {total} prompts"));
        Ok(())
    }

    /// Shows `event`, unless another process reports on the run.
    pub fn report_if_first(&self, event: Event) {
        if launch::has_first_rank() {
            self.report(event);
        }
    }

    /// Shows a line that concerns this process, whichever it is.
    pub fn note(&self, line: &str) {
        self.report(Event::Note(line));
    }

    pub fn report(&self, event: Event) {
        let State { progress, pace } = &mut *self.state();
        match event {
            Event::Download(download) => progress.download(download),
            Event::Data(data) => progress.data(data),
            Event::Note(text) => progress.note(text),
            Event::Pinning { done, total } => {
                progress.bytes("pinning host memory:", done as u64, total as u64);
            }
            Event::Reference { done, total } => {
                let detail = format_args!("{done} of {total} batches");
                progress.advance("scoring pairs with the reference model:", done, total, detail);
            }
            Event::Started { steps, peak_flops, .. } => {
                pace.steps = steps;
                pace.peak_flops = peak_flops;
            }
            Event::Step(metrics) => {
                let detail = pace.describe(metrics);
                progress.advance("step", metrics.step, pace.steps, detail);
            }
            Event::Validation { step, loss, rewards } => {
                let (steps, rewards) = (pace.steps, further(rewards));
                progress
                    .note(format_args!("step {step}/{steps}  validation loss {loss:.4}{rewards}"));
            }
            Event::Profile(profile) => {
                if let Err(error) = progress.aside(|| output::line(profile)) {
                    progress.note(format_args!("warning: {error}"));
                }
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// DPO's figures, to follow a loss on its line.
fn further(rewards: Option<Rewards>) -> String {
    rewards.map(|it| format!("  {it}")).unwrap_or_default()
}

impl Pace {
    /// Takes the step into the running mean, and gives its line.
    fn describe(&mut self, metrics: &StepMetrics) -> String {
        let StepMetrics { step, loss, tokens_per_second, skipped, rewards, seconds, .. } = *metrics;
        // The first step also compiles kernels and picks algorithms, so the second replaces it.
        let weight = (1.0 / self.steps_seen.max(1) as f64).max(SMOOTHING);
        self.step_seconds += weight * (seconds - self.step_seconds);
        self.step_tokens += weight * (tokens_per_second * seconds - self.step_tokens);
        self.step_flops += weight * (metrics.flops - self.step_flops);
        self.steps_seen += 1;

        let speed = self.step_tokens / self.step_seconds;
        let skipped = if skipped { " (skipped)" } else { "" };
        let (steps, rewards) = (self.steps, further(rewards));
        let mut line =
            format!("{step}/{steps}  loss {loss:.4}{skipped}{rewards}  {speed:.0} tokens/s");
        if let Some(peak) = self.peak_flops {
            line +=
                &format!("  {:.0}% of peak", 100.0 * self.step_flops / self.step_seconds / peak);
        }
        let seconds_left = self.steps.saturating_sub(step) as f64 * self.step_seconds;
        if let (Ok(left), true) = (Duration::try_from_secs_f64(seconds_left), step < self.steps) {
            line += &format!("  {} left", FormattedDuration(left));
        }
        line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slow_first_step_does_not_spoil_the_estimates() {
        let mut pace = Pace { steps: 47, peak_flops: Some(5000.0), ..Pace::default() };
        let mut step = |step, tokens_per_second: f64| {
            let seconds = 800.0 / tokens_per_second;
            pace.describe(&StepMetrics {
                step,
                loss: 2.5,
                tokens_per_second,
                seconds,
                flops: 4000.0,
                ..Default::default()
            })
        };
        step(1, 10.0);
        assert_eq!(step(2, 400.0), "2/47  loss 2.5000  400 tokens/s  40% of peak  00:01:30 left");
        assert_eq!(step(47, 400.0), "47/47  loss 2.5000  400 tokens/s  40% of peak");
    }
}
