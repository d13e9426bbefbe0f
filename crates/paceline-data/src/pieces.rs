//! Cuts a document of any length into pieces whose ids, joined, are those of the whole.
//!
//! A cut falls at the end of a word, and only where the tokenizer confirms that the text after it
//! leaves the ids before it alone. Many tokenizers treat the start of a text specially, so the next
//! piece is encoded behind some of the text before the cut, whose ids are then dropped.

use std::io;
use std::ops::Range;

use paceline_files::{Error, Result};

use super::Tokenizer;
use super::words::Encoder;

/// About the length of a piece. The library needs some hundred bytes for each byte that it encodes.
pub(super) const PIECE_BYTES: usize = 32 << 10;
/// The text on either side of a cut that is looked at: many times the longest usual token.
const CONTEXT_BYTES: usize = 256;
/// The longest text with no place to cut.
const MAX_UNBROKEN_BYTES: usize = 8 << 20;
/// The places of each kind that are put to the tokenizer before more text is awaited.
const ATTEMPTS: usize = 16;

/// Where to try a cut, by the characters on either side: before white space, or else, for scripts
/// that have none, before punctuation.
const WORD_ENDS: [fn(char, char) -> bool; 2] = [
    |before, after| !before.is_whitespace() && after.is_whitespace(),
    |before, after| before.is_alphanumeric() && !after.is_alphanumeric(),
];

/// Part of a document, or all of it.
#[derive(Default)]
pub(super) struct Piece {
    /// The end of the piece before, and then this one.
    pub(super) text: String,
    /// The ids of that end alone.
    context_ids: Vec<u32>,
}

impl Piece {
    pub(super) fn encode(&self, encoder: &mut Encoder) -> Result<Vec<u32>> {
        let mut ids = encoder.encode(&self.text)?;
        if !ids.starts_with(&self.context_ids) {
            return Err(Error::input(
                "this tokenizer's ids depend on text far away, so a long document cannot be \
                 encoded in pieces; split it into rows of a few thousand characters",
            ));
        }
        ids.drain(..self.context_ids.len());
        Ok(ids)
    }
}

pub(super) struct Cutter<'a> {
    tokenizer: &'a Tokenizer,
    piece_bytes: usize,
    pending: Piece,
    /// No cut was found in `pending` before this offset.
    searched: usize,
    /// The document's bytes before `pending`.
    offset: u64,
}

impl<'a> Cutter<'a> {
    /// Cuts pieces of about `piece_bytes`, which is [`PIECE_BYTES`] but in tests.
    pub(super) fn new(tokenizer: &'a Tokenizer, piece_bytes: usize) -> Self {
        Self {
            tokenizer,
            piece_bytes: piece_bytes.max(4 * CONTEXT_BYTES),
            pending: Piece::default(),
            searched: 0,
            offset: 0,
        }
    }

    /// Takes up to about a piece more of the document, and gives a piece if one is ready.
    pub(super) fn push(&mut self, more: &str) -> io::Result<Option<Piece>> {
        self.pending.text.push_str(more);
        let text = &self.pending.text;
        if text.len() < self.searched + self.piece_bytes {
            return Ok(None);
        }
        if self.tokenizer.library().is_none() {
            return Ok(Some(std::mem::take(&mut self.pending)));
        }
        let end = boundary_before(text, text.len() - CONTEXT_BYTES);
        let start = boundary_before(text, self.searched.max(2 * CONTEXT_BYTES));
        if let Some((cut, rest)) = self.find_cut(start..end).map_err(io::Error::other)? {
            self.offset += (text.len() - rest.text.len()) as u64;
            self.searched = 0;
            self.pending.text.truncate(cut);
            return Ok(Some(std::mem::replace(&mut self.pending, rest)));
        }
        self.searched = end;
        if end > MAX_UNBROKEN_BYTES {
            let (limit, offset) = (MAX_UNBROKEN_BYTES >> 20, self.offset);
            return Err(io::Error::other(format!(
                "no word ends within the limit of {limit} MiB after byte offset {offset} of a \
                 document; break the text into lines, or use the tokenizer \"bytes\""
            )));
        }
        Ok(None)
    }

    /// The document's last piece. The cutter is then ready for the next document.
    pub(super) fn finish(&mut self) -> Piece {
        std::mem::replace(self, Self::new(self.tokenizer, self.piece_bytes)).pending
    }

    /// A late cut in `range` that the tokenizer allows, and what is left pending after it.
    fn find_cut(&self, range: Range<usize>) -> Result<Option<(usize, Piece)>> {
        let text = &self.pending.text;
        let of_kind = |kind| places(&text[range.clone()], kind).take(ATTEMPTS);
        for place in WORD_ENDS.into_iter().flat_map(of_kind) {
            let cut = range.start + place;
            let start = boundary_before(text, cut - CONTEXT_BYTES);
            let end = boundary_before(text, cut + CONTEXT_BYTES);
            let context_ids = self.tokenizer.encode(&text[start..cut])?;
            let across = self.tokenizer.encode(&text[start..end])?;
            if across.starts_with(&context_ids) {
                let text = text[start..].to_owned();
                return Ok(Some((cut, Piece { text, context_ids })));
            }
        }
        Ok(None)
    }
}

/// The offsets between two characters that `wanted` accepts, from the last to the first.
fn places(text: &str, wanted: fn(char, char) -> bool) -> impl Iterator<Item = usize> {
    let neighbours = text.chars().rev().skip(1).zip(text.char_indices().rev());
    neighbours.filter_map(move |(before, (at, after))| wanted(before, after).then_some(at))
}

/// The last offset up to `limit` at which `text` can be split.
pub(super) fn boundary_before(text: &str, limit: usize) -> usize {
    (0..=limit.min(text.len())).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0)
}
