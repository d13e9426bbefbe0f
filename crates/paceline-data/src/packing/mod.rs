//! From examples to sequences. A source's examples are tokenized once into the cache (`store`).
//! `fit` chooses which of them share a sequence, and the cache keeps that too (`packed`), so that
//! any sample can be read in place, by its number.

mod fit;
mod packed;
mod store;
mod table;

pub(super) use packed::{Arrangement, Packed, Totals};
pub(super) use store::Store;
