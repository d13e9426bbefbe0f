//! Token files of every known format, read in place.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use paceline_files::text::{lfs_pointer, read_text};
use paceline_files::{Error, Result};

use super::binary::IdType;
use super::borders::Borders;
use super::compression::foreign_format;
use super::files::{companion, extension};
use super::in_place::InPlace;
use super::{Rules, megatron, numpy};

/// Enough of a file's start for any header.
const START_BYTES: u64 = 4096;
/// Fewer ids than this can look like the halves of wider ones by chance.
const FEWEST_TELLING_IDS: usize = 32;
/// Fewer documents than this can end with the same word by chance.
const TELLING_DOCUMENTS: u64 = 8;
const LLMC_HEADER_BYTES: u64 = 1024;
/// llm.c's magic numbers, each with its version and type.
const LLMC_FORMATS: [(u32, u32, IdType); 2] =
    [(20_240_520, 1, IdType::U16), (20_240_801, 7, IdType::U32)];

/// What is known about a file's bytes.
struct Format {
    id_type: IdType,
    /// Whether only `data.token_bytes` gives the type.
    is_bare: bool,
    header_bytes: u64,
    /// The size that the file must have, and what says so.
    stated_size: Option<(u64, String)>,
    borders: Option<Borders>,
}

impl Format {
    fn stated(id_type: IdType, header_bytes: u64, size: u64, by: impl ToString) -> Self {
        let stated_size = Some((size, by.to_string()));
        Self { id_type, is_bare: false, header_bytes, stated_size, borders: None }
    }

    fn bare(id_type: IdType) -> Self {
        Self { id_type, is_bare: true, header_bytes: 0, stated_size: None, borders: None }
    }
}

pub(super) struct TokenFile {
    file: InPlace,
    format: Format,
}

impl TokenFile {
    /// Opens a token file, or its `.idx`. `bare_type` serves only if it does not state its own.
    pub(super) fn open(path: &Path, bare_type: Option<IdType>, rules: Rules) -> Result<Self> {
        let path = match extension(path).as_str() {
            "idx" => companion(&path.with_extension(""), ".bin")
                .ok_or_else(|| Error::reading(path, "the .bin of this index is missing"))?,
            _ => path.to_owned(),
        };
        let file = InPlace::open(&path)?;
        let format = identify(&path, &file.start(START_BYTES)?, bare_type, rules)?;
        let (size, width) = (file.bytes(), format.id_type.bytes() as u64);
        let cause = match &format.stated_size {
            Some((stated, source)) if *stated != size => {
                format!("cut off or damaged: {source} describes {stated} bytes, and it has {size}")
            }
            _ if (size - format.header_bytes) % width != 0 => {
                format!("cut off, or not of {width}-byte tokens: it ends at byte offset {size}")
            }
            _ => return Ok(Self { file, format }),
        };
        Err(Error::reading(&path, cause))
    }

    pub(super) fn path(&self) -> &Path {
        self.file.path()
    }

    pub(super) fn tokens(&self) -> u64 {
        (self.file.bytes() - self.format.header_bytes) / self.format.id_type.bytes() as u64
    }

    /// Where its documents end, if it has an index that says so.
    pub(super) fn borders(&self) -> Option<&Borders> {
        self.format.borders.as_ref().filter(|borders| borders.documents() > 0)
    }

    /// Whether only `data.token_bytes` says that each of its bytes is an id.
    pub(super) fn is_bare_bytes(&self) -> bool {
        self.format.is_bare && self.format.id_type.bytes() == 1
    }

    /// The id that its first documents all end with, if its index has enough of them.
    pub(super) fn closing_id(&self) -> Result<Option<i64>> {
        let Some(borders) = self.borders().filter(|it| it.documents() >= TELLING_DOCUMENTS) else {
            return Ok(None);
        };
        let mut ids = Vec::new();
        for document in 0..TELLING_DOCUMENTS {
            let end = borders.end_of(document)?.min(self.tokens());
            self.read(end.saturating_sub(1)..end, &mut ids)?;
        }
        ids.dedup();
        Ok(ids.pop().filter(|_| ids.is_empty()))
    }

    pub(super) fn byte_offset(&self, token: u64) -> u64 {
        self.format.header_bytes + token * self.format.id_type.bytes() as u64
    }

    /// Appends the ids of `tokens`, as stored.
    pub(super) fn read(&self, tokens: Range<u64>, ids: &mut Vec<i64>) -> Result<()> {
        let (start, end) = (self.byte_offset(tokens.start), self.byte_offset(tokens.end));
        self.format.id_type.decode(&self.file.read(start, (end - start) as usize)?, ids);
        Ok(())
    }

    /// Refuses a bare file whose first `ids` are plainly the low and high halves of wider ones.
    /// Those are all inside the vocabulary, so nothing else would notice.
    pub(super) fn check_width(&self, ids: &[i32], vocabulary_size: usize) -> Result<()> {
        let width = self.format.id_type.bytes();
        let highest = if width == 2 { (vocabulary_size.saturating_sub(1) >> 16) as i32 } else { 0 };
        let are_high = |first, step| ids.iter().skip(first).step_by(step).all(|&id| id <= highest);
        let may_be_wider = self.format.is_bare && width < 8 && self.tokens().is_multiple_of(2);
        if !may_be_wider || ids.len() < FEWEST_TELLING_IDS || !are_high(1, 2) || are_high(0, 2) {
            return Ok(());
        }
        let mut wider = 2;
        while wider * width < 8 && are_high(wider, 2 * wider) {
            wider *= 2;
        }
        let (wider, high) = (wider * width, if highest == 0 { "0" } else { "close to 0" });
        let cause = format!(
            "with data.token_bytes = {width}, every second id is {high}, so the ids are wider \
             than that; set data.token_bytes = {wider}"
        );
        Err(Error::reading(self.path(), cause))
    }
}

fn identify(path: &Path, start: &[u8], bare_type: Option<IdType>, rules: Rules) -> Result<Format> {
    let refuse = |cause| Error::reading(path, cause);
    if let Some(cause) = lfs_pointer(start) {
        return Err(refuse(cause.to_owned()));
    }
    if start.starts_with(numpy::MAGIC) && rules != Rules::First {
        let numpy::Header { id_type, bytes, elements } =
            numpy::read_header(start).map_err(refuse)?;
        let size = elements.saturating_mul(id_type.bytes() as u64).saturating_add(bytes);
        return Ok(Format::stated(id_type, bytes, size, "its NumPy header"));
    }
    let stated = if extension(path) == "ds" {
        datatrove(path, bare_type)?
    } else if let Some(index) = companion(&path.with_extension(""), ".idx") {
        Some(megatron(&index)?)
    } else {
        llmc(start).map_err(refuse)?
    };
    // Ids may spell a mark of two or three bytes by chance, but hardly a longer one.
    let has_long_mark = foreign_format(&start[..start.len().min(3)]).is_none();
    match (stated, foreign_format(start), bare_type) {
        (Some(format), ..) => Ok(format),
        (None, Some(other), _) if has_long_mark && rules != Rules::First => {
            Err(refuse(other.into()))
        }
        (None, _, Some(id_type)) => Ok(Format::bare(id_type)),
        (None, other, None) => Err(refuse(format!(
            "the width of its tokens is unknown: no header, .idx or .ds.metadata states it. For \
             bare ids set data.token_bytes, which is 2 for nanoGPT's files{}",
            other.map(|format| format!(". It begins like {format}")).unwrap_or_default()
        ))),
    }
}

fn megatron(path: &Path) -> Result<Format> {
    let index = File::open(path).and_then(megatron::read_index);
    let index = index.map_err(|cause| Error::reading(path, cause))?;
    let borders = Some(Borders::Megatron(InPlace::open(path)?, index));
    Ok(Format { borders, ..Format::stated(index.id_type, 0, index.bin_bytes, path.display()) })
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
    let bytes = LLMC_HEADER_BYTES + u64::from(word(2).unwrap_or(0)) * id_type.bytes() as u64;
    Ok(Some(Format::stated(id_type, LLMC_HEADER_BYTES, bytes, "its llm.c header")))
}

fn datatrove(path: &Path, bare_type: Option<IdType>) -> Result<Option<Format>> {
    let metadata = companion(path, ".metadata");
    let stated_type = metadata.map(|it| datatrove_type(&it)).transpose()?.flatten();
    let Some(id_type) = stated_type.or(bare_type) else {
        return Ok(None);
    };
    let Some(index) = companion(path, ".index") else {
        return Ok(Some(Format { is_bare: stated_type.is_none(), ..Format::bare(id_type) }));
    };
    let ends = InPlace::open(&index)?;
    let bytes = last_document_end(&ends)?.saturating_mul(id_type.bytes() as u64);
    let borders = Some(Borders::Datatrove(ends));
    Ok(Some(Format { borders, ..Format::stated(id_type, 0, bytes, index.display()) }))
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

fn last_document_end(index: &InPlace) -> Result<u64> {
    match index.bytes() {
        0 => Ok(0),
        size if size % 8 == 0 => index.number(size - 8),
        size => Err(Error::reading(index.path(), format!("cut off at byte offset {size}"))),
    }
}
