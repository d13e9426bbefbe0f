//! How backward adds to a parameter's gradient, and how an optimizer reaches it.

use std::ops::Range;

use paceline_device::kernel::{Fill, Sum};
use paceline_device::{Buffer, Stored};
use parking_lot::MutexGuard;

use super::Parameter;
use super::gradient::Gradient;
use crate::{DType, Error, Result, Tensor};

impl Parameter {
    pub(super) fn accumulator(&self) -> MutexGuard<'_, Gradient> {
        let twin = self.shared.twin_gradient.get().filter(|_| self.is_twin);
        twin.unwrap_or(&self.shared.gradient).lock()
    }

    /// A copy of what this handle's accumulator holds.
    pub(crate) fn accumulated(&self) -> Result<Option<Tensor>> {
        let Some(home) = self.accumulator().present() else { return Ok(None) };
        let buffer = home.slice(0..self.len())?.fetch()?;
        Tensor::from_buffer(buffer, self.shape()).copied(DType::F32).map(Some)
    }

    pub(crate) fn has_gradient(&self) -> bool {
        self.handles().any(|handle| handle.accumulator().is_present)
    }

    /// The gradient's memory, padded like the working copy, whether or not it holds a gradient.
    pub(crate) fn gradient_room(&self) -> Result<Stored> {
        let weights = self.shared.weights.lock();
        self.accumulator().room(&weights)
    }

    /// The part of that for the [shard](Self::shard) that this rank updates.
    pub(crate) fn own_gradient(&self) -> Result<Stored> {
        let room = self.gradient_room()?;
        self.shared.weights.lock().own_part(&room)
    }

    /// The elements of the gradient that this rank keeps.
    pub(crate) fn held(&self) -> Range<usize> {
        self.shared.weights.lock().held()
    }

    /// Those elements, which are zeros from now on if the gradient was absent.
    pub(crate) fn gradient_or_zeros(&self) -> Result<Stored> {
        let held = self.gradient_room()?.slice(0..self.held().len())?;
        let mut accumulator = self.accumulator();
        accumulator.check_open()?;
        if !accumulator.is_present {
            held.clear()?;
        }
        accumulator.is_present = true;
        Ok(held)
    }

    /// The same for a kernel to add to. Only a matrix's gradient is ever kept elsewhere.
    pub(crate) fn vector_gradient(&self) -> Result<Buffer> {
        self.gradient_or_zeros()?.on_device().cloned().ok_or_else(needs_loader)
    }

    /// That, unless the parameter is frozen.
    pub(crate) fn trained_gradient(&self) -> Result<Option<Buffer>> {
        self.is_trainable().then(|| self.vector_gradient()).transpose()
    }

    /// Lets `write` contribute to the gradient: it must add to the `f32` buffer if it is told that
    /// the gradient is present, and otherwise overwrite it. That spares a pass of zeroing.
    pub(crate) fn contribute(&self, write: impl FnOnce(&Buffer, bool) -> Result<()>) -> Result<()> {
        self.contribute_in(DType::F32, write)
    }

    /// The same for a kernel that can only add.
    pub(crate) fn contribute_by_adding(
        &self,
        add: impl FnOnce(&Buffer) -> Result<()>,
    ) -> Result<()> {
        self.contribute(|out, is_present| {
            if !is_present {
                self.device().0.launch(Fill { out, value: 0.0 })?;
            }
            add(out)
        })
    }

    /// The same for a product, which may also be given `bf16` to overwrite.
    pub(crate) fn contribute_product(
        &self,
        write: impl FnOnce(&Buffer, bool) -> Result<()>,
    ) -> Result<()> {
        self.contribute_in(DType::BF16, write)
    }

    /// For a gradient in `bf16`, `write` makes a term in `term_type`, which is then added.
    fn contribute_in(
        &self,
        term_type: DType,
        write: impl FnOnce(&Buffer, bool) -> Result<()>,
    ) -> Result<()> {
        let add = |out: &Buffer, is_present: bool| {
            let out = &out.slice(0..self.len())?;
            if out.dtype() == DType::F32 {
                return write(out, is_present);
            }
            // It is made even if it is not used, so that the peak does not depend on the targets.
            let term = &out.device().allocate(term_type, out.len())?;
            if !is_present && term_type == out.dtype() {
                return write(out, false);
            }
            write(term, false)?;
            self.accumulator().add(term, out, is_present)
        };
        if let Some((loader, unit)) = self.loader()
            && let Some((window, is_present)) = loader.gradient(unit, self)?
        {
            return add(&window, is_present);
        }
        let room = self.gradient_room()?;
        let is_present = {
            let accumulator = self.accumulator();
            accumulator.check_open().map(|()| accumulator.is_present)?
        };
        add(room.on_device().ok_or_else(needs_loader)?, is_present)?;
        self.accumulator().is_present = true;
        Ok(())
    }

    /// While it is sealed, other ranks are summing the gradient, and adding to it is an error.
    pub(crate) fn seal_gradient(&self, sealed: bool) {
        self.accumulator().sealed = sealed;
    }

    /// Adds to the gradient each run of [`Self::len`] elements in `rows`.
    pub(crate) fn add_gradient(&self, rows: &Buffer) -> Result<()> {
        let shape = [1, rows.len().checked_div(self.len()).unwrap_or(0), self.len()];
        self.contribute(|out, accumulate| {
            self.device().0.launch(Sum { input: rows, out, shape, scale: 1.0, accumulate })
        })
    }
}

fn needs_loader() -> Error {
    Error::invalid("parameter", "its gradient is elsewhere, and needs a loader")
}
