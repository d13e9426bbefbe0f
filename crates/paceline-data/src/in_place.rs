//! A file that a run reads where it lies, a few bytes at a time, for as long as the run lasts.
//!
//! A memory map would end the process with SIGBUS if the file were cut off or its disk failed, and
//! a process may have only about 65,000 maps.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use paceline_files::{Error, Result};

/// This many files stay open, well below the usual limit of 1,024. Others are opened for each read.
const MOST_OPEN: usize = 400;

static OPEN: AtomicUsize = AtomicUsize::new(0);

pub(super) struct InPlace {
    path: PathBuf,
    bytes: u64,
    file: Option<File>,
}

impl InPlace {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |cause| Error::reading(path, cause);
        // Opening a pipe would wait for its writer.
        if !path.metadata().map_err(failed)?.is_file() {
            return Err(Error::reading(path, "token files are read in place, and this is no file"));
        }
        let file = File::open(path).map_err(failed)?;
        let bytes = file.metadata().map_err(failed)?.len();
        let take_one = |open| (open < MOST_OPEN).then_some(open + 1);
        let stays_open = OPEN.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_one).is_ok();
        Ok(Self { path: path.to_owned(), bytes, file: stays_open.then_some(file) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its size when it was opened.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Its first `most` bytes, or all of a shorter file.
    pub fn start(&self, most: u64) -> Result<Vec<u8>> {
        self.read(0, most.min(self.bytes) as usize)
    }

    /// The little-endian `u64` at `offset`.
    pub fn number(&self, offset: u64) -> Result<u64> {
        let bytes = self.read(offset, size_of::<u64>())?;
        Ok(u64::from_le_bytes(bytes.try_into().unwrap_or_default()))
    }

    pub fn read(&self, offset: u64, count: usize) -> Result<Vec<u8>> {
        let read_from = |file: &File| {
            let (was, is) = (self.bytes, file.metadata()?.len());
            if is < was {
                return Err(io::Error::other(format!(
                    "cut off while it was in use: it had {was} bytes, and has {is}; restore it"
                )));
            }
            let mut bytes = vec![0; count];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        let bytes = match &self.file {
            Some(file) => read_from(file),
            None => File::open(&self.path).and_then(|file| read_from(&file)),
        };
        bytes.map_err(|cause| Error::reading(&self.path, cause))
    }
}

impl Drop for InPlace {
    fn drop(&mut self) {
        OPEN.fetch_sub(self.file.is_some().into(), Ordering::Relaxed);
    }
}
