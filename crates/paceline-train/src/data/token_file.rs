//! Token files of every known format, read in place through a memory map.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use super::compression::foreign_format;
use super::files::{companion, extension};
use super::megatron;
use crate::text::read_text;
use crate::{Error, Result};

const LLMC_HEADER_BYTES: usize = 1024;
/// llm.c's magic numbers, each with its version and type.
const LLMC_FORMATS: [(u32, u32, IdType); 2] =
    [(20_240_520, 1, IdType::U16), (20_240_801, 7, IdType::U32)];

/// How one id is stored, always little-endian.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum IdType {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    I64,
}

impl IdType {
    /// The type of a file that states only a width.
    pub(super) fn of_width(bytes: usize) -> Option<Self> {
        let types = [Self::U8, Self::U16, Self::U32, Self::I64];
        types.into_iter().find(|id_type| id_type.bytes() == bytes)
    }

    pub(super) fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    fn decode(self, stored: &[u8], ids: &mut Vec<i64>) {
        fn each<const N: usize, T: Into<i64>>(
            stored: &[u8],
            id: impl Fn([u8; N]) -> T,
            ids: &mut Vec<i64>,
        ) {
            ids.extend(stored.as_chunks().0.iter().map(|bytes| id(*bytes).into()));
        }
        match self {
            Self::U8 => each(stored, u8::from_le_bytes, ids),
            Self::I8 => each(stored, i8::from_le_bytes, ids),
            Self::U16 => each(stored, u16::from_le_bytes, ids),
            Self::I16 => each(stored, i16::from_le_bytes, ids),
            Self::U32 => each(stored, u32::from_le_bytes, ids),
            Self::I32 => each(stored, i32::from_le_bytes, ids),
            Self::I64 => each(stored, i64::from_le_bytes, ids),
        }
    }
}

/// What is known about a file's bytes.
struct Format {
    id_type: IdType,
    header_bytes: usize,
    /// The size that the file must have, and what says so.
    stated_size: Option<(u64, String)>,
}

pub(super) struct TokenFile {
    path: PathBuf,
    map: Mmap,
    format: Format,
}

impl TokenFile {
    /// Opens a `.bin`, `.idx` or `.ds`. `bare_type` serves only if the file does not state its own.
    pub(super) fn open(path: &Path, bare_type: Option<IdType>) -> Result<Self> {
        let path = match extension(path).as_str() {
            "idx" => companion(&path.with_extension(""), ".bin")
                .ok_or_else(|| Error::reading(path, "the .bin of this index is missing"))?,
            _ => path.to_owned(),
        };
        let map = File::open(&path)
            // SAFETY: the map is only read, and any bytes are valid ids, checked after they are
            // copied out. Our own writers replace files and never change them; that others leave
            // a run's token files alone is the documented condition for reading them in place.
            .and_then(|file| unsafe { Mmap::map(&file) })
            .map_err(|cause| Error::reading(&path, cause))?;
        let format = identify(&path, &map, bare_type)?;
        let (size, width) = (map.len(), format.id_type.bytes());
        let cause = match &format.stated_size {
            Some((stated, source)) if *stated != size as u64 => {
                format!("cut off or damaged: {source} describes {stated} bytes, and it has {size}")
            }
            _ if size % width != 0 => {
                format!("cut off, or not of {width}-byte tokens: it ends at byte offset {size}")
            }
            _ => return Ok(Self { path, map, format }),
        };
        Err(Error::reading(&path, cause))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn tokens(&self) -> u64 {
        ((self.map.len() - self.format.header_bytes) / self.format.id_type.bytes()) as u64
    }

    pub(super) fn byte_offset(&self, token: u64) -> usize {
        self.format.header_bytes + token as usize * self.format.id_type.bytes()
    }

    /// Appends the ids of `tokens`, as stored.
    pub(super) fn read(&self, tokens: Range<u64>, ids: &mut Vec<i64>) {
        let stored = &self.map[self.byte_offset(tokens.start)..self.byte_offset(tokens.end)];
        self.format.id_type.decode(stored, ids);
    }
}

fn identify(path: &Path, content: &[u8], bare_type: Option<IdType>) -> Result<Format> {
    let stated = if extension(path) == "ds" {
        datatrove(path, bare_type)?
    } else if let Some(index) = companion(&path.with_extension(""), ".idx") {
        let (id_type, bytes) = (File::open(&index).and_then(megatron::read_index))
            .map_err(|cause| Error::reading(&index, cause))?;
        Some(Format {
            id_type,
            header_bytes: 0,
            stated_size: Some((bytes, index.display().to_string())),
        })
    } else {
        llmc(content).map_err(|cause| Error::reading(path, cause))?
    };
    let bare = bare_type.map(|id_type| Format { id_type, header_bytes: 0, stated_size: None });
    stated.or(bare).ok_or_else(|| {
        let guess = foreign_format(content).map(|format| format!(". It begins like {format}"));
        let cause = "the width of its tokens is unknown: no .idx, llm.c header or .ds.metadata \
            states it. For bare ids set data.token_bytes, which is 2 for nanoGPT's files";
        Error::reading(path, format!("{cause}{}", guess.unwrap_or_default()))
    })
}

fn llmc(content: &[u8]) -> Result<Option<Format>, String> {
    let (words, _) = content.as_chunks();
    let word = |index: usize| words.get(index).copied().map(u32::from_le_bytes);
    let known = LLMC_FORMATS.iter().find(|format| word(0) == Some(format.0));
    let Some(&(_, version, id_type)) = known else {
        return Ok(None);
    };
    if let Some(found) = word(1).filter(|&found| found != version) {
        return Err(format!("llm.c header version {found} at byte offset 4; expected {version}"));
    }
    let bytes = LLMC_HEADER_BYTES as u64 + u64::from(word(2).unwrap_or(0)) * id_type.bytes() as u64;
    Ok(Some(Format {
        id_type,
        header_bytes: LLMC_HEADER_BYTES,
        stated_size: Some((bytes, "its llm.c header".to_owned())),
    }))
}

fn datatrove(path: &Path, bare_type: Option<IdType>) -> Result<Option<Format>> {
    let metadata = companion(path, ".metadata");
    let stated_type = metadata.map(|it| datatrove_type(&it)).transpose()?;
    let Some(id_type) = stated_type.flatten().or(bare_type) else {
        return Ok(None);
    };
    let stated_size = companion(path, ".index").map(|index| {
        let tokens = last_document_end(&index).map_err(|cause| Error::reading(&index, cause))?;
        let bytes = tokens.saturating_mul(id_type.bytes() as u64);
        Result::<_>::Ok((bytes, index.display().to_string()))
    });
    Ok(Some(Format { id_type, header_bytes: 0, stated_size: stated_size.transpose()? }))
}

/// Early versions of datatrove wrote the tokenizer's name with no width after it.
fn datatrove_type(metadata: &Path) -> Result<Option<IdType>> {
    let text = read_text(metadata)?;
    let width = (text.lines().next()).and_then(|line| Some(line.rsplit_once('|')?.1.trim()));
    let parse = |width: &str| {
        (width.parse().ok().and_then(IdType::of_width)).ok_or_else(|| {
            Error::reading(metadata, format!("line 1: {width:?} is not a token width in bytes"))
        })
    };
    width.map(parse).transpose()
}

fn last_document_end(index: &Path) -> io::Result<u64> {
    let mut file = File::open(index)?;
    match file.metadata()?.len() {
        0 => Ok(0),
        size if size % 8 != 0 => Err(io::Error::other(format!("cut off at byte offset {size}"))),
        size => {
            file.seek(SeekFrom::Start(size - 8))?;
            read_bytes(&mut file).map(u64::from_le_bytes)
        }
    }
}

pub(super) fn read_bytes<const N: usize>(source: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    source.read_exact(&mut bytes)?;
    Ok(bytes)
}
