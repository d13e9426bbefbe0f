//! Rows of JSON: objects one after another, as in JSON Lines, or inside one array.
//!
//! A scanner finds where each row ends and `serde_json` parses it, so that only one row is ever
//! held, and a file's name need not say which of the two it is.

use std::fmt::{self, Display};
use std::io::{self, BufRead};

use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::Value;

use super::documents::{MAX_NESTING, missing_field};

const MAX_ROW_BYTES: usize = 128 << 20;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Calls `row` with the text of `field` in each row of `source`.
pub(super) fn read(
    source: impl BufRead,
    field: &str,
    row: &mut dyn FnMut(&str) -> io::Result<()>,
) -> io::Result<()> {
    let mut rows = Rows { source, field, bytes: Vec::new(), line: 1, count: 0 };
    if rows.take(b'[')? {
        return rows.read_array(row);
    }
    while rows.peek()?.is_some() {
        row(&rows.read_row()?)?;
    }
    Ok(())
}

struct Rows<'a, R> {
    source: R,
    field: &'a str,
    /// The row being read.
    bytes: Vec<u8>,
    /// The line of the next byte, or of the row being read.
    line: u64,
    /// The rows begun so far.
    count: u64,
}

impl<R: BufRead> Rows<'_, R> {
    fn read_array(&mut self, row: &mut dyn FnMut(&str) -> io::Result<()>) -> io::Result<()> {
        while !self.take(b']')? {
            if self.peek()?.is_none() {
                return Err(self.error("the file is cut off before its array is closed"));
            }
            if self.count > 0 && !self.take(b',')? {
                return Err(self.error("expected , or ] after this row"));
            }
            row(&self.read_row()?)?;
        }
        match self.peek()? {
            None => Ok(()),
            Some(_) => Err(self.error("more follows the end of the file's array of rows")),
        }
    }

    /// The next byte that is not white space, nor the byte-order mark of a file joined on.
    fn peek(&mut self) -> io::Result<Option<u8>> {
        loop {
            let skipped = match self.source.fill_buf()? {
                [b' ' | b'\t' | b'\r', ..] => 1,
                [b'\n', ..] => {
                    self.line += 1;
                    1
                }
                rest if rest.starts_with(BYTE_ORDER_MARK) => BYTE_ORDER_MARK.len(),
                rest => return Ok(rest.first().copied()),
            };
            self.source.consume(skipped);
        }
    }

    fn take(&mut self, byte: u8) -> io::Result<bool> {
        let found = self.peek()? == Some(byte);
        self.source.consume(usize::from(found));
        Ok(found)
    }

    fn read_row(&mut self) -> io::Result<String> {
        self.count += 1;
        if self.peek()? != Some(b'{') {
            let rest = self.source.fill_buf()?;
            let found = String::from_utf8_lossy(&rest[..rest.len().min(20)]).into_owned();
            let example = format!("{{{:?}: \"...\"}}", self.field);
            return Err(self.error(format!("expected a row like {example}, found {found:?}")));
        }
        let scanner = self.gather()?;
        let parsed = serde_json::Deserializer::from_slice(&self.bytes)
            .deserialize_map(Field(self.field))
            .map_err(|cause| self.broken(&cause))?;
        let text = match parsed {
            Ok(Value::String(text)) => text,
            Ok(other) => {
                let (field, found) = (self.field, type_name(&other));
                return Err(self.error(format!("field {field:?} is {found}, not a string")));
            }
            Err(present) => return Err(self.error(missing_field(self.field, &present))),
        };
        self.line += scanner.lines;
        Ok(text)
    }

    /// Copies the next row into `bytes`, or as much of it as shows that it is broken.
    fn gather(&mut self) -> io::Result<Scanner> {
        self.bytes.clear();
        let mut scanner = Scanner::default();
        while self.bytes.len() <= MAX_ROW_BYTES {
            let block = self.source.fill_buf()?;
            let end = block.iter().position(|&byte| scanner.stops_at(byte));
            let used = end.map_or(block.len(), |last| last + 1);
            self.bytes.extend_from_slice(&block[..used]);
            self.source.consume(used);
            if end.is_some() || used == 0 {
                break;
            }
        }
        if scanner.depth > MAX_NESTING {
            return Err(self.error(format!("nested deeper than the limit of {MAX_NESTING}")));
        }
        Ok(scanner)
    }

    fn broken(&self, cause: &serde_json::Error) -> io::Error {
        if cause.is_eof() && self.bytes.len() > MAX_ROW_BYTES {
            let limit = MAX_ROW_BYTES >> 20;
            return self.error(format!(
                "the row is longer than the limit of {limit} MiB; a text file may be any length"
            ));
        }
        // The parser counts lines from the start of the row.
        let message = cause.to_string();
        let reason = message.split(" at line ").next().unwrap_or_default();
        let place = match (cause.line(), cause.column()) {
            (0 | 1, column) => format!("at byte {column} of the row"),
            (2, 0) => "at the end of the line".to_owned(),
            (line, _) => format!("on line {}", self.line + line as u64 - 1),
        };
        self.error(format!("broken JSON: {reason} {place}"))
    }

    fn error(&self, cause: impl Display) -> io::Error {
        io::Error::other(format!("line {}, row {}: {cause}", self.line, self.count))
    }
}

fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}

/// Follows brackets and strings, and nothing else.
#[derive(Default)]
struct Scanner {
    depth: usize,
    in_string: bool,
    escaped: bool,
    lines: u64,
}

impl Scanner {
    /// Whether `byte` ends the row, or shows that it cannot be read.
    fn stops_at(&mut self, byte: u8) -> bool {
        match (self.in_string, byte) {
            (true, b'\n') => return true,
            (true, _) if self.escaped => self.escaped = false,
            (true, b'\\') => self.escaped = true,
            (_, b'"') => self.in_string = !self.in_string,
            (false, b'\n') => self.lines += 1,
            (false, b'{' | b'[') => self.depth += 1,
            (false, b'}' | b']') => self.depth -= 1,
            _ => {}
        }
        self.depth == 0 || self.depth > MAX_NESTING
    }
}

/// Finds one field's value in an object, or else lists the object's keys.
struct Field<'a>(&'a str);

impl<'de> Visitor<'de> for Field<'_> {
    type Value = Result<Value, Vec<String>>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut row: A) -> Result<Self::Value, A::Error> {
        let (mut value, mut others) = (None, Vec::new());
        while let Some(key) = row.next_key::<String>()? {
            if key != self.0 {
                row.next_value::<IgnoredAny>()?;
                others.push(key);
            } else if value.replace(row.next_value()?).is_some() {
                return Err(serde::de::Error::custom(format!("field {key:?} again")));
            }
        }
        Ok(value.ok_or(others))
    }
}
