//! Number types, buffers, the arena and the kernel catalogue, with the CPU and the dry back end.
//!
//! This crate is internal to Paceline, and its items may change in any release. Use `paceline`.

mod arena;
mod backend;
mod buffer;
pub mod cpu;
mod device;
mod dry;
mod dtype;
mod error;
pub mod kernel;
pub mod random;
pub mod transport;
pub mod workspace;

pub use backend::{Address, Backend, Info, Target};
pub use buffer::Buffer;
pub use device::{Device, Launch};
pub use dry::Dry;
pub use dtype::DType;
pub use error::{Bytes, Error, Result};
