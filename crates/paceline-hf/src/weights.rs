//! Reads a folder's safetensors files as logical tensors, from memory maps, a range of rows at a time.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use memmap2::Mmap;
use paceline::internal::decode_floats;
use paceline_device::fp8::{E4M3, E5M2};
use paceline_files::json::read_object;
use paceline_files::{Error, Result};
use paceline_model::{LogicalTensor, TensorName, WeightSource};
use safetensors::tensor::{TensorInfo, TensorView};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::config::refuse_lone_adapter;
use crate::tensors::{StoredTensor, transpose};
use crate::{ADAPTER_CONFIG_FILE, INDEX_FILE, ModelConfig, WEIGHTS_FILE};

/// The weights of a model or of an adapter, whose names, shapes and number types fit a config.
pub struct Weights {
    shards: Vec<Shard>,
    tensors: HashMap<String, (LogicalTensor, Vec<Section>)>,
    /// Those that are no part of the language model, and that an export carries.
    foreign: Vec<Entry>,
    notes: Vec<String>,
    mismatch: Mismatch,
}

struct Shard {
    path: PathBuf,
    map: Mmap,
    /// Where the tensors' bytes begin.
    data_start: usize,
}

/// What training frameworks put into the names of a model that they wrap.
const WRAPPERS: [&str; 6] = [
    "module",
    "_orig_mod",
    "_forward_module",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "base_model",
];
/// The rows that are read at a time for their mean.
const ROWS_AT_ONCE: usize = 1024;

/// The tensors of all shards, by their [bare names](bare_name).
type Found = BTreeMap<String, Entry>;

#[derive(Clone)]
struct Entry {
    /// As the file has it.
    name: String,
    shard: usize,
    info: TensorInfo,
}

/// A stored tensor that was found and checked.
struct Section {
    stored: StoredTensor,
    shard: usize,
    start: usize,
    dtype: Dtype,
}

impl Weights {
    /// Maps the folder's files and checks their headers against `config`.
    pub fn open(folder: &Path, config: &ModelConfig) -> Result<Self> {
        let (mut weights, mut found) = Self::map(shard_paths(folder)?, config, MODEL_MISMATCH)?;
        let adapter = folder.join(ADAPTER_CONFIG_FILE);
        if adapter.exists() {
            weights.notes.push(format!(
                "warning: the adapter that {} describes is not applied to the weights beside it, \
                 unless lora.from names that folder too",
                adapter.display()
            ));
        }
        if config.architecture.tied {
            weights.drop_tied_head(folder, config, &mut found)?;
        }
        for tensor in config.tensors() {
            let parts = weights.take(folder, config, tensor, &mut found)?;
            let (stored, rows) = (parts[0].stored.rows, tensor.shape[0]);
            if tensor.place().module == TensorName::EMBEDDING && stored < rows {
                weights.notes.push(format!(
                    "The vocabulary grows from {stored} to {rows} tokens. Each new row starts as \
                     the mean of the others."
                ));
            }
            weights.tensors.insert(tensor.name.clone(), (tensor.clone(), parts));
        }
        weights.foreign = take_foreign(config, &mut found);
        // A config without a tower has no place for them in transformers either.
        weights.foreign.retain(|_| config.has_tower());
        weights.unless_left_over(folder, config, &found)
    }

    /// Maps PEFT's `file`, which must hold the factors of `config`'s adapters and nothing else.
    pub(crate) fn of_adapters(file: &Path, config: &ModelConfig) -> Result<Self> {
        let (mut weights, mut found) = Self::map(vec![file.to_owned()], config, ADAPTER_MISMATCH)?;
        let is_factor = |name: &str| name.contains(".lora_A.") || name.contains(".lora_B.");
        if let Some(Entry { name, .. }) = found.values().find(|it| !is_factor(&it.name)) {
            let cause = format!("it holds {name}, which is no lora_A or lora_B. {MERGING}");
            return Err(Error::reading(file, cause));
        }
        // PEFT's short names also match in a vision tower, where text alone leaves `B` at zero.
        for Entry { name, shard, info } in take_foreign(config, &mut found) {
            if name.contains(".lora_B.")
                && weights.shards[shard].bytes(&info).iter().any(|&it| it != 0)
            {
                let cause =
                    format!("{name} adapts the vision tower, which is not supported. {MERGING}");
                return Err(Error::reading(file, cause));
            }
        }
        if let Some(Entry { name, .. }) = found.values().find(|it| it.name.contains(".experts.0."))
        {
            let cause = format!("{name} {ONE_EXPERT}. {MERGING}");
            return Err(Error::reading(file, cause));
        }
        for tensor in config.adapters() {
            let parts = weights.take(file, config, tensor, &mut found)?;
            weights.tensors.insert(tensor.name.clone(), (tensor.clone(), parts));
        }
        weights.unless_left_over(file, config, &found)
    }

    fn map(paths: Vec<PathBuf>, config: &ModelConfig, mismatch: Mismatch) -> Result<(Self, Found)> {
        let (mut shards, mut found) = (Vec::new(), Found::new());
        for path in paths {
            let (shard, tensors) = Shard::open(path)?;
            for (name, info) in tensors {
                let entry = Entry { name: name.clone(), shard: shards.len(), info };
                if found.insert(bare_name(config, &name), entry).is_some() {
                    return Err(Error::reading(&shard.path, format!("{name} is stored twice")));
                }
            }
            shards.push(shard);
        }
        Ok((
            Self {
                shards,
                tensors: HashMap::new(),
                foreign: Vec::new(),
                notes: Vec::new(),
                mismatch,
            },
            found,
        ))
    }

    fn unless_left_over(self, path: &Path, config: &ModelConfig, found: &Found) -> Result<Self> {
        match found.iter().find(|(name, _)| !is_unused(config, name)) {
            None => Ok(self),
            Some((_, Entry { name, .. })) => {
                Err(self.mismatch.at(path, format!("the model has no place for {name}")))
            }
        }
    }

    /// What the user should know about these weights, one line each.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// A safetensors file of the tensors that are no part of the language model, as they are, if
    /// there are any.
    pub fn carried(&self) -> Result<Option<Vec<u8>>> {
        let view = |Entry { name, shard, info }: &Entry| {
            let bytes = self.shards[*shard].bytes(info);
            TensorView::new(info.dtype, info.shape.clone(), bytes).map(|view| (name.clone(), view))
        };
        let write = || {
            let views = self.foreign.iter().map(view).collect::<Result<Vec<_>, _>>()?;
            safetensors::serialize(views, Some([("format".into(), "pt".into())].into()))
        };
        (!self.foreign.is_empty()).then(write).transpose().map_err(Error::failure)
    }

    /// Rows of the logical tensor `name`, as `[rows.len(), columns]`; of a vector, its elements.
    pub fn read(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        let entry = self.tensors.get(name).filter(|(tensor, _)| rows.end <= tensor.shape[0]);
        let (tensor, parts) = entry
            .ok_or_else(|| Error::failure(format!("the model has no rows {rows:?} of {name}")))?;
        let mut values = Vec::with_capacity(rows.len() * tensor.columns());
        let mut first = 0;
        for part in parts {
            let own = |row: usize| row.saturating_sub(first).min(part.stored.rows);
            self.read_part(part, own(rows.start)..own(rows.end), tensor.columns(), &mut values);
            first += part.stored.rows;
        }
        // Only a vocabulary that has grown has rows past the stored ones.
        if let added @ 1.. = rows.end.saturating_sub(first.max(rows.start)) {
            values.extend(self.mean_row(&parts[0], tensor.columns()).repeat(added));
        }
        Ok(values)
    }

    /// A token with this row gets the mean of the others' logits, so it leaves the model's
    /// predictions nearly as they were.
    fn mean_row(&self, part: &Section, columns: usize) -> Vec<f32> {
        let (rows, mut sums, mut values) = (part.stored.rows, vec![0.0; columns], Vec::new());
        for first in (0..rows).step_by(ROWS_AT_ONCE) {
            values.clear();
            self.read_part(part, first..rows.min(first + ROWS_AT_ONCE), columns, &mut values);
            for row in values.chunks(columns) {
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
            }
        }
        sums.into_iter().map(|sum| (sum / rows as f64) as f32).collect()
    }

    fn read_part(&self, part: &Section, rows: Range<usize>, columns: usize, out: &mut Vec<f32>) {
        if rows.is_empty() {
            return;
        }
        let width = part.dtype.bitsize() / 8;
        let bytes = |first: usize, count: usize| {
            &self.shards[part.shard].map[part.start + first * width..][..count * width]
        };
        if let Some(width) = part.stored.transposed {
            // Whole rows of the matrix that was transposed. One of those may be several of ours.
            let (wanted, height) =
                (rows.start * columns..rows.end * columns, part.stored.rows * columns / width);
            let (first, count) =
                (wanted.start / width, wanted.end.div_ceil(width) - wanted.start / width);
            let mut stored = Vec::with_capacity(count * width);
            for column in 0..width {
                decode(part.dtype, bytes(column * height + first, count), &mut stored);
            }
            out.extend(&transpose(&stored, count)[wanted.start - first * width..][..wanted.len()]);
        } else {
            decode(part.dtype, bytes(rows.start * columns, rows.len() * columns), out);
        }
    }

    /// Removes the parts of `tensor` from `found`, and checks them.
    fn take(
        &self,
        folder: &Path,
        config: &ModelConfig,
        tensor: &LogicalTensor,
        found: &mut Found,
    ) -> Result<Vec<Section>> {
        let may_grow = matches!(tensor.place().module, TensorName::EMBEDDING | TensorName::HEAD)
            && config.overridden.iter().any(|key| key == "vocab_size");
        let is_there = |it: &StoredTensor| found.contains_key(&bare_name(config, &it.name));
        let mut parts = config.stored(tensor)?;
        // In files that hold no expert apart, it is the stack that is there or is missing.
        let has_none_apart = || {
            let is_apart = |name: &String| name.contains(".experts.0.");
            is_apart(&parts[0].name) && !parts.iter().any(is_there) && !found.keys().any(is_apart)
        };
        let stacked = config.family.stored_stacked(tensor);
        if let Some(stacked) = stacked.filter(|it| is_there(it) || has_none_apart()) {
            parts = vec![stacked];
        }
        let part = |mut stored: StoredTensor| {
            let Some(Entry { name, shard, info }) = found.remove(&bare_name(config, &stored.name))
            else {
                let other = found.values().map(|it| &it.name).find(|it| it.ends_with(&stored.name));
                let other = other.or(found.values().map(|it| &it.name).next());
                let example = other.map(|name| format!(", and the files have names like {name}"));
                let fault = format!("{} is missing{}", stored.name, example.unwrap_or_default());
                return Err(self.mismatch.at(folder, fault));
            };
            let Shard { path, data_start, .. } = &self.shards[shard];
            if let (true, &[rows, columns]) = (may_grow, &info.shape[..])
                && (1..stored.rows).contains(&rows)
                && columns == tensor.columns()
            {
                (stored.rows, stored.shape) = (rows, info.shape.clone());
            }
            if info.shape != stored.shape {
                let (is, wanted) = (&info.shape, &stored.shape);
                return Err(self
                    .mismatch
                    .at(path, format!("{name} is {is:?}, and should be {wanted:?}")));
            }
            if !FLOAT_TYPES.contains(&info.dtype) {
                let cause =
                    format!("{name} holds {}; only float weights can be trained", info.dtype);
                return Err(Error::reading(path, cause));
            }
            Ok(Section {
                stored,
                shard,
                start: data_start + info.data_offsets.0,
                dtype: info.dtype,
            })
        };
        parts.into_iter().map(part).collect()
    }

    /// A tied matrix may be stored as the embedding, as the head or as both. Two that differ would
    /// make the model silently another one.
    fn drop_tied_head(&self, folder: &Path, config: &ModelConfig, found: &mut Found) -> Result<()> {
        let is_table = |tensor: &&LogicalTensor| tensor.place().module == TensorName::EMBEDDING;
        let Some(table) = config.tensors().iter().find(is_table) else { return Ok(()) };
        let twin = LogicalTensor { name: format!("{}.weight", TensorName::HEAD), ..table.clone() };
        let name = |tensor| config.family.stored(tensor).map(|it| bare_name(config, &it[0].name));
        let (embedding, head) = (name(table)?, name(&twin)?);
        if found.contains_key(&embedding) && found.contains_key(&head) {
            let first = self.take(folder, config, table, &mut found.clone())?;
            let second = self.take(folder, config, &twin, found)?;
            let row = |parts: &[Section], row: usize| {
                let mut values = Vec::new();
                self.read_part(&parts[0], row..row + 1, table.columns(), &mut values);
                values
            };
            let rows = first[0].stored.rows;
            if rows != second[0].stored.rows
                || (0..rows).any(|index| row(&first, index) != row(&second, index))
            {
                let cause = format!(
                    "the config ties the head to the embedding, but {head} differs from \
                     {embedding}; set tie_word_embeddings to false"
                );
                return Err(Error::reading(folder, cause));
            }
        } else if let Some(entry) = found.remove(&head) {
            found.insert(embedding, entry);
        }
        Ok(())
    }
}

impl WeightSource for Weights {
    fn read(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        Weights::read(self, name, rows)
    }
}

impl Shard {
    fn bytes(&self, tensor: &TensorInfo) -> &[u8] {
        &self.map[self.data_start..][tensor.data_offsets.0..tensor.data_offsets.1]
    }

    fn open(path: PathBuf) -> Result<(Self, Vec<(String, TensorInfo)>)> {
        let file = File::open(&path).map_err(|error| Error::reading(&path, error))?;
        // SAFETY: the map is only read, as bytes. Paceline replaces model files by renaming, never
        // in place; as with any mapped input, another program must not rewrite it during a run.
        let map = unsafe { Mmap::map(&file) }.map_err(|error| Error::reading(&path, error))?;
        let (header_bytes, header) = SafeTensors::read_metadata(&map)
            .map_err(|error| Error::reading(&path, explain_header(&map, &error)))?;
        let tensors =
            header.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect();
        Ok((Self { path, map, data_start: size_of::<u64>() + header_bytes }, tensors))
    }
}

pub(crate) const NO_PICKLES: &str = "Paceline never loads a pickle, since one can run code. Load the model \
                          with transformers and call save_pretrained, which writes safetensors";

fn explain_header(bytes: &[u8], error: &SafeTensorError) -> String {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    let has_header = bytes.get(size_of::<u64>()) == Some(&b'{');
    if bytes.starts_with(b"version https://git-lfs") {
        "this is a Git LFS pointer and not the weights; run `git lfs pull`".to_owned()
    } else if !has_header && (bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\x80")) {
        format!("this is a PyTorch pickle. {NO_PICKLES}")
    } else if matches!(error, HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer) {
        format!(
            "its {} bytes are not what its header announces, so it is cut off or damaged; \
             download or copy it again",
            bytes.len()
        )
    } else {
        format!("not a valid safetensors file ({error}); download or copy it again")
    }
}

pub(crate) const ONE_EXPERT: &str = "is one expert's, and Paceline reads the adapters of all experts \
                                     together, as PEFT's target_parameters makes them";
/// The way out for an adapter that does more than Paceline's.
pub(crate) const MERGING: &str = "To use this adapter, load it with PEFT, save what \
                                  merge_and_unload() returns, and name that folder as the model";

/// How to word that some files' tensors are not those of the config.
pub(crate) struct Mismatch {
    verdict: &'static str,
    advice: &'static str,
}

const MODEL_MISMATCH: Mismatch = Mismatch {
    verdict: "the weights do not fit the config",
    advice: "Check that config.json belongs to these weights. [model.config] can take layers away \
             and raise vocab_size, and any other change of shape makes a new model",
};

pub(crate) const ADAPTER_MISMATCH: Mismatch = Mismatch {
    verdict: "the adapter is for another model",
    advice: "Use the model that it was trained on: see base_model_name_or_path in its \
             adapter_config.json",
};

impl Mismatch {
    pub fn at(&self, path: &Path, fault: String) -> Error {
        Error::reading(path, format!("{}: {fault}. {}", self.verdict, self.advice))
    }
}

/// A name without what wrappers have added, and without the family's prefix.
fn bare_name(config: &ModelConfig, name: &str) -> String {
    let prefixes = ["model", "language_model", config.family.names.prefix.trim_end_matches('.')];
    let parts = name.split('.').filter(|part| !WRAPPERS.contains(part));
    parts.skip_while(|part| prefixes.contains(part)).collect::<Vec<_>>().join(".")
}

/// Takes out the tensors that are no part of the language model.
fn take_foreign(config: &ModelConfig, found: &mut Found) -> Vec<Entry> {
    let is_foreign =
        |(name, _): &(String, _)| config.family.foreign.iter().any(|it| name.starts_with(it));
    let (foreign, own): (Found, Found) = std::mem::take(found).into_iter().partition(is_foreign);
    *found = own;
    foreign.into_values().collect()
}

/// Buffers, and the layers that a run file cut off on purpose.
fn is_unused(config: &ModelConfig, name: &str) -> bool {
    let names = config.family.names;
    let layer = name.strip_prefix(names.blocks).and_then(|rest| rest.split('.').nth(1));
    let cut_off = layer.and_then(|layer| layer.parse::<usize>().ok())
        >= Some(config.architecture.layers.len());
    let sets_layers = config.overridden.iter().any(|key| key == config.family.layers_key);
    names.buffers.iter().any(|ending| name.ends_with(ending)) || sets_layers && cut_off
}

fn shard_paths(folder: &Path) -> Result<Vec<PathBuf>> {
    if folder.join(WEIGHTS_FILE).exists() {
        return Ok(vec![folder.join(WEIGHTS_FILE)]);
    }
    if folder.join(INDEX_FILE).exists() {
        let names = shard_names(&folder.join(INDEX_FILE))?;
        return Ok(names.iter().map(|name| folder.join(name)).collect());
    }
    refuse_lone_adapter(folder)?;
    let entries = fs::read_dir(folder).map_err(|error| Error::reading(folder, error))?;
    let pickle = entries.flatten().map(|entry| entry.path()).find(|path| {
        let known = |ending: &str| ["bin", "pt", "pth", "ckpt"].contains(&ending);
        path.extension().and_then(|ending| ending.to_str()).is_some_and(known)
    });
    let advice = match pickle {
        Some(path) => format!("{} may be a pickle. {NO_PICKLES}", path.display()),
        None => {
            "Put the weights there, or set model.fresh = true to start from new ones".to_owned()
        }
    };
    Err(Error::reading(folder, format!("it has neither {WEIGHTS_FILE} nor {INDEX_FILE}. {advice}")))
}

/// The files that an index lists, each once. None leads out of the index's folder.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let json = read_object(index)?;
    let weight_map = json.get("weight_map").and_then(|map| map.as_object());
    let weight_map = weight_map.ok_or_else(|| Error::reading(index, "it has no weight_map"))?;
    let stays_inside = |name: &&str| {
        let step_down = |step| matches!(step, Component::Normal(_) | Component::CurDir);
        !name.is_empty() && !name.contains('\\') && Path::new(name).components().all(step_down)
    };
    let checked = |(tensor, shard): (&String, &serde_json::Value)| {
        let cause = || format!("the shard {shard} of {tensor} is not inside the model's folder");
        let name = shard.as_str().filter(stays_inside);
        name.map(str::to_owned).ok_or_else(|| Error::reading(index, cause()))
    };
    weight_map.iter().map(checked).collect()
}

const FLOAT_TYPES: [Dtype; 6] =
    [Dtype::F64, Dtype::F32, Dtype::BF16, Dtype::F16, Dtype::F8_E5M2, Dtype::F8_E4M3];

/// Appends the values in `bytes`, which need not be aligned. `dtype` is one of [`FLOAT_TYPES`].
fn decode(dtype: Dtype, bytes: &[u8], out: &mut Vec<f32>) {
    if !decode_floats(dtype, bytes, out) {
        let format = if dtype == Dtype::F8_E5M2 { E5M2 } else { E4M3 };
        out.extend(bytes.iter().map(|&byte| format.decode(byte)));
    }
}
