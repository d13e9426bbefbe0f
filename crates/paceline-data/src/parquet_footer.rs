//! Limits on a Parquet footer. The library reads it whole, and recurses through its schema with no
//! bound, so a deep one would overflow the stack.
//!
//! The footer is in Thrift's compact protocol. Whatever is malformed is left for the library to name.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use super::binary::read_bytes;

/// The deepest that columns may be nested.
const MAX_NESTING: usize = 100;
const MAX_FOOTER_BYTES: u64 = 256 << 20;
/// The footer's length and the magic number, which end the file.
const TAIL_BYTES: u64 = 8;
const FOOTER_SCHEMA_FIELD: i64 = 2;
const ELEMENT_CHILDREN_FIELD: i64 = 5;

/// Refuses a footer beyond the limits.
pub(super) fn check(mut file: &File) -> io::Result<()> {
    let Some(end) = file.metadata()?.len().checked_sub(TAIL_BYTES) else { return Ok(()) };
    file.seek(SeekFrom::Start(end))?;
    let length = u64::from(u32::from_le_bytes(read_bytes(&mut file)?));
    if &read_bytes(&mut file)? != b"PAR1" || length > end {
        return Ok(());
    }
    let refuse = |cause| {
        Err(io::Error::other(format!("the footer at byte offset {} {cause}", end - length)))
    };
    if length > MAX_FOOTER_BYTES {
        return refuse(format!("is longer than the limit of {} MiB", MAX_FOOTER_BYTES >> 20));
    }
    let mut footer = Vec::new();
    file.seek(SeekFrom::Start(end - length))?;
    file.take(length).read_to_end(&mut footer)?;
    if Thrift(&footer).has_deep_schema() {
        return refuse(format!("nests columns deeper than the limit of {MAX_NESTING}"));
    }
    Ok(())
}

/// The bytes not yet read. Every method gives `None` if they are malformed.
struct Thrift<'a>(&'a [u8]);

impl Thrift<'_> {
    fn has_deep_schema(&mut self) -> bool {
        let mut deep = false;
        self.fields(&mut |thrift, field, kind| match field {
            FOOTER_SCHEMA_FIELD => {
                deep = thrift.is_deep_schema()?;
                // Nothing after the schema matters.
                None
            }
            _ => thrift.skip(kind, 0),
        });
        deep
    }

    /// A schema lists its tree depth first, each element with the number of its children.
    fn is_deep_schema(&mut self) -> Option<bool> {
        let (elements, _) = self.list()?;
        let mut children_left: Vec<i64> = Vec::new();
        for _ in 0..elements {
            while children_left.pop_if(|left| *left <= 0).is_some() {}
            if let Some(siblings) = children_left.last_mut() {
                *siblings -= 1;
            }
            let mut children = 0;
            self.fields(&mut |thrift, field, kind| match field {
                ELEMENT_CHILDREN_FIELD => thrift.signed().map(|count| children = count),
                _ => thrift.skip(kind, 0),
            })?;
            children_left.push(children);
            if children_left.len() > MAX_NESTING + 1 {
                return Some(true);
            }
        }
        Some(false)
    }

    /// Has `read` take each field of a struct, given its number and its kind.
    fn fields(&mut self, read: &mut dyn FnMut(&mut Self, i64, u8) -> Option<()>) -> Option<()> {
        let mut field = 0i64;
        loop {
            let header = self.byte()?;
            field = match (header, header >> 4) {
                (0, _) => return Some(()),
                (_, 0) => self.signed()?,
                (_, delta) => field.checked_add(delta.into())?,
            };
            read(self, field, header & 15)?;
        }
    }

    /// Passes a value of the kinds that occur up to the end of the schema.
    fn skip(&mut self, kind: u8, depth: usize) -> Option<()> {
        match kind {
            _ if depth > MAX_NESTING => None,
            // A boolean, whose value is its kind; a byte; integers; a string; a list; a struct.
            1 | 2 => Some(()),
            3 => self.byte().map(drop),
            4..=6 => self.unsigned().map(drop),
            8 => {
                let length = self.unsigned()?.try_into().ok()?;
                self.0.split_off(..length).map(drop)
            }
            9 => {
                let (count, kind) = self.list()?;
                (0..count).try_for_each(|_| self.skip(kind.max(3), depth + 1))
            }
            12 => self.fields(&mut |thrift, _, kind| thrift.skip(kind, depth + 1)),
            _ => None,
        }
    }

    /// The length of a list, and the kind of its items.
    fn list(&mut self) -> Option<(u64, u8)> {
        let header = self.byte()?;
        let count = if header >> 4 == 15 { self.unsigned()? } else { (header >> 4).into() };
        Some((count, header & 15))
    }

    fn signed(&mut self) -> Option<i64> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    fn unsigned(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }
}
