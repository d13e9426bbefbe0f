//! Refuses a run that would not fit, before it allocates anything.

use std::collections::BTreeMap;

use paceline::{Device, Mesh};
use paceline_device::{Bytes, Info, Target};

use super::Trainer;
use crate::model::Structure;
use crate::plan::{Machine, blank_batch, cheapest_change, rehearse};
use crate::run_file::Run;
use crate::{Error, Result};

/// For a task that the planner cannot search for.
const GENERAL_ADVICE: &str = "Lower train.micro_batch_size or data.sequence_length, or spread the \
                              model over more GPUs in [parallel]";

/// What a rank is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    Train,
    Evaluate,
}

/// The ranks that draw on one memory.
#[derive(Default)]
struct Place {
    ranks: Vec<usize>,
    needed: usize,
}

/// The arena's peak, found by doing the task's first step on the dry back end.
fn peak_bytes(
    run: &Run,
    structure: &Structure,
    task: Task,
    info: &Info,
    rank: usize,
) -> Result<usize> {
    // Beyond this the run cannot fit, and its tokens may be too many for the host.
    let tokens = (run.micro_batch_size() * structure.sequence_length) as f64;
    let one_activation = 2.0 * tokens * structure.config.hidden as f64 / run.parallel.tensor as f64;
    if one_activation > info.capacity as f64 {
        return Ok(one_activation as usize);
    }
    rehearse(run, structure, (info, rank), |runner, _| {
        let (batch, device) = (blank_batch(&runner)?, runner.model.device().clone());
        match task {
            Task::Train => Trainer::new(runner)?.step(1, &batch).map(drop),
            Task::Evaluate => runner.evaluate(&batch).map(drop),
        }?;
        Ok(device.peak_bytes())
    })
}

/// Refuses a run that would not fit, counting together the ranks that share a memory. All ranks
/// give the same refusal, which one of them words.
pub(super) fn check(
    run: &Run,
    structure: &Structure,
    task: Task,
    device: &Device,
    mesh: &Mesh,
) -> Result<()> {
    let (info, world) = (device.raw().info(), mesh.world());
    let own = [peak_bytes(run, structure, task, info, world.rank())?, info.capacity];
    let message = [bytemuck::bytes_of(&own), memory_name(run, info).as_bytes()].concat();
    let messages = world.exchange(&message)?;
    let (mut places, mut capacities) = (BTreeMap::<_, Place>::new(), Vec::new());
    for (rank, message) in messages.iter().enumerate() {
        let (numbers, name) = message.split_at(size_of_val(&own));
        let [peak, capacity]: [usize; 2] = bytemuck::pod_read_unaligned(numbers);
        let place = places.entry(name).or_default();
        place.ranks.push(rank);
        place.needed = place.needed.saturating_add(peak);
        capacities.push(capacity);
    }
    let lack = |place: &&Place| place.needed.saturating_sub(capacities[place.ranks[0]]);
    let Some(place) = places.values().max_by_key(lack).filter(|place| lack(place) > 0) else {
        return Ok(());
    };
    let speaks = world.rank() == place.ranks[0];
    let words = if speaks { refusal(run, structure, task, info, place) } else { String::new() };
    Err(Error::input(String::from_utf8_lossy(&world.exchange(words.as_bytes())?.concat())))
}

fn refusal(run: &Run, structure: &Structure, task: Task, info: &Info, place: &Place) -> String {
    let who = match place.ranks[..] {
        [_] if run.parallel.ranks() == 1 => "this run needs".to_owned(),
        [rank] => format!("rank {rank} needs"),
        _ => format!("{} ranks of this run need", place.ranks.len()),
    };
    let search = || {
        let machine = Machine::of_device(info, Some(place.ranks.len()))?;
        cheapest_change(run, &structure.config, &machine)
    };
    let advice = (task == Task::Train).then(search).and_then(Result::ok);
    format!(
        "{who} {} of memory on {} ({}), which has {} free.\n{}",
        Bytes(place.needed),
        info.label,
        info.name,
        Bytes(info.capacity),
        advice.as_deref().unwrap_or(GENERAL_ADVICE),
    )
}

/// The same for ranks that draw on the same memory.
fn memory_name(run: &Run, info: &Info) -> String {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    // A launcher may show each rank its own GPU as number 0; only `run.gpus` makes ranks share one.
    let alone = info.target == Target::Cuda && run.run.gpus.is_empty();
    format!("{host} {} {}", info.label, if alone { std::process::id() } else { 0 })
}
