//! The ranks of a run, arranged along the axes of parallelism.

mod process;
mod pulse;
mod roll_call;
mod run;
mod threads;
mod watch;

use std::fmt;

use paceline_device::transport::{Group, Movements};
use paceline_device::{Error, Result};
pub use process::Process;
pub use run::Meeting;
pub(crate) use threads::{guarded, on_own_threads};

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
}

impl Default for Layout {
    fn default() -> Self {
        Self { tensor: 1, data: 1, pipeline: 1 }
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

    /// The number of ranks in all.
    pub fn ranks(self) -> usize {
        self.tensor.saturating_mul(self.data).saturating_mul(self.pipeline)
    }

    /// Checks that it is a layout for a world of `size`.
    fn check(self, size: usize) -> Result<()> {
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
            _ => return Ok(()),
        };
        Err(Error::invalid("layout", reason))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tensor {} x data {} x pipeline {}", self.tensor, self.data, self.pipeline)
    }
}

/// One rank's place among all ranks, with the group that it shares each axis with.
///
/// The tensor axis is innermost, so that its ranks are neighbours on a node, and the pipeline axis
/// outermost: `world rank = (pipeline rank * data + data rank) * tensor + tensor rank`.
/// Get one from [`Mesh::on_threads`] or [`Mesh::on_processes`]. Clones share the groups.
#[derive(Clone, Debug)]
pub struct Mesh {
    layout: Layout,
    world: Group,
    tensor: Group,
    data: Group,
    pipeline: Group,
    embedding: Group,
}

impl Mesh {
    /// The mesh of a run with one rank, whose groups all do nothing.
    pub fn single() -> Self {
        let one = Group::single;
        let layout = Layout::default();
        Self { layout, world: one(), tensor: one(), data: one(), pipeline: one(), embedding: one() }
    }

    /// The mesh as world rank `rank` sees it on a dry run, and the record of what would move.
    #[doc(hidden)]
    pub fn dry(layout: Layout, rank: usize) -> Result<(Self, Movements)> {
        layout.check(layout.ranks())?;
        if rank >= layout.ranks() {
            return Err(Error::invalid("layout", format!("{layout} has no rank {rank}")));
        }
        let movements = Movements::default();
        Ok((Self::new(layout, &movements.world(rank, layout.ranks()))?, movements))
    }

    /// Forms the groups. Every rank of `world` has to call it.
    fn new(layout: Layout, world: &Group) -> Result<Self> {
        let Layout { tensor, data, pipeline: depth } = layout;
        let slice = tensor * data;
        let pipeline = world.split("pipeline", |rank| rank % slice)?;
        pipeline.connect_neighbours()?;
        Ok(Self {
            layout,
            world: world.clone(),
            tensor: world.split("tensor", |rank| rank / tensor)?,
            data: world.split("data", |rank| rank / slice * tensor + rank % tensor)?,
            embedding: pipeline
                .split("embedding", |rank| if rank == depth - 1 { 0 } else { rank })?,
            pipeline,
        })
    }

    /// How many ranks lie along each axis.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// All ranks.
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// The ranks that share this rank's layers and samples.
    pub fn tensor(&self) -> &Group {
        &self.tensor
    }

    /// The ranks that have this rank's weights, and other samples.
    pub fn data(&self) -> &Group {
        &self.data
    }

    /// The ranks that this rank's samples pass through.
    pub fn pipeline(&self) -> &Group {
        &self.pipeline
    }

    /// The first and the last rank of this rank's pipeline, for an embedding that is tied to the
    /// head. On the ranks between it is a group of one. ZB-V has no use for it, since it puts both
    /// ends of the model on the first rank.
    pub fn embedding(&self) -> &Group {
        &self.embedding
    }
}
