//! Chooses which examples share a sequence.
//!
//! A sequence takes examples in their order while there is plenty of room, so that it is a fair
//! sample of them, and is then closed with those that fit best. Best fit alone leaves a gap of half
//! the shortest example in most sequences, so two that fill the room exactly are preferred.
//!
//! Resumed runs rely on these choices. A change to them is noticed as a change of the data.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// Raised whenever the same examples would be packed otherwise than before.
pub(super) const VERSION: u64 = 1;
/// The examples that are chosen among at a time.
pub(super) const WINDOW: usize = 16 << 10;
/// The candidates that are tried for the room that is left.
const MOST_TRIES: usize = 256;

/// An example, or a pair.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Item {
    /// Which one it is in its source.
    pub number: u64,
    /// What it takes of a sample's first sequence, and a pair also of the second.
    pub tokens: [u64; 2],
    pub targets: u64,
}

impl Item {
    fn length(&self) -> u64 {
        self.tokens[0].max(self.tokens[1])
    }
}

/// Packs `window` into samples with sequences of `capacity` tokens, which no item exceeds. Samples,
/// and the items in each, are in the window's order.
pub(super) fn pack(window: &[Item], capacity: u64) -> Vec<Vec<Item>> {
    let (mut pool, mut samples) = (Pool::new(window), Vec::new());
    while !pool.waiting.is_empty() {
        let (mut places, mut used) = (Vec::new(), [0, 0]);
        while let Some(place) = pool.take(used.map(|used| capacity - used)) {
            used = [0, 1].map(|side| used[side] + window[place].tokens[side]);
            places.push(place);
        }
        assert!(!places.is_empty(), "an example is longer than a sequence");
        places.sort_unstable();
        samples.push(places);
    }
    samples.sort_unstable();
    samples.iter().map(|places| places.iter().map(|&place| window[place]).collect()).collect()
}

/// The items that have no sample yet, by their places in the window.
struct Pool<'a> {
    window: &'a [Item],
    waiting: BTreeSet<usize>,
    by_length: BTreeMap<u64, VecDeque<usize>>,
}

impl<'a> Pool<'a> {
    fn new(window: &'a [Item]) -> Self {
        let mut by_length = BTreeMap::<_, VecDeque<_>>::new();
        for (place, item) in window.iter().enumerate() {
            by_length.entry(item.length()).or_default().push_back(place);
        }
        Self { window, waiting: (0..window.len()).collect(), by_length }
    }

    /// The next item for a sample with `rooms` left in its two sequences, if any fits.
    fn take(&mut self, rooms: [u64; 2]) -> Option<usize> {
        let (&longest, _) = self.by_length.last_key_value()?;
        let (room, is_of_pairs) = (rooms[0].min(rooms[1]), self.window[0].tokens[1] > 0);
        let place = match (room >= 2 * longest, is_of_pairs) {
            (true, _) => *self.waiting.first()?,
            (false, true) => self.best_pair(rooms)?,
            (false, false) => *self.by_length[&self.best_fit(room)?].front()?,
        };
        let length = self.window[place].length();
        let places = self.by_length.get_mut(&length)?;
        places.remove(places.binary_search(&place).ok()?);
        if places.is_empty() {
            self.by_length.remove(&length);
        }
        self.waiting.remove(&place);
        Some(place)
    }

    /// The pair that leaves the least in the roomier sequence. It is sought among the longest that
    /// may fit, and the longest that must.
    fn best_pair(&self, rooms: [u64; 2]) -> Option<usize> {
        let longest_within = |room: u64| {
            self.by_length.range(..=room).rev().flat_map(|(_, places)| places).take(MOST_TRIES)
        };
        let left = |&place: &usize| {
            let [first, second] = self.window[place].tokens;
            Some((rooms[0].checked_sub(first)?.max(rooms[1].checked_sub(second)?), place))
        };
        let tried = rooms.into_iter().flat_map(longest_within);
        tried.filter_map(left).min().map(|(_, place)| place)
    }

    /// The greatest length that fills `room`, alone or with a second, or else that fits in it.
    fn best_fit(&self, room: u64) -> Option<u64> {
        let mut fitting = self.by_length.range(..=room).rev().map(|(&length, _)| length);
        let fills = |&length: &u64| {
            let rest = room - length;
            let others = self.by_length.get(&rest).map_or(0, VecDeque::len);
            rest == 0 || others > usize::from(rest == length)
        };
        fitting.clone().take(MOST_TRIES).find(fills).or_else(|| fitting.next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::order::mix;

    /// The share of padding, after checking that each item is packed once and within the capacity.
    fn padding(count: u64, capacity: u64, tokens: impl Fn(u64) -> [u64; 2]) -> f64 {
        let item = |number| Item { number, tokens: tokens(number), targets: 1 };
        let window: Vec<Item> = (0..count).map(item).collect();
        let samples = pack(&window, capacity);
        let used =
            |items: &[Item], side: usize| items.iter().map(|it| it.tokens[side]).sum::<u64>();
        assert!(samples.iter().all(|sample| used(sample, 0).max(used(sample, 1)) <= capacity));
        let mut packed = samples.concat();
        packed.sort_by_key(|item| item.number);
        assert_eq!(packed, window);
        1.0 - used(&window, 0) as f64 / (samples.len() as u64 * capacity) as f64
    }

    #[test]
    fn little_is_wasted_even_if_no_example_is_short() {
        let bell = |number| [100 + mix(number) % 120 + mix(!number) % 120, 0];
        assert!(padding(1300, 2048, bell) < 0.01);
        assert!(padding(2000, 2048, |number| [2 + mix(number) % 2047, 0]) < 0.02);
        assert_eq!(padding(64, 16, |_| [8, 0]), 0.0);
        assert_eq!(padding(3, 16, |_| [16, 0]), 0.0);
    }

    #[test]
    fn pairs_fit_on_both_sides() {
        let sides = |number| [mix(number), mix(!number)].map(|it| 100 + it % 100);
        let uneven = |number| [mix(number), mix(!number)].map(|it| 50 + it % 900);
        let paddings = [padding(1000, 2048, sides), padding(1000, 2048, uneven)];
        assert!(paddings.iter().all(|&padding| padding < 0.04), "{paddings:?}");
    }
}
