//! The transport that moves nothing, and notes what would have moved.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Alarm, Group, Operation, Request, Started, Transport, Wait};
use crate::{Buffer, Device, Result};

/// One operation of a dry run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Movement {
    /// What would have been done.
    pub operation: Operation,
    /// The world ranks of the group's members.
    pub members: Arc<[usize]>,
    /// The size of all its buffers together, on this rank.
    pub bytes: usize,
    /// Whether it would have run beside the device's other work.
    pub overlaps: bool,
    /// The kernels of the device's trace between its start and the wait for it. It is empty if that
    /// wait had not come when the movement was taken.
    pub beside: Range<usize>,
}

/// The operations of a dry world and all of its subgroups. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Movements(Arc<Mutex<Vec<Arc<Mutex<Movement>>>>>);

impl Movements {
    /// The world of `size` ranks as `rank` sees it, with no other rank behind it. Buffers stay as
    /// they are, and every rank seems to send the same messages as this one.
    pub fn world(&self, rank: usize, size: usize) -> Group {
        let transport = Dry { members: (0..size).collect(), movements: self.clone() };
        Group::world(rank, size, Alarm::new(Duration::MAX), Box::new(transport))
    }

    /// Returns and forgets the operations so far, in the order in which they were started.
    pub fn take(&self) -> Vec<Movement> {
        self.0.lock().drain(..).map(|movement| movement.lock().clone()).collect()
    }
}

struct Dry {
    members: Arc<[usize]>,
    movements: Movements,
}

struct Noted {
    movement: Arc<Mutex<Movement>>,
    device: Device,
}

impl Started for Noted {
    fn wait(self: Box<Self>) -> Result<()> {
        self.movement.lock().beside.end = self.device.traced();
        Ok(())
    }
}

impl Transport for Dry {
    fn start(
        &self,
        Request { operation, buffers, overlaps, .. }: Request<'_>,
    ) -> Result<Box<dyn Started>> {
        let bytes = buffers.iter().map(Buffer::bytes).sum();
        let members = Arc::clone(&self.members);
        let device = buffers[0].device().clone();
        let beside = device.traced()..device.traced();
        let movement =
            Arc::new(Mutex::new(Movement { operation, members, bytes, overlaps, beside }));
        self.movements.0.lock().push(Arc::clone(&movement));
        Ok(Box::new(Noted { movement, device }))
    }

    fn gather_bytes(&self, bytes: &[u8], _: Wait) -> Result<Vec<u8>> {
        Ok(bytes.repeat(self.members.len()))
    }

    fn split(&self, members: &[usize], _: Wait) -> Result<Option<Box<dyn Transport>>> {
        if members.len() == 1 {
            return Ok(None);
        }
        let members = members.iter().map(|&rank| self.members[rank]).collect();
        Ok(Some(Box::new(Self { members, movements: self.movements.clone() })))
    }
}
