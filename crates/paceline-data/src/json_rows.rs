//! Rows of JSON: objects one after another, as in JSON Lines, or inside one array.
//!
//! The parser works on text in memory. It is given a window on the file, which grows whenever a
//! row reaches past its end, so memory follows the longest row and not the file.

use std::fmt::Display;
use std::io::{self, Read};
use std::ops::Range;

use jiter::{JiterError, JiterErrorType, JiterResult, JsonErrorType};
use paceline_files::json::{self, is_half_a_pair, parser, reason};
use paceline_files::text::TextReader;
use serde_json::Map;

use super::record::{Place, Record, Take, Wanted};
use super::row_errors::{MAX_ROW_BYTES, bad_row, missing_field, too_long};

/// Calls `row` with the text of `field` in each row of `source`.
pub(super) fn read(
    source: TextReader<impl Read>,
    field: &str,
    row: &mut dyn FnMut(&str) -> io::Result<()>,
) -> io::Result<()> {
    Rows { source, field, count: 0 }.read_all(&mut |rows, outline| {
        let value = rows.value(outline, field)?.ok_or_else(|| {
            let present: Vec<_> = outline.keys().collect();
            rows.error(missing_field(field, &present))
        })?;
        row(parser(value).next_str().map_err(|cause| match is_half_a_pair(&cause) {
            true => rows.half_a_pair(field),
            false => rows.error(format!("field {field:?} is {}, not a string", type_name(value))),
        })?)?;
        Ok(true)
    })
}

/// Gives `take` the wanted fields of each row of `source`.
pub(super) fn read_records(
    source: TextReader<impl Read>,
    wanted: Wanted,
    take: Take,
) -> io::Result<()> {
    Rows { source, field: "messages", count: 0 }.read_all(&mut |rows, outline| {
        let place = Place { line: Some(rows.source.line()), row: rows.count };
        let (mut fields, mut bytes) = (Map::new(), 0);
        for &key in wanted.keys {
            let Some(text) = rows.value(outline, key)? else { continue };
            let value = json::parse(text).map_err(|cause| match is_half_a_pair(&cause) {
                true => rows.half_a_pair(key),
                false => rows.error(format!("broken JSON in {key:?}: {}", reason(&cause))),
            })?;
            if !value.is_null() && !json::is_nan(&value) {
                bytes += text.len();
                fields.insert(key.to_owned(), value);
            }
        }
        take(Record { place, fields, keys: outline.keys().collect(), bytes })
    })
}

/// Whether `source` begins with rows, and not with text that merely has braces. Passes nothing.
pub(super) fn holds_rows(source: &mut TextReader<impl Read>, fields: &[&str]) -> io::Result<bool> {
    if has_a_row_on_each_line(source.unread()) {
        return Ok(true);
    }
    let text = source.unread().trim_start_matches(is_blank);
    let in_array = text.starts_with('[');
    let text = text[usize::from(in_array)..].trim_start_matches(is_blank);
    if !text.starts_with('{') {
        return Ok(false);
    }
    let start = source.unread().len() - text.len();
    let Ok(first) = Outline::read(source, start)? else { return Ok(false) };
    let (row, rest) = source.unread()[start..].split_at(first.length);
    let mut rest = rest.chars().filter(|&it| !is_blank(it));
    let fits = match (rest.next(), rest.next()) {
        (Some(','), Some('{')) | (Some(']'), None) => in_array,
        (Some('{'), Some('"')) => !in_array,
        // One indented object without the field is a file of settings, or a notebook.
        (None, _) => first.keys().any(|key| fields.contains(&&*key)) || !row.contains('\n'),
        _ => false,
    };
    Ok(fits && !first.fields.is_empty())
}

/// This also knows JSON Lines whose first line is damaged, so that they are refused.
fn has_a_row_on_each_line(text: &str) -> bool {
    let lines = || text.lines().map(str::trim).filter(|line| !line.is_empty());
    lines().skip(1).all(|line| line.starts_with('{'))
        && lines().filter(|line| line.starts_with("{\"")).nth(1).is_some()
}

/// White space, or the byte-order mark of a file that was joined on.
fn is_blank(character: char) -> bool {
    matches!(character, ' ' | '\t' | '\r' | '\n' | '\u{feff}')
}

/// Where the values of a row are. Only those that are wanted are then decoded.
struct Outline {
    fields: Vec<(String, Range<usize>)>,
    length: usize,
}

impl Outline {
    /// Of the row at `start` in the window, which grows until it holds the row or passes the limit.
    fn read(source: &mut TextReader<impl Read>, start: usize) -> io::Result<JiterResult<Self>> {
        loop {
            let text = &source.unread()[start..];
            let outline = match Self::of(text) {
                // Half a surrogate pair does no harm in a value that is not used, but the parser
                // will not skip it. This copy has other escapes in the same places.
                Err(cause) if is_half_a_pair(&cause) => {
                    Self::of(&text.replace("\\ud", "\\u0").replace("\\uD", "\\u0"))
                }
                outline => outline,
            };
            let needs_more = outline.as_ref().is_err_and(is_cut_off) && text.len() <= MAX_ROW_BYTES;
            if !needs_more || !source.extend()? {
                return Ok(outline);
            }
        }
    }

    fn of(text: &str) -> JiterResult<Self> {
        let mut parser = parser(text);
        let (mut fields, mut next) = (Vec::new(), parser.next_object()?.map(str::to_owned));
        while let Some(key) = next {
            let peek = parser.peek()?;
            let start = parser.current_index();
            parser.known_skip(peek)?;
            fields.push((key, start..parser.current_index()));
            next = parser.next_key()?.map(str::to_owned);
        }
        Ok(Self { fields, length: parser.current_index() })
    }

    fn keys(&self) -> impl Iterator<Item = String> {
        self.fields.iter().map(|(key, _)| key.clone())
    }

    fn values(&self, field: &str) -> impl Iterator<Item = Range<usize>> {
        self.fields.iter().filter(move |(key, _)| key == field).map(|(_, value)| value.clone())
    }
}

fn is_cut_off(error: &JiterError) -> bool {
    matches!(
        error.error_type,
        JiterErrorType::JsonError(
            JsonErrorType::EofWhileParsingList
                | JsonErrorType::EofWhileParsingObject
                | JsonErrorType::EofWhileParsingString
                | JsonErrorType::EofWhileParsingValue
        )
    )
}

struct Rows<'a, R> {
    /// Its window begins with the row being read.
    source: TextReader<R>,
    /// The key that a row is shown with in messages.
    field: &'a str,
    /// The rows begun so far.
    count: u64,
}

/// Takes the row with which the window begins, and returns whether it wants more.
type Visit<'a, T> = &'a mut dyn FnMut(&mut T, &Outline) -> io::Result<bool>;

impl<R: Read> Rows<'_, R> {
    fn read_all(mut self, row: Visit<Self>) -> io::Result<()> {
        if self.take('[')? {
            return self.read_array(row);
        }
        while self.peek()?.is_some() && self.read_row(row)? {}
        Ok(())
    }

    fn read_array(&mut self, row: Visit<Self>) -> io::Result<()> {
        while !self.take(']')? {
            if self.peek()?.is_none() {
                return Err(self.error("the file is cut off before its array is closed"));
            }
            if self.count > 0 && !self.take(',')? {
                return Err(self.error("expected , or ] after this row"));
            }
            if !self.read_row(row)? {
                return Ok(());
            }
        }
        match self.peek()? {
            None => Ok(()),
            Some(_) => Err(self.error("more follows the end of the file's array of rows")),
        }
    }

    fn peek(&mut self) -> io::Result<Option<char>> {
        self.source.pass_while(is_blank)
    }

    fn take(&mut self, character: char) -> io::Result<bool> {
        let found = self.peek()? == Some(character);
        self.source.pass(usize::from(found));
        Ok(found)
    }

    fn read_row(&mut self, row: Visit<Self>) -> io::Result<bool> {
        self.count += 1;
        if self.peek()? != Some('{') {
            let found: String = self.source.unread().chars().take(20).collect();
            let value = if self.field == "messages" { "[...]" } else { "\"...\"" };
            let example = format!("{{{:?}: {value}}}", self.field);
            let way_out = match self.count {
                1 => ". If the file is not JSON, say what it is with data.format or --format",
                _ => "",
            };
            let cause = format!("expected a row like {example}, found {found:?}{way_out}");
            return Err(self.error(cause));
        }
        let outline = Outline::read(&mut self.source, 0)?.map_err(|cause| self.broken(&cause))?;
        if outline.length > MAX_ROW_BYTES {
            return Err(self.error(too_long()));
        }
        let wants_more = row(self, &outline)?;
        self.source.pass(outline.length);
        Ok(wants_more)
    }

    /// The value of `field` as JSON, if the row has one.
    fn value(&self, outline: &Outline, field: &str) -> io::Result<Option<&str>> {
        let mut values = outline.values(field);
        match (values.next(), values.next()) {
            (value, None) => Ok(value.map(|value| &self.source.unread()[value])),
            _ => Err(self.error(format!("broken JSON: field {field:?} again"))),
        }
    }

    fn half_a_pair(&self, field: &str) -> io::Error {
        self.error(format!(
            "field {field:?} holds half of a surrogate pair, as when text is cut inside an emoji; \
             drop such halves before saving, in Python with text.encode(errors=\"ignore\").decode()"
        ))
    }

    fn broken(&self, cause: &JiterError) -> io::Error {
        let text = self.source.unread();
        if is_cut_off(cause) && text.len() > MAX_ROW_BYTES {
            return self.error(too_long());
        }
        let at = cause.index.min(text.len());
        let place = match self.source.line_at(at) {
            line if line > self.source.line_at(0) => format!("on line {line}"),
            _ if matches!(text.as_bytes().get(at), None | Some(b'\r' | b'\n')) => {
                "at the end of the line".to_owned()
            }
            _ => format!("at byte {} of the row", at + 1),
        };
        self.error(format!("broken JSON: {} {place}", reason(cause)))
    }

    fn error(&self, cause: impl Display) -> io::Error {
        bad_row(format!("line {}, row {}: {cause}", self.source.line_at(0), self.count))
    }
}

/// The type of a valid `value` that is not a string.
fn type_name(value: &str) -> &'static str {
    match value.as_bytes() {
        b"null" => "null",
        b"NaN" => "NaN",
        b"true" | b"false" => "a boolean",
        [b'[', ..] => "a list",
        [b'{', ..] => "an object",
        _ => "a number",
    }
}
