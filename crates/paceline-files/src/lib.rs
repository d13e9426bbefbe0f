//! Reading what users write (text, JSON and settings by key), and the errors that name its faults.
//!
//! This crate is internal to the `paceline` command, and its items may change in any release.

mod error;
pub mod json;
pub mod keys;
pub mod text;

pub use error::{Error, Result};
