//! Reads a config's keys, with transformers' defaults.

use paceline_files::keys::{Checked, Problem, parse, require};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Json;

/// Kernels index a dimension with 32 bits.
const LARGEST_SIZE: usize = i32::MAX as usize;
const MOST_LAYERS: usize = 10_000;

/// A config's keys. Each key that is read is recorded with the value used. That shows which keys a
/// family knows, and lets the export write them all, so that no reader's defaults matter.
pub(crate) struct Keys<'a> {
    given: &'a Json,
    pub resolved: Json,
    /// Keys that were looked at, and that the export leaves as they are.
    pub inspected: Vec<&'static str>,
}

impl<'a> Keys<'a> {
    pub fn new(given: &'a Json) -> Self {
        Self { given, resolved: Json::new(), inspected: Vec::new() }
    }

    /// The value as written, unless it is absent or null.
    pub fn inspect(&mut self, key: &'static str) -> Option<&'a Value> {
        self.inspected.push(key);
        self.given.get(key).filter(|value| !value.is_null())
    }

    pub fn record(&mut self, key: &str, value: impl Serialize) {
        self.resolved.insert(key.to_owned(), json!(value));
    }

    /// The key's value, or `absent`. Null is accepted where `T` is an `Option`.
    pub fn get<T: DeserializeOwned + Serialize>(&mut self, key: &str, absent: T) -> Checked<T> {
        if let Some(number) = self.given.get(key).and_then(|it| it.get("__float__")?.as_str()) {
            return Err(Problem::new(key, format!("must be a finite number, but is {number}")));
        }
        let value = self.given.get(key).map_or(Ok(absent), |value| parse(key, value))?;
        self.record(key, &value);
        Ok(value)
    }

    pub fn size(&mut self, key: &str, absent: usize) -> Checked<usize> {
        check_size(key, self.get(key, absent)?)
    }

    pub fn optional_size(&mut self, key: &str, absent: Option<usize>) -> Checked<Option<usize>> {
        self.get(key, absent)?.map(|size| check_size(key, size)).transpose()
    }

    pub fn positive(&mut self, key: &str, absent: f64) -> Checked<f64> {
        let value = self.get(key, absent)?;
        require!(value > 0.0, key, "must be above 0, but is {value}");
        require!((value as f32).is_normal(), key, "{value:e} is beyond the range of f32");
        Ok(value)
    }

    /// A number above 0 that has no fixed default. It is recorded only if it is there.
    pub fn stated_number(&mut self, key: &'static str) -> Checked<Option<f64>> {
        self.inspect(key).map(|_| self.positive(key, 1.0)).transpose()
    }

    /// A dropout rate. Null means none.
    pub fn probability(&mut self, key: &str, absent: f64) -> Checked<f32> {
        let value = self.get(key, Some(absent))?.unwrap_or(0.0);
        self.record(key, value);
        require!(
            (0.0..1.0).contains(&(value as f32)),
            key,
            "must be at least 0 and below 1, but is {value}"
        );
        Ok(value as f32)
    }

    /// Refuses a key that changes the arithmetic in a way that the model here does not follow.
    pub fn only(&mut self, key: &'static str, supported: Value) -> Checked {
        let Some(value) = self.inspect(key) else { return Ok(()) };
        let same_number = value.is_number() && value.as_f64() == supported.as_f64();
        require!(
            *value == supported || same_number,
            key,
            "{value} is not supported; only {supported} is"
        );
        Ok(())
    }
}

/// Reads the layer count, which sizes a list and so has a limit of its own.
pub(crate) fn layer_count(keys: &mut Keys, key: &str, absent: usize) -> Checked<usize> {
    let layers = keys.size(key, absent)?;
    require!(layers <= MOST_LAYERS, key, "{layers} is above the limit of {MOST_LAYERS}");
    Ok(layers)
}

fn check_size(key: &str, size: usize) -> Checked<usize> {
    require!(
        (1..=LARGEST_SIZE).contains(&size),
        key,
        "must be from 1 to {LARGEST_SIZE}, but is {size}"
    );
    Ok(size)
}
