//! Where a token file's documents end, by its index. The index may be gigabytes, so it is searched
//! where it lies.

use std::ops::Range;

use paceline_files::Result;

use super::in_place::InPlace;
use super::megatron;

/// The index of a token file.
pub(super) enum Borders {
    Megatron(InPlace, megatron::Index),
    /// The end of each document in tokens, as a `u64`.
    Datatrove(InPlace),
}

impl Borders {
    pub fn documents(&self) -> u64 {
        match self {
            Self::Megatron(_, index) => index.documents(),
            Self::Datatrove(file) => file.bytes() / size_of::<u64>() as u64,
        }
    }

    /// The token that follows the last one of `document`.
    pub fn end_of(&self, document: u64) -> Result<u64> {
        match self {
            Self::Megatron(file, index) => index.end_of(document, file),
            Self::Datatrove(file) => file.number(document * size_of::<u64>() as u64),
        }
    }

    /// Those of `tokens` that begin a document after another one.
    pub fn within(&self, tokens: Range<u64>) -> Result<Vec<u64>> {
        let (mut first, mut past) = (0, self.documents());
        while first < past {
            let middle = first.midpoint(past);
            match self.end_of(middle)? < tokens.start {
                true => first = middle + 1,
                false => past = middle,
            }
        }
        let ends = (first..self.documents()).map(|document| self.end_of(document));
        ends.take_while(|end| end.as_ref().map_or(true, |end| tokens.contains(end))).collect()
    }
}
