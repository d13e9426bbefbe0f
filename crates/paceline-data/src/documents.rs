//! Reads the documents or the rows of a file of any layout, without holding the file.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use paceline_files::text::{Controls, TextReader};

use super::compression::{self, PARQUET_MARK};
use super::csv_header::Header;
use super::kinds::Layout;
use super::record::{Take, Wanted};
use super::row_errors::bad_row;
use super::{csv_rows, json_rows, parquet_rows};

/// Takes documents, each in any number of parts.
pub(super) trait Sink {
    /// More of the present document.
    fn text(&mut self, text: &str) -> io::Result<()>;
    /// The present document is complete.
    fn end_document(&mut self) -> io::Result<()>;
}

/// Gives `sink` every document of `path`. `read_bytes` follows how far into the file that is.
pub(super) fn read(
    path: &Path,
    layout: Layout,
    field: &str,
    read_bytes: &Cell<u64>,
    sink: &mut impl Sink,
) -> io::Result<()> {
    let mut row = |text: &str| sink.text(text).and_then(|()| sink.end_document());
    let result = match open(path, layout, &[field], read_bytes)? {
        Content::Json(source) => json_rows::read(source, field, &mut row),
        Content::Csv(source) => csv_rows::read(source, field, &mut row),
        Content::Parquet(file) => parquet_rows::read(file, field, read_bytes, &mut row),
        Content::PackedParquet(content) => {
            parquet_rows::read(unpacked(content)?, field, read_bytes, &mut row)
        }
        Content::Text(mut source) => loop {
            sink.text(source.unread())?;
            source.pass(source.unread().len());
            if !source.extend()? {
                break sink.end_document();
            }
        },
    };
    result.map_err(|cause| match (cause.kind(), layout) {
        (io::ErrorKind::InvalidData, Layout::Unknown) => bad_row(format!(
            "{cause}. The file begins like rows; to read it as plain text, set data.format or \
             --format to \"text\""
        )),
        _ => cause,
    })
}

/// Gives `take` the wanted fields of each row of `path`.
pub(super) fn read_records(
    path: &Path,
    layout: Layout,
    wanted: Wanted,
    read_bytes: &Cell<u64>,
    take: Take,
) -> io::Result<()> {
    let file = match open(path, layout, wanted.leading, read_bytes)? {
        Content::Json(source) => return json_rows::read_records(source, wanted, take),
        Content::Csv(source) => return csv_rows::read_records(source, wanted, take),
        Content::Parquet(file) => file,
        Content::PackedParquet(content) => unpacked(content)?,
        Content::Text(_) => {
            return Err(io::Error::other("plain text, and not rows of JSON, CSV or Parquet"));
        }
    };
    parquet_rows::read_records(file, wanted, read_bytes, take)
}

fn unpacked(mut content: impl Read) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    io::copy(&mut content, &mut file)?;
    Ok(file)
}

/// Whether `path` is read as rows. A file that cannot be read or looked into may be.
pub(super) fn may_hold_rows(path: &Path, layout: Layout, field: &str) -> bool {
    match layout {
        Layout::Text | Layout::FirstText => false,
        Layout::Unknown if path.is_file() => {
            !matches!(open(path, layout, &[field], &Cell::new(0)), Ok(Content::Text(_)))
        }
        Layout::Json | Layout::Csv | Layout::Parquet | Layout::Unknown => true,
    }
}

/// A file that is open at its start.
enum Content<'a> {
    Text(TextReader<Box<dyn Read + 'a>>),
    Json(TextReader<Box<dyn Read + 'a>>),
    Csv(TextReader<Box<dyn Read + 'a>>),
    Parquet(File),
    /// Compressed, or from a pipe. Parquet is read from its end, so it must be copied first.
    PackedParquet(Box<dyn Read + 'a>),
}

/// A file of an unknown layout is a table if its header has one of `fields`.
fn open<'a>(
    path: &Path,
    layout: Layout,
    fields: &[&str],
    read_bytes: &'a Cell<u64>,
) -> io::Result<Content<'a>> {
    let compression::Opened { start, content, is_stored_plainly } =
        compression::open(path, read_bytes)?;
    if layout == Layout::FirstText {
        return TextReader::new(content, Controls::Any).map(Content::Text);
    }
    let is_parquet = start.starts_with(PARQUET_MARK);
    match (layout, compression::foreign_format(&start)) {
        (Layout::Parquet | Layout::Unknown, _) if is_parquet => {}
        (Layout::Parquet, None) => {}
        (_, Some(cause)) => return Err(io::Error::other(cause)),
        (_, None) => {
            let source = TextReader::new(content, Controls::Few).map_err(|cause| {
                let way_out = "If it holds token ids, train on it with data.format = \"tokens\"";
                match layout == Layout::Unknown && start.contains(&0) {
                    true => io::Error::other(format!("{cause}. {way_out}")),
                    false => cause,
                }
            })?;
            return text_or_rows(source, layout, fields);
        }
    }
    match is_stored_plainly {
        true => File::open(path).map(Content::Parquet),
        false => Ok(Content::PackedParquet(content)),
    }
}

fn text_or_rows<'a>(
    mut source: TextReader<Box<dyn Read + 'a>>,
    layout: Layout,
    fields: &[&str],
) -> io::Result<Content<'a>> {
    let table = |head| fields.iter().find_map(|it| Some((it, Header::of_a_table(head, it)?)));
    match layout {
        Layout::Json => Ok(Content::Json(source)),
        Layout::Csv => Ok(Content::Csv(source)),
        Layout::Unknown if json_rows::holds_rows(&mut source, fields)? => Ok(Content::Json(source)),
        Layout::Unknown => match table(source.unread()) {
            None => Ok(Content::Text(source)),
            // Prose has spaces after its commas too.
            Some((field, header)) if header.padded => Err(io::Error::other(format!(
                "it may be a table with the column {field:?}, or plain text; set data.format or \
                 --format to \"csv\" or \"text\""
            ))),
            Some(_) => Ok(Content::Csv(source)),
        },
        _ => Ok(Content::Text(source)),
    }
}
