//! Writes a Hugging Face folder, holding one tensor at a time, and publishes it whole or not at all.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use half::f16;
use paceline_data::Tokenizer;
use paceline_files::json::read_object;
use paceline_files::{Error, Result};
use paceline_model::LogicalTensor;
use serde_json::json;
use walkdir::WalkDir;

use crate::config::WRITER_KEY;
use crate::tensors::{StoredTensor, transpose};
use crate::{CONFIG_FILE, FloatType, GENERATION_FILE, INDEX_FILE, Json, ModelConfig, WEIGHTS_FILE};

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

/// Gives the values of a logical tensor.
type Source<'a> = dyn FnMut(&LogicalTensor) -> Result<Vec<f32>> + 'a;

/// What a file holds for these `tensors`, in order.
fn stored(config: &ModelConfig, tensors: &[LogicalTensor]) -> Result<Vec<StoredTensor>> {
    let each = tensors.iter().map(|tensor| config.family.stored(tensor));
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
    /// `add_files` is given the folder before it is published, for the tokenizer's files.
    pub fn write(
        &self,
        config: &ModelConfig,
        source: &mut Source,
        add_files: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        self.check()?;
        let failed = |error| Error::writing(&self.folder, error);
        let staging = Staging::beside(&self.folder).map_err(failed)?;
        self.write_weights(&staging.path, config, source)?;
        write_json(&staging.path.join(CONFIG_FILE), &config.config_json(self.float_type))?;
        write_json(&staging.path.join(GENERATION_FILE), &config.generation_json())?;
        add_files(&staging.path)?;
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
        if self.existing == Existing::ReplaceOwn && config.is_ok_and(|c| c.contains_key(WRITER_KEY))
        {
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
    ) -> Result<()> {
        let shards = self.shards(config);
        if let [tensors] = shards.as_slice() {
            return self.write_shard(&folder.join(WEIGHTS_FILE), config, tensors, source);
        }
        let mut weight_map = Json::new();
        for (index, tensors) in shards.iter().enumerate() {
            let file = format!("model-{:05}-of-{:05}.safetensors", index + 1, shards.len());
            self.write_shard(&folder.join(&file), config, tensors, source)?;
            let stored = stored(config, tensors)?.into_iter();
            weight_map.extend(stored.map(|stored| (stored.name, json!(file))));
        }
        let total_size = self.float_type.bytes(config.parameters());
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
            if config.family.stored(tensor)?.iter().any(|stored| stored.transposed) {
                values = transpose(&values, tensor.columns());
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

/// The start of a file that goes on with tensors of these names and shapes, in this order. The
/// `safetensors` crate's writer sorts the tensors and cannot report a source's failure.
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

/// A hidden folder that becomes the target by a rename. Its name is fixed, so that the next export
/// clears what a killed one left, and it is locked against an export that is still alive.
struct Staging {
    path: PathBuf,
    target: PathBuf,
    _lock: File,
}

impl Staging {
    fn beside(target: &Path) -> io::Result<Self> {
        let target = target.canonicalize().or_else(|_| std::path::absolute(target))?;
        let name = target.file_name().unwrap_or_default().to_string_lossy();
        let path = target.with_file_name(format!(".{name}.partial"));
        fs::create_dir_all(&path)?;
        let lock = File::open(&path)?;
        // Some network file systems lock no folders; the export goes ahead there.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(io::Error::other("another process is writing a model there"));
        }
        for entry in fs::read_dir(&path)? {
            let left = entry?.path();
            if left.is_dir() { fs::remove_dir_all(left) } else { fs::remove_file(left) }?;
        }
        Ok(Self { path, target, _lock: lock })
    }

    fn publish(self, replace: bool) -> io::Result<()> {
        for entry in WalkDir::new(&self.path).contents_first(true) {
            File::open(entry?.path())?.sync_all()?;
        }
        let parent = self.target.parent().unwrap_or(&self.target);
        if replace {
            self.replace(parent)?;
        } else {
            fs::rename(&self.path, &self.target)?;
        }
        File::open(parent)?.sync_all()
    }

    /// At every moment each of the user's files is in the target or in the folder set aside.
    fn replace(&self, parent: &Path) -> io::Result<()> {
        let old = tempfile::Builder::new().prefix("replaced-model-").tempdir_in(parent)?.keep();
        fs::rename(&self.target, &old)?;
        if let Err(error) = fs::rename(&self.path, &self.target) {
            fs::rename(&old, &self.target)?;
            return Err(error);
        }
        set_replaced_tokenizer_aside(&old, &self.target)?;
        keep_added_files(&old, &self.target)?;
        fs::remove_dir_all(old)
    }
}

/// If `new` has another tokenizer than `old`, moves the files that only the old one has into a
/// folder in `new`, where transformers does not read them. The user may have added some of them.
fn set_replaced_tokenizer_aside(old: &Path, new: &Path) -> io::Result<()> {
    let [was, is] = [old, new].map(|folder| fs::read(folder.join("tokenizer.json")).ok());
    let mut names =
        fs::read_dir(old)?.map(|it| Ok(it?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.retain(|it| Tokenizer::is_file_name(&it.to_string_lossy()) && !new.join(it).is_file());
    if is.is_none() || was == is || names.is_empty() {
        return Ok(());
    }
    let aside = tempfile::Builder::new().prefix("replaced-tokenizer-").tempdir_in(new)?.keep();
    names.iter().try_for_each(|name| fs::rename(old.join(name), aside.join(name)))
}

/// Moves what the folder `old` has and `new` lacks over, apart from weights.
fn keep_added_files(old: &Path, new: &Path) -> io::Result<()> {
    for entry in fs::read_dir(old)? {
        let entry = entry?;
        let (name, target) = (entry.file_name(), new.join(entry.file_name()));
        let text = name.to_string_lossy();
        let shard = text.starts_with("model-0") && text.ends_with(".safetensors");
        if entry.file_type()?.is_dir() && target.is_dir() {
            keep_added_files(&entry.path(), &target)?;
        } else if !shard && text != WEIGHTS_FILE && text != INDEX_FILE && !target.exists() {
            fs::rename(entry.path(), target)?;
        }
    }
    Ok(())
}

impl Drop for Staging {
    fn drop(&mut self) {
        // Gone already if it was published; otherwise the error that led here is the one to report.
        let _ = fs::remove_dir_all(&self.path);
    }
}
