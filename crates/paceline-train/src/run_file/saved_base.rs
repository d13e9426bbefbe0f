//! A `model.from` that names a checkpoint, whose config is in its manifest.

use std::path::Path;

use serde::Deserialize;

use super::Run;
use crate::hf::{CONFIG_FILE, Json, ModelConfig};
use crate::text::read_text;
use crate::{Error, Result};

/// The file of a checkpoint that lists all others.
pub(crate) const MANIFEST_FILE: &str = "manifest.json";

#[derive(Deserialize)]
struct Manifest {
    run: Saved,
}

#[derive(Deserialize)]
struct Saved {
    config: Json,
    generation_config: Json,
    /// The model that holds the frozen weights, if there are any.
    base: Option<Json>,
}

impl Run {
    /// The folder of `model.from`, if that is a checkpoint.
    pub(crate) fn base_checkpoint(&self) -> Option<&Path> {
        let folder = Path::new(self.model.from.as_ref()?);
        (folder.join(MANIFEST_FILE).is_file() && !folder.join(CONFIG_FILE).exists())
            .then_some(folder)
    }

    /// The config of the checkpoint in `folder`, under `[model.config]`.
    pub(super) fn saved_config(&self, folder: &Path) -> Result<ModelConfig> {
        let path = &folder.join(MANIFEST_FILE);
        let Manifest { run: saved } =
            serde_json::from_str(&read_text(path)?).map_err(|cause| Error::reading(path, cause))?;
        let refuse = |cause: &str| {
            let way_out = format!("name what `paceline export {} FOLDER` writes", folder.display());
            Err(self.error_at("model.from", format!("{cause}; {way_out}")))
        };
        if saved.base.is_some() {
            return refuse("this checkpoint holds only what its run trains");
        }
        if self.freezes() && !self.model.fresh {
            return refuse(
                "a run with frozen weights needs its base for good, and checkpoints get pruned",
            );
        }
        let mut stored = ModelConfig::from_json(&saved.config)?;
        stored.generation = saved.generation_config;
        let config = stored.overridden(&self.model.config);
        let config =
            config.map_err(|problem| self.origins.blame(&problem.inside("model.config")))?;
        let shapes =
            |it: &ModelConfig| Vec::from_iter(it.tensors().iter().map(|it| it.shape.clone()));
        match self.model.fresh || shapes(&config) == shapes(&stored) {
            true => Ok(config),
            false => refuse("[model.config] changes the shapes of this checkpoint's weights"),
        }
    }
}
