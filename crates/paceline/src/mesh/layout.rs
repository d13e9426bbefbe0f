//! The axes of parallelism, and where each rank lies along them.

use std::fmt;

use paceline_device::transport::Traffic;
use paceline_device::{Error, Result};

/// One way in which ranks share the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Axis {
    /// They share each layer.
    Tensor,
    /// They share the batch.
    Data,
    /// They share the depth of the model.
    Pipeline,
    /// They share the tokens of each sequence. Parameters and the optimizer treat them as data ranks.
    Context,
}

impl Axis {
    /// From the innermost, whose ranks are neighbours on a node, to the outermost. All that
    /// depends on the order of the ranks follows from this table.
    pub(crate) const ALL: [Self; 4] = [Self::Tensor, Self::Context, Self::Data, Self::Pipeline];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Tensor => "tensor",
            Self::Data => "data",
            Self::Pipeline => "pipeline",
            Self::Context => "context",
        }
    }

    pub(super) fn traffic(self) -> Traffic {
        match self {
            Self::Tensor | Self::Data => Traffic::Collective,
            Self::Pipeline => Traffic::Pipeline,
            Self::Context => Traffic::AllToAll,
        }
    }
}

/// How many ranks lie along each axis. By default one.
///
/// ```
/// assert_eq!(paceline::Layout::default().tensor(2).pipeline(4).ranks(), 8);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Layout {
    /// Ranks that share each layer.
    pub tensor: usize,
    /// Ranks that share the batch.
    pub data: usize,
    /// Ranks that share the depth of the model.
    pub pipeline: usize,
    /// Of the data ranks, how many neighbours share out the experts. It divides `data`.
    pub expert: usize,
    /// Ranks that share the tokens of each sequence.
    pub context: usize,
}

impl Default for Layout {
    fn default() -> Self {
        Self { tensor: 1, data: 1, pipeline: 1, expert: 1, context: 1 }
    }
}

impl Layout {
    /// The most ranks that a layout can have.
    const MOST_RANKS: usize = 1 << 20;

    /// The same layout with this many ranks along the tensor axis.
    #[must_use]
    pub fn tensor(self, tensor: usize) -> Self {
        Self { tensor, ..self }
    }

    /// The same layout with this many ranks along the data axis.
    #[must_use]
    pub fn data(self, data: usize) -> Self {
        Self { data, ..self }
    }

    /// The same layout with this many ranks along the pipeline axis.
    #[must_use]
    pub fn pipeline(self, pipeline: usize) -> Self {
        Self { pipeline, ..self }
    }

    /// The same layout with this many data ranks sharing out the experts.
    #[must_use]
    pub fn expert(self, expert: usize) -> Self {
        Self { expert, ..self }
    }

    /// The same layout with this many ranks along the context axis.
    #[must_use]
    pub fn context(self, context: usize) -> Self {
        Self { context, ..self }
    }

    /// The number of ranks along `axis`.
    pub fn degree(self, axis: Axis) -> usize {
        match axis {
            Axis::Tensor => self.tensor,
            Axis::Data => self.data,
            Axis::Pipeline => self.pipeline,
            Axis::Context => self.context,
        }
    }

    /// The number of ranks in all.
    pub fn ranks(self) -> usize {
        self.product(Axis::ALL)
    }

    /// How far apart in the world two ranks are that are neighbours along `axis`. A world rank is
    /// the sum of its coordinates, each times its axis's stride.
    pub fn stride(self, axis: Axis) -> usize {
        self.product(Axis::ALL.into_iter().take_while(|&inner| inner != axis))
    }

    /// The place of a world rank along `axis`. It is 0 in a layout without ranks.
    pub fn coordinate(self, rank: usize, axis: Axis) -> usize {
        let outer = rank.checked_div(self.stride(axis));
        outer.and_then(|outer| outer.checked_rem(self.degree(axis))).unwrap_or(0)
    }

    fn product(self, axes: impl IntoIterator<Item = Axis>) -> usize {
        axes.into_iter().map(|axis| self.degree(axis)).fold(1, usize::saturating_mul)
    }

    /// Checks that it is a layout for a world of `size`.
    pub(super) fn check(self, size: usize) -> Result<()> {
        let ranks = self.ranks();
        let reason = match ranks {
            0 => format!("{self} has no rank; each degree must be at least 1"),
            _ if ranks > Self::MOST_RANKS => {
                format!("{self} has more than {} ranks", Self::MOST_RANKS)
            }
            _ if ranks != size => format!(
                "{self} needs a world of {ranks}, but the world has {size} ranks; \
                 start {ranks}, or choose degrees whose product is {size}"
            ),
            _ if !self.data.is_multiple_of(self.expert) => {
                format!("expert = {} does not divide data = {}", self.expert, self.data)
            }
            _ => return Ok(()),
        };
        Err(Error::invalid("layout", reason))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown =
            Axis::ALL.into_iter().filter(|&axis| axis != Axis::Context || self.context != 1);
        let degrees =
            Vec::from_iter(shown.map(|axis| format!("{} {}", axis.name(), self.degree(axis))));
        f.write_str(&degrees.join(" x "))?;
        if self.expert == 1 { Ok(()) } else { write!(f, " with expert {}", self.expert) }
    }
}
