//! The keys of a run file that decide its memory and speed.

use std::fmt;

use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use crate::model::Structure;
use crate::run_file::{MemorySettings, ParallelSettings, Precision, RecomputeSettings, Run, State};

/// A layout with its micro-batch size, recomputation and memory. It displays as TOML, and serializes
/// as a map from dotted keys to their values.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    /// `train.micro_batch_size`.
    pub micro_batch_size: usize,
    /// `[parallel]`, with the stages of a rank and the balance filled in.
    pub parallel: ParallelSettings,
    /// `[recompute]`.
    pub recompute: RecomputeSettings,
    /// `[memory]`.
    pub memory: MemorySettings,
}

impl Setting {
    /// The one in force in `run`, whose model is cut as `structure` says.
    pub(super) fn of(run: &Run, structure: &Structure) -> Self {
        let parallel = ParallelSettings {
            stages_per_rank: Some(run.parallel.stages_per_rank()),
            balance: Some(structure.balance.clone()),
            ..run.parallel.clone()
        };
        Self {
            micro_batch_size: run.micro_batch_size(),
            parallel,
            recompute: run.recompute.clone(),
            memory: run.memory.clone(),
        }
    }

    pub(super) fn applied_to(&self, run: &Run) -> Run {
        let mut run = run.clone();
        run.train.micro_batch_size = Some(self.micro_batch_size);
        (run.parallel, run.recompute) = (self.parallel.clone(), self.recompute.clone());
        run.memory = self.memory.clone();
        if self.memory.state == State::Compact && run.train.precision == Precision::Auto {
            run.train.precision = Precision::Bf16;
        }
        run
    }

    /// Each section, key and value. JSON writes these values as TOML does.
    fn entries(&self) -> Vec<(&'static str, String, Value)> {
        let sections = [
            ("train", json!({ "micro_batch_size": self.micro_batch_size })),
            ("parallel", json!(self.parallel)),
            ("recompute", json!(self.recompute)),
            ("memory", json!(self.memory)),
        ];
        let entries = sections.into_iter().flat_map(|(section, table)| {
            let keys = table.as_object().cloned().into_iter().flatten();
            keys.map(move |(key, value)| (section, key, value))
        });
        entries.collect()
    }

    /// Those of them that a run file needs: `[memory]`, `parallel.expert` and `parallel.context` are left
    /// out where they have their defaults.
    fn stated(&self) -> Vec<(&'static str, String, Value)> {
        let (mut entries, defaults) = (self.entries(), json!(MemorySettings::default()));
        entries.retain(|(section, key, value)| *section != "memory" || defaults[key] != *value);
        entries.retain(|(_, key, value)| {
            !["expert", "context"].contains(&key.as_str()) || *value != 1
        });
        entries
    }

    /// `key = value` for each key that differs from `earlier`.
    pub(super) fn changes_from(&self, earlier: &Self) -> Vec<String> {
        let pairs = self.entries().into_iter().zip(earlier.entries());
        let changed = pairs.filter(|(new, old)| new != old).map(|(new, _)| new);
        changed.map(|(section, key, value)| format!("{section}.{key} = {}", toml(&value))).collect()
    }
}

fn toml(value: &Value) -> String {
    value.to_string().replace(',', ", ")
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.stated();
        let sections = entries.chunk_by(|a, b| a.0 == b.0).map(|keys| {
            let lines = keys.iter().map(|(_, key, value)| format!("{key} = {}", toml(value)));
            format!("[{}]\n{}", keys[0].0, lines.collect::<Vec<_>>().join("\n"))
        });
        f.write_str(&sections.collect::<Vec<_>>().join("\n\n"))
    }
}

impl Serialize for Setting {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entries = self.stated().into_iter();
        serializer
            .collect_map(entries.map(|(section, key, value)| (format!("{section}.{key}"), value)))
    }
}
