//! Files that are checksummed as they are written.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::manifest::Seal;
use crate::{Error, Result};

pub(super) struct SealedFile {
    path: PathBuf,
    file: File,
    bytes: u64,
    hasher: crc32fast::Hasher,
}

impl SealedFile {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create(path).map_err(|cause| Error::writing(path, cause))?;
        Ok(Self { path: path.to_owned(), file, bytes: 0, hasher: crc32fast::Hasher::new() })
    }

    /// Writes and syncs a file that holds `bytes`, and makes its folder if need be.
    pub fn holding(path: &Path, bytes: &[u8]) -> Result<Seal> {
        if let Some(folder) = path.parent().filter(|folder| !folder.is_dir()) {
            fs::create_dir_all(folder).map_err(|cause| Error::writing(folder, cause))?;
        }
        let mut file = Self::create(path)?;
        file.append(bytes)?;
        file.finish()
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes += bytes.len() as u64;
        self.hasher.update(bytes);
        self.file.write_all(bytes).map_err(|cause| Error::writing(&self.path, cause))
    }

    /// Returns once the disk has all of it.
    pub fn finish(self) -> Result<Seal> {
        self.file.sync_all().map_err(|cause| Error::writing(&self.path, cause))?;
        Ok(Seal { bytes: self.bytes, crc32: self.hasher.finalize() })
    }
}
