//! The choice of schedule.

use std::fmt;

/// The order in which the ranks of a pipeline work through the micro-batches of a step.
///
/// All of them give the same bits. They differ in idle time, memory and traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Schedule {
    /// Every forward, then every backward. Holds all micro-batches at once.
    GPipe,
    /// One forward, one backward. GPipe's idle time, holding at most one micro-batch for each rank.
    #[default]
    OneFOneB,
    /// 1F1B with two or more stages on each rank, which divides the idle time by their number.
    Interleaved,
    /// 1F1B with weight gradients moved into the gaps: a third of its idle time.
    ZbH1,
    /// Two stages on each rank, placed in a V, with weight gradients filling every gap.
    ZbV,
}

impl Schedule {
    /// Every schedule.
    pub const ALL: &[Self] =
        &[Self::GPipe, Self::OneFOneB, Self::Interleaved, Self::ZbH1, Self::ZbV];

    /// Its name in a run file.
    pub fn name(self) -> &'static str {
        match self {
            Self::GPipe => "gpipe",
            Self::OneFOneB => "1f1b",
            Self::Interleaved => "interleaved",
            Self::ZbH1 => "zb-h1",
            Self::ZbV => "zb-v",
        }
    }

    /// The fewest stages on each rank that it can run with.
    pub fn default_stages_per_rank(self) -> usize {
        match self {
            Self::GPipe | Self::OneFOneB | Self::ZbH1 => 1,
            Self::Interleaved | Self::ZbV => 2,
        }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}
