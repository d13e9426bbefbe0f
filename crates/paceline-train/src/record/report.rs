//! `report.html`: one file with no script and no link, whose size does not grow with the run.

use std::fs;
use std::path::{Path, PathBuf};

use super::StepMetrics;
use paceline_schedule::svg::escape;

use super::chart::{Scale, chart, short};
use super::curve::Curve;
use super::metrics::{Line, Rewards};
use super::standing::{self, Pace, State};
use crate::{Error, Result};

const STYLE: &str = include_str!("report.css");
pub(super) const FILE: &str = "report.html";

/// Whether a page that starts with `text` is a run's report.
pub(super) fn is_own(text: &str) -> bool {
    text.contains(" · Paceline</title>")
}
const RELOAD: &str = "<meta http-equiv=\"refresh\" content=\"15\">\n";

#[derive(Default)]
pub(super) struct Report {
    run_dir: PathBuf,
    settings: String,
    steps: u64,
    pace: Pace,
    latest: StepMetrics,
    /// The step that the run has branched off after, and what its parent had recorded by then.
    parent: Option<(u64, Box<Report>)>,
    /// The latest validation's step and loss.
    validated: Option<(u64, f64)>,
    skipped_steps: u64,
    loss: Curve,
    grad_norm: Curve,
    learning_rate: Curve,
    speed: Curve,
    validation: Curve,
    validation_by_source: Vec<(String, Curve)>,
    balance_loss: Curve,
    busiest_expert: Curve,
    rewards: RewardCurves,
    validation_rewards: RewardCurves,
}

/// DPO's figures over the steps.
#[derive(Default)]
struct RewardCurves {
    latest: Option<Rewards>,
    margin: Curve,
    accuracy: Curve,
}

impl RewardCurves {
    fn add(&mut self, step: u64, rewards: Option<Rewards>) {
        self.latest = rewards;
        if let Some(rewards) = rewards {
            self.margin.add(step, rewards.margin);
            self.accuracy.add(step, rewards.accuracy);
        }
    }
}

impl Report {
    pub(super) fn new(run_dir: &Path, settings: String, steps: u64) -> Self {
        Self { run_dir: run_dir.to_owned(), settings, steps, ..Self::default() }
    }

    /// Shows the `lines` of a parent, which the run has left after `step`.
    pub(super) fn branch(&mut self, step: u64, lines: impl Iterator<Item = Line>) {
        let mut parent = Box::<Self>::default();
        lines.for_each(|line| parent.add(line));
        self.parent = Some((step, parent));
    }

    pub(super) fn add(&mut self, line: Line) {
        let step = line.step();
        match line {
            Line::Step(metrics) => {
                self.loss.add(step, metrics.loss);
                self.grad_norm.add(step, metrics.grad_norm);
                self.learning_rate.add(step, metrics.learning_rate);
                self.speed.add(step, metrics.tokens_per_second);
                self.skipped_steps += u64::from(metrics.skipped);
                self.rewards.add(step, metrics.rewards);
                if let Some(routing) = metrics.routing {
                    self.balance_loss.add(step, routing.balance_loss);
                    self.busiest_expert.add(step, routing.busiest_expert_share);
                }
                // Lines that are read back have no time of their own.
                if metrics.seconds > 0.0 {
                    self.pace.add(&metrics);
                }
                self.latest = metrics;
            }
            Line::Validation(metrics) => {
                self.validation.add(step, metrics.validation_loss);
                self.validation_rewards.add(step, metrics.rewards());
                self.validated = Some((step, metrics.validation_loss));
                metrics.sources().for_each(|(name, loss)| self.source_curve(name).add(step, loss));
            }
        }
    }

    pub(super) fn validated_step(&self) -> Option<u64> {
        self.validated.map(|(step, _)| step)
    }

    /// Replaces the file in one move, so that a browser never loads half of it. While the run is
    /// going, the page reloads itself.
    pub(super) fn write(&self, state: State) -> Result<()> {
        let path = self.run_dir.join(FILE);
        let partial = self.run_dir.join(".report.html.partial");
        (fs::write(&partial, self.page(state)).and_then(|()| fs::rename(&partial, &path)))
            .map_err(|cause| Error::writing(&path, cause))
    }

    pub(super) fn skipped_steps(&self) -> u64 {
        self.skipped_steps
    }

    fn source_curve(&mut self, name: &str) -> &mut Curve {
        let curves = &mut self.validation_by_source;
        let index = curves.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
            curves.push((name.to_owned(), Curve::default()));
            curves.len() - 1
        });
        &mut curves[index].1
    }

    fn page(&self, state: State) -> String {
        let name = self.run_dir.file_name().unwrap_or(self.run_dir.as_os_str());
        let name = escape(&name.to_string_lossy());
        let reload = if state == State::Running { RELOAD } else { "" };
        let standing = standing::html(state, &self.latest, self.steps, self.pace);
        let (figures, charts, settings) = (self.figures(), self.charts(), escape(&self.settings));
        format!(
            r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
{reload}<title>{name} · Paceline</title>
<style>
{STYLE}</style>
<h1>{name}</h1>
{standing}
{figures}
<main>
{charts}</main>
<h2>Settings</h2>
<pre>{settings}</pre>
</html>
"#
        )
    }

    fn figures(&self) -> String {
        let latest = &self.latest;
        if latest.step == 0 {
            return "<p>No step has finished yet.</p>".to_owned();
        }
        let memory = latest.peak_bytes.iter().max().map(|&bytes| match bytes >> 30 {
            0 => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
            _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
        });
        let (rewards, held_out) = (self.rewards.latest, self.validation_rewards.latest);
        let share = |rewards: Rewards| format!("{:.1}%", 100.0 * rewards.accuracy);
        let figures = [
            ("Step", Some(latest.step.to_string())),
            ("Branched after step", self.parent.as_ref().map(|(step, _)| step.to_string())),
            ("Tokens", (latest.tokens_seen > 0).then(|| short(latest.tokens_seen as f64))),
            ("Epoch", (latest.epoch > 0.0).then(|| format!("{:.2}", latest.epoch))),
            ("Loss", Some(short(latest.loss))),
            ("Validation loss", self.validated.map(|(_, loss)| short(loss))),
            ("Margin", rewards.map(|it| short(it.margin))),
            ("Ranked rightly", rewards.map(share)),
            ("Validation margin", held_out.map(|it| short(it.margin))),
            ("Validation ranked rightly", held_out.map(share)),
            ("Balancing loss", latest.routing.map(|it| short(it.balance_loss))),
            (
                "Busiest expert",
                latest.routing.map(|it| format!("{:.1}%", 100.0 * it.busiest_expert_share)),
            ),
            ("Unused experts", latest.routing.map(|it| it.unused_experts.to_string())),
            ("Tokens per second", Some(short(latest.tokens_per_second.round()))),
            ("Peak memory of a rank", memory),
            ("Skipped steps", (self.skipped_steps > 0).then(|| self.skipped_steps.to_string())),
        ];
        let shown = figures.into_iter().filter_map(|(name, value)| {
            Some(format!("<div><dt>{name}</dt><dd>{}</dd></div>\n", value?))
        });
        format!("<dl>\n{}</dl>", String::from_iter(shown))
    }

    fn charts(&self) -> String {
        let parent = self.parent.as_ref().map(|(_, parent)| &**parent);
        let mut losses = vec![("training", &self.loss), ("validation", &self.validation)];
        losses.extend(
            parent
                .into_iter()
                .flat_map(|it| [("parent", &it.loss), ("parent's validation", &it.validation)]),
        );
        let with_parent = |curve: fn(&Self) -> &Curve| match parent {
            Some(parent) => vec![("this run", curve(self)), ("parent", curve(parent))],
            None => vec![("", curve(self))],
        };
        let sources: Vec<_> =
            self.validation_by_source.iter().map(|(name, curve)| (name.as_str(), curve)).collect();
        let step = self.latest.step.max(parent.map_or(0, |it| it.latest.step));
        let (rewards, held_out) = (&self.rewards, &self.validation_rewards);
        let margins = [("training", &rewards.margin), ("validation", &held_out.margin)];
        let shares = [("training", &rewards.accuracy), ("validation", &held_out.accuracy)];
        [
            chart("Loss", &losses, step, Scale::Wide),
            chart("Margin", &margins, step, Scale::Fitted),
            chart("Share of pairs ranked rightly", &shares, step, Scale::FromZero),
            chart("Balancing loss", &[("", &self.balance_loss)], step, Scale::Fitted),
            chart(
                "Share of the busiest expert",
                &[("", &self.busiest_expert)],
                step,
                Scale::FromZero,
            ),
            chart("Gradient norm", &with_parent(|it| &it.grad_norm), step, Scale::Wide),
            chart("Learning rate", &with_parent(|it| &it.learning_rate), step, Scale::FromZero),
            chart("Tokens per second", &[("", &self.speed)], step, Scale::FromZero),
            chart("Validation loss by source", &sources, step, Scale::Fitted),
        ]
        .concat()
    }
}
