//! Plans as tables and sentences.

use std::fmt;
use std::ops::Range;

use paceline_device::Bytes;

use super::fit::ARITHMETIC_NOTE;
use super::{Fit, Plan, RankPlan, Setting};
use crate::record::rough_duration;

/// Longer lists of ranks or layers are cut short. `--json` has them whole.
const MOST_RUNS: usize = 4;

pub(super) fn duration(seconds: f64) -> String {
    if seconds < 1.0 { format!("{:.1} ms", seconds * 1e3) } else { format!("{seconds:.2} s") }
}

/// A memory requirement, rounded up so that the figure shown is enough.
pub(crate) fn at_least(bytes: usize) -> Bytes {
    let tenth = 1024f64.powi(bytes.max(1).ilog(1024) as i32) / 10.0;
    Bytes(((bytes as f64 / tenth).ceil() * tenth) as usize)
}

/// Such as `0-3, 8`.
fn runs(ranges: impl IntoIterator<Item = Range<usize>>) -> String {
    let mut joined: Vec<Range<usize>> = Vec::new();
    for range in ranges.into_iter().filter(|range| !range.is_empty()) {
        match joined.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => joined.push(range),
        }
    }
    let text = |range: &Range<usize>| match range.len() {
        1 => range.start.to_string(),
        _ => format!("{}-{}", range.start, range.end - 1),
    };
    let mut texts: Vec<String> = joined.iter().take(MOST_RUNS).map(text).collect();
    texts.extend((joined.len() > MOST_RUNS).then(|| "...".to_owned()));
    if texts.is_empty() { "none".to_owned() } else { texts.join(", ") }
}

/// Writes `rows` under `heading`, with the first `left` columns flush left and the others right.
fn write_table<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    heading: [&str; N],
    left: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    let rows: Vec<[String; N]> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
            if column < left { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        });
        writeln!(f, "{}", cells.collect::<Vec<_>>().join("  "))
    })
}

impl Setting {
    /// Such as `tensor 2 x pipeline 4 (zb-v) x data 8`.
    pub(super) fn layout(&self) -> String {
        let parallel = &self.parallel;
        let sequence = if parallel.sequence { " (sequence)" } else { "" };
        let schedule = match parallel.stages_per_rank() {
            stages if stages > 2 => format!(" ({}, {stages} stages each)", parallel.schedule),
            _ => format!(" ({})", parallel.schedule),
        };
        let sharding = if parallel.shards_weights() { " (sharded weights)" } else { "" };
        let axes = [
            ("tensor", parallel.tensor, sequence),
            ("context", parallel.context, if parallel.data == 1 { sharding } else { "" }),
            ("pipeline", parallel.pipeline, &schedule),
            ("data", parallel.data, sharding),
        ];
        let used = axes.iter().filter(|(_, degree, _)| *degree > 1);
        let names: Vec<String> =
            used.map(|(axis, degree, how)| format!("{axis} {degree}{how}")).collect();
        match parallel.expert {
            _ if names.is_empty() => "one rank".to_owned(),
            1 => names.join(" x "),
            expert => format!("{} with expert {expert}", names.join(" x ")),
        }
    }

    /// How many of the model's layers recompute what.
    fn recomputed(&self) -> String {
        let stages = self.parallel.balance.iter().flatten().enumerate();
        let layers = stages.flat_map(|(stage, &count)| (0..count).map(move |index| (stage, index)));
        let mut counts = [("blocks", 0), ("norms", 0), ("activations", 0)];
        for policy in layers.map(|(stage, index)| self.recompute.layer(stage, index)) {
            let applies = [policy.block, policy.norms, policy.activation];
            counts.iter_mut().zip(applies).for_each(|((_, count), it)| *count += usize::from(it));
        }
        let used = counts.iter().filter(|(_, count)| *count > 0);
        let names: Vec<String> = used.map(|(name, count)| format!("{name} {count}")).collect();
        if names.is_empty() { "nothing".to_owned() } else { names.join(", ") }
    }
}

impl Plan {
    /// Such as `needs 23.5 GiB of 79.2 GiB, with a rank's reserve of 2.1 GiB for CUDA and NCCL`.
    pub(super) fn need(&self) -> String {
        let needed = if self.fits { Bytes(self.needed_bytes) } else { at_least(self.needed_bytes) };
        let mut text = format!("needs {needed} of {}", Bytes(self.memory_bytes));
        if self.reserve_bytes > 0 {
            let reserve = Bytes(self.reserve_bytes);
            text += &format!(", with a rank's reserve of {reserve} for CUDA and NCCL");
        }
        if self.saving_bytes > 0 {
            text += &format!(", with a copy of {} for saving", Bytes(self.saving_bytes));
        }
        text
    }

    /// A line on the host's memory, if anything is offloaded.
    fn write_host(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let offloaded = self.ranks.iter().map(|rank| rank.memory.offloaded_bytes).max();
        let Some(offloaded) = offloaded.filter(|&bytes| bytes > 0).map(Bytes) else {
            return Ok(());
        };
        let (needed, memory) = (at_least(self.host_bytes), Bytes(self.host_memory_bytes));
        let verdict =
            if self.host_bytes <= self.host_memory_bytes { "fits" } else { "DOES NOT FIT" };
        writeln!(
            f,
            "Host        needs {needed} of {memory}, with {offloaded} that a rank offloads: {verdict}"
        )
    }

    /// A row for each set of ranks with the same layers and bytes.
    fn write_ranks(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut groups: Vec<(&RankPlan, Vec<Range<usize>>)> = Vec::new();
        for (rank, plan) in self.ranks.iter().enumerate() {
            match groups.iter_mut().rfind(|(other, _)| *other == plan) {
                Some((_, ranks)) => ranks.push(rank..rank + 1),
                None => groups.push((plan, Vec::from_iter(Some(rank..rank + 1)))),
            }
        }
        let rows = groups.into_iter().map(|(RankPlan { layers, memory }, ranks)| {
            let size = |bytes| Bytes(bytes).to_string();
            [
                runs(ranks),
                runs(layers.iter().cloned()),
                size(memory.weights_bytes),
                size(memory.gradients_bytes),
                size(memory.optimizer_bytes),
                size(memory.activations_bytes),
                size(memory.workspace_bytes),
                size(memory.gaps_bytes),
                size(memory.peak_bytes),
            ]
        });
        let heading = [
            "ranks",
            "layers",
            "weights",
            "gradients",
            "optimizer",
            "activations",
            "workspace",
            "gaps",
            "peak",
        ];
        write_table(f, heading, 2, rows)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { setting, needed_bytes, memory_bytes, .. } = self;
        writeln!(f, "Device      {} ({})", self.device, self.device_source)?;
        let (layout, size) = (setting.layout(), setting.micro_batch_size);
        writeln!(f, "Layout      {layout}, micro-batches of {size}")?;
        writeln!(f, "Parameters  {}", self.parameters)?;
        if self.trained_parameters < self.parameters {
            writeln!(
                f,
                "Trains      {} of {} parameters",
                self.trained_parameters, self.parameters
            )?;
        }
        writeln!(f, "Recomputes  {}\n", setting.recomputed())?;
        self.write_ranks(f)?;
        writeln!(f)?;
        if !self.communicators.is_empty() {
            let each =
                self.communicators.iter().map(|it| format!("{} {}", it.group, Bytes(it.bytes)));
            writeln!(f, "NCCL        {}", each.collect::<Vec<_>>().join(", "))?;
        }
        write!(f, "Memory      {}", self.need())?;
        let difference = Bytes(needed_bytes.abs_diff(*memory_bytes));
        match needed_bytes <= memory_bytes {
            true => writeln!(f, ": fits, with {difference} to spare")?,
            false => writeln!(f, ": DOES NOT FIT, by {difference}")?,
        }
        self.write_host(f)?;
        writeln!(f, "Checkpoint  {}", Bytes(self.checkpoint_bytes))?;
        let (step, speed) = (duration(self.step_seconds), self.tokens_per_second);
        let idle = 100.0 * self.idle_share;
        write!(f, "Predicted   {step} a step, {speed:.0} tokens/s, {idle:.1}% idle")?;
        self.peak_share.into_iter().try_for_each(|it| write!(f, ", {:.0}% of peak", 100.0 * it))?;
        let (seconds, work) = match self.total_hours {
            Some(hours) => (3600.0 * hours, "all steps"),
            None => (1e9 / speed, "each billion tokens"),
        };
        write!(f, "\nTotal       {} for {work}", rough_duration(seconds))
    }
}

impl fmt::Display for Fit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = [&self.best].into_iter().chain(&self.alternatives).map(|plan| {
            [
                plan.setting.layout(),
                plan.setting.recomputed(),
                plan.setting.micro_batch_size.to_string(),
                Bytes(plan.needed_bytes).to_string(),
                format!("{:.1}%", 100.0 * plan.idle_share),
                format!("{:.0}", plan.tokens_per_second),
                format!("{:.1}%", 100.0 * plan.tokens_per_second / self.best.tokens_per_second),
            ]
        });
        let heading =
            ["layout", "recomputes", "micro-batch", "needs", "idle", "tokens/s", "of best"];
        write_table(f, heading, 2, rows)?;
        let note =
            if self.changes_arithmetic { format!("\n# {ARITHMETIC_NOTE}") } else { String::new() };
        write!(f, "\n{}\n\n# The keys for the run file{note}\n{}", self.best, self.best.setting)
    }
}
