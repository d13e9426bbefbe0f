//! Keeps blocks' inputs in host memory between forward and backward.
//!
//! To the tape such an input is a dropped value, and the op that makes it again is an upload.

use std::sync::{Arc, Weak};

use paceline_device::{Copying, Loan, Stored};
use parking_lot::Mutex;

use crate::tensor::tape::{Backward, Call, Mode, Op};
use crate::{Error, Result, Tensor};

/// Offloads the inputs of consecutive blocks. Each is downloaded while its block runs, and uploaded
/// while backward is in the block after it.
#[derive(Default)]
pub struct Offloader {
    previous: Weak<Stash>,
    leaving: Copying,
}

impl Offloader {
    /// `x`, of which the tape will keep only a copy on the host.
    pub fn offload(&mut self, x: Tensor) -> Result<Tensor> {
        if Mode::current() != Mode::Keep {
            return Ok(x);
        }
        self.leaving.wait()?;
        let home = Stored::new(x.buffer.device(), true, x.dtype(), x.len())?;
        self.leaving = home.start_storing(&x.buffer)?;
        let (shape, previous) = (x.shape().to_vec(), self.previous.clone());
        let stash = Arc::new(Stash { home, shape, previous, arriving: Mutex::default() });
        self.previous = Arc::downgrade(&stash);
        let mut dropped =
            Call::new(Upload(stash)).dropped_if(true).adopt(Vec::new(), x.detach())?;
        dropped.edge = x.edge;
        Ok(dropped)
    }

    /// Waits for the last download, after which backward may begin.
    pub fn finish(mut self) -> Result<()> {
        self.leaving.wait()
    }
}

struct Stash {
    home: Stored,
    shape: Vec<usize>,
    /// The input of the block before, as long as backward needs it.
    previous: Weak<Stash>,
    arriving: Mutex<Option<Loan>>,
}

impl Stash {
    fn take(&self) -> Result<Loan> {
        self.arriving.lock().take().map_or_else(|| self.home.lend(), Ok)
    }
}

struct Upload(Arc<Stash>);

impl Op for Upload {
    fn name(&self) -> &str {
        "offload"
    }

    fn forward(&self, _: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let buffer = self.0.take()?.buffer()?;
        if let Some(previous) = self.0.previous.upgrade() {
            let loan = previous.take()?;
            *previous.arriving.lock() = Some(loan);
        }
        Ok(vec![Tensor::from_buffer(buffer, &self.0.shape)])
    }

    fn backward(&self, _: &mut Backward<'_>) -> Result<()> {
        Err(Error::invalid(self.name(), "carries no gradient"))
    }
}
