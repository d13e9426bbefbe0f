//! `--events`: all that a command has to say, as JSON lines on standard output.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Map, Value, json};

static ARE_WANTED: AtomicBool = AtomicBool::new(false);
static HAS_READER_LEFT: AtomicBool = AtomicBool::new(false);

/// From now on [`send`] prints.
pub fn want() {
    ARE_WANTED.store(true, Ordering::Relaxed);
}

pub fn are_wanted() -> bool {
    ARE_WANTED.load(Ordering::Relaxed)
}

/// Prints the event `name` with the keys of the object `fields`, if events are wanted, and says
/// whether they are. A reader that has left counts as one SIGTERM, so no run outlives its program.
pub fn send(name: &str, fields: impl FnOnce() -> Value) -> bool {
    if !are_wanted() {
        return false;
    }
    let mut event = Map::from_iter([("event".to_owned(), name.into())]);
    if let Value::Object(fields) = fields() {
        event.extend(fields);
    }
    let written = io::stdout().write_all(format!("{}\n", Value::Object(event)).as_bytes());
    if written.is_err() && !HAS_READER_LEFT.swap(true, Ordering::Relaxed) {
        // SAFETY: it has no preconditions.
        unsafe { libc::raise(libc::SIGTERM) };
    }
    true
}

/// Like [`send`], for a command's result.
pub fn result(value: &Value) -> bool {
    send("result", || json!({ "value": value }))
}
