//! The columns of a CSV or TSV file, as spreadsheets, scripts and people write them.
//!
//! Where a file could be read in two ways that give different text, it is refused.

use std::fmt::Display;
use std::io::{self, Read};

use paceline_files::json;
use paceline_files::text::TextReader;
use serde_json::{Map, Value};

use super::csv_cells::{Shape, Splitter, is_between_rows};
use super::csv_header::{Header, is_named};
use super::record::{Place, Record, Take, Wanted};
use super::row_errors::{MAX_ROW_BYTES, bad_row, listed, missing_field, too_long};

/// The separator of a table with one column, whose lines are whole cells. Text holds no NUL.
const NO_SEPARATOR: u8 = 0;

/// Calls `row` with each cell of the column `field`.
pub(super) fn read(
    source: TextReader<impl Read>,
    field: &str,
    row: &mut dyn FnMut(&str) -> io::Result<()>,
) -> io::Result<()> {
    read_table(source, field, &mut |table| row(table.splitter.cell(table.column)).map(|()| true))
}

/// Gives `take` the wanted cells of each row.
pub(super) fn read_records(
    mut source: TextReader<impl Read>,
    wanted: Wanted,
    take: Take,
) -> io::Result<()> {
    source.pass_while(is_between_rows)?;
    let headers = wanted.leading.iter().filter_map(|&key| {
        let header = Header::find(source.unread(), key).filter(|header| header.has(key))?;
        Some(((!header.is_first_row, header.start), key))
    });
    let Some((_, field)) = headers.min_by_key(|(rank, _)| *rank) else {
        let names = Header::find(source.unread(), "").map(|header| header.names);
        return Err(bad_row(format!(
            "no column holds examples; present are {}. The first row must name the columns. Name \
             two of them in data.prompt_field and data.completion_field",
            listed(&names.unwrap_or_default())
        )));
    };
    let mut row = 0;
    read_table(source, field, &mut |table| {
        row += 1;
        let place = Place { line: Some(table.source.line()), row };
        let (mut fields, mut keys, mut bytes) = (Map::new(), table.names.clone(), 0);
        for &key in wanted.leading.iter().chain(wanted.keys) {
            let Some(column) = table.column_of(key)? else { continue };
            key.clone_into(&mut keys[column]);
            if wanted.keys.contains(&key) && !fields.contains_key(key) {
                let cell = table.splitter.cell(column);
                bytes += cell.len();
                fields.insert(key.to_owned(), value_of(cell).map_err(|it| table.error(it))?);
            }
        }
        take(Record { place, fields, keys: keys.into(), bytes })
    })
}

/// A table has no lists, so a cell that holds messages as JSON stands for those. Any other is text.
fn value_of(cell: &str) -> Result<Value, String> {
    let first_key = cell.trim_start().strip_prefix('[').map(str::trim_start);
    let first_key = first_key.and_then(|it| it.strip_prefix('{')).unwrap_or_default().trim_start();
    let holds = |keys: [&str; 2]| keys.iter().all(|key| cell.contains(key));
    if first_key.starts_with('\'')
        && (holds(["'role'", "'content'"]) || holds(["'from'", "'value'"]))
    {
        let cause = "a cell holds messages as Python prints them, which is not JSON";
        return Err(format!("{cause}; save them with json.dumps, or save the table as JSON Lines"));
    }
    if first_key.starts_with('"')
        && (holds(["\"role\"", "\"content\""]) || holds(["\"from\"", "\"value\""]))
    {
        let broken = |cause| format!("broken JSON in a cell of messages: {}", json::reason(&cause));
        return json::parse(cell).map_err(broken);
    }
    Ok(cell.into())
}

/// Calls `row` on each row of the table whose header has `field`, until it wants no more.
fn read_table<R: Read>(
    mut source: TextReader<R>,
    field: &str,
    row: &mut dyn FnMut(&mut Table<R>) -> io::Result<bool>,
) -> io::Result<()> {
    source.pass_while(is_between_rows)?;
    let Some(header) = Header::find(source.unread(), field) else {
        return match source.pass_while(|it| it.is_whitespace() || matches!(it, ',' | ';'))? {
            None => Ok(()),
            Some(_) => {
                let line = source.line_at(0);
                Err(bad_row(format!("line {line}: too many empty rows are above it; delete them")))
            }
        };
    };
    source.pass(header.start);
    let mut table = Table::open(source, field, &header)?;
    while let Some(shape) = table.next_row()? {
        if table.repeats_header()? {
            table.take_header()?;
        } else {
            table.check_width()?;
            if !row(&mut table)? {
                break;
            }
        }
        table.source.pass(shape.length);
    }
    Ok(())
}

/// What quotes mean. Many programs write TSV without quoting, and only its rows show that.
#[derive(Clone, Copy, PartialEq)]
enum Quotes {
    /// No row has had one yet.
    Unseen,
    /// They were taken off a cell on this line, which did not need them.
    Assumed(u64),
    /// They enclose cells.
    Enclose,
    /// They are text, as this line showed.
    Text(u64),
}

struct Table<'a, R> {
    /// Its window begins with the row being read.
    source: TextReader<R>,
    splitter: Splitter,
    field: &'a str,
    quotes: Quotes,
    /// Whether a row below the header has been read.
    has_begun: bool,
    names: Vec<String>,
    /// The field's place among `names`.
    column: usize,
}

impl<'a, R: Read> Table<'a, R> {
    /// Reads `header`, with which the window begins.
    fn open(source: TextReader<R>, field: &'a str, header: &Header) -> io::Result<Self> {
        let separator = if header.names.len() == 1 { NO_SEPARATOR } else { header.separator };
        let mut table = Self {
            source,
            splitter: Splitter::new(separator),
            field,
            quotes: Quotes::Enclose,
            has_begun: false,
            names: Vec::new(),
            column: 0,
        };
        if !header.has(field) {
            return Err(table.error(format!(
                "{}. The first row must name the columns, with commas, semicolons or tabs \
                 between. To read the file as plain text, set data.format or --format to \"text\"",
                missing_field(field, &header.names)
            )));
        }
        if !header.is_first_row {
            return Err(table.error(format!(
                "the first row with {field:?} in it, but other rows are above it. If this is the \
                 header, delete them; if not, choose a column with data.field or --field"
            )));
        }
        table.splitter.drops_padding = true;
        let shape = table.split()?;
        table.take_header()?;
        table.source.pass(shape.length);
        table.splitter.drops_padding = shape.padded;
        if separator == b'\t' && !shape.quoted {
            table.quotes = Quotes::Unseen;
        }
        Ok(table)
    }

    fn take_header(&mut self) -> io::Result<()> {
        self.names = self.splitter.cells().map(|name| name.trim().to_owned()).collect();
        let column = self.column_of(self.field)?;
        self.column = column.ok_or_else(|| self.error(missing_field(self.field, &self.names)))?;
        Ok(())
    }

    fn column_of(&self, field: &str) -> io::Result<Option<usize>> {
        let has_exact = self.names.iter().any(|name| name == field);
        let mut columns = (0..self.names.len()).filter(|&column| match has_exact {
            true => self.names[column] == field,
            false => is_named(&self.names[column], field),
        });
        match (columns.next(), columns.next()) {
            (Some(first), Some(second)) => {
                let (first, second) = (first + 1, second + 1);
                let cause = format!("columns {first} and {second} are both named {field:?}");
                Err(self.error(format!("{cause}; rename one")))
            }
            (column, _) => Ok(column),
        }
    }

    /// Splits the next row that is not empty.
    fn next_row(&mut self) -> io::Result<Option<Shape>> {
        while self.source.pass_while(is_between_rows)?.is_some() {
            let mut shape = self.split()?;
            if !shape.misquoted && self.splitter.cells().all(|cell| cell.trim().is_empty()) {
                self.source.pass(shape.length);
                continue;
            }
            // Spaces in the header alone do not make those of the cells padding.
            if !self.has_begun && self.splitter.drops_padding && !shape.padded {
                self.splitter.drops_padding = false;
                shape = self.split()?;
            }
            self.has_begun = true;
            if self.quotes == Quotes::Unseen && (shape.misquoted || shape.bare_quote) {
                self.quotes = Quotes::Text(self.source.line_at(0));
                self.splitter = Splitter::without_quoting(b'\t');
                shape = self.split()?;
            }
            self.check_quotes(shape)?;
            if shape.length > MAX_ROW_BYTES {
                return Err(self.error(too_long()));
            }
            return Ok(Some(shape));
        }
        Ok(None)
    }

    /// Splits a row, and grows the window until it holds all of it or passes the limit.
    fn split(&mut self) -> io::Result<Shape> {
        loop {
            let shape = self.splitter.split(self.source.unread());
            if shape.complete || shape.length > MAX_ROW_BYTES || !self.source.extend()? {
                return Ok(shape);
            }
        }
    }

    fn check_quotes(&mut self, shape: Shape) -> io::Result<()> {
        const WAY_OUT: &str = "save the table as JSON Lines, or with every cell in quotes";
        match self.quotes {
            Quotes::Assumed(line) if shape.misquoted || shape.bare_quote => {
                return Err(self.error(format!(
                    "a quote is part of the text, but on line {line} quotes enclose a cell, so \
                     their meaning is unclear; {WAY_OUT}"
                )));
            }
            _ if shape.misquoted => {
                let cause = match shape.length > MAX_ROW_BYTES {
                    true => format!("a quote is not closed, or {}", too_long()),
                    false => "a cell begins with a quote that is not closed at its end; put the \
                        whole cell in quotes, and write each quote inside it twice"
                        .to_owned(),
                };
                return Err(self.error(cause));
            }
            Quotes::Enclose | Quotes::Text(_) => {}
            _ if shape.multiline && !shape.escaped && self.has_a_row_on_each_line(shape) => {
                return Err(self.error(format!(
                    "quotes span several lines that could each be a row of their own; {WAY_OUT}"
                )));
            }
            _ if shape.multiline || shape.escaped => self.quotes = Quotes::Enclose,
            Quotes::Unseen if shape.quoted => self.quotes = Quotes::Assumed(self.source.line_at(0)),
            Quotes::Unseen | Quotes::Assumed(_) => {}
        }
        Ok(())
    }

    fn has_a_row_on_each_line(&self, shape: Shape) -> bool {
        let lines = self.source.unread()[..shape.length].split(['\r', '\n']);
        lines.filter(|it| !it.is_empty()).all(|it| it.split('\t').count() == self.names.len())
    }

    /// Whether the row is the header of a file that was joined on, with its columns in any order.
    fn repeats_header(&self) -> io::Result<bool> {
        match &self.names[..] {
            [only] if self.splitter.cell(0).trim() == only => Err(self.error(
                "the header again; delete the line, or rename the column if this is a document",
            )),
            [_] => Ok(false),
            names => Ok(self.splitter.cells().len() == names.len()
                && names.iter().all(|name| self.splitter.cells().any(|cell| is_named(cell, name)))),
        }
    }

    /// A row with other cells than the header has had its text cut at a separator or a line end.
    fn check_width(&self) -> io::Result<()> {
        let last_name = self.names.iter().rposition(|name| !name.is_empty()).unwrap_or(0);
        let (named, found) = (last_name.max(self.column) + 1, self.splitter.cells().len());
        let fits = (named..=self.names.len()).contains(&found)
            && (named..found).all(|column| self.splitter.cell(column).trim().is_empty());
        if fits {
            return Ok(());
        }
        let way_out = match self.quotes {
            Quotes::Text(line) => format!(
                "quotes count as text, since line {line} has a stray one. Mend that line or this"
            ),
            _ => "give each row one cell for each name, and put text with separators or line \
                ends in quotes"
                .to_owned(),
        };
        let cells = if found == 1 { "cell" } else { "cells" };
        Err(self.error(format!("{found} {cells}, but the header names {named}; {way_out}")))
    }

    fn error(&self, cause: impl Display) -> io::Error {
        bad_row(format!("line {}: {cause}", self.source.line_at(0)))
    }
}
