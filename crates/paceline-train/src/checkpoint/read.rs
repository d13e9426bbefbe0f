//! One checkpoint on disk: checking it, and reading any rectangle of any tensor.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use rayon::prelude::*;
use safetensors::tensor::Metadata;

use super::Identity;
use super::manifest::{self, Fault, Manifest, Seal, Skips};
use super::piece::{Kind, Rectangle};
use super::store::is_part;
use crate::data::Tokenizer;
use crate::hf::ModelConfig;
use crate::model::{LogicalTensor, WeightSource};
use crate::{Error, Result, thread_pool};

/// A vision tower's tensors, which a run only carries. With frozen weights, the base model has them.
pub(crate) const CARRIED_FILE: &str = "carried.safetensors";

/// How much of a file one thread checks at a time.
const CHUNK_BYTES: u64 = 4 << 20;
/// The limit of the safetensors format.
const MOST_HEADER_BYTES: u64 = 100_000_000;

/// The pauses between attempts to open a checkpoint while the disk fails.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];

/// An open checkpoint. It can be read to the end even if a running run prunes it meanwhile.
pub struct Checkpoint {
    folder: PathBuf,
    pub(super) manifest: Manifest,
    /// The manifest's.
    pub(super) checksum: u64,
    config: ModelConfig,
    files: Vec<Stored>,
    /// By [`Kind::of`].
    tensors: HashMap<String, Tensor>,
}

/// A file that the manifest lists.
struct Stored {
    name: String,
    path: PathBuf,
    file: File,
    seal: Seal,
}

struct Tensor {
    whole: Rectangle,
    pieces: Vec<Piece>,
}

struct Piece {
    rectangle: Rectangle,
    /// Among the checkpoint's files.
    file: usize,
    offset: u64,
}

impl Checkpoint {
    /// Opens the checkpoint in `folder`, and verifies all of it.
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self::open_as_one_of(folder, 0, 1)?)
    }

    /// Opens it, and verifies the files that fall to `rank` of `ranks`.
    pub(super) fn open_as_one_of(folder: &Path, rank: usize, ranks: usize) -> Result<Self, Fault> {
        thread_pool::start().map_err(|error| Fault::Unreadable(error.to_string()))?;
        for pause in PAUSES {
            match Self::attempt(folder, rank, ranks) {
                Err(Fault::Unreadable(_)) => thread::sleep(pause),
                outcome => return outcome,
            }
        }
        Self::attempt(folder, rank, ranks)
    }

    fn attempt(folder: &Path, rank: usize, ranks: usize) -> Result<Self, Fault> {
        allow_many_files();
        let (manifest, checksum) = Manifest::read(folder)?;
        let config = manifest.run.model_config();
        let config = config.map_err(|cause| Fault::damaged(&folder.join(manifest::FILE), cause))?;
        let files = manifest.files.iter().map(|(name, &seal)| Stored::open(folder, name, seal));
        let files = files.collect::<Result<Vec<_>, _>>()?;
        files.iter().skip(rank).step_by(ranks).try_for_each(Stored::verify)?;
        let (folder, tensors) = (folder.to_owned(), HashMap::new());
        let mut checkpoint = Self { folder, manifest, checksum, config, files, tensors };
        checkpoint.find_pieces()?;
        Ok(checkpoint)
    }

    fn find_pieces(&mut self) -> Result<(), Fault> {
        let mut tensors = HashMap::new();
        for LogicalTensor { name, shape, .. } in self.config.trained() {
            let empty = || Tensor { whole: Rectangle::whole(shape), pieces: Vec::new() };
            tensors.extend(self.kinds().map(|kind| (kind.of(name), empty())));
        }
        self.tensors = tensors;
        for (index, stored) in self.files.iter().enumerate().filter(|(_, it)| is_part(&it.name)) {
            let (start, header) = stored.header().map_err(|cause| stored.unread(&cause))?;
            for (name, info) in header.tensors() {
                let stray = || stored.damaged(format!("{name} is no part of the model"));
                let (tensor, rectangle) = Rectangle::parse(&name, &info.shape).ok_or_else(stray)?;
                let tensor = self.tensors.get_mut(tensor).ok_or_else(stray)?;
                if rectangle.within(&tensor.whole) != rectangle {
                    return Err(stray());
                }
                let offset = start.saturating_add(info.data_offsets.0 as u64);
                tensor.pieces.push(Piece { rectangle, file: index, offset });
            }
        }
        let stored = |it: &Tensor| it.pieces.iter().map(|it| it.rectangle.area()).sum::<usize>();
        match self.tensors.iter().find(|(_, tensor)| stored(tensor) != tensor.whole.area()) {
            Some((name, _)) => Err(Fault::damaged(&self.folder, format!("{name} is incomplete"))),
            None => Ok(()),
        }
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The step that it was saved after.
    pub fn step(&self) -> u64 {
        self.manifest.step
    }

    /// The steps that were skipped at its end.
    pub(crate) fn skips(&self) -> Skips {
        self.manifest.skips
    }

    /// Its model, with what the run trains of it.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The run that saved it.
    pub(crate) fn identity(&self) -> &Identity {
        &self.manifest.run
    }

    /// What it holds of each trained parameter: the weights, and then the optimizer's state.
    pub fn kinds(&self) -> impl Iterator<Item = Kind<'_>> {
        [Kind::Weights].into_iter().chain(self.manifest.state.list().into_iter().map(Kind::State))
    }

    /// All of the logical tensor `name`.
    pub fn whole(&self, kind: Kind, name: &str) -> Result<Vec<f32>> {
        self.rectangles(kind, name, std::slice::from_ref(&self.tensor(kind, name)?.whole))
    }

    /// The values of some rectangles of the logical tensor `name`, one after the other.
    pub(super) fn rectangles(&self, kind: Kind, name: &str, all: &[Rectangle]) -> Result<Vec<f32>> {
        let pieces = &self.tensor(kind, name)?.pieces;
        let mut values = vec![0.0; all.iter().map(Rectangle::area).sum()];
        let mut start = 0;
        for wanted in all {
            for piece in pieces.iter().filter(|piece| piece.rectangle.within(wanted).area() > 0) {
                let stored = &self.files[piece.file];
                (piece.copy(&stored.file, wanted, &mut values[start..]))
                    .map_err(|cause| stored.unread(&cause))?;
            }
            start += wanted.area();
        }
        Ok(values)
    }

    fn tensor(&self, kind: Kind, name: &str) -> Result<&Tensor> {
        let name = kind.of(name);
        let absent = || Error::reading(&self.folder, format!("it holds no {name}"));
        self.tensors.get(&name).ok_or_else(absent)
    }

    /// The run's tokenizer, if it had one.
    pub(crate) fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        Tokenizer::stored(&self.folder, self.tokenizer_files()?, self.identity().rules())
    }

    /// The path from the folder and the content of each file that holds no tensors.
    pub(crate) fn tokenizer_files(&self) -> Result<Vec<(String, Vec<u8>)>> {
        self.whole_files(|name| !is_part(name) && name != CARRIED_FILE)
    }

    /// The content of its [`CARRIED_FILE`], if it has one.
    pub(crate) fn carried(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.whole_files(|name| name == CARRIED_FILE)?.pop().map(|(_, bytes)| bytes))
    }

    fn whole_files(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<(String, Vec<u8>)>> {
        let read = |Stored { name, path, file, seal }: &Stored| {
            let mut bytes = vec![0; seal.bytes as usize];
            file.read_exact_at(&mut bytes, 0).map_err(|cause| Fault::reading(path, &cause))?;
            Ok((name.clone(), bytes))
        };
        self.files.iter().filter(|it| is_wanted(&it.name)).map(read).collect()
    }
}

impl WeightSource for Checkpoint {
    fn read(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        let columns = self.tensor(Kind::Weights, name)?.whole.columns.clone();
        self.rectangles(Kind::Weights, name, &[Rectangle { rows, columns }])
    }
}

impl Piece {
    /// Copies this piece's overlap with `wanted` to its place in `values`, which hold `wanted`.
    fn copy(&self, file: &File, wanted: &Rectangle, values: &mut [f32]) -> io::Result<()> {
        let (own, common) = (&self.rectangle, self.rectangle.within(wanted));
        let first = own.index(common.rows.start, own.columns.start);
        let offset = self.offset.saturating_add((first * size_of::<f32>()) as u64);
        let place = |row| wanted.index(row, common.columns.start);
        if own.columns == wanted.columns {
            let values = &mut values[place(common.rows.start)..][..common.area()];
            return file.read_exact_at(bytemuck::cast_slice_mut(values), offset);
        }
        let mut rows = vec![0.0; common.rows.len() * own.columns.len()];
        file.read_exact_at(bytemuck::cast_slice_mut(&mut rows), offset)?;
        let (skipped, width) = (common.columns.start - own.columns.start, common.columns.len());
        for (row, stored) in common.rows.clone().zip(rows.chunks(own.columns.len())) {
            values[place(row)..][..width].copy_from_slice(&stored[skipped..][..width]);
        }
        Ok(())
    }
}

impl Stored {
    fn open(folder: &Path, name: &str, seal: Seal) -> Result<Self, Fault> {
        let path = folder.join(name);
        if !manifest::stays_inside(name) {
            let cause = format!("it lists {name:?}, which is not a file of its folder");
            return Err(Fault::damaged(&folder.join(manifest::FILE), cause));
        }
        let opened = File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (bytes, file) = opened.map_err(|cause| Fault::reading(&path, &cause))?;
        if bytes != seal.bytes {
            let cause = format!("it has {bytes} bytes, and was saved with {}", seal.bytes);
            return Err(Fault::damaged(&path, cause));
        }
        Ok(Self { name: name.to_owned(), path, file, seal })
    }

    fn damaged(&self, cause: impl std::fmt::Display) -> Fault {
        Fault::damaged(&self.path, cause)
    }

    fn unread(&self, cause: &io::Error) -> Fault {
        Fault::reading(&self.path, cause)
    }

    fn verify(&self) -> Result<(), Fault> {
        let hash = |bytes: &mut Vec<u8>, chunk: u64| {
            let start = chunk * CHUNK_BYTES;
            bytes.resize(CHUNK_BYTES.min(self.seal.bytes - start) as usize, 0);
            let mut hasher = crc32fast::Hasher::new();
            self.file.read_exact_at(bytes, start).map(|()| hasher.update(bytes)).map(|()| hasher)
        };
        let chunks = (0..self.seal.bytes.div_ceil(CHUNK_BYTES)).into_par_iter();
        let hashes = chunks.map_init(Vec::new, hash).collect::<io::Result<Vec<_>>>();
        let mut all = crc32fast::Hasher::new();
        hashes.map_err(|cause| self.unread(&cause))?.iter().for_each(|hash| all.combine(hash));
        match all.finalize() == self.seal.crc32 {
            true => Ok(()),
            false => Err(self.damaged("its checksum does not match")),
        }
    }

    /// Where the tensors' bytes start, and the list of them.
    fn header(&self) -> io::Result<(u64, Metadata)> {
        let mut word = [0; size_of::<u64>()];
        self.file.read_exact_at(&mut word, 0)?;
        let (start, len) = (word.len() as u64, u64::from_le_bytes(word));
        if len > self.seal.bytes.min(MOST_HEADER_BYTES) {
            let cause = format!("it announces a header of {len} bytes");
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        let mut text = vec![0; len as usize];
        self.file.read_exact_at(&mut text, start)?;
        Ok((start + len, serde_json::from_slice(&text)?))
    }
}

/// A checkpoint has a file for each rank that wrote it, and the usual soft limit is 1,024.
fn allow_many_files() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls only use the struct. If either fails, the limit stays as it was.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
        }
    }
}
