//! What a rank saves, on the host: a copy of what is on its device, and offloaded state where it is.

use std::ops::Range;
use std::path::Path;

use bytemuck::Pod;
use memmap2::MmapMut;
use paceline::internal::{ShardState, ShardValues, Shards};
use paceline_device::{Bytes, Stored, compact};
use rayon::prelude::*;

use super::manifest::Seal;
use super::piece::{Kind, Rectangle};
use super::write::SealedFile;
use crate::hf::{FloatType, are_finite, safetensors_header};
use crate::step::Trainer;
use crate::{Error, Result};

/// No system has smaller pages.
const PAGE_BYTES: usize = 4096;
/// Few enough values to stay in the cache from their check to their write.
const CHUNK_VALUES: usize = 1 << 18;

pub(super) struct Snapshot {
    header: Vec<u8>,
    layout: Layout,
    /// Kept between saves, since faulting its pages in takes longer than the copy itself.
    memory: MmapMut,
}

#[derive(Default)]
struct Layout {
    parts: Vec<Part>,
    /// In the order of the file.
    runs: Vec<Run>,
    /// The size of the host's copy.
    bytes: usize,
}

/// Some of the optimizer's memory.
struct Part {
    source: Stored,
    /// Its bytes in the host's copy. They are none if it is on the host already.
    place: Range<usize>,
}

/// What the rank saves of one kind of one tensor.
struct Run {
    name: String,
    len: usize,
    /// The names and shapes of its rectangles.
    entries: Vec<(String, Vec<usize>)>,
    values: Values,
}

/// A file holds `f32` whatever form the state has, so that any run can resume from it.
enum Values {
    /// The index of their part.
    Floats(usize),
    /// The parts of the working weights and of their codes, and which value to decode.
    Compact([usize; 2], usize),
}

impl Layout {
    fn of(trainer: &Trainer<'_>) -> Result<Self> {
        let mut layout = Self::default();
        let shards = trainer.runner.model.trained().zip(trainer.optimizer.shard_states()?);
        for (held, ShardState { owned, state_names, values, .. }) in shards {
            let len = owned.len();
            if len == 0 {
                continue;
            }
            let values: Vec<Values> = match values {
                ShardValues::Floats { master, state } => {
                    let floats = |all: Stored| layout.add(&all, len).map(Values::Floats);
                    [master].into_iter().chain(state).map(floats).collect::<Result<_>>()?
                }
                ShardValues::Compact { working, codes } => {
                    let parts =
                        [layout.add(&working, len)?, layout.add(&codes, compact::words(len))?];
                    (0..=state_names.len()).map(|which| Values::Compact(parts, which)).collect()
                }
            };
            let rectangles = Rectangle::covering(held.parameter.placement(), &owned);
            let kinds =
                [Kind::Weights].into_iter().chain(state_names.iter().copied().map(Kind::State));
            for (kind, values) in kinds.zip(values) {
                let name = kind.of(&held.tensor.name);
                let entries =
                    rectangles.iter().map(|it| it.stored_as(name.clone(), &held.tensor.shape));
                layout.runs.push(Run { entries: entries.collect(), name, len, values });
            }
        }
        Ok(layout)
    }

    /// Adds the first `len` elements of `stored` as a part, and returns its index.
    fn add(&mut self, stored: &Stored, len: usize) -> Result<usize> {
        let source = stored.slice(0..len)?;
        let place = self.bytes..self.bytes + source.device_bytes();
        self.bytes = place.end.next_multiple_of(size_of::<f32>());
        self.parts.push(Part { source, place });
        Ok(self.parts.len() - 1)
    }
}

/// The host memory that the rank keeps for its saves.
pub(crate) fn host_copy_bytes(trainer: &Trainer<'_>) -> Result<usize> {
    Ok(if trainer.runner.run.run.save { Layout::of(trainer)?.bytes } else { 0 })
}

impl Snapshot {
    /// Takes address space for this rank's part, and no pages yet.
    pub fn of(trainer: &Trainer<'_>) -> Result<Self> {
        let layout = Layout::of(trainer)?;
        let memory = MmapMut::map_anon(layout.bytes).map_err(|cause| {
            let bytes = Bytes(layout.bytes);
            Error::failure(format!("cannot take {bytes} of host memory for saving: {cause}"))
        })?;
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        let entries: Vec<_> = layout.runs.iter().flat_map(|run| run.entries.clone()).collect();
        Ok(Self { header: safetensors_header(FloatType::F32, entries), layout, memory })
    }

    /// The number of values in it.
    pub fn values(&self) -> usize {
        self.layout.runs.iter().map(|run| run.len).sum()
    }

    /// The size of its file.
    pub fn bytes(&self) -> usize {
        self.header.len() + self.values() * size_of::<f32>()
    }

    /// Whether it is written from offloaded state itself, which then must not change meanwhile.
    pub fn borrows_state(&self) -> bool {
        self.layout.parts.iter().any(|part| part.source.on_device().is_none())
    }

    pub fn fault_in(&mut self) {
        self.memory.par_chunks_mut(PAGE_BYTES).for_each(|page| page[0] = 1);
    }

    /// Copies the device's state.
    pub fn take(&mut self) -> Result<()> {
        let mut parts = self.layout.parts.iter().filter(|part| !part.place.is_empty());
        Ok(parts.try_for_each(|it| it.source.read_into(&mut self.memory[it.place.clone()]))?)
    }

    /// Writes it to `path`, unless some value in it is infinite or NaN.
    pub fn write(&self, path: &Path) -> Result<Seal> {
        let mut file = SealedFile::create(path)?;
        file.append(&self.header)?;
        for Run { name, len, values, .. } in &self.layout.runs {
            for start in (0..*len).step_by(CHUNK_VALUES) {
                let chunk = self.chunk(values, start..(start + CHUNK_VALUES).min(*len))?;
                if !are_finite(&chunk) {
                    return Err(Error::failure(format!(
                        "{name} is no longer finite; lower optimizer.learning_rate"
                    )));
                }
                file.append(bytemuck::cast_slice(&chunk))?;
            }
        }
        file.finish()
    }

    fn chunk(&self, values: &Values, range: Range<usize>) -> Result<Vec<f32>> {
        match *values {
            Values::Floats(part) => self.elements(part, range),
            Values::Compact([working, codes], which) => {
                let words =
                    self.elements(codes, compact::words(range.start)..compact::words(range.end))?;
                Ok(compact::unpack(&self.elements(working, range)?, &words, which))
            }
        }
    }

    fn elements<T: Pod>(&self, part: usize, range: Range<usize>) -> Result<Vec<T>> {
        let Part { source, place } = &self.layout.parts[part];
        match source {
            Stored::Device(_) => {
                Ok(bytemuck::cast_slice(&self.memory[place.clone()])[range].to_vec())
            }
            Stored::Host(_) => Ok(source.slice(range)?.read()?),
        }
    }
}
