//! The one host copy of what a rank saves, laid out as its file is.

use std::ops::Range;
use std::path::Path;

use memmap2::MmapMut;
use paceline::internal::{ShardState, Shards};
use paceline_device::{Buffer, Bytes};
use rayon::prelude::*;

use super::manifest::Seal;
use super::piece::{Kind, Rectangle};
use super::write::SealedFile;
use crate::hf::{FloatType, are_finite, safetensors_header};
use crate::model::Held;
use crate::step::Trainer;
use crate::{Error, Result};

/// No system has smaller pages.
const PAGE_BYTES: usize = 4096;
/// Few enough values to stay in the cache from their check to their write.
const CHUNK_VALUES: usize = 1 << 18;

pub(super) struct Snapshot {
    header: Vec<u8>,
    runs: Vec<Run>,
    /// Kept between saves, since faulting its pages in takes longer than the copy itself.
    memory: MmapMut,
}

/// What the rank saves of one kind of one tensor.
struct Run {
    name: String,
    source: Buffer,
    /// Its bytes in the host's copy.
    place: Range<usize>,
}

/// Each parameter that the rank saves some of, with its state.
fn owned_shards<'a>(
    trainer: &'a Trainer<'_>,
) -> Result<impl Iterator<Item = (&'a Held, ShardState)>> {
    let shards = trainer.runner.model.trained().zip(trainer.optimizer.shard_states()?);
    Ok(shards.filter(|(_, shard)| !shard.owned.is_empty()))
}

/// The host memory that the rank keeps for its saves.
pub(crate) fn host_copy_bytes(trainer: &Trainer<'_>) -> Result<usize> {
    let values =
        owned_shards(trainer)?.map(|(_, shard)| shard.owned.len() * (1 + shard.state.len()));
    Ok(if trainer.runner.run.run.save { values.sum::<usize>() * size_of::<f32>() } else { 0 })
}

impl Snapshot {
    /// Takes address space for this rank's part, and no pages yet.
    pub fn of(trainer: &Trainer<'_>) -> Result<Self> {
        let (mut runs, mut stored, mut end) = (Vec::new(), Vec::new(), 0);
        for (held, ShardState { owned, master, state, .. }) in owned_shards(trainer)? {
            let rectangles = Rectangle::covering(held.parameter.placement(), &owned);
            let state = state.into_iter().map(|(name, buffer)| (Kind::State(name), buffer));
            for (kind, buffer) in [(Kind::Weights, master)].into_iter().chain(state) {
                let (name, source) = (kind.of(&held.tensor.name), buffer.slice(0..owned.len())?);
                let shape = &held.tensor.shape;
                stored.extend(rectangles.iter().map(|it| it.stored_as(name.clone(), shape)));
                let place = end..end + source.bytes();
                end = place.end;
                runs.push(Run { name, source, place });
            }
        }
        let memory = MmapMut::map_anon(end).map_err(|cause| {
            Error::failure(format!("cannot take {} of host memory for saving: {cause}", Bytes(end)))
        })?;
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        Ok(Self { header: safetensors_header(FloatType::F32, stored), runs, memory })
    }

    /// The number of values in it.
    pub fn values(&self) -> usize {
        self.memory.len() / size_of::<f32>()
    }

    /// The size of its file.
    pub fn bytes(&self) -> usize {
        self.header.len() + self.memory.len()
    }

    pub fn fault_in(&mut self) {
        self.memory.par_chunks_mut(PAGE_BYTES).for_each(|page| page[0] = 1);
    }

    /// Copies the device's state. This is all that training has to wait for.
    pub fn take(&mut self) -> Result<()> {
        let copy = |run: &Run| run.source.read_into(&mut self.memory[run.place.clone()]);
        Ok(self.runs.iter().try_for_each(copy)?)
    }

    /// Writes the copy to `path`, unless some value in it is infinite or NaN.
    pub fn write(&self, path: &Path) -> Result<Seal> {
        let mut file = SealedFile::create(path)?;
        file.append(&self.header)?;
        for Run { name, place, .. } in &self.runs {
            for bytes in self.memory[place.clone()].chunks(CHUNK_VALUES * size_of::<f32>()) {
                if !are_finite(bytemuck::cast_slice(bytes)) {
                    return Err(Error::failure(format!(
                        "{name} is no longer finite; lower optimizer.learning_rate"
                    )));
                }
                file.append(bytes)?;
            }
        }
        file.finish()
    }
}
