//! Measures the most that a device can do: its rate of matrix products, and its bandwidth.

use paceline::{DType, Device};
use paceline_device::kernel::{Convert, Matmul, Operand, Quantize};
use paceline_device::{Launch, Target};

/// The throughput of `work` per second, after a warm-up.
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
        let amax = paceline::Tensor::full(&matrix.device(), &[], 6.0)?;
        let (input, amax) = (matrix.buffer(), amax.buffer());
        device.launch(Quantize {
            input,
            shape: [side; 2],
            amax,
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
