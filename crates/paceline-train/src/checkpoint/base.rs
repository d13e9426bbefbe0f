//! The base model of a run that trains only some weights: where it is, and its fingerprint.

use std::collections::BTreeMap;
use std::path::Path;

use paceline::Group;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::hf::{BaseName, Json, ModelConfig, Weights};
use crate::hub::{self, DEFAULT_REVISION, Download, FileSet, Hub};
use crate::model::{Chosen, LogicalTensor, Model, WeightSource};
use crate::ranks::from_all;
use crate::run_file::Run;
use crate::{Error, Result, thread_pool};

/// About how many values one thread checks at a time.
const CHUNK_VALUES: usize = 1 << 18;

/// How to name a base model that is not where it was.
const WAY_OUT: &str = "Put that model back, or say where it is now: in model.from to resume or to \
                       evaluate the run, or with `paceline export --base`";

/// A checksum of each tensor of a model, by its name.
pub(crate) type Fingerprint = BTreeMap<String, u32>;

/// What a checkpoint or an adapter records of the model that holds its frozen weights.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Base {
    pub source: Source,
    /// `[model.config]`, which may take layers away and add tokens.
    overrides: Json,
    pub(super) fingerprint: Fingerprint,
}

/// Where a base model's weights come from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum Source {
    /// `name` is as the user gave it, and `path` is absolute.
    Folder {
        name: String,
        path: String,
    },
    Hub {
        name: String,
        revision: String,
    },
    Drawn {
        seed: u64,
    },
}

impl Source {
    /// The folder `name`, or else that model on the hub.
    pub fn named(name: &str, revision: Option<&str>) -> Self {
        let name = name.to_owned();
        if !Path::new(&name).is_dir() && hub::is_hub_name(&name) {
            return Self::Hub { name, revision: revision.unwrap_or(DEFAULT_REVISION).to_owned() };
        }
        let path = std::path::absolute(&name);
        Self::Folder { path: path.map_or(name.clone(), |it| it.display().to_string()), name }
    }

    /// That of `run`, whose `model.from` is at `commit` if it is on the hub.
    pub fn of(run: &Run, commit: Option<&str>) -> Self {
        match run.model.from.as_ref().filter(|_| !run.model.fresh) {
            Some(name) => Self::named(name, commit.or(Some(&run.model.revision))),
            None => Self::Drawn { seed: run.run.seed },
        }
    }

    /// As PEFT finds it from any working directory.
    pub(super) fn name(&self) -> BaseName<'_> {
        match self {
            Self::Folder { path, .. } => BaseName { name: Some(path), revision: None },
            Self::Hub { name, revision } => BaseName { name: Some(name), revision: Some(revision) },
            Self::Drawn { .. } => BaseName::default(),
        }
    }

    /// Its files, unless it is drawn. A folder that has moved together with the working directory
    /// is still found by its name.
    pub(super) fn model(&self) -> Option<hub::Model> {
        let is_folder = |path| Path::new(path).is_dir();
        match self {
            Self::Folder { name, path } if !is_folder(path) && is_folder(name) => {
                Some(hub::Model::new(name))
            }
            Self::Folder { path, .. } => Some(hub::Model::new(path)),
            Self::Hub { name, revision } => {
                Some(hub::Model::on(Hub::from_environment(), name, revision))
            }
            Self::Drawn { .. } => None,
        }
    }
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Folder { path: name, .. } | Self::Hub { name, .. } => f.write_str(name),
            Self::Drawn { seed } => write!(f, "the random weights of seed {seed}"),
        }
    }
}

/// The weights of a model before any training.
pub(crate) enum BaseWeights {
    Files(Weights),
    /// Only where all weights train.
    Saved(Box<dyn SavedSource>),
    Drawn {
        seed: u64,
    },
}

/// A checkpoint, as the weights that a new run starts from.
pub(crate) trait SavedSource: WeightSource + Send + Sync {
    /// See [`Weights::carried`].
    fn carried(&self) -> Result<Option<Vec<u8>>>;
}

impl BaseWeights {
    /// Gives `model` the `chosen` tensors.
    pub fn fill(&self, model: &Model, chosen: Chosen<'_>) -> Result<()> {
        match self {
            Self::Files(weights) => model.load_some(weights, chosen),
            Self::Saved(weights) => model.load_some(&**weights, chosen),
            Self::Drawn { seed } => model.draw_some(*seed, chosen),
        }
    }

    /// See [`Weights::carried`].
    pub fn carried(&self) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Files(weights) => weights.carried(),
            Self::Saved(weights) => weights.carried(),
            Self::Drawn { .. } => Ok(None),
        }
    }

    /// The fingerprint of their values, whichever files and number type hold them. All ranks of
    /// `world` call this, and share the work.
    pub fn fingerprint(&self, config: &ModelConfig, world: &Group) -> Result<Fingerprint> {
        thread_pool::start()?;
        let entry = |tensor: &LogicalTensor| {
            let checksum = match self {
                Self::Files(weights) => checksum(weights, tensor)?,
                Self::Saved(weights) => checksum(&**weights, tensor)?,
                Self::Drawn { seed } => config.architecture().digest_of_draw(tensor, *seed),
            };
            Ok((tensor.name.clone(), checksum))
        };
        let own = config.tensors().iter().skip(world.rank()).step_by(world.size());
        let own: Fingerprint = own.map(entry).collect::<Result<_>>()?;
        Ok(from_all(world, &own)?.into_iter().flatten().collect())
    }
}

/// The CRC-32 of a tensor's values in `f32`.
fn checksum(weights: &(dyn WeightSource + Sync), tensor: &LogicalTensor) -> Result<u32> {
    let (rows, at_once) = (tensor.shape[0], CHUNK_VALUES.div_ceil(tensor.columns()));
    let hash = |first: usize| {
        let (values, mut hasher) = (
            weights.read(&tensor.name, first..rows.min(first + at_once))?,
            crc32fast::Hasher::new(),
        );
        hasher.update(bytemuck::cast_slice(&values));
        Ok(hasher)
    };
    let chunks = (0..rows).into_par_iter().step_by(at_once).map(hash);
    let mut all = crc32fast::Hasher::new();
    chunks.collect::<Result<Vec<_>>>()?.iter().for_each(|chunk| all.combine(chunk));
    Ok(all.finalize())
}

/// How two fingerprints differ, if they do.
pub(super) fn difference(recorded: &Fingerprint, found: &Fingerprint) -> Option<String> {
    let differs = |(name, checksum): &(&String, &u32)| recorded.get(*name) != Some(checksum);
    let changed: Vec<_> = found.iter().filter(differs).collect();
    match changed[..] {
        [] => None,
        [(name, _)] => Some(format!("its {name} differs")),
        [(name, _), ..] => {
            Some(format!("{} of its {} tensors differ, such as {name}", changed.len(), found.len()))
        }
    }
}

impl Base {
    pub fn new(source: Source, overrides: Json, fingerprint: Fingerprint) -> Self {
        Self { source, overrides, fingerprint }
    }

    /// Opens its weights for the checkpoint or adapter in `owner`, whose model is `config`.
    pub fn open(
        &self,
        owner: &Path,
        config: &ModelConfig,
        progress: &mut dyn FnMut(Download),
    ) -> Result<BaseWeights> {
        if let Source::Drawn { seed } = self.source {
            return Ok(BaseWeights::Drawn { seed });
        }
        let mut open = || {
            let model = self.source.model().ok_or_else(|| Error::failure("it has no files"))?;
            if matches!(self.source, Source::Folder { .. }) && !model.is_folder() {
                return Err(Error::input("there is no such folder"));
            }
            let folder = model.folder(FileSet::Weights, progress)?;
            Weights::open(&folder, &config.made_with(&self.overrides))
        };
        open().map(BaseWeights::Files).map_err(|error| match error {
            Error::Input(cause) => self.refusal(owner, &format!("cannot be read: {cause}")),
            failure => failure,
        })
    }

    /// Refuses `weights` that are not the recorded ones. All ranks of `world` call this.
    pub fn verify(
        &self,
        owner: &Path,
        config: &ModelConfig,
        weights: &BaseWeights,
        world: &Group,
    ) -> Result<()> {
        match difference(&self.fingerprint, &weights.fingerprint(config, world)?) {
            None => Ok(()),
            Some(_) if matches!(self.source, Source::Drawn { .. }) => Err(Error::input(format!(
                "{} was trained on {}, and [model.config] now draws others; undo the change, or \
                 choose another run.dir",
                owner.display(),
                self.source
            ))),
            Some(how) => Err(self.refusal(owner, &format!("is another one: {how}"))),
        }
    }

    fn refusal(&self, owner: &Path, fault: &str) -> Error {
        Error::input(format!(
            "{} holds only what was trained, and needs the base model that it was trained on. {} \
             {fault}.\n{WAY_OUT}",
            owner.display(),
            self.source
        ))
    }
}
