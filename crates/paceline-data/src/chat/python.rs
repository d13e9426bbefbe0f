//! Values as Python prints them, since a model was trained on the text that Python gave.

use std::fmt::{self, Write};
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};
use serde_json::Value as Json;

/// Deeper values are refused. A row's own are limited to 200 levels.
const MAX_DEPTH: usize = 256;
const MAX_INDENT: usize = 64;

/// A float that Python writes with an exponent, as in `1e-05`. minijinja would write every digit.
#[derive(Debug)]
pub(super) struct Exponential(String);

impl Object for Exponential {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// What a template sees of `json`.
pub(super) fn value_of(json: &Json) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(value) => (*value).into(),
        Json::String(text) => text.into(),
        Json::Array(items) => items.iter().map(value_of).collect(),
        Json::Object(map) => Value::from_pairs(map.iter().map(|(key, it)| (key, value_of(it)))),
        Json::Number(number) => {
            let integer = number.as_i64().map(Value::from).or(number.as_u64().map(Value::from));
            integer.unwrap_or_else(|| float(number.as_f64().unwrap_or(f64::NAN)))
        }
    }
}

fn float(number: f64) -> Value {
    let text = format!("{number:e}");
    match text.split_once('e').and_then(|(digits, it)| Some((digits, it.parse::<i32>().ok()?))) {
        Some((digits, exponent)) if !(-4..16).contains(&exponent) => {
            Value::from_object(Exponential(format!("{digits}e{exponent:+03}")))
        }
        _ => number.into(),
    }
}

/// What `str.strip` removes: Unicode's white space, and four separators.
pub(super) fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

/// `str(value)`, in which the strings of a list or a dict have unprintable characters escaped.
pub(super) fn to_str(value: &Value) -> String {
    let text = value.to_string();
    if value.as_object().is_none() || text.is_ascii() {
        return text;
    }
    // Rust and Python agree on what is printable. Rust also escapes an accent that comes first.
    let is_printable = |it: char| it.is_ascii() || format!("a{it}").escape_debug().count() == 2;
    let escaped = text.chars().map(|character| match u32::from(character) {
        _ if is_printable(character) => character.to_string(),
        code @ ..0x100 => format!("\\x{code:02x}"),
        code @ ..0x1_0000 => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    });
    escaped.collect()
}

/// transformers' `tojson`, which is `json.dumps` with non-ASCII left as it is.
pub(super) fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name);
    let indent = option("indent")?.map(|it| match it.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(it.as_usize().unwrap_or(0).min(MAX_INDENT + 1)),
    });
    let (comma, colon) = match option("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    if indent.iter().chain([&comma, &colon]).any(|it| it.len() > MAX_INDENT) {
        return Err(invalid(format!("an indent or a separator is longer than {MAX_INDENT}")));
    }
    let mut dumper = Dumper {
        text: String::new(),
        ensure_ascii: option("ensure_ascii")?.or(ensure_ascii).is_some_and(|it| it.is_true()),
        sort_keys: option("sort_keys")?.is_some_and(|it| it.is_true()),
        indent,
        comma,
        colon,
    };
    options.assert_all_used()?;
    dumper.write(state, value, 0)?;
    Ok(dumper.text)
}

/// Counts one step into a value that lies `depth` levels down.
pub(super) fn enter(state: &State, depth: usize) -> Result<(), Error> {
    match depth > MAX_DEPTH {
        true => Err(invalid(format!("a value is nested deeper than {MAX_DEPTH} levels"))),
        false => state.consume_fuel(1),
    }
}

pub(super) fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.into())
}

struct Dumper {
    text: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl Dumper {
    fn write(&mut self, state: &State, value: &Value, depth: usize) -> Result<(), Error> {
        // A value may hold another many times over, and be far longer as text than in memory.
        let bytes = value.as_str().map_or(0, str::len)
            + depth * self.indent.as_ref().map_or(0, String::len);
        state.consume_fuel(bytes as u64 / 16)?;
        enter(state, depth)?;
        match value.kind() {
            ValueKind::None => self.text.push_str("null"),
            ValueKind::Bool => self.text.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number => write!(self.text, "{value}")?,
            ValueKind::Plain if value.downcast_object_ref::<Exponential>().is_some() => {
                write!(self.text, "{value}")?;
            }
            ValueKind::String => self.write_string(&value.to_string())?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.write_items(state, value, depth)?;
            }
            other => return Err(invalid(format!("a value that is {other} cannot be JSON"))),
        }
        Ok(())
    }

    fn write_items(&mut self, state: &State, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text.push_str(&self.comma);
            }
            self.break_line(depth + 1);
            if is_map {
                self.write_string(&item.to_string())?;
                self.text.push_str(&self.colon);
                self.write(state, &value.get_item(item)?, depth + 1)?;
            } else {
                self.write(state, item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.break_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn break_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&mut self, text: &str) -> fmt::Result {
        for character in Json::from(text).to_string().chars() {
            if !self.ensure_ascii || character < '\x7f' {
                self.text.push(character);
                continue;
            }
            for unit in character.encode_utf16(&mut [0; 2]) {
                write!(self.text, "\\u{unit:04x}")?;
            }
        }
        Ok(())
    }
}
