//! A part of a source's examples, documents or tokens, and the parts that
//! `data.validation_share` makes.

use std::ops::Range;

use super::order::mix;

/// What is held out lies in at most this many runs, so that billions of documents need no table.
const MOST_RUNS: u64 = 4096;

/// Some ranges of numbers, counted through as if they were joined.
#[derive(Clone, Debug, Hash, PartialEq)]
pub(super) struct Selection {
    /// Each range, after the count of the numbers in those before it.
    ranges: Vec<(u64, Range<u64>)>,
    count: u64,
}

impl FromIterator<Range<u64>> for Selection {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut selection = Self { ranges: Vec::new(), count: 0 };
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            let before = selection.count;
            selection.count += range.end - range.start;
            selection.ranges.push((before, range));
        }
        selection
    }
}

impl From<Range<u64>> for Selection {
    fn from(range: Range<u64>) -> Self {
        std::iter::once(range).collect()
    }
}

impl Selection {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.spans(0..self.count)
    }

    /// The number at `place`, which is below [`Self::count`].
    pub fn get(&self, place: u64) -> u64 {
        let (before, range) = &self.ranges[self.range_at(place)];
        range.start + (place - before)
    }

    /// The numbers at `places`.
    pub fn spans(&self, places: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let later = self.ranges[self.range_at(places.start)..].iter();
        later.take_while(move |(before, _)| *before < places.end).map(move |(before, range)| {
            let start = range.start + places.start.saturating_sub(*before);
            start..range.end.min(range.start + (places.end - before))
        })
    }

    fn range_at(&self, place: u64) -> usize {
        self.ranges.partition_point(|(before, _)| *before <= place).saturating_sub(1)
    }
}

/// A source's two parts.
pub(super) struct Split<T> {
    pub training: T,
    pub held_out: T,
}

/// The whole number nearest to `share` of `count`.
pub(super) fn share_of(count: u64, share: f64) -> u64 {
    (count as f64 * share).round() as u64
}

/// Holds out `held` of the numbers below `count`: a run from each of some equal stretches, so that
/// sorted data is covered evenly. The runs lie at random within their stretches, since data may be
/// periodic. No seed enters, so runs on the same data validate on the same part of it.
pub(super) fn split(count: u64, held: u64) -> Split<Selection> {
    let runs = held.min(MOST_RUNS);
    let before = |all: u64, run: u64| (u128::from(all) * u128::from(run) / u128::from(runs)) as u64;
    let (mut training, mut held_out, mut past) = (Vec::new(), Vec::new(), 0);
    for run in 0..runs {
        let [first, next] = [run, run + 1].map(|run| before(count - held, run));
        let kept_before = first + mix(run) % (next - first + 1);
        let [start, end] = [run, run + 1].map(|run| kept_before + before(held, run));
        training.push(past..start);
        held_out.push(start..end);
        past = end;
    }
    training.push(past..count);
    Split { training: training.into_iter().collect(), held_out: held_out.into_iter().collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_number_is_in_exactly_one_part() {
        for (count, held) in [(2, 1), (10, 9), (1000, 100), (50_000, 20_001)] {
            let Split { training, held_out } = split(count, held);
            assert_eq!(held_out.count(), held);
            let mut all: Vec<u64> = training.ranges().flatten().collect();
            all.extend((0..held).map(|place| held_out.get(place)));
            all.sort_unstable();
            assert!(all.into_iter().eq(0..count));
        }
    }

    #[test]
    fn sorted_and_periodic_data_are_both_covered() {
        let held: Vec<u64> = split(1000, 100).held_out.ranges().flatten().collect();
        assert!(held.iter().map(|number| number / 10).eq(0..100));
        assert!((0..10).all(|kind| held.iter().any(|number| number % 10 == kind)));
    }

    #[test]
    fn spans_go_across_ranges() {
        let selection: Selection = [2..5, 7..7, 10..12, 20..30].into_iter().collect();
        assert_eq!(selection.spans(1..7).collect::<Vec<_>>(), [3..5, 10..12, 20..22]);
    }
}
