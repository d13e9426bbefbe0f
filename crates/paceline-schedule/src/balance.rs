//! Cuts a model into stages of about equal cost.

use crate::error::checked_cost;
use crate::{Error, Result};

/// Costs are scaled to integers, with the largest one at this value.
const UNIT: f64 = 1e9;

/// How many consecutive parts each of `stages` takes, at least one each.
///
/// The costliest stage is as cheap as it can be, and within that the stages are as even as they can
/// be. Where that leaves a choice the later stages take more, since they hold fewer activations.
///
/// # Errors
/// If there are no stages or more stages than parts, or a cost is negative or not finite.
pub fn balance(costs: &[f64], stages: usize) -> Result<Vec<usize>> {
    check_stage_count(stages, costs.len(), String::new)?;
    let costliest = costs
        .iter()
        .try_fold(f64::MIN_POSITIVE, |most, &cost| checked_cost(cost).map(|cost| most.max(cost)))?;
    // Whole numbers, so that equal layers tie exactly and every rank breaks the tie the same way.
    let mut before = vec![0u128];
    for cost in costs {
        before.push(before[before.len() - 1] + (cost / costliest * UNIT) as u128 + 1);
    }
    // The best cut's costliest stage is at most the mean plus one part, which narrows the search.
    let bound = before[costs.len()] / stages as u128 + UNIT as u128 + 2;
    let (bottleneck, _) = best_cuts(&before, stages, bound, u128::max);
    let (_, counts) = best_cuts(&before, stages, bottleneck, |total, cost| total + cost * cost);
    Ok(counts)
}

/// The least score of any cut into `stages` that each cost at most `limit`, and that cut.
/// `before[i]` is the cost of the first `i` parts, and `extend` adds a stage's cost to a score.
fn best_cuts(
    before: &[u128],
    stages: usize,
    limit: u128,
    extend: fn(u128, u128) -> u128,
) -> (u128, Vec<usize>) {
    let parts = before.len() - 1;
    // For each number of stages and of parts: the best score, and where the last stage starts.
    let mut best = vec![vec![None::<(u128, usize)>; parts + 1]; stages + 1];
    best[0][0] = Some((0, 0));
    for stage in 1..=stages {
        let later = stages - stage;
        let can_end = |end: usize| {
            before[end] <= limit * stage as u128
                && before[parts] - before[end] <= limit * later as u128
        };
        for end in (stage..=parts - later).filter(|&end| can_end(end)) {
            let starts =
                (stage - 1..end).rev().take_while(|&start| before[end] - before[start] <= limit);
            let scores = starts.filter_map(|start| {
                best[stage - 1][start]
                    .map(|(score, _)| (extend(score, before[end] - before[start]), start))
            });
            best[stage][end] = scores.min();
        }
    }
    let mut counts = vec![0; stages];
    let mut end = parts;
    for stage in (1..=stages).rev() {
        let start = best[stage][end].map_or(0, |(_, start)| start);
        counts[stage - 1] = end - start;
        end = start;
    }
    (best[stages][parts].map_or(0, |(score, _)| score), counts)
}

/// How many of `layers` each stage takes, when the first also runs the embedding and the last the
/// head. Those two stages may take no layer at all.
///
/// # Errors
/// As for [`balance`], with the embedding and the head counted as parts.
pub fn balance_layers(
    embedding: f64,
    layers: &[f64],
    head: f64,
    stages: usize,
) -> Result<Vec<usize>> {
    check_layer_stage_count(stages, layers.len())?;
    let mut counts = balance(&[&[embedding], layers, &[head]].concat(), stages)?;
    counts[0] -= 1;
    counts[stages - 1] -= 1;
    Ok(counts)
}

/// Checks a user's own count of layers for each stage, by the rules of [`balance_layers`].
///
/// # Errors
/// If the counts do not fit the stages or the layers, or leave a stage with nothing to run.
pub fn check_layer_balance(counts: &[usize], layers: usize, stages: usize) -> Result<()> {
    check_layer_stage_count(stages, layers)?;
    if counts.len() != stages {
        return Err(Error::BalanceLength { given: counts.len(), stages });
    }
    let sum = counts.iter().fold(0usize, |sum, &count| sum.saturating_add(count));
    if sum != layers {
        return Err(Error::BalanceSum { sum, layers });
    }
    (1..stages - 1)
        .find(|&stage| counts[stage] == 0)
        .map_or(Ok(()), |stage| Err(Error::EmptyStage(stage)))
}

fn check_layer_stage_count(stages: usize, layers: usize) -> Result<()> {
    check_stage_count(stages, layers.saturating_add(2), || {
        format!(" ({layers} layers, the embedding and the head)")
    })
}

fn check_stage_count(stages: usize, parts: usize, detail: impl FnOnce() -> String) -> Result<()> {
    match stages {
        0 => Err(Error::Empty("stage")),
        _ if stages > parts => Err(Error::TooManyStages { stages, parts, detail: detail() }),
        _ => Ok(()),
    }
}
