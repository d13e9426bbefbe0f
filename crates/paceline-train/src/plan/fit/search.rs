//! Ranks all candidates by their estimates, and checks the best few by dry runs.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use paceline_schedule::Schedule;
use rayon::prelude::*;

use super::Search;
use super::estimate::{Estimate, Estimator};
use super::probe::{Load, Probe, Shape};
use super::settle::settle;
use super::space::Candidate;
use crate::Result;
use crate::plan::Plan;

/// Settings that are this many times slower than the best are dropped.
const SLOWEST_ALTERNATIVE: f64 = 1.5;
/// Candidates that are estimated side by side. It is fixed, so that threads change no result.
const CHUNK: usize = 16;
/// Extra candidates, to replace those that a dry run shows not to fit.
const SPARES: usize = 4;

type Probes = BTreeMap<Shape, Probe>;

impl Search<'_> {
    /// Up to `count` plans that fit, the fastest first.
    pub fn fastest(&self, count: usize) -> Result<Vec<Plan>> {
        let candidates = self.candidates();
        let probes = self.probes(&candidates)?;
        let ranking = self.ranking(candidates, &probes, count + SPARES)?;
        let (mut waiting, mut plans) = (shortlist(&ranking, count + SPARES), Vec::new());
        while plans.len() < count && !waiting.is_empty() {
            let next = waiting.par_drain(..waiting.len().min(count - plans.len()));
            let settled = next.map(|Estimate { candidate, .. }| {
                settle(self, &probes[&candidate.shape()], candidate)
            });
            plans.extend(settled.collect::<Result<Vec<_>>>()?.into_iter().flatten());
        }
        if plans.is_empty() {
            plans.extend(self.leanest()?.filter(|plan| plan.fits));
        }
        plans.sort_by(|a, b| a.step_seconds.total_cmp(&b.step_seconds));
        Ok(plans)
    }

    /// The plan that needs the least memory, if there is any candidate.
    pub fn leanest(&self) -> Result<Option<Plan>> {
        self.leanest_estimate()?.map(|estimate| self.plan(&estimate.setting)).transpose()
    }

    /// Whether some setting is estimated to fit, if there is any candidate.
    pub fn may_fit(&self) -> Result<Option<bool>> {
        Ok(self.leanest_estimate()?.map(|it| it.excess <= self.budget(&it.candidate.parallel)))
    }

    /// With a budget of nothing, an estimate's excess is its highest peak.
    fn leanest_estimate(&self) -> Result<Option<Estimate>> {
        let mut candidates = self.candidates();
        let smallest = candidates.iter().map(|candidate| candidate.micro_batch_size).min();
        let is_plain = |candidate: &Candidate| candidate.parallel.schedule == Schedule::OneFOneB;
        let has_plain = candidates.iter().any(is_plain);
        candidates.retain(|it| Some(it.micro_batch_size) == smallest && is_plain(it) == has_plain);
        let probes = self.probes(&candidates)?;
        let estimates = candidates.par_iter().map(|it| self.estimate(it, &probes, 0.0));
        let estimates = estimates.collect::<Result<Vec<_>>>()?;
        let lack = |it: &Estimate| it.excess - self.budget(&it.candidate.parallel);
        Ok(estimates.into_iter().min_by(|a, b| lack(a).total_cmp(&lack(b))))
    }

    fn probes(&self, candidates: &[Candidate]) -> Result<Probes> {
        let shapes: BTreeSet<Shape> = candidates.iter().map(Candidate::shape).collect();
        shapes.into_par_iter().map(|shape| Ok((shape, Probe::of(self, shape)?))).collect()
    }

    fn estimate(&self, candidate: &Candidate, probes: &Probes, budget: f64) -> Result<Estimate> {
        let estimator = Estimator::new(self, &probes[&candidate.shape()], candidate)?;
        estimator.estimate(&vec![budget; candidate.parallel.pipeline])
    }

    /// The estimates that fit, the fastest first, as far as they can be among the best `count`.
    fn ranking(
        &self,
        candidates: Vec<Candidate>,
        probes: &Probes,
        count: usize,
    ) -> Result<Vec<Estimate>> {
        let with_bound = |it: Candidate| Some((self.bound(&it, &probes[&it.shape()])?, it));
        let mut bounded: Vec<_> = candidates.into_iter().filter_map(with_bound).collect();
        bounded.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut ranking, mut limit) = (Vec::<Estimate>::new(), f64::INFINITY);
        for chunk in bounded.chunks(CHUNK) {
            let hopeful = chunk.par_iter().filter(|(bound, _)| *bound <= limit);
            let estimates =
                hopeful.map(|(_, it)| self.estimate(it, probes, self.budget(&it.parallel)));
            ranking.extend(estimates.collect::<Result<Vec<_>>>()?);
            ranking.retain(|estimate| estimate.excess == 0.0);
            ranking.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
            let slowest = ranking.first().map_or(limit, |best| SLOWEST_ALTERNATIVE * best.seconds);
            ranking.retain(|estimate| estimate.seconds <= slowest);
            let mut seen = HashSet::new();
            let last = ranking.iter().filter(|it| seen.insert(degrees(it))).nth(count - 1);
            limit = last.map_or(slowest, |estimate| estimate.seconds);
        }
        Ok(ranking)
    }

    /// A lower bound on the step's time: perfect balance, no recomputation and no idling. `None` if
    /// the weights, their state and one fully recomputed micro-batch already exceed the budget.
    fn bound(&self, candidate: &Candidate, probe: &Probe) -> Option<f64> {
        let (layers, pipeline) =
            (self.config.architecture().layers.len() as f64, candidate.parallel.pipeline as f64);
        let least = Load::default().plus(&probe.block.load, layers / pipeline);
        let bytes = least.state(&candidate.parallel) + least.held_after_forward;
        let whole = probe.head.load.plus(&probe.plain.load, layers);
        (bytes <= self.budget(&candidate.parallel))
            .then(|| candidate.micro_batches() * whole.work_seconds() / pipeline)
    }
}

fn degrees(estimate: &Estimate) -> [usize; 4] {
    let parallel = &estimate.candidate.parallel;
    [parallel.tensor, parallel.pipeline, parallel.context, parallel.expert]
}

/// Picks `count` estimates: first the fastest of each set of degrees, and then
/// the fastest of the rest.
fn shortlist(ranking: &[Estimate], count: usize) -> Vec<&Estimate> {
    let mut seen = HashSet::new();
    let (firsts, others): (Vec<_>, Vec<_>) =
        ranking.iter().partition(|it| seen.insert(degrees(it)));
    firsts.into_iter().chain(others).take(count).collect()
}
