//! Moves buffers between ranks.
//!
//! Callers use a [`Group`], which checks their arguments and hands them to a [`Transport`]: threads
//! of one process, MPI, NCCL, or none at all on a dry run.
//!
//! The operations of a group run one at a time, in the order in which they were started, and each
//! only once all of its ranks have come to it. Nothing is buffered and nothing has a tag. Starting
//! a transfer, or a group's first collective of its kind, may also block until the others start it,
//! as NCCL does while it connects. So order these, across all groups, such that they would finish
//! even if each were waited for at once.

mod alarm;
mod dry;
mod group;
#[cfg(feature = "mpi")]
pub mod mpi;
mod pauses;
pub mod threads;

pub use alarm::{Alarm, Cause, Ranks, Wait};
pub use dry::{Movement, Movements};
pub use group::{Collectives, Group, Pending};

use crate::{Buffer, Result};

/// What to do with a list of buffers, in place. Ranks are counted within the group.
///
/// A buffer's *part* `r` is the `r`-th of as many equal parts as the group has ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Copies the buffers to this rank.
    SendTo(usize),
    /// Overwrites the buffers with what this rank sends.
    ReceiveFrom(usize),
    /// Leaves the sum on every rank. Threads add in rank order; MPI and NCCL choose their own.
    AllReduce,
    /// Leaves the sum of part `r` on rank `r`. What the other parts then hold is not defined.
    ReduceScatter,
    /// Copies part `r` from rank `r` to every rank.
    AllGather,
    /// Takes two buffers alike. Part `r` of the second gets what rank `r` has for this rank in the first.
    AllToAll,
}

impl Operation {
    /// The one other rank that takes part, unless the whole group does.
    pub fn peer(self) -> Option<usize> {
        match self {
            Self::SendTo(peer) | Self::ReceiveFrom(peer) => Some(peer),
            Self::AllReduce | Self::ReduceScatter | Self::AllGather | Self::AllToAll => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::SendTo(_) => "a send",
            Self::ReceiveFrom(_) => "a receive",
            Self::AllReduce => "an all-reduce",
            Self::ReduceScatter => "a reduce-scatter",
            Self::AllGather => "an all-gather",
            Self::AllToAll => "an all-to-all",
        }
    }
}

/// What a group is used for. Each kind includes collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// Sums and gathers alone.
    Collective,
    /// Also transfers between neighbours.
    Pipeline,
    /// Also transfers between any two ranks.
    AllToAll,
}

/// An operation whose arguments [`Group`] has checked.
#[derive(Debug)]
pub struct Request<'a> {
    /// What to do.
    pub operation: Operation,
    /// At least one, none of them empty, all on one device.
    pub buffers: &'a [Buffer],
    /// Whether the device will be given other work before the operation is waited for.
    pub overlaps: bool,
    /// What to say if it never ends.
    pub wait: Wait,
}

/// An operation that has been started. If it is dropped instead of waited for, the transport must
/// see to it that no memory is touched once it has gone back to the arena.
pub trait Started: Send {
    /// Orders all later work of the device after the operation. On a GPU the host does not wait.
    fn wait(self: Box<Self>) -> Result<()>;
}

/// One rank's end of the links within a group of two or more.
pub trait Transport: Send + Sync {
    /// Starts an operation, after the work that the device has been given so far.
    fn start(&self, request: Request<'_>) -> Result<Box<dyn Started>>;

    /// Every rank's `bytes`, which must be equally many, joined in rank order. The host waits.
    fn gather_bytes(&self, bytes: &[u8], wait: Wait) -> Result<Vec<u8>>;

    /// Makes subgroups. Every rank calls it, with the members of its own in rising order, and gets
    /// its end of that subgroup, or none if it is the only member.
    fn split(&self, members: &[usize], wait: Wait) -> Result<Option<Box<dyn Transport>>>;

    /// Like [`Self::split`], for a pipeline. Its receives wait beside other work, and should take
    /// little of the device meanwhile.
    fn split_pipeline(&self, members: &[usize], wait: Wait) -> Result<Option<Box<dyn Transport>>> {
        self.split(members, wait)
    }

    /// Sets up the links to the previous and the next rank, around the ring, so that the first
    /// transfer does not have to. Every rank calls it.
    fn connect_neighbours(&self, _wait: Wait) -> Result<()> {
        Ok(())
    }
}
