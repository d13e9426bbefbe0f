//! A source's examples as the cache holds them: tokenized, and no longer than a sequence.

use std::hash::Hasher;
use std::path::Path;

use paceline_files::{Error, Result};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::fit::Item;
use super::table::{Table, Writer, read_summary, write_summary};
use crate::cache::{self, Key};
use crate::examples::{Reader, Row};
use crate::tokenize::Input;
use crate::{Holds, Progress, Settings, TooLong};

/// Each token as a `u32`, with [`TARGET`] set if it is one.
const TOKENS: &str = "tokens";
const TARGET: u32 = 1 << 31;
/// For each example or pair: its first token, its two lengths and its targets.
const INDEX: &str = "index";
/// After an example that is too long, this many more are read, to advise on a length.
const READ_ON: u64 = 10_000;

pub(crate) struct Store {
    tokens: Table<4>,
    index: Table<32>,
    pub holds: Holds,
    pub counts: Counts,
    pub(super) sequence_length: usize,
    /// What the cache was asked for.
    pub(super) request: u64,
}

/// What became of the rows. A pair counts as one example.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    rows: u64,
    /// Those that are kept.
    pub examples: u64,
    too_long: u64,
    /// The tokens of the longest, before any was cut.
    longest: usize,
    tokens: u64,
    pub largest_id: u32,
    /// A hash of the tokens, their targets and their borders.
    pub digest: u64,
    /// Whether some row went through the chat template.
    pub has_chats: bool,
    /// What the reader had to say, which holds for as long as the examples are used.
    pub warnings: Vec<String>,
}

/// A token of an example.
#[derive(Clone, Copy)]
pub(super) struct Marked {
    pub id: i32,
    pub is_target: bool,
}

impl Store {
    /// The examples of `inputs`, from the cache or else read now.
    pub fn open(
        cache_dir: &Path,
        inputs: &[Input],
        holds: Holds,
        reader: &Reader,
        settings: &Settings,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let Settings { sequence_length, too_long, .. } = *settings;
        let conversion = ("examples", reader.digest(), sequence_length, too_long);
        let key = Key::of_files(inputs, conversion)?;
        let load = |folder: &Path| -> Result<Self> {
            let counts: Counts = read_summary(folder)?;
            let tokens = Table::open(&folder.join(TOKENS), counts.tokens)?;
            let index = Table::open(&folder.join(INDEX), counts.examples)?;
            Ok(Self { tokens, index, holds, counts, sequence_length, request: key.request })
        };
        cache::entry(cache_dir, key, progress, load, |folder, progress| {
            let mut filler = Filler::create(folder, holds, settings)?;
            let mut warnings = Vec::new();
            let mut watch = |event: Progress| match event {
                Progress::Note(line) => warnings.push(line.to_owned()),
                _ => progress(event),
            };
            let read = reader.read(inputs, &mut watch, &mut |row| filler.take(row));
            filler.refusal().map_or(read, Err)?;
            key.check_files(inputs, conversion)?;
            filler.finish(folder, warnings)
        })
    }

    /// What became of the examples that were too long, if any were.
    pub fn losses(&self, choice: TooLong) -> Option<String> {
        let Counts { rows, examples, too_long, longest, .. } = self.counts;
        let fate = match (choice, rows - examples) {
            (TooLong::Truncate, 0) => "truncated".to_owned(),
            (TooLong::Truncate, emptied) => format!(
                "{} truncated, and {emptied} skipped since no target would be left",
                too_long - emptied
            ),
            _ => "skipped".to_owned(),
        };
        let (noun, length) = (self.holds.noun(), self.sequence_length);
        (too_long > 0).then(|| {
            format!(
                "{too_long} of {rows} {noun}s are longer than {length} tokens: {fate}. The longest \
                 has {longest}"
            )
        })
    }

    pub(super) fn item(&self, number: u64) -> Result<Item> {
        self.locate(number).map(|(_, item)| item)
    }

    /// The tokens of an example and nothing, or of a pair's two.
    pub(super) fn read(&self, number: u64) -> Result<[Vec<Marked>; 2]> {
        let (start, Item { tokens: [first, second], .. }) = self.locate(number)?;
        let stored = self.tokens.read(start..start.saturating_add(first + second))?;
        let marked = |token| Marked { id: (token & !TARGET) as i32, is_target: token >= TARGET };
        let mut tokens: Vec<_> = stored.into_iter().map(u32::from_le_bytes).map(marked).collect();
        if tokens.iter().any(|token| token.id as u32 > self.counts.largest_id) {
            return Err(self.tokens.damaged());
        }
        let rejected = tokens.split_off(first as usize);
        Ok([tokens, rejected])
    }

    fn locate(&self, number: u64) -> Result<(u64, Item)> {
        let [start, first, second, targets] = self.index.numbers(number)?;
        match first.max(second) <= self.sequence_length as u64 {
            true => Ok((start, Item { number, tokens: [first, second], targets })),
            false => Err(self.index.damaged()),
        }
    }
}

/// Writes a store, row by row.
struct Filler<'a> {
    tokens: Writer,
    index: Writer,
    holds: Holds,
    settings: &'a Settings,
    counts: Counts,
    digest: XxHash64,
    /// The first example that may not be as long as it is, and the rows up to it.
    refused: Option<(Error, u64)>,
}

impl<'a> Filler<'a> {
    fn create(folder: &Path, holds: Holds, settings: &'a Settings) -> Result<Self> {
        let (tokens, index) =
            (Writer::create(folder.join(TOKENS))?, Writer::create(folder.join(INDEX))?);
        let (counts, digest) = Default::default();
        Ok(Self { tokens, index, holds, settings, counts, digest, refused: None })
    }

    fn take(&mut self, row: Row) -> Result<()> {
        let Settings { sequence_length: most, too_long, .. } = *self.settings;
        if row.examples.len() != self.holds.sequences_per_sample() {
            let cause = "preference pairs and other examples cannot be trained on together, since \
                         DPO has a loss of its own; give each kind a file and a run";
            return Err(row.error(cause));
        }
        let length = row.examples.iter().map(|example| example.tokens.len()).max().unwrap_or(0);
        self.counts.rows += 1;
        self.counts.longest = self.counts.longest.max(length);
        self.counts.too_long += u64::from(length > most);
        if length > most && too_long == TooLong::Error && self.refused.is_none() {
            let cause =
                format!("the example has {length} tokens, and data.sequence_length is {most}");
            self.refused = Some((row.error(cause), self.counts.rows));
        }
        if let Some((error, rows)) = &self.refused {
            return if self.counts.rows < rows + READ_ON { Ok(()) } else { Err(error.clone()) };
        }
        let keeps_targets = (row.examples.iter())
            .all(|example| example.is_target.iter().take(most).skip(1).any(|&is_target| is_target));
        match length <= most || too_long == TooLong::Truncate && keeps_targets {
            true => self.write(&row),
            false => Ok(()),
        }
    }

    /// Writes the tokens of `row` that fit in a sequence.
    fn write(&mut self, row: &Row) -> Result<()> {
        let (mut bytes, mut lengths, mut targets) = (Vec::new(), [0, 0], 0);
        for (example, length) in row.examples.iter().zip(&mut lengths) {
            let tokens = example.tokens.iter().zip(&example.is_target);
            for (&id, &is_target) in tokens.take(self.settings.sequence_length) {
                bytes.extend((if is_target { id | TARGET } else { id }).to_le_bytes());
                self.counts.largest_id = self.counts.largest_id.max(id);
                // Nothing predicts the first token.
                targets += u64::from(is_target && *length > 0);
                *length += 1;
            }
        }
        lengths.iter().for_each(|&length| self.digest.write_u64(length));
        self.digest.write(&bytes);
        self.tokens.write(&bytes)?;
        self.index.numbers([self.counts.tokens, lengths[0], lengths[1], targets])?;
        self.counts.tokens += lengths[0] + lengths[1];
        self.counts.examples += 1;
        self.counts.has_chats |= row.is_chat;
        Ok(())
    }

    fn refusal(&self) -> Option<Error> {
        let Counts { rows, too_long, longest, .. } = self.counts;
        let (error, _) = self.refused.as_ref()?;
        Some(error.clone().followed_by(format!(
            "Too long: {too_long} of the {rows} rows that were read, with up to {longest} tokens. \
             Raise data.sequence_length, or set data.too_long to \"truncate\" or \"skip\""
        )))
    }

    fn finish(self, folder: &Path, warnings: Vec<String>) -> Result<()> {
        self.tokens.finish()?;
        self.index.finish()?;
        write_summary(folder, &Counts { digest: self.digest.finish(), warnings, ..self.counts })
    }
}
