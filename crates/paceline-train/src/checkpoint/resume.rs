//! Finding the newest checkpoint that verifies, and putting its state back.

use paceline::Group;
use paceline::internal::{LossScale, ShardValues, Shards};
use paceline_device::compact;

use super::manifest::Fault;
use super::piece::{Kind, Rectangle};
use super::{Checkpoint, Store};
use crate::data::Position;
use crate::ranks::from_all;
use crate::step::Trainer;
use crate::{Error, Note, Result};

/// What a run's folder holds.
#[derive(Default)]
pub(crate) struct Search {
    /// `None` only if there is no checkpoint at all.
    pub checkpoint: Option<Checkpoint>,
    /// The steps of newer ones, which do not verify or hold ruined weights.
    pub damaged: Vec<u64>,
}

/// The newest checkpoint that verifies and is not marked as ruined, unless all are. All ranks call
/// this, share the work and get the same answer.
pub(crate) fn newest(store: &Store, world: &Group, note: Note<'_>) -> Result<Search> {
    let (mut damaged, mut causes) = (Vec::new(), Vec::new());
    // It lists the folder anew each time, since a run that is going may prune what it has listed.
    while let Some(step) = listed(store, world)?.into_iter().rfind(|it| !damaged.contains(it)) {
        match verified(store, step, world)? {
            Ok(checkpoint) => {
                for (step, cause) in damaged.iter().zip(causes) {
                    note(&format!(
                        "warning: the checkpoint of step {step} does not verify: {cause}"
                    ));
                }
                let ruined = on_first_rank(world, || store.ruined_steps())?;
                for &ruined in ruined.iter().filter(|&&it| it >= step) {
                    let fate = if ruined > step { "is passed over" } else { "has none before it" };
                    note(&format!(
                        "warning: the checkpoint of step {ruined} holds ruined weights, and {fate}."
                    ));
                }
                damaged.extend(ruined.into_iter().filter(|&it| it > step));
                damaged.sort_unstable();
                damaged.dedup();
                return Ok(Search { checkpoint: Some(checkpoint), damaged });
            }
            Err(_) if !listed(store, world)?.contains(&step) => {}
            Err(Fault::Damaged(cause)) => {
                damaged.push(step);
                causes.push(cause);
            }
            Err(other) => return Err(other.into()),
        }
    }
    if damaged.is_empty() {
        return Ok(Search::default());
    }
    Err(Error::input(format!(
        "no checkpoint verifies:\n  {}\nRestore one from a copy. To start over, choose another \
         run.dir or remove {}",
        causes.join("\n  "),
        store.root().display()
    )))
}

/// The steps of the checkpoints that a run may resume from.
fn listed(store: &Store, world: &Group) -> Result<Vec<u64>> {
    on_first_rank(world, || {
        let (mut steps, ruined) = (store.steps()?, store.ruined_steps()?);
        if steps.iter().any(|step| !ruined.contains(step)) {
            steps.retain(|step| !ruined.contains(step));
        }
        Ok(steps)
    })
}

/// Machines may see a shared folder differently for a while, so the first rank's view holds.
fn on_first_rank(world: &Group, list: impl FnOnce() -> Result<Vec<u64>>) -> Result<Vec<u64>> {
    let steps = if world.rank() == 0 { list() } else { Ok(Vec::new()) };
    Ok(from_all(world, &steps)?.into_iter().collect::<Result<Vec<_>>>()?.concat())
}

/// The checkpoint of `step`, or the first fault that any rank finds in it.
fn verified(store: &Store, step: u64, world: &Group) -> Result<Result<Checkpoint, Fault>> {
    let folder = store.folder(step);
    let own = match Checkpoint::open_as_one_of(&folder, world.rank(), world.size()) {
        Ok(it) if it.step() != step => {
            Err(Fault::damaged(&folder, format!("it holds step {}", it.step())))
        }
        opened => opened,
    };
    let faults = from_all(world, &own.as_ref().err().cloned())?;
    Ok(faults.into_iter().flatten().next().map_or(own, Err))
}

impl Checkpoint {
    /// Where the next step's samples start.
    pub(crate) fn position(&self) -> &Position {
        &self.manifest.position
    }

    /// Gives a trainer whose model was loaded from here the optimizer's state too, and returns
    /// where the next step's samples start. An optimizer whose state is not here starts afresh.
    pub(crate) fn restore(&self, trainer: &mut Trainer<'_>) -> Result<Position> {
        let manifest = &self.manifest;
        let (stored, mut updates) = (manifest.state.list(), manifest.updates);
        for (held, shard) in trainer.runner.model.trained().zip(trainer.optimizer.shard_states()?) {
            let rectangles = Rectangle::covering(held.parameter.placement(), &shard.range);
            if !shard.state_names.iter().all(|name| stored.contains(name)) {
                updates = 0;
                continue;
            }
            let read = |kind| self.rectangles(kind, &held.tensor.name, &rectangles);
            let all = shard.state_names.iter().map(|name| read(Kind::State(name)));
            match &shard.values {
                ShardValues::Floats { state, .. } => {
                    state
                        .iter()
                        .zip(all)
                        .try_for_each(|(it, values)| Ok::<_, Error>(it.write(&values?)?))?;
                }
                ShardValues::Compact { codes, .. } => {
                    let moments = all.collect::<Result<Vec<_>>>()?;
                    let moments = moments.first_chunk().map(|[first, second]| [&first[..], second]);
                    codes.write(&compact::pack(&read(Kind::Weights)?, moments))?;
                }
            }
        }
        let scale = manifest.loss_scale;
        let scale = scale.map(|it| LossScale { scale: it.scale, steady_steps: it.steady_steps });
        trainer.optimizer.resume(updates, scale);
        Ok(manifest.position.clone())
    }
}
