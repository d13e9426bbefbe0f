//! One checkpoint on disk: checking it, and reading any rectangle of any tensor.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use paceline::Group;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Identity;
use super::base::SavedSource;
use super::manifest::{self, Fault, Manifest, Skips};
use super::piece::{Kind, Rectangle};
use super::store::is_part;
use super::stored::{Entry, Span, Stored, patiently};
use crate::data::Tokenizer;
use crate::hf::ModelConfig;
use crate::model::{LogicalTensor, WeightSource};
use crate::ranks::from_all;
use crate::{Error, Result, thread_pool};

/// A vision tower's tensors, which a run only carries. With frozen weights, the base model has them.
pub(crate) const CARRIED_FILE: &str = "carried.safetensors";

/// Who opens a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reader {
    /// Anyone beside a run that may be going. All files are opened and verified at once, so the
    /// checkpoint can be read to the end even if that run prunes it.
    Outsider,
    /// The run that holds the folder's lock. A rank opens only the files that it reads, and the
    /// tensors are [verified](Checkpoint::verify) once they are loaded.
    Owner,
}

/// What all ranks have found, or the first fault that any has. The outer error is that of the ranks' links.
pub(super) type Agreed<T> = Result<Result<T, Fault>>;

fn agreed<T: Serialize + DeserializeOwned>(world: &Group, own: Result<T, Fault>) -> Agreed<Vec<T>> {
    Ok(from_all(world, &own)?.into_iter().collect())
}

/// An open checkpoint.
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
        Ok(Self::open_together(folder, &Group::single(), Reader::Outsider)??)
    }

    /// Opens it on all ranks of `world`, which share out the headers and the checking.
    pub(super) fn open_together(folder: &Path, world: &Group, reader: Reader) -> Agreed<Self> {
        thread_pool::start()?;
        allow_many_files();
        let listed = Self::listed(folder);
        let own = listed.as_ref().map_err(Fault::clone).and_then(|it| it.look(world, reader));
        let found = agreed(world, own)?.and_then(|headers| {
            let mut checkpoint = listed?;
            checkpoint.find_pieces(headers.concat()).map(|()| checkpoint)
        });
        match found {
            Ok(it) if reader == Reader::Outsider => Ok(it.verify(world)?.map(|()| it)),
            found => Ok(found),
        }
    }

    /// As its manifest has it, without the places of its tensors.
    fn listed(folder: &Path) -> Result<Self, Fault> {
        let (manifest, checksum) = patiently(|| Manifest::read(folder))?;
        let config = manifest.run.model_config();
        let config = config.map_err(|cause| Fault::damaged(&folder.join(manifest::FILE), cause))?;
        let files = manifest.files.iter().map(|(name, &seal)| Stored::new(folder, name, seal));
        let files = files.collect::<Result<Vec<_>, _>>()?;
        let (folder, tensors) = (folder.to_owned(), HashMap::new());
        Ok(Self { folder, manifest, checksum, config, files, tensors })
    }

    /// The files of tensors that this rank answers for. On the layout that wrote them, its own.
    fn own_parts(&self, world: &Group) -> impl Iterator<Item = (usize, &Stored)> {
        let parts = self.files.iter().enumerate().filter(|(_, it)| is_part(&it.name));
        parts.skip(world.rank()).step_by(world.size())
    }

    /// The headers of this rank's files. The first rank also verifies those that hold no tensors.
    fn look(&self, world: &Group, reader: Reader) -> Result<Vec<(usize, Vec<Entry>)>, Fault> {
        for file in &self.files {
            if reader == Reader::Outsider {
                file.open()?;
            }
            if world.rank() == 0 && !is_part(&file.name) {
                file.verify(Vec::new())?;
            }
        }
        self.own_parts(world).map(|(index, file)| Ok((index, file.entries()?))).collect()
    }

    /// Checks the files of tensors, and reads only what no rank has read so far. All ranks call it.
    pub(super) fn verify(&self, world: &Group) -> Agreed<()> {
        let own = self.files.iter().map(Stored::take_spans).enumerate();
        let own: Vec<_> = own.filter(|(_, spans)| !spans.is_empty()).collect();
        let mut known = HashMap::<usize, Vec<Span>>::new();
        for (index, spans) in from_all(world, &own)?.into_iter().flatten() {
            known.entry(index).or_default().extend(spans);
        }
        let verify =
            |(index, file): (usize, &Stored)| file.verify(known.remove(&index).unwrap_or_default());
        Ok(agreed(world, self.own_parts(world).try_for_each(verify))?.map(drop))
    }

    fn find_pieces(&mut self, headers: Vec<(usize, Vec<Entry>)>) -> Result<(), Fault> {
        let mut tensors = HashMap::new();
        for LogicalTensor { name, shape, .. } in self.config.trained() {
            let empty = || Tensor { whole: Rectangle::whole(shape), pieces: Vec::new() };
            tensors.extend(self.kinds().map(|kind| (kind.of(name), empty())));
        }
        self.tensors = tensors;
        for (index, entries) in headers {
            for Entry(name, shape, offset) in entries {
                let stray = || self.files[index].damaged(format!("{name} is no part of the model"));
                let (tensor, rectangle) = Rectangle::parse(&name, &shape).ok_or_else(stray)?;
                let tensor = self.tensors.get_mut(tensor).ok_or_else(stray)?;
                if rectangle.within(&tensor.whole) != rectangle {
                    return Err(stray());
                }
                tensor.pieces.push(Piece { rectangle, file: index, offset });
            }
        }
        // Of the optimizer's state, a tensor has only what its own rule keeps.
        let is_weights = |name: &str| name.starts_with(&Kind::Weights.of(""));
        self.tensors.retain(|name, tensor| is_weights(name) || !tensor.pieces.is_empty());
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

    /// What it holds of trained parameters: the weights, and then each kind of the optimizer's state.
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
                piece.copy(&self.files[piece.file], wanted, &mut values[start..])?;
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
        let read = |file: &Stored| Ok((file.name.clone(), file.whole()?));
        self.files.iter().filter(|it| is_wanted(&it.name)).map(read).collect()
    }
}

impl WeightSource for Checkpoint {
    fn read(&self, name: &str, rows: Range<usize>) -> Result<Vec<f32>> {
        let columns = self.tensor(Kind::Weights, name)?.whole.columns.clone();
        self.rectangles(Kind::Weights, name, &[Rectangle { rows, columns }])
    }
}

impl SavedSource for Checkpoint {
    fn carried(&self) -> Result<Option<Vec<u8>>> {
        Self::carried(self)
    }
}

impl Piece {
    /// Copies this piece's overlap with `wanted` to its place in `values`, which hold `wanted`.
    fn copy(&self, file: &Stored, wanted: &Rectangle, values: &mut [f32]) -> Result<(), Fault> {
        let (own, common) = (&self.rectangle, self.rectangle.within(wanted));
        // Where the columns differ, whole rows are read at once, and the others' columns dropped.
        let is_contiguous = own.columns == wanted.columns || common.rows.len() == 1;
        let left = if is_contiguous { common.columns.start } else { own.columns.start };
        let first = own.index(common.rows.start, left);
        let offset = self.offset.saturating_add((first * size_of::<f32>()) as u64);
        let place = |row| wanted.index(row, common.columns.start);
        if is_contiguous {
            let values = &mut values[place(common.rows.start)..][..common.area()];
            return file.read(bytemuck::cast_slice_mut(values), offset);
        }
        let mut rows = vec![0.0; common.rows.len() * own.columns.len()];
        file.read(bytemuck::cast_slice_mut(&mut rows), offset)?;
        let (skipped, width) = (common.columns.start - own.columns.start, common.columns.len());
        for (row, stored) in common.rows.clone().zip(rows.chunks(own.columns.len())) {
            values[place(row)..][..width].copy_from_slice(&stored[skipped..][..width]);
        }
        Ok(())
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
