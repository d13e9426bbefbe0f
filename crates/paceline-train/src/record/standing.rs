//! Where a run stands: whether it is going, how far it has come, and how long it has left.

use chrono::DateTime;

use super::metrics::StepMetrics;

/// The weight of the newest step in the running mean of step times.
const SMOOTHING: f64 = 0.1;

/// What a run is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// It is taking steps, unless it was killed.
    #[default]
    Running,
    /// It has stopped early, and can be resumed.
    Stopped,
    /// It has taken its last step.
    Finished,
    /// It has ended with an error.
    Failed,
}

/// Running means over a run's steps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    steps_seen: u64,
    /// Of a step.
    pub seconds: f64,
    /// In a step.
    pub tokens: f64,
    /// The model's operations in a step.
    pub flops: f64,
}

impl Pace {
    /// Takes a step that has just been timed into the means.
    pub fn add(&mut self, &StepMetrics { seconds, tokens_per_second, flops, .. }: &StepMetrics) {
        // The first step also compiles kernels and picks algorithms, so the second replaces it.
        let weight = (1.0 / self.steps_seen.max(1) as f64).max(SMOOTHING);
        self.seconds += weight * (seconds - self.seconds);
        self.tokens += weight * (tokens_per_second * seconds - self.tokens);
        self.flops += weight * (flops - self.flops);
        self.steps_seen += 1;
    }
}

/// A length of time, in the unit that suits it.
pub(crate) fn rough_duration(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} hours", seconds / 3600.0),
    }
}

/// The report's line on a run of so many `steps`.
pub(super) fn html(state: State, latest: &StepMetrics, steps: u64, pace: Pace) -> String {
    let step = latest.step;
    let mut words = format!("step {step} of {steps} ({}%)", 100 * step / steps.max(1));
    if matches!(state, State::Running | State::Stopped) && step < steps && pace.seconds > 0.0 {
        words += &format!(", about {} left", rough_duration((steps - step) as f64 * pace.seconds));
    }
    // A run that is killed leaves this page as it is, so the time tells whether it still lives.
    if let Some(time) =
        DateTime::from_timestamp(latest.time as i64, 0).filter(|_| latest.time > 0.0)
    {
        words += &format!(". The last step ended at {}", time.format("%Y-%m-%d %H:%M:%S UTC"));
    }
    format!(
        "<p class=\"standing\"><b class=\"{state:?}\">{state:?}</b> {words}.</p>\n\
         <progress max=\"{steps}\" value=\"{step}\"></progress>"
    )
}
