//! Finding the newest checkpoint that verifies, and putting its state back.

use paceline::Group;
use paceline::internal::{LossScale, Shards};

use super::manifest::Fault;
use super::piece::{Kind, Rectangle};
use super::read::{Agreed, Reader};
use super::{Checkpoint, Store};
use crate::data::Position;
use crate::ranks::from_all;
use crate::step::Trainer;
use crate::{Error, Note, Result};

/// The checkpoints that have failed to verify.
#[derive(Default)]
pub(crate) struct Rejected {
    steps: Vec<u64>,
    causes: Vec<String>,
    /// How many of them the user has been warned of.
    told: usize,
}

impl Rejected {
    /// Rejects the checkpoint of `step` if `fault` is damage. Any other fault is an error.
    fn add(&mut self, step: u64, fault: Fault) -> Result<()> {
        let Fault::Damaged(cause) = fault else { return Err(fault.into()) };
        self.steps.push(step);
        self.causes.push(cause);
        Ok(())
    }

    fn tell(&mut self, note: Note<'_>) {
        for (step, cause) in self.steps.iter().zip(&self.causes).skip(self.told) {
            note(&format!("warning: the checkpoint of step {step} does not verify: {cause}"));
        }
        self.told = self.steps.len();
    }

    /// Whether the tensors of a `checkpoint` that its [owner](Reader::Owner) has opened verify.
    /// Otherwise it is rejected. All ranks call this.
    pub fn accepts(&mut self, checkpoint: &Checkpoint, world: &Group) -> Result<bool> {
        match checkpoint.verify(world)? {
            Ok(()) => Ok(true),
            Err(fault) => self.add(checkpoint.step(), fault).map(|()| false),
        }
    }
}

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
    search(store, world, (Reader::Outsider, &mut Rejected::default()), note)
}

/// The same as far as that `reader` verifies, among those that are not `rejected` yet.
pub(crate) fn search(
    store: &Store,
    world: &Group,
    (reader, rejected): (Reader, &mut Rejected),
    note: Note<'_>,
) -> Result<Search> {
    // It lists the folder anew each time, since a run that is going may prune what it has listed.
    while let Some(step) =
        listed(store, world)?.into_iter().rfind(|it| !rejected.steps.contains(it))
    {
        match opened(store, step, world, reader)? {
            Ok(checkpoint) => {
                rejected.tell(note);
                let ruined = on_first_rank(world, || store.ruined_steps())?;
                for &ruined in ruined.iter().filter(|&&it| it >= step) {
                    let fate = if ruined > step { "is passed over" } else { "has none before it" };
                    note(&format!(
                        "warning: the checkpoint of step {ruined} holds ruined weights, and {fate}."
                    ));
                }
                let mut damaged = rejected.steps.clone();
                damaged.extend(ruined.into_iter().filter(|&it| it > step));
                damaged.sort_unstable();
                damaged.dedup();
                return Ok(Search { checkpoint: Some(checkpoint), damaged });
            }
            Err(_) if !listed(store, world)?.contains(&step) => {}
            Err(fault) => rejected.add(step, fault)?,
        }
    }
    if rejected.steps.is_empty() {
        return Ok(Search::default());
    }
    Err(Error::input(format!(
        "no checkpoint verifies:\n  {}\nRestore one from a copy. To start over, choose another \
         run.dir or remove {}",
        rejected.causes.join("\n  "),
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
fn opened(store: &Store, step: u64, world: &Group, reader: Reader) -> Agreed<Checkpoint> {
    let folder = store.folder(step);
    Ok(match Checkpoint::open_together(&folder, world, reader)? {
        Ok(it) if it.step() != step => {
            Err(Fault::damaged(&folder, format!("it holds step {}", it.step())))
        }
        opened => opened,
    })
}

impl Checkpoint {
    /// Where the next step's samples start.
    pub(crate) fn position(&self) -> &Position {
        &self.manifest.position
    }

    /// Gives a trainer its trained weights and the optimizer's state, and returns where the next
    /// step's samples start. Another optimizer than the checkpoint's starts afresh. Each rank reads only
    /// its own shards, and all must call this.
    pub(crate) fn restore(&self, trainer: &mut Trainer<'_>) -> Result<Position> {
        let manifest = &self.manifest;
        let wanted = trainer.runner.run.optimizer.state_names();
        let has_state = wanted.is_empty() || wanted == manifest.state.list();
        let shards = trainer.runner.model.trained().zip(trainer.optimizer.shard_states()?);
        for (index, (held, shard)) in shards.enumerate() {
            let rectangles = Rectangle::covering(held.parameter.placement(), &shard.range);
            let read = |kind| self.rectangles(kind, &held.tensor.name, &rectangles);
            let names = if has_state { shard.state_names } else { &[] };
            let weights = read(Kind::Weights)?;
            let state = names.iter().map(|name| read(Kind::State(name)));
            trainer.optimizer.load_shard(index, &weights, &state.collect::<Result<Vec<_>>>()?)?;
        }
        trainer.optimizer.share_weights()?;
        let scale = manifest.loss_scale;
        let scale = scale.map(|it| LossScale { scale: it.scale, steady_steps: it.steady_steps });
        trainer.optimizer.resume(if has_state { manifest.updates } else { 0 }, scale);
        Ok(manifest.position.clone())
    }
}
