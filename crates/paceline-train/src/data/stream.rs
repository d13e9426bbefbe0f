//! A source's token files, joined end to end without copying them.

use std::hash::Hasher;
use std::ops::Range;

use twox_hash::XxHash64;

use super::token_file::TokenFile;
use crate::{Error, Result};

/// The tokens at the start of each file that are checked before the first step.
const CHECKED_TOKENS: u64 = 16 << 10;
/// A stream's digest covers this many evenly spread windows: all of a small one.
const DIGEST_WINDOWS: u64 = 256;
const DIGEST_WINDOW_TOKENS: u64 = 4096;

pub(super) struct Stream {
    parts: Vec<Part>,
    tokens: u64,
    vocabulary_size: usize,
}

struct Part {
    file: TokenFile,
    /// The stream's tokens before this file.
    start: u64,
    origin: Option<Origin>,
}

/// Where a file in the cache came from.
pub(super) struct Origin {
    /// The user's files, for messages.
    pub(super) name: String,
    /// A hash of all its tokens.
    pub(super) digest: u64,
}

impl Stream {
    /// An empty stream for a model with `vocabulary_size` ids.
    pub(super) fn new(vocabulary_size: usize) -> Self {
        Self {
            parts: Vec::new(),
            tokens: 0,
            vocabulary_size: vocabulary_size.min(i32::MAX as usize),
        }
    }

    /// Appends `file`, and checks its first ids.
    pub(super) fn push(&mut self, file: TokenFile, origin: Option<Origin>) -> Result<()> {
        let start = self.tokens;
        self.tokens += file.tokens();
        self.parts.push(Part { file, start, origin });
        (self.read(start..self.tokens.min(start + CHECKED_TOKENS))).map(drop)
    }

    pub(super) fn tokens(&self) -> u64 {
        self.tokens
    }

    /// The ids of `tokens`, all inside the vocabulary.
    pub(super) fn read(&self, tokens: Range<u64>) -> Result<Vec<i32>> {
        let ids = self.stored(tokens.clone());
        let vocabulary = 0..self.vocabulary_size as i64;
        match ids.iter().position(|id| !vocabulary.contains(id)) {
            Some(index) => Err(self.outside_vocabulary(ids[index], tokens.start + index as u64)),
            None => Ok(ids.into_iter().map(|id| id as i32).collect()),
        }
    }

    /// A hash of the content, which stays the same when files are moved or touched. It samples
    /// token files, which may be terabytes, and covers all of what was tokenized here.
    pub(super) fn digest(&self) -> u64 {
        let mut digest = XxHash64::with_seed(self.tokens);
        let stride = (self.tokens.div_ceil(DIGEST_WINDOWS)).max(DIGEST_WINDOW_TOKENS);
        for start in (0..self.tokens).step_by(stride as usize) {
            let window = self.stored(start..self.tokens.min(start + DIGEST_WINDOW_TOKENS));
            digest.write(bytemuck::cast_slice(&window));
        }
        for origin in self.parts.iter().flat_map(|part| &part.origin) {
            digest.write_u64(origin.digest);
        }
        digest.finish()
    }

    fn stored(&self, mut tokens: Range<u64>) -> Vec<i64> {
        let mut ids = Vec::new();
        while !tokens.is_empty() {
            let Part { file, start, .. } = self.part_at(tokens.start);
            let end = tokens.end.min(start + file.tokens());
            file.read(tokens.start - start..end - start, &mut ids);
            tokens.start = end;
        }
        ids
    }

    /// The last part that starts at or before `token`, which passes over empty files.
    fn part_at(&self, token: u64) -> &Part {
        &self.parts[self.parts.partition_point(|part| part.start <= token) - 1]
    }

    fn outside_vocabulary(&self, id: i64, token: u64) -> Error {
        let part = self.part_at(token);
        let offset = token - part.start;
        let place = match &part.origin {
            Some(origin) => format!("{}, tokenized: token offset {offset}", origin.name),
            None => format!(
                "{}: token offset {offset} (byte offset {})",
                part.file.path().display(),
                part.file.byte_offset(offset)
            ),
        };
        Error::input(format!(
            "{place} holds id {id}, outside the model's vocabulary of {}. Check that the data \
             comes from this model's tokenizer and, for a bare file, data.token_bytes",
            self.vocabulary_size
        ))
    }
}
