//! From the priced actions of one pipeline to the time of a step.

use std::collections::HashMap;

use paceline_schedule::{Action, Chart, Costs, Program, Rank, Timeline, Transfer};

use super::dry_run::{Stretch, Trace};
use super::machine::GIB;
use crate::{Error, Result};

/// One pipeline's step.
#[derive(Clone, Debug)]
pub(super) struct Timing {
    /// The schedule, without the optimizer's step.
    pub timeline: Timeline,
    /// Live memory during the schedule.
    pub chart: Chart,
    pub step_seconds: f64,
    /// The share of the ranks' time in which they wait for each other or for the reductions.
    pub idle_share: f64,
}

#[derive(Default)]
struct Priced {
    actions: HashMap<Action, f64>,
    transfers: HashMap<Transfer, f64>,
}

impl Costs for Priced {
    fn compute(&self, action: Action) -> f64 {
        self.actions.get(&action).copied().unwrap_or(0.0)
    }

    fn transfer(&self, transfer: Transfer) -> f64 {
        self.transfers.get(&transfer).copied().unwrap_or(0.0)
    }
}

impl Timing {
    /// Simulates `program`, with the times in `traces`, one for each pipeline rank.
    pub fn of(program: &Program, traces: &[&Trace]) -> Result<Self> {
        let mut priced = Priced::default();
        for (action, stretch) in traces.iter().flat_map(|trace| &trace.actions) {
            priced.actions.insert(*action, stretch.seconds);
            let sent = action.output(program.stage_map().stages());
            priced.transfers.extend(sent.map(|transfer| (transfer, stretch.send_seconds)));
        }
        let timeline = program.simulate(&priced).map_err(Error::failure)?;
        let ranks = || traces.iter().enumerate().map(|(rank, trace)| (Rank(rank), *trace));

        // No rank can update its weights before all have their part of the gradient's norm.
        let reduced = ranks().map(|(rank, trace)| reduced_at(&timeline, rank, trace));
        let update = traces.iter().map(|trace| trace.update.seconds).fold(0.0, f64::max);
        let step_seconds = reduced.fold(0.0, f64::max) + update;
        let busy: f64 =
            ranks().map(|(rank, trace)| timeline.busy(rank) + trace.update.seconds).sum();
        let idle_share = (1.0 - busy / (step_seconds * traces.len() as f64)).max(0.0);

        let curves = ranks().map(|(rank, trace)| curve(&timeline, rank, trace)).collect();
        let chart = Chart { title: "Live memory, GiB".to_owned(), curves };
        Ok(Self { timeline, chart, step_seconds, idle_share })
    }
}

/// Each action of `rank` with its start.
fn played<'a>(
    timeline: &'a Timeline,
    rank: Rank,
    trace: &'a Trace,
) -> impl Iterator<Item = (f64, &'a Stretch)> {
    timeline
        .spans(rank)
        .iter()
        .zip(&trace.actions)
        .map(|(span, (_, stretch))| (span.start, stretch))
}

/// When `rank` has run its actions and reduced its gradients. An action's reductions start at
/// even intervals, and run one at a time.
fn reduced_at(timeline: &Timeline, rank: Rank, trace: &Trace) -> f64 {
    let mut clock: f64 = 0.0;
    for (start, stretch) in played(timeline, rank, trace) {
        let interval = stretch.seconds / stretch.reductions.len() as f64;
        for (index, seconds) in stretch.reductions.iter().enumerate() {
            clock = clock.max(start + interval * (index + 1) as f64) + seconds;
        }
    }
    let end = timeline.spans(rank).last().map_or(0.0, |span| span.end);
    clock.max(end) + trace.update.reductions.iter().sum::<f64>()
}

fn curve(timeline: &Timeline, rank: Rank, trace: &Trace) -> Vec<(f64, f64)> {
    let mut points = vec![(0.0, trace.memory.state_bytes())];
    for (start, stretch) in played(timeline, rank, trace) {
        let interval = stretch.seconds / stretch.curve.len() as f64;
        let at = |(index, &bytes): (usize, &usize)| (start + interval * index as f64, bytes);
        points.extend(stretch.curve.iter().enumerate().map(at));
        points.push((start + stretch.seconds, stretch.live_bytes));
    }
    points.into_iter().map(|(time, bytes)| (time, bytes as f64 / GIB)).collect()
}
