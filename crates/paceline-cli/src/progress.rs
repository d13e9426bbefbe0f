//! Progress on standard error: a bar on a terminal, and plain lines in a log.

use std::fmt::Display;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};
use paceline_train::data;
use paceline_train::hub::Download;
use serde_json::json;

use crate::{events, output};

/// The time between two lines of one task in a log.
const LINE_INTERVAL: Duration = Duration::from_secs(5);
/// The same for its events, from which another program draws a bar.
const EVENT_INTERVAL: Duration = Duration::from_millis(200);

/// Shows one task at a time, with notes above it.
#[derive(Default)]
pub struct Progress {
    task: Option<Task>,
}

struct Task {
    name: String,
    bar: ProgressBar,
    last_line: Option<Instant>,
}

impl Progress {
    /// Prints a line that stays.
    pub fn note(&self, text: impl Display) {
        self.aside(|| output::note(text));
    }

    /// Takes the bar off the terminal while `print` runs.
    pub fn aside<T>(&self, print: impl FnOnce() -> T) -> T {
        match &self.task {
            Some(task) => task.bar.suspend(print),
            None => print(),
        }
    }

    /// Shows that the task `name` is at `done` of `total`, which `detail` puts in words. A log gets
    /// a task's first and last report, and one every few seconds between.
    pub fn advance(&mut self, name: &str, done: u64, total: u64, detail: impl Display) {
        let is_last = done >= total;
        // Work may report its end more than once; anything else after an end is a new task.
        self.task.take_if(|task| task.name != name || task.bar.is_finished() && !is_last);
        let task = self.task.get_or_insert_with(|| Task::new(name, total));
        if task.bar.is_finished() {
            return;
        }
        if is_last {
            task.bar.finish_and_clear();
        } else {
            task.bar.set_position(done);
            task.bar.set_message(detail.to_string());
        }
        if is_last || task.is_due() {
            let fields =
                || json!({ "task": name.trim_end_matches(':'), "done": done, "total": total });
            if !events::send("progress", fields) {
                output::note(format_args!("{name} {detail}"));
            }
            task.last_line = Some(Instant::now());
        }
    }

    /// Whether a task is drawn as a bar, which leaves no lines behind.
    pub fn has_bar(&self) -> bool {
        self.task.as_ref().is_some_and(|task| !task.bar.is_hidden() && !task.bar.is_finished())
    }

    /// Shows a task that is measured in bytes.
    pub fn bytes(&mut self, name: &str, done: u64, total: u64) {
        self.advance(
            name,
            done,
            total,
            format_args!("{} of {}", HumanBytes(done), HumanBytes(total)),
        );
    }

    /// Shows the preparation of data.
    pub fn data(&mut self, progress: data::Progress) {
        match progress {
            data::Progress::Tokenizing { read_bytes, total_bytes, .. } => {
                self.bytes("tokenizing:", read_bytes, total_bytes);
            }
            data::Progress::Note(text) => self.note(text),
        }
    }

    /// Shows a download from the hub.
    pub fn download(&mut self, download: Download) {
        match download {
            Download::Bytes { model, file, done, total } => {
                self.bytes(&format!("fetching {model}/{file}:"), done, total);
            }
            Download::Note(text) => self.note(text),
        }
    }
}

impl Task {
    fn new(name: &str, total: u64) -> Self {
        let target = match events::are_wanted() {
            true => ProgressDrawTarget::hidden(),
            false => ProgressDrawTarget::stderr_with_hz(5),
        };
        let bar = ProgressBar::with_draw_target(Some(total), target);
        if let Ok(style) = ProgressStyle::with_template("{prefix} {msg} {wide_bar}") {
            bar.set_style(style);
        }
        bar.set_prefix(name.to_owned());
        Self { name: name.to_owned(), bar, last_line: None }
    }

    fn is_due(&self) -> bool {
        let interval = if events::are_wanted() { EVENT_INTERVAL } else { LINE_INTERVAL };
        self.bar.is_hidden() && self.last_line.is_none_or(|time| time.elapsed() >= interval)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
