//! Samples of documents: windows of one length over a stream, or over a part of it.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use paceline_files::Result;
use twox_hash::XxHash64;

use super::batch::{Batch, NO_TARGET, SampleId};
use super::selection::{self, Selection, Split, share_of};
use super::stream::Stream;

/// How the windows are cut.
#[derive(Clone, Copy)]
pub(super) struct Cut {
    pub sequence_length: usize,
    /// Whether positions restart with each document.
    pub masks_documents: bool,
    pub end_of_document: Option<u32>,
}

/// What is known of the documents that the windows lie in.
#[derive(Clone, Copy)]
pub(super) enum Documents {
    Whole(u64),
    /// Some token file has no index.
    Unknown,
    /// The windows begin or end within one.
    Cut,
}

pub(super) struct Windows {
    stream: Arc<Stream>,
    tokens: Selection,
    pub documents: Documents,
    cut: Cut,
}

impl Windows {
    pub fn new(stream: Stream, cut: Cut) -> Self {
        let documents = stream.documents().map_or(Documents::Unknown, Documents::Whole);
        Self { tokens: (0..stream.tokens()).into(), stream: Arc::new(stream), documents, cut }
    }

    /// Holds out `share` of the documents. If there are too few for that, as in one long text, or
    /// no index gives them, it holds out the last `share` of the tokens.
    pub fn split(&self, share: f64) -> Result<Split<Self>> {
        let count = self.stream.documents().unwrap_or(0);
        let held = share_of(count, share);
        if held == 0 || held == count {
            let border = self.tokens() - share_of(self.tokens(), share);
            let part = |tokens: Range<u64>| self.part(tokens.into(), Documents::Cut);
            return Ok(Split { training: part(0..border), held_out: part(border..self.tokens()) });
        }
        let part = |documents: Selection| -> Result<Self> {
            let borders = documents.ranges().flat_map(|range| [range.start, range.end]);
            let starts = self.stream.starts_of(borders)?;
            let tokens = starts.as_chunks().0.iter().map(|&[start, end]| start..end).collect();
            Ok(self.part(tokens, Documents::Whole(documents.count())))
        };
        let Split { training, held_out } = selection::split(count, held);
        Ok(Split { training: part(training)?, held_out: part(held_out)? })
    }

    fn part(&self, tokens: Selection, documents: Documents) -> Self {
        Self { stream: Arc::clone(&self.stream), tokens, documents, cut: self.cut }
    }

    pub fn tokens(&self) -> u64 {
        self.tokens.count()
    }

    pub fn samples(&self) -> u64 {
        self.tokens().saturating_sub(1) / self.cut.sequence_length as u64
    }

    pub fn has_text(&self) -> bool {
        self.stream.has_text()
    }

    pub fn has_masks(&self) -> bool {
        self.stream.has_masks()
    }

    pub fn digest(&self) -> Result<u64> {
        let whole = self.stream.digest()?;
        if self.tokens() == self.stream.tokens() {
            return Ok(whole);
        }
        let mut digest = XxHash64::with_seed(whole);
        self.tokens.hash(&mut digest);
        Ok(digest.finish())
    }

    /// How many of a sample's targets count. Only loss masks are read for that.
    pub fn targets(&self, sample: SampleId) -> Result<u64> {
        Ok(match self.mask(sample)? {
            Some(mask) => mask.into_iter().filter(|&counts| counts).count() as u64,
            None => self.cut.sequence_length as u64,
        })
    }

    /// Adds a sample to `batch`.
    pub fn append(&self, sample: SampleId, batch: &mut Batch) -> Result<()> {
        let Cut { sequence_length: length, masks_documents, end_of_document } = self.cut;
        let (mut ids, mut positions) = (Vec::new(), Vec::new());
        // Spans meet only where a document starts.
        for span in self.spans(self.window(sample)) {
            let part = self.stream.read(span.clone())?;
            if masks_documents {
                positions.extend(self.stream.positions(span.start, &part, end_of_document)?);
            }
            ids.extend(part);
        }
        batch.inputs.extend(&ids[..length]);
        let targets = ids[1..].iter();
        match self.mask(sample)? {
            Some(mask) => (batch.targets)
                .extend(targets.zip(mask).map(|(&id, counts)| if counts { id } else { NO_TARGET })),
            None => batch.targets.extend(targets),
        }
        match &mut batch.positions {
            Some(all) if masks_documents => all.extend(&positions[..length]),
            Some(all) => all.extend(0..length as i32),
            None => {}
        }
        Ok(())
    }

    /// The places of a sample's inputs, and of the token after them.
    fn window(&self, sample: SampleId) -> Range<u64> {
        let length = self.cut.sequence_length as u64;
        let start = sample.index * length + sample.shift;
        start..start + length + 1
    }

    /// The stream's tokens at `places`. A shifted epoch's last sample goes on at the start.
    fn spans(&self, places: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let count = self.tokens();
        let parts =
            [places.start.min(count)..places.end.min(count), 0..places.end.saturating_sub(count)];
        parts.into_iter().filter(|part| !part.is_empty()).flat_map(|part| self.tokens.spans(part))
    }

    /// Whether each of a sample's targets counts, if some file has a loss mask.
    fn mask(&self, sample: SampleId) -> Result<Option<Vec<bool>>> {
        if !self.has_masks() {
            return Ok(None);
        }
        let Range { start, end } = self.window(sample);
        let spans = self.spans(start + 1..end).map(|span| self.stream.mask(span));
        Ok(Some(spans.collect::<Result<Vec<_>>>()?.concat()))
    }
}
