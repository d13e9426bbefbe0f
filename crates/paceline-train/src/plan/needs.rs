//! What a rank needs of its device and its host, and how much of its offloaded state has room to stay.

use paceline::Axis;
use paceline::nn::Storage;
use paceline_device::Info;

use super::dry_run::{blank_batch, rehearse};
use super::host::HostNeeds;
use crate::Result;
use crate::checkpoint::host_copy_bytes;
use crate::model::Structure;
use crate::run_file::Run;
use crate::step::Trainer;

/// The room is taken from an arena that is rounded down to one of at least this many steps. So a
/// card's profile gives the same room as the card itself, whose free memory varies a little.
const ARENA_STEPS: usize = 64;
/// How often the room is lowered by what gaps and estimates have added.
const CORRECTIONS: usize = 3;

/// What a rank is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Task {
    Train,
    Evaluate,
}

/// The arena's peak and the host's needs, from the task's first step on the dry back end.
pub(crate) fn needs(
    run: &Run,
    structure: &Structure,
    task: Task,
    place: (&Info, usize),
) -> Result<(usize, HostNeeds)> {
    let storage = if task == Task::Evaluate { Storage::Frozen } else { Storage::Trainable };
    rehearse(run, structure, place, storage, |runner, _| {
        let (batch, device) = (blank_batch(&runner)?, runner.model.device().clone());
        if task == Task::Evaluate {
            runner.evaluate(&batch)?;
            return Ok((device.peak_bytes(), HostNeeds::of(&runner, 0)));
        }
        let mut trainer = Trainer::new(runner)?;
        trainer.step(1, &batch)?;
        // A frozen stage keeps nothing for backward, so a validation can span more than a step.
        // A loader's buffers can leave other gaps in it, too.
        let may_differ =
            structure.architecture.is_tuned() || trainer.runner.model.loader().is_some();
        if may_differ && run.data.has_validation() {
            trainer.runner.evaluate(&batch)?;
        }
        Ok((device.peak_bytes(), HostNeeds::of(&trainer.runner, host_copy_bytes(&trainer)?)))
    })
}

/// `run`, with as much [room](Run::with_room) as `arena` bytes leave on world rank `rank`. All ranks
/// of a pipeline stage get the same, since they must start the same collectives.
pub(crate) fn filling(
    run: &Run,
    structure: &Structure,
    task: Task,
    (info, rank): (&Info, usize),
    arena: Option<usize>,
) -> Result<Run> {
    let Some(arena) = arena.filter(|_| !run.memory.offload.is_empty()) else {
        return Ok(run.clone());
    };
    let step = 1 << (arena / ARENA_STEPS).max(1).ilog2();
    let (arena, layout) = (arena / step * step, run.parallel.layout());
    // The first data rank has the most samples, and one of the outer tensor ranks the largest share.
    let first = rank - rank % layout.stride(Axis::Pipeline);
    let mut ranks = vec![first, first + (layout.tensor - 1) * layout.stride(Axis::Tensor)];
    ranks.dedup();
    let peak = |room: usize| {
        let of_rank = |&rank| Ok(needs(&run.with_room(room), structure, task, (info, rank))?.0);
        ranks
            .iter()
            .map(of_rank)
            .try_fold(0, |most, peak: Result<usize>| peak.map(|it| it.max(most)))
    };
    if peak(usize::MAX)? <= arena {
        return Ok(run.with_room(usize::MAX));
    }
    let mut room = arena.saturating_sub(peak(0)?);
    for _ in 0..CORRECTIONS {
        let excess = if room == 0 { 0 } else { peak(room)?.saturating_sub(arena) };
        if excess == 0 {
            return Ok(run.with_room(room));
        }
        room = room.saturating_sub(excess + step);
    }
    Ok(run.with_room(0))
}
