//! The fastest setting that fits, and what to do when none does.

mod constraints;
mod economies;
mod estimate;
mod probe;
mod search;
mod settle;
mod space;

use paceline_device::Bytes;
use serde::Serialize;

use self::constraints::Search;
use self::space::Candidate;
use super::limits::check_micro_batches;
use super::{Machine, Plan, Setting};
use crate::hf::ModelConfig;
use crate::run_file::Run;
use crate::{Error, Result, thread_pool};

/// The plans that a search shows.
const SHOWN: usize = 5;
/// The plans of which advice takes the best.
const COMPARED: usize = 2;
/// The time of a search grows with the cards.
const MOST_SEARCHED_CARDS: usize = 1 << 16;
/// Advice looks no further than this many cards.
const MOST_CARDS: usize = 1 << 14;
/// Beyond this many, advice counts cards in whole nodes.
const FEW_CARDS: usize = 8;

const SEARCHED_KEYS: [&str; 18] = [
    "parallel.tensor",
    "parallel.pipeline",
    "parallel.data",
    "parallel.expert",
    "parallel.context",
    "parallel.shard",
    "parallel.sequence",
    "parallel.schedule",
    "parallel.stages_per_rank",
    "parallel.balance",
    "train.micro_batch_size",
    "recompute.blocks",
    "recompute.norms",
    "recompute.activations",
    "recompute.micro_batches",
    "memory.offload",
    "memory.state",
    "memory.frozen_weights",
];

/// What goes with a proposal of compact state or of quantized weights.
pub(super) const ARITHMETIC_NOTE: &str =
    "Nothing fits that leaves the arithmetic as it is, so this changes the results a little.";

/// What a search found. All its plans fit.
#[derive(Clone, Debug, Serialize)]
pub struct Fit {
    /// The fastest.
    #[serde(flatten)]
    pub best: Plan,
    /// The next best, with other degrees where there are any, the fastest first.
    pub alternatives: Vec<Plan>,
    /// Whether they have compact state or quantized weights that the run file does not ask for.
    pub changes_arithmetic: bool,
}

/// The fastest settings for `run` on `cards` of `machine`, among those that keep what it states.
///
/// # Errors
/// If none fits. The message says by how much, and what would be enough.
pub fn fit(run: &Run, config: &ModelConfig, cards: usize, machine: &Machine) -> Result<Fit> {
    if !(1..=MOST_SEARCHED_CARDS).contains(&cards) {
        let advice =
            if cards > 0 { "; for more, state the degrees and plan with --on" } else { "" };
        return Err(Error::input(format!(
            "the number of cards must be from 1 to {MOST_SEARCHED_CARDS}, which is the limit of a \
             search, but is {cards}{advice}"
        )));
    }
    thread_pool::start()?;
    let keeps = |key: &str| run.states(key);
    let search = Search::new(run, config, (cards, machine), &keeps);
    let fewest = search.all_candidates().iter().map(Candidate::all_micro_batches).min();
    check_micro_batches(run, config.architecture(), fewest.unwrap_or(0))?;
    let ways = [Search::fastest_as_stated, Search::fastest_offloaded, Search::fastest_rounded];
    for (way, changes_arithmetic) in ways.into_iter().zip([false, false, true]) {
        let mut plans = way(&search, SHOWN)?.into_iter();
        if let Some(best) = plans.next() {
            return Ok(Fit { best, alternatives: plans.collect(), changes_arithmetic });
        }
    }
    let stated: Vec<&str> = SEARCHED_KEYS.into_iter().filter(|key| keeps(key)).collect();
    let kept = match stated.is_empty() {
        true => String::new(),
        false => format!("\nThe search keeps what the run file states: {}.", stated.join(", ")),
    };
    let Some(leanest) = search.leanest()? else {
        return Err(Error::input(format!(
            "no layout uses exactly {cards} ranks: tensor has to divide the {} heads, pipeline is \
             at most {}, data is at most the batch size of {}, and their product is {cards}.{kept}",
            config
                .architecture()
                .layers
                .iter()
                .map(|layer| layer.mixer.heads()[0])
                .min()
                .unwrap_or(1),
            config.architecture().layers.len() + 2,
            run.train.batch_size
        )));
    };
    let more = fewest_cards(&search)?.map(|plan| {
        format!(
            " The fewest cards found to be enough are {}, as {}.",
            plan.ranks.len(),
            plan.setting.layout()
        )
    });
    Err(Error::input(format!(
        "nothing fits on {cards} x {}, by {}: the leanest setting, {}, {}.{}{kept}",
        leanest.device,
        Bytes(leanest.needed_bytes.saturating_sub(leanest.memory_bytes)),
        leanest.setting.layout(),
        leanest.need(),
        more.unwrap_or_default(),
    )))
}

/// A sentence on how `run`, which does not fit, can be made to: by its micro-batch size and
/// recomputation if those are enough, else by another layout, else by offloading, else by other
/// arithmetic or more cards.
pub fn cheapest_change(run: &Run, config: &ModelConfig, machine: &Machine) -> Result<String> {
    thread_pool::start()?;
    let structure = run.structure(config.architecture())?;
    let changes = |plan: &Plan| plan.setting.changes_from(&Setting::of(run, &structure)).join("; ");
    let ranks = (run.parallel.ranks(), machine);
    let is_layout = |key: &str| key.starts_with("parallel.") && ranks.0 > 1;
    let same_layout = Search::new(run, config, ranks, &is_layout);
    let any_layout = Search::new(run, config, ranks, &|_| false);
    let has_few_cards = ranks.0 <= MOST_CARDS;
    let searches = [&same_layout, &any_layout];
    let searches = &searches[..if has_few_cards && ranks.0 > 1 { 2 } else { 1 }];
    let cheapest = |way: fn(&Search<'_>, usize) -> Result<Vec<Plan>>| {
        let found = searches.iter().map(|search| Ok(way(search, COMPARED)?.first().map(changes)));
        found.filter_map(Result::<Option<String>>::transpose).next().transpose()
    };
    for way in [
        |it: &Search<'_>, count| it.fastest_as_stated(count),
        |it: &Search<'_>, count| it.fastest_offloaded(count),
    ] {
        if let Some(changes) = cheapest(way)? {
            return Ok(format!("The cheapest change that fits: {changes}"));
        }
    }
    let rounded = cheapest(|search, count| search.fastest_rounded(count))?;
    let rounded = rounded
        .map(|it| format!("\nIt also fits here with: {it}\n{ARITHMETIC_NOTE}"))
        .unwrap_or_default();
    if !has_few_cards {
        let advice = "No train.micro_batch_size or recomputation is enough for this layout; raise \
                      parallel.tensor or parallel.pipeline";
        return Ok(format!("{advice}{rounded}"));
    }
    let mut advice = "No layout, train.micro_batch_size or recomputation is enough".to_owned();
    if let Some(leanest) = any_layout.leanest()? {
        advice += &format!(": the leanest still {}", leanest.need());
    }
    let advice = match fewest_cards(&any_layout)? {
        Some(plan) => {
            format!("{advice}. It fits on {} cards: {}", plan.ranks.len(), changes(&plan))
        }
        None if !has_room(&any_layout) => format!("{advice}. No model fits beside the reserve"),
        None => format!("{advice}. Take a smaller model or a shorter data.sequence_length"),
    };
    Ok(advice + &rounded)
}

/// Whether a card's memory is more than its reserve.
fn has_room(Search { machine, run, .. }: &Search<'_>) -> bool {
    machine.memory_for(run) > machine.reserve_bytes
}

/// The fastest plan on the fewest cards, beyond those of `search`, that are found to be enough.
fn fewest_cards(search: &Search<'_>) -> Result<Option<Plan>> {
    // More ranks on a host bring no more memory.
    if search.machine.is_one_memory(search.run) || !has_room(search) {
        return Ok(None);
    }
    let on = |cards| Search::new(search.run, search.config, (cards, search.machine), search.keeps);
    // Each count up to a few, and then four from each power of two to the next.
    let next = |&cards: &usize| {
        let stride = if cards < FEW_CARDS { 1 } else { FEW_CARDS.max(1 << (cards.ilog2() - 2)) };
        Some((cards + 1).next_multiple_of(stride))
    };
    let counts = std::iter::successors(next(&search.ranks), next);
    for search in counts.take_while(|&cards| cards <= MOST_CARDS).map(on) {
        if search.may_fit()? == Some(true)
            && let Some(plan) = search.fastest(1)?.into_iter().next()
        {
            return Ok(Some(plan));
        }
    }
    Ok(None)
}
