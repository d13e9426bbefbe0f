//! Times the heuristic's first few algorithms on a product's real operands.

use std::time::{Duration, Instant};

use paceline_device::kernel::Matmul;
use paceline_device::{Address, Result};

use super::plan::{Call, Plan, Problem};
use crate::cache::Cache;
use crate::compiler;
use crate::driver::{Event, Status};
use crate::gpu::Gpu;

/// Set to `0`, it leaves the choice to the heuristic.
const SWITCH: &str = "PACELINE_TUNE_MATMUL";

const CANDIDATES: usize = 6;
const ROUNDS: usize = 3;
/// After this much timing and compiling, a run leaves its other products to the heuristic and to
/// later runs. The first run on a machine thus pays for only one of the two.
const BUDGET: Duration = Duration::from_millis(1500);
/// Products with fewer multiplications are over too quickly to time, or to matter.
const LEAST_WORK: f64 = 4e9;
/// So many rows are taken for a micro-batch, of whatever length.
const MICRO_BATCH_ROWS: usize = 4096;
/// Multiplications in one timing: about half a millisecond's worth.
const WORK_PER_TIMING: f64 = 2e11;
/// How much faster than the heuristic's choice another must be, to be more than noise.
const MARGIN: f64 = 1.015;
/// How much faster again one must be that leaves NCCL no room.
const WHOLE_CARD_MARGIN: f64 = 1.015;
/// The largest spare output. It comes out of the [reserve](crate::RESERVE_BYTES).
const MOST_SPARE_BYTES: usize = 512 << 20;

fn work(product: &Matmul<'_>) -> f64 {
    product.shape.iter().map(|&size| size as f64).product()
}

pub(super) struct Tuner {
    enabled: bool,
    /// The card and the library, for which a choice holds.
    setting: String,
    cache: Cache,
    spent: Duration,
}

impl Tuner {
    pub fn new(setting: String, deterministic: bool) -> Self {
        let enabled = !deterministic && std::env::var_os(SWITCH).is_none_or(|value| value != "0");
        Self { enabled, setting, cache: Cache::new("matmul"), spent: Duration::ZERO }
    }

    /// How many algorithms are worth timing. A small, odd number of rows is seldom seen twice: it is
    /// text being generated, or a last batch. Batched products are not timed.
    pub fn candidates_for(&self, &Call { product, batch, .. }: &Call<'_>) -> usize {
        let lasting = batch == 1
            && (product.shape[0].is_multiple_of(64) || product.shape[0] >= MICRO_BATCH_ROWS);
        if self.enabled && lasting && work(product) >= LEAST_WORK { CANDIDATES } else { 1 }
    }

    /// Reorders the plan's algorithms. It may write the product's result, but never adds it twice.
    pub fn put_fastest_first(&mut self, gpu: &Gpu, call: Call<'_>, plan: &mut Plan) -> Result<()> {
        let count = plan.candidates.len();
        if count < 2 {
            return Ok(());
        }
        let key = format!("{} {count} {:?}", self.setting, Problem::new(call.product, call.batch));
        let known = self.cache.get(&key).and_then(|bytes| bytes.first().copied());
        if let Some(index) = known.map(usize::from).filter(|&index| index < count) {
            plan.candidates.swap(0, index);
            return Ok(());
        }
        if self.spent + compiler::time_spent() >= BUDGET {
            return Ok(());
        }
        gpu.stream.synchronize()?;
        let began = Instant::now();
        if let Some(out) = Output::new(gpu, call.product) {
            let mut seconds = timings(gpu, Call { out: out.address, ..call }, plan)?;
            for (seconds, _) in seconds.iter_mut().zip(&plan.candidates).filter(|it| it.1.takes_all)
            {
                *seconds *= WHOLE_CARD_MARGIN;
            }
            let index = fastest(&seconds);
            self.cache.put(&key, &[index as u8]);
            plan.candidates.swap(0, index);
        }
        self.spent += began.elapsed();
        Ok(())
    }
}

/// Each algorithm's seconds, summed over rounds in which they take turns, because the card's clock
/// drifts under load. One that fails to launch takes for ever.
fn timings(gpu: &Gpu, call: Call<'_>, plan: &Plan) -> Result<Vec<f64>> {
    // SAFETY: the plan is the call's, and `Output` is as large as the product's own.
    let run = |candidate| unsafe { call.run(plan, candidate) };
    let warm_up = |candidate| if run(candidate).is_ok() { 0.0 } else { f64::INFINITY };
    let mut seconds: Vec<f64> = plan.candidates.iter().map(warm_up).collect();
    let repeats = (WORK_PER_TIMING / work(call.product)).ceil() as usize;
    let mut timed = Vec::new();
    for _ in 0..ROUNDS {
        for (index, candidate) in
            plan.candidates.iter().enumerate().filter(|(index, _)| seconds[*index] == 0.0)
        {
            let (start, end) = (Event::timed(&gpu.context)?, Event::timed(&gpu.context)?);
            gpu.stream.record(&start)?;
            (0..repeats).try_for_each(|_| run(candidate))?;
            gpu.stream.record(&end)?;
            timed.push((index, start, end));
        }
    }
    gpu.stream.synchronize()?;
    for (index, start, end) in timed {
        seconds[index] += end.seconds_since(&start)?;
    }
    Ok(seconds)
}

fn fastest(seconds: &[f64]) -> usize {
    let handicapped = |index: usize| seconds[index] * if index == 0 { 1.0 } else { MARGIN };
    (0..seconds.len()).min_by(|&a, &b| handicapped(a).total_cmp(&handicapped(b))).unwrap_or(0)
}

/// Where timed products write: their own output, or a spare one if they add to it.
struct Output<'a> {
    gpu: &'a Gpu,
    address: Address,
    spare: bool,
}

impl<'a> Output<'a> {
    fn new(gpu: &'a Gpu, product: &Matmul<'_>) -> Option<Self> {
        let mut address = product.out.address();
        let spare = product.addend.is_some_and(|addend| addend.address() == address);
        if spare {
            let bytes =
                (product.shape[0] * product.out_stride).checked_mul(product.out.dtype().size());
            let bytes = bytes.filter(|&bytes| bytes <= MOST_SPARE_BYTES)?;
            // SAFETY: the pointer is valid.
            let status = unsafe {
                gpu.context.driver.cuMemAllocAsync(&mut address, bytes, gpu.stream.raw())
            };
            (status == Status::SUCCESS).then_some(())?;
        }
        Some(Self { gpu, address, spare })
    }
}

impl Drop for Output<'_> {
    fn drop(&mut self) {
        if self.spare {
            // SAFETY: the allocation is ours, and the stream orders this after its last use.
            let _ = unsafe {
                self.gpu.context.driver.cuMemFreeAsync(self.address, self.gpu.stream.raw())
            };
            // Only then does the driver's pool give the memory back.
            let _ = self.gpu.stream.synchronize();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_choice_stands_unless_another_is_clearly_faster() {
        assert_eq!(fastest(&[1.0, 0.995, 1.2]), 0);
        assert_eq!(fastest(&[1.0, 0.97, 0.95]), 2);
        assert_eq!(fastest(&[f64::INFINITY, 3.0, f64::INFINITY]), 1);
    }
}
