//! Where a step's time goes, kernel by kernel, against what the device can do.

use std::collections::HashMap;
use std::fmt;

use paceline::{DType, Device};
use paceline_device::kernel::{Convert, Matmul, Operand, Quantize};
use paceline_device::{Launch, Target};

use crate::Result;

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
        for Launch { name, cost, seconds, .. } in device.raw().take_trace()? {
            let [first, second, third] = cost.shape;
            let label = cost.operands.map_or(name.to_owned(), |dtype| {
                format!("{name} {dtype} {first}x{second}x{third}")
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

/// What `work` gets through in a second, once it is warm.
fn rate(
    device: &paceline_device::Device,
    amount: impl Fn(&Launch) -> f64,
    work: impl Fn() -> paceline::Result<()>,
) -> paceline::Result<f64> {
    // A GPU runs short bursts faster than it can keep up, so it is given a long one.
    let repeats = if device.info().target == Target::Cuda { 200 } else { 4 };
    (0..repeats).try_for_each(|_| work())?;
    device.start_trace();
    let outcome = (0..repeats).try_for_each(|_| work());
    let launches = device.take_trace()?;
    outcome.map(|()| {
        launches.iter().map(amount).sum::<f64>()
            / launches.iter().map(|launch| launch.seconds).sum::<f64>()
    })
}

/// On a CPU, rows whose length is a power of two would crowd into a few cache sets.
fn side(device: &paceline_device::Device) -> usize {
    if device.info().target == Target::Cuda { 8192 } else { 1056 }
}

/// Bytes read and written in a second by a copy that is too large for the caches.
pub(crate) fn copy_rate(device: &paceline_device::Device) -> paceline::Result<f64> {
    let shape = [8192, 4 * side(device).min(2048)];
    let input = paceline::Tensor::full(&Device::from_raw(device.clone()), &shape, 0.7)?;
    let out = device.allocate(DType::F32, input.len())?;
    rate(
        device,
        |launch| launch.cost.bytes as f64,
        || device.launch(Convert { input: input.buffer(), out: &out }),
    )
}

/// Operations in a second of a large product of `dtype`.
pub(crate) fn product_rate(
    device: &paceline_device::Device,
    dtype: DType,
) -> paceline::Result<f64> {
    let (side, is_fp8) = (side(device), !dtype.is_float());
    let float = if is_fp8 { DType::BF16 } else { dtype };
    let matrix = paceline::Tensor::normal(&Device::from_raw(device.clone()), &[side, side], 0)?
        .to_dtype(float)?;
    let (out, scale) = (device.allocate(float, matrix.len())?, device.allocate(DType::F32, 1)?);
    let small = device.allocate(DType::F8E4M3, if is_fp8 { matrix.len() } else { 0 })?;
    let mut operand = Operand::inner(matrix.buffer(), side);
    if is_fp8 {
        let maximum = paceline::Tensor::full(&matrix.device(), &[], 6.0)?;
        let (input, maximum) = (matrix.buffer(), maximum.buffer());
        device.launch(Quantize {
            input,
            shape: [side; 2],
            maximum,
            out: Some(&small),
            transposed: None,
            scale: &scale,
        })?;
        operand = Operand { buffer: &small, scale: Some(&scale), ..operand };
    }
    rate(
        device,
        |launch| launch.cost.flops,
        || device.launch(Matmul::new([side; 3], operand, operand, &out)),
    )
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
