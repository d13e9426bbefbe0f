//! The ranks that take part in an operation.

use std::collections::HashSet;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use super::{Alarm, Operation, Request, Started, Traffic, Transport, Wait};
use crate::{Buffer, DType, Error, Result};

struct Shared {
    name: &'static str,
    rank: usize,
    /// Each member's rank in the world.
    members: Vec<usize>,
    alarm: Alarm,
    /// None in a group of one.
    transport: Option<Box<dyn Transport>>,
}

/// One rank's handle to a set of ranks. Clones share it. A group of one does nothing.
///
/// Every rank of the group has to make the same calls in the same order, with arguments of the same
/// types and lengths. A call fails when another rank has failed or does not answer in time.
#[derive(Clone)]
pub struct Group(Arc<Shared>);

/// An operation in flight. It owns its buffers until it has been waited for, so that they go back
/// to the arena at a fixed point of the program and not when the operation happens to end.
#[must_use = "an operation has to be waited for"]
pub struct Pending {
    started: Option<Box<dyn Started>>,
    _buffers: Vec<Buffer>,
}

impl Pending {
    /// Orders all later work of the device after the operation. On a GPU the host does not wait.
    pub fn wait(mut self) -> Result<()> {
        self.started.take().map_or(Ok(()), Started::wait)
    }
}

impl Group {
    /// A world of one rank.
    pub fn single() -> Self {
        Self::new("world", 0, vec![0], Alarm::new(Duration::MAX), None)
    }

    /// The world of `size` ranks, as `rank` reaches it over `transport`.
    #[doc(hidden)]
    pub fn world(rank: usize, size: usize, alarm: Alarm, transport: Box<dyn Transport>) -> Self {
        Self::new("world", rank, (0..size).collect(), alarm, (size > 1).then_some(transport))
    }

    fn new(
        name: &'static str,
        rank: usize,
        members: Vec<usize>,
        alarm: Alarm,
        transport: Option<Box<dyn Transport>>,
    ) -> Self {
        Self(Arc::new(Shared { name, rank, members, alarm, transport }))
    }

    /// This rank's position in the group.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks in the group.
    pub fn size(&self) -> usize {
        self.0.members.len()
    }

    /// Each member's rank in the world.
    pub fn members(&self) -> &[usize] {
        &self.0.members
    }

    fn begin(
        &self,
        operation: Operation,
        buffers: &[Buffer],
        overlaps: bool,
        purpose: &dyn Display,
    ) -> Result<Pending> {
        self.check(operation, buffers)?;
        let buffers: Vec<Buffer> =
            buffers.iter().filter(|buffer| !buffer.is_empty()).cloned().collect();
        let started = match &self.0.transport {
            Some(transport) if !buffers.is_empty() => {
                let wait = self.wait_for(operation.peer(), purpose)?;
                Some(transport.start(Request { operation, buffers: &buffers, overlaps, wait })?)
            }
            _ => None,
        };
        Ok(Pending { started, _buffers: buffers })
    }

    fn check(&self, operation: Operation, buffers: &[Buffer]) -> Result<()> {
        let refuse = |reason: String| Err(Error::invalid(self.purpose(operation.name()), reason));
        if let Some(peer) =
            operation.peer().filter(|&peer| peer >= self.size() || peer == self.rank())
        {
            return refuse(format!("rank {} of {} has no peer {peer}", self.rank(), self.size()));
        }
        let reduces = matches!(operation, Operation::AllReduce | Operation::ReduceScatter);
        let has_parts = operation.peer().is_none() && operation != Operation::AllReduce;
        let is_pair = matches!(buffers, [a, b] if (a.dtype(), a.len()) == (b.dtype(), b.len()));
        if operation == Operation::AllToAll && (!is_pair || self.size() == 1) {
            return refuse(format!("needs several ranks and two buffers alike, not {buffers:?}"));
        }
        for buffer in buffers {
            if !buffer.device().can_use(buffers[0].device()) {
                return refuse(format!("{buffer:?} and {:?} are on different devices", buffers[0]));
            }
            if reduces && !buffer.dtype().is_float() && buffer.dtype() != DType::I32 {
                return refuse(format!("{buffer:?} cannot be reduced; use f32, bf16, f16 or i32"));
            }
            if has_parts && !buffer.len().is_multiple_of(self.size()) {
                return refuse(format!(
                    "{buffer:?} does not divide into {} equal parts",
                    self.size()
                ));
            }
        }
        Ok(())
    }

    /// Every rank's `bytes`, in rank order. For small messages of any length; the host waits.
    pub fn exchange(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let purpose = self.purpose("an exchange of messages");
        let lengths = self.gather_bytes(&(bytes.len() as u64).to_le_bytes(), &purpose)?;
        let lengths: Vec<usize> =
            lengths.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word) as usize).collect();
        let longest = lengths.iter().copied().max().unwrap_or(0).max(1);
        let mut padded = bytes.to_vec();
        padded.resize(longest, 0);
        let all = self.gather_bytes(&padded, &purpose)?;
        Ok(all.chunks(longest).zip(lengths).map(|(message, len)| message[..len].to_vec()).collect())
    }

    /// Returns once every rank of the group has called it.
    pub fn barrier(&self) -> Result<()> {
        self.gather_bytes(&[0], &self.purpose("a barrier")).map(drop)
    }

    fn gather_bytes(&self, bytes: &[u8], purpose: &dyn Display) -> Result<Vec<u8>> {
        match &self.0.transport {
            Some(transport) => transport.gather_bytes(bytes, self.wait_for(None, purpose)?),
            None => Ok(bytes.to_vec()),
        }
    }

    /// Tells the other ranks of the world that this one has failed, so that they stop waiting for
    /// it. Every later operation fails, on every group.
    pub fn abort(&self, reason: impl Display) {
        self.0.alarm.abort(self.0.members[self.rank()], reason);
    }

    fn purpose(&self, what: &'static str) -> Purpose {
        Purpose { what, group: self.0.name }
    }

    /// Describes a wait for `peer`, or else for all other members. Fails if the run has stopped.
    fn wait_for(&self, peer: Option<usize>, purpose: &dyn Display) -> Result<Wait> {
        let Shared { members, alarm, .. } = &*self.0;
        let rank = members[self.rank()];
        let peers = match peer {
            Some(peer) => vec![members[peer]],
            None => members.iter().copied().filter(|&member| member != rank).collect(),
        };
        let wait = Wait { rank, peers, purpose: purpose.to_string() };
        alarm.check(&wait, Duration::ZERO).map(|()| wait)
    }
}

/// What the engine does with a [`Group`]. Users of the library have collectives on tensors instead.
pub trait Collectives: Sized {
    /// Leaves the sum over all ranks in every rank's `buffers`.
    fn all_reduce(&self, buffers: &[Buffer]) -> Result<()> {
        self.run(Operation::AllReduce, buffers)
    }

    /// See [`Operation::ReduceScatter`].
    fn reduce_scatter(&self, buffers: &[Buffer]) -> Result<()> {
        self.run(Operation::ReduceScatter, buffers)
    }

    /// See [`Operation::AllGather`].
    fn all_gather(&self, buffers: &[Buffer]) -> Result<()> {
        self.run(Operation::AllGather, buffers)
    }

    /// This rank's part of `buffer` in a reduce-scatter or an all-gather.
    fn own_part(&self, buffer: &Buffer) -> Result<Buffer>;

    /// Runs `operation` on `buffers` as one bucket, in line with the device's other work.
    fn run(&self, operation: Operation, buffers: &[Buffer]) -> Result<()>;

    /// Starts `operation` on `buffers` as one bucket, beside the device's later work, which must
    /// leave the buffers alone until the operation has been waited for.
    fn start(&self, operation: Operation, buffers: &[Buffer]) -> Result<Pending>;

    /// Like [`Self::start`], with the words that an error should use for the operation.
    fn start_for(
        &self,
        operation: Operation,
        buffers: &[Buffer],
        purpose: &dyn Display,
    ) -> Result<Pending>;

    /// The subgroup of the ranks to which `colour` gives the same number as to this one, in their
    /// present order. Every rank has to pass the same function.
    fn split(&self, name: &'static str, colour: impl Fn(usize) -> usize) -> Result<Self> {
        self.split_for(Traffic::Collective, name, colour)
    }

    /// The same for a subgroup with that kind of `traffic`.
    fn split_for(
        &self,
        traffic: Traffic,
        name: &'static str,
        colour: impl Fn(usize) -> usize,
    ) -> Result<Self>;

    /// See [`Transport::connect_neighbours`].
    fn connect_neighbours(&self) -> Result<()>;

    /// What stops the world that this group belongs to.
    fn alarm(&self) -> &Alarm;
}

impl Collectives for Group {
    fn own_part(&self, buffer: &Buffer) -> Result<Buffer> {
        let len = buffer.len() / self.size();
        buffer.slice(self.rank() * len..(self.rank() + 1) * len)
    }

    fn run(&self, operation: Operation, buffers: &[Buffer]) -> Result<()> {
        self.begin(operation, buffers, false, &self.purpose(operation.name()))?.wait()
    }

    fn start(&self, operation: Operation, buffers: &[Buffer]) -> Result<Pending> {
        self.begin(operation, buffers, true, &self.purpose(operation.name()))
    }

    fn start_for(
        &self,
        operation: Operation,
        buffers: &[Buffer],
        purpose: &dyn Display,
    ) -> Result<Pending> {
        self.begin(operation, buffers, true, purpose)
    }

    fn split_for(
        &self,
        traffic: Traffic,
        name: &'static str,
        colour: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let colours: Vec<usize> = (0..self.size()).map(colour).collect();
        let own: Vec<usize> =
            (0..self.size()).filter(|&rank| colours[rank] == colours[self.rank()]).collect();
        let all_alone =
            own.len() == 1 && colours.iter().collect::<HashSet<_>>().len() == self.size();
        let transport = match &self.0.transport {
            Some(transport) if !all_alone => {
                let wait = self.wait_for(None, &format_args!("forming the {name} group"))?;
                match traffic {
                    Traffic::Pipeline => transport.split_pipeline(&own, wait)?,
                    Traffic::Collective | Traffic::AllToAll => transport.split(&own, wait)?,
                }
            }
            _ => None,
        };
        let rank = own.partition_point(|&rank| rank < self.rank());
        let members = own.into_iter().map(|rank| self.0.members[rank]).collect();
        Ok(Self::new(name, rank, members, self.0.alarm.clone(), transport))
    }

    fn connect_neighbours(&self) -> Result<()> {
        let Some(transport) = &self.0.transport else { return Ok(()) };
        transport.connect_neighbours(self.wait_for(None, &self.purpose("the connections"))?)
    }

    fn alarm(&self) -> &Alarm {
        &self.0.alarm
    }
}

struct Purpose {
    what: &'static str,
    group: &'static str,
}

impl Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of the {} group", self.what, self.group)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of the {} group {:?}", self.rank(), self.0.name, self.members())
    }
}
