//! The times for which the process was suspended, by Ctrl-Z or by a scheduler.
//!
//! The system's clock runs on meanwhile, so every wait would be overdue on waking. A rank that waits
//! looks at the clock many times a second, and a suspension shows as a gap between two looks.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

/// How many gaps are remembered. Most lie between waits, where they do not matter.
const REMEMBERED: usize = 64;

#[derive(Debug)]
pub(super) struct Pauses {
    /// This much of each gap counts as waiting, so that a wait ends however seldom it looks.
    counted: Duration,
    last_look: Instant,
    /// The rest of the latest gaps.
    gaps: VecDeque<Range<Instant>>,
}

impl Pauses {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        let counted = (timeout / 4).min(Duration::from_secs(2));
        Self { counted, last_look: now, gaps: VecDeque::new() }
    }

    /// For how much of the time `waited` before `now` the process has been running.
    pub fn awake(&mut self, waited: Duration, now: Instant) -> Duration {
        let asleep = self.last_look + self.counted..now;
        self.last_look = now;
        if !asleep.is_empty() {
            self.gaps.truncate(REMEMBERED - 1);
            self.gaps.push_front(asleep);
        }
        let within =
            |gap: &Range<Instant>| (now - gap.start).min(waited).saturating_sub(now - gap.end);
        waited.saturating_sub(self.gaps.iter().map(within).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suspension_counts_for_no_wait_that_spans_it_and_shortens_no_later_one() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let mut pauses = Pauses::new(seconds(4), start);
        let mut awake = |began: u64, now| pauses.awake(seconds(now - began), start + seconds(now));
        assert_eq!([awake(0, 1), awake(0, 2)], [seconds(1), seconds(2)]);
        // Another thread begins a wait, and is the first to look after the suspension.
        assert_eq!([awake(900, 900), awake(0, 900)], [seconds(0), seconds(3)]);
        assert_eq!([awake(900, 901), awake(0, 901)], [seconds(1), seconds(4)]);
    }
}
