//! The layouts and micro-batch sizes that the search considers.

use std::iter::repeat;

use paceline_schedule::Schedule;

use super::Search;
use super::probe::Shape;
use crate::plan::limits::most_micro_batches;
use crate::run_file::{LayerCount, ParallelSettings};

/// Larger micro-batches make no kernel faster.
const MOST_MICRO_BATCH_TOKENS: usize = 1 << 17;
/// Context parallelism is for long sequences. The search leaves a rank at least this much of each.
const FEWEST_CONTEXT_TOKENS: usize = 4096;
/// GPipe is left out, since 1F1B takes the same time in less memory.
const SCHEDULES: [Schedule; 4] =
    [Schedule::OneFOneB, Schedule::ZbH1, Schedule::ZbV, Schedule::Interleaved];
const STAGES_PER_RANK: [usize; 5] = [1, 2, 3, 4, 8];

/// A layout and micro-batch size. Recomputation is chosen later, and so is the balance unless the
/// run states one.
#[derive(Clone, Debug)]
pub(super) struct Candidate {
    pub parallel: ParallelSettings,
    pub micro_batch_size: usize,
    /// The samples of the data rank that has the most.
    pub samples: usize,
}

impl Candidate {
    pub fn shape(&self) -> Shape {
        let ParallelSettings { tensor, sequence, expert, context, .. } = self.parallel;
        Shape { tensor, sequence, expert, context, micro_batch_size: self.micro_batch_size }
    }

    pub fn all_micro_batches(&self) -> usize {
        self.samples.div_ceil(self.micro_batch_size)
    }

    /// The micro-batches in a step. A short last one counts as a fraction.
    pub fn micro_batches(&self) -> f64 {
        self.samples as f64 / self.micro_batch_size as f64
    }

    /// The fewest micro-batches that reach the whole step's peak of activations: two rounds of the
    /// interleaved schedule, which is enough for the other schedules too.
    pub fn few_micro_batches(&self) -> usize {
        let all = self.all_micro_batches();
        let rounds = (all / self.parallel.pipeline).max(1);
        all.min(2 * all.div_ceil(rounds))
    }
}

impl Search<'_> {
    /// `stated` alone if the search keeps `key`, and otherwise the `open` choices.
    fn choices<T>(&self, key: &str, stated: T, open: impl IntoIterator<Item = T>) -> Vec<T> {
        if (self.keeps)(key) { vec![stated] } else { open.into_iter().collect() }
    }

    /// Those of [`Self::all_candidates`] whose step is within the limit on micro-batches.
    pub fn candidates(&self) -> Vec<Candidate> {
        let (mut candidates, most) =
            (self.all_candidates(), most_micro_batches(self.config.architecture()));
        candidates.retain(|candidate| candidate.all_micro_batches() <= most);
        candidates
    }

    /// Every candidate that uses all the ranks and keeps what has to be kept.
    pub fn all_candidates(&self) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for parallel in self.degrees().iter().flat_map(|degrees| self.layouts(degrees)) {
            let samples = self.run.train.batch_size.div_ceil(parallel.data);
            let with_size = |micro_batch_size| Candidate {
                parallel: parallel.clone(),
                micro_batch_size,
                samples,
            };
            candidates.extend(self.micro_batch_sizes(samples).into_iter().map(with_size));
        }
        candidates
    }

    fn degrees(&self) -> Vec<ParallelSettings> {
        let (stated, config, mut all) = (&self.run.parallel, self.config, Vec::new());
        let balance = self.kept_balance.clone();
        let model = config.architecture();
        let most =
            model.layers.iter().map(|it| it.mlp.narrowest()).fold(model.vocabulary, usize::min);
        let tensors = ParallelSettings::tensor_degrees(model).filter(|&tensor| tensor <= most);
        let tensors = self.choices("parallel.tensor", stated.tensor, tensors).into_iter();
        for (tensor, context) in tensors.flat_map(|it| repeat(it).zip(self.context_degrees(it))) {
            let depths = 1..=self.ranks.min(config.architecture().layers.len() + 2);
            for pipeline in self.choices("parallel.pipeline", stated.pipeline, depths) {
                let data = self.ranks / (tensor * context * pipeline);
                let suits = match (self.keeps)("parallel.data") {
                    true => data == stated.data,
                    false => data <= self.run.train.batch_size,
                };
                if !suits || tensor * context * pipeline * data != self.ranks {
                    continue;
                }
                let is_open =
                    |&expert: &usize| !(self.keeps)("parallel.expert") || expert == stated.expert;
                for expert in ParallelSettings::expert_degrees(model, data).filter(is_open) {
                    let balance = balance.clone();
                    all.push(ParallelSettings {
                        tensor,
                        pipeline,
                        data,
                        expert,
                        context,
                        balance,
                        ..stated.clone()
                    });
                }
            }
        }
        all
    }

    fn context_degrees(&self, tensor: usize) -> impl Iterator<Item = usize> {
        let is_open = |&degree: &usize| match (self.keeps)("parallel.context") {
            true => degree == self.run.parallel.context,
            false => degree == 1 || self.run.data.sequence_length >= degree * FEWEST_CONTEXT_TOKENS,
        };
        ParallelSettings::context_degrees(self.config.architecture(), tensor).filter(is_open)
    }

    fn layouts(&self, degrees: &ParallelSettings) -> Vec<ParallelSettings> {
        let (stated, mut all) = (&self.run.parallel, Vec::new());
        let is_free = !(self.keeps)("parallel.stages_per_rank") && degrees.balance.is_none();
        let schedules =
            SCHEDULES.into_iter().take(if degrees.pipeline == 1 && is_free { 1 } else { 4 });
        let splits = [false, true].into_iter().filter(|&sequence| !sequence || degrees.tensor > 1);
        let splits = self.choices("parallel.sequence", stated.sequence, splits);
        for schedule in self.choices("parallel.schedule", stated.schedule, schedules) {
            let counts = STAGES_PER_RANK;
            for count in self.choices("parallel.stages_per_rank", stated.stages_per_rank(), counts)
            {
                all.extend(splits.iter().map(|&sequence| ParallelSettings {
                    schedule,
                    sequence,
                    stages_per_rank: Some(count),
                    ..degrees.clone()
                }));
            }
        }
        all.retain(|parallel| parallel.stage_map().is_ok() && self.can_have(parallel.stages()));
        all
    }

    /// Whether the model and the lists that are kept allow this many stages.
    fn can_have(&self, stages: usize) -> bool {
        let listed = self.kept_counts.iter().filter_map(|count| match count {
            Some(LayerCount::ByStage(counts)) => Some(counts),
            _ => None,
        });
        stages <= self.config.architecture().layers.len() + 2
            && listed.chain(&self.kept_balance).all(|list| list.len() == stages)
    }

    /// 1, 2, 3, 4, 6, 8, 12 and so on, and all of a rank's `samples`.
    fn micro_batch_sizes(&self, samples: usize) -> Vec<usize> {
        let sample_tokens = self.run.sequences(1) * self.run.data.sequence_length;
        let most = (MOST_MICRO_BATCH_TOKENS / sample_tokens).clamp(1, samples);
        let round = (0..=most.ilog2()).flat_map(|power| [1 << power, 3 << power]);
        let mut sizes: Vec<usize> = round.filter(|&size| size < most).chain([most]).collect();
        sizes.sort_unstable();
        let stated = self.run.train.micro_batch_size.map_or(samples, |size| size.min(samples));
        self.choices("train.micro_batch_size", stated, sizes)
    }
}
