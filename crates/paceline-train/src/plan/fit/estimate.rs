//! A candidate's best balance and recomputation, with a rough peak and time, from a probe's parts.
//!
//! These figures only steer the search. What it reports comes from dry runs of the whole step.

use std::collections::BTreeSet;

use paceline::Axis;
use paceline_schedule::{Action, Costs, Program, Rank, Stage, StageMap, Transfer, Work};

use super::Search;
use super::probe::{Footprint, Load, Probe};
use super::space::Candidate;
use crate::plan::Setting;
use crate::run_file::{LayerCount, RecomputeMicroBatches, RecomputeSettings};
use crate::{Error, Result};

/// A pipeline rank has a send and a receive under way, and a gradient in hand.
const BOUNDARIES_IN_FLIGHT: f64 = 3.0;
/// The arena's fragmentation in a pipeline, as a share of the activations that are held.
const PIPELINE_GAPS: f64 = 0.06;

/// How many layers of a stage recompute in each of the [`WAYS`].
type Counts = [usize; WAYS.len()];

/// The kinds of recomputation, from the most time per byte saved to the least.
const WAYS: [usize; 3] = [BLOCKS, ACTIVATIONS, NORMS];
const BLOCKS: usize = 0;
const ACTIVATIONS: usize = 1;
const NORMS: usize = 2;

/// The micro-batches that a stage holds at one moment.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct InFlight {
    before_input_gradient: usize,
    before_weight_gradient: usize,
}

/// For each stage of a rank.
type Waiting = Vec<InFlight>;

/// A whole setting with its rough figures.
#[derive(Clone, Debug)]
pub(super) struct Estimate {
    pub candidate: Candidate,
    pub setting: Setting,
    /// By pipeline rank, before any correction.
    pub peaks: Vec<f64>,
    /// The most by which a rank is above its budget, or zero.
    pub excess: f64,
    pub seconds: f64,
}

/// One pipeline rank with some layers, and the least recomputation that fits.
#[derive(Clone)]
struct Packed {
    layers: Vec<usize>,
    counts: Vec<Counts>,
    loads: Vec<Load>,
    peak: f64,
    excess: f64,
}

impl Packed {
    fn total(&self) -> Load {
        self.loads.iter().fold(Load::default(), |sum, load| sum.plus(load, 1.0))
    }

    /// Fitting comes before speed.
    fn badness(&self) -> (f64, f64) {
        (self.excess, self.loads.iter().map(Load::work_seconds).sum())
    }
}

/// A candidate with its schedule laid out.
pub(super) struct Estimator<'a> {
    search: &'a Search<'a>,
    probe: &'a Probe,
    candidate: &'a Candidate,
    map: StageMap,
    program: Program,
    /// By rank, the moments at which it holds the most micro-batches.
    fullest_moments: Vec<Vec<Waiting>>,
}

impl<'a> Estimator<'a> {
    pub fn new(search: &'a Search<'a>, probe: &'a Probe, candidate: &'a Candidate) -> Result<Self> {
        let map = candidate.parallel.stage_map().map_err(Error::input)?;
        let program = Program::new(candidate.parallel.schedule, map, candidate.few_micro_batches());
        let program = program.map_err(Error::input)?;
        let fullest_moments =
            (0..map.ranks()).map(|rank| fullest_moments(&program, Rank(rank))).collect();
        Ok(Self { search, probe, candidate, map, program, fullest_moments })
    }

    /// The best setting in which each pipeline rank stays within its entry of `budgets`.
    pub fn estimate(&self, budgets: &[f64]) -> Result<Estimate> {
        let ranks = self.balance(budgets);
        let by_stage = |stage| (&ranks[self.map.rank_of(stage).0], self.map.slot_of(stage));
        let stages: Vec<_> = (0..self.map.stages()).map(Stage).map(by_stage).collect();
        let balance: Vec<usize> = stages.iter().map(|(rank, slot)| rank.layers[*slot]).collect();
        let counts: Vec<Counts> = stages.iter().map(|(rank, slot)| rank.counts[*slot]).collect();
        let loads: Vec<Load> = stages.iter().map(|(rank, slot)| rank.loads[*slot]).collect();

        let mut parallel = self.candidate.parallel.clone();
        let recompute = self.recompute(&balance, &counts);
        parallel.balance = Some(balance);
        let (micro_batch_size, memory) =
            (self.candidate.micro_batch_size, self.search.run.memory.clone());
        Ok(Estimate {
            candidate: self.candidate.clone(),
            setting: Setting { micro_batch_size, parallel, recompute, memory },
            peaks: ranks.iter().map(|rank| rank.peak).collect(),
            excess: ranks.iter().map(|rank| rank.excess).fold(0.0, f64::max),
            seconds: self.seconds(&ranks, &loads)?,
        })
    }

    /// Assigns the layers greedily: each goes to the rank that has the lowest `badness` with it.
    fn balance(&self, budgets: &[f64]) -> Vec<Packed> {
        let ends = [self.map.first(), self.map.last()];
        let kept = self.candidate.parallel.balance.as_ref();
        let fewest =
            |stage: Stage| kept.map_or(usize::from(!ends.contains(&stage)), |it| it[stage.0]);
        let pack = |rank: usize, layers| self.pack(Rank(rank), layers, budgets[rank]);
        let start = |rank| pack(rank, self.map.stages_of(Rank(rank)).map(fewest).collect());
        let mut ranks: Vec<Packed> = (0..self.map.ranks()).map(start).collect();
        let grown = |rank: usize, packed: &Packed| {
            let (work, mut layers) =
                (|slot: usize| packed.loads[slot].work_seconds(), packed.layers.clone());
            let lightest = (0..layers.len()).rev().min_by(|&a, &b| work(a).total_cmp(&work(b)));
            layers[lightest.unwrap_or(0)] += 1;
            pack(rank, layers)
        };
        let mut offers: Vec<Packed> =
            ranks.iter().enumerate().map(|(rank, it)| grown(rank, it)).collect();
        let dealt = ranks.iter().flat_map(|rank| &rank.layers).sum::<usize>();
        for _ in dealt..self.search.config.architecture().layers.len() {
            // In a tie the later rank takes it, since it holds fewer micro-batches.
            let better = |best: usize, rank: usize| {
                if offers[rank].badness() <= offers[best].badness() { rank } else { best }
            };
            let rank = (0..offers.len()).fold(0, better);
            let next = grown(rank, &offers[rank]);
            ranks[rank] = std::mem::replace(&mut offers[rank], next);
        }
        ranks
    }

    /// Finds the least recomputation that fits in `budget`. It starts with all that saves memory,
    /// and reduces each kind by binary search, the slowest kind first.
    fn pack(&self, rank: Rank, layers: Vec<usize>, budget: f64) -> Packed {
        let Probe { plain, norms, activation, block, .. } = self.probe;
        let saves = |part: &Footprint| part.load.held_after_forward < plain.load.held_after_forward;
        let all: usize = layers.iter().sum();
        let mut totals = [block, activation, norms].map(|part| if saves(part) { all } else { 0 });
        for way in WAYS {
            let mut too_few = 0;
            while too_few < totals[way] {
                let mut fewer = totals;
                fewer[way] = too_few.midpoint(totals[way]);
                match self.weigh(rank, &layers, fewer, budget).excess > 0.0 {
                    true => too_few = fewer[way] + 1,
                    false => totals = fewer,
                }
            }
        }
        self.weigh(rank, &layers, totals, budget)
    }

    /// Estimates a rank's peak memory with `totals` layers recomputed in each way. The first layers
    /// are the ones recomputed, since their activations are held the longest.
    fn weigh(&self, rank: Rank, layers: &[usize], mut totals: Counts, budget: f64) -> Packed {
        let (mut counts, mut loads, mut transient) = (Vec::new(), Vec::new(), 0.0_f64);
        for (stage, &layers) in self.map.stages_of(rank).zip(layers) {
            let mut own = [0; 3];
            for (way, kept) in self.search.kept_counts.iter().enumerate() {
                let wanted = kept.as_ref().map_or(totals[way], |count| count.in_stage(stage.0));
                own[way] = wanted.min(layers - own[BLOCKS]);
                totals[way] = totals[way].saturating_sub(own[way]);
            }
            let part = self.stage(stage, layers, own);
            transient = transient.max(part.transient);
            counts.push(own);
            loads.push(part.load);
        }
        let held = |waiting: &Waiting| -> f64 {
            let of_stage = |(load, held): (&Load, &InFlight)| {
                load.held_after_forward * held.before_input_gradient as f64
                    + load.held_after_input_gradient * held.before_weight_gradient as f64
            };
            loads.iter().zip(waiting).map(of_stage).sum()
        };
        let parallel = &self.candidate.parallel;
        let mut state: f64 = loads.iter().map(|load| load.state(parallel)).sum();
        if parallel.shards_weights() {
            // A block is whole while it is in use, and so is the block or the head beside it.
            let whole = |part: &Footprint| part.load.weights + part.load.gradients;
            state +=
                whole(&self.probe.plain) + whole(&self.probe.plain).max(whole(&self.probe.head));
        }
        let held = self.fullest_moments[rank.0].iter().map(held).fold(0.0, f64::max);
        let overlap = BOUNDARIES_IN_FLIGHT * self.probe.boundary + PIPELINE_GAPS * held;
        let peak = state + held + transient + if self.map.ranks() > 1 { overlap } else { 0.0 };
        Packed { layers: layers.to_vec(), counts, loads, peak, excess: (peak - budget).max(0.0) }
    }

    fn stage(
        &self,
        stage: Stage,
        layers: usize,
        [blocks, activations, norms]: Counts,
    ) -> Footprint {
        let (probe, both) = (self.probe, norms.min(activations));
        let mut head = probe.head;
        if self.search.config.architecture().tied && self.map.rank_of(self.map.last()) == Rank(0) {
            head.load = Load { weights: 0.0, optimizer: 0.0, update_seconds: 0.0, ..head.load };
        }
        let parts = [
            (&probe.embedding, usize::from(stage == self.map.first())),
            (&probe.block, blocks),
            (&probe.both, both),
            (&probe.norms, norms - both),
            (&probe.activation, activations - both),
            (&probe.plain, layers - blocks - norms.max(activations)),
            (&head, usize::from(stage == self.map.last())),
        ];
        // When backward reaches a part, the later parts have freed their activations.
        let add = |sum: Footprint, (part, count): (&Footprint, usize)| Footprint {
            load: sum.load.plus(&part.load, count as f64),
            transient: part
                .transient
                .max(sum.transient - part.load.held_after_forward * count as f64),
        };
        parts.into_iter().filter(|(_, count)| *count > 0).fold(Footprint::default(), add)
    }

    /// The keys that give each stage its `counts`, as short as they can be written.
    fn recompute(&self, balance: &[usize], counts: &[Counts]) -> RecomputeSettings {
        let key = |way: usize| {
            let room = |stage: usize| {
                balance[stage] - if way == BLOCKS { 0 } else { counts[stage][BLOCKS] }
            };
            let list: Vec<usize> = counts.iter().map(|counts| counts[way]).collect();
            let gives =
                |count: usize| list.iter().enumerate().all(|(at, &it)| it == room(at).min(count));
            match list.iter().copied().max().unwrap_or(0) {
                1.. if gives(usize::MAX) => LayerCount::All,
                most if gives(most) => LayerCount::Each(most),
                _ => LayerCount::ByStage(list),
            }
        };
        let [blocks, activations, norms] =
            WAYS.map(|way| self.search.kept_counts[way].clone().unwrap_or_else(|| key(way)));
        let micro_batches = match (self.search.keeps)("recompute.micro_batches") {
            true => self.search.run.recompute.micro_batches,
            false => RecomputeMicroBatches::Always,
        };
        RecomputeSettings { blocks, norms, activations, micro_batches }
    }

    /// Estimates the step's time by simulating a few micro-batches and extrapolating. The cost of
    /// each further one comes from simulating one more round, so it includes recurring pipeline
    /// bubbles.
    fn seconds(&self, ranks: &[Packed], loads: &[Load]) -> Result<f64> {
        let (parallel, profile) = (&self.candidate.parallel, &self.search.machine.profile);
        let play = |program: &Program| {
            let timeline = program.simulate(&StageCosts(self, loads)).map_err(Error::failure)?;
            Ok::<_, Error>(timeline.duration())
        };
        let (few, played) = (self.program.micro_batches(), play(&self.program)?);
        let most =
            |of: &dyn Fn(Load) -> f64| ranks.iter().map(Packed::total).map(of).fold(0.0, f64::max);
        let mut each = most(&|load| load.work_seconds());
        if few < self.candidate.all_micro_batches() {
            let longer = Program::new(parallel.schedule, self.map, few + few / 2);
            each = each.max((play(&longer.map_err(Error::input)?)? - played) / (few / 2) as f64);
        }
        let further = self.candidate.micro_batches() - few as f64;
        let stride = parallel.layout().stride(Axis::Context) * parallel.expert;
        let replicas: Vec<usize> = (0..parallel.replicas()).map(|rank| rank * stride).collect();
        if parallel.shards_weights() {
            // Each micro-batch gathers the weights twice and reduces the gradients, beside its work.
            let sharing =
                most(&|it| profile.ring_seconds(2.0 * it.weights + it.gradients, &replicas));
            let waiting = self.candidate.micro_batches() * profile.exposed_seconds(sharing, each);
            let update = most(&|load| load.update_seconds) / replicas.len() as f64;
            return Ok(played + further * each + waiting + update);
        }
        let ending = |load: Load| {
            let backward = load.input_gradient_seconds + load.weight_gradient_seconds;
            let reduction =
                profile.exposed_seconds(profile.ring_seconds(load.gradients, &replicas), backward);
            // Frozen weights are not gathered, and have no gradient.
            let gathering = profile.ring_seconds(load.weights.min(load.gradients), &replicas);
            let gathering = profile.exposed_seconds(gathering, load.forward_seconds);
            reduction + load.update_seconds / replicas.len() as f64 + gathering
        };
        Ok(played + further * each + most(&ending))
    }
}

struct StageCosts<'a>(&'a Estimator<'a>, &'a [Load]);

impl Costs for StageCosts<'_> {
    fn compute(&self, action: Action) -> f64 {
        let Load {
            forward_seconds: forward,
            input_gradient_seconds: input,
            weight_gradient_seconds: weight,
            ..
        } = self.1[action.stage.0];
        match action.work {
            Work::Forward => forward,
            Work::Backward => input + weight,
            Work::BackwardInput => input,
            Work::BackwardWeight => weight,
        }
    }

    fn transfer(&self, transfer: Transfer) -> f64 {
        let Estimator { search, probe, candidate, map, .. } = self.0;
        let stride = candidate.parallel.layout().stride(Axis::Pipeline);
        let ranks = [transfer.from, transfer.to].map(|stage| map.rank_of(stage).0 * stride);
        search.machine.profile.send_seconds(probe.boundary, ranks)
    }
}

fn fullest_moments(program: &Program, rank: Rank) -> Vec<Waiting> {
    let map = program.stage_map();
    let (mut waiting, mut most, mut fullest_moments) =
        (vec![InFlight::default(); map.stages_per_rank()], 0, BTreeSet::new());
    for action in program.actions(rank) {
        let InFlight { before_input_gradient: forwards, before_weight_gradient: inputs } =
            &mut waiting[map.slot_of(action.stage)];
        match action.work {
            Work::Forward => *forwards += 1,
            Work::Backward => *forwards -= 1,
            Work::BackwardInput => (*forwards, *inputs) = (*forwards - 1, *inputs + 1),
            Work::BackwardWeight => *inputs -= 1,
        }
        let total: usize =
            waiting.iter().map(|it| it.before_input_gradient + it.before_weight_gradient).sum();
        if total > most {
            (most, fullest_moments) = (total, BTreeSet::new());
        }
        if total == most && !fullest_moments.contains(&waiting) {
            fullest_moments.insert(waiting.clone());
        }
    }
    fullest_moments.into_iter().collect()
}
