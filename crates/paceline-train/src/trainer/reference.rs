//! DPO's reference: the model that the run starts from scores every pair once, before the model
//! that is trained takes any memory. The scores are kept beside the checkpoints.

use std::collections::HashSet;
use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use paceline::Mesh;
use twox_hash::XxHash64;

use super::validation::validation_sets;
use super::{Event, Report, Runner};
use crate::data::{Corpus, Position, SampleId};
use crate::pairs::{self, Reference};
use crate::ranks::from_all;
use crate::run_file::Run;
use crate::step::share;
use crate::{Error, Result};

/// How far another device or precision may move a sum of log-probabilities: by this share of it,
/// and by this much more.
const ROUNDING: [f64; 2] = [0.05, 0.1];

/// The samples whose pairs need a score, in batches no larger than a step's.
pub(super) struct Wanted<'a> {
    run: &'a Run,
    corpus: &'a Corpus,
    batches: Vec<Vec<SampleId>>,
}

impl<'a> Wanted<'a> {
    /// The validation data, and the samples of `steps`, which `position` stands before.
    pub fn new(
        run: &'a Run,
        corpus: &'a Corpus,
        mut position: Position,
        steps: Range<u64>,
    ) -> Self {
        let (size, mut seen) = (run.train.batch_size, HashSet::new());
        let taken = steps.flat_map(|step| run.samples_of(step, corpus, &mut position));
        let distinct = taken.filter(|sample| seen.insert(*sample));
        let training: Vec<_> = distinct.take(corpus.epoch_samples() as usize).collect();
        let sets = validation_sets(run, corpus).into_iter().map(|set| set.samples);
        let in_batches =
            |set: Vec<SampleId>| set.chunks(size).map(<[_]>::to_vec).collect::<Vec<_>>();
        Self { run, corpus, batches: sets.chain([training]).flat_map(in_batches).collect() }
    }

    /// Adds what `reference` lacks, and says whether it lacked anything. Only then does it call
    /// `start`, for the model that the run starts from. All ranks call this.
    pub fn complete<'b>(
        &self,
        reference: &mut Reference,
        mesh: &Mesh,
        start: impl FnOnce() -> Result<Runner<'b>>,
        report: Report<'_>,
    ) -> Result<bool> {
        let mut batches = self.lacking(reference, mesh)?;
        if batches.is_empty() {
            return Ok(false);
        }
        // One batch that has its scores is scored again, to see that this is still that model.
        let known = (0..self.batches.len()).find(|at| batches.binary_search(at).is_err());
        batches.splice(0..0, known);

        let (runner, total) = (start()?, batches.len() as u64);
        for (done, at) in (1..).zip(batches) {
            let samples = &self.batches[at];
            let batch = self.corpus.read_share(samples, runner.share(samples.len()))?;
            let own = batch.pairs.iter().zip(runner.log_probabilities(&batch)?);
            let own =
                own.map(|(pair, scores)| (pairs::key(&batch, pair), scores.map(f64::to_bits)));
            let all = from_all(mesh.world(), &own.collect::<Vec<_>>())?.into_iter().flatten();
            self.add(reference, all.map(|(key, bits)| (key, bits.map(f64::from_bits))))?;
            report(Event::Reference { done, total });
        }
        Ok(true)
    }

    /// The batches in which any rank finds a pair that `reference` lacks, in order.
    fn lacking(&self, reference: &Reference, mesh: &Mesh) -> Result<Vec<usize>> {
        let mut own = Vec::new();
        for (at, samples) in self.batches.iter().enumerate() {
            let share = share(samples.len(), mesh.data().rank(), mesh.data().size());
            let is_scored = !reference.is_empty() && {
                let batch = self.corpus.read_share(samples, share)?;
                batch.pairs.iter().all(|pair| reference.contains_key(&pairs::key(&batch, pair)))
            };
            own.extend((!is_scored).then_some(at));
        }
        let mut all = from_all(mesh.world(), &own)?.concat();
        all.sort_unstable();
        all.dedup();
        Ok(all)
    }

    /// A pair that has its scores keeps them.
    fn add(
        &self,
        reference: &mut Reference,
        scored: impl Iterator<Item = (u64, [f64; 2])>,
    ) -> Result<()> {
        let (mut moved, mut allowed) = (0.0, 0.0);
        for (key, scores) in scored {
            if !scores.iter().all(|score| score.is_finite()) {
                return Err(Error::failure(
                    "the model that the run starts from gives a pair no finite log-probability; \
                     its weights are damaged, or train.precision is too narrow for it",
                ));
            }
            for (kept, score) in reference.entry(key).or_insert(scores).iter().zip(scores) {
                moved += (kept - score).abs();
                allowed += ROUNDING[0] * kept.abs() + ROUNDING[1];
            }
        }
        if moved > allowed {
            let cause = "some pairs have no score from DPO's reference yet, and this is no longer \
                         the model that the run started from; put that back, or choose another run.dir";
            return Err(self.run.error_at("model.from", cause));
        }
        Ok(())
    }
}

/// The file holds little-endian 64-bit words: for each pair its key and its two scores, and then a
/// checksum.
fn path(run: &Run) -> PathBuf {
    run.run.dir.join(".paceline-reference")
}

/// The scores that `run` has kept. They can be made again, so a damaged file counts as none.
pub(super) fn stored(run: &Run) -> Reference {
    let bytes = fs::read(path(run)).unwrap_or_default();
    let whole = bytes.split_last_chunk().filter(|(rest, sum)| checksum(rest) == **sum);
    let words = whole.map_or(&[][..], |(rest, _)| rest.as_chunks().0);
    let pair = |&[key, chosen, rejected]: &[[u8; 8]; 3]| {
        (u64::from_le_bytes(key), [chosen, rejected].map(f64::from_le_bytes))
    };
    words.as_chunks().0.iter().map(pair).collect()
}

pub(super) fn store(run: &Run, reference: &Reference) -> Result<()> {
    let words = reference.iter().flat_map(|(key, [chosen, rejected])| {
        [key.to_le_bytes(), chosen.to_le_bytes(), rejected.to_le_bytes()]
    });
    let mut bytes: Vec<u8> = words.flatten().collect();
    bytes.extend(checksum(&bytes));
    fs::write(path(run), bytes).map_err(|cause| Error::writing(&path(run), cause))
}

fn checksum(bytes: &[u8]) -> [u8; 8] {
    XxHash64::oneshot(0, bytes).to_le_bytes()
}
