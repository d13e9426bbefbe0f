//! A source's token files, joined end to end without copying them.

use std::hash::Hasher;
use std::ops::Range;

use paceline_files::{Error, Result};
use twox_hash::XxHash64;

use super::Rules;
use super::loss_mask::LossMask;
use super::token_file::TokenFile;

/// The tokens at the start of each file that are checked before the first step.
const CHECKED_TOKENS: u64 = 16 << 10;
/// A stream's digest covers this many evenly spread windows: all of a small one.
const DIGEST_WINDOWS: u64 = 256;
const DIGEST_WINDOW_TOKENS: u64 = 4096;

pub(super) struct Stream {
    segments: Vec<Segment>,
    tokens: u64,
    has_masks: bool,
    vocabulary_size: usize,
    rules: Rules,
}

/// One file of the stream.
struct Segment {
    file: TokenFile,
    /// The stream's tokens before this file.
    start: u64,
    /// A hash of all its tokens, if they were made from documents.
    digest: Option<u64>,
    /// Without one, every token is a target.
    mask: Option<LossMask>,
}

impl Stream {
    /// An empty stream for a model with `vocabulary_size` ids.
    pub(super) fn new(vocabulary_size: usize, rules: Rules) -> Self {
        let vocabulary_size = vocabulary_size.min(i32::MAX as usize);
        Self { segments: Vec::new(), tokens: 0, has_masks: false, vocabulary_size, rules }
    }

    /// Appends a token file of the user's, and checks its first ids.
    pub(super) fn push(&mut self, file: TokenFile, mask: Option<LossMask>) -> Result<()> {
        let start = self.tokens;
        self.append(file, None, mask);
        let ids = self.read(start..self.tokens.min(start + CHECKED_TOKENS))?;
        let last = self.segments.last().filter(|_| self.rules != Rules::First);
        last.map_or(Ok(()), |segment| segment.file.check_width(&ids, self.vocabulary_size))
    }

    /// Appends a file from the cache, with the hash of all its tokens.
    pub(super) fn push_tokenized(&mut self, file: TokenFile, digest: u64) {
        self.append(file, Some(digest), None);
    }

    fn append(&mut self, file: TokenFile, digest: Option<u64>, mask: Option<LossMask>) {
        let start = self.tokens;
        self.tokens += file.tokens();
        self.has_masks |= mask.is_some();
        self.segments.push(Segment { file, start, digest, mask });
    }

    pub(super) fn has_text(&self) -> bool {
        self.segments.iter().any(|segment| segment.digest.is_some())
    }

    /// The documents of all its files, unless some file has no index.
    pub(super) fn documents(&self) -> Option<u64> {
        let filled = self.segments.iter().filter(|segment| segment.file.tokens() > 0);
        filled.map(|segment| Some(segment.file.borders()?.documents())).sum()
    }

    /// The first token of each of `documents`, which ascend. Past the last one, the stream ends.
    pub(super) fn starts_of(&self, documents: impl Iterator<Item = u64>) -> Result<Vec<u64>> {
        let filled = self.segments.iter().filter(|segment| segment.file.tokens() > 0);
        let (mut documents, mut starts, mut before) = (documents.peekable(), Vec::new(), 0);
        for (segment, borders) in filled.filter_map(|it| Some((it, it.file.borders()?))) {
            let past = before + borders.documents();
            while let Some(document) = documents.next_if(|&document| document < past) {
                let earlier = (document - before).checked_sub(1);
                let offset = earlier.map_or(Ok(0), |earlier| borders.end_of(earlier))?;
                let start = segment.start.saturating_add(offset);
                if offset > segment.file.tokens() || starts.last() > Some(&start) {
                    let cause = "its index is damaged: the documents are not in order";
                    return Err(Error::reading(segment.file.path(), cause));
                }
                starts.push(start);
            }
            before = past;
        }
        starts.extend(documents.map(|_| self.tokens));
        Ok(starts)
    }

    /// Whether some file has a loss mask.
    pub(super) fn has_masks(&self) -> bool {
        self.has_masks
    }

    /// Whether the masks leave any token to train on.
    pub(super) fn has_target(&self) -> Result<bool> {
        for Segment { file, mask, .. } in &self.segments {
            if mask.as_ref().map_or(Ok(file.tokens() > 0), LossMask::has_target)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether each of `tokens` is a target.
    pub(super) fn mask(&self, tokens: Range<u64>) -> Result<Vec<bool>> {
        let mut all = Vec::new();
        for (segment, tokens) in self.spans(tokens) {
            match &segment.mask {
                Some(mask) => all.extend(mask.read(tokens)?),
                None => all.extend(tokens.map(|_| true)),
            }
        }
        Ok(all)
    }

    /// The position in its document of each of `ids`, which are the stream's from `first` on, with
    /// the first of them at 0. A file's index gives the borders. In a file without one, a document
    /// ends with the token `end`.
    pub(super) fn positions(&self, first: u64, ids: &[i32], end: Option<u32>) -> Result<Vec<i32>> {
        let mut begins = vec![false; ids.len() + 1];
        for (Segment { file, start, .. }, tokens) in self.spans(first..first + ids.len() as u64) {
            let place = |token: u64| (start + token - first) as usize;
            match file.borders().filter(|_| self.rules != Rules::First) {
                Some(borders) => {
                    let inner = borders.within(tokens.start..tokens.end + 1)?.into_iter();
                    let own_start = (tokens.start == 0).then_some(0);
                    inner.chain(own_start).for_each(|token| begins[place(token)] = true);
                }
                None => tokens.map(place).for_each(|place| {
                    begins[place + 1] |= end == Some(ids[place] as u32);
                }),
            }
        }
        let count = |next: &mut i32, &begins: &bool| {
            let position = if begins { 0 } else { *next };
            *next = position + 1;
            Some(position)
        };
        Ok(begins[..ids.len()].iter().scan(0, count).collect())
    }

    /// Whether the token `end` stands inside a document, near the stream's start.
    pub(super) fn has_inner(&self, end: u32) -> Result<bool> {
        let ids = self.read(0..self.tokens.min(CHECKED_TOKENS))?;
        let positions = self.positions(0, &ids, Some(end))?;
        Ok(ids
            .iter()
            .zip(positions.iter().skip(1))
            .any(|(&id, &next)| id as u32 == end && next > 1))
    }

    pub(super) fn tokens(&self) -> u64 {
        self.tokens
    }

    /// The ids of `tokens`, all inside the vocabulary.
    pub(super) fn read(&self, tokens: Range<u64>) -> Result<Vec<i32>> {
        let ids = self.stored(tokens.clone())?;
        let vocabulary = 0..self.vocabulary_size as i64;
        match ids.iter().position(|id| !vocabulary.contains(id)) {
            Some(index) => Err(self.outside_vocabulary(ids[index], tokens.start + index as u64)),
            None => Ok(ids.into_iter().map(|id| id as i32).collect()),
        }
    }

    /// A hash of the content, which stays the same when files are moved or touched. It samples
    /// token files, which may be terabytes, and covers all of what was tokenized here.
    pub(super) fn digest(&self) -> Result<u64> {
        let mut digest = XxHash64::with_seed(self.tokens);
        let stride = (self.tokens.div_ceil(DIGEST_WINDOWS)).max(DIGEST_WINDOW_TOKENS);
        for start in (0..self.tokens).step_by(stride as usize) {
            let window = start..self.tokens.min(start + DIGEST_WINDOW_TOKENS);
            digest.write(bytemuck::cast_slice(&self.stored(window.clone())?));
            if self.has_masks {
                digest.write(bytemuck::cast_slice(&self.mask(window)?));
            }
        }
        self.segments
            .iter()
            .flat_map(|segment| segment.digest)
            .for_each(|segment| digest.write_u64(segment));
        Ok(digest.finish())
    }

    fn stored(&self, tokens: Range<u64>) -> Result<Vec<i64>> {
        let mut ids = Vec::new();
        self.spans(tokens).try_for_each(|(segment, tokens)| segment.file.read(tokens, &mut ids))?;
        Ok(ids)
    }

    /// The segments that hold `tokens`, each with those that it holds, counted from its own start.
    fn spans(&self, mut tokens: Range<u64>) -> impl Iterator<Item = (&Segment, Range<u64>)> {
        std::iter::from_fn(move || {
            let segment = (!tokens.is_empty()).then(|| self.segment_at(tokens.start))?;
            let end = tokens.end.min(segment.start + segment.file.tokens());
            let first = std::mem::replace(&mut tokens.start, end);
            Some((segment, first - segment.start..end - segment.start))
        })
    }

    /// The last segment that starts at or before `token`, which passes over empty files.
    fn segment_at(&self, token: u64) -> &Segment {
        &self.segments[self.segments.partition_point(|segment| segment.start <= token) - 1]
    }

    fn outside_vocabulary(&self, id: i64, token: u64) -> Error {
        let Segment { file, start, .. } = self.segment_at(token);
        let (offset, size) = (token - start, self.vocabulary_size);
        let cause = format!(
            "token offset {offset} (byte offset {}) holds id {id}, outside the model's vocabulary \
             of {size}. Check that the data comes from this model's tokenizer and, for a bare \
             file, data.token_bytes",
            file.byte_offset(offset)
        );
        Error::reading(file.path(), cause)
    }
}
