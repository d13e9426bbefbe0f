//! Megatron's indexed format: a `.bin` of bare tokens, and an `.idx` that says what they are.
//!
//! The index has a header, then each sequence's length (i32) and byte offset (i64), then each
//! document's first sequence (i64) and the number of sequences.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use paceline_files::{Error, Result};

use super::binary::{IdType, read_bytes};
use super::files::with_suffix;
use super::in_place::InPlace;

const MAGIC: &[u8; 9] = b"MMIDIDX\0\0";
const VERSION: u64 = 1;
const HEADER_BYTES: u64 = 34;
/// Megatron stores smaller vocabularies as u16.
const NARROW_VOCABULARY: usize = 65_500;
/// A longer document is stored as several sequences.
const MAX_SEQUENCE_TOKENS: u64 = i32::MAX as u64;
const TYPE_CODES: [(u8, IdType); 6] = [
    (1, IdType::U8),
    (2, IdType::I8),
    (3, IdType::I16),
    (4, IdType::I32),
    (5, IdType::I64),
    (8, IdType::U16),
];

/// What an index's header and last sequence say. The rest may be gigabytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Index {
    pub id_type: IdType,
    /// The size of the `.bin`.
    pub bin_bytes: u64,
    sequences: u64,
    /// One more than the documents.
    boundaries: u64,
}

impl Index {
    pub fn documents(&self) -> u64 {
        self.boundaries.saturating_sub(1)
    }

    /// The token that follows the last one of `document`, read from the index's `file`.
    pub fn end_of(&self, document: u64, file: &InPlace) -> Result<u64> {
        let next = file.number(HEADER_BYTES + 12 * self.sequences + 8 * (document + 1))?;
        let offset = match next < self.sequences {
            true => file.number(HEADER_BYTES + 4 * self.sequences + 8 * next)?,
            false => self.bin_bytes,
        };
        Ok(offset / self.id_type.bytes() as u64)
    }
}

pub(super) fn read_index(mut index: impl Read + Seek) -> io::Result<Index> {
    let file_bytes = index.seek(SeekFrom::End(0))?;
    index.rewind()?;
    let (id_type, sequences, boundaries) = read_header(&mut index, file_bytes)?;
    let stated = u128::from(HEADER_BYTES) + 12 * u128::from(sequences) + 8 * u128::from(boundaries);
    // A multimodal index has one more byte for each sequence.
    if ![stated, stated + u128::from(sequences)].contains(&file_bytes.into()) {
        return Err(io::Error::other(format!(
            "cut off or damaged: its header describes {stated} bytes, and it has {file_bytes}"
        )));
    }
    let Some(last) = sequences.checked_sub(1) else {
        return Ok(Index { id_type, bin_bytes: 0, sequences, boundaries });
    };
    index.seek(SeekFrom::Start(HEADER_BYTES + 4 * last))?;
    let length = u64::from(u32::from_le_bytes(read_bytes(&mut index)?));
    index.seek(SeekFrom::Start(HEADER_BYTES + 4 * sequences + 8 * last))?;
    let offset = u64::from_le_bytes(read_bytes(&mut index)?);
    let bin_bytes = offset.saturating_add(length * id_type.bytes() as u64);
    Ok(Index { id_type, bin_bytes, sequences, boundaries })
}

/// The type of the tokens, and the lengths of the index's arrays.
fn read_header(index: &mut impl Read, file_bytes: u64) -> io::Result<(IdType, u64, u64)> {
    let refuse = |cause: String| Err(io::Error::other(cause));
    let magic: [u8; 9] = read_bytes(index).unwrap_or_default();
    if magic.starts_with(b"TNTIDX") {
        return refuse("an index in the old TNTIDX format; tokenize the text again".into());
    } else if file_bytes < HEADER_BYTES {
        return refuse(format!("cut off at byte offset {file_bytes}, inside the header"));
    } else if &magic != MAGIC {
        return refuse("not a Megatron index: MMIDIDX is missing at byte offset 0".into());
    }
    let version = u64::from_le_bytes(read_bytes(index)?);
    if version != VERSION {
        return refuse(format!("index version {version}; only {VERSION} is known"));
    }
    let [code] = read_bytes(index)?;
    let Some(&(_, id_type)) = TYPE_CODES.iter().find(|(known, _)| *known == code) else {
        let name = match code {
            6 => "float64",
            7 => "float32",
            _ => "unknown",
        };
        return refuse(format!(
            "type code {code} at byte offset 17 is {name}, and token ids must be integers"
        ));
    };
    let sequences = u64::from_le_bytes(read_bytes(index)?);
    Ok((id_type, sequences, u64::from_le_bytes(read_bytes(index)?)))
}

/// What was written.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Summary {
    /// Text files and rows.
    pub documents: u64,
    /// Tokens, with those that start and end documents.
    pub tokens: u64,
    /// The width of each token.
    pub token_bytes: usize,
    /// A hash of all the tokens.
    pub(super) digest: u64,
    pub(super) largest_id: u32,
}

/// Writes a pair under hidden names, and gives it its real ones in [`finish`](Self::finish).
pub(super) struct Writer {
    tokens: Partial,
    index: Partial,
    /// Each document's length as a u64, kept on disk since there may be billions.
    lengths: BufWriter<File>,
    id_type: IdType,
    summary: Summary,
    document_start: u64,
    sequences: u64,
    encoded: Vec<u8>,
}

impl Writer {
    /// Starts a pair whose ids are all below `vocabulary_size`.
    pub(super) fn create(prefix: &Path, vocabulary_size: usize) -> Result<Self> {
        let id_type = match vocabulary_size {
            ..NARROW_VOCABULARY => IdType::U16,
            _ => IdType::I32,
        };
        let tokens = Partial::create(with_suffix(prefix, ".bin"))?;
        let index = Partial::create(with_suffix(prefix, ".idx"))?;
        let lengths = tempfile::tempfile_in(folder_of(&index.target))
            .map_err(|cause| Error::writing(&index.target, cause))?;
        Ok(Self {
            tokens,
            index,
            lengths: BufWriter::new(lengths),
            id_type,
            summary: Summary { token_bytes: id_type.bytes(), ..Summary::default() },
            document_start: 0,
            sequences: 0,
            encoded: Vec::new(),
        })
    }

    pub(super) fn write(&mut self, ids: &[u32], ends_document: bool) -> Result<()> {
        self.encoded.clear();
        match self.id_type {
            IdType::U16 => {
                (self.encoded).extend(ids.iter().flat_map(|&id| (id as u16).to_le_bytes()))
            }
            _ => (self.encoded).extend(ids.iter().flat_map(|id| id.to_le_bytes())),
        }
        (self.tokens.file.write_all(&self.encoded))
            .map_err(|cause| Error::writing(&self.tokens.target, cause))?;
        self.summary.tokens += ids.len() as u64;
        self.summary.largest_id = ids.iter().copied().fold(self.summary.largest_id, u32::max);
        if ends_document {
            let length = self.summary.tokens - self.document_start;
            (self.lengths.write_all(&length.to_le_bytes()))
                .map_err(|cause| Error::writing(&self.index.target, cause))?;
            self.document_start = self.summary.tokens;
            self.summary.documents += 1;
            self.sequences += sequence_lengths(length).count() as u64;
        }
        Ok(())
    }

    pub(super) fn summary(&self) -> Summary {
        self.summary
    }

    pub(super) fn finish(mut self) -> Result<()> {
        (self.write_index()).map_err(|cause| Error::writing(&self.index.target, cause))?;
        self.tokens.sync()?;
        self.index.sync()?;
        // At no moment may an old index describe the new tokens.
        match fs::remove_file(&self.index.target) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(Error::writing(&self.index.target, cause))
            }
            _ => self.tokens.publish().and_then(|()| self.index.publish()),
        }
    }

    fn write_index(&mut self) -> io::Result<()> {
        let (index, documents) = (&mut self.index.file, self.summary.documents);
        let code = TYPE_CODES.iter().find(|(_, known)| *known == self.id_type);
        index.write_all(MAGIC)?;
        index.write_all(&VERSION.to_le_bytes())?;
        index.write_all(code.map(|(code, _)| *code).as_slice())?;
        index.write_all(&self.sequences.to_le_bytes())?;
        index.write_all(&(documents + 1).to_le_bytes())?;

        self.lengths.flush()?;
        let mut lengths = BufReader::new(self.lengths.get_ref());
        let mut for_each_document = |visit: &mut dyn FnMut(u64) -> io::Result<()>| {
            lengths.rewind()?;
            (0..documents).try_for_each(|_| visit(u64::from_le_bytes(read_bytes(&mut lengths)?)))
        };
        for_each_document(&mut |tokens| {
            sequence_lengths(tokens).try_for_each(|it| index.write_all(&(it as u32).to_le_bytes()))
        })?;
        let mut offset = 0u64;
        for_each_document(&mut |tokens| {
            sequence_lengths(tokens).try_for_each(|length| {
                let start = offset;
                offset += length * self.id_type.bytes() as u64;
                index.write_all(&start.to_le_bytes())
            })
        })?;
        let mut sequence = 0u64;
        index.write_all(&sequence.to_le_bytes())?;
        for_each_document(&mut |tokens| {
            sequence += sequence_lengths(tokens).count() as u64;
            index.write_all(&sequence.to_le_bytes())
        })
    }
}

fn sequence_lengths(document_tokens: u64) -> impl Iterator<Item = u64> {
    let starts = (0..document_tokens).step_by(MAX_SEQUENCE_TOKENS as usize);
    starts.map(move |start| (document_tokens - start).min(MAX_SEQUENCE_TOKENS))
}

fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// A file on its way to `target`. Its name is fixed, so that the next attempt reuses what a killed
/// one left behind, and it is locked, so that two attempts cannot mix.
struct Partial {
    file: BufWriter<File>,
    path: PathBuf,
    target: PathBuf,
    published: bool,
}

impl Partial {
    fn create(target: PathBuf) -> Result<Self> {
        let name = target.file_name().unwrap_or_default().to_string_lossy();
        let path = target.with_file_name(format!(".{name}.partial"));
        let open = || {
            fs::create_dir_all(folder_of(&path))?;
            let file = File::options().append(true).create(true).open(&path)?;
            // Where the file system has no locks, the work goes on without one.
            if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || !path.exists() {
                return Err(io::Error::other("another process is writing it"));
            }
            file.set_len(0)?;
            Ok(file)
        };
        let file = open().map_err(|cause| Error::writing(&target, cause))?;
        Ok(Self { file: BufWriter::with_capacity(1 << 20, file), path, target, published: false })
    }

    fn sync(&mut self) -> Result<()> {
        (self.file.flush())
            .and_then(|()| self.file.get_ref().sync_all())
            .map_err(|cause| Error::writing(&self.target, cause))
    }

    fn publish(&mut self) -> Result<()> {
        fs::rename(&self.path, &self.target)
            .map_err(|cause| Error::writing(&self.target, cause))?;
        self.published = true;
        Ok(())
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if !self.published {
            // Already on the way out with a better error; the next attempt reuses what is left.
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_document_past_the_range_of_i32_becomes_several_sequences() {
        let lengths: Vec<u64> = sequence_lengths(5_000_000_000).collect();
        assert_eq!(lengths, [2_147_483_647, 2_147_483_647, 705_032_706]);
    }
}
