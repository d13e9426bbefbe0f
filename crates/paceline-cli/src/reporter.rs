//! Puts the trainer's events into words.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use indicatif::FormattedDuration;
use paceline_train::Result;
use paceline_train::record::{self, Rewards, StepMetrics};
use paceline_train::trainer::Event;
use serde_json::{Value, json};

use crate::progress::Progress;
use crate::{events, launch, output};

/// About how many steps of a run leave their line on a terminal.
const KEPT_LINES: u64 = 25;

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
    means: record::Pace,
}

impl Reporter {
    /// Prints the `row` of the answer that makes `done` of `total`.
    pub fn answered(&self, row: Value, done: u64, total: u64) -> Result<()> {
        let progress = &mut self.state().progress;
        progress.aside(|| output::object(row))?;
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
        if send(&event) {
            return;
        }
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
                progress.advance("step", metrics.step, pace.steps, &detail);
                if progress.has_bar() && metrics.step % pace.steps.div_ceil(KEPT_LINES) == 0 {
                    progress.note(format_args!("step {detail}"));
                }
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

/// Sends what has figures as an event of its own kind, and says whether it has sent `event`.
fn send(event: &Event) -> bool {
    match *event {
        Event::Started { steps_done, steps, .. } => {
            events::send("started", || json!({ "steps_done": steps_done, "steps": steps }))
        }
        Event::Step(metrics) => events::send("step", || json!(metrics)),
        Event::Validation { step, loss, rewards } => events::send("validation", || {
            let mut fields = json!({ "step": step, "validation_loss": loss });
            for (key, value) in rewards.into_iter().flat_map(Rewards::named) {
                fields[format!("validation_{key}")] = value.into();
            }
            fields
        }),
        _ => false,
    }
}

/// DPO's figures, to follow a loss on its line.
fn further(rewards: Option<Rewards>) -> String {
    rewards.map(|it| format!("  {it}")).unwrap_or_default()
}

impl Pace {
    /// Takes the step into the running mean, and gives its line.
    fn describe(&mut self, metrics: &StepMetrics) -> String {
        let StepMetrics { step, loss, learning_rate, skipped, rewards, .. } = *metrics;
        self.means.add(metrics);
        let record::Pace { seconds, tokens, flops, .. } = self.means;
        let speed = tokens / seconds;
        let skipped = if skipped { " (skipped)" } else { "" };
        let (steps, rewards) = (self.steps, further(rewards));
        let mut line = format!(
            "{step}/{steps}  loss {loss:.4}{skipped}{rewards}  lr {learning_rate:.1e}  {speed:.0} tokens/s"
        );
        if let Some(peak) = self.peak_flops {
            line += &format!("  {:.0}% of peak", 100.0 * flops / seconds / peak);
        }
        let seconds_left = self.steps.saturating_sub(step) as f64 * seconds;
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
                learning_rate: 3e-4,
                tokens_per_second,
                seconds,
                flops: 4000.0,
                ..Default::default()
            })
        };
        step(1, 10.0);
        assert_eq!(
            step(2, 400.0),
            "2/47  loss 2.5000  lr 3.0e-4  400 tokens/s  40% of peak  00:01:30 left"
        );
        assert_eq!(step(47, 400.0), "47/47  loss 2.5000  lr 3.0e-4  400 tokens/s  40% of peak");
    }
}
