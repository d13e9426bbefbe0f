//! The crate's integration tests, which need a GPU: `cargo test -p paceline-cuda -- --ignored`.

mod kernels;
mod libraries;
mod memory;
#[path = "../../../paceline-device/tests/it/table/mod.rs"]
mod table;
