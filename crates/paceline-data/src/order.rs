//! Which sample comes next, as a function of a few counters.
//!
//! Checkpoints hold only a [`Position`], so this arithmetic is part of their format: a change to
//! it would make resumed runs repeat some samples and miss others.

use serde::{Deserialize, Serialize};

use super::fingerprint::Identity;

const FEISTEL_ROUNDS: u64 = 8;

/// How far training has come in each source. The default is the start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// The sources in use, in their order, and then any that were dropped on a resume.
    sources: Vec<Cursor>,
    /// The tokens of all samples taken, without padding, if the trainer has counted them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_seen: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Cursor {
    name: String,
    digest: String,
    /// Its share of the samples; all add up to 1.
    share: f64,
    /// The samples taken from it in all, over all epochs.
    taken: u64,
    /// Those taken since the shares last changed. New shares hold from then on, and no source
    /// has to catch up on the past.
    taken_at_share: u64,
}

impl Position {
    /// Lines the cursors up with `sources` and their shares. A source keeps its place under the
    /// same name, or else under the same content.
    pub(super) fn follow(&mut self, sources: &[(&Identity, f64)]) {
        let mut left: Vec<Option<Cursor>> = self.sources.drain(..).map(Some).collect();
        let mut claim = |wanted: &dyn Fn(&Cursor) -> bool| {
            (left.iter_mut()).find_map(|slot| slot.take_if(|cursor| wanted(cursor)))
        };
        let named: Vec<_> = (sources.iter())
            .map(|(source, _)| claim(&|cursor| cursor.name == source.name))
            .collect();
        let mut changed = false;
        for (&(source, share), cursor) in sources.iter().zip(named) {
            let cursor = cursor.or_else(|| claim(&|cursor| cursor.digest == source.digest));
            let (old_share, taken, taken_at_share) =
                cursor.map_or((0.0, 0, 0), |it| (it.share, it.taken, it.taken_at_share));
            changed |= old_share != share;
            self.sources.push(Cursor {
                name: source.name.clone(),
                digest: source.digest.clone(),
                share,
                taken,
                taken_at_share,
            });
        }
        let dropped = left.into_iter().flatten();
        (self.sources).extend(dropped.map(|cursor| Cursor { share: 0.0, ..cursor }));
        if changed {
            (self.sources.iter_mut()).for_each(|cursor| cursor.taken_at_share = 0);
        }
    }

    /// The samples taken from all sources so far.
    pub fn samples(&self) -> u64 {
        self.taken().sum()
    }

    /// The samples taken from each source so far.
    pub(super) fn taken(&self) -> impl Iterator<Item = u64> {
        self.sources.iter().map(|cursor| cursor.taken)
    }

    /// Moves on in the source furthest behind its share, the first of them in a tie. Returns that
    /// source and how many samples it had given before, or `None` if there is no source.
    pub(super) fn advance(&mut self) -> Option<(usize, u64)> {
        let taken: u64 = self.sources.iter().map(|it| it.taken_at_share).sum();
        // Counting the start as one makes the heaviest source the first, as in Megatron.
        let lead = |it: &Cursor| it.taken_at_share as f64 - it.share * taken.max(1) as f64;
        let (source, cursor) = (self.sources.iter_mut().enumerate())
            .filter(|(_, cursor)| cursor.share > 0.0)
            .min_by(|(_, a), (_, b)| lead(a).total_cmp(&lead(b)))?;
        cursor.taken_at_share += 1;
        cursor.taken += 1;
        Some((source, cursor.taken - 1))
    }
}

/// Where a permutation of `0..count`, a new one for each seed and epoch, sends `index`.
///
/// A Feistel network permutes the next power of four, and is applied again until the result is in
/// range: under four times on average, and with no table.
pub(super) fn shuffled(index: u64, count: u64, seed: u64, epoch: u64) -> u64 {
    let key = mix(mix(mix(seed) ^ epoch) ^ count);
    let half_bits = (u64::BITS - count.leading_zeros()).div_ceil(2);
    let mask = (1 << half_bits) - 1;
    let mut value = index;
    loop {
        let (mut left, mut right) = (value >> half_bits, value & mask);
        for round in 0..FEISTEL_ROUNDS {
            (left, right) = (right, left ^ (mix(key ^ (round << 32 | right)) & mask));
        }
        value = left << half_bits | right;
        if value < count {
            return value;
        }
    }
}

/// The output function of SplitMix64.
pub(super) fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
