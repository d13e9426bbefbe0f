//! `[lora]` and `model.freeze`: which weights a run trains.

use serde::{Deserialize, Deserializer, Serialize};

use super::Run;
use crate::Result;
use crate::hf::{ALL_TARGETS, Adapter, FineTuning, LoraConfig, ModelConfig};
use crate::hub::{self, Download, FileSet};
use crate::keys::{Checked, require};

const DEFAULT_RANK: usize = 16;

/// `[lora]`: low-rank adapters, which then are all that trains.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LoraSettings {
    /// The inner size of each pair of factors; by default 16.
    pub rank: Option<usize>,
    /// An adapter's output is multiplied by `alpha / rank`. By default it is the rank.
    pub alpha: Option<f64>,
    /// On an adapter's input.
    pub dropout: f64,
    /// PEFT's names of the matrices; by default all of the blocks.
    #[serde(deserialize_with = "some_names")]
    pub targets: Option<Vec<String>>,
    /// A PEFT adapter to continue, as a folder or a hub name. It gives rank, alpha and targets.
    pub from: Option<String>,
}

/// Reads a list of names, or a single one.
pub(super) fn names<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string, or a list of strings")]
    enum Names {
        One(String),
        Many(Vec<String>),
    }

    Ok(match Names::deserialize(input)? {
        Names::One(name) => vec![name],
        Names::Many(names) => names,
    })
}

fn some_names<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Vec<String>>, D::Error> {
    names(input).map(Some)
}

impl LoraSettings {
    pub(super) fn check(&self) -> Checked {
        require!(
            self.targets.as_ref().is_none_or(|targets| !targets.is_empty()),
            "lora.targets",
            "is empty; name some matrices, as in [\"q_proj\", \"v_proj\"], or use \"{ALL_TARGETS}\""
        );
        self.new_adapters().check(["lora.rank", "lora.alpha", "lora.dropout"])
    }

    fn new_adapters(&self) -> LoraConfig {
        let rank = self.rank.unwrap_or(DEFAULT_RANK);
        LoraConfig {
            rank,
            alpha: self.alpha.unwrap_or(rank as f64),
            rank_stabilized: false,
            dropout: self.dropout,
            targets: self.targets.clone().unwrap_or_else(|| vec![ALL_TARGETS.to_owned()]),
        }
    }
}

impl Run {
    /// The adapter that `lora.from` names.
    pub fn adapter(&self, progress: &mut dyn FnMut(Download)) -> Result<Option<Adapter>> {
        let Some(name) = self.lora.as_ref().and_then(|lora| lora.from.as_ref()) else {
            return Ok(None);
        };
        let source = self.adapter_source.get_or_init(|| hub::Model::new(name));
        let adapter = source.folder(FileSet::Adapter, progress).and_then(|it| Adapter::open(&it));
        adapter.map(Some).map_err(|error| self.placed("lora.from", error))
    }

    /// `config` with this run's adapters and frozen weights. `continued` stands for the adapter of
    /// `lora.from`, which is then not read.
    pub fn tuned(
        &self,
        config: &ModelConfig,
        continued: Option<LoraConfig>,
        progress: &mut dyn FnMut(Download),
    ) -> Result<ModelConfig> {
        let continued = match continued {
            None => self.adapter(progress)?.map(|it| it.lora(config)).transpose()?,
            stored => stored,
        };
        let tuned = match (&self.lora, continued) {
            (Some(settings), Some(adapter)) => self.continuing(config, settings, adapter),
            (settings, _) => self.with(config, settings.as_ref().map(LoraSettings::new_adapters)),
        };
        tuned.map_err(|problem| self.origins.blame(&problem))
    }

    fn with(&self, config: &ModelConfig, lora: Option<LoraConfig>) -> Checked<ModelConfig> {
        config.tuned(&FineTuning { lora, freeze: self.model.freeze.clone() })
    }

    /// Refuses the keys that contradict the `adapter` that is continued.
    fn continuing(
        &self,
        config: &ModelConfig,
        settings: &LoraSettings,
        adapter: LoraConfig,
    ) -> Checked<ModelConfig> {
        const WAY_OUT: &str = "remove the key, or remove lora.from to train a new adapter";
        let LoraConfig { rank, alpha, .. } = adapter;
        require!(
            settings.rank.is_none_or(|it| it == rank),
            "lora.rank",
            "the adapter of lora.from has the rank {rank}; {WAY_OUT}"
        );
        require!(
            settings.alpha.is_none_or(|it| it == alpha),
            "lora.alpha",
            "the adapter of lora.from has the alpha {alpha}; {WAY_OUT}"
        );
        let adapter = LoraConfig { dropout: settings.dropout, ..adapter };
        let whole = FineTuning { lora: Some(adapter.clone()), freeze: Vec::new() };
        let modules = config.tuned(&whole)?.adapted_modules();
        let tuned = self.with(config, Some(adapter.clone()))?;
        require!(
            tuned.adapted_modules() == modules,
            "model.freeze",
            "matches matrices that the adapter of lora.from adapts, and all of an adapter trains; \
             {WAY_OUT}"
        );
        if let Some(targets) = settings.targets.clone() {
            require!(
                self.with(config, Some(LoraConfig { targets, ..adapter }))?.adapted_modules()
                    == modules,
                "lora.targets",
                "the adapter of lora.from is on {}; {WAY_OUT}",
                modules.join(", ")
            );
        }
        Ok(tuned)
    }
}
