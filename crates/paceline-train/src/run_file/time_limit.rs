//! `run.time_limit`, as people and schedulers write a length of time.

use std::time::Duration;

use serde::{Deserialize, Serialize};

const UNITS: [(char, f64); 4] = [('d', 86_400.0), ('h', 3600.0), ('m', 60.0), ('s', 1.0)];
const LONGEST: Duration = Duration::from_secs(3650 * 86_400);

/// Such as `"3h50m"`, or Slurm's `"1-03:50:00"`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "serde_json::Value", into = "String")]
pub struct TimeLimit {
    text: String,
    /// What it comes to.
    pub duration: Duration,
}

impl From<TimeLimit> for String {
    fn from(limit: TimeLimit) -> Self {
        limit.text
    }
}

impl TryFrom<serde_json::Value> for TimeLimit {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        let text = value.as_str().unwrap_or_default().to_owned();
        let seconds = if text.contains(':') { on_a_clock(&text) } else { with_units(&text) };
        match seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()) {
            Some(duration) if !duration.is_zero() && duration <= LONGEST => {
                Ok(Self { text, duration })
            }
            _ => Err(format!(
                "{value} is no length of time up to ten years; write it like \"3h50m\", \"90s\" or \"3:50:00\""
            )),
        }
    }
}

/// Each unit comes at most once, the largest first.
fn with_units(mut text: &str) -> Option<f64> {
    let mut seconds = 0.0;
    for (unit, length) in UNITS {
        if let Some((count, rest)) = text.split_once(unit) {
            seconds += length * count.trim().parse::<f64>().ok().filter(|&it| it >= 0.0)?;
            text = rest;
        }
    }
    text.trim().is_empty().then_some(seconds)
}

/// Hours, minutes and seconds. Two fields would be hours and minutes to some, and less to Slurm.
fn on_a_clock(text: &str) -> Option<f64> {
    let (days, rest) = text.split_once('-').unwrap_or(("0", text));
    let fields: Vec<&str> = [days].into_iter().chain(rest.split(':')).collect();
    let seconds = |(field, (_, length)): (&str, (char, f64))| {
        Some(length * f64::from(field.parse::<u32>().ok()?))
    };
    <[&str; 4]>::try_from(fields).ok()?.into_iter().zip(UNITS).map(seconds).sum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn units_and_clocks_are_read_and_whatever_is_in_doubt_is_refused() {
        let seconds = |value| TimeLimit::try_from(value).ok().map(|it| it.duration.as_secs());
        for (text, expected) in [
            ("3h50m", 13_800),
            ("1d 30s", 86_430),
            ("1.5h", 5400),
            ("3:50:00", 13_800),
            ("2-00:00:01", 172_801),
        ] {
            assert_eq!(seconds(json!(text)), Some(expected), "{text}");
        }
        for text in
            ["", "90", "3:50", "0s", "-1h", "5m3h", "1h1h", "3 hours", "infs", "nans", "1e9d"]
        {
            assert_eq!(seconds(json!(text)), None, "{text}");
        }
        assert_eq!(seconds(json!(90)), None);
    }
}
