//! Samples of examples: which examples each holds, and its tokens.

use std::hash::Hasher;
use std::path::Path;
use std::sync::Arc;

use paceline_files::Result;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::fit::{self, Item, WINDOW};
use super::store::{Marked, Store};
use super::table::{Table, Writer, read_summary, write_summary};
use crate::batch::{Batch, NO_TARGET, Pair};
use crate::cache::{self, Key};
use crate::selection::Selection;
use crate::{Holds, Progress, order};

/// The examples' numbers, sample after sample.
const MEMBERS: &str = "members";
/// For each sample: where its members start and end, and its targets.
const SAMPLES: &str = "samples";
/// The epoch whose permutation orders the examples for packing. No run gets that far.
const PACKING_EPOCH: u64 = u64::MAX;

/// Which examples become samples, and how.
#[derive(Hash)]
pub(crate) struct Arrangement {
    pub examples: Selection,
    /// Whether a sample takes more than one.
    pub packs: bool,
    /// Shuffles them before they are packed, since files are often sorted.
    pub seed: Option<u64>,
}

/// What all the samples hold. A pair counts as one example.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub samples: u64,
    pub examples: u64,
    /// Without padding.
    pub tokens: u64,
    pub targets: u64,
    /// A hash of the examples, and of the samples that they lie in.
    pub digest: u64,
}

pub(crate) struct Packed {
    store: Arc<Store>,
    members: Table<8>,
    samples: Table<24>,
    pub totals: Totals,
    padding_id: i32,
}

impl Packed {
    /// The samples, from the cache or else packed now.
    pub fn open(
        cache_dir: &Path,
        store: &Arc<Store>,
        arrangement: &Arrangement,
        padding_id: u32,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let key =
            Key::of(("samples", fit::VERSION, store.request, arrangement), store.counts.digest);
        let load = |folder: &Path| -> Result<Self> {
            let totals: Totals = read_summary(folder)?;
            Ok(Self {
                store: Arc::clone(store),
                members: Table::open(&folder.join(MEMBERS), totals.examples)?,
                samples: Table::open(&folder.join(SAMPLES), totals.samples)?,
                totals,
                padding_id: padding_id as i32,
            })
        };
        cache::entry(cache_dir, key, progress, load, |folder, _| write(folder, store, arrangement))
    }

    pub fn holds(&self) -> Holds {
        self.store.holds
    }

    pub fn has_chats(&self) -> bool {
        self.store.counts.has_chats
    }

    /// A sample's targets and examples. No token is read for that.
    pub fn counts(&self, sample: u64) -> Result<(u64, u64)> {
        let [start, end, targets] = self.samples.numbers(sample)?;
        Ok((targets, end.saturating_sub(start)))
    }

    /// Adds a sample to `batch`, which has positions.
    pub fn append(&self, sample: u64, batch: &mut Batch) -> Result<()> {
        let [start, end, _] = self.samples.numbers(sample)?;
        let members = self.members.read(start..end)?.into_iter().map(u64::from_le_bytes);
        let members = members.map(|number| self.store.read(number)).collect::<Result<Vec<_>>>()?;
        let mut places = [Vec::new(), Vec::new()];
        for (side, places) in places[..self.holds().sequences_per_sample()].iter_mut().enumerate() {
            let end = batch.inputs.len() + self.store.sequence_length;
            for member in &members {
                places.push(batch.inputs.len()..batch.inputs.len() + member[side].len());
                append_example(&member[side], batch);
            }
            if batch.inputs.len() > end {
                return Err(self.members.damaged());
            }
            batch.inputs.resize(end, self.padding_id);
            batch.targets.resize(end, NO_TARGET);
            batch.positions.iter_mut().for_each(|positions| positions.resize(end, 0));
        }
        let [chosen, rejected] = places;
        let pairs = chosen.into_iter().zip(rejected);
        batch.pairs.extend(pairs.map(|(chosen, rejected)| Pair { chosen, rejected }));
        Ok(())
    }
}

fn append_example(tokens: &[Marked], batch: &mut Batch) {
    let target = |next: &Marked| if next.is_target { next.id } else { NO_TARGET };
    batch.inputs.extend(tokens.iter().map(|token| token.id));
    batch.targets.extend(tokens.iter().skip(1).map(target).chain([NO_TARGET]));
    batch.positions.iter_mut().for_each(|positions| positions.extend(0..tokens.len() as i32));
}

/// Packs the examples, a window at a time.
fn write(folder: &Path, store: &Store, arrangement: &Arrangement) -> Result<()> {
    let Arrangement { examples, packs, seed } = arrangement;
    let mut members = Writer::create(folder.join(MEMBERS))?;
    let mut samples = Writer::create(folder.join(SAMPLES))?;
    let (mut totals, mut digest) = (Totals::default(), XxHash64::with_seed(store.counts.digest));
    let (count, mut window) = (examples.count(), Vec::new());
    let size = |items: &[Item]| items.iter().flat_map(|item| item.tokens).sum::<u64>();
    for first in (0..count).step_by(WINDOW) {
        let end = count.min(first + WINDOW as u64);
        for place in first..end {
            let place =
                seed.map_or(place, |seed| order::shuffled(place, count, seed, PACKING_EPOCH));
            window.push(store.item(examples.get(place))?);
        }
        let mut packed = match packs {
            true => fit::pack(&window, store.sequence_length as u64),
            false => window.iter().map(|&item| vec![item]).collect(),
        };
        // The emptiest sample is filled up from the next window.
        let emptiest = (0..packed.len()).min_by_key(|&sample| size(&packed[sample]));
        let carried = emptiest.filter(|_| *packs && end < count);
        window = carried.map(|sample| packed.remove(sample)).unwrap_or_default();
        for items in packed {
            let (start, targets) = (totals.examples, items.iter().map(|item| item.targets).sum());
            totals.samples += 1;
            totals.examples += items.len() as u64;
            totals.tokens += size(&items);
            totals.targets += targets;
            samples.numbers([start, totals.examples, targets])?;
            digest.write_u64(totals.examples);
            for Item { number, .. } in items {
                members.numbers([number])?;
                digest.write_u64(number);
            }
        }
    }
    members.finish()?;
    samples.finish()?;
    write_summary(folder, &Totals { digest: digest.finish(), ..totals })
}
