//! The weights that are on the device for their use, or on their way there.

use std::collections::BTreeMap;

use paceline_device::transport::{Operation, Pending};
use paceline_device::{Buffer, Copying};

use super::sharing::Sharing;
use crate::parameter::storage::fp8_room;
use crate::tensor::Quantized;
use crate::{Parameter, Result, Tensor};

pub(super) struct Arrivals {
    /// Of each unit, the parameters that need loading.
    units: Vec<Vec<Parameter>>,
    /// How many units are on their way beside the one in use. A shard on the host needs two, since
    /// it is uploaded before it is gathered.
    lookahead: usize,
    /// The units that are expected, the next one last.
    expected: Vec<usize>,
    in_use: Option<usize>,
    present: BTreeMap<usize, Arrival>,
}

/// One unit's weights.
struct Arrival {
    entries: Vec<Entry>,
    copies: Vec<Copying>,
    /// What is to be gathered, until that has been started.
    sharded: Sharing,
    gathering: Vec<Pending>,
}

/// One parameter's weights as they arrive, with what has been made of them.
pub(super) struct Entry {
    parameter: Parameter,
    whole: Buffer,
    working: Option<Buffer>,
    fp8: Option<Quantized>,
}

impl Arrivals {
    pub fn new(units: &[Vec<Parameter>]) -> Self {
        let needs_loading = |it: &&Parameter| it.shared.weights.lock().needs_loading();
        let of_unit = |unit: &Vec<Parameter>| unit.iter().filter(needs_loading).cloned().collect();
        let mut residences = units.iter().flatten().map(Parameter::residence);
        Self {
            lookahead: 1 + usize::from(residences.any(|it| it.is_sharded && it.weights_on_host)),
            units: units.iter().map(of_unit).collect(),
            expected: Vec::new(),
            in_use: None,
            present: BTreeMap::new(),
        }
    }

    pub fn expect(&mut self, order: &[usize]) -> Result<()> {
        self.expected =
            order.iter().rev().copied().filter(|&it| !self.units[it].is_empty()).collect();
        self.expected.dedup();
        self.advance(None)
    }

    /// Keeps the unit `in_use` and those that follow it, and frees the others.
    fn advance(&mut self, in_use: Option<usize>) -> Result<()> {
        self.in_use = in_use;
        if let Some(at) = self.expected.iter().rposition(|&unit| Some(unit) == in_use) {
            self.expected.truncate(at);
        }
        let all = in_use.into_iter().chain(self.expected.iter().rev().copied());
        let wanted: Vec<usize> = all.take(1 + self.lookahead).collect();
        let unwanted = self.present.keys().copied().filter(|unit| !wanted.contains(unit));
        for unit in unwanted.collect::<Vec<_>>() {
            self.present.remove(&unit).map_or(Ok(()), |mut arrival| arrival.wait())?;
        }
        for (turn, unit) in wanted.into_iter().enumerate() {
            let arrival = self.start(unit)?;
            if turn <= 1 {
                arrival.start_gathering()?;
            }
        }
        Ok(())
    }

    fn start(&mut self, unit: usize) -> Result<&mut Arrival> {
        let arrival =
            self.present.remove(&unit).map_or_else(|| Arrival::new(&self.units[unit]), Ok)?;
        Ok(self.present.entry(unit).or_insert(arrival))
    }

    /// The weights of a `parameter` of `unit`, if they need loading.
    pub fn entry(&mut self, unit: usize, parameter: &Parameter) -> Result<Option<&mut Entry>> {
        let is_it = |other: &Parameter| other.identity() == parameter.identity();
        let Some(at) = self.units[unit].iter().position(is_it) else { return Ok(None) };
        if self.in_use != Some(unit) {
            self.advance(Some(unit))?;
        }
        let arrival = self.start(unit)?;
        arrival.wait()?;
        Ok(Some(&mut arrival.entries[at]))
    }

    pub fn bytes(&self) -> usize {
        self.present.values().flat_map(|arrival| &arrival.entries).map(Entry::bytes).sum()
    }
}

impl Arrival {
    fn new(parameters: &[Parameter]) -> Result<Self> {
        let (mut entries, mut copies, mut sharded) = (Vec::new(), Vec::new(), Sharing::default());
        for parameter in parameters {
            let weights = parameter.shared.weights.lock();
            let (whole, copying) = weights.start_loading()?;
            weights.sharers().into_iter().for_each(|sharers| sharded.add(sharers, &whole));
            entries.push(Entry { parameter: parameter.clone(), whole, working: None, fp8: None });
            copies.push(copying);
        }
        Ok(Self { entries, copies, sharded, gathering: Vec::new() })
    }

    fn start_gathering(&mut self) -> Result<()> {
        if !self.sharded.is_empty() {
            self.wait()?;
            self.gathering = self.sharded.start(Operation::AllGather)?;
        }
        Ok(())
    }

    /// Waits for all that has been started.
    fn wait(&mut self) -> Result<()> {
        self.copies.drain(..).try_for_each(|mut copying| copying.wait())?;
        self.gathering.drain(..).try_for_each(Pending::wait)
    }
}

impl Entry {
    pub fn working(&mut self) -> Result<Buffer> {
        let working = self.working.take().map_or_else(|| self.decoded(), Ok)?;
        Ok(self.working.insert(working).clone())
    }

    pub fn fp8(&mut self) -> Result<Quantized> {
        if let Some(fp8) = &self.fp8 {
            return Ok(fp8.clone());
        }
        let fp8 = fp8_room(self.parameter.device(), self.parameter.shape())?;
        fp8.refill(&Tensor::from_buffer(self.decoded()?, self.parameter.shape()))?;
        Ok(self.fp8.insert(fp8).clone())
    }

    fn decoded(&self) -> Result<Buffer> {
        self.parameter.shared.weights.lock().decode(&self.whole, self.parameter.placement())
    }

    fn bytes(&self) -> usize {
        let residence = self.parameter.residence();
        let copy = Some(&self.whole).filter(|_| residence.moves_weights());
        let decoded = self.working.as_ref().filter(|_| residence.format.is_some());
        let fp8 = self.fp8.iter().flat_map(|it| &it.rows).map(Tensor::buffer);
        copy.into_iter().chain(decoded).chain(fp8).map(Buffer::bytes).sum()
    }
}
