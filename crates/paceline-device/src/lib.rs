//! Number types, buffers, the arena and the kernel catalogue, with the CPU and the dry back end.
//!
//! A module imports only those before it: `cache`, `dtype`, `error`, [`fp8`], [`random`],
//! [`blocks`] and [`compact`]; `device`, with the [`kernel`] catalogue; [`transport`]; and the back
//! ends, [`cpu`] and `dry`.
//!
//! This crate is internal to Paceline, and its items may change in any release. Use `paceline`.

pub mod blocks;
mod cache;
pub mod compact;
pub mod cpu;
mod device;
mod dry;
mod dtype;
mod error;
pub mod fp8;
pub mod random;
pub mod transport;

pub use cache::cache_root;
pub use device::{
    ALIGNMENT, Address, Backend, Buffer, Copying, Device, Direction, Finish, HostBuffer, Info,
    Launch, Loan, Patience, Stored, Target, kernel,
};
pub use dry::{Dry, WorkspaceRule};
pub use dtype::DType;
pub use error::{Bytes, Error, Result};
