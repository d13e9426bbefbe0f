//! Brings weights that are kept elsewhere to the device, a unit ahead of their use, and takes
//! gradients away behind backward. It serves sharded, offloaded and quantized parameters alike.
//!
//! A *unit* is the parameters of one block, or of one end of the model. The loader is told in which
//! order the units will be used, and follows the ops as they hold weights and add to gradients. A
//! wrong forecast costs time and changes no result. What the loader does depends only on the order
//! of the units, so data ranks that run the same schedule start the same collectives.

mod arrivals;
mod sharing;
mod windows;

use std::sync::{Arc, Weak};

use paceline_device::Buffer;
use parking_lot::Mutex;

use self::arrivals::Arrivals;
use self::windows::Windows;
use super::Parameter;
use crate::Result;
use crate::tensor::Quantized;

/// The units that are about to be used, in order.
#[derive(Clone, Debug, Default)]
pub struct Itinerary {
    /// Those whose weights will be read.
    pub weights: Vec<usize>,
    /// Those whose gradients will be added to.
    pub gradients: Vec<usize>,
}

/// The loader of one rank's model. Clones share it.
#[derive(Clone)]
pub struct Loader(Arc<Mutex<State>>);

/// A parameter's way to its loader, which owns the parameter.
pub(super) struct WeakLoader(Weak<Mutex<State>>);

impl WeakLoader {
    pub fn upgrade(&self) -> Option<Loader> {
        self.0.upgrade().map(Loader)
    }
}

struct State {
    arrivals: Arrivals,
    windows: Windows,
    /// The unit that was used last.
    current: Option<usize>,
}

impl State {
    /// Backward has done with a unit's gradients when another unit is used.
    fn enter(&mut self, unit: usize) -> Result<()> {
        if self.current.replace(unit) == Some(unit) { Ok(()) } else { self.windows.close() }
    }
}

impl Loader {
    /// Takes charge of the parameters of `units`, which are settled. A tied parameter is in one unit
    /// for each of its handles.
    pub fn new(units: &[Vec<Parameter>]) -> Self {
        let state =
            State { arrivals: Arrivals::new(units), windows: Windows::new(units), current: None };
        let state = Arc::new(Mutex::new(state));
        for (unit, parameters) in units.iter().enumerate() {
            for Parameter { shared, is_twin } in parameters {
                let link = || (WeakLoader(Arc::downgrade(&state)), unit);
                shared.units[usize::from(*is_twin)].get_or_init(link);
            }
        }
        Self(state)
    }

    /// Starts to bring the first units of `itinerary`. Call it between the actions of a schedule:
    /// sharded gradients are then reduced once for each micro-batch, whatever the schedule.
    pub fn expect(&self, itinerary: &Itinerary) -> Result<()> {
        let state = &mut *self.0.lock();
        state.windows.expect(&itinerary.gradients)?;
        state.arrivals.expect(&itinerary.weights)
    }

    /// Brings all gradients home, and frees all that the loader holds.
    pub fn finish(&self) -> Result<()> {
        self.expect(&Itinerary::default())?;
        self.0.lock().windows.retire()
    }

    /// What it holds of the arena.
    pub fn live_bytes(&self) -> usize {
        let state = self.0.lock();
        state.arrivals.bytes() + state.windows.bytes()
    }

    /// The working copy of a `parameter` of `unit`, unless that is always on the device.
    pub(super) fn working(&self, unit: usize, parameter: &Parameter) -> Result<Option<Buffer>> {
        let state = &mut *self.0.lock();
        state.enter(unit)?;
        state.arrivals.entry(unit, parameter)?.map(arrivals::Entry::working).transpose()
    }

    /// The same for its FP8 copy.
    pub(super) fn fp8(&self, unit: usize, parameter: &Parameter) -> Result<Option<Quantized>> {
        let state = &mut *self.0.lock();
        state.enter(unit)?;
        state.arrivals.entry(unit, parameter)?.map(arrivals::Entry::fp8).transpose()
    }

    /// What backward is about to add to in place of the gradient, and whether that holds anything.
    pub(super) fn gradient(
        &self,
        unit: usize,
        handle: &Parameter,
    ) -> Result<Option<(Buffer, bool)>> {
        let state = &mut *self.0.lock();
        state.enter(unit)?;
        state.windows.contribute(unit, handle)
    }
}
