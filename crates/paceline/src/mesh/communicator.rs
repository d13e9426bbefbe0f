//! The groups that a training step sends through, and connecting them ahead of it.

use std::slice;

use paceline_device::transport::{Collectives, Group, Operation, Traffic};
use paceline_device::{DType, Device, Result};

use super::{Axis, Layout, Mesh};

/// The elements in each rank's part of the smallest message that is tried.
const SMALLEST_PART: usize = 64;
/// Each further message is this many times as large.
const GROWTH: usize = 8;

/// One of a mesh's groups that has several ranks.
#[derive(Clone, Copy, Debug)]
pub struct Communicator {
    /// As in errors.
    pub name: &'static str,
    /// How many ranks it has.
    pub ranks: usize,
    /// What it carries.
    pub traffic: Traffic,
    group: fn(&Mesh) -> &Group,
}

impl Communicator {
    /// Those of a step on `layout`. `ties_ends` says whether the first and the last rank of a
    /// pipeline share weights.
    pub fn all(layout: Layout, ties_ends: bool) -> Vec<Self> {
        let Layout { tensor, data, pipeline, context, expert, .. } = layout;
        let plain = |name, ranks, group| Self { name, ranks, traffic: Traffic::Collective, group };
        let along = |axis: Axis, ranks, group| Self {
            traffic: axis.traffic(),
            ..plain(axis.name(), ranks, group)
        };
        let only_if = |condition: bool, ranks: usize| if condition { ranks } else { 1 };
        let mut all = vec![
            plain("world", layout.ranks(), Mesh::world),
            along(Axis::Tensor, tensor, Mesh::tensor),
            along(Axis::Context, context, Mesh::context),
            along(Axis::Data, data, Mesh::data),
            along(Axis::Pipeline, pipeline, Mesh::pipeline),
            plain("embedding", only_if(ties_ends, pipeline.min(2)), Mesh::embedding),
            plain(
                "data and context",
                only_if(data.min(context) > 1, data * context),
                Mesh::replicas,
            ),
            plain("expert", expert, Mesh::experts),
            plain(
                "experts' data",
                only_if(expert > 1, data * context / expert),
                Mesh::expert_replicas,
            ),
        ];
        all.retain(|it| it.ranks > 1);
        all
    }

    /// Runs each of its collectives on messages of up to `most_bytes`. NCCL takes the memory for an
    /// algorithm at its first use, and chooses the algorithm by size. All ranks of `mesh` call it.
    pub fn connect(&self, mesh: &Mesh, device: &Device, most_bytes: usize) -> Result<()> {
        let group = (self.group)(mesh);
        // The world carries only the host's messages, which have connected it.
        if group.size() == 1 || std::ptr::eq(group, mesh.world()) {
            return Ok(());
        }
        let smallest = SMALLEST_PART * group.size();
        let all = device.allocate(DType::F32, (most_bytes / size_of::<f32>()).max(2 * smallest))?;
        let sizes = std::iter::successors(Some(smallest), |len| Some(len * GROWTH));
        for len in sizes.take_while(|&len| len <= all.len()) {
            let buffer = all.slice(0..len)?;
            for operation in [Operation::AllReduce, Operation::ReduceScatter, Operation::AllGather]
            {
                group.run(operation, slice::from_ref(&buffer))?;
            }
        }
        if self.traffic == Traffic::AllToAll {
            let pair = [all.slice(0..smallest)?, all.slice(smallest..2 * smallest)?];
            group.run(Operation::AllToAll, &pair)?;
        }
        device.synchronize()
    }
}
