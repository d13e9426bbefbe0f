//! The ranks of a run, arranged along the axes of parallelism.

mod communicator;
mod doorbell;
mod layout;
mod process;
mod pulse;
mod rendezvous;
mod run;
mod threads;
mod watch;

use std::collections::HashMap;

pub use communicator::Communicator;
pub use layout::{Axis, Layout};
use paceline_device::Result;
use paceline_device::transport::{Collectives, Group};
pub use process::Process;
pub use run::{Meeting, alarm_of};
pub(crate) use threads::{guarded, on_own_threads};

/// One rank's place among all ranks, with the group that it shares each axis with.
///
/// The tensor axis is innermost, so that its ranks are neighbours on a node, and the pipeline axis
/// outermost; see [`Layout::stride`]. Get one from [`Mesh::on_threads`] or [`Mesh::on_processes`]. Clones share the groups.
#[derive(Clone, Debug)]
pub struct Mesh {
    layout: Layout,
    world: Group,
    /// For each axis, the ranks that differ from this one along it alone.
    groups: HashMap<Axis, Group>,
    embedding: Group,
    replicas: Group,
    experts: Group,
    expert_replicas: Group,
}

impl Mesh {
    /// The mesh of a run with one rank, whose groups all do nothing.
    pub fn single() -> Self {
        let groups = Axis::ALL.map(|axis| (axis, Group::single())).into();
        Self {
            layout: Layout::default(),
            world: Group::single(),
            groups,
            embedding: Group::single(),
            replicas: Group::single(),
            experts: Group::single(),
            expert_replicas: Group::single(),
        }
    }

    /// Arranges the ranks of `world`, such as another mesh's, as `layout`. All of them call it.
    pub fn new(layout: Layout, world: &Group) -> Result<Self> {
        layout.check(world.size())?;
        let mut groups = HashMap::new();
        for axis in Axis::ALL {
            let first = |rank| rank - layout.coordinate(rank, axis) * layout.stride(axis);
            groups.insert(axis, world.split_for(axis.traffic(), axis.name(), first)?);
        }
        groups[&Axis::Pipeline].connect_neighbours()?;
        // Split from the pipeline's group, it would inherit the limit on that one's multiprocessors.
        let (stride, last) = (layout.stride(Axis::Pipeline), layout.pipeline - 1);
        let embedding = world
            .split("embedding", |rank| if rank / stride == last { rank % stride } else { rank })?;
        let data = &groups[&Axis::Data];
        let replicas = match (layout.context, layout.data) {
            (1, _) => data.clone(),
            (_, 1) => groups[&Axis::Context].clone(),
            _ => world.split("data and context", |rank| {
                rank - rank % stride + layout.coordinate(rank, Axis::Tensor)
            })?,
        };
        let experts = data.split("expert", |rank| rank / layout.expert)?;
        let expert_replicas = match layout.expert {
            1 => replicas.clone(),
            degree => replicas.split("experts' data", |rank| rank / layout.context % degree)?,
        };
        let world = world.clone();
        Ok(Self { layout, world, groups, embedding, replicas, experts, expert_replicas })
    }

    /// How many ranks lie along each axis.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// All ranks.
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// The ranks that differ from this one only in their place along `axis`.
    pub fn group(&self, axis: Axis) -> &Group {
        &self.groups[&axis]
    }

    /// The ranks that share this rank's layers and samples.
    pub fn tensor(&self) -> &Group {
        self.group(Axis::Tensor)
    }

    /// The ranks that have this rank's weights, and other samples.
    pub fn data(&self) -> &Group {
        self.group(Axis::Data)
    }

    /// The ranks that have this rank's weights, and other tokens of its samples. See
    /// [`Context::context_parallel`](crate::Context::context_parallel).
    pub fn context(&self) -> &Group {
        self.group(Axis::Context)
    }

    /// All ranks that have this rank's weights: the data ranks, with each one's context ranks.
    pub(crate) fn replicas(&self) -> &Group {
        &self.replicas
    }

    /// The neighbours among the data ranks that share out the experts with this rank; see [`Layout::expert`].
    pub fn experts(&self) -> &Group {
        &self.experts
    }

    /// The replicas that have this rank's experts.
    pub(crate) fn expert_replicas(&self) -> &Group {
        &self.expert_replicas
    }

    /// The ranks that this rank's samples pass through.
    pub fn pipeline(&self) -> &Group {
        self.group(Axis::Pipeline)
    }

    /// The first and the last rank of this rank's pipeline, for an embedding that is tied to the
    /// head. On the ranks between it is a group of one. ZB-V has no use for it, since it puts both
    /// ends of the model on the first rank.
    pub fn embedding(&self) -> &Group {
        &self.embedding
    }
}
