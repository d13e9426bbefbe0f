//! From a candidate's estimate to a plan that is known to fit.
//!
//! Each dry run shows by how much the estimate of each rank is off, and the next setting is chosen
//! with that in mind. Steps of few micro-batches come first, since they are quick.

use paceline::Axis;

use super::Search;
use super::estimate::{Estimate, Estimator};
use super::probe::Probe;
use super::space::Candidate;
use crate::Result;
use crate::plan::Plan;

const SHORT_STEPS: usize = 4;
const WHOLE_STEPS: usize = 3;
/// The share of memory kept free when planning from a short step. A long step holds no more
/// activations, but in a pipeline it may fragment the arena further.
const GAP_GROWTH: f64 = 0.01;

/// The fastest plan of `candidate` that is found to fit.
pub(super) fn settle(
    search: &Search<'_>,
    probe: &Probe,
    candidate: &Candidate,
) -> Result<Option<Plan>> {
    let estimator = Estimator::new(search, probe, candidate)?;
    let is_shortened = candidate.few_micro_batches() < candidate.all_micro_batches();
    let may_grow = is_shortened && candidate.parallel.pipeline > 1;
    let budget = search.budget(&candidate.parallel);
    let aim = budget * if may_grow { 1.0 - GAP_GROWTH } else { 1.0 };
    let Some((mut estimate, mut budgets)) = by_short_steps(search, &estimator, candidate, aim)?
    else {
        return Ok(None);
    };
    for _ in 0..WHOLE_STEPS {
        let plan = search.plan(&estimate.setting)?;
        if plan.fits {
            return Ok(Some(plan));
        }
        let corrected = corrected(&estimate, &plan, budget * (1.0 - GAP_GROWTH));
        budgets = lower(&budgets, &corrected);
        let next = estimator.estimate(&budgets)?;
        if next.setting == estimate.setting {
            break;
        }
        estimate = next;
    }
    Ok(None)
}

/// The estimate whose short step is the fastest within `aim`, or else the last that fits at all,
/// with the budgets that gave it.
fn by_short_steps(
    search: &Search<'_>,
    estimator: &Estimator<'_>,
    candidate: &Candidate,
    aim: f64,
) -> Result<Option<(Estimate, Vec<f64>)>> {
    let mut budgets = vec![aim; candidate.parallel.pipeline];
    let (mut tried, mut has_missed) = (Vec::<(Plan, Estimate, Vec<f64>)>::new(), false);
    let is_within = |plan: &Plan| plan.peak_bytes.iter().all(|&peak| peak as f64 <= aim);
    for _ in 0..SHORT_STEPS {
        let estimate = estimator.estimate(&budgets)?;
        if tried.iter().any(|(plan, ..)| plan.setting == estimate.setting) {
            break;
        }
        let plan = short_plan(search, &estimate)?;
        let corrected = corrected(&estimate, &plan, aim);
        // Fragmentation varies with the setting, so after one overshoot the budgets only shrink.
        has_missed |= !is_within(&plan);
        let next = if has_missed { lower(&budgets, &corrected) } else { corrected };
        tried.push((plan, estimate, std::mem::replace(&mut budgets, next)));
    }
    let cost = |plan: &Plan| if is_within(plan) { plan.step_seconds } else { f64::INFINITY };
    let fitting = tried.into_iter().rev().filter(|(plan, ..)| plan.fits);
    let best = fitting.min_by(|a, b| cost(&a.0).total_cmp(&cost(&b.0)));
    Ok(best.map(|(_, estimate, budgets)| (estimate, budgets)))
}

/// The plan of a step of few micro-batches. Only the first rank of each stage gets a dry run.
fn short_plan(search: &Search<'_>, Estimate { candidate, setting, .. }: &Estimate) -> Result<Plan> {
    let (mut run, parallel) = (setting.applied_to(search.run), &setting.parallel);
    let samples = candidate.few_micro_batches() * setting.micro_batch_size;
    run.train.batch_size = run.train.batch_size.min(samples * parallel.data);
    let structure = run.structure(search.config.architecture())?;
    let stride = parallel.layout().stride(Axis::Pipeline);
    let firsts: Vec<usize> = (0..parallel.ranks()).map(|rank| rank - rank % stride).collect();
    Plan::of_kinds(&run, &structure, (search.machine, None), &firsts)
}

/// Each pipeline rank's next budget: `aim`, less the amount by which its peak was underestimated.
fn corrected(estimate: &Estimate, plan: &Plan, aim: f64) -> Vec<f64> {
    let slices = plan.peak_bytes.chunks(plan.peak_bytes.len() / estimate.peaks.len());
    let real = slices.map(|peaks| peaks.iter().copied().max().unwrap_or(0) as f64);
    real.zip(&estimate.peaks).map(|(real, estimated)| aim - (real - estimated)).collect()
}

fn lower(first: &[f64], second: &[f64]) -> Vec<f64> {
    first.iter().zip(second).map(|(a, b)| a.min(*b)).collect()
}
