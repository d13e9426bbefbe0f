//! Splits one row of CSV into cells, and tells how it was quoted.
//!
//! The parser accepts any text: it drops misplaced quotes, and lets an open one run to the end.
//! So each cell is compared with the text that it was made from.

use std::ops::Range;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

/// What a row's text shows, beyond its cells.
#[derive(Clone, Copy, Default)]
pub(super) struct Shape {
    /// Its bytes, with its line end.
    pub length: usize,
    /// It has a line end, so more text would not change it.
    pub complete: bool,
    /// A space follows each separator.
    pub padded: bool,
    /// Some cell is in quotes.
    pub quoted: bool,
    /// Some cell in quotes holds a doubled quote.
    pub escaped: bool,
    /// Some cell in quotes holds a line end.
    pub multiline: bool,
    /// Some cell begins with a quote that does not close at its end.
    pub misquoted: bool,
    /// Some cell that is not in quotes holds one.
    pub bare_quote: bool,
}

/// Holds the cells of the row that it last split.
pub(super) struct Splitter {
    parser: Reader,
    quoting: bool,
    /// Whether one space after a separator is no part of the cell.
    pub drops_padding: bool,
    bytes: Vec<u8>,
    cells: Vec<Range<usize>>,
}

impl Splitter {
    /// For cells that may be in quotes.
    pub(super) fn new(separator: u8) -> Self {
        Self::with_quoting(separator, true)
    }

    /// For cells in which quotes are text.
    pub(super) fn without_quoting(separator: u8) -> Self {
        Self::with_quoting(separator, false)
    }

    fn with_quoting(separator: u8, quoting: bool) -> Self {
        let parser = ReaderBuilder::new().delimiter(separator).quoting(quoting).build();
        Self { parser, quoting, drops_padding: false, bytes: Vec::new(), cells: Vec::new() }
    }

    pub(super) fn cells(&self) -> impl ExactSizeIterator<Item = &str> {
        (0..self.cells.len()).map(|column| self.cell(column))
    }

    pub(super) fn cell(&self, column: usize) -> &str {
        str::from_utf8(&self.bytes[self.cells[column].clone()]).expect("text is cut at ASCII only")
    }

    /// Splits the row that `text` begins with. That is neither a line end nor a byte-order mark.
    pub(super) fn split(&mut self, text: &str) -> Shape {
        self.parser.reset();
        self.cells.clear();
        if self.bytes.len() <= text.len() {
            self.bytes.resize(text.len() + 1, 0);
        }
        let (mut shape, mut written) = (Shape { padded: true, ..Shape::default() }, 0);
        loop {
            if !self.cells.is_empty() {
                let next = text.as_bytes().get(shape.length);
                shape.padded &= matches!(next, None | Some(b' ' | b'\r' | b'\n'));
                shape.length += usize::from(self.drops_padding && next == Some(&b' '));
            }
            let rest = &text[shape.length..];
            let (result, used, length) =
                self.parser.read_field(rest.as_bytes(), &mut self.bytes[written..]);
            let ended = matches!(result, ReadFieldResult::Field { .. }) && used > 0;
            self.cells.push(written..written + length);
            if self.quoting {
                self.check_quotes(&rest[..used - usize::from(ended)], &mut shape);
            }
            shape.length += used;
            written += length;
            if result != (ReadFieldResult::Field { record_end: false }) {
                return Shape { complete: ended, ..shape };
            }
        }
    }

    /// Compares the last cell with the `raw` text that it was made from.
    fn check_quotes(&mut self, raw: &str, shape: &mut Shape) {
        if !raw.starts_with('"') {
            shape.bare_quote |= raw.contains('"');
            return;
        }
        let last = self.cells.len() - 1;
        let (cell, closed) = (self.cell(last), raw.trim_end_matches(' '));
        let quotes = cell.matches('"').count();
        if !closed.ends_with('"') || raw.len() != cell.len() + quotes + 2 {
            shape.misquoted = true;
            return;
        }
        shape.quoted = true;
        shape.escaped |= quotes > 0;
        shape.multiline |= cell.contains('\n') || cell.contains('\r');
        // Spaces after the closing quote are no part of the cell.
        self.cells[last].end -= raw.len() - closed.len();
    }
}

/// What may come between rows: line ends, and the byte-order mark of a file that was joined on.
pub(super) fn is_between_rows(character: char) -> bool {
    matches!(character, '\r' | '\n' | '\u{feff}')
}
