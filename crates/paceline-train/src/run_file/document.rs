//! The run file and the `--set` arguments as one tree of values, and where each key was written.

use std::collections::HashMap;
use std::path::Path;

use serde_json::{Number, Value};
use toml::de::{DeTable, DeValue};

use super::epochs::{LENGTH_KEYS, WARMUP_KEYS};
use super::unknown::for_bare_key;
use crate::hf::Json;
use crate::keys::{Checked, Problem};
use crate::{Error, Result};

/// The keys whose strings are paths. No shell is there to expand a leading `~` in them.
const PATH_KEYS: [&str; 8] = [
    "run.dir",
    "run.start_from",
    "model.from",
    "lora.from",
    "data.train",
    "data.validation",
    "data.tokenizer",
    "data.chat_template",
];
/// The keys that take nothing but text, which may look like a number: `--set model.revision=1.0`.
const TEXT_KEYS: [&str; 8] = [
    "run.dir",
    "run.sample",
    "model.from",
    "model.revision",
    "lora.from",
    "data.field",
    "data.prompt_field",
    "data.completion_field",
];

/// Where each dotted key was given: `run.toml, line 3`, or `--set train.steps=5`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Origins {
    file: String,
    places: HashMap<String, String>,
}

impl Origins {
    pub fn has(&self, key: &str) -> bool {
        self.places.contains_key(key)
    }

    /// The problem, at the place of its key, or else of the nearest table around that.
    pub fn blame(&self, Problem { key, message }: &Problem) -> Error {
        let ends = key.rmatch_indices(['.', '[']).map(|(end, _)| end);
        let place =
            [key.len()].into_iter().chain(ends).find_map(|end| self.places.get(&key[..end]));
        Error::input(format!("{}: {key}: {message}", place.unwrap_or(&self.file)))
    }
}

/// The file's sections, with `sets` applied.
pub(crate) fn read(path: &Path, text: &str, sets: &[String]) -> Result<(Json, Origins)> {
    let file = path.display().to_string();
    // TOML allows a carriage return only before a line feed, so a lone one can only end a line.
    let text = &text.replace("\r\n", "\n").replace('\r', "\n");
    let line_ends: Vec<usize> = text.match_indices('\n').map(|(offset, _)| offset).collect();
    let line = |offset: usize| line_ends.partition_point(|&end| end < offset);
    let place = |offset: usize| format!("{file}, line {}", line(offset) + 1);
    let root = DeTable::parse(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let quoted = quote(text.lines().nth(line(offset)).unwrap_or(""));
        Error::input(format!(
            "{}: not valid TOML: {}\n    {quoted}",
            place(offset),
            error.message()
        ))
    })?;
    let mut origins = Origins { file: file.clone(), places: HashMap::new() };
    let tables = Converter { origins: &mut origins, place: &place }.table("", root.get_ref());
    let mut tables = tables.map_err(|problem| origins.blame(&problem))?;
    for set in sets {
        apply(set, &mut tables, &mut origins)?;
    }
    Ok((tables, origins))
}

/// The start of a line, with the characters that cannot be seen spelled out.
fn quote(line: &str) -> String {
    let visible = |character: char| match character {
        ' '..='~' | '\t' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    line.chars().take(100).map(visible).collect()
}

fn apply(set: &str, tables: &mut Json, origins: &mut Origins) -> Result<()> {
    let place = format!("--set {set}");
    let malformed = || Error::input(format!("{place}: expected the form section.key=value"));
    let (key, text) = set.split_once('=').ok_or_else(malformed)?;
    let key = key.trim();
    let (parents, name) = key.rsplit_once('.').ok_or_else(|| match for_bare_key(key) {
        Some(advice) => Error::input(format!("{}; {advice}", malformed())),
        None => malformed(),
    })?;
    if key.split('.').any(str::is_empty) || key.split('.').count() > 8 {
        return Err(malformed());
    }
    let value = DeValue::parse(text.trim()).map(toml::Spanned::into_inner);
    let value = value.ok().filter(|value| value.is_str() || !TEXT_KEYS.contains(&key));
    let value = value.unwrap_or_else(|| DeValue::String(text.into()));
    origins.places.insert(key.to_owned(), place.clone());
    let value = Converter { origins, place: &|_| place.clone() }.value(key, &value);
    let value = value.map_err(|problem| origins.blame(&problem))?;

    let mut table = tables;
    let mut path = String::new();
    for parent in parents.split('.') {
        path = dotted(&path, parent);
        origins.places.entry(path.clone()).or_insert_with(|| place.clone());
        let inner = table.entry(parent).or_insert_with(|| Json::new().into()).as_object_mut();
        table = inner.ok_or_else(|| Error::input(format!("{place}: {path} is not a table")))?;
    }
    let rivals = [("train", LENGTH_KEYS), ("optimizer", WARMUP_KEYS)];
    if let Some((_, keys)) = rivals.into_iter().find(|it| it.0 == parents && it.1.contains(&name)) {
        for other in keys.into_iter().filter(|&other| other != name) {
            table.shift_remove(other);
            origins.places.remove(&dotted(parents, other));
        }
    }
    table.insert(name.to_owned(), value);
    Ok(())
}

/// Turns TOML into JSON values, and notes the place of each key.
struct Converter<'a> {
    origins: &'a mut Origins,
    /// The place of a byte offset.
    place: &'a dyn Fn(usize) -> String,
}

impl Converter<'_> {
    fn table(&mut self, path: &str, table: &DeTable) -> Checked<Json> {
        let mut converted = Json::new();
        for (name, value) in table {
            let key = dotted(path, name.get_ref());
            self.origins.places.insert(key.clone(), (self.place)(name.span().start));
            converted.insert(name.get_ref().to_string(), self.value(&key, value.get_ref())?);
        }
        Ok(converted)
    }

    fn value(&mut self, key: &str, value: &DeValue) -> Checked<Value> {
        let number = |number: Option<Number>, text: &str| {
            let problem = || Problem::new(key, format!("{text} is out of range"));
            number.map(Value::Number).ok_or_else(problem)
        };
        match value {
            DeValue::String(text) => Ok(with_home(key, text).into()),
            DeValue::Integer(integer) => {
                let parsed = i128::from_str_radix(integer.as_str(), integer.radix());
                number(parsed.ok().and_then(Number::from_i128), integer.as_str())
            }
            DeValue::Float(float) => {
                number(float.as_str().parse().ok().and_then(Number::from_f64), float.as_str())
            }
            DeValue::Boolean(flag) => Ok((*flag).into()),
            // No key takes a date, but a folder may be named like one.
            DeValue::Datetime(date) => Ok(date.to_string().into()),
            DeValue::Array(items) => (items.iter().enumerate())
                .map(|(index, item)| self.value(&format!("{key}[{index}]"), item.get_ref()))
                .collect(),
            DeValue::Table(table) => self.table(key, table).map(Value::Object),
        }
    }
}

fn dotted(path: &str, name: &str) -> String {
    if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") }
}

fn with_home(key: &str, text: &str) -> String {
    let is_path = PATH_KEYS.iter().any(|path_key| key.starts_with(path_key));
    match (text.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) if is_path => home.join(rest).display().to_string(),
        _ => text.to_owned(),
    }
}
