//! What the readers of JSON, CSV and Parquet say of a row that they cannot take.

use std::io;

/// The longest row of JSON or CSV.
pub(super) const MAX_ROW_BYTES: usize = 128 << 20;

/// The error for a row of JSON or CSV that cannot be read.
pub(super) fn bad_row(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

/// The message for a row past [`MAX_ROW_BYTES`].
pub(super) fn too_long() -> String {
    let limit = MAX_ROW_BYTES >> 20;
    format!("the row is longer than the limit of {limit} MiB; a text file may be any length")
}

/// The message for a row or table without the wanted field.
pub(super) fn missing_field(field: &str, present: &[String]) -> String {
    format!(
        "no field {field:?}; present are {}. Choose one with data.field or --field, or for \
         examples, two with data.prompt_field and data.completion_field",
        listed(present)
    )
}

/// The first of a row's keys.
pub(super) fn listed(present: &[String]) -> String {
    const MOST_LISTED: usize = 40;
    const LONGEST_NAME: usize = 100;
    let more = if present.len() > MOST_LISTED { " and more" } else { "" };
    let listed: Vec<String> = (present.iter().take(MOST_LISTED))
        .map(|name| name.chars().take(LONGEST_NAME).collect())
        .collect();
    format!("{listed:?}{more}")
}
