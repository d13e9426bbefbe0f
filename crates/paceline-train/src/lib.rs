//! Language models, their files and data, and Paceline's trainer.
//!
//! This crate is internal to the `paceline` command, and its items may change in any release.

pub mod checkpoint;
pub mod data;
mod error;
pub mod hf;
pub mod hub;
mod json;
mod keys;
pub mod model;
pub mod plan;
pub mod record;
pub mod run_file;
pub mod text;
mod thread_pool;
pub mod trainer;

pub use error::{Error, Result};

/// Takes a line for the user.
pub type Note<'a> = &'a (dyn Fn(&str) + Sync);
