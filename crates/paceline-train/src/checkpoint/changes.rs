//! Compares a run with the checkpoint that it resumes from, and lists what has changed.

use serde_json::{Value, json};

use super::Checkpoint;
use super::identity::{Identity, differences, line};
use crate::hf::{FloatType, ModelConfig};
use crate::{Error, Result};

impl Identity {
    /// Whether this run may carry on from `checkpoint`. It returns the differences that it accepts.
    pub fn may_follow(&self, checkpoint: &Checkpoint, accepts: bool) -> Result<Vec<String>> {
        let (config, earlier) = (self.model_config()?, &checkpoint.manifest.run);
        let (folder, step) = (checkpoint.folder().display(), checkpoint.step());
        checkpoint.check_shape(&config)?;
        if step > self.steps {
            return Err(Error::input(format!(
                "{folder} is at step {step}, past train.steps = {}; raise that, or choose another \
                 run.dir",
                self.steps
            )));
        }
        let mut lines = config_differences(checkpoint.config(), &config);
        lines.extend(differences("", &earlier.settings, &self.settings));
        if self.precision != earlier.precision && self.arithmetic != earlier.arithmetic {
            lines.push(line("train.precision", &json!(earlier.precision), &json!(self.precision)));
        }
        if self.steps < earlier.steps {
            lines.push(line("train.steps", &json!(earlier.steps), &json!(self.steps)));
        }
        lines.extend(self.data.differences(&earlier.data));
        if accepts || lines.is_empty() {
            return Ok(lines);
        }
        Err(Error::input(format!(
            "the run differs from the one that saved {folder}:\n  {}\n\
             Undo the changes, carry on with them by --accept-changes, or choose another run.dir",
            lines.join("\n  ")
        )))
    }
}

impl Checkpoint {
    /// Refuses a model that its weights do not fit.
    pub(crate) fn check_shape(&self, config: &ModelConfig) -> Result<()> {
        let shape = |config: &ModelConfig| {
            let tensors = config.tensors().iter().map(|it| (it.name.clone(), it.shape.clone()));
            let attentions = config.architecture().layers.iter().map(|layer| &layer.attention);
            let heads = attentions.map(|it| [it.heads, it.kv_heads, it.head_dim]);
            (tensors.collect::<Vec<_>>(), heads.collect::<Vec<_>>())
        };
        if shape(config) == shape(self.config()) {
            return Ok(());
        }
        Err(Error::input(format!(
            "{} holds a model of another shape:\n  {}\nUndo the changes, or choose another run.dir",
            self.folder().display(),
            config_differences(self.config(), config).join("\n  ")
        )))
    }
}

/// The keys that differ, unless the two models compute the same.
fn config_differences(earlier: &ModelConfig, now: &ModelConfig) -> Vec<String> {
    if earlier.model_type() == now.model_type() && earlier.architecture() == now.architecture() {
        return Vec::new();
    }
    let [mut earlier, mut now] = [earlier, now].map(|config| config.config_json(FloatType::F32));
    for key in earlier.keys().chain(now.keys()).cloned().collect::<Vec<_>>() {
        earlier.entry(&key).or_insert(Value::Null);
        now.entry(key).or_insert(Value::Null);
    }
    differences("model.config.", &earlier, &now)
}
