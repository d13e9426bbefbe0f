//! Files of the cache that hold rows of numbers, and the one that sums them up.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use paceline_files::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cache::unwritable;
use crate::in_place::InPlace;

const SUMMARY: &str = "summary.json";

/// Rows of `BYTES` each, read in place.
pub(super) struct Table<const BYTES: usize>(InPlace);

impl<const BYTES: usize> Table<BYTES> {
    /// Opens a file that must have `rows` rows.
    pub fn open(path: &Path, rows: u64) -> Result<Self> {
        let table = Self(InPlace::open(path)?);
        if table.rows() == rows { Ok(table) } else { Err(table.damaged()) }
    }

    fn rows(&self) -> u64 {
        self.0.bytes() / BYTES as u64
    }

    pub fn read(&self, rows: Range<u64>) -> Result<Vec<[u8; BYTES]>> {
        if rows.start > rows.end || rows.end > self.rows() {
            return Err(self.damaged());
        }
        let count = (rows.end - rows.start) as usize;
        Ok(self.0.read(rows.start * BYTES as u64, count * BYTES)?.as_chunks().0.to_vec())
    }

    /// The little-endian `u64`s of one row.
    pub fn numbers<const COUNT: usize>(&self, row: u64) -> Result<[u64; COUNT]> {
        let bytes = self.read(row..row.saturating_add(1))?.concat();
        Ok(std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index])))
    }

    pub fn damaged(&self) -> Error {
        let path = self.0.path();
        let folder = path.parent().unwrap_or(path).display();
        Error::failure(format!("the token cache is damaged; remove {folder}"))
    }
}

/// Writes a [`Table`].
pub(super) struct Writer {
    file: BufWriter<File>,
    path: PathBuf,
}

impl Writer {
    pub fn create(path: PathBuf) -> Result<Self> {
        let file = File::create(&path).map_err(|cause| unwritable(&path, cause))?;
        Ok(Self { file: BufWriter::with_capacity(1 << 20, file), path })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|cause| unwritable(&self.path, cause))
    }

    pub fn numbers<const COUNT: usize>(&mut self, row: [u64; COUNT]) -> Result<()> {
        self.write(row.map(u64::to_le_bytes).as_flattened())
    }

    pub fn finish(mut self) -> Result<()> {
        (self.file.flush())
            .and_then(|()| self.file.get_ref().sync_all())
            .map_err(|cause| unwritable(&self.path, cause))
    }
}

pub(super) fn write_summary(folder: &Path, summary: &impl Serialize) -> Result<()> {
    let (path, text) = (folder.join(SUMMARY), serde_json::to_vec(summary).map_err(Error::failure)?);
    fs::write(&path, text).map_err(|cause| unwritable(&path, cause))
}

pub(super) fn read_summary<T: DeserializeOwned>(folder: &Path) -> Result<T> {
    let path = folder.join(SUMMARY);
    let text = fs::read(&path).map_err(|cause| Error::reading(&path, cause))?;
    serde_json::from_slice(&text).map_err(|cause| Error::reading(&path, cause))
}
