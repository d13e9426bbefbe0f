//! Settings by key, for run files and `config.json`: typed reading, with messages for people.

mod spelling;

use std::fmt::Display;

use serde::de::{self, DeserializeOwned, Visitor};
use serde_json::Value;

use self::spelling::synonyms;
pub use self::spelling::{misspelt, near, plain};

/// What is wrong with one key. Whoever knows where the key was written adds the file and line.
#[derive(Debug)]
pub struct Problem {
    /// The dotted path, such as `train.steps`.
    pub key: String,
    /// What is wrong with it, and the way out.
    pub message: String,
}

/// The result of reading or checking keys.
pub type Checked<T = ()> = Result<T, Problem>;

impl Problem {
    /// The `message` about `key`.
    pub fn new(key: impl Into<String>, message: impl Into<String>) -> Self {
        Self { key: key.into(), message: message.into() }
    }

    /// A key that is none of `known`.
    pub fn unknown<'a>(key: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let mut known: Vec<&str> = known.into_iter().collect();
        known.sort_unstable();
        known.dedup();
        let listed = || format!("the keys here are {}", known.join(", "));
        let advice = did_you_mean(near(key, &known)).unwrap_or_else(listed);
        Self::new(key, format!("unknown key; {advice}"))
    }

    /// The same problem, seen from the table that holds `table`.
    pub fn inside(self, table: &str) -> Self {
        Self::new(format!("{table}.{}", self.key), self.message)
    }
}

/// Fails with the formatted message, blaming a key, unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $key:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::keys::Problem::new($key, format!($($message)+)));
        }
    };
}
pub use require;

/// The question whether one of `names` was meant, if there are any.
pub fn did_you_mean(names: impl IntoIterator<Item = impl Display>) -> Option<String> {
    let names = alternatives(names.into_iter().map(|name| format!("`{name}`")));
    (!names.is_empty()).then(|| format!("did you mean {names}?"))
}

/// "a, b or c".
pub fn alternatives(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} or {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

/// Reads the value of `key` as a `T`. A whole number may be written as a float, as in `1e6`.
pub fn parse<T: DeserializeOwned>(key: &str, value: &Value) -> Checked<T> {
    serde_path_to_error::deserialize(with_whole_numbers(value)).map_err(|error| {
        let path = error.path().to_string();
        let key = match path.as_str() {
            "." => key.to_owned(),
            _ if path.starts_with('[') => format!("{key}{path}"),
            _ => format!("{key}.{path}"),
        };
        Problem::new(key, in_plain_words(&error.inner().to_string()))
    })
}

fn with_whole_numbers(value: &Value) -> Value {
    const EXACT: f64 = (1u64 << 53) as f64;
    match value {
        Value::Number(number) => match number.as_f64() {
            Some(float) if float.fract() == 0.0 && float.abs() < EXACT => (float as i64).into(),
            _ => value.clone(),
        },
        Value::Array(items) => items.iter().map(with_whole_numbers).collect(),
        Value::Object(table) => {
            table.iter().map(|(key, item)| (key.clone(), with_whole_numbers(item))).collect()
        }
        _ => value.clone(),
    }
}

/// serde names Rust's types, which mean nothing to the writer of a settings file.
fn in_plain_words(message: &str) -> String {
    const WHOLE: &str = "a whole number, not below 0";
    let Some((found, wanted)) = message.rsplit_once(", expected ") else {
        return message.replace("missing field", "needs the key");
    };
    let wanted = match wanted {
        "usize" | "u64" | "u32" | "u16" | "u8" | "i64" => WHOLE,
        "a nonzero usize" | "a nonzero u64" => "a whole number above 0",
        "f32" | "f64" => "a number",
        "a boolean" => "true or false",
        "a sequence" => "a list",
        "a map" => "a table",
        "path string" | "string or map" => "a string",
        "an array of length 2" => "a list of two numbers",
        _ if wanted.starts_with("struct ") => "a table",
        _ => wanted,
    };
    // Values are short, so a difference of one letter need not be a typo: "gpu" is not "cpu".
    if let Some(value) = found.strip_prefix("unknown variant ") {
        let known: Vec<&str> = wanted.split('`').skip(1).step_by(2).collect();
        let advice = did_you_mean(synonyms(value.trim_matches('`'), &known));
        let advice = advice.map(|advice| format!("; {advice}")).unwrap_or_default();
        return format!("expected {wanted}, but found {value}{advice}");
    }
    let found =
        ["invalid type: ", "invalid value: "].iter().find_map(|prefix| found.strip_prefix(prefix));
    match found {
        Some("sequence") => format!("expected {wanted}, but found a list"),
        Some("map") => format!("expected {wanted}, but found a table"),
        Some(found) => format!("expected {wanted}, but found {found}"),
        None => message.replace("unknown field", "unknown key"),
    }
}

/// The keys that the struct `T` is read from.
pub fn field_names<T: DeserializeOwned>() -> &'static [&'static str] {
    struct Probe<'a>(&'a mut &'static [&'static str]);

    impl<'de> de::Deserializer<'de> for Probe<'_> {
        type Error = de::value::Error;

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom("only the names are wanted"))
        }

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &'static str,
            fields: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = fields;
            self.deserialize_any(visitor)
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
        }
    }

    let mut names: &[&str] = &[];
    // The probe always fails, once it has seen the names.
    let _ = T::deserialize(Probe(&mut names));
    names
}
