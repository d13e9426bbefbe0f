//! The gradients that are on the device while backward adds to them.
//!
//! An offloaded gradient comes from the host and goes back, so its sums are those of a plain run. A
//! sharded one starts empty, and is then summed over the data ranks and added to each rank's shard.

use paceline_device::kernel::Fill;
use paceline_device::transport::{Collectives, Operation, Pending};
use paceline_device::{Buffer, Copying, Loan};

use super::sharing::Sharing;
use crate::{Group, Parameter, Result};

pub(super) struct Windows {
    /// Of each unit, the handles whose gradients are kept elsewhere.
    units: Vec<Vec<Parameter>>,
    /// The units that are expected, the next one last.
    expected: Vec<usize>,
    /// The unit that is being uploaded, the one that is being added to, and the one that is on its
    /// way home.
    coming: Option<Window>,
    open: Option<Window>,
    leaving: Option<Window>,
}

/// One unit's gradients.
struct Window {
    unit: usize,
    panes: Vec<Pane>,
    reductions: Vec<Pending>,
}

/// One handle's whole gradient, with its padding.
struct Pane {
    handle: Parameter,
    buffer: Buffer,
    is_present: bool,
    copying: Copying,
    /// If the gradient is sharded: the ranks, and while they sum it, the shard to add to.
    sharers: Option<Group>,
    shard: Option<Loan>,
}

impl Windows {
    pub fn new(units: &[Vec<Parameter>]) -> Self {
        let moves = |it: &&Parameter| it.is_trainable() && it.residence().moves_gradient();
        let units = units.iter().map(|unit| unit.iter().filter(moves).cloned().collect()).collect();
        Self { units, expected: Vec::new(), coming: None, open: None, leaving: None }
    }

    pub fn expect(&mut self, order: &[usize]) -> Result<()> {
        self.expected =
            order.iter().rev().copied().filter(|&it| !self.units[it].is_empty()).collect();
        self.close()?;
        self.coming.take_if(|window| Some(&window.unit) != self.expected.last());
        Ok(())
    }

    /// The buffer for a contribution to `handle`, which counts as present from now on.
    pub fn contribute(
        &mut self,
        unit: usize,
        handle: &Parameter,
    ) -> Result<Option<(Buffer, bool)>> {
        let is_it = |other: &Parameter| other.identity() == handle.identity();
        let Some(at) = self.units[unit].iter().position(is_it) else { return Ok(None) };
        let window = self.open.take().map_or_else(|| self.open_next(unit), Ok)?;
        let pane = &mut self.open.insert(window).panes[at];
        pane.copying.wait()?;
        Ok(Some((pane.buffer.clone(), std::mem::replace(&mut pane.is_present, true))))
    }

    /// The window of `unit`. The one that follows starts to come.
    fn open_next(&mut self, unit: usize) -> Result<Window> {
        let come = self.coming.take().filter(|window| window.unit == unit);
        let window = come.map_or_else(|| self.start(unit), Ok)?;
        if let Some(at) = self.expected.iter().rposition(|&other| other == unit) {
            self.expected.truncate(at);
        }
        let uploads = |&next: &usize| {
            next != unit && self.units[next].iter().any(|handle| !handle.residence().is_sharded)
        };
        if let Some(next) = self.expected.last().copied().filter(uploads) {
            self.coming = Some(self.start(next)?);
        }
        Ok(window)
    }

    fn start(&mut self, unit: usize) -> Result<Window> {
        if self.leaving.as_ref().is_some_and(|window| window.unit == unit) {
            self.retire()?;
        }
        let panes = self.units[unit].iter().map(Pane::new).collect::<Result<_>>()?;
        Ok(Window { unit, panes, reductions: Vec::new() })
    }

    /// Finishes with the unit that is leaving, and sends the open one after it.
    pub fn close(&mut self) -> Result<()> {
        self.retire()?;
        let Some(mut window) = self.open.take() else { return Ok(()) };
        let mut sharded = Sharing::default();
        window.panes.retain(|pane| pane.is_present);
        for pane in &mut window.panes {
            let home = pane.handle.gradient_room()?;
            pane.copying.wait()?;
            if let Some(sharers) = &pane.sharers {
                pane.shard = Some(home.lend()?);
                sharded.add(sharers, &pane.buffer);
            } else {
                pane.copying = home.start_storing(&pane.buffer)?;
                pane.handle.accumulator().is_present = true;
            }
        }
        window.reductions = sharded.start(Operation::ReduceScatter)?;
        self.leaving = Some(window);
        Ok(())
    }

    /// Waits until the unit that is leaving is home.
    pub fn retire(&mut self) -> Result<()> {
        let Some(Window { panes, reductions, .. }) = self.leaving.take() else { return Ok(()) };
        reductions.into_iter().try_for_each(Pending::wait)?;
        panes.into_iter().try_for_each(Pane::arrive)
    }

    pub fn bytes(&self) -> usize {
        let windows = [&self.coming, &self.open, &self.leaving].into_iter().flatten();
        windows.flat_map(|window| &window.panes).map(|pane| pane.buffer.bytes()).sum()
    }
}

impl Pane {
    fn new(handle: &Parameter) -> Result<Self> {
        let home = handle.gradient_room()?;
        let (padded_len, sharers) = {
            let weights = handle.shared.weights.lock();
            (weights.padded_len, weights.sharers().cloned())
        };
        let buffer = home.device().allocate(home.dtype(), padded_len)?;
        let is_present = sharers.is_none() && handle.accumulator().is_present;
        let copying = match is_present {
            true => home.start_loading(&buffer)?,
            false => Copying::default(),
        };
        if !is_present && padded_len > handle.len() {
            home.device().launch(Fill { out: &buffer.skip(handle.len())?, value: 0.0 })?;
        }
        Ok(Self { handle: handle.clone(), buffer, is_present, copying, sharers, shard: None })
    }

    fn arrive(mut self) -> Result<()> {
        let Some((data, mut shard)) = self.sharers.zip(self.shard) else {
            return self.copying.wait();
        };
        let mut accumulator = self.handle.accumulator();
        let was_present = std::mem::replace(&mut accumulator.is_present, true);
        accumulator.add(&data.own_part(&self.buffer)?, &shard.buffer()?, was_present)?;
        shard.give_back()?.wait()
    }
}
