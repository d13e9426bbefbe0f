//! Finding the newest checkpoint that verifies, and putting its state back.

use paceline::Group;
use paceline::internal::LossScale;

use super::manifest::Fault;
use super::piece::{Kind, Rectangle};
use super::save::has_moments;
use super::{Checkpoint, Store, from_all};
use crate::data::Position;
use crate::launch::Note;
use crate::trainer::Trainer;
use crate::{Error, Result};

/// What a run's folder holds.
#[derive(Default)]
pub(crate) struct Search {
    /// `None` only if there is no checkpoint at all.
    pub checkpoint: Option<Checkpoint>,
    /// The steps of newer ones, which do not verify.
    pub damaged: Vec<u64>,
}

/// The newest checkpoint that verifies. All ranks call this, share the work and get the same answer.
pub(crate) fn newest(store: &Store, world: &Group, note: Note<'_>) -> Result<Search> {
    // Machines may see a shared folder differently for a while, so the first rank's view holds.
    let steps = if world.rank() == 0 { store.steps()? } else { Vec::new() };
    let (mut damaged, mut faults) = (Vec::new(), Vec::new());
    for step in from_all(world, &steps)?.concat().into_iter().rev() {
        let folder = store.folder(step);
        let (checkpoint, fault) =
            match Checkpoint::open_as_one_of(&folder, world.rank(), world.size()) {
                Ok(checkpoint) if checkpoint.step() == step => (Some(checkpoint), None),
                Ok(it) => {
                    (None, Some(Fault::damaged(&folder, format!("it holds step {}", it.step()))))
                }
                Err(fault) => (None, Some(fault)),
            };
        match from_all(world, &fault)?.into_iter().flatten().next() {
            Some(Fault::Damaged(cause)) => faults.push(cause),
            Some(newer) => return Err(newer.into()),
            None => {
                for (step, cause) in damaged.iter().zip(faults) {
                    note(&format!(
                        "warning: the checkpoint of step {step} does not verify: {cause}"
                    ));
                }
                return Ok(Search { checkpoint, damaged });
            }
        }
        damaged.push(step);
    }
    if faults.is_empty() {
        return Ok(Search::default());
    }
    Err(Error::input(format!(
        "no checkpoint verifies:\n  {}\nRestore one from a copy. To start over, choose another \
         run.dir or remove {}",
        faults.join("\n  "),
        store.root().display()
    )))
}

impl Checkpoint {
    /// Gives a trainer whose model was loaded from here the optimizer's state too, and returns
    /// where the next step's samples start. A change from SGD starts AdamW afresh.
    pub(crate) fn restore(&self, trainer: &mut Trainer<'_>) -> Result<Position> {
        let manifest = &self.manifest;
        let states = trainer.optimizer.shard_states()?;
        let held = trainer.runner.model.held().iter().filter(|_| manifest.has_moments);
        for (held, state) in held.zip(states) {
            let rectangles = Rectangle::covering(held.member.parameter.placement(), &state.range);
            for (&kind, moment) in Kind::ALL[1..].iter().zip(&state.moments) {
                moment.write(&self.rectangles(kind, &held.tensor.name, &rectangles)?)?;
            }
        }
        let scale = manifest.loss_scale;
        let scale = scale.map(|it| LossScale { scale: it.scale, steady_steps: it.steady_steps });
        let is_afresh = has_moments(trainer) && !manifest.has_moments;
        trainer.optimizer.resume(if is_afresh { 0 } else { manifest.updates }, scale);
        Ok(manifest.position.clone())
    }
}
