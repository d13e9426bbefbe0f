//! Completes gradients that several ranks or several uses have each seen a part of.

use std::collections::HashSet;
use std::slice;
use std::sync::Arc;

use paceline_device::kernel::{Binary, Convert, Fill, Operator};
use paceline_device::transport::{Collectives, Operation, Pending};
use paceline_device::{Buffer, Stored};
use parking_lot::Mutex;

use super::member::{Member, is_tied_across_stages};
use crate::parameter::Arrival;
use crate::{DType, Group, Mesh, Parameter, Result};

/// A bucket closes once it has this many elements: enough to fill the links, and few enough that
/// most buckets are under way before backward ends.
const BUCKET_ELEMENTS: usize = 1 << 24;

/// Makes `gradient` complete on this data-parallel rank. It is what the rank keeps of `member`'s, or
/// a copy of that.
pub(super) fn complete(member: &Member, gradient: &Buffer, mesh: &Mesh) -> Result<()> {
    if let Some(twin) = member.parameter.existing_twin() {
        let right = &twin.gradient_or_zeros()?.fetch()?;
        let sum = Binary { operator: Operator::Add, left: gradient, right, out: gradient };
        gradient.device().launch(sum)?;
    }
    if is_tied_across_stages(&member.parameter) {
        mesh.embedding().all_reduce(slice::from_ref(gradient))?;
    }
    sum_partial_rows(&member.parameter, gradient, mesh.tensor())
}

/// Sums the rows that several tensor ranks hold, by way of a buffer with room for all such rows.
fn sum_partial_rows(parameter: &Parameter, gradient: &Buffer, tensor: &Group) -> Result<()> {
    let placement = parameter.placement();
    let Some(section) = &placement.partial else { return Ok(()) };
    if placement.rows == slice::from_ref(section) {
        return tensor.all_reduce(slice::from_ref(gradient));
    }
    let (device, width) = (gradient.device(), placement.columns.len());
    let sums = device.allocate(DType::F32, section.len() * width)?;
    let (mut pairs, held) = (Vec::new(), parameter.held());
    for part in placement.runs().filter(|part| section.contains(&part.rows.start)) {
        let (first, end) = (part.elements.start.max(held.start), part.elements.end.min(held.end));
        if first < end {
            let start = (part.rows.start - section.start) * width + first - part.elements.start;
            pairs.push((
                sums.slice(start..start + end - first)?,
                gradient.slice(first - held.start..end - held.start)?,
            ));
        }
    }
    device.launch(Fill { out: &sums, value: 0.0 })?;
    pairs.iter().try_for_each(|(sum, own)| device.launch(Convert { input: own, out: sum }))?;
    tensor.all_reduce(slice::from_ref(&sums))?;
    pairs.iter().try_for_each(|(sum, own)| device.launch(Convert { input: sum, out: own }))
}

/// Reduce-scatters gradients over the data-parallel ranks, in buckets that every rank forms and
/// starts in the same order. Sharded parameters are left to their loader. Clones share it.
#[derive(Clone)]
pub(super) struct Reducer(Arc<Mutex<[Buckets; 2]>>);

/// Those of the parameters that one group of ranks holds: all data ranks, or those with the same experts.
struct Buckets {
    data: Group,
    /// In the order in which backward finishes them.
    buckets: Vec<Vec<Parameter>>,
    /// How many of the first may start before the step. The others hold gradients that must
    /// first be [completed](complete).
    early: usize,
    /// Those with weights or a gradient on the host, which take their turns in the step.
    offloaded: Vec<Parameter>,
    finished: HashSet<u64>,
    started: Vec<Pending>,
    /// The gathering of each bucket's new weights.
    arrivals: Vec<Arrival>,
}

impl Drop for Buckets {
    /// The other ranks count on this one's part in the gathering.
    fn drop(&mut self) {
        let _ = self.await_weights();
    }
}

fn buckets<'a>(members: impl Iterator<Item = &'a Member>) -> Vec<Vec<Parameter>> {
    let (mut buckets, mut filled) = (Vec::<Vec<Parameter>>::new(), 0);
    for Member { parameter, .. } in members {
        match buckets.last_mut() {
            Some(bucket) if filled < BUCKET_ELEMENTS => bucket.push(parameter.clone()),
            _ => {
                buckets.push(vec![parameter.clone()]);
                filled = 0;
            }
        }
        filled += parameter.len();
    }
    buckets
}

impl Reducer {
    pub(super) fn new(members: &[Member], mesh: &Mesh) -> Self {
        let (experts, others): (Vec<_>, Vec<_>) =
            members.iter().partition(|it| it.parameter.placement().expert_ranks() > 1);
        let both = [
            Buckets::new(&others, mesh.replicas()),
            Buckets::new(&experts, mesh.expert_replicas()),
        ];
        Self(Arc::new(Mutex::new(both)))
    }

    /// Notes that this step will add no more to these gradients, and starts the buckets that are
    /// thereby full. All data-parallel ranks must call it at the same points of their schedule.
    pub fn finished(&self, parameters: &[Parameter]) -> Result<()> {
        self.0.lock().iter_mut().try_for_each(|buckets| buckets.finished(parameters))
    }

    /// Starts the remaining buckets, and waits for all.
    pub(super) fn finish(&self) -> Result<()> {
        self.0.lock().iter_mut().try_for_each(Buckets::finish)
    }

    /// Starts to give every rank the working weights that the others have updated. Each parameter
    /// waits for its own when they are next used.
    pub(super) fn gather_weights(&self) -> Result<()> {
        self.0.lock().iter_mut().try_for_each(Buckets::gather_weights)
    }
}

/// A rank that had no sample has no gradient, and adds zeros.
fn padded_gradient(parameter: &Parameter) -> Result<Stored> {
    parameter.gradient_or_zeros().and_then(|_| parameter.gradient_room())
}

impl Buckets {
    fn new(members: &[&Member], data: &Group) -> Self {
        let is_replicated = |it: &&Member| data.size() > 1 && !it.parameter.residence().is_sharded;
        let (offloaded, resident): (Vec<_>, Vec<_>) =
            (members.iter().copied().rev().filter(is_replicated)).partition(|it| {
                it.parameter.residence().moves_weights()
                    || it.parameter.residence().moves_gradient()
            });
        let offloaded = offloaded.into_iter().map(|member| member.parameter.clone()).collect();
        let members = resident.into_iter();
        let mut all = buckets(members.clone().filter(|member| !member.is_incomplete()));
        let early = all.len();
        all.extend(buckets(members.filter(|member| member.is_incomplete())));
        let (data, finished, started) = (data.clone(), HashSet::new(), Vec::new());
        Self { data, buckets: all, early, offloaded, finished, started, arrivals: Vec::new() }
    }

    fn finished(&mut self, parameters: &[Parameter]) -> Result<()> {
        self.finished.extend(parameters.iter().map(Parameter::identity));
        let is_full = |bucket: &&Vec<Parameter>| {
            bucket.iter().all(|parameter| self.finished.contains(&parameter.identity()))
        };
        let full = self.buckets[..self.early].iter().take_while(is_full).count();
        self.start_up_to(full)
    }

    fn finish(&mut self) -> Result<()> {
        let all = self.buckets.len();
        self.start_up_to(all)?;
        self.finished.clear();
        self.buckets.iter().flatten().for_each(|parameter| parameter.seal_gradient(false));
        self.started.drain(..).try_for_each(Pending::wait)?;
        self.offloaded.iter().try_for_each(|parameter| {
            padded_gradient(parameter)?.edit(|all| self.data.reduce_scatter(slice::from_ref(all)))
        })
    }

    fn gather_weights(&mut self) -> Result<()> {
        self.await_weights()?;
        self.offloaded.iter().try_for_each(|parameter| {
            parameter.working_room().edit(|all| self.data.all_gather(slice::from_ref(all)))
        })?;
        for bucket in self.buckets.iter().rev() {
            let working = bucket.iter().map(|parameter| parameter.working_room().fetch());
            let working = working.collect::<Result<Vec<_>>>()?;
            let arrival = Arrival::new(self.data.start(Operation::AllGather, &working)?);
            bucket.iter().for_each(|parameter| parameter.expect(&arrival));
            self.arrivals.push(arrival);
        }
        Ok(())
    }

    fn await_weights(&mut self) -> Result<()> {
        self.arrivals.drain(..).try_for_each(|arrival| arrival.wait())
    }

    fn start_up_to(&mut self, end: usize) -> Result<()> {
        for bucket in self.buckets.iter().take(end).skip(self.started.len()) {
            let padded = |parameter| padded_gradient(parameter)?.fetch();
            let gradients = bucket.iter().map(padded).collect::<Result<Vec<_>>>()?;
            self.started.push(self.data.start(Operation::ReduceScatter, &gradients)?);
            bucket.iter().for_each(|parameter| parameter.seal_gradient(true));
        }
        Ok(())
    }
}
