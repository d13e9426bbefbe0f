//! A saved model as a Hugging Face folder or as a PEFT adapter, one tensor at a time.

use std::path::Path;

use super::adapter::Record;
use super::write::SealedFile;
use super::{Kind, SavedModel};
use crate::hf::{Export, FloatType};
use crate::hub::Download;
use crate::model::{LogicalTensor, Merged, WeightSource};
use crate::{Error, Result};

/// The folder of the adapter, in a run's folder and in an export.
pub const ADAPTER_FOLDER: &str = "adapter";

impl SavedModel {
    /// Whether it is a checkpoint of a LoRA run.
    pub fn has_adapter_to_export(&self) -> bool {
        self.checkpoint().is_some() && self.config().fine_tuning().lora.is_some()
    }

    /// Writes the whole model, with any adapters merged in. A LoRA checkpoint also gives its
    /// adapter, in [`ADAPTER_FOLDER`] inside.
    pub fn export(&self, target: &Export, progress: &mut dyn FnMut(Download)) -> Result<()> {
        self.export_model(target, progress, |folder| match self.has_adapter_to_export() {
            true => self
                .export_adapter(&Export { folder: folder.join(ADAPTER_FOLDER), ..target.clone() }),
            false => Ok(()),
        })
    }

    /// Writes the merged model. `add_files` is given its folder before that is published.
    pub(super) fn export_model(
        &self,
        target: &Export,
        progress: &mut dyn FnMut(Download),
        add_files: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        target.check()?;
        let weights = self.weights(progress)?;
        let tokenizer_files = match self.checkpoint() {
            Some(checkpoint) => checkpoint.tokenizer_files()?,
            None => self.tokenizer(progress)?.map(|it| it.files()).unwrap_or_default(),
        };
        let merged;
        let weights: &dyn WeightSource = match self.config().adapters() {
            [] => &weights,
            _ => {
                merged = Merged::new(self.config().architecture(), &weights)?;
                &merged
            }
        };
        let source = &mut |tensor: &LogicalTensor| weights.read(&tensor.name, 0..tensor.shape[0]);
        target.write(self.config(), source, self.carried(progress)?.as_deref(), |folder| {
            write_files(folder, &tokenizer_files).and_then(|()| add_files(folder))
        })
    }

    /// Writes the adapter of a LoRA checkpoint alone, which needs nothing of the base model.
    pub fn export_adapter(&self, target: &Export) -> Result<()> {
        let parts = self.checkpoint().zip(self.base()).filter(|_| self.has_adapter_to_export());
        let Some((checkpoint, base)) = parts else {
            return Err(Error::input(
                "only a checkpoint of a run with [lora] has an adapter to export; leave --adapter out",
            ));
        };
        let config = self.config();
        let record = Record { config: config.config_json(FloatType::F32), base: base.clone() };
        let source = &mut |tensor: &LogicalTensor| checkpoint.whole(Kind::Weights, &tensor.name);
        target.write_adapter(config, base.source.name(), &record, source, |folder| {
            write_files(folder, &checkpoint.tokenizer_files()?)
        })
    }
}

fn write_files(folder: &Path, files: &[(String, Vec<u8>)]) -> Result<()> {
    files
        .iter()
        .try_for_each(|(name, bytes)| SealedFile::holding(&folder.join(name), bytes).map(drop))
}
