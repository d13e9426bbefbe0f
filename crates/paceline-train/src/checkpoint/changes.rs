//! Compares a run with the checkpoint that it resumes from, and lists what has changed.

use serde_json::{Value, json};

use super::Checkpoint;
use super::identity::{Identity, differences, in_force, line};
use crate::hf::{FineTuning, FloatType, Json, ModelConfig};
use crate::{Error, Result};

impl Identity {
    /// Whether this run may carry on from `checkpoint`. It returns the differences that it accepts.
    pub fn may_follow(&self, checkpoint: &Checkpoint, accepts: bool) -> Result<Vec<String>> {
        let (config, earlier) = (self.model_config()?, &checkpoint.manifest.run);
        let (folder, step) = (checkpoint.folder().display(), checkpoint.step());
        checkpoint.check_shape(&config)?;
        if step > self.steps {
            return Err(Error::input(format!(
                "{folder} is at step {step}, past train.steps = {}; raise that or train.epochs, or \
                 choose another run.dir",
                self.steps
            )));
        }
        let mut lines = config_differences(checkpoint.config(), &config);
        let mut settings = in_force(&self.settings, step);
        if earlier.base.is_some() {
            // Its fingerprint tells whether the base model is the same, so it is free to move.
            settings.retain(|key, _| key != "model.from" && key != "model.revision");
        }
        lines.extend(differences("", &in_force(&earlier.settings, step), &settings));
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

impl Identity {
    /// A warning if the step after `checkpoint` has quite another learning rate than it would have had.
    pub fn rate_jump(&self, checkpoint: &Checkpoint) -> Option<String> {
        const MOST_FACTOR: f64 = 1.1;
        let (step, earlier) = (checkpoint.step() + 1, checkpoint.identity());
        let (was, is) =
            (earlier.learning_rate(step.min(earlier.steps))?, self.learning_rate(step)?);
        (step <= self.steps && was.max(is) > MOST_FACTOR * was.min(is)).then(|| {
            format!(
                "warning: the learning rate jumps from {was:.2e} to {is:.2e} at step {step}. Its \
                 schedule counts from step 1, and follows from [optimizer] and train.steps."
            )
        })
    }
}

impl Checkpoint {
    /// Refuses a model that its weights do not fit.
    pub(crate) fn check_shape(&self, config: &ModelConfig) -> Result<()> {
        let shape = |config: &ModelConfig| {
            let tensors = config.tensors().iter().map(|it| (it.name.clone(), it.shape.clone()));
            let heads = config.architecture().layers.iter().map(|layer| layer.mixer.heads());
            (tensors.collect::<Vec<_>>(), heads.collect::<Vec<_>>())
        };
        if shape(config) == shape(self.config()) {
            return self.check_trained(config);
        }
        Err(Error::input(format!(
            "{} holds a model of another shape:\n  {}\nUndo the changes, or choose another run.dir",
            self.folder().display(),
            config_differences(self.config(), config).join("\n  ")
        )))
    }

    /// Refuses a model of which other weights train, or whose adapters have another scale.
    fn check_trained(&self, config: &ModelConfig) -> Result<()> {
        let trained = |config: &ModelConfig| {
            let tensors = config.trained().map(|tensor| {
                let lora = config.architecture().adapter(tensor.place());
                (tensor.name.clone(), lora.map(|it| (it.rank, it.scale, it.sections.clone())))
            });
            tensors.collect::<Vec<_>>()
        };
        if trained(config) == trained(self.config()) {
            return Ok(());
        }
        let [earlier, now] = [self.config(), config].map(|it| fine_tuning_keys(it.fine_tuning()));
        Err(Error::input(format!(
            "{} holds only what its run trains, and this run trains something else:\n  {}\nUndo \
             the changes, or export the checkpoint and start from that in another run.dir",
            self.folder().display(),
            differences("", &earlier, &now).join("\n  ")
        )))
    }
}

fn fine_tuning_keys(FineTuning { lora, freeze }: &FineTuning) -> Json {
    let lora = lora.as_ref();
    Json::from_iter([
        ("model.freeze".into(), json!(freeze)),
        ("lora.rank".into(), json!(lora.map(|it| it.rank))),
        ("lora.alpha".into(), json!(lora.map(|it| it.alpha))),
        ("lora.targets".into(), json!(lora.map(|it| &it.targets))),
        (
            "use_rslora of lora.from".into(),
            json!(lora.map(|it| it.rank_stabilized).filter(|&it| it)),
        ),
    ])
}

/// The keys that differ, unless the two models compute the same.
fn config_differences(earlier: &ModelConfig, now: &ModelConfig) -> Vec<String> {
    let computes = |it: &ModelConfig| (it.model_type(), it.architecture().untuned());
    if computes(earlier) == computes(now) {
        return Vec::new();
    }
    let [mut earlier, mut now] = [earlier, now].map(|config| config.stated_keys(FloatType::F32));
    for key in earlier.keys().chain(now.keys()).cloned().collect::<Vec<_>>() {
        earlier.entry(&key).or_insert(Value::Null);
        now.entry(key).or_insert(Value::Null);
    }
    differences("model.config.", &earlier, &now)
}
