//! The parts of the decoder that one pipeline rank holds.

use std::collections::BTreeMap;

use paceline::nn::{self, Embedding, Head, Init, Module, Storage, Visitor};
use paceline::pipeline::{Rank, Stage, StageMap};
use paceline::{Device, Result};

use crate::decoder::{Block, Input, Output};
use crate::{Architecture, Rotary, TensorName};

/// How a model's depth is cut into the stages of a pipeline.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut<'a> {
    /// Which rank has which stage.
    pub stages: StageMap,
    /// The number of layers in each stage.
    pub balance: &'a [usize],
}

impl Cut<'_> {
    /// The layers of `stage`.
    pub fn layers(self, stage: Stage) -> std::ops::Range<usize> {
        let first = self.balance.iter().take(stage.0).sum();
        first..first + self.balance.get(stage.0).copied().unwrap_or(0)
    }
}

#[derive(Clone)]
pub(crate) struct Slice {
    pub input: Option<Input>,
    /// Each stage's blocks, with their numbers in the whole model.
    pub stages: BTreeMap<Stage, Vec<(usize, Block)>>,
    pub output: Option<Output>,
}

impl Slice {
    /// The parts of `rank`, for sequences of up to `length` tokens. `init` is for `device`, and
    /// `storage` for the weights that train. Frozen ones keep only their working copy. So many of the
    /// model's first and last layers are `without_fp8`.
    pub fn new(
        (init, without_fp8): (Init, [usize; 2]),
        storage: Storage,
        device: &Device,
        model: &Architecture,
        length: usize,
        place: (Cut<'_>, Rank),
    ) -> Result<Self> {
        let init = init.storage(storage);
        let base_storage = if model.is_tuned() { Storage::Frozen } else { storage };
        let base_init = &mut init.clone().storage(base_storage);
        let mut slice = Self::base((base_init, without_fp8), device, model, length, place)?;
        if model.is_tuned() {
            if storage != Storage::Frozen {
                slice.unfreeze(|name| model.trains(TensorName::of(name)))?;
            }
            let adapter = |path: &str| model.adapter(TensorName::of(&format!("{path}.weight")));
            slice.add_adapters(&init, |path| adapter(path).cloned())?;
        }
        Ok(slice)
    }

    fn base(
        (init, [first, last]): (&mut Init, [usize; 2]),
        device: &Device,
        model: &Architecture,
        length: usize,
        (cut, rank): (Cut<'_>, Rank),
    ) -> Result<Self> {
        let has = |stage| cut.stages.rank_of(stage) == rank;
        let table_init =
            if model.tied { init.clone().tied_across(cut.stages) } else { init.clone() };
        let new_table = || Embedding::new(&mut table_init.clone(), model.vocabulary, model.hidden);
        let table = has(cut.stages.first()).then(new_table).transpose()?;
        let input = table.clone().map(|table| Input::new(init, model, table)).transpose()?;

        let (mut stages, mut angles) =
            (BTreeMap::new(), Angles { device, length, tables: Vec::new() });
        for stage in cut.stages.stages_of(rank) {
            let blocks = cut.layers(stage).map(|index| {
                let layer = &model.layers[index];
                let rotary = layer.rotary.as_ref().zip(layer.mixer.attention());
                let rotary = rotary.map(|(it, attention)| angles.table(it, attention.head_dim));
                let is_outer = index < first || model.layers.len() - index <= last;
                let init = &mut if is_outer { init.clone().fp8(false) } else { init.clone() };
                Ok((index, Block::new(init, model, layer, rotary.transpose()?)?))
            });
            stages.insert(stage, blocks.collect::<Result<_>>()?);
        }

        let head = || match table {
            Some(table) if model.tied => Ok(Head::tied(&table)),
            _ => Head::new(&mut table_init.clone(), model.vocabulary, model.hidden),
        };
        let output = has(cut.stages.last()).then(|| Output::new(init, model, head)).transpose()?;
        Ok(Self { input, stages, output })
    }
}

impl Module for Slice {
    fn visit(&mut self, visitor: &mut Visitor<'_>) {
        self.input.visit(visitor);
        for (index, block) in self.stages.values_mut().flatten() {
            visitor.module(format_args!("blocks.{index}"), block);
        }
        self.output.visit(visitor);
    }
}

/// The tables of rotary angles. Layers with the same frequencies share one.
struct Angles<'a> {
    device: &'a Device,
    length: usize,
    /// Each with its settings and the size of its heads.
    tables: Vec<(Rotary, usize, nn::Rotary)>,
}

impl Angles<'_> {
    fn table(&mut self, rotary: &Rotary, head_dim: usize) -> Result<nn::Rotary> {
        if let Some((.., table)) = self.tables.iter().find(|it| (&it.0, it.1) == (rotary, head_dim))
        {
            return Ok(table.clone());
        }
        let table = rotary.frequencies(head_dim).table(self.device, self.length)?;
        self.tables.push((rotary.clone(), head_dim, table.clone()));
        Ok(table)
    }
}
