//! One file of a checkpoint. It is opened at its first use, and its checksum is put together from
//! whatever the ranks have read of it.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;
use std::{io, thread};

use crc32fast::Hasher;
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::{Deserialize, Serialize};

use super::manifest::{self, Fault, Seal};

/// How much of a file one thread checks at a time.
const CHUNK_BYTES: u64 = 4 << 20;
/// The limit of the safetensors format.
const MOST_HEADER_BYTES: u64 = 100_000_000;

/// The pauses between attempts while the disk fails.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(1)];

/// Tries again after a failure that may pass.
pub(super) fn patiently<T>(mut attempt: impl FnMut() -> Result<T, Fault>) -> Result<T, Fault> {
    for pause in PAUSES {
        match attempt() {
            Err(Fault::Unreadable(_)) => thread::sleep(pause),
            outcome => return outcome,
        }
    }
    attempt()
}

/// Some bytes that have been read: the first, their number, and their CRC-32.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Span(u64, u64, u32);

/// An entry of a safetensors header: its name, its shape, and where its values start in the file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Entry(pub String, pub Vec<usize>, pub u64);

/// A file that the manifest lists.
pub(super) struct Stored {
    pub name: String,
    path: PathBuf,
    seal: Seal,
    file: OnceLock<File>,
    /// What has been read of it, until that is taken for verifying.
    spans: Mutex<Option<Vec<Span>>>,
}

impl Stored {
    pub fn new(folder: &Path, name: &str, seal: Seal) -> Result<Self, Fault> {
        if !manifest::stays_inside(name) {
            let cause = format!("it lists {name:?}, which is not a file of its folder");
            return Err(Fault::damaged(&folder.join(manifest::FILE), cause));
        }
        let (path, spans) = (folder.join(name), Mutex::new(Some(Vec::new())));
        Ok(Self { name: name.to_owned(), path, seal, file: OnceLock::new(), spans })
    }

    pub fn open(&self) -> Result<&File, Fault> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let (bytes, file) = patiently(|| {
            let opened = File::open(&self.path).and_then(|file| Ok((file.metadata()?.len(), file)));
            opened.map_err(|cause| self.unread(&cause))
        })?;
        if bytes != self.seal.bytes {
            let saved = self.seal.bytes;
            return Err(self.damaged(format!("it has {bytes} bytes, and was saved with {saved}")));
        }
        Ok(self.file.get_or_init(|| file))
    }

    pub fn damaged(&self, cause: impl std::fmt::Display) -> Fault {
        Fault::damaged(&self.path, cause)
    }

    fn unread(&self, cause: &io::Error) -> Fault {
        Fault::reading(&self.path, cause)
    }

    fn fill(&self, bytes: &mut [u8], offset: u64) -> Result<(), Fault> {
        let file = self.open()?;
        patiently(|| file.read_exact_at(bytes, offset).map_err(|cause| self.unread(&cause)))
    }

    pub fn read(&self, bytes: &mut [u8], offset: u64) -> Result<(), Fault> {
        self.fill(bytes, offset)?;
        if let Some(spans) = &mut *self.spans.lock().unwrap_or_else(PoisonError::into_inner) {
            spans.push(Span(offset, bytes.len() as u64, crc32fast::hash(bytes)));
        }
        Ok(())
    }

    pub fn whole(&self) -> Result<Vec<u8>, Fault> {
        self.open()?;
        let mut bytes = vec![0; self.seal.bytes as usize];
        self.fill(&mut bytes, 0).map(|()| bytes)
    }

    /// What has been [read](Self::read) so far. Later reads are not noted.
    pub fn take_spans(&self) -> Vec<Span> {
        self.spans.lock().unwrap_or_else(PoisonError::into_inner).take().unwrap_or_default()
    }

    /// Compares its checksum with the manifest's. It reads only what is not among the `known` spans.
    pub fn verify(&self, mut known: Vec<Span>) -> Result<(), Fault> {
        self.open()?;
        known.sort_by_key(|&Span(start, len, _)| (start, std::cmp::Reverse(len)));
        let (mut all, mut done) = (Hasher::new(), 0);
        for Span(start, len, crc32) in known.into_iter().chain([Span(self.seal.bytes, 0, 0)]) {
            if start >= done {
                self.hashes(done..start)?.iter().for_each(|hash| all.combine(hash));
                all.combine(&Hasher::new_with_initial_len(crc32, len));
                done = start + len;
            }
        }
        match all.finalize() == self.seal.crc32 {
            true => Ok(()),
            false => Err(self.damaged("its checksum does not match")),
        }
    }

    /// One for each chunk of `range`.
    fn hashes(&self, range: Range<u64>) -> Result<Vec<Hasher>, Fault> {
        let hash = |bytes: &mut Vec<u8>, chunk: u64| {
            let (start, mut hasher) = (range.start + chunk * CHUNK_BYTES, Hasher::new());
            bytes.resize(CHUNK_BYTES.min(range.end - start) as usize, 0);
            self.fill(bytes, start)?;
            hasher.update(bytes);
            Ok(hasher)
        };
        let chunks = (range.end - range.start).div_ceil(CHUNK_BYTES);
        (0..chunks).into_par_iter().map_init(Vec::new, hash).collect()
    }

    /// The entries of a safetensors file of `f32`. All lie within the file.
    pub fn entries(&self) -> Result<Vec<Entry>, Fault> {
        let mut word = [0; size_of::<u64>()];
        self.read(&mut word, 0)?;
        let len = u64::from_le_bytes(word);
        if len > self.seal.bytes.min(MOST_HEADER_BYTES) {
            return Err(self.damaged(format!("it announces a header of {len} bytes")));
        }
        let (mut text, start) = (vec![0; len as usize], word.len() as u64 + len);
        self.read(&mut text, word.len() as u64)?;
        let header: Metadata = serde_json::from_slice(&text).map_err(|it| self.damaged(it))?;
        let entry = |(name, info): (String, &TensorInfo)| {
            let (first, end) = info.data_offsets;
            match info.dtype == Dtype::F32 && end as u64 <= self.seal.bytes - start {
                true => Ok(Entry(name, info.shape.clone(), start + first as u64)),
                false => Err(self.damaged(format!("the entry of {name} does not fit the file"))),
            }
        };
        header.tensors().into_iter().map(entry).collect()
    }
}
