//! A model in any form that a user can name: a folder, a hub name, an adapter, a checkpoint or a run.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;
use std::sync::mpsc;

use paceline::Group;

use super::adapter::{Record, check_base};
use super::base::{Base, BaseWeights, Source};
use super::{Checkpoint, Store, manifest, newest};
use crate::data::Tokenizer;
use crate::hf::{Adapter, CONFIG_FILE, FineTuning, ModelConfig, Weights};
use crate::hub::{self, Download, FileSet};
use crate::model::{Drawn, WeightSource};
use crate::{Error, Result};

type Progress<'a> = &'a mut dyn FnMut(Download);

/// A model's config, and the way to its tokenizer and weights, which are fetched when asked for.
pub struct SavedModel {
    config: ModelConfig,
    form: Form,
    /// Where the frozen weights are, if that is on record.
    base: Option<Base>,
}

enum Form {
    Whole(hub::Model),
    Adapter { files: hub::Model, adapter: Box<Adapter>, base: Source },
    Checkpoint(Box<Checkpoint>),
}

/// All of a saved model's tensors, with the factors of its adapters.
pub struct SavedWeights<'a> {
    own: Box<dyn WeightSource + Send + Sync + 'a>,
    /// The base model, and the names of the tensors that come from it.
    base: Option<(Box<dyn WeightSource + Send + Sync>, HashSet<&'a str>)>,
}

impl WeightSource for SavedWeights<'_> {
    fn read(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        match &self.base {
            Some((base, frozen)) if frozen.contains(name) => base.read(name, rows),
            _ => self.own.read(name, rows),
        }
    }
}

impl SavedModel {
    /// Opens the model, adapter or checkpoint `name`. A run's folder stands for its newest
    /// checkpoint.
    pub fn open(name: &str, progress: Progress<'_>) -> Result<Self> {
        Self::open_on(name, None, progress)
    }

    /// Like [`Self::open`]. `base` names the base model, where that is not in its recorded place.
    pub fn open_on(name: &str, base: Option<&str>, progress: Progress<'_>) -> Result<Self> {
        let (path, files) = (Path::new(name), hub::Model::new(name));
        let moved = base.map(|base| Source::named(base, None));
        let is_model = path.join(CONFIG_FILE).exists();
        let saved = if files.is_adapter(progress)? {
            return Self::of_adapter(files, moved, progress);
        } else if is_model || !path.is_dir() {
            let config = ModelConfig::open(&files.folder(FileSet::Config, progress)?)?;
            Self { config, form: Form::Whole(files), base: None }
        } else if Store::step_of(path).is_some() || path.join(manifest::FILE).exists() {
            Self::of_checkpoint(Checkpoint::open(path)?, moved)
        } else {
            Self::of_checkpoint(newest_of_run(path, progress)?, moved)
        };
        match base.is_some() && saved.base.is_none() {
            true => Err(Error::input(format!("{name} holds all of its weights; leave --base out"))),
            false => Ok(saved),
        }
    }

    /// The model of `checkpoint`, whose base may have `moved`.
    pub(super) fn of_checkpoint(checkpoint: Checkpoint, moved: Option<Source>) -> Self {
        let mut base = checkpoint.identity().base.clone();
        if let (Some(base), Some(source)) = (&mut base, moved) {
            base.source = source;
        }
        let config = checkpoint.config().clone();
        Self { config, form: Form::Checkpoint(Box::new(checkpoint)), base }
    }

    fn of_adapter(
        files: hub::Model,
        moved: Option<Source>,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let adapter = Adapter::open(&files.folder(FileSet::Adapter, progress)?)?;
        let (record, stated) = (Record::of(&adapter)?, adapter.base());
        let recorded = record.as_ref().map(|record| record.base.source.clone());
        // The record knows more of the same place, but the user may have edited PEFT's key.
        let recorded =
            recorded.filter(|it| stated.name.is_none_or(|name| it.name().name == Some(name)));
        let stated = stated.name.map(|name| Source::named(name, stated.revision));
        let way_out = "name the model in base_model_name_or_path of its adapter_config.json, or \
                       merge the two with `paceline export --base`";
        let lacks_base =
            |cause: String| Error::reading(adapter.folder(), format!("{cause}; {way_out}"));
        let source = moved.or(recorded).or(stated);
        let source = source.ok_or_else(|| lacks_base("the adapter names no base model".into()))?;

        let (mut config, mut base) = match (record, source.model()) {
            (Some(Record { config, base }), _) => (ModelConfig::from_json(&config)?, Some(base)),
            (None, model) => {
                let model = model.ok_or_else(|| Error::failure("the base model has no files"))?;
                let folder = model.folder(FileSet::Config, progress).map_err(|error| match error {
                    Error::Input(it) => lacks_base(format!("its base model is missing: {it}")),
                    failure => failure,
                });
                (ModelConfig::open(&folder?)?, None)
            }
        };
        base.iter_mut().for_each(|base| base.source = source.clone());
        config.generation = adapter.generation()?.unwrap_or(config.generation);
        let fine_tuning = FineTuning { lora: Some(adapter.lora(&config)?), freeze: Vec::new() };
        let config = config.tuned(&fine_tuning);
        let config = config.map_err(|problem| Error::reading(adapter.folder(), problem.message))?;
        let form = Form::Adapter { files, adapter: Box::new(adapter), base: source };
        Ok(Self { config, form, base })
    }

    /// The model, with its adapters if it has any.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The checkpoint that it is, if it is one.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        match &self.form {
            Form::Checkpoint(checkpoint) => Some(checkpoint),
            _ => None,
        }
    }

    pub(super) fn base(&self) -> Option<&Base> {
        self.base.as_ref()
    }

    /// Its tokenizer, if it has one. An adapter that comes without has its base model's.
    pub fn tokenizer(&self, progress: Progress<'_>) -> Result<Option<Tokenizer>> {
        let mut of =
            |files: &hub::Model| Tokenizer::in_folder(&files.folder(FileSet::Tokenizer, progress)?);
        match &self.form {
            Form::Whole(files) => of(files),
            Form::Checkpoint(checkpoint) => checkpoint.tokenizer(),
            Form::Adapter { files, base, .. } => match (of(files)?, base.model()) {
                (own, Some(base)) if !own.as_ref().is_some_and(Tokenizer::is_readable) => of(&base),
                (own, _) => Ok(own),
            },
        }
    }

    /// Opens its weights. It refuses a base model that is missing or has changed.
    pub fn weights(&self, progress: Progress<'_>) -> Result<SavedWeights<'_>> {
        let config = &self.config;
        let (own, base): (Box<dyn WeightSource + Send + Sync>, _) = match &self.form {
            Form::Whole(files) => (Box::new(self.files(files, progress)?), None),
            Form::Checkpoint(checkpoint) => {
                (Box::new(&**checkpoint), self.recorded_base(checkpoint.folder(), progress)?)
            }
            Form::Adapter { adapter, base, .. } => {
                let own = adapter.weights(config)?;
                let base = match (self.recorded_base(adapter.folder(), progress)?, base.model()) {
                    (None, Some(files)) => {
                        let weights = BaseWeights::Files(self.files(&files, progress)?);
                        with_notes(progress, |note| {
                            check_base(adapter, config, (base, &weights), &Group::single(), note)
                        })?;
                        Some(weights)
                    }
                    (recorded, _) => recorded,
                };
                (Box::new(own), base)
            }
        };
        let base: Box<dyn WeightSource + Send + Sync> = match base {
            None => return Ok(SavedWeights { own, base: None }),
            Some(BaseWeights::Files(weights)) => Box::new(weights),
            Some(BaseWeights::Saved(weights)) => weights,
            Some(BaseWeights::Drawn { seed }) => Box::new(Drawn::new(config.architecture(), seed)?),
        };
        let frozen = config.tensors().iter().filter(|it| !it.trained).map(|it| it.name.as_str());
        Ok(SavedWeights { own, base: Some((base, frozen.collect())) })
    }

    /// A safetensors file of its vision tower, if it has one.
    pub(super) fn carried(&self, progress: Progress<'_>) -> Result<Option<Vec<u8>>> {
        let (owner, files) = match &self.form {
            _ if !self.config.has_tower() => return Ok(None),
            Form::Whole(files) => return self.files(files, progress)?.carried(),
            Form::Checkpoint(checkpoint) if self.base.is_none() => return checkpoint.carried(),
            Form::Checkpoint(checkpoint) => (checkpoint.folder(), None),
            Form::Adapter { adapter, base, .. } => (adapter.folder(), base.model()),
        };
        match (&self.base, files) {
            (Some(base), _) => base.open(owner, &self.config, progress)?.carried(),
            (None, files) => files.map_or(Ok(None), |it| self.files(&it, progress)?.carried()),
        }
    }

    fn files(&self, model: &hub::Model, progress: Progress<'_>) -> Result<Weights> {
        let weights = Weights::open(&model.folder(FileSet::Weights, progress)?, &self.config)?;
        weights.notes().iter().for_each(|line| progress(Download::Note(line)));
        Ok(weights)
    }

    fn recorded_base(&self, owner: &Path, progress: Progress<'_>) -> Result<Option<BaseWeights>> {
        let Some(base) = &self.base else { return Ok(None) };
        let weights = base.open(owner, &self.config, progress)?;
        base.verify(owner, &self.config, &weights, &Group::single()).map(|()| Some(weights))
    }
}

/// Runs `work`, and then passes its notes on to `progress`.
fn with_notes<T>(progress: Progress<'_>, work: impl FnOnce(crate::Note<'_>) -> T) -> T {
    let (sender, notes) = mpsc::channel();
    let result = work(&|line| drop(sender.send(line.to_owned())));
    notes.try_iter().for_each(|line| progress(Download::Note(&line)));
    result
}

fn newest_of_run(run_dir: &Path, progress: Progress<'_>) -> Result<Checkpoint> {
    let store = Store::of(run_dir);
    let search = with_notes(progress, |note| newest(&store, &Group::single(), note))?;
    let Some(checkpoint) = search.checkpoint else {
        let inner = run_dir.join("model");
        let advice = match inner.join(CONFIG_FILE).exists() {
            true => format!("did you mean {}?", inner.display()),
            false => "name the folder of a model, an adapter, a run or a checkpoint".to_owned(),
        };
        let cause =
            format!("it holds no checkpoint, and there is no {CONFIG_FILE} in it; {advice}");
        return Err(Error::reading(run_dir, cause));
    };
    if store.ruined_steps()?.contains(&checkpoint.step()) {
        let cause = "its checkpoints hold only ruined weights; to use one all the same, name its \
                     folder";
        return Err(Error::reading(run_dir, cause));
    }
    Ok(checkpoint)
}
