//! Reads the documents of a file of any layout, without holding the file.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::path::Path;

use super::files::{Layout, extension};
use super::{compression, json_rows, parquet_rows};
use crate::text::TextReader;

/// The deepest that the values of a row may be nested.
pub(super) const MAX_NESTING: usize = 100;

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
    let decoded = || {
        let content = compression::open(path, read_bytes)?;
        TextReader::new(compression::refuse_binary(content)?)
    };
    let mut row = |text: &str| sink.text(text).and_then(|()| sink.end_document());
    match layout {
        Layout::Json => json_rows::read(decoded()?, field, &mut row),
        Layout::Parquet => parquet_rows::read(seekable(path)?, field, read_bytes, &mut row),
        Layout::Text => {
            let (mut reader, mut block) = (decoded()?, String::new());
            while reader.append_to(&mut block)? {
                sink.text(&block)?;
                block.clear();
            }
            sink.end_document()
        }
    }
}

/// Parquet is read from its end, so a compressed file is first unpacked into a temporary one.
fn seekable(path: &Path) -> io::Result<File> {
    if extension(path) == "parquet" {
        return File::open(path);
    }
    let mut unpacked = tempfile::tempfile()?;
    io::copy(&mut compression::open(path, &Cell::new(0))?, &mut unpacked)?;
    Ok(unpacked)
}

/// The message for a row or table without the wanted field.
pub(super) fn missing_field(field: &str, present: &[String]) -> String {
    const MOST_LISTED: usize = 40;
    let more = if present.len() > MOST_LISTED { " and more" } else { "" };
    let listed = &present[..present.len().min(MOST_LISTED)];
    format!(
        "no field {field:?}; present are {listed:?}{more}. Choose one with data.field or --field"
    )
}
