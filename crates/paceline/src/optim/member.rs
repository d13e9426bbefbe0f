//! A parameter as one rank's optimizer sees it, and its place in the whole model.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

use crate::{Axis, Error, Group, Mesh, Parameter, Result};

/// Tied copies are compared in this many of their first weights.
const COMPARED_WEIGHTS: usize = 4096;

pub(super) struct Member {
    pub parameter: Parameter,
    /// Its index among the parameters of all pipeline stages.
    pub slot: usize,
    /// The index of its group's rule.
    pub group: usize,
}

pub(super) fn is_tied_across_stages(parameter: &Parameter) -> bool {
    parameter.replicated_over().contains(&Axis::Pipeline)
}

impl Member {
    /// Whether backward leaves only a part of its gradient, even for this rank's samples.
    pub fn is_incomplete(&self) -> bool {
        is_tied_across_stages(&self.parameter)
            || self.parameter.existing_twin().is_some()
            || self.parameter.placement().partial.is_some()
    }

    /// Whether an earlier rank updates the same weights. Data ranks never do: they each update a shard.
    pub fn is_copy(&self, mesh: &Mesh) -> bool {
        let is_later = |&axis: &Axis| axis != Axis::Data && mesh.group(axis).rank() > 0;
        self.parameter.replicated_over().iter().any(is_later)
    }

    /// The start of this rank's shard that no earlier rank updates too. Over all ranks, these
    /// ranges hold each weight of the model once.
    pub fn owned(&self, mesh: &Mesh) -> Result<Range<usize>> {
        let (shard, placement) = (self.parameter.shard()?.range, self.parameter.placement());
        let rows = if self.is_copy(mesh) { 0 } else { placement.owned_rows };
        Ok(shard.start..(rows * placement.columns.len()).clamp(shard.start, shard.end))
    }
}

/// Numbers the parameters of all ranks of `pipeline` in rank order. It gives this rank's slots and
/// the count of all. A tied copy on the last rank has its original's slot.
pub(super) fn number(parameters: &[Parameter], pipeline: &Group) -> Result<(Vec<usize>, usize)> {
    let own: Vec<u8> = parameters.iter().map(|it| is_tied_across_stages(it).into()).collect();
    let ranks = pipeline.exchange(&own)?;
    let (mut slots, mut count) = (Vec::new(), 0);
    for (rank, ties) in ranks.iter().enumerate() {
        let mut originals = (0..ranks[0].len()).filter(|&slot| ranks[0][slot] == 1);
        for &tied in ties {
            let original = if tied == 1 && rank > 0 { originals.next() } else { None };
            if rank == pipeline.rank() {
                slots.push(original.unwrap_or(count));
            }
            count += usize::from(original.is_none());
        }
    }
    Ok((slots, count))
}

/// Checks that the two ends of the pipeline have made the same tied parameters. Otherwise each
/// would go on training weights of its own.
pub(super) fn check_ties(members: &[Member], mesh: &Mesh) -> Result<()> {
    let mut digest = DefaultHasher::new();
    for Member { parameter, .. } in members.iter().filter(|it| is_tied_across_stages(&it.parameter))
    {
        if mesh.embedding().size() == 1 {
            let reason = format!(
                "a {parameter:?} is tied across stages; it belongs on the first and the last rank \
                 of a pipeline, in Optimizer::distributed with their mesh"
            );
            return Err(Error::invalid("optimizer", reason));
        }
        digest.write_usize(parameter.len());
        let weights = parameter.fetch()?;
        digest.write(&weights.slice(0..weights.len().min(COMPARED_WEIGHTS))?.read::<u8>()?);
    }
    // The ends' own group would have to connect for this, even in a model without ties.
    let digests = mesh.pipeline().exchange(&digest.finish().to_le_bytes())?;
    if digests.first() == digests.last() {
        return Ok(());
    }
    let reason = "the parameters that are tied across stages differ between the first and the last \
                  rank; make them on both, with the same seed and Init::scope";
    Err(Error::invalid("optimizer", reason))
}
