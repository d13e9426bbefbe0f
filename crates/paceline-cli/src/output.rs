//! The two streams. Rust's printing macros panic on a closed pipe, so nothing else prints.

use std::fmt::Display;
use std::io::{self, Write};

use paceline_train::{Error, Result};
use serde_json::{Value, json};

use crate::events;

/// Writes results to standard output at once. A reader that has left, as `head` does, is no error.
pub fn write(text: impl Display) -> Result<()> {
    if events::send("output", || json!({ "text": text.to_string() })) {
        return Ok(());
    }
    let mut stream = io::stdout().lock();
    match write!(stream, "{text}").and_then(|()| stream.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::failure(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Writes a line of results.
pub fn line(text: impl Display) -> Result<()> {
    write(format_args!("{text}\n"))
}

/// Writes a result that is a JSON object.
pub fn object(object: Value) -> Result<()> {
    if events::result(&object) { Ok(()) } else { line(object) }
}

/// Asks for a line of input, on standard error.
pub fn invite(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Writes a line to standard error in one piece, so that the lines of several ranks do not mingle.
/// A run must outlive its log, so a failure is ignored.
pub fn note(text: impl Display) {
    if !events::send("note", || json!({ "text": text.to_string() })) {
        let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
    }
}
