//! JSON as Python writes it, which may hold `NaN`, `Infinity` and integers of any size.

use std::path::Path;

use jiter::{Jiter, JiterError, JiterErrorType, JiterResult, JsonErrorType, Peek};
use serde_json::{Map, Value, json};

use crate::text::read_text;
use crate::{Error, Result};

/// The object that a small file holds, such as a `config.json`.
pub fn read_object(path: &Path) -> Result<Map<String, Value>> {
    match read_json(path)? {
        Value::Object(object) => Ok(object),
        _ => Err(Error::reading(path, "expected a JSON object, in braces")),
    }
}

/// The one value that `text` holds.
///
/// A [`Value`] cannot hold a number that is not finite. It becomes `{"__float__": "NaN"}` or the
/// like, which transformers reads back as that number, and no key here takes for one.
pub fn parse(text: &str) -> JiterResult<Value> {
    // Skipping enforces the parser's limit on nesting, which bounds the recursion of `value`.
    let mut whole = parser(text);
    whole.next_skip()?;
    whole.finish()?;
    value(&mut parser(text))
}

/// Whether `value` is what [`parse`] makes of `NaN`, which pandas writes for a missing value.
pub fn is_nan(value: &Value) -> bool {
    value["__float__"] == "NaN"
}

/// Reads a small file.
fn read_json(path: &Path) -> Result<Value> {
    let text = read_text(path)?;
    parse(&text).map_err(|cause| {
        let (reason, place) = (reason(&cause), cause.get_position(&parser(&text)));
        match text.trim() {
            "" => Error::reading(path, "not valid JSON: the file is empty"),
            _ => Error::reading(path, format!("not valid JSON: {reason} at {place}")),
        }
    })
}

/// A parser at the start of `text`.
pub fn parser(text: &str) -> Jiter<'_> {
    Jiter::new(text.as_bytes()).with_allow_inf_nan()
}

/// Whether a string holds an escape such as `\ud83d` without its other half.
pub fn is_half_a_pair(error: &JiterError) -> bool {
    use JsonErrorType::{LoneLeadingSurrogateInHexEscape, UnexpectedEndOfHexEscape};
    matches!(
        error.error_type,
        JiterErrorType::JsonError(LoneLeadingSurrogateInHexEscape | UnexpectedEndOfHexEscape)
    )
}

/// What is wrong, without the place.
pub fn reason(error: &JiterError) -> String {
    match &error.error_type {
        _ if is_half_a_pair(error) => "half of a surrogate pair".to_owned(),
        JiterErrorType::JsonError(JsonErrorType::RecursionLimitExceeded) => {
            "nested deeper than the limit of 200".to_owned()
        }
        other => other.to_string(),
    }
}

fn value(parser: &mut Jiter) -> JiterResult<Value> {
    Ok(match parser.peek()? {
        Peek::Null => parser.known_null().map(|()| Value::Null)?,
        peek @ (Peek::True | Peek::False) => parser.known_bool(peek)?.into(),
        Peek::String => parser.known_str()?.into(),
        Peek::Array => {
            let (mut items, mut next) = (Vec::new(), parser.known_array()?);
            while next.is_some() {
                items.push(value(parser)?);
                next = parser.array_step()?;
            }
            items.into()
        }
        Peek::Object => {
            let (mut object, mut next) = (Map::new(), parser.known_object()?.map(str::to_owned));
            while let Some(key) = next {
                object.insert(key, value(parser)?);
                next = parser.next_key()?.map(str::to_owned);
            }
            object.into()
        }
        _ => {
            let number = parser.next_number_bytes()?;
            serde_json::from_slice(number).unwrap_or_else(|_| match number {
                b"NaN" => json!({"__float__": "NaN"}),
                [b'-', ..] => json!({"__float__": "-Infinity"}),
                _ => json!({"__float__": "Infinity"}),
            })
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Value> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        read_json(file.path())
    }

    #[test]
    fn standard_json_is_read_as_serde_reads_it() {
        let text = r#"{"z": [1, -2, 1e-05, 18446744073709551615, 1000000000000000019884624838656],
            "a": {"b": null, "c": [true, false, [], {}]}, "é": "\ud83e\udd80\n", "a": 0.1}"#;
        let expected: Value = serde_json::from_str(text).unwrap();
        assert_eq!(read(text).unwrap().to_string(), expected.to_string());
    }

    #[test]
    fn numbers_that_are_not_finite_keep_their_meaning() {
        let tagged =
            ["NaN", "Infinity", "-Infinity", "Infinity"].map(|it| json!({"__float__": it}));
        assert_eq!(read("[NaN, Infinity, -Infinity, 1e999]").unwrap(), json!(tagged));
    }

    #[test]
    fn errors_name_the_cause() {
        for (text, expected) in [
            ("{\n\"a\": 1,\n}", "trailing comma at line 3"),
            ("{} {}", "trailing characters"),
            (" ", "the file is empty"),
            (r#"["\ud83d"]"#, "half of a surrogate pair"),
            (&"[".repeat(100_000), "nested deeper"),
            ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ] {
            let message = read(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
