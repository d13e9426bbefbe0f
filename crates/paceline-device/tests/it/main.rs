//! The crate's integration tests.

mod backend;
mod kernels;
mod reference;
mod table;
