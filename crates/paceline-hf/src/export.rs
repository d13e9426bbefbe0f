//! Writes the folder of a Hugging Face model or of a PEFT adapter, holding one tensor at a time.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use half::f16;
use paceline_files::json::read_object;
use paceline_files::{Error, Result};
use paceline_model::LogicalTensor;
use safetensors::SafeTensors;
use serde_json::json;

use crate::staging::Staging;
use crate::tensors::{StoredTensor, transpose};
use crate::{
    ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, CONFIG_FILE, FloatType, GENERATION_FILE, INDEX_FILE,
    Json, ModelConfig, RECORD_FILE, WEIGHTS_FILE, WRITER_KEY,
};

/// What to do about a target folder that is not empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Existing {
    /// Refuse.
    Refuse,
    /// Replace a model that Paceline wrote, keeping files that were added to it. Refuse any other.
    ReplaceOwn,
}

/// Where and how to write a model.
#[derive(Clone, Debug)]
pub struct Export {
    /// The folder to make.
    pub folder: PathBuf,
    /// The weights' number type.
    pub float_type: FloatType,
    /// The size beyond which a new shard begins. A tensor is never split.
    pub shard_bytes: usize,
    /// What to do if the folder has files.
    pub existing: Existing,
}

/// How an adapter's config names the model that it belongs to.
#[derive(Clone, Copy, Debug, Default)]
pub struct BaseName<'a> {
    /// A folder or a name on the hub. A model that was drawn has none.
    pub name: Option<&'a str>,
    /// Its commit on the hub.
    pub revision: Option<&'a str>,
}

/// Gives the values of a logical tensor.
type Source<'a> = dyn FnMut(&LogicalTensor) -> Result<Vec<f32>> + 'a;

/// What a file holds for these `tensors`, in order.
fn stored(config: &ModelConfig, tensors: &[LogicalTensor]) -> Result<Vec<StoredTensor>> {
    let each = tensors.iter().map(|tensor| config.stored(tensor));
    Ok(each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

impl Export {
    /// An export in shards of 5 GB.
    pub fn new(folder: impl Into<PathBuf>, float_type: FloatType, existing: Existing) -> Self {
        Self { folder: folder.into(), float_type, shard_bytes: 5_000_000_000, existing }
    }

    /// Fails if the folder is in the way, so that a run can say so before it starts.
    pub fn check(&self) -> Result<()> {
        self.occupied().map(drop)
    }

    /// Writes the model. `source` is asked for each of [`ModelConfig::tensors`] once, in order.
    /// `carried` becomes a shard; see [`Weights::carried`](crate::Weights::carried). `add_files` is
    /// given the folder before it is published, for the tokenizer's files.
    pub fn write(
        &self,
        config: &ModelConfig,
        source: &mut Source,
        carried: Option<&[u8]>,
        add_files: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        self.publish(|folder| {
            self.write_weights(folder, config, source, carried)?;
            write_json(&folder.join(CONFIG_FILE), &config.config_json(self.float_type))?;
            write_json(&folder.join(GENERATION_FILE), &config.generation_json())?;
            add_files(folder)
        })
    }

    /// Like [`Self::write`], for [`ModelConfig::adapters`] alone. `record` becomes the
    /// [`RECORD_FILE`], since PEFT warns of any key of ours in its own config.
    pub fn write_adapter(
        &self,
        config: &ModelConfig,
        base: BaseName<'_>,
        record: &impl serde::Serialize,
        source: &mut Source,
        add_files: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let lora = config.fine_tuning().lora.as_ref();
        let lora = lora.ok_or_else(|| Error::failure("the model has no adapters"))?;
        let alpha = if lora.alpha == f64::from(lora.alpha as u32) {
            json!(lora.alpha as u32)
        } else {
            json!(lora.alpha)
        };
        let mut settings = json!({
            "base_model_name_or_path": base.name,
            "bias": "none",
            "fan_in_fan_out": config.family.names.transposed,
            "inference_mode": true,
            "lora_alpha": alpha,
            "lora_dropout": lora.dropout,
            "peft_type": "LORA",
            "r": lora.rank,
            "revision": base.revision,
            "target_modules": config.adapted(|name| !name.is_stack()),
            "task_type": "CAUSAL_LM",
            "use_rslora": lora.rank_stabilized,
        });
        let stacks = config.adapted(|name| name.is_stack());
        if !stacks.is_empty() {
            settings["target_parameters"] = stacks.into();
        }
        self.publish(|folder| {
            self.write_shard(
                &folder.join(ADAPTER_WEIGHTS_FILE),
                config,
                config.adapters(),
                source,
            )?;
            write_json(&folder.join(ADAPTER_CONFIG_FILE), &settings)?;
            write_json(&folder.join(RECORD_FILE), record)?;
            write_json(&folder.join(GENERATION_FILE), &config.generation_json())?;
            add_files(folder)
        })
    }

    /// Has `fill` write a hidden folder, which then becomes the target whole or not at all.
    fn publish(&self, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        self.check()?;
        let failed = |error| Error::writing(&self.folder, error);
        let staging = Staging::beside(&self.folder).map_err(failed)?;
        fill(&staging.path)?;
        staging.publish(self.occupied()?).map_err(failed)
    }

    /// Whether there is a model to replace.
    fn occupied(&self) -> Result<bool> {
        let mut entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            entries => entries.map_err(|error| Error::reading(&self.folder, error))?,
        };
        if entries.next().is_none() {
            return Ok(false);
        }
        let config = read_object(&self.folder.join(CONFIG_FILE));
        let is_own = config.is_ok_and(|it| it.contains_key(WRITER_KEY))
            || self.folder.join(RECORD_FILE).exists();
        if self.existing == Existing::ReplaceOwn && is_own {
            return Ok(true);
        }
        let cause = "the model would be written here, but the folder has other files; \
                     move them or choose another folder";
        Err(Error::reading(&self.folder, cause))
    }

    fn write_weights(
        &self,
        folder: &Path,
        config: &ModelConfig,
        source: &mut Source,
        carried: Option<&[u8]>,
    ) -> Result<()> {
        let shards = self.shards(config);
        if let ([tensors], None) = (shards.as_slice(), carried) {
            return self.write_shard(&folder.join(WEIGHTS_FILE), config, tensors, source);
        }
        let (mut weight_map, count) = (Json::new(), shards.len() + usize::from(carried.is_some()));
        let name = |number: usize| format!("model-{number:05}-of-{count:05}.safetensors");
        for (index, tensors) in shards.iter().enumerate() {
            let file = name(index + 1);
            self.write_shard(&folder.join(&file), config, tensors, source)?;
            let stored = stored(config, tensors)?.into_iter();
            weight_map.extend(stored.map(|stored| (stored.name, json!(file))));
        }
        let mut total_size = self.float_type.bytes(config.parameters());
        if let Some(bytes) = carried {
            let (path, (_, header)) = (
                folder.join(name(count)),
                SafeTensors::read_metadata(bytes).map_err(Error::failure)?,
            );
            fs::write(&path, bytes).map_err(|error| Error::writing(&path, error))?;
            weight_map.extend(header.offset_keys().into_iter().map(|it| (it, json!(name(count)))));
            total_size += header.data_len();
        }
        let index = json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map });
        write_json(&folder.join(INDEX_FILE), &index)
    }

    fn shards(&self, config: &ModelConfig) -> Vec<Vec<LogicalTensor>> {
        let mut shards: Vec<Vec<LogicalTensor>> = Vec::new();
        let mut filled = 0;
        for tensor in config.tensors().iter().cloned() {
            let bytes = self.float_type.bytes(tensor.elements());
            filled += bytes;
            match shards.last_mut() {
                Some(shard) if filled <= self.shard_bytes => shard.push(tensor),
                _ => {
                    shards.push(vec![tensor]);
                    filled = bytes;
                }
            }
        }
        shards
    }

    fn write_shard(
        &self,
        path: &Path,
        config: &ModelConfig,
        tensors: &[LogicalTensor],
        source: &mut Source,
    ) -> Result<()> {
        const VALUES_AT_ONCE: usize = 1 << 18;
        let failed = |error| Error::writing(path, error);
        let mut file = BufWriter::new(File::create(path).map_err(failed)?);
        let stored = stored(config, tensors)?.into_iter();
        let header = safetensors_header(self.float_type, stored.map(|it| (it.name, it.shape)));
        file.write_all(&header).map_err(failed)?;
        for tensor in tensors {
            let mut values = source(tensor)?;
            self.check_values(tensor, &values)?;
            // A transposed tensor has one part, and the parts of any other are its rows in order.
            if let Some(columns) = config.stored(tensor)?[0].transposed {
                values = transpose(&values, columns);
            }
            for piece in values.chunks(VALUES_AT_ONCE) {
                file.write_all(&self.float_type.encode(piece)).map_err(failed)?;
            }
        }
        file.flush().map_err(failed)
    }

    fn check_values(&self, tensor: &LogicalTensor, values: &[f32]) -> Result<()> {
        let LogicalTensor { name, shape, .. } = tensor;
        if values.len() != tensor.elements() {
            let count = values.len();
            return Err(Error::failure(format!(
                "got {count} values for {name}, of shape {shape:?}"
            )));
        }
        let overflows = |value: &&f32| value.is_finite() && f16::from_f32(**value).is_infinite();
        if self.float_type == FloatType::F16
            && let Some(value) = values.iter().find(overflows)
        {
            return Err(Error::input(format!("{name} holds {value}, beyond f16; use bf16 or f32")));
        }
        Ok(())
    }
}

/// The start of a file that goes on with tensors of these names and shapes, in this order.
/// The `safetensors` crate's writer sorts the tensors and cannot report a source's failure.
pub fn safetensors_header(
    float_type: FloatType,
    tensors: impl IntoIterator<Item = (String, Vec<usize>)>,
) -> Vec<u8> {
    let mut header = json!({ "__metadata__": { "format": "pt" } });
    let mut end = 0;
    for (name, shape) in tensors {
        let start = end;
        end += float_type.bytes(shape.iter().product());
        header[name] =
            json!({ "dtype": float_type.dtype(), "shape": shape, "data_offsets": [start, end] });
    }
    let mut text = header.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [(text.len() as u64).to_le_bytes().to_vec(), text].concat()
}

fn write_json(path: &Path, json: &impl serde::Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(json).map_err(|error| Error::writing(path, error))?;
    fs::write(path, text + "\n").map_err(|error| Error::writing(path, error))
}
