//! The collectives of one unit's sharded parameters.

use paceline_device::Buffer;
use paceline_device::transport::{Collectives, Operation, Pending};

use crate::{Group, Result};

/// Buffers by the ranks that share them, which are fewer for experts than for the rest of a block.
#[derive(Default)]
pub(super) struct Sharing(Vec<(Group, Vec<Buffer>)>);

impl Sharing {
    pub fn add(&mut self, sharers: &Group, buffer: &Buffer) {
        match self.0.iter_mut().find(|(group, _)| group.members() == sharers.members()) {
            Some((_, buffers)) => buffers.push(buffer.clone()),
            None => self.0.push((sharers.clone(), vec![buffer.clone()])),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Starts `operation` once in each group, and forgets the buffers.
    pub fn start(&mut self, operation: Operation) -> Result<Vec<Pending>> {
        self.0.drain(..).map(|(group, buffers)| group.start(operation, &buffers)).collect()
    }
}
