//! An all-gather of new weights, which runs on until the first of them is needed.

use std::sync::Arc;

use paceline_device::transport::Pending;
use parking_lot::Mutex;

use crate::Result;

/// The parameters of one bucket share it.
#[derive(Clone, Default)]
pub(crate) struct Arrival(Arc<Mutex<Option<Pending>>>);

impl Arrival {
    pub fn new(pending: Pending) -> Self {
        Self(Arc::new(Mutex::new(Some(pending))))
    }

    /// Orders the device's later work after it. On a GPU the host does not wait.
    pub fn wait(&self) -> Result<()> {
        self.0.lock().take().map_or(Ok(()), Pending::wait)
    }
}
