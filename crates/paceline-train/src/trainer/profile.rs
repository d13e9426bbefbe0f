//! Where a step's time goes, kernel by kernel, against what the device can do.

use std::collections::HashMap;
use std::fmt;

use paceline::{DType, Device};
use paceline_device::Launch;

use crate::Result;
use crate::plan::{copy_rate, product_rate};

/// Launches of one kernel on one shape.
#[derive(Clone, Debug, Default)]
struct Row {
    label: String,
    launches: usize,
    seconds: f64,
    bytes: f64,
    flops: f64,
    operands: Option<DType>,
}

/// One step's kernels, the slowest first. It displays as a table.
#[derive(Clone, Debug)]
pub struct Profile {
    step_seconds: f64,
    rows: Vec<Row>,
    /// Bytes read and written in a second by a large copy.
    bandwidth: Option<f64>,
    /// Operations in a second of a large product, for each type that the step multiplies in.
    rates: HashMap<DType, f64>,
}

impl Profile {
    /// Ends the device's trace, which covers a step of `step_seconds`, and measures the ceilings.
    pub(super) fn take(device: &Device, step_seconds: f64) -> Result<Self> {
        let mut rows: HashMap<String, Row> = HashMap::new();
        for Launch { kind, cost, seconds, .. } in device.raw().take_trace()? {
            let [first, second, third] = cost.shape;
            let label = cost.operands.map_or(kind.to_string(), |dtype| {
                format!("{kind} {dtype} {first}x{second}x{third}")
            });
            let row = rows.entry(label.clone()).or_insert(Row {
                label,
                operands: cost.operands,
                ..Row::default()
            });
            (row.launches, row.seconds) = (row.launches + 1, row.seconds + seconds);
            (row.bytes, row.flops) = (row.bytes + cost.bytes as f64, row.flops + cost.flops);
        }
        let mut rows: Vec<Row> = rows.into_values().collect();
        rows.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));

        let mut rates = HashMap::new();
        for dtype in rows.iter().filter_map(|row| row.operands) {
            if !rates.contains_key(&dtype) {
                rates.extend(product_rate(device.raw(), dtype).ok().map(|rate| (dtype, rate)));
            }
        }
        // A ceiling that there is no memory left to measure is left out.
        Ok(Self { step_seconds, rows, bandwidth: copy_rate(device.raw()).ok(), rates })
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{:<44} {:>8} {:>9} {:>7} {:>15} {:>10}",
            "kernel", "launches", "ms", "of step", "rate", "of ceiling"
        )?;
        for row in &self.rows {
            let (rate, ceiling, unit) = match row.operands {
                Some(dtype) => {
                    (row.flops / row.seconds, self.rates.get(&dtype).copied(), "GFLOP/s")
                }
                None => (row.bytes / row.seconds, self.bandwidth, "GB/s"),
            };
            let share =
                ceiling.map_or("-".to_owned(), |ceiling| format!("{:.0}%", 100.0 * rate / ceiling));
            let (label, launches, ms) = (&row.label, row.launches, 1e3 * row.seconds);
            let (of_step, rate) = (100.0 * row.seconds / self.step_seconds, rate / 1e9);
            writeln!(
                f,
                "{label:<44} {launches:>8} {ms:>9.2} {of_step:>6.1}% {rate:>7.0} {unit:<7} {share:>10}"
            )?;
        }
        let busy: f64 = self.rows.iter().map(|row| row.seconds).sum();
        write!(
            f,
            "kernels {:.1} ms of the step's {:.1} ms; measured ceilings:",
            1e3 * busy,
            1e3 * self.step_seconds
        )?;
        let mut ceilings: Vec<String> = self
            .rates
            .iter()
            .map(|(dtype, rate)| format!(" {dtype} {:.0} GFLOP/s", rate / 1e9))
            .collect();
        ceilings.sort();
        ceilings.extend(self.bandwidth.map(|rate| format!(" copy {:.0} GB/s", rate / 1e9)));
        f.write_str(&ceilings.join(","))
    }
}
