//! Knowing a rank's memory before it allocates any.

use paceline::{Device, Mesh};
use paceline_device::{Bytes, Dry, Info, Target};

use super::{Runner, Trainer};
use crate::data::Batch;
use crate::model::Structure;
use crate::run_file::Run;
use crate::{Error, Result};

/// What a rank is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    Train,
    Evaluate,
}

/// The arena's peak, found by doing the task's first step on the dry back end.
fn peak_bytes(
    run: &Run,
    structure: &Structure,
    task: Task,
    info: &Info,
    mesh: &Mesh,
) -> Result<usize> {
    // Beyond this the run cannot fit, and the tokens and angles on the host would be too many.
    let config = &structure.config;
    let width = config.hidden.max(config.head_dim) as f64;
    let one_activation = (run.micro_batch_size() * structure.sequence_length) as f64 * width * 2.0;
    if one_activation > info.capacity as f64 {
        return Ok(one_activation as usize);
    }
    let device = Device::from_raw(paceline_device::Device::new(Dry(Info {
        capacity: usize::MAX / 2,
        ..info.clone()
    })));
    let (mesh, _) = Mesh::dry(mesh.layout(), mesh.world().rank())?;
    let runner = Runner::new(run, structure, &device, &mesh)?;
    let tokens = runner.share(run.train.batch_size).len() * structure.sequence_length;
    if tokens > MOST_TOKENS {
        let message =
            format!("gives one rank {tokens} tokens in a step, and the limit is {MOST_TOKENS}");
        return Err(run.error_at("train.batch_size", message));
    }
    let zeros = || vec![0; tokens];
    let batch =
        Batch { inputs: zeros(), targets: zeros(), positions: run.data.mask_documents.then(zeros) };
    match task {
        Task::Train => Trainer::new(runner)?.step(1, &batch).map(drop),
        Task::Evaluate => runner.evaluate(&batch).map(drop),
    }?;
    Ok(device.peak_bytes())
}

/// A rank holds its share of a step on the host. The largest published batches are a quarter of this.
const MOST_TOKENS: usize = 1 << 28;

/// Refuses a run that would not fit, counting together the ranks that share a memory.
pub(super) fn check(
    run: &Run,
    structure: &Structure,
    task: Task,
    device: &Device,
    mesh: &Mesh,
) -> Result<()> {
    let info = device.raw().info();
    let own = peak_bytes(run, structure, task, info, mesh)?;
    let place = memory_name(run, info);
    let all = mesh.world().exchange(&[&(own as u64).to_le_bytes(), place.as_bytes()].concat())?;
    let sharing = all
        .iter()
        .filter_map(|message| message.split_first_chunk())
        .filter(|(_, name)| *name == place.as_bytes());
    let (ranks, needed) = sharing.fold((0, 0_usize), |(ranks, sum), (bytes, _)| {
        (ranks + 1, sum.saturating_add(u64::from_le_bytes(*bytes) as usize))
    });
    if needed <= info.capacity {
        return Ok(());
    }
    let who = if ranks > 1 {
        format!("{ranks} ranks of this run need")
    } else {
        "this run needs".to_owned()
    };
    Err(Error::input(format!(
        "{who} {} of memory on {} ({}), which has {} free; lower train.micro_batch_size or data.sequence_length, \
         set recompute.blocks = \"all\", or spread the model over more GPUs in [parallel]",
        Bytes(needed),
        info.label,
        info.name,
        Bytes(info.capacity),
    )))
}

/// The same for ranks that draw on the same memory.
fn memory_name(run: &Run, info: &Info) -> String {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    // A launcher may show each rank its own GPU as number 0; only `run.gpus` makes ranks share one.
    let alone = info.target == Target::Cuda && run.run.gpus.is_empty();
    format!("{host} {} {}", info.label, if alone { std::process::id() } else { 0 })
}
