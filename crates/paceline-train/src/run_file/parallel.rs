//! `[parallel]`: how the model and the batch are split over ranks.

use paceline::Layout;
use paceline_schedule::{Schedule, StageMap, balance_layers, check_layer_balance};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::keys::{Checked, Problem, alternatives, require};
use crate::model::{Architecture, Structure};

pub(crate) const MOST_RANKS: usize = 1 << 17;
/// Up to this many ranks, some data ranks may have no sample. With more, that is taken for a typo.
const MOST_RANKS_WITH_IDLE_ONES: usize = 1 << 14;

/// `[parallel]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ParallelSettings {
    /// Ranks along the model's depth.
    pub pipeline: usize,
    /// Ranks that share each layer.
    pub tensor: usize,
    /// Ranks that share the batch, and the optimizer's state.
    pub data: usize,
    /// Of the data ranks, how many share out the experts.
    pub expert: usize,
    /// Ranks that share the tokens of each sequence. They share out state as data ranks do.
    pub context: usize,
    /// What the data ranks share out.
    pub shard: Shard,
    /// Whether norms and residuals are split by token over the tensor ranks.
    pub sequence: bool,
    /// The pipeline's order of work.
    #[serde(serialize_with = "write_schedule", deserialize_with = "read_schedule")]
    pub schedule: Schedule,
    /// As stated; [`Self::stages_per_rank`] gives the one in force.
    pub stages_per_rank: Option<usize>,
    /// Layers in each stage; by default they are shared out by cost.
    pub balance: Option<Vec<usize>>,
}

/// The value of `parallel.shard`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Shard {
    /// The master weights and the optimizer's state, as in ZeRO-1.
    Optimizer,
    /// The working weights and the gradients too, as in ZeRO-3 and FSDP.
    Weights,
}

impl Default for ParallelSettings {
    fn default() -> Self {
        Self {
            pipeline: 1,
            tensor: 1,
            data: 1,
            expert: 1,
            context: 1,
            shard: Shard::Optimizer,
            sequence: false,
            schedule: Schedule::default(),
            stages_per_rank: None,
            balance: None,
        }
    }
}

impl ParallelSettings {
    /// All ranks of the run.
    pub fn ranks(&self) -> usize {
        self.layout().ranks()
    }

    /// Whether a rank keeps only a part of the weights that it computes with.
    pub fn shards_weights(&self) -> bool {
        self.shard == Shard::Weights && self.data * self.context > 1
    }

    /// Whether the data ranks exchange something in every micro-batch.
    pub fn is_in_lockstep(&self) -> bool {
        self.shards_weights() || self.expert > 1
    }

    /// The data and context ranks that have the same experts.
    pub fn replicas(&self) -> usize {
        self.data / self.expert * self.context
    }

    /// The degrees, as a mesh takes them.
    pub fn layout(&self) -> Layout {
        Layout::default()
            .tensor(self.tensor)
            .data(self.data)
            .pipeline(self.pipeline)
            .expert(self.expert)
            .context(self.context)
    }

    /// As stated, or else the fewest that the schedule runs with.
    pub fn stages_per_rank(&self) -> usize {
        self.stages_per_rank.unwrap_or(self.schedule.default_stages_per_rank())
    }

    /// The pipeline's stages, over all its ranks.
    pub fn stages(&self) -> usize {
        self.pipeline.saturating_mul(self.stages_per_rank())
    }

    /// Which pipeline rank holds which stage.
    pub fn stage_map(&self) -> paceline_schedule::Result<StageMap> {
        self.schedule.stage_map(self.pipeline, self.stages_per_rank())
    }

    /// `model` for sequences of `length`, cut as these settings say.
    pub fn structure(&self, model: &Architecture, length: usize) -> crate::Result<Structure> {
        let stages = self.stage_map().map_err(crate::Error::input)?;
        let structure = match &self.balance {
            Some(counts) => Structure::with_balance(model, length, stages, counts.clone()),
            None => Structure::new(model, length, stages),
        };
        Ok(Structure { sequence_parallel: self.sequence, ..structure? })
    }

    /// The tensor degrees that the heads of all a model's layers allow, in rising order.
    pub fn tensor_degrees(model: &Architecture) -> impl Iterator<Item = usize> {
        let mixers = || model.layers.iter().map(|layer| &layer.mixer);
        let most = mixers().map(|it| it.heads()[0]).fold(MOST_RANKS, usize::min);
        (1..=most).filter(move |&degree| mixers().all(|it| it.unsplittable(degree).is_none()))
    }

    /// The context degrees that a model allows beside so many `tensor` ranks, in rising order.
    pub fn context_degrees(model: &Architecture, tensor: usize) -> impl Iterator<Item = usize> {
        let has_delta = has_delta(model);
        let splits = Self::tensor_degrees(model).filter(move |it| it.is_multiple_of(tensor));
        splits.map(move |it| it / tensor).filter(move |&degree| degree == 1 || !has_delta)
    }

    /// The expert degrees that a model and so many `data` ranks allow, in rising order.
    pub fn expert_degrees(model: &Architecture, data: usize) -> impl Iterator<Item = usize> {
        let counts = || model.experts().map(|it| it.experts);
        let divides =
            move |&degree: &usize| counts().chain([data]).all(|it| it.is_multiple_of(degree));
        (1..=counts().min().unwrap_or(1)).filter(divides)
    }

    pub(super) fn check(&self, batch_size: usize) -> Checked {
        for (name, count) in [
            ("pipeline", self.pipeline),
            ("tensor", self.tensor),
            ("data", self.data),
            ("expert", self.expert),
            ("context", self.context),
            ("stages_per_rank", self.stages_per_rank()),
        ] {
            require!(
                (1..=MOST_RANKS).contains(&count),
                format!("parallel.{name}"),
                "must be from 1 to {MOST_RANKS}, but is {count}"
            );
        }
        let ranks = self.ranks();
        require!(
            ranks <= MOST_RANKS,
            "parallel",
            "{ranks} ranks are above the limit of {MOST_RANKS}"
        );
        let data = self.data;
        require!(
            data <= batch_size || ranks <= MOST_RANKS_WITH_IDLE_ONES,
            "parallel.data",
            "{data} is more than train.batch_size = {batch_size}, and the limit for a run in which \
             some ranks get no sequence is {MOST_RANKS_WITH_IDLE_ONES} ranks; use at most {batch_size}"
        );
        self.stage_map().map(drop).map_err(blaming("parallel.stages_per_rank"))
    }

    pub(super) fn check_model(&self, model: &Architecture) -> Checked {
        let tensor = self.tensor;
        if let Some(heads) = model.layers.iter().find_map(|layer| layer.mixer.unsplittable(tensor))
        {
            let degrees = alternatives(Self::tensor_degrees(model));
            let message = format!("{heads} cannot be split over tensor = {tensor}; use {degrees}");
            return Err(Problem::new("parallel.tensor", message));
        }
        let Self { data, expert, context, .. } = *self;
        require!(
            context == 1 || !has_delta(model),
            "parallel.context",
            "this model has gated DeltaNet layers, which cannot be split by tokens; use parallel.tensor \
             with parallel.sequence"
        );
        let mut mixers = model.layers.iter().map(|layer| &layer.mixer);
        if let Some(heads) = mixers.find_map(|mixer| mixer.unsplittable(tensor * context)) {
            let degrees = alternatives(Self::context_degrees(model, tensor));
            let beside =
                if tensor > 1 { format!(" times tensor = {tensor}") } else { String::new() };
            let message =
                format!("{heads} cannot be split over context = {context}{beside}; use {degrees}");
            return Err(Problem::new("parallel.context", message));
        }
        if !Self::expert_degrees(model, data).any(|degree| degree == expert) {
            let fault = match model.experts().next() {
                Some(it) => format!(
                    "{expert} must divide both parallel.data = {data} and the {} experts",
                    it.experts
                ),
                None => "this model has no experts".to_owned(),
            };
            let degrees = alternatives(Self::expert_degrees(model, data));
            return Err(Problem::new("parallel.expert", format!("{fault}; use {degrees}")));
        }
        let is_too_deep = self.stages_per_rank.is_none() || self.pipeline > model.layers.len();
        let key = if is_too_deep { "parallel.pipeline" } else { "parallel.stages_per_rank" };
        match &self.balance {
            Some(counts) => check_layer_balance(counts, model.layers.len(), self.stages())
                .map_err(blaming("parallel.balance")),
            None => balance_layers(1.0, &vec![1.0; model.layers.len()], 1.0, self.stages())
                .map(drop)
                .map_err(blaming(key)),
        }
    }
}

fn has_delta(model: &Architecture) -> bool {
    model.layers.iter().any(|layer| layer.mixer.attention().is_none())
}

fn blaming(key: &str) -> impl Fn(paceline_schedule::Error) -> Problem {
    move |error| Problem::new(key, error.to_string())
}

fn write_schedule<S: Serializer>(schedule: &Schedule, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(schedule)
}

fn read_schedule<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Schedule, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
}
