//! A row of JSON, CSV or Parquet with several of its fields, and its place in the file.

use std::fmt;
use std::io;
use std::sync::Arc;

use serde_json::{Map, Value};

/// Where a row is in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// From 1, in a file of text.
    pub line: Option<u64>,
    /// From 1, without a table's header.
    pub row: u64,
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(out, "line {line}, row {}", self.row),
            None => write!(out, "row {}", self.row),
        }
    }
}

/// The wanted fields of one row.
pub(super) struct Record {
    pub place: Place,
    /// Without those that are null.
    pub fields: Map<String, Value>,
    /// The names of all its fields, also those that are null or not wanted.
    pub keys: Arc<[String]>,
    /// About how many bytes the fields hold.
    pub bytes: usize,
}

/// Which fields of a file's rows are read.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    /// The names by which a table's header is known, best first.
    pub leading: &'a [&'a str],
    pub keys: &'a [&'a str],
}

/// Takes a file's rows, and returns whether it wants more.
pub(super) type Take<'a> = &'a mut dyn FnMut(Record) -> io::Result<bool>;
