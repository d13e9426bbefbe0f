//! datatrove's `.ds.loss`: a byte for each token, 1 if it is a target and 0 if not.

use std::ops::Range;
use std::path::Path;

use paceline_files::{Error, Result};

use super::files::{companion, extension};
use super::in_place::InPlace;
use super::token_file::TokenFile;

/// The bytes that are read at a time in search of a target.
const SEARCHED_BYTES: u64 = 64 << 10;

pub(super) struct LossMask(InPlace);

impl LossMask {
    /// The mask beside `tokens`, if there is one.
    pub fn of(tokens: &TokenFile) -> Result<Option<Self>> {
        let path = companion(tokens.path(), ".loss").filter(|_| extension(tokens.path()) == "ds");
        path.map(|path| Self::open(&path, tokens)).transpose()
    }

    fn open(path: &Path, tokens: &TokenFile) -> Result<Self> {
        let file = InPlace::open(path)?;
        if file.bytes() == tokens.tokens() {
            return Ok(Self(file));
        }
        let cause = format!(
            "a loss mask has a byte for each token, but it has {} and {} has {} tokens; restore \
             it, or set data.loss_on = \"all\" to train on every token",
            file.bytes(),
            tokens.path().display(),
            tokens.tokens()
        );
        Err(Error::reading(path, cause))
    }

    /// Whether each of `tokens` is a target.
    pub fn read(&self, tokens: Range<u64>) -> Result<Vec<bool>> {
        let bytes = self.0.read(tokens.start, (tokens.end - tokens.start) as usize)?;
        let Some(index) = bytes.iter().position(|&byte| byte > 1) else {
            return Ok(bytes.into_iter().map(|byte| byte == 1).collect());
        };
        let (offset, byte) = (tokens.start + index as u64, bytes[index]);
        let cause = format!("byte offset {offset} holds {byte}, and a loss mask has only 0 and 1");
        Err(Error::reading(self.0.path(), cause))
    }

    pub fn has_target(&self) -> Result<bool> {
        let size = self.0.bytes();
        for start in (0..size).step_by(SEARCHED_BYTES as usize) {
            if self.read(start..size.min(start + SEARCHED_BYTES))?.contains(&true) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
