//! Number types, buffers, the arena and the kernel catalogue, with the CPU and the dry back end.
//!
//! A module imports only those before it: `cache`, `dtype`, `error`, [`fp8`] and [`random`]; `device`,
//! with the [`kernel`] catalogue; [`transport`]; and the back ends, [`cpu`] and `dry`.
//!
//! This crate is internal to Paceline, and its items may change in any release. Use `paceline`.

mod cache;
pub mod cpu;
mod device;
mod dry;
mod dtype;
mod error;
pub mod fp8;
pub mod random;
pub mod transport;

pub use cache::cache_root;
pub use device::{ALIGNMENT, Address, Backend, Buffer, Device, Info, Launch, Target, kernel};
pub use dry::{Dry, WorkspaceRule};
pub use dtype::DType;
pub use error::{Bytes, Error, Result};
